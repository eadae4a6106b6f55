//! One real daemon, which leads, among simulated ones. The DaemonSet's pods come from its real controller.

use anyhow::{Context, Result, ensure};
use e2e::runtime::simulated::{self, Report};
use e2e::runtime::{self, Daemon};
use e2e::{ControlPlane, Fault, Proxy, Rule, eventually, manifests};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::{apply, listed, says, spec, status};
use crate::runtime::control_plane;

const SOURCES: &str = "EventSourcesAvailable";

struct Fleet {
    plane: ControlPlane,
    client: Client,
    namespace: String,
}

impl Fleet {
    /// With the Nodes `a`, `b` and `real`, and the daemon's DaemonSet.
    async fn start() -> Result<Self> {
        let (plane, namespace) = control_plane().await?;
        let client = plane.client()?;
        for manifest in ["a", "b", "real"].map(runtime::node).iter().chain([&runtime::daemon_set(&namespace)])
        {
            manifests::apply_object(&client, manifest).await?;
        }
        Ok(Self { plane, client, namespace })
    }

    async fn daemon(&self, args: &[&str]) -> Result<Daemon<'_>> {
        let uid = self.pod("real").await?.uid().context("no UID")?;
        Daemon::on(&self.plane, &self.namespace, "real").args(&["--pod-uid", &uid]).args(args).start().await
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The daemon's pod that is meant for `node`.
    async fn pod(&self, node: &str) -> Result<Pod> {
        eventually(&format!("{node} has a daemon pod"), || async {
            let pods = self.pods().list(&ListParams::default()).await?;
            let is_meant = |it: &Pod| json!(it.spec).to_string().contains(&format!(r#""values":["{node}"]"#));
            pods.into_iter().find(is_meant).context("it has none")
        })
        .await
    }

    /// Has the present pod of `node` report on every policy as it is now.
    async fn report(&self, node: &str, has_pods: bool, edit: impl FnOnce(Report) -> Report) -> Result<()> {
        let empty = Report::new(node, &self.pod(node).await?.uid().context("no UID")?);
        let policies = runtime::policies(&self.client).list(&ListParams::default()).await?;
        let report = policies.iter().fold(empty, |report, policy| report.applies(policy, has_pods));
        manifests::apply_object(&self.client, &edit(report).lease(&self.namespace)).await.map(drop)
    }

    /// Says what the kubelet or the node controller would of the daemon's pod on `node`.
    async fn set_ready(&self, node: &str, status: &str) -> Result<()> {
        let patch =
            Patch::Merge(json!({ "status": { "conditions": [{ "type": "Ready", "status": status }] } }));
        self.pods().patch_status(&self.pod(node).await?.name_any(), &PatchParams::default(), &patch).await?;
        Ok(())
    }

    async fn delete_node(&self, name: &str) -> Result<()> {
        Ok(Api::<Node>::all(self.client.clone()).delete(name, &DeleteParams::default()).await.map(drop)?)
    }
}

#[tokio::test]
async fn one_node_that_cannot_enforce_is_named_until_it_is_deleted() -> Result<()> {
    let fleet = Fleet::start().await?;
    let (client, daemon) = (&fleet.client, fleet.daemon(&["--status-max-nodes=2"]).await?);
    let steps = async {
        apply(client, "blocks", spec("enforce", "192.0.2.1")).await?;
        apply(client, "watches", spec("monitor", "192.0.2.1")).await?;
        fleet.report("a", false, |it| it).await?;
        fleet.report("b", false, |it| it).await?;
        let cause = "real: there is no cgroup v2 hierarchy";
        let before = says(client, "blocks", "Applied", "EnforcementUnavailable", cause).await?;
        says(client, "watches", "Applied", "ObservationUnavailable", cause).await?;
        says(client, "watches", SOURCES, "EventSourcesUnavailable", "real: egress-observe has failed")
            .await?;
        let sources = status(client, "watches").await?["nodes"][0]["eventSources"].take();
        assert_eq!([&sources[0]["name"], &sources[0]["reason"]], ["egress-observe", "InitializationFailed"]);
        assert!(runtime::condition(client, "blocks", SOURCES).await?.is_null());

        // A healthy node reports last. It is beyond the cap, and still counts.
        fleet.report("b", true, |it| it).await?;
        runtime::await_condition(client, "blocks", "PodsMatched", "PodsMatched").await?;
        assert_eq!(listed(client, "blocks").await?, ["real", "a"]);
        assert_eq!(runtime::condition(client, "blocks", "Applied").await?, before);
        says(client, "blocks", "EnforcementAvailable", "EnforcementUnavailable", cause).await?;

        fleet.delete_node("real").await?;
        runtime::await_condition(client, "blocks", "Applied", "Enforcing").await?;
        runtime::await_condition(client, "watches", "Applied", "Monitoring").await?;
        assert_eq!(runtime::condition(client, "blocks", "EnforcementAvailable").await?["status"], "True");
        assert_eq!(runtime::condition(client, "watches", SOURCES).await?["status"], "True");
        assert_eq!(listed(client, "blocks").await?, ["a", "b"]);

        fleet.report("b", false, |it| it.source("egress-observe", "Unknown", "Starting", "")).await?;
        runtime::await_condition(client, "blocks", "Applied", "NoMatchingPods").await?;
        says(client, "watches", "Applied", "EventSourcesUnknown", "b: egress-observe is starting").await?;

        fleet.report("b", true, |it| it).await?;
        let applied = runtime::await_condition(client, "blocks", "Applied", "Enforcing").await?;
        assert_eq!(applied["observedGeneration"], 1, "a first pod needs no edit of the policy");
        Ok(())
    };
    daemon.explain(steps.await)
}

#[tokio::test]
async fn old_generations_replaced_pods_and_malformed_leases_count_as_silent() -> Result<()> {
    let fleet = Fleet::start().await?;
    let (client, daemon) = (&fleet.client, fleet.daemon(&[]).await?);
    let silent = |words| says(client, "blocks", "Applied", "NodesNotReported", words);
    let steps = async {
        fleet.delete_node("real").await?;
        apply(client, "blocks", spec("enforce", "192.0.2.1")).await?;
        fleet.report("a", true, |it| it).await?;
        fleet.report("b", true, |it| it).await?;
        runtime::await_condition(client, "blocks", "Applied", "Enforcing").await?;

        apply(client, "blocks", spec("enforce", "192.0.2.2")).await?;
        assert_eq!(silent("2 of 2 nodes have not reported: a, b").await?["status"], "Unknown");
        let status = status(client, "blocks").await?;
        assert!(status["conditions"][1].is_null() && status["nodes"].is_null(), "{status}");

        // Nor does a report count in the Lease of another node.
        let policy = runtime::policies(client).get("blocks").await?;
        let mut misplaced = Report::new("b", "").applies(&policy, true).lease(&fleet.namespace);
        misplaced["metadata"]["name"] = json!("node-real-b");
        manifests::apply_object(client, &misplaced).await?;
        manifests::apply_object(client, &simulated::lease(&fleet.namespace, "b", "v1:AAAA")).await?;
        fleet.report("a", true, |it| it).await?;
        silent("1 of 2 nodes have not reported: b").await?;
        assert_eq!(listed(client, "blocks").await?, ["a"]);
        let logs = daemon.logs();
        ensure!(logs.contains("it is damaged or too large") && logs.contains("it is about another node"));

        let old = fleet.pod("a").await?;
        fleet.pods().delete(&old.name_any(), &DeleteParams::default()).await?;
        fleet.report("b", true, |it| it).await?;
        silent("1 of 2 nodes have not reported: a").await?;
        assert_eq!(listed(client, "blocks").await?, ["b"]);

        fleet.report("a", true, |it| it).await?;
        runtime::await_condition(client, "blocks", "Applied", "Enforcing").await.map(drop)
    };
    daemon.explain(steps.await)
}

#[tokio::test]
async fn a_dead_daemon_a_node_without_one_and_a_deleted_daemon_set_each_end_enforcing() -> Result<()> {
    let fleet = Fleet::start().await?;
    let (client, daemon) = (&fleet.client, fleet.daemon(&[]).await?);
    let applied = |reason, words| says(client, "blocks", "Applied", reason, words);
    let steps = async {
        fleet.delete_node("real").await?;
        apply(client, "blocks", spec("enforce", "192.0.2.1")).await?;
        fleet.report("a", true, |it| it).await?;
        fleet.report("b", true, |it| it).await?;
        applied("Enforcing", "").await?;
        let labels = [("policy", "blocks"), ("reason", "Enforcing")];
        eventually("the metric says so too", || async {
            ensure!(daemon.metric("nirmata_runtime_policy_applied", &labels).await? == Some(1.0));
            Ok(())
        })
        .await?;

        fleet.set_ready("b", "False").await?;
        assert_eq!(applied("DaemonNotReady", "not Ready on b,").await?["status"], "Unknown");

        // Node b leaves the DaemonSet. Its pods matter only if the policy would block them.
        let mut daemon_set = runtime::daemon_set(&fleet.namespace);
        daemon_set["spec"]["updateStrategy"] = json!({ "type": "OnDelete" });
        daemon_set["spec"]["template"]["spec"]["nodeSelector"] = json!({ "pool": "covered" });
        fleet.plane.kubectl(&["label", "node", "a", "pool=covered"]).await?;
        let web = || json!({ "app": "web" });
        runtime::create_pod(client, &runtime::pod("default", "other", "b", json!({}))).await?;
        runtime::create_pod(client, &runtime::pod("kube-system", "exempt", "b", web())).await?;
        manifests::apply_object(client, &daemon_set).await?;
        applied("Enforcing", "").await?;
        runtime::create_pod(client, &runtime::pod("default", "web", "b", web())).await?;
        applied("NodesNotCovered", "does not run: b").await?;

        // The pods and their Leases stay.
        let delete = ["-n", &fleet.namespace, "delete", "daemonset", runtime::PROGRAM, "--cascade=orphan"];
        fleet.plane.kubectl(&delete).await?;
        assert_eq!(applied("DaemonSetDeleted", "").await?["status"], "False");
        assert!(listed(client, "blocks").await?.is_empty());
        Ok(())
    };
    daemon.explain(steps.await)
}

#[tokio::test]
async fn a_leader_that_stops_leaves_no_policy_enforcing() -> Result<()> {
    let fleet = Fleet::start().await?;
    let (client, proxy) = (&fleet.client, Proxy::start(&fleet.plane)?);
    let uid = fleet.pod("real").await?.uid().context("no UID")?;
    let launch = Daemon::on(&fleet.plane, &fleet.namespace, "real").args(&["--pod-uid", &uid]);
    let daemon = launch.through(&proxy).start().await?;
    let steps = async {
        apply(client, "blocks", spec("enforce", "192.0.2.1")).await?;
        fleet.report("a", true, |it| it).await?;
        fleet.report("b", true, |it| it).await?;
        runtime::await_condition(client, "blocks", "Applied", "EnforcementUnavailable").await?;
        // This takes the place of the daemon's own report, which it must not restore.
        let _refusal = proxy.add(Rule::new("PATCH", "/leases/node-real", Fault::Fail(500)));
        fleet.report("real", true, |it| it).await?;
        runtime::await_condition(client, "blocks", "Applied", "Enforcing").await?;
        assert!(daemon.terminate().await?.success());
        let applied = runtime::condition(client, "blocks", "Applied").await?;
        assert_eq!([&applied["status"], &applied["reason"]], ["Unknown", "DaemonNotReady"]);
        Ok(())
    };
    daemon.explain(steps.await)
}
