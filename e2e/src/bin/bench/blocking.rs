//! runtime-policy-daemon on a full node: its memory, and the time from applying a policy until traffic is blocked.
//!
//! It runs inside the lab, whose cgroups and pins go with it. The Node has no kubelet: its Pods are only objects, and
//! their cgroups are made here.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use e2e::runtime::sockets::{CGROUPS, is_blocked, socket_in};
use e2e::runtime::{self, PROGRAM};
use e2e::site::Site;
use e2e::{binaries, eventually, manifests, step, within};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams};
use serde_json::{Value, json};

use crate::stage::PATIENCE;
use crate::usage::{anonymous_kib, mib, peak_kib, percentile, resident_kib};

/// The name of the Node, of its namespace and of its part of the cgroup tree.
const NAME: &str = "bench-runtime";
const PINS: &str = "/sys/fs/bpf/bench-runtime";
const POLICIES: usize = 100;
const ROUNDS: usize = 21;
const TARGET: &str = "127.0.0.9";

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub(crate) async fn measure(count: usize) -> Result<Vec<(String, String)>> {
    let lab = PathBuf::from(env::var_os("TEST_LAB").context("this runs only in the lab")?);
    let (site, root) = (Site::from_env().await?, Path::new(CGROUPS).join(NAME));
    manifests::apply(&site.client, &runtime::crds().await?).await?;
    site.apply(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAME } })).await?;
    site.apply(runtime::node(NAME)).await?;
    fs::create_dir(&root)?;
    let mut command = binaries::command(binaries::built(PROGRAM)?);
    command.arg("--kubeconfig").arg(lab.join("kubeconfig")).arg("--cgroup-root").arg(&root);
    command.args([
        "--namespace",
        NAME,
        "--node-name",
        NAME,
        "--pin-dir",
        PINS,
        "--state-dir",
        "/run/bench-runtime",
    ]);
    let log = fs::File::create(lab.join("logs/bench-runtime.log"))?;
    let daemon = Daemon(command.stdout(log.try_clone()?).stderr(log).spawn()?);

    let sockets = step(&format!("Giving {PROGRAM} {count} pods and {POLICIES} policies"), async {
        let mut sockets = Vec::new();
        for at in 0..count {
            let pod = runtime::pod(NAME, &format!("pod-{at}"), NAME, json!({ "app": app(at % POLICIES) }));
            let uid = runtime::create_pod(&site.client, &pod).await?.uid().unwrap_or_default();
            let id = pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap_or_default();
            let container = format!("kubepods/pod{uid}/{}", id.trim_start_matches("containerd://"));
            sockets.push(socket_in(&root.join(container))?);
        }
        for at in 0..POLICIES {
            site.apply(standing_policy(at)).await?;
        }
        for at in 0..POLICIES.min(count) {
            runtime::await_condition(&site.client, &app(at), "Applied", "Enforcing").await?;
        }
        // Each pod gets a finding, and so a Report.
        for socket in &sockets {
            eventually("the pod is blocked", || async {
                is_blocked(socket, "127.1.0.1")?.then_some(()).context("no")
            })
            .await?;
        }
        within(PATIENCE, "each pod has a Report", || async {
            let reports = runtime::reports(&site.client, NAME).list_metadata(&Default::default()).await?;
            ensure!(reports.items.len() == count, "{} have", reports.items.len());
            Ok(())
        })
        .await?;
        Ok(sockets)
    })
    .await?;
    let (resident, data) = (mib(resident_kib(daemon.0.id())?), mib(anonymous_kib(daemon.0.id())?));

    let mut rows = Vec::new();
    for (whom, selector, watched) in [
        ("one app's pods", json!({ "matchLabels": { "app": app(0) } }), &sockets[..1]),
        ("every pod", json!({}), &sockets),
    ] {
        let mut times =
            step(&format!("Blocking {whom}, {ROUNDS} times"), rounds(&site, &selector, watched)).await?;
        let (median, slowest) = (percentile(&mut times, 50), percentile(&mut times, 100));
        rows.push((
            format!("Policy applied to traffic blocked, {whom}"),
            format!("median {median:.0} ms; slowest {slowest:.0} ms"),
        ));
    }
    let (after, peak) = (resident_kib(daemon.0.id())?, peak_kib(daemon.0.id())?);
    rows.push((
        format!("{PROGRAM} resident, {count} pods and {POLICIES} policies"),
        format!("{resident}, of which {data} is data; {} after those rounds; peak {}", mib(after), mib(peak)),
    ));
    Ok(rows)
}

fn app(at: usize) -> String {
    format!("app-{at}")
}

fn policy(name: &str, selector: &Value, behaviors: Value) -> Value {
    let namespace = json!({ "matchLabels": { "kubernetes.io/metadata.name": NAME } });
    let spec = json!({ "mode": "enforce", "namespaceSelector": namespace, "podSelector": selector, "behaviors": behaviors });
    runtime::policy(name, spec)
}

/// Twenty networks of its own, two more from an expression, and a protocol.
fn standing_policy(at: usize) -> Value {
    let values: Vec<_> = (0..20).map(|network| format!("172.{}.{at}.0/24", 10 + network)).collect();
    let expression = r#"["1", "2"].map(it, "127." + it + ".0.0/16")"#;
    let behaviors = json!([
        { "network": { "deny": { "values": values, "expression": expression } } },
        { "protocol": { "deny": { "values": ["ssh"] } } },
    ]);
    policy(&app(at), &json!({ "matchLabels": { "app": app(at) } }), behaviors)
}

/// For each round, the milliseconds from sending a new policy until the last of `sockets` is blocked.
async fn rounds(site: &Site, selector: &Value, sockets: &[UdpSocket]) -> Result<Vec<f64>> {
    let policies = runtime::policies(&site.client);
    let object = policy("timed", selector, json!([{ "network": { "deny": { "values": [TARGET] } } }]));
    let object = serde_json::from_value(object)?;
    let all_become = async |blocked: bool| {
        let begun = Instant::now();
        for socket in sockets {
            while is_blocked(socket, TARGET)? != blocked {
                ensure!(begun.elapsed() < PATIENCE, "the rules do not change");
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    };
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let begun = Instant::now();
        policies.create(&PostParams::default(), &object).await?;
        all_become(true).await?;
        times.push(begun.elapsed().as_secs_f64() * 1000.0);
        policies.delete("timed", &DeleteParams::default()).await?;
        all_become(false).await?;
    }
    Ok(times)
}
