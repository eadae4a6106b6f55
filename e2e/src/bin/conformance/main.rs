//! Checks that other projects' own files work with our programs: `make conformance UPSTREAM=DIR`.

mod kubeca;
mod kubernetes;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Runs other projects' manifests, configs and fixtures against our programs.
#[derive(Parser)]
struct Flags {
    /// A folder that holds `kubeca/` and `kubernetes/`; docs/testing.md says what is in each
    upstream: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let upstream = Flags::parse().upstream;
    let fixtures = upstream.join("kubernetes");
    if fixtures.is_dir() {
        kubernetes::check(&fixtures)?;
    } else {
        println!("NOT RUN: Kubernetes' fixtures, as there is no folder {}.", fixtures.display());
    }
    let is_kubeca = upstream.join(kubeca::CA_CONFIG).exists();
    kubeca::check(&if is_kubeca { upstream } else { upstream.join("kubeca") }).await
}
