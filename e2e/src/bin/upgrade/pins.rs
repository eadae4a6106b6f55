//! runtime-policy-daemon takes over the programs and maps that its other version pinned, with no gap.
//!
//! It runs only inside the lab, whose cgroups and pins go with it.

use std::net::UdpSocket;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use e2e::runtime::sockets::{CGROUPS, is_blocked, socket_in};
use e2e::runtime::{self, Daemon, PROGRAM};
use e2e::{ControlPlane, Options, eventually, manifests, step};
use kube::ResourceExt;
use serde_json::json;

use crate::walk::{Walk, stop};

const NAMESPACE: &str = "default";
const NODE: &str = "node";
const DENIED: &str = "127.0.0.9";
const ALLOWED: &str = "127.0.0.10";

pub(crate) async fn run(walk: Walk<'_>) -> Result<()> {
    let crds = walk.first.ask(PROGRAM, "crds").await?;
    let plane = &ControlPlane::start(Options { crds, ..Options::default() }).await?;
    let (client, name) = (&plane.client()?, format!("from {}", walk.first).replace(' ', "-"));
    let (cgroups, pins) = (Path::new(CGROUPS).join(&name), Path::new("/sys/fs/bpf").join(&name));
    let pod = runtime::pod(NAMESPACE, "limited", NODE, json!({}));
    let uid = eventually("a pod is created", || runtime::create_pod(client, &pod)).await?.uid();
    let socket = &socket_in(&cgroups.join(format!("kubepods/pod{}/main", uid.unwrap_or_default())))?;
    let flags = [format!("--cgroup-root={}", cgroups.display()), format!("--pin-dir={}", pins.display())];
    let launch = Daemon::on(plane, NAMESPACE, NODE).args(&flags.each_ref().map(String::as_str));

    // Each daemon proves that it has taken over by allowing one more address.
    let await_rules = async |round: usize| {
        let newly_allowed = format!("127.0.1.{round}");
        let network = json!({ "deny": { "values": ["*"] }, "allow": { "values": [ALLOWED, newly_allowed] } });
        let spec = json!({ "mode": "enforce", "podSelector": {}, "behaviors": [{ "network": network }] });
        manifests::apply_object(client, &runtime::policy("limits", spec)).await?;
        eventually("only this daemon's rules are in force", || async {
            ensure!(is_blocked(socket, DENIED)? && !is_blocked(socket, &newly_allowed)?, "others are");
            ensure!(fs::read_dir(&pins)?.count() == 1, "two layouts are pinned");
            Ok(())
        })
        .await
    };
    let mut daemon = launch.start().await?;
    daemon.explain(await_rules(1).await)?;
    for (round, version) in [(2, walk.second), (3, walk.first)] {
        let (is_over, prober) = probe(socket.try_clone()?);
        daemon = step(&format!("Runtime policies: {version} takes over the pins"), async {
            stop(&daemon).await?;
            plane.apply(&version.ask(PROGRAM, "crds").await?).await?;
            let successor = daemon.restart().await?;
            successor.explain(await_rules(round).await)?;
            Ok(successor)
        })
        .await?;
        is_over.store(true, Ordering::Relaxed);
        let count = prober.join().ok().context("the prober panicked")??;
        println!("  Meanwhile {count} denied packets were blocked, and as many allowed ones passed.");
    }
    stop(&daemon).await
}

/// Sends a denied and an allowed packet in turn, without a pause, until it is told to stop. It gives the number of pairs.
fn probe(socket: UdpSocket) -> (Arc<AtomicBool>, thread::JoinHandle<Result<u64>>) {
    let is_over = Arc::new(AtomicBool::new(false));
    let stops = is_over.clone();
    let prober = thread::spawn(move || {
        let mut count = 0;
        while !stops.load(Ordering::Relaxed) {
            ensure!(is_blocked(&socket, DENIED)?, "a packet to {DENIED} passed");
            ensure!(!is_blocked(&socket, ALLOWED)?, "a packet to {ALLOWED} was blocked");
            count += 1;
        }
        Ok(count)
    });
    (is_over, prober)
}
