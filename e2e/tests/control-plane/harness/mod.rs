//! The harness itself: if it lied, the tests built on it would prove nothing.

mod cleanup;
mod cluster;
mod proxy;
mod tls;

use anyhow::Result;
use e2e::{ControlPlane, Options, Proxy};
use tokio::sync::OnceCell;

const WIDGETS: &str = "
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

async fn shared() -> Result<&'static (ControlPlane, Proxy)> {
    static SHARED: OnceCell<(ControlPlane, Proxy)> = OnceCell::const_new();
    let start = || async {
        let plane = ControlPlane::start(Options { crds: WIDGETS.to_owned(), ..Options::default() }).await?;
        let proxy = Proxy::start(&plane)?;
        Ok((plane, proxy))
    };
    SHARED.get_or_try_init(start).await
}
