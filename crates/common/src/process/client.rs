//! Finds the cluster.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::Response;
use kube::client::{Body, ClientBuilder};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use tower::timeout::TimeoutLayer;

use crate::paging::PageLimit;

/// Until a reply's headers arrive, so it does not cut watches short.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn connect(program: &str, kubeconfig: Option<&Path>) -> Result<Client> {
    // Unlike kubectl, this never reads ~/.kube/config: a stray run must not act on someone's cluster.
    let mut config = match (kubeconfig, std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty())) {
        (Some(file), _) => load(Kubeconfig::read_from(file))
            .await
            .with_context(|| format!("--kubeconfig {}", file.display()))?,
        (None, Some(paths)) => {
            let merged = Kubeconfig::from_env().map(Option::unwrap_or_default);
            load(merged).await.with_context(|| format!("KUBECONFIG={}", paths.display()))?
        }
        (None, None) => Config::incluster().map_err(|error| {
            anyhow!("found no cluster; outside a pod, give --kubeconfig or set KUBECONFIG ({error})")
        })?,
    };
    // Workqueues and the election have their own backoff, which kube's hidden retries would stall.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // The API server also takes the field manager's name from this.
    config.headers.push((axum::http::header::USER_AGENT, program.parse()?));
    let builder = ClientBuilder::try_from(config).context("cannot use the cluster's credentials")?;
    Ok(builder
        .with_layer(&TimeoutLayer::new(REQUEST_TIMEOUT))
        .with_layer(&tower::layer::layer_fn(PageLimit))
        .build())
}

pub(super) fn unconnected() -> Client {
    let refuse = async |_| Err::<Response<Body>, _>(io::Error::other("there is no API server"));
    Client::new(tower::service_fn(refuse), "default")
}

async fn load(kubeconfig: Result<Kubeconfig, KubeconfigError>) -> Result<Config> {
    // After its first line, a parser's message quotes the file, which holds credentials.
    let first_line =
        |error: KubeconfigError| anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
    let options = KubeConfigOptions::default();
    Config::from_custom_kubeconfig(kubeconfig.map_err(first_line)?, &options).await.map_err(first_line)
}
