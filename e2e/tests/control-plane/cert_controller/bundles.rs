//! The ConfigMaps that publish the root.

use anyhow::Result;
use e2e::{Fault, Rule, eventually};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::scene::{becomes, patch};
use super::{Scene, key};

fn named(name: &str) -> Value {
    json!({ "caBundle": { "configMapName": name } })
}

async fn bundle_becomes(scene: &Scene<'_>, name: &str, want: &Value) -> Result<()> {
    let read =
        || async { Ok(json!(scene.config_maps.get_opt(name).await?.map(|map| map.data))["ca.crt"].clone()) };
    becomes(name, want.clone(), read).await
}

async fn root(scene: &Scene<'_>) -> Result<Value> {
    Ok(scene.issuer_judged().await?.data["status"]["rootCertificate"].take())
}

#[tokio::test]
async fn the_root_is_published_while_a_namespace_uses_the_issuer() -> Result<()> {
    let scene = Scene::with_issuer(named("roots")).await?;
    let root = root(&scene).await?;
    assert_eq!(scene.config_maps.get_opt("roots").await?, None);
    scene.issue("web", json!({})).await?;
    bundle_becomes(&scene, "roots", &root).await?;
    let map = scene.config_maps.get("roots").await?;
    assert_eq!(
        json!([map.labels(), map.annotations()]),
        json!([{ key("managed"): "true" }, { key("issuer"): scene.name }])
    );
    assert_eq!(Some(map.owner_references()[0].uid.clone()), scene.issuers.get(&scene.name).await?.uid());

    patch(&scene.config_maps, "roots", json!({ "data": { "ca.crt": "spoilt" } })).await?;
    bundle_becomes(&scene, "roots", &root).await?;
    scene.config_maps.delete("roots", &Default::default()).await?;
    bundle_becomes(&scene, "roots", &root).await?;

    scene.certificates.delete("web", &Default::default()).await?;
    bundle_becomes(&scene, "roots", &Value::Null).await
}

#[tokio::test]
async fn a_foreign_config_map_is_reported_and_left_alone() -> Result<()> {
    let scene = Scene::with_issuer(named("roots")).await?;
    scene.apply("ConfigMap", "roots", json!({ "data": { "ca.crt": "theirs" } })).await?;
    scene.issue("web", json!({})).await?;
    scene.at_rest().await?;
    scene.events(&scene.name, &["Normal Ready", "Warning ConfigMapConflict"]).await?;
    assert_eq!(scene.writes("configmaps"), 0);

    patch(&scene.config_maps, "roots", json!({ "metadata": { "labels": { key("managed"): "true" } } }))
        .await?;
    bundle_becomes(&scene, "roots", &root(&scene).await?).await
}

#[tokio::test]
async fn a_renamed_bundle_goes_only_once_its_successor_is_there() -> Result<()> {
    let scene = Scene::with_issuer(named("old")).await?;
    let root = root(&scene).await?;
    scene.issue("web", json!({})).await?;
    bundle_becomes(&scene, "old", &root).await?;

    let outage = scene.proxy.add(Rule::new("POST", scene.path("configmaps"), Fault::Fail(500)));
    scene.edit_issuer(named("new")).await?;
    eventually("two tries have failed", || async {
        if outage.hits() >= 2 { Ok(()) } else { anyhow::bail!("not yet") }
    })
    .await?;
    assert!(scene.config_maps.get_opt("old").await?.is_some());
    scene.events(&scene.name, &["Normal Ready", "Warning ConfigMapWriteFailed"]).await?;
    outage.remove();

    bundle_becomes(&scene, "new", &root).await?;
    bundle_becomes(&scene, "old", &Value::Null).await
}

#[tokio::test]
async fn a_bundle_changes_hands_without_being_deleted() -> Result<()> {
    let scene = Scene::with_issuer(named("roots")).await?;
    scene.issue("web", json!({})).await?;
    bundle_becomes(&scene, "roots", &root(&scene).await?).await?;
    let (uid, heir) = (scene.config_maps.get("roots").await?.uid(), format!("{}-heir", scene.name));
    scene
        .add_issuer(&heir, json!({ "issuerLabel": "other", "caBundle": { "configMapName": "roots" } }))
        .await?;

    scene.edit("web", json!({ "issuerRef": { "name": heir } })).await?;

    scene.revision("web", 2).await?;
    bundle_becomes(&scene, "roots", &json!(String::from_utf8(scene.identity("web").await?.roots)?)).await?;
    let map = scene.config_maps.get("roots").await?;
    assert_eq!((map.uid(), &map.owner_references()[0].name), (uid, &heir));
    Ok(())
}

#[tokio::test]
async fn an_unready_issuer_keeps_its_bundles() -> Result<()> {
    let scene = Scene::with_issuer(named("roots")).await?;
    let root = root(&scene).await?;
    scene.issue("web", json!({})).await?;
    bundle_becomes(&scene, "roots", &root).await?;
    scene.edit_issuer(json!({ "defaultProfile": "gold", "caBundle": null })).await?;
    scene.issuing("web", "Failed").await?;
    scene.at_rest().await?;
    bundle_becomes(&scene, "roots", &root).await
}
