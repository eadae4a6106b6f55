//! Failures of a placeholder pod, shown on its owner.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::scene::{EVENT, GATEWAY, INGRESS, POD, SERVICE, Scene, text};
use super::wire::{URI, WEB, controlled_by, listener};

const CAUSE: &str = "MountVolume.SetUp failed for volume \"secrets\": the identity was refused";

/// Reports on a pod as the kubelet does, and returns the event's name.
async fn report(scene: &Scene, pod: &Value, kind: &str, reason: &str, message: &str) -> Result<String> {
    let (name, uid, now) = (&pod["metadata"]["name"], &pod["metadata"]["uid"], Timestamp::now().to_string());
    let event = json!({
        "metadata": { "generateName": "kubelet-" },
        "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": scene.name, "name": name, "uid": uid },
        "source": { "component": "kubelet" },
        "type": kind,
        "reason": reason,
        "message": message,
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    });
    Ok(text(&scene.create(EVENT, event).await?["metadata"]["name"]).to_owned())
}

async fn repeat(scene: &Scene, event: &str, count: u32) -> Result<()> {
    let patch = json!({ "count": count, "lastTimestamp": Timestamp::now().to_string() });
    scene.patch(EVENT, event, patch).await.map(drop)
}

#[tokio::test]
async fn a_failed_mount_shows_on_the_ingress_its_service_or_the_gateway() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(&[]).await?;
    let service = json!({ "metadata": { "name": "front" }, "spec": { "ports": [{ "port": 80 }] } });
    let service = scene.create(SERVICE, service).await?;
    let mut draft = scene.draft("shop", json!({ URI: WEB }));
    draft["metadata"]["ownerReferences"] = controlled_by(&service);
    let shop = scene.create(INGRESS, draft).await?;
    let edge = scene.gateway("edge", json!([listener("https", WEB)])).await?;

    for reason in [
        "FailedScheduling",
        "FailedMount",
        "MountRotationFailed",
        "SecretRotationFailed",
        "FailedToCreateSecret",
    ] {
        for name in ["keyvault-shop", "kv-gw-cert-edge-https"] {
            report(&scene, &scene.pod(name).await?, "Warning", reason, CAUSE).await?;
        }
        for (kind, owner) in [(INGRESS, &shop), (SERVICE, &service), (GATEWAY, &edge)] {
            let copy = scene.warned(kind, text(&owner["metadata"]["name"]), reason, CAUSE).await?;
            let about = &copy["involvedObject"];
            assert_eq!(
                json!([copy["message"], about["uid"], about["apiVersion"]]),
                json!([CAUSE, owner["metadata"]["uid"], owner["apiVersion"]])
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_rising_count_is_mirrored_and_a_restart_adds_no_duplicates() -> Result<()> {
    let scene = Scene::new().await?;
    let first = scene.start(&[]).await?;
    scene.served("shop").await?;
    let pod = scene.pod("keyvault-shop").await?;
    let event = report(&scene, &pod, "Warning", "FailedMount", CAUSE).await?;
    let copy = scene.warned(INGRESS, "shop", "FailedMount", CAUSE).await?;
    let name = text(&copy["metadata"]["name"]);
    repeat(&scene, &event, 5).await?;
    let settled = scene.shows(EVENT, name, "/count", json!(5)).await?;
    first.terminate().await?;

    report(&scene, &pod, "Warning", "FailedToCreateSecret", "while nobody watched").await?;
    let _second = scene.start(&[]).await?;

    scene.warned(INGRESS, "shop", "FailedToCreateSecret", "while nobody watched").await?;
    scene.caught_up().await?;
    assert_eq!(scene.get(EVENT, name).await?, settled);
    repeat(&scene, &event, 6).await?;
    scene.shows(EVENT, name, "/count", json!(6)).await?;
    assert_eq!(scene.warnings(INGRESS, "shop").await?, ["FailedMount", "FailedToCreateSecret"]);
    Ok(())
}

#[tokio::test]
async fn only_failures_of_the_owners_own_placeholder_are_mirrored() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(&[]).await?;
    scene.served("shop").await?;
    scene.served("blog").await?;
    let (shop, blog) = (scene.pod("keyvault-shop").await?, scene.pod("keyvault-blog").await?);
    let bare = json!({ "containers": [{ "name": "web", "image": "registry.test/web" }] });

    for (name, owner, spec) in [
        ("keyvault-mounts-another", "shop", &blog["spec"]),
        ("keyvault-mounts-nothing", "shop", &bare),
        ("keyvault-ownerless", "gone", &shop["spec"]),
        ("web", "shop", &shop["spec"]),
    ] {
        let metadata =
            json!({ "name": name, "annotations": { "kubernetes.azure.com/ingress-owner": owner } });
        let pod = scene.create(POD, json!({ "metadata": metadata, "spec": spec })).await?;
        report(&scene, &pod, "Warning", "FailedMount", name).await?;
    }
    let gone = json!({ "metadata": { "name": "keyvault-shop-gone" } });
    report(&scene, &gone, "Warning", "FailedMount", "the pod is gone").await?;
    report(&scene, &shop, "Warning", "BackOff", "another reason").await?;
    report(&scene, &shop, "Normal", "FailedMount", "no warning").await?;

    report(&scene, &shop, "Warning", "SecretRotationFailed", CAUSE).await?;
    scene.warned(INGRESS, "shop", "SecretRotationFailed", CAUSE).await?;
    scene.caught_up().await?;
    assert_eq!(scene.warnings(INGRESS, "shop").await?, ["SecretRotationFailed"]);
    for name in ["blog", "gone"] {
        assert_eq!(scene.warnings(INGRESS, name).await?, [""; 0], "{name}");
    }
    Ok(())
}
