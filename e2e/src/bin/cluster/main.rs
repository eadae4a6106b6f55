//! A throwaway cluster with our programs on it: `make demo`, `make up` and `make down`.

mod background;
mod demo_certificates;
mod demo_keyvault;
mod demo_pods;
mod demo_registration;
mod demo_runtime;
mod walk;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use e2e::{ControlPlane, Controller, Options, binaries, objects, step};

/// Runs kubetrust on a throwaway control plane.
#[derive(Parser)]
struct Flags {
    /// What to do, in order
    #[arg(required = true)]
    actions: Vec<Action>,
    /// Where a cluster that stays up keeps its files [default: .cluster in the repository]
    #[arg(long)]
    dir: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// Renew a certificate, join a hub and serve an Ingress from a stand-in for Key Vault, then clean up
    Demo,
    /// Give pods identities, on the cluster that `scripts/on-nodes` provides
    DemoPods,
    /// Take a Service and a protocol from a running pod, on such a cluster
    DemoRuntime,
    /// Start a cluster and leave it running
    Up,
    /// Stop that cluster
    Down,
    /// The process that `up` leaves behind
    #[value(hide = true)]
    Serve,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    let dir = std::path::absolute(flags.dir.unwrap_or_else(|| binaries::repository().join(".cluster")))?;
    for action in flags.actions {
        perform(action, &dir).await?;
    }
    Ok(())
}

async fn perform(action: Action, dir: &Path) -> Result<()> {
    match action {
        Action::Demo => walk::without_nodes().await,
        Action::DemoPods => demo_pods::run().await,
        Action::DemoRuntime => demo_runtime::run().await,
        Action::Up => background::up(dir),
        Action::Down => background::down(dir).await,
        Action::Serve => background::serve(dir).await,
    }
}

/// Starts the control plane and the controller, and applies the examples.
async fn start(options: Options) -> Result<(ControlPlane, Controller)> {
    let title = "Starting etcd, kube-apiserver and kube-controller-manager on loopback";
    let plane = step(title, ControlPlane::start(options)).await?;
    let controller =
        step("Starting cert-controller on its embedded CA", Controller::on(&plane).start()).await?;
    let examples = binaries::repository().join("examples/cert-controller");
    let applied = step("Applying examples/cert-controller", plane.apply_path(examples)).await?;
    step("Waiting for the Certificates to turn Ready", async {
        for object in
            applied.iter().filter(|it| it.types.as_ref().is_some_and(|types| types.kind == "Certificate"))
        {
            let api = objects::certificates(
                &plane.client()?,
                object.metadata.namespace.as_deref().unwrap_or_default(),
            );
            objects::ready(&api, object.metadata.name.as_deref().unwrap_or_default()).await?;
        }
        Ok(())
    })
    .await?;
    Ok((plane, controller))
}
