//! An API server that fails, or whose replies are lost.

use anyhow::{Result, ensure};
use e2e::{Fault, Rule, eventually, objects};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::scene::{becomes, time};
use super::{Scene, key, shared};

async fn failed_attempts(scene: &Scene<'_>, at_least: i64) -> Result<Value> {
    eventually("enough attempts have failed", || async {
        let status = scene.status("web").await?;
        ensure!(status["failedAttempts"].as_i64() >= Some(at_least), "{status}");
        Ok(status)
    })
    .await
}

async fn successes(scene: &Scene<'_>) -> Result<Option<f64>> {
    shared()
        .await?
        .controller
        .metric("kubeca_issuance_total", &[("issuer", &scene.name), ("result", "success")])
        .await
}

#[tokio::test]
async fn a_failed_status_write_is_repaired_without_signing() -> Result<()> {
    let scene = Scene::new().await?;
    scene.issue("web", json!({})).await?;
    let outage =
        scene.proxy.add(Rule::new("PATCH", scene.path("certificates/web/status"), Fault::Fail(500)).times(3));

    scene.renew("web", "now").await?;

    let status = scene.revision("web", 2).await?;
    scene.at_rest().await?;
    assert_eq!((outage.hits(), scene.writes("secrets"), successes(&scene).await?), (3, 2, Some(2.0)));
    assert_eq!(status["serialNumber"], scene.secrets.get("web").await?.annotations()[&key("serial")]);
    assert_eq!(status["lastRenewRequest"], "now");
    Ok(())
}

#[tokio::test]
async fn a_failed_first_write_is_retried_with_the_same_leaf() -> Result<()> {
    let scene = Scene::new().await?;
    let outage = scene.proxy.add(Rule::new("POST", scene.path("secrets"), Fault::Fail(503)));
    scene.create("web", json!({})).await?;
    let first_failure = time(&failed_attempts(&scene, 1).await?["lastFailureTime"]);
    failed_attempts(&scene, 4).await?;
    let waiting = scene.issuing("web", "Initial").await?;
    let ready = objects::condition(&waiting, "Ready");
    assert!(
        ready["reason"] == "IssuanceFailed" && ready["message"].to_string().contains("HTTP 503"),
        "{ready}"
    );
    outage.remove();

    let status = scene.revision("web", 1).await?;
    let issued_at: Timestamp = scene.secrets.get("web").await?.annotations()[&key("issued-at")].parse()?;
    assert!(issued_at <= first_failure, "it was signed again at {issued_at}");
    assert_eq!(json!([status["failedAttempts"], status["lastFailureTime"]]), json!([null, null]));
    Ok(())
}

#[tokio::test]
async fn a_valid_leaf_stays_ready_while_its_renewal_fails() -> Result<()> {
    for method in ["PATCH", "GET"] {
        let scene = Scene::new().await?;
        let first = scene.issue("web", json!({})).await?;
        let outage = scene.proxy.add(Rule::new(method, scene.path("secrets"), Fault::CutBefore));
        scene.renew("web", "now").await?;

        assert_eq!(failed_attempts(&scene, 2).await?["serialNumber"], first["serialNumber"]);
        let waiting = scene.issuing("web", "Requested").await?;
        assert_eq!(
            ["Ready", "Issuing"].map(|kind| &objects::condition(&waiting, kind)["status"]),
            ["True", "True"]
        );
        outage.remove();
        scene.revision("web", 2).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_lost_reply_issues_once_and_says_so() -> Result<()> {
    let scene = Scene::new().await?;
    let cuts = ["POST", "PATCH"]
        .map(|method| scene.proxy.add(Rule::new(method, scene.path("secrets"), Fault::CutAfter).times(1)));
    scene.issue("web", json!({})).await?;
    scene.renew("web", "now").await?;
    scene.revision("web", 2).await?;
    scene.at_rest().await?;

    assert_eq!(
        (cuts.map(|cut| cut.hits()), scene.writes("secrets"), successes(&scene).await?),
        ([1, 1], 2, Some(2.0))
    );
    scene
        .events(
            "web",
            &["Warning IssuanceFailed", "Normal Issued", "Warning IssuanceFailed", "Normal Renewed"],
        )
        .await
}

#[tokio::test]
async fn a_repair_that_fails_is_explained_and_retried() -> Result<()> {
    let scene = Scene::new().await?;
    scene.issue("web", json!({})).await?;
    let outage = scene.proxy.add(Rule::new("PATCH", scene.path("secrets"), Fault::Fail(403)));
    scene.edit("web", json!({ "secretTemplate": { "labels": { "app": "web" } } })).await?;

    let conditions = failed_attempts(&scene, 1).await?["conditions"].take();
    assert!(
        conditions[0]["status"] == "True" && conditions[1]["message"].to_string().contains("HTTP 403"),
        "{conditions}"
    );
    outage.remove();
    becomes("the count", json!(null), || async { Ok(scene.status("web").await?["failedAttempts"].take()) })
        .await?;
    assert_eq!(scene.secrets.get("web").await?.labels()["app"], "web");
    Ok(())
}
