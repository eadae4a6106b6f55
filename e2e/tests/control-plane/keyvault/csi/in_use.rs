//! A Secret stays while an Ingress or a listener names it, with the real garbage collector.

use anyhow::Result;
use serde_json::json;

use super::scene::{GATEWAY, INGRESS, SECRET, SPC, Scene};
use super::wire::{URI, WEB, listener};

#[tokio::test]
async fn a_secret_in_use_outlasts_its_annotation_its_class_and_its_owner() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(&[]).await?;
    for name in ["deleted", "moved", "plain"] {
        scene.served(name).await?;
        scene.driver_secret(&format!("keyvault-{name}"), "served").await?;
    }
    let secrets = scene.list(SECRET).await?;
    let mut borrower = scene.draft("borrower", json!({}));
    borrower["spec"]["ingressClassName"] = json!("unserved");
    borrower["spec"]["tls"][0]["secretName"] = json!("keyvault-deleted");
    scene.create(INGRESS, borrower).await?;
    scene.shows(SPC, "keyvault-deleted", "/metadata/ownerReferences/1/kind", json!("Namespace")).await?;

    scene.annotate(INGRESS, "plain", json!({ URI: null })).await?;
    scene.patch(INGRESS, "moved", json!({ "spec": { "ingressClassName": "unserved" } })).await?;
    scene.delete(INGRESS, "deleted").await?;

    for (user, name, cause) in [
        ("plain", "keyvault-plain", "no longer asks"),
        ("moved", "keyvault-moved", "has moved"),
        ("borrower", "keyvault-deleted", "no longer exists"),
    ] {
        scene.warned(INGRESS, user, "SecretNotRenewed", cause).await?;
        scene.suspended(name).await?;
    }
    scene.shows(SPC, "keyvault-deleted", "/metadata/ownerReferences/0/kind", json!("Namespace")).await?;
    assert_eq!(scene.list(SECRET).await?, secrets);

    let plain = scene.annotate(INGRESS, "plain", json!({ URI: WEB })).await?;
    scene.as_on_aks("keyvault-plain", &plain, None).await?;
    scene.patch(INGRESS, "moved", json!({ "spec": { "tls": null } })).await?;
    scene.delete(INGRESS, "borrower").await?;
    scene.cleaned_up("keyvault-moved").await?;
    scene.cleaned_up("keyvault-deleted").await
}

#[tokio::test]
async fn a_renamed_listener_keeps_its_old_secret_until_the_new_one_exists() -> Result<()> {
    let (scene, old, new) = (Scene::new().await?, "kv-gw-cert-edge-old", "kv-gw-cert-edge-new");
    let _operator = scene.start(&[]).await?;
    let reference = "/spec/listeners/0/tls/certificateRefs/0/name";
    scene.gateway("edge", json!([listener("old", WEB)])).await?;
    let secret = scene.driver_secret(old, "served").await?;
    let mut listeners =
        scene.shows(GATEWAY, "edge", reference, json!(old)).await?["spec"]["listeners"].take();

    listeners[0]["name"] = json!("new");
    let renamed = scene.patch(GATEWAY, "edge", json!({ "spec": { "listeners": listeners } })).await?;
    scene.pod(new).await?;
    scene.caught_up().await?;
    assert_eq!((scene.get(GATEWAY, "edge").await?, scene.get(SECRET, old).await?), (renamed, secret));

    scene.driver_secret(new, "served").await?;
    scene.shows(GATEWAY, "edge", reference, json!(new)).await?;
    scene.cleaned_up(old).await
}
