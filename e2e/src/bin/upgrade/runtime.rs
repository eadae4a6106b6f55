//! runtime-policy-daemon on the saved policies of its other version, and leading a node that runs that version.

use std::fs;

use anyhow::{Result, ensure};
use e2e::runtime::{self, Daemon, PROGRAM, simulated};
use e2e::{ControlPlane, Options, eventually, manifests, step};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use crate::fixtures::{self, object};
use crate::walk::{Walk, stop};

const NAMESPACE: &str = "default";
const POLICY: &str = "blocks";

pub(crate) async fn run(walk: Walk<'_>) -> Result<()> {
    let crds = walk.first.ask(PROGRAM, "crds").await?;
    let plane = &ControlPlane::start(Options { crds, ..Options::default() }).await?;
    let client = &plane.client()?;
    let mut earlier: Option<[Daemon<'_>; 2]> = None;
    for (round, (leads, follows)) in walk.in_pairs().into_iter().enumerate() {
        step(&format!("Runtime policies: the leader of {leads}, another node of {follows}"), async {
            plane.apply(&leads.ask(PROGRAM, "crds").await?).await?;
            let leader = start(plane, "leader", earlier.as_ref().map(|it| &it[0])).await?;
            eventually("the first daemon leads", || async {
                let lease = object(plane, NAMESPACE, &format!("lease/{PROGRAM}")).await?;
                ensure!(
                    lease["spec"]["holderIdentity"].as_str().is_some_and(|it| !it.is_empty()),
                    "none does"
                );
                Ok(())
            })
            .await?;
            follows.select(PROGRAM);
            let follower = start(plane, "follower", earlier.as_ref().map(|it| &it[1])).await?;
            if round > 0 {
                // The spec has been broken since they stopped, so only their files can give the last good rules.
                leader.explain(has_restored(plane, "leader").await)?;
                follower.explain(has_restored(plane, "follower").await)?;
            }
            let uid = apply(client, &format!("192.0.2.{round}")).await?;
            leader.explain(both_are_heard(client).await)?;
            stop(&follower).await?;
            stop(&leader).await?;
            if round == 0 {
                let file = fs::read(leader.state_dir().join(format!("policies/{uid}.json")))?;
                let content = json!({
                    "policy": object(plane, NAMESPACE, &format!("runtimepolicy/{POLICY}")).await?,
                    "lease": object(plane, NAMESPACE, "lease/node-leader").await?,
                    "saved": serde_json::from_slice::<Value>(&file)?,
                });
                fixtures::keep(walk, PROGRAM, "node", content).await?;
            }
            apply(client, "nonsense").await?;
            earlier = Some([leader, follower]);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn start<'a>(plane: &'a ControlPlane, node: &str, earlier: Option<&Daemon<'a>>) -> Result<Daemon<'a>> {
    match earlier {
        Some(daemon) => daemon.restart().await,
        None => Daemon::start(plane, NAMESPACE, node, &["--pod-uid=pod-1"]).await,
    }
}

/// Denies `value` and an expression's address, and returns the policy's UID.
async fn apply(client: &Client, value: &str) -> Result<String> {
    let deny = json!({ "values": [value], "expression": "['198.51.100.1']" });
    let spec =
        json!({ "mode": "enforce", "podSelector": {}, "behaviors": [{ "network": { "deny": deny } }] });
    Ok(manifests::apply_object(client, &runtime::policy(POLICY, spec)).await?.uid().unwrap_or_default())
}

async fn has_restored(plane: &ControlPlane, node: &str) -> Result<()> {
    eventually("the node reports its last good rules", || async {
        let lease = object(plane, NAMESPACE, &format!("lease/node-{node}")).await?;
        let packed = lease["metadata"]["annotations"][simulated::REPORT].as_str().unwrap_or_default();
        let report = simulated::unpack(packed)?.to_string();
        ensure!(report.contains("the last good rules stay in force"), "it reports {report}");
        Ok(())
    })
    .await
}

/// Neither node can enforce anything, so the leader names each one whose report it has read.
async fn both_are_heard(client: &Client) -> Result<()> {
    eventually("the status has both nodes' reports", || async {
        let condition = runtime::condition(client, POLICY, "EnforcementAvailable").await?;
        let message = condition["message"].as_str().unwrap_or_default();
        ensure!(message.contains("leader: ") && message.contains("follower: "), "it is {condition}");
        Ok(())
    })
    .await
}
