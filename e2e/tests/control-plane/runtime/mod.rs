//! runtime-policy-daemon. Every daemon sees every policy, so a test that runs one has a control plane to itself.

mod policies;
mod removal;
mod reports;
mod status;
mod uninstall;

use anyhow::Result;
use e2e::{ControlPlane, Options, runtime};

/// A new control plane that serves the daemon's kinds, and a namespace in it for the daemon.
async fn control_plane() -> Result<(ControlPlane, String)> {
    let plane = ControlPlane::start(Options { crds: runtime::crds().await?, ..Options::default() }).await?;
    let namespace = plane.namespace("daemon").await?;
    Ok((plane, namespace))
}
