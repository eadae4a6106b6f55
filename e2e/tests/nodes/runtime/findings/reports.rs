//! A Report as its pod, its daemon and the API server come and go.

use kube::ResourceExt;

use super::*;

#[tokio::test]
async fn a_recreated_pod_starts_afresh_and_its_predecessors_late_findings_are_kept_apart() -> Result<()> {
    let lab = Lab::shared().await?;
    let pods = lab.pods("kubetrust-test-namesake").await?;
    pods.start(&[pods.pod("client", "node1")]).await?;
    monitor(&lab, &pods, "namesake", deny("dns", &["*.test.invalid"])).await?;
    let reports_only = async |name: &str| {
        let report = await_results(&lab, &pods, "client", &[format!("namesake {name} 1")]).await?;
        let (uid, metadata) =
            (pods.kubectl("get pod client -o jsonpath={.metadata.uid}").await?, &report["metadata"]);
        assert_eq!(
            [&metadata["labels"]["runtime.nirmata.io/pod-uid"], &metadata["ownerReferences"][0]["uid"]],
            [&uid; 2]
        );
        anyhow::Ok(metadata["uid"].clone())
    };
    pods.sh("client", &look_up("first.test.invalid")).await?;
    let first = reports_only("first.test.invalid").await?;

    // Orphaned, so that the new pod finds the old Report still there. `--cascade=orphan` would miss it for the
    // first 30 s of the CRD, until the garbage collector has discovered that.
    let orphan = r#"{"metadata":{"ownerReferences":null}}"#;
    pods.kubectl(&format!("patch report kyverno-runtime-client --type=merge -p {orphan}")).await?;
    pods.kubectl("delete pod client").await?;
    pods.start(&[pods.pod("client", "node1")]).await?;
    pods.sh("client", &look_up("second.test.invalid")).await?;
    assert_eq!(reports_only("second.test.invalid").await?, first);

    // A pod that is deleted by force runs on for a moment.
    let go_on =
        format!("(while :; do {}; usleep 100000; done) >/dev/null 2>&1 &", look_up("late.test.invalid"));
    pods.sh("client", &go_on).await?;
    pods.kubectl("delete pod client --force --grace-period=0").await?;
    pods.start(&[pods.pod("client", "node2")]).await?;
    pods.sh("client", &look_up("third.test.invalid")).await?;
    reports_only("third.test.invalid").await?;
    eventually("the deleted pod's last findings are kept", || async {
        let targets = pods
            .kubectl("get report kubetrust-deleted-pods -o jsonpath={.results[*].properties.target}")
            .await?;
        ensure!(targets == "late.test.invalid", "it has {targets}");
        Ok(())
    })
    .await?;
    reports_only("third.test.invalid").await.map(drop)
}

#[tokio::test]
async fn a_refused_write_is_made_up_for_and_a_strangers_report_is_left_alone() -> Result<()> {
    let lab = Lab::shared().await?;
    let pods = lab.pods("kubetrust-test-refusal").await?;
    let mut taken = pods.pod("taken", "node1");
    taken["metadata"]["labels"]["app"] = json!("client");
    pods.start(&[pods.pod("client", "node1"), taken, pods.pod("server", "node1")]).await?;
    let server = pods.address("server").await?;
    let stranger = json!({
        "apiVersion": "openreports.io/v1alpha1",
        "kind": "Report",
        "metadata": { "name": "kyverno-runtime-taken", "namespace": pods.namespace },
        "results": [{ "policy": "a-scanners" }],
    });
    let version = lab.apply(stranger).await?.resource_version();
    refuse_reports(&lab, &pods).await?;
    monitor(&lab, &pods, "refusal", deny("network", &[&server])).await?;

    fetch(&pods, "client", &server, 1).await?;
    fetch(&pods, "taken", &server, 1).await?;
    await_series(&lab, r#"events_dropped_total{source="egress-observe",reason="foreign_report"}"#).await?;
    await_series(&lab, r#"report_writes_total{result="error"}"#).await?;
    assert_eq!(
        pods.kubectl("get reports -o jsonpath={.items[*].metadata.resourceVersion}").await?,
        version.unwrap()
    );
    pods.kubectl(&format!(
        "delete validatingadmissionpolicybinding,validatingadmissionpolicy {}",
        pods.namespace
    ))
    .await?;
    fetch(&pods, "client", &server, 1).await?;

    await_results(&lab, &pods, "client", &[format!("refusal {server} 2")]).await.map(drop)
}

/// Has the API server refuse new Reports in a namespace, by a policy and a binding of the namespace's name.
async fn refuse_reports(lab: &Lab, pods: &Busybox<'_>) -> Result<()> {
    let rule = json!({ "apiGroups": ["openreports.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["reports"] });
    let here = json!({ "matchLabels": { "kubernetes.io/metadata.name": pods.namespace } });
    let policy = json!({
        "matchConstraints": { "resourceRules": [rule], "namespaceSelector": here },
        "validations": [{ "expression": "false", "message": "no Reports today" }],
    });
    let binding = json!({ "policyName": pods.namespace, "validationActions": ["Deny"] });
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)]
    {
        let metadata = json!({ "name": pods.namespace });
        lab.apply(json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec })).await?;
    }
    let probe =
        json!({ "apiVersion": "openreports.io/v1alpha1", "kind": "Report", "metadata": { "name": "probe" } });
    let (probe, reports) = (serde_json::from_value(probe)?, runtime::reports(&lab.client, pods.namespace));
    eventually("Reports are refused", || async {
        let outcome =
            reports.create(&kube::api::PostParams { dry_run: true, field_manager: None }, &probe).await;
        ensure!(outcome.is_err_and(|error| error.to_string().contains("no Reports today")));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_stopping_daemon_writes_its_counts_and_the_next_goes_on_from_them() -> Result<()> {
    let lab = Lab::alone().await?;
    let pods = lab.pods("kubetrust-test-handover").await?;
    let mut quiet = pods.pod("quiet", "node1");
    quiet["metadata"]["labels"]["app"] = json!("client");
    pods.start(&[pods.pod("client", "node1"), quiet, pods.pod("server", "node1")]).await?;
    let server = pods.address("server").await?;
    monitor(&lab, &pods, "handover", deny("network", &[&server])).await?;
    let count = |count: u32| [format!("handover {server} {count}")];

    fetch(&pods, "quiet", &server, 1).await?;
    fetch(&pods, "client", &server, 3).await?;
    lab.kubectl_in(NAMESPACE, "delete pods --field-selector spec.nodeName=node1").await?;
    await_results(&lab, &pods, "client", &count(3)).await?;
    let at_rest = await_results(&lab, &pods, "quiet", &count(1)).await?;
    fetch(&pods, "client", &server, 2).await?;

    await_results(&lab, &pods, "client", &count(5)).await?;
    assert_eq!(await_results(&lab, &pods, "quiet", &count(1)).await?, at_rest);
    lab.kubectl_in(NAMESPACE, "rollout status daemonsets --timeout=3m").await.map(drop)
}
