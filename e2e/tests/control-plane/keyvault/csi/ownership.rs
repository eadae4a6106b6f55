//! What the operator deletes, and what it leaves alone.

use anyhow::Result;
use e2e::keyvault::Operator;
use e2e::manifests;
use serde_json::json;

use super::scene::{DEPLOYMENT, GATEWAY, INGRESS, SECRET, SPC, Scene, edition, uid};
use super::wire::{self, MANAGED, MSI, URI, WEB, listener};

#[tokio::test]
async fn objects_of_others_are_neither_changed_nor_deleted_whatever_their_labels() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(&[]).await?;
    let other = scene.ingress("other", json!({})).await?;
    let mut class = wire::provider_class("keyvault-shop", &other, Some("theirs"));
    class["metadata"]["ownerReferences"] = json!([]);
    let class = scene.create(SPC, class).await?;
    let mut deployment = wire::placeholder(&wire::provider_class("keyvault-blog", &other, None), None);
    deployment["metadata"] = json!({ "name": "keyvault-blog" });
    let deployment = scene.create(DEPLOYMENT, deployment).await?;

    let mut draft = scene.draft("shop", json!({ URI: WEB, MANAGED: "true" }));
    draft["spec"]["tls"][0]["secretName"] = json!("shop-tls");
    let shop = scene.create(INGRESS, draft).await?;
    let mut draft = scene.draft("blog", json!({ URI: WEB, MANAGED: "true" }));
    draft["spec"]["tls"][0]["secretName"] = json!("blog-tls");
    let blog = scene.create(INGRESS, draft).await?;

    scene.warned(INGRESS, "shop", "NameConflict", "keyvault-shop").await?;
    scene.warned(INGRESS, "blog", "NameConflict", "keyvault-blog").await?;
    assert_eq!([&scene.get(INGRESS, "shop").await?, &scene.get(INGRESS, "blog").await?], [&shop, &blog]);
    for name in ["shop", "blog"] {
        scene.annotate(INGRESS, name, json!({ URI: null, MANAGED: null })).await?;
    }
    scene.caught_up().await?;
    assert_eq!(scene.get(SPC, "keyvault-shop").await?, class);
    assert_eq!(scene.names(DEPLOYMENT).await?, ["keyvault-blog"]);
    let now = scene.get(DEPLOYMENT, "keyvault-blog").await?;
    assert_eq!((uid(&now), &now["spec"]), (uid(&deployment), &deployment["spec"]));
    assert_eq!(json!([now["metadata"]["labels"], now["metadata"]["ownerReferences"]]), json!([null, null]));

    // Once the name is free, the Ingress needs no edit.
    scene.annotate(INGRESS, "shop", json!({ URI: WEB })).await?;
    scene.caught_up().await?;
    scene.delete(SPC, "keyvault-shop").await?;
    scene.as_on_aks("keyvault-shop", &shop, None).await
}

#[tokio::test]
async fn a_removed_reference_or_owner_and_a_move_to_another_class_clean_up_an_unused_secret() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(&[]).await?;
    for name in ["plain", "moved", "classless", "deleted", "kept"] {
        scene.served(name).await?;
        scene.patch(INGRESS, name, json!({ "spec": { "tls": null } })).await?;
    }

    let plain = scene.annotate(INGRESS, "plain", json!({ URI: null })).await?;
    let moved = scene.patch(INGRESS, "moved", json!({ "spec": { "ingressClassName": "unserved" } })).await?;
    scene.patch(INGRESS, "classless", json!({ "spec": { "ingressClassName": null } })).await?;
    scene.delete(INGRESS, "deleted").await?;

    for name in ["plain", "moved", "classless", "deleted"] {
        scene.cleaned_up(&format!("keyvault-{name}")).await?;
    }
    assert_eq!(scene.names(SPC).await?, ["keyvault-kept"]);
    assert_eq!([scene.get(INGRESS, "plain").await?, scene.get(INGRESS, "moved").await?], [plain, moved]);
    Ok(())
}

#[tokio::test]
async fn the_driver_is_not_started_on_somebody_elses_secret() -> Result<()> {
    let scene = Scene::new().await?;
    let _operator = scene.start(&[]).await?;
    let secret = json!({ "metadata": { "name": "keyvault-shop" }, "stringData": { "password": "mine" } });
    scene.create(SECRET, secret).await?;
    scene.ingress("shop", json!({ URI: WEB })).await?;

    scene.warned(INGRESS, "shop", "NameConflict", "Secret keyvault-shop").await?;
    assert_eq!(scene.names(SPC).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_wrong_class_flag_deletes_nothing() -> Result<()> {
    let (scene, elsewhere) = (Scene::new().await?, Scene::new().await?);
    let operator = scene.start(&[]).await?;
    scene.served("shop").await?;
    scene.gateway("edge", json!([listener("https", WEB)])).await?;
    scene.made(DEPLOYMENT, "kv-gw-cert-edge-https").await?;
    let secret = scene.driver_secret("keyvault-shop", "served").await?;
    operator.terminate().await?;
    // One that the AKS operator made has no class annotation.
    let blog = scene.ingress("blog", json!({ URI: WEB })).await?;
    scene.apply_as_aks(SPC, wire::provider_class("keyvault-blog", &blog, None)).await?;
    let classes = scene.list(SPC).await?;

    let mistaken = elsewhere.start(&[]).await?;
    elsewhere.caught_up().await?;
    mistaken.terminate().await?;

    assert_eq!((scene.list(SPC).await?, scene.get(SECRET, "keyvault-shop").await?), (classes, secret));
    assert_eq!(scene.warnings(GATEWAY, "edge").await?, [""; 0]);
    Ok(())
}

/// On the exclusive control plane, since it serves the default class.
#[tokio::test]
async fn classes_come_from_nginx_ingress_controllers_whose_own_objects_are_untouched() -> Result<()> {
    let (plane, _turn) = crate::clusters::exclusive().await?;
    e2e::keyvault::install_crds(plane).await?;
    let (scene, client) = (Scene::on(plane).await?, plane.client()?);
    let controller = async |class: &str| {
        let controller = json!({
            "apiVersion": "approuting.kubernetes.azure.com/v1alpha1",
            "kind": "NginxIngressController",
            "metadata": { "name": class },
            "spec": { "ingressClassName": class, "controllerNamePrefix": "nginx" },
        });
        anyhow::Ok(json!(manifests::apply_object(&client, &controller).await?))
    };
    let nginx = controller(&scene.name).await?;
    let theirs = scene.apply_as_aks(SPC, wire::provider_class("keyvault-nginx-main", &nginx, None)).await?;
    let late = format!("{}-late", scene.name);
    for (name, class) in [
        ("default", json!("webapprouting.kubernetes.azure.com")),
        ("late", json!(late)),
        ("classless", json!(null)),
        ("annotated", json!(null)),
    ] {
        let mut draft = scene.draft(name, json!({ URI: WEB }));
        draft["spec"]["ingressClassName"] = class;
        if name == "annotated" {
            draft["metadata"]["annotations"]["kubernetes.io/ingress.class"] = json!(scene.name);
        }
        scene.create(INGRESS, draft).await?;
    }

    let _operator =
        Operator::start(plane, &["--msi", MSI, "--grants", &scene.grants, "--cloud", "AzurePublicCloud"])
            .await?;

    scene.served("shop").await?;
    scene.made(DEPLOYMENT, "keyvault-default").await?;
    scene.ingress("nginx-main", json!({ URI: WEB })).await?;
    scene.warned(INGRESS, "nginx-main", "NameConflict", "keyvault-nginx-main").await?;
    assert_eq!(scene.names(SPC).await?, ["keyvault-default", "keyvault-nginx-main", "keyvault-shop"]);

    controller(&late).await?;
    scene.made(DEPLOYMENT, "keyvault-late").await?;
    let before = scene.get(SPC, "keyvault-shop").await?;
    scene.patch(INGRESS, "shop", json!({ "spec": { "ingressClassName": late } })).await?;
    let after =
        scene.shows(SPC, "keyvault-shop", "/metadata/annotations/kubetrust.io~1class", json!(late)).await?;
    assert_eq!(edition(&after), edition(&before));

    // The class is no longer served, but its Ingresses have not moved.
    plane.kubectl(&["delete", "nginxingresscontrollers", &late]).await?;
    scene.caught_up().await?;
    assert_eq!(scene.names(DEPLOYMENT).await?, ["keyvault-default", "keyvault-late", "keyvault-shop"]);
    assert_eq!(scene.get(SPC, "keyvault-shop").await?, after);
    assert_eq!(scene.get(SPC, "keyvault-nginx-main").await?, theirs);
    Ok(())
}
