//! An administrator holds a rotation, cancels it, and distrusts a stolen key.

use anyhow::Result;
use e2e::tls::verify_strict;
use e2e::{Controller, Proxy};
use kube::Api;
use serde_json::{Value, json};

use super::witness::Witness;
use super::{Calendar, Scene, issuer, request};
use crate::cert_controller::scene::patch;
use crate::clusters::exclusive;

async fn annotate(scene: &Scene<'_>, name: &str, value: &Value) -> Result<()> {
    let annotations = json!({ format!("kubetrust.io/{name}"): value });
    patch(&scene.issuers, &scene.name, json!({ "metadata": { "annotations": annotations } })).await.map(drop)
}

#[tokio::test]
async fn a_rotation_is_held_and_cancelled_and_only_a_distrusted_key_is_cut_off() -> Result<()> {
    let (plane, _turn) = exclusive().await?;
    let proxy = Proxy::start(plane)?;
    let launch = Calendar::launch(plane, &proxy)?.1.arg("-ca-overlap=0s");
    let (ca, _controller) = (Api::namespaced(plane.client()?, Controller::NAMESPACE), launch.start().await?);
    let scene = Scene::on(plane, &proxy, issuer()).await?;
    let witness = Witness::call(&scene).await?;
    annotate(&scene, "hold-rotation", &json!("true")).await?;
    let first = scene.issue("web", json!({})).await?;
    scene.issue("refused", json!({})).await?;
    scene.edit("refused", json!({ "profile": "gold" })).await?;
    let before = scene.identity("web").await?.roots;

    request(&ca, json!("1")).await?;
    let held = scene.issuer_status("it is held", |status| status["rotation"]["held"] == true).await?;
    scene.roots_number(&["web", "refused"], 2).await?;
    scene.at_rest().await?;
    annotate(&scene, "cancel-rotation", &held["rotation"]["nextIssuerKeyID"]).await?;
    scene.roots_number(&["web", "refused"], 1).await?;
    assert_eq!(scene.identity("web").await?.roots, before);
    assert_eq!(scene.revision("web", 1).await?["serialNumber"], first["serialNumber"]);
    witness.testify(&scene, &[]).await?;

    annotate(&scene, "distrust", &first["issuerKeyID"]).await?;
    assert_ne!(scene.revision("web", 2).await?["issuerKeyID"], first["issuerKeyID"]);
    let after = scene.issuer_status("it is over", |status| status["rotation"].is_null()).await?;
    scene.at_rest().await?;
    scene.roots_number(&["web", "refused"], 1).await?;
    for name in ["web", "refused"] {
        assert_eq!(json!(String::from_utf8(scene.identity(name).await?.roots)?), after["rootCertificate"]);
    }
    verify_strict(&scene.identity("web").await?).await
}
