use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use e2e::{eventually, metrics, within};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt};

use super::shared;

#[tokio::test]
async fn what_a_custom_resource_owns_is_collected_with_it() -> Result<()> {
    let (plane, _) = shared().await?;
    let namespace = plane.namespace("collect").await?;
    let widget = format!(
        "{{apiVersion: test.kubetrust.io/v1, kind: Widget, metadata: {{name: w, namespace: {namespace}}}}}"
    );
    let uid = plane.apply(&widget).await?[0].uid().unwrap();
    let owned = format!(
        "
apiVersion: v1
kind: ConfigMap
metadata:
  name: owned
  namespace: {namespace}
  ownerReferences: [{{apiVersion: test.kubetrust.io/v1, kind: Widget, name: w, uid: '{uid}'}}]"
    );
    plane.apply(&owned).await?;

    plane.kubectl(&["-n", &namespace, "delete", "widget", "w"]).await?;

    let maps = Api::<ConfigMap>::namespaced(plane.client()?, &namespace);
    eventually("the ConfigMap is collected", || async {
        ensure!(maps.get_opt("owned").await?.is_none(), "it still exists");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn apply_refuses_an_unknown_field() -> Result<()> {
    let (plane, _) = shared().await?;
    let misspelt = "{apiVersion: v1, kind: ConfigMap, metadata: {name: typo}, dada: {a: b}}";
    let error = format!("{:#}", plane.apply(misspelt).await.unwrap_err());
    assert!(error.contains("ConfigMap typo") && error.contains("dada"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_missed_deadline_reports_the_wait_and_its_last_failure() {
    let check = || async { Err::<(), _>(anyhow!("it is raining")) };
    let error = within(Duration::from_millis(200), "the sun shines", check).await.unwrap_err();
    assert_eq!(format!("{error:#}"), "gave up after 200ms waiting until the sun shines: it is raining");
}

#[test]
fn a_sample_sums_the_series_with_exactly_that_name_and_those_labels() {
    let text = "# HELP hits Hits.\nhits{kind=\"a\",ok=\"y\"} 1\nhits{kind=\"ab\",ok=\"y\"} 2\n\
                hits{subkind=\"a\"} 4\nhits_total 8\n";
    for (name, labels, want) in [
        ("hits", &[][..], Some(7.0)),
        ("hits", &[("kind", "a")], Some(1.0)),
        ("hits", &[("ok", "y"), ("kind", "ab")], Some(2.0)),
        ("hits", &[("kind", "c")], None),
        ("hits_total", &[], Some(8.0)),
        ("hit", &[], None),
    ] {
        assert_eq!(metrics::sample(text, name, labels), want, "{name} {labels:?}");
    }
}
