//! Objects that come back from a backup, with new UIDs and without owner references.

use anyhow::Result;
use e2e::keyvault::as_restored;
use serde_json::json;

use super::scene::{DEPLOYMENT, INGRESS, SPC, Scene, typed, uid};
use super::wire::{URI, controlled_by};

#[tokio::test]
async fn restored_objects_are_adopted_and_renew_whichever_comes_first() -> Result<()> {
    let (scene, name) = (Scene::new().await?, "keyvault-shop");
    let mut operator = scene.start(&[]).await?;
    scene.served("shop").await?;
    let mut backup = Vec::new();
    for (kind, name) in [(DEPLOYMENT, name), (SPC, name), (INGRESS, "shop")] {
        backup.push((kind, as_restored(&typed(kind, scene.get(kind, name).await?))));
    }

    for is_running in [true, false] {
        scene.delete(INGRESS, "shop").await?;
        scene.cleaned_up(name).await?;
        if !is_running {
            operator.terminate().await?;
        }
        let mut restored = Vec::new();
        for (kind, object) in &backup {
            restored.push(scene.create(*kind, object.clone()).await?);
            if is_running {
                scene.caught_up().await?;
            }
        }
        if !is_running {
            operator = scene.start(&[]).await?;
        }

        scene.shows(SPC, name, "/metadata/ownerReferences", controlled_by(&restored[2])).await?;
        scene.shows(DEPLOYMENT, name, "/metadata/ownerReferences", controlled_by(&restored[1])).await?;
        scene.resumed(name, &restored[2]).await?;
        assert_eq!(uid(&scene.get(DEPLOYMENT, name).await?), uid(&restored[0]));
    }
    let uri = "https://other-vault.vault.azure.net/certificates/web";
    scene.annotate(INGRESS, "shop", json!({ URI: uri })).await?;
    scene.shows(SPC, name, "/spec/parameters/keyvaultName", json!("other-vault")).await?;
    assert_eq!(scene.warnings(INGRESS, "shop").await?, [""; 0]);
    Ok(())
}
