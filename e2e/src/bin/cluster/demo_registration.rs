//! The part of `make demo` in which one cluster joins another, and is then shut out.

use anyhow::Result;
use e2e::registration::{ACCEPTED, AVAILABLE, Agent, Hub};
use e2e::{ControlPlane, Options, Program, eventually, step};
use serde_json::json;

use crate::walk::show;

const CLUSTER: &str = "prod";

pub(crate) async fn run(managed: &ControlPlane) -> Result<()> {
    let hub = step(
        "Starting a second cluster as the hub, with registration-approver",
        Hub::start(Options::default(), &[]),
    )
    .await?;
    let title =
        format!("On the hub: registration-approver bootstrap-kubeconfig --server {}", hub.plane.url());
    let bootstrap = step(&title, hub.print_bootstrap_kubeconfig()).await?;

    let (cluster, agent) = (hub.cluster(CLUSTER)?, Agent::install(managed, CLUSTER, &bootstrap).await?);
    let title = format!("On ours: starting registration-agent with that file and the name {CLUSTER}");
    let program = step(&title, agent.spawn()).await?;
    program.wait_until_unready("waiting for approval").await?;
    show_readyz(&program).await?;

    // The agent learns of a denial from its heartbeats, and the demo should not wait a minute for one.
    eventually("the ManagedCluster exists", || cluster.set(json!({ "leaseDurationSeconds": 2 }))).await?;
    show(&hub.plane, &format!("certificate approve {}", cluster.pending_request().await?)).await?;
    show(&hub.plane, &accept(true)).await?;
    step("Waiting for the cluster to turn Available", async {
        program.wait_until_ready().await?;
        cluster.condition(AVAILABLE, "True").await
    })
    .await?;
    show(&hub.plane, "get managedclusters").await?;

    show(&hub.plane, &accept(false)).await?;
    step("Waiting for the hub to withdraw the cluster's access", async {
        cluster.condition(ACCEPTED, "False").await?;
        program.wait_until_unready("the hub does not accept this cluster").await
    })
    .await?;
    show_readyz(&program).await?;
    println!("\nThe agent's key never left its cluster. The hub is removed now.");
    Ok(())
}

fn accept(is_accepted: bool) -> String {
    format!(
        "patch managedcluster {CLUSTER} --type=merge -p {}",
        json!({ "spec": { "hubAcceptsClient": is_accepted } })
    )
}

async fn show_readyz(agent: &Program) -> Result<()> {
    let (status, body) = agent.readyz().await?;
    println!("\nThe agent's /readyz answers {status}: {}", body.trim_end());
    Ok(())
}
