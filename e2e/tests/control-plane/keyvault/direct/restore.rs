//! Secrets that come back from a backup, with new UIDs.

use anyhow::Result;
use e2e::keyvault::{self, as_restored};
use kube::ResourceExt;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use super::scene::{ACCOUNT, POLL_OFTEN, Scene, VAULT, owners};

#[tokio::test]
async fn a_restored_secret_waits_for_its_ingress_and_then_renews() -> Result<()> {
    let (scene, name) = (Scene::new().await?, "keyvault-shop");
    let _operator = scene.start(POLL_OFTEN).await?;
    let backup = as_restored(&json!(scene.synced("shop").await?.1));
    let mut older_backup = backup.clone();
    older_backup["metadata"]["annotations"].as_object_mut().unwrap().remove("kubetrust.io/keyvault-owner");
    // With no other owner, the garbage collector would most likely delete this one first.
    let mut stale = backup.clone();
    let other_owner = scene.apply(&keyvault::account(&scene.name, "other", "unused")).await?;
    stale["metadata"]["ownerReferences"] = json!([
        { "apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "name": "shop", "uid": "old", "controller": true },
        { "apiVersion": "v1", "kind": "ServiceAccount", "name": "other", "uid": other_owner.uid() },
    ]);

    for backup in [backup, older_backup, stale] {
        scene.ingresses.delete("shop", &DeleteParams::default()).await?;
        scene.gone(name).await?;
        let restored = scene.secrets.create(&Default::default(), &serde_json::from_value(backup)?).await?;
        let renewed = scene.issue("shop")?;
        let ingress = scene.ingress("shop").await?;

        let secret = scene.holds(name, &renewed).await?;
        assert_eq!(
            (secret.uid(), &owners(&secret)[0]),
            (restored.uid(), &json!(["Ingress", ingress.uid(), true]))
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_restored_secret_is_not_taken_by_a_rival_for_its_name() -> Result<()> {
    let (scene, name) = (Scene::new().await?, "kv-gw-cert-a-b-c");
    let _operator = scene.launch(POLL_OFTEN).args(&["--enable-gateway-tls"]).start().await?;
    let gateway = |gateway: &str, listener: &str| -> Value {
        let listener = keyvault::listener(listener, &keyvault::uri(VAULT, gateway), ACCOUNT);
        keyvault::gateway(&scene.name, gateway, &scene.name, &[listener])
    };
    scene.issue("a")?;
    let issued = scene.issue("a-b")?;
    scene.apply(&gateway("a-b", "c")).await?;
    let backup = as_restored(&json!(scene.holds(name, &issued).await?));
    keyvault::gateways(&scene.client, &scene.name).delete("a-b", &DeleteParams::default()).await?;
    scene.gone(name).await?;

    let restored = scene.secrets.create(&Default::default(), &serde_json::from_value(backup)?).await?;
    scene.apply(&gateway("a", "b-c")).await?;
    keyvault::event_on(&scene.client, &scene.name, "Gateway", "a", "NameConflict", name).await?;
    scene.untouched(&restored).await?;

    let renewed = scene.issue("a-b")?;
    scene.apply(&gateway("a-b", "c")).await?;
    assert_eq!(scene.holds(name, &renewed).await?.uid(), restored.uid());
    Ok(())
}
