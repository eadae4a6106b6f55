//! The harness itself: if it lied, the tests built on it would prove nothing.

mod cleanup;
mod cluster;
mod proxy;
mod tls;

use anyhow::Result;
use e2e::{ControlPlane, Proxy};
use tokio::sync::OnceCell;

pub(crate) const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.test.kubetrust.io}
spec:
  group: test.kubetrust.io
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
";

async fn shared() -> Result<&'static (&'static ControlPlane, Proxy)> {
    static SHARED: OnceCell<(&ControlPlane, Proxy)> = OnceCell::const_new();
    let start = || async {
        let plane = crate::clusters::shared().await?;
        Ok((plane, Proxy::start(plane)?))
    };
    SHARED.get_or_try_init(start).await
}
