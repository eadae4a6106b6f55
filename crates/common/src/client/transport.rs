//! Sends requests with the CAs and the credentials that their files hold now.
//!
//! When a file changes, later requests get a new pool of connections. An old connection would go on showing the old client
//! certificate, which the API server checks at each request.

use std::path::Path;
use std::task::{Context as Task, Poll};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::Config;
use kube::client::{Body, ConfigExt};
use openssl::sha::sha256;
use tower::util::{BoxCloneService, Oneshot};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};
use tracing::warn;

use super::connector::Connector;
use super::tls;
use crate::document;

/// How often the files are looked at, while there are requests.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Pool = BoxCloneService<Request<Body>, Response<Incoming>, BoxError>;
/// The hash of each file that can be read.
type Fingerprint = Vec<Option<[u8; 32]>>;

pub(super) struct Transport {
    config: Config,
    pool: Pool,
    fingerprint: Fingerprint,
    checked: Instant,
}

impl Transport {
    pub(super) fn new(config: Config) -> Result<Self> {
        Ok(Self { fingerprint: fingerprint(&config), pool: pool(&config)?, config, checked: Instant::now() })
    }

    /// Files that do not fit together may be halfway through being replaced, so the last good ones stay in use.
    fn follow_files(&mut self) {
        self.checked = Instant::now();
        let current = fingerprint(&self.config);
        if current == self.fingerprint {
            return;
        }
        self.fingerprint = current;
        match pool(&self.config) {
            Ok(pool) => self.pool = pool,
            Err(error) => warn!("keeping the last good credentials for the API server: {error:#}"),
        }
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Incoming>;
    type Error = BoxError;
    type Future = Oneshot<Pool, Request<Body>>;

    fn poll_ready(&mut self, _: &mut Task<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        if self.checked.elapsed() >= CHECK_INTERVAL {
            self.follow_files();
        }
        self.pool.clone().oneshot(request)
    }
}

fn fingerprint(config: &Config) -> Fingerprint {
    let user = &config.auth_info;
    let credentials = [&user.client_certificate, &user.client_key, &user.token_file].into_iter().flatten();
    let files = credentials.map(Path::new).chain(config.root_cert_file.as_deref());
    files.map(|file| Some(sha256(&document::read_bytes(file).ok()?))).collect()
}

fn pool(config: &Config) -> Result<Pool> {
    let mut config = config.clone();
    config.root_cert = tls::current_roots(&config)?;
    // kube would send the file's final line break too.
    if let Some(file) = config.auth_info.token_file.take() {
        let token = document::read_text(file.as_ref()).with_context(|| format!("the token file {file}"))?;
        anyhow::ensure!(!token.trim().is_empty(), "the token file {file} is empty");
        config.auth_info.token = Some(token.trim().into());
    }
    check_token(&config)?;
    let connector = Connector::new(&config)?;
    let connect = service_fn(move |server| Box::pin(connector.clone().connect(server)));
    let client = Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connect);
    let layers = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?);
    Ok(BoxCloneService::new(layers.map_err(BoxError::from).service(client)))
}

/// kube panics on a token that cannot be in a header.
fn check_token(config: &Config) -> Result<()> {
    let user = serde_json::to_value(&config.auth_info)?;
    let is_fit = !user["token"].as_str().unwrap_or_default().contains(char::is_control);
    anyhow::ensure!(is_fit, "the token has a line break or another control character in it");
    Ok(())
}
