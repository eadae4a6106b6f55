//! The Secret's shape, repair and removal.

use anyhow::Result;
use e2e::keyvault::{self, ACCOUNT_KEY, URI_KEY};
use e2e::{Fault, Rule};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::scene::{POLL_OFTEN, Scene, VAULT, owners};

#[tokio::test]
async fn the_secret_is_repaired_from_memory_and_goes_only_when_nothing_names_it() -> Result<()> {
    let scene = Scene::new().await?;
    // This is how the API server answers when the CSI driver's CRD is not installed.
    let no_driver = scene.proxy.add(Rule::new("*", "/apis/secrets-store.csi.x-k8s.io", Fault::Fail(404)));
    let _operator = scene.start(&[]).await?;
    let (issued, secret) = scene.synced("shop").await?;
    assert!(no_driver.hits() > 0);
    assert_eq!(secret.type_.as_deref(), Some("kubernetes.io/tls"));
    assert_eq!(owners(&secret), json!([["Ingress", scene.ingresses.get("shop").await?.uid(), true]]));
    assert_eq!(secret.owner_references()[0].block_owner_deletion, None);
    assert_eq!(secret.labels()["app.kubernetes.io/managed-by"], "aks-app-routing-operator");
    assert_eq!(secret.labels()["kubernetes.azure.com/managedby"], "aks");
    assert_eq!(secret.annotations()["kubetrust.io/class"], scene.name);
    assert_eq!(secret.annotations()["kubetrust.io/not-after"].parse::<Timestamp>()?, issued.validity.end);
    let event = scene.event("shop", "CertificateSynced", "").await?;
    assert_eq!(event.type_.as_deref(), Some("Normal"));
    assert_eq!(event.source.unwrap().component.as_deref(), Some("aks-app-routing-operator"));

    for edit in [
        json!({ "stringData": { "tls.crt": "edited" } }),
        json!({ "stringData": { "tls.key": issued.renewed()?.key_pem()? } }),
        json!({ "metadata": { "labels": null }, "stringData": { "tls.crt": "" } }),
    ] {
        scene.secrets.patch("keyvault-shop", &PatchParams::default(), &Patch::Merge(&edit)).await?;
        let repaired = scene.holds("keyvault-shop", &issued).await?;
        assert_eq!((repaired.uid(), repaired.labels()), (secret.uid(), secret.labels()), "{edit}");
    }
    scene.secrets.delete("keyvault-shop", &Default::default()).await?;
    let recreated = scene.holds("keyvault-shop", &issued).await?;
    assert_eq!(scene.azure.reads(VAULT).len(), 1);

    scene.annotate("shop", URI_KEY, Some("not a URI")).await?;
    scene.event("shop", "InvalidInput", "").await?;
    scene.untouched(&recreated).await?;
    scene.annotate("shop", URI_KEY, None).await?;
    scene.event("shop", "InvalidInput", "is set without").await?;
    scene.untouched(&recreated).await?;
    scene.annotate("shop", ACCOUNT_KEY, None).await?;
    scene.event("shop", "SecretNotRenewed", "no longer asks").await?;
    scene.untouched(&recreated).await?;
    scene.drop_tls("shop").await?;
    scene.gone("keyvault-shop").await
}

#[tokio::test]
async fn a_moved_ingress_keeps_its_secret_while_it_names_it_and_a_wrong_flag_deletes_nothing() -> Result<()> {
    let scene = Scene::new().await?;
    let operator = scene.start(&[]).await?;
    let (_, stays) = scene.synced("stays").await?;
    let (_, moves) = scene.synced("moves").await?;
    let patch = Patch::Merge(json!({ "spec": { "ingressClassName": "unmanaged" } }));
    scene.ingresses.patch("moves", &PatchParams::default(), &patch).await?;
    scene.event("moves", "SecretNotRenewed", "has moved").await?;
    scene.untouched(&moves).await?;
    scene.drop_tls("moves").await?;
    scene.gone("keyvault-moves").await?;

    operator.kill()?;
    let mistyped = keyvault::Operator::on(scene.plane).direct(&scene.azure).through(&scene.proxy);
    let _operator = mistyped.args(&["--ingress-class", "mistyped"]).start().await?;
    scene.settled().await?;
    scene.untouched(&stays).await
}

#[tokio::test]
async fn a_foreign_secret_is_left_alone_whatever_its_labels() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(POLL_OFTEN).await?;
    let ours = json!({
        "app.kubernetes.io/managed-by": "aks-app-routing-operator",
        "kubernetes.azure.com/managedby": "aks",
    });
    let drivers = json!({ "secrets-store.csi.k8s.io/managed": "true" });
    let (issued, uri) = (scene.issue("shop")?, keyvault::uri(VAULT, "shop"));
    for (name, labels) in [("bare", json!({})), ("labelled", ours), ("drivers", drivers)] {
        let secret = format!("keyvault-{name}");
        let metadata = json!({ "name": secret, "namespace": scene.name, "labels": labels });
        let data = json!({ "tls.crt": "bWluZQ==", "tls.key": "bWluZQ==" });
        let kind = "kubernetes.io/tls";
        scene
            .apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "data": data }))
            .await?;
        scene.ingress_for(name, &uri).await?;
        scene.event(name, "NameConflict", &secret).await?;
    }
    for key in [URI_KEY, ACCOUNT_KEY] {
        scene.annotate("labelled", key, None).await?;
    }
    scene.settled().await?;
    let changes = scene.writes("/secrets").into_iter().filter(|write| write.status < Some(400));
    assert_eq!(changes.collect::<Vec<_>>(), []);

    scene.secrets.delete("keyvault-bare", &Default::default()).await?;
    scene.holds("keyvault-bare", &issued).await.map(drop)
}
