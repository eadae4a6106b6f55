//! Real daemons: what they write, when, and who leads.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::runtime::{self, Daemon, simulated};
use e2e::{Fault, Proxy, Rule, eventually};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::events::v1::Event;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use super::{apply, listed, says, spec, status};
use crate::runtime::control_plane;

/// Longer than the debounce, the gap between two writes of a status, and the shortest evaluation interval.
const REST: Duration = Duration::from_secs(8);

/// Its writes of its report and of status. The election's are heartbeats.
fn writes(proxy: &Proxy) -> [usize; 2] {
    ["/leases/node-", "/status"].map(|path| proxy.writes(path).len())
}

/// Every daemon watches the DaemonSet once, for its deletion.
fn leaders_watches(proxy: &Proxy, namespace: &str) -> [usize; 4] {
    ["/leases", "/nodes", "/daemonsets", &format!("/{namespace}/pods")].map(|path| proxy.open_watches(path))
}

#[tokio::test]
async fn one_daemon_leads_all_rest_and_the_last_report_is_not_lost() -> Result<()> {
    let (plane, namespace) = control_plane().await?;
    let (client, proxies) = (&plane.client()?, [Proxy::start(&plane)?, Proxy::start(&plane)?]);
    let leases = Api::<Lease>::namespaced(client.clone(), &namespace);
    let first = Daemon::on(&plane, &namespace, "first").through(&proxies[0]).args(&["--pod-uid=pod-1"]);
    let leader = first.start().await?;
    eventually("the first leads", || async { Ok(leases.get(runtime::PROGRAM).await?) }).await?;
    let standby = Daemon::on(&plane, &namespace, "second").through(&proxies[1]).start().await?;
    let steps = async {
        let mut repeated = spec("enforce", "192.0.2.1");
        repeated["evaluationInterval"] = json!("5s");
        repeated["behaviors"][0]["network"]["deny"]["expression"] = json!("['192.0.2.2']");
        apply(client, "blocks", repeated).await?;
        says(client, "blocks", "Applied", "EnforcementUnavailable", "; second: ").await?;
        assert_eq!(runtime::condition(client, "blocks", "PodsMatched").await?["reason"], "NoMatchingPods");
        assert_eq!(listed(client, "blocks").await?, ["first", "second"]);
        leader.wait_until_unready("nothing can be enforced: there is no cgroup v2 hierarchy").await?;
        crate::operations::queries::are_answered(runtime::PROGRAM, &leader).await?;
        let policy = runtime::policies(client).get("blocks").await?;
        assert_eq!(crate::operations::health::of(&policy).await?, "Degraded");

        let lease = leases.get("node-first").await?;
        let (owner, report) = (&lease.owner_references()[0], &lease.annotations()[simulated::REPORT]);
        assert_eq!([&owner.kind, &owner.name], ["Node", "first"]);
        assert_eq!(simulated::unpack(report)?["podUID"], "pod-1");
        assert_eq!(
            proxies.each_ref().map(|it| leaders_watches(it, &namespace)),
            [[1, 1, 2, 1], [0, 0, 1, 0]]
        );

        let before = proxies.each_ref().map(writes);
        sleep(REST).await;
        assert_eq!((proxies.each_ref().map(writes), before[1][1]), (before, 0));
        assert_eq!(leases.get(runtime::PROGRAM).await?.annotations()["kubetrust.io/candidates"], "2");

        // The write that tells of a first pod fails, and the daemon stops long before it would try again.
        let refusal = proxies[0].add(Rule::new("PATCH", "/leases/node-first", Fault::Fail(500)).times(1));
        runtime::create_pod(client, &runtime::pod("default", "web", "first", json!({ "app": "web" })))
            .await?;
        eventually("the write has failed", || async {
            (refusal.hits() == 1).then_some(()).context("not yet")
        })
        .await?;
        assert!(leader.terminate().await?.success());
        let matched = runtime::await_condition(client, "blocks", "PodsMatched", "PodsMatched").await?;
        let nodes = status(client, "blocks").await?["nodes"].take();
        assert_eq!([&nodes[0]["podsMatched"], &nodes[1]["podsMatched"]], [true, false]);
        assert_eq!((&matched["observedGeneration"], writes(&proxies[1])[1]), (&json!(1), 1));

        // A daemon that never gets to sync leaves its predecessor's report alone, even as it stops.
        let (before, _outage) =
            (writes(&proxies[0]), proxies[0].add(Rule::new("GET", "/pods", Fault::Fail(500))));
        let blind = first.spawn().await?;
        blind.wait_until_unready("/pods").await?;
        assert!(blind.terminate().await?.success());
        assert_eq!(writes(&proxies[0]), before);
        Ok(())
    };
    standby.explain(leader.explain(steps.await))
}

#[tokio::test]
async fn a_condition_that_turns_bad_makes_one_event_that_counts_repeats() -> Result<()> {
    let (plane, namespace) = control_plane().await?;
    let (client, daemon) =
        (&plane.client()?, Daemon::start(&plane, &namespace, "only", &["--events-enabled"]).await?);
    let events = Api::<Event>::namespaced(client.clone(), "default");
    let event = async |uid: &str, kind: &str, count: Option<i32>| {
        let digest = openssl::sha::sha256(format!("{uid}:{kind}").as_bytes());
        let suffix: String = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        eventually(&format!("the event on {kind} has the count {count:?}"), || async {
            let event = events.get(&format!("kyverno-runtime-policyerror-{suffix}")).await?;
            ensure!(event.series.as_ref().map(|it| it.count) == count, "its series is {:?}", event.series);
            Ok(json!(event))
        })
        .await
    };
    let steps = async {
        let uid = apply(client, "broken", spec("enforce", "192.0.2.0/33")).await?.uid().context("no UID")?;
        let first = event(&uid, "Applied", None).await?;
        let fields = ["type", "reason", "action", "reportingController"].map(|field| &first[field]);
        assert_eq!(fields, ["Warning", "PolicyError", "Apply", "kyverno-runtime"]);
        assert_eq!([&first["regarding"]["name"], &first["regarding"]["uid"]], ["broken", &uid]);
        let note = first["note"].as_str().unwrap();
        assert!(note.contains("CompileFailed") && note.contains("192.0.2.0/33"), "{note}");

        apply(client, "broken", spec("enforce", "192.0.2.0/34")).await?;
        event(&uid, "Applied", Some(2)).await?;

        // The next leader goes on counting.
        daemon.terminate().await?;
        let _successor = daemon.restart().await?;
        apply(client, "broken", spec("enforce", "none.default.svc.cluster.local")).await?;
        event(&uid, "Applied", Some(3)).await?;
        let note = event(&uid, "TargetsValid", None).await?["note"].take();
        assert!(note.as_str().unwrap().contains("UnresolvedServices"), "{note}");
        let errors = events.list(&ListParams::default().fields("reason=PolicyError")).await?;
        assert_eq!(errors.items.len(), 2);
        Ok(())
    };
    daemon.explain(steps.await)
}

#[tokio::test]
async fn the_table_and_the_metric_give_each_policys_cause() -> Result<()> {
    let (plane, namespace) = control_plane().await?;
    let (client, daemon) = (&plane.client()?, Daemon::start(&plane, &namespace, "only", &[]).await?);
    let cases = [
        ("misspelt", "bd.default.svc.cluster.local", "UnresolvedServices", "bd.default"),
        ("broken", "192.0.2.0/33", "CompileFailed", "deny.values[0]"),
        ("sound", "192.0.2.1", "EnforcementUnavailable", "only: there is no cgroup v2"),
    ];
    let steps = async {
        for (policy, value, ..) in cases {
            apply(client, policy, spec("enforce", value)).await?;
        }
        for (policy, _, reason, cause) in cases {
            eventually(&format!("{policy} shows {reason}"), || async {
                let table = plane.kubectl(&["get", "rpol", policy]).await?;
                ensure!(["False", reason, cause].iter().all(|part| table.contains(part)), "{table}");
                let labels = [("policy", policy), ("reason", reason)];
                ensure!(daemon.metric("nirmata_runtime_policy_applied", &labels).await? == Some(0.0));
                Ok(())
            })
            .await?;
            let stored = runtime::policies(client).get(policy).await?;
            assert_eq!(crate::operations::health::of(&stored).await?, "Degraded");
        }
        plane.kubectl(&["delete", "rpol", "--all"]).await?;
        eventually("the series go with their policies", || async {
            ensure!(!daemon.metrics().await?.contains("nirmata_runtime_policy_applied{"));
            Ok(())
        })
        .await
    };
    daemon.explain(steps.await)
}
