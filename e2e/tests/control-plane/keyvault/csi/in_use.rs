//! A Secret stays while an Ingress or a listener names it, with the real garbage collector.

use anyhow::{Result, ensure};
use e2e::eventually;
use kube::api::Patch;
use serde_json::json;

use super::scene::{DEPLOYMENT, GATEWAY, INGRESS, POD, REPLICA_SET, SECRET, SPC, Scene, text};
use super::wire::{GENERATION, URI, WEB, listener};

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
    scene.resumed("keyvault-plain", &plain).await?;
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

#[tokio::test]
async fn the_replica_set_that_owns_the_secret_outlasts_a_rollout_that_follows_failed_ones() -> Result<()> {
    let (scene, name) = (Scene::new().await?, "keyvault-shop");
    let _operator = scene.start(&[]).await?;
    scene.served("shop").await?;
    let secret = scene.driver_secret(name, "served").await?;
    let generation = format!("/spec/template/metadata/annotations/{}", GENERATION.replace('/', "~1"));
    for attempt in 2..=4 {
        scene.annotate(INGRESS, "shop", json!({ URI: format!("{WEB}-{attempt}") })).await?;
        scene.shows(DEPLOYMENT, name, &generation, json!(attempt.to_string())).await?;
        let revision = "/metadata/annotations/deployment.kubernetes.io~1revision";
        scene.shows(DEPLOYMENT, name, revision, json!(attempt.to_string())).await?;
    }

    let ready =
        json!({ "status": { "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] } });
    eventually("the last rollout is complete", || async {
        for pod in scene.list(POD).await? {
            if pod["metadata"]["annotations"][GENERATION] == "4" {
                let name = text(&pod["metadata"]["name"]);
                scene.api(POD).patch_status(name, &Default::default(), &Patch::Merge(&ready)).await?;
            }
        }
        let conditions = scene.get(DEPLOYMENT, name).await?["status"]["conditions"].to_string();
        ensure!(conditions.contains("NewReplicaSetAvailable"), "the conditions are {conditions}");
        Ok(())
    })
    .await?;
    scene.caught_up().await?;
    assert_eq!((scene.names(REPLICA_SET).await?.len(), scene.get(SECRET, name).await?), (4, secret));
    Ok(())
}
