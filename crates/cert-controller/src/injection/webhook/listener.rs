//! Takes TLS connections, and keeps a slow or greedy caller from shutting API servers out.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::time::Duration;

use anyhow::Result;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_openssl::SslStream;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use openssl::ssl::{Ssl, SslAcceptor};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, warn};

use super::Callers;

/// An API server keeps 25 open. Each can hold about 100 kB.
const MAX_CONNECTIONS: usize = 256;
/// A connection is never closed to make room before it has had this long to get its answer.
const GRACE: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// An API server closes an idle connection after 90 seconds. If we were first, a request could cross the close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 16 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(500);

struct Connection {
    peer: IpAddr,
    since: Instant,
    task: AbortHandle,
}

pub(super) fn address(host: Option<IpAddr>, port: u16) -> String {
    host.map_or_else(|| format!(":{port}"), |host| SocketAddr::new(host, port).to_string())
}

/// Serves for ever. Dropping this closes every connection.
pub(super) async fn accept(
    socket: TcpListener,
    acceptors: watch::Receiver<SslAcceptor>,
    routes: Router,
    callers: Callers,
) -> Infallible {
    let (mut tasks, mut open) = (JoinSet::new(), Vec::<Connection>::new());
    loop {
        let (stream, peer) = match socket.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                warn!("the webhook cannot accept a connection: {error}");
                sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|connection| !connection.task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(crowding) = most_crowding(&Vec::from_iter(open.iter().map(|it| it.peer)))
            && timeout_at(open[crowding].since + GRACE, tasks.join_next()).await.is_err()
        {
            open.remove(crowding).task.abort();
        }
        let (acceptor, routes) = (acceptors.borrow().clone(), routes.clone().layer(Extension(peer.ip())));
        let caller = callers.enter();
        let task = tasks.spawn(async move {
            let _caller = caller;
            if let Err(error) = converse(stream, acceptor, routes).await {
                debug!(%peer, "a connection to the webhook failed: {error:#}");
            }
        });
        open.push(Connection { peer: peer.ip(), since: Instant::now(), task });
    }
}

/// The place of the first connection from the address that has most.
pub(super) fn most_crowding(peers: &[IpAddr]) -> Option<usize> {
    let mut counts = HashMap::<_, usize>::new();
    peers.iter().for_each(|peer| *counts.entry(peer).or_default() += 1);
    peers.iter().enumerate().min_by_key(|(_, peer)| Reverse(counts.get(peer))).map(|(at, _)| at)
}

async fn converse(stream: TcpStream, acceptor: SslAcceptor, routes: Router) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = SslStream::new(Ssl::new(acceptor.context())?, TokioIo::new(stream))?;
    timeout(HANDSHAKE_TIMEOUT, Pin::new(&mut stream).accept()).await??;
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    Ok(http.serve_connection(stream, TowerToHyperService::new(routes)).await?)
}
