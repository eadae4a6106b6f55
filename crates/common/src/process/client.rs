//! Finds the cluster.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::{HeaderMap, Response, StatusCode};
use kube::client::{Body, ClientBuilder};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use tower::timeout::TimeoutLayer;
use tower::util::MapResponseLayer;

use crate::Clock;
use crate::paging::PageLimit;

/// Until a reply's headers arrive, so it does not cut watches short.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn connect(program: &str, kubeconfig: Option<&Path>, clock: Clock) -> Result<Client> {
    build_client(program, find_cluster(kubeconfig).await?, move |_, headers| clock.note_reply(headers))
}

/// The cluster of `--kubeconfig`, else of `KUBECONFIG`, else the pod's own.
pub async fn find_cluster(kubeconfig: Option<&Path>) -> Result<Config> {
    // Unlike kubectl, this never reads ~/.kube/config: a stray run must not act on someone's cluster.
    Ok(match (kubeconfig, std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty())) {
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
    })
}

/// The CAs by which a client verifies its cluster, as PEM, unless those are the system's.
pub fn roots_pem(config: &Config) -> Result<Option<Vec<u8>>> {
    let pem = match &config.root_cert_file {
        Some(file) => std::fs::read(file).with_context(|| file.display().to_string())?,
        None => {
            let roots =
                config.root_cert.iter().flatten().map(|der| openssl::x509::X509::from_der(der)?.to_pem());
            roots.collect::<Result<Vec<_>, _>>()?.concat()
        }
    };
    Ok(Some(pem).filter(|pem| !pem.is_empty()))
}

/// A client with our timeouts and limits. `observe` is shown the status and headers of every reply.
pub fn build_client(
    program: &str,
    mut config: Config,
    observe: impl Fn(StatusCode, &HeaderMap) + Clone + Send + Sync + 'static,
) -> Result<Client> {
    // Workqueues and the election have their own backoff, which kube's hidden retries would stall.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // The API server also takes the field manager's name from this.
    config.headers.push((axum::http::header::USER_AGENT, program.parse()?));
    let builder = ClientBuilder::try_from(config).context("cannot use the cluster's credentials")?;
    let observer = MapResponseLayer::new(move |reply: Response<_>| {
        observe(reply.status(), reply.headers());
        reply
    });
    Ok(builder
        .with_layer(&observer)
        .with_layer(&TimeoutLayer::new(REQUEST_TIMEOUT))
        .with_layer(&tower::layer::layer_fn(PageLimit))
        .build())
}

pub(super) fn unconnected() -> Client {
    let refuse = async |_| Err::<Response<Body>, _>(io::Error::other("there is no API server"));
    Client::new(tower::service_fn(refuse), "default")
}

/// The settings of a kubeconfig's current context. No error quotes the file.
pub async fn load(kubeconfig: Result<Kubeconfig, KubeconfigError>) -> Result<Config> {
    // After its first line, a parser's message quotes the file, which holds credentials.
    let first_line =
        |error: KubeconfigError| anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
    let options = KubeConfigOptions::default();
    Config::from_custom_kubeconfig(kubeconfig.map_err(first_line)?, &options).await.map_err(first_line)
}
