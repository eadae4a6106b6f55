//! The control planes that the tests share.

use anyhow::Result;
use e2e::{ControlPlane, Controller, Options};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

/// For tests that keep to a namespace of their own, and run side by side.
pub(crate) async fn shared() -> Result<&'static ControlPlane> {
    static PLANE: OnceCell<ControlPlane> = OnceCell::const_new();
    let start = || async {
        let crds = [&Controller::crds().await?, crate::harness::WIDGETS, e2e::keyvault::CRDS].join("\n---\n");
        ControlPlane::start(Options { crds, ..Options::default() }).await
    };
    PLANE.get_or_try_init(start).await
}

/// For tests that start their own controllers, one test at a time. Nothing of an earlier test is left
/// that a controller would see.
pub(crate) async fn exclusive() -> Result<(&'static ControlPlane, MutexGuard<'static, ()>)> {
    static PLANE: OnceCell<ControlPlane> = OnceCell::const_new();
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    let plane = PLANE.get_or_try_init(|| ControlPlane::for_certificates(None)).await?;
    plane.apply(&Controller::crds().await?).await?;
    plane.kubectl(&["delete", "kubetrust,secrets", "--all", "--all-namespaces", "--wait=false"]).await?;
    plane.kubectl(&["delete", "leases", "--all", "--namespace", Controller::NAMESPACE]).await?;
    let record = "--field-selector=metadata.name=kubetrust-ca-rotation";
    plane.kubectl(&["delete", "configmaps", "--all-namespaces", record]).await?;
    Ok((plane, turn))
}
