//! A Secret that something other than its owner names, with the real garbage collector.

use anyhow::Result;
use e2e::keyvault;
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::json;

use super::scene::{POLL_OFTEN, Scene};

#[tokio::test]
async fn a_secret_outlasts_its_owner_while_a_listener_in_another_namespace_names_it() -> Result<()> {
    let (scene, name) = (Scene::new().await?, "keyvault-shop");
    // Without --enable-gateway-tls, as by default.
    let launch = scene.launch(POLL_OFTEN);
    let operator = launch.start().await?;
    let (_, secret) = scene.synced("shop").await?;
    let infra = scene.plane.namespace("infra").await?;
    let tls = json!({ "certificateRefs": [{ "name": name, "namespace": scene.name }] });
    let gateway = keyvault::gateway(&infra, "edge", "unserved", &[json!({ "name": "https", "tls": tls })]);
    let gateways = keyvault::gateways(&scene.client, &infra);

    scene.apply(&gateway).await?;
    scene.owned_by(name, &["Ingress", "Namespace"]).await?;
    gateways.delete("edge", &DeleteParams::default()).await?;
    scene.owned_by(name, &["Ingress"]).await?;
    scene.apply(&gateway).await?;
    scene.owned_by(name, &["Ingress", "Namespace"]).await?;
    let renewed = scene.issue("shop")?;
    assert_eq!(scene.holds(name, &renewed).await?.owner_references().len(), 2);

    operator.kill()?;
    scene.ingresses.delete("shop", &DeleteParams::foreground()).await?;
    assert_eq!(scene.owned_by(name, &["Namespace"]).await?.uid(), secret.uid());
    let operator = launch.start().await?;
    keyvault::event_on(&scene.client, &infra, "Gateway", "edge", "SecretNotRenewed", name).await?;
    let labels = [("namespace", &*scene.name), ("secret", name), ("reason", "SecretNotRenewed")];
    scene.settled().await?;
    assert_eq!(operator.metric("keyvault_reference_failing", &labels).await?, Some(1.0));

    gateways.delete("edge", &DeleteParams::default()).await?;
    scene.gone(name).await
}
