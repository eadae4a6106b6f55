//! Findings that outlast their pods.

use kube::ResourceExt;
use kube::api::ListParams;

use super::*;

/// The template of a pod that looks up `name`, and ends a second later.
fn short_lived(pods: &Busybox<'_>, name: &str) -> Value {
    let mut spec = pods.pod("client", "")["spec"].take();
    spec["containers"] = json!([Busybox::container("main", &format!("{}; sleep 1", look_up(name)))]);
    spec["restartPolicy"] = json!("Never");
    json!({ "metadata": { "labels": { "app": "client" } }, "spec": spec })
}

/// Waits until the Reports of a namespace hold just these results, each as `REPORT OWNER TARGET COUNT`.
async fn await_reports(lab: &Lab, pods: &Busybox<'_>, want: &[&str]) -> Result<()> {
    eventually(&format!("the Reports hold {want:?}"), || async {
        let mut lines = Vec::new();
        for report in runtime::reports(&lab.client, pods.namespace).list(&ListParams::default()).await? {
            let owner = report.owner_references().first().map_or("-", |owner| &owner.kind);
            let results = report.data["results"].as_array().filter(|results| !results.is_empty());
            for result in results.context("a Report is empty")? {
                let finding = words([&result["properties"]["target"], &result["properties"]["count"]]);
                lines.push(format!("{} {owner} {finding}", report.name_any()));
            }
        }
        ensure!(lines == want, "they hold {lines:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn findings_outlast_pods_and_jobs_until_their_workload_or_their_policy_goes() -> Result<()> {
    let lab = Lab::shared().await?;
    let pods = lab.pods("kubetrust-test-jobs").await?;
    lab.set_policy("jobs", "monitor", &pods, "client", deny("dns", &["*.test.invalid"])).await?;
    lab.applied("jobs", "NoMatchingPods").await?;
    let object = |kind: &str, name: &str, spec: Value| {
        let metadata = json!({ "name": name, "namespace": pods.namespace });
        json!({ "apiVersion": "batch/v1", "kind": kind, "metadata": metadata, "spec": spec })
    };
    let job = |name: &str| json!({ "template": short_lived(&pods, name), "ttlSecondsAfterFinished": 0 });
    let schedule = json!({ "schedule": "@daily", "suspend": true, "jobTemplate": { "spec": job("backup.test.invalid") } });
    let cron_job = lab.apply(object("CronJob", "backup", schedule)).await?;
    let owner = json!({ "apiVersion": "batch/v1", "kind": "CronJob", "name": "backup", "uid": cron_job.uid(), "controller": true });

    // These are named and owned as the CronJob's own runs would be, which come a minute apart.
    for (minute, node) in [(29_981_234, "node1"), (29_981_235, "node2")] {
        let mut run = object("Job", &format!("backup-{minute}"), job("backup.test.invalid"));
        run["metadata"]["ownerReferences"] = json!([owner]);
        run["spec"]["template"]["spec"]["nodeName"] = json!(node);
        lab.apply(run).await?;
    }
    lab.apply(object("Job", "migrate", json!({ "template": short_lived(&pods, "migrate.test.invalid") })))
        .await?;
    pods.kubectl("wait job/migrate --for=condition=Complete --timeout=2m").await?;
    pods.kubectl("delete pods -l job-name=migrate").await?;

    let backup = "kubetrust-cronjob-backup CronJob backup.test.invalid 2";
    await_reports(&lab, &pods, &[backup, "kubetrust-job-migrate Job migrate.test.invalid 1"]).await?;

    pods.kubectl("create rolebinding viewer --clusterrole=view --user=viewer").await?;
    eventually("a viewer reads Reports", || pods.kubectl("get reports --as=viewer")).await?;
    assert!(pods.kubectl("delete reports --all --as=viewer").await.is_err());
    assert!(pods.kubectl("get reports --all-namespaces --as=viewer").await.is_err());

    pods.kubectl("delete job migrate").await?;
    await_reports(&lab, &pods, &[backup]).await?;
    lab.delete_policy("jobs").await?;
    await_reports(&lab, &pods, &[]).await
}
