//! Whose a Secret is, and what happens when others touch it.

use anyhow::Result;
use e2e::authority::Credential;
use e2e::objects;
use e2e::tls::verify_strict;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};
use serde_json::{Value, json};

use super::scene::{becomes, patch};
use super::{Scene, key};

async fn exists(scene: &Scene<'_>, name: &str) -> Result<Value> {
    Ok(json!(scene.secrets.get_opt(name).await?.is_some()))
}

#[tokio::test]
async fn of_two_certificates_that_name_one_secret_one_owns_it() -> Result<()> {
    let (scene, spec) = (Scene::new().await?, json!({ "secretName": "shared" }));
    tokio::try_join!(scene.create("a", spec.clone()), scene.create("b", spec))?;
    becomes("the Secret", json!(true), || exists(&scene, "shared")).await?;
    let first = scene.secrets.get("shared").await?;
    let (winner, loser) = if first.owner_references()[0].name == "a" { ("a", "b") } else { ("b", "a") };

    assert!(
        scene
            .refusal(loser, "SecretConflict")
            .await?
            .contains(&format!("controlled by Certificate {winner}"))
    );
    scene.renew(loser, "please").await?;
    scene.at_rest().await?;
    assert_eq!(scene.secrets.get("shared").await?, first);
    assert_eq!(scene.revision(winner, 1).await?["serialNumber"], first.annotations()[&key("serial")]);
    scene.events(loser, &["Warning SecretConflict"]).await?;

    // The Secret goes with its owner, and then the other has its turn.
    scene.certificates.delete(winner, &DeleteParams::default()).await?;
    scene.revision(loser, 1).await.map(drop)
}

#[tokio::test]
async fn a_foreign_secret_is_left_alone_until_it_is_offered() -> Result<()> {
    let scene = Scene::new().await?;
    let data = json!({ "tls.crt": "", "tls.key": "", "theirs": "keep me" });
    let offered = json!({ "labels": { key("adopt"): "true" } });
    for (name, secret, cause) in [
        ("opaque", json!({ "metadata": offered, "stringData": data }), "has type Opaque"),
        (
            "frozen",
            json!({ "metadata": offered, "type": "kubernetes.io/tls", "stringData": data, "immutable": true }),
            "immutable",
        ),
        ("plain", json!({ "type": "kubernetes.io/tls", "stringData": data }), "is not ours"),
    ] {
        let before = scene.apply("Secret", name, secret).await?;
        scene.create(name, json!({})).await?;
        assert!(scene.refusal(name, "SecretConflict").await?.contains(cause), "{name}");
        assert_eq!(scene.secrets.get(name).await?.resource_version(), before.resource_version());
    }

    patch(&scene.secrets, "plain", json!({ "metadata": offered })).await?;
    scene.revision("plain", 1).await?;
    assert_eq!(scene.secrets.get("plain").await?.data.unwrap()["theirs"].0, b"keep me");
    verify_strict(&scene.identity("plain").await?).await
}

#[tokio::test]
async fn an_offered_secret_with_a_fitting_leaf_keeps_it() -> Result<()> {
    let scene = Scene::new().await?;
    let original = scene.issue("original", json!({})).await?;
    let files = scene.identity("original").await?;
    let data = json!({ "tls.crt": ByteString(files.leaf()?.to_pem()?), "tls.key": ByteString(files.key) });
    let metadata = json!({ "labels": { key("adopt"): "true" } });
    scene
        .apply("Secret", "copy", json!({ "metadata": metadata, "type": "kubernetes.io/tls", "data": data }))
        .await?;

    scene.create("copy", json!({})).await?;
    let adopted = objects::ready(&scene.certificates, "copy").await?;
    assert_eq!(adopted.data["status"]["serialNumber"], original["serialNumber"]);
    assert_eq!(scene.identity("copy").await?.chain, files.chain);
    assert_eq!(
        Some(&scene.secrets.get("copy").await?.owner_references()[0].uid),
        adopted.metadata.uid.as_ref()
    );
    Ok(())
}

/// A Secret at revision 2 as a backup holds it, and the metadata of its Certificate. Both are then deleted.
async fn back_up(scene: &Scene<'_>) -> Result<(Secret, Value)> {
    scene.issue("web", json!({})).await?;
    scene.renew("web", "last year").await?;
    scene.revision("web", 2).await?;
    let mut backup = scene.secrets.get("web").await?;
    let metadata = &mut backup.metadata;
    (metadata.owner_references, metadata.resource_version, metadata.uid, metadata.managed_fields) =
        (None, None, None, None);
    scene.certificates.delete("web", &DeleteParams::default()).await?;
    becomes("the Secret", json!(false), || exists(scene, "web")).await?;
    Ok((backup, json!({ "name": "web", "annotations": { key("renew-requested"): "last year" } })))
}

#[tokio::test]
async fn a_secret_restored_before_its_certificate_is_adopted() -> Result<()> {
    let scene = Scene::new().await?;
    let (backup, metadata) = back_up(&scene).await?;
    scene.secrets.create(&PostParams::default(), &backup).await?;
    let certificate = scene.create_with(metadata, json!({})).await?;

    let status = scene.revision("web", 2).await?;
    scene.at_rest().await?;
    let secret = scene.secrets.get("web").await?;
    assert_eq!(
        json!([status["serialNumber"], status["lastRenewRequest"]]),
        json!([backup.annotations()[&key("serial")], "last year"])
    );
    assert_eq!((&secret.data, secret.annotations()), (&backup.data, backup.annotations()));
    assert_eq!(Some(secret.owner_references()[0].uid.clone()), certificate.uid());
    Ok(())
}

#[tokio::test]
async fn a_secret_restored_after_its_certificate_ends_in_one_usable_leaf() -> Result<()> {
    let scene = Scene::new().await?;
    let (backup, metadata) = back_up(&scene).await?;
    scene.create_with(metadata, json!({})).await?;
    scene.revision("web", 1).await?;
    scene.secrets.replace("web", &PostParams::default(), &backup).await?;

    let status = scene.revision("web", 2).await?;
    scene.at_rest().await?;
    let secret = scene.secrets.get("web").await?;
    assert_eq!(status["serialNumber"], backup.annotations()[&key("serial")]);
    assert_eq!((&secret.data, secret.owner_references().len()), (&backup.data, 1));
    verify_strict(&scene.identity("web").await?).await
}

#[tokio::test]
async fn an_orphaned_secret_outlives_its_certificate() -> Result<()> {
    let scene = Scene::new().await?;
    let first = scene.issue("web", json!({})).await?;
    scene.plane.kubectl(&["-n", &scene.name, "delete", "certificate", "web", "--cascade=orphan"]).await?;
    scene.at_rest().await?;
    assert!(scene.secrets.get("web").await?.owner_references().is_empty());
    assert_eq!(scene.issue("web", json!({})).await?["serialNumber"], first["serialNumber"]);
    Ok(())
}

#[tokio::test]
async fn a_deleted_secret_is_filled_again_and_a_spoilt_root_is_mended() -> Result<()> {
    let scene = Scene::new().await?;
    scene.issue("web", json!({})).await?;
    scene.secrets.delete("web", &DeleteParams::default()).await?;
    scene.revision("web", 2).await?;

    let good = json!(scene.secrets.get("web").await?.data);
    for spoil in [
        json!({ "data": { "ca.crt": null } }),
        json!({ "data": { "ca.crt": "" }, "metadata": { "labels": null } }),
    ] {
        patch(&scene.secrets, "web", spoil).await?;
        becomes("the data", good.clone(), || async { Ok(json!(scene.secrets.get("web").await?.data)) })
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_fight_over_the_certificate_is_throttled() -> Result<()> {
    let scene = Scene::new().await?;
    let theirs = json!({ "data": { "tls.crt": ByteString(Credential::root("theirs")?.certificate_pem()?) } });
    scene.issue("web", json!({})).await?;
    for revision in 2..=4 {
        patch(&scene.secrets, "web", theirs.clone()).await?;
        scene.revision("web", revision).await?;
    }
    patch(&scene.secrets, "web", theirs).await?;

    let waiting = scene.issuing("web", "SecretMissing").await?;
    let ready = objects::condition(&waiting, "Ready");
    assert!(
        ready["status"] == "False" && ready["message"].to_string().contains("keeps changing Secret web"),
        "{ready}"
    );
    scene
        .events(
            "web",
            &[
                "Normal Issued",
                "Normal Renewed",
                "Normal Renewed",
                "Normal Renewed",
                "Warning IssuanceThrottled",
            ],
        )
        .await?;
    scene.at_rest().await?;
    assert_eq!(scene.writes("secrets"), 4);

    // Someone who has ended the fight need not sit out the pause.
    scene.renew("web", "now").await?;
    scene.revision("web", 5).await.map(drop)
}

#[tokio::test]
async fn a_fight_over_the_root_is_throttled() -> Result<()> {
    let scene = Scene::new().await?;
    scene.issue("web", json!({})).await?;
    let good = json!(scene.secrets.get("web").await?.data);
    for _ in 0..11 {
        becomes("the data", good.clone(), || async { Ok(json!(scene.secrets.get("web").await?.data)) })
            .await?;
        patch(&scene.secrets, "web", json!({ "data": { "ca.crt": "" } })).await?;
    }
    scene.events("web", &["Normal Issued", "Warning IssuanceThrottled"]).await?;
    assert!(scene.identity("web").await?.roots.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_key_dropped_from_the_template_goes_and_others_keys_stay() -> Result<()> {
    let scene = Scene::new().await?;
    let template = json!({ "labels": { "app": "web", "old": "x" }, "annotations": { "note": "x" } });
    let first = scene.issue("web", json!({ "secretTemplate": template })).await?;
    let theirs = json!({ "theirs": "x" });
    patch(&scene.secrets, "web", json!({ "metadata": { "labels": theirs, "annotations": theirs } })).await?;

    scene
        .edit("web", json!({ "secretTemplate": { "labels": { "old": null }, "annotations": null } }))
        .await?;

    assert_eq!(scene.revision("web", 1).await?["serialNumber"], first["serialNumber"]);
    let secret = scene.secrets.get("web").await?;
    assert_eq!(json!(secret.labels()), json!({ "app": "web", "theirs": "x", key("managed"): "true" }));
    assert!(secret.annotations().contains_key("theirs") && !secret.annotations().contains_key("note"));
    Ok(())
}

#[tokio::test]
async fn unrelated_secrets_are_never_sent_to_the_controller() -> Result<()> {
    let scene = Scene::new().await?;
    scene.apply("Secret", "unrelated", json!({ "stringData": { "password": "x" } })).await?;
    scene.issue("web", json!({})).await?;

    // The selector does the same for any number of Secrets; `make bench` shows it with 30,000.
    for plural in ["secrets", "configmaps"] {
        let reads = scene.proxy.requests(&format!("/{plural}?")).into_iter().filter(|it| !it.is_write());
        let (watches, lists): (Vec<_>, Vec<_>) = reads.partition(e2e::Exchange::is_watch);
        assert!(!watches.is_empty() && !lists.is_empty());
        for read in watches.iter().chain(&lists) {
            let is_one_of_ours = ["kubetrust-trust-bundles", "kubetrust-ca"]
                .iter()
                .any(|name| read.path.contains(&format!("fieldSelector=metadata.name%3D{name}")));
            assert!(
                is_one_of_ours || read.path.contains("labelSelector=kubeca.effectivesecurity%2F"),
                "{read:?}"
            );
        }
    }
    assert_eq!(scene.proxy.requests(&scene.path("secrets/unrelated")), []);
    Ok(())
}
