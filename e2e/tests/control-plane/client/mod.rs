//! The client that all the programs share.

mod like_kubectl;
mod reloading;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use e2e::authority::Credential;
use hyper_openssl::SslStream;
use hyper_util::rt::TokioIo;
use openssl::ssl::{Ssl, SslAcceptor, SslMethod, SslVerifyMode};
use tokio::net::{TcpListener, TcpStream};

/// Ends TLS on loopback, and passes the rest on to a plain server, for as long as the test's runtime lasts.
struct Front {
    url: String,
    /// The certificate that it shows to new connections.
    identity: Arc<Mutex<Credential>>,
    /// The serial number of each client certificate that it has been shown.
    callers: Arc<Mutex<Vec<String>>>,
}

impl Front {
    async fn start(address: &str, identity: Credential, upstream: &str) -> Result<Self> {
        let upstream: SocketAddr = upstream.trim_start_matches("http://").parse()?;
        let listener = TcpListener::bind((address, 0)).await?;
        let url = format!("https://{}", listener.local_addr()?);
        let front = Self { url, identity: Arc::new(identity.into()), callers: Arc::default() };
        let (identity, callers) = (front.identity.clone(), front.callers.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(pass_on(stream, identity.lock().unwrap().clone(), upstream, callers.clone()));
            }
        });
        Ok(front)
    }
}

async fn pass_on(
    stream: TcpStream,
    identity: Credential,
    upstream: SocketAddr,
    callers: Arc<Mutex<Vec<String>>>,
) -> Result<()> {
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?;
    acceptor.set_certificate(&identity.certificate)?;
    acceptor.set_private_key(&identity.key)?;
    acceptor.set_verify_callback(SslVerifyMode::PEER, |_, _| true);
    let mut stream = SslStream::new(Ssl::new(acceptor.build().context())?, TokioIo::new(stream))?;
    Pin::new(&mut stream).accept().await?;
    let caller = stream.ssl().peer_certificate().map(|it| e2e::tls::serial(&it)).transpose()?;
    callers.lock().unwrap().extend(caller);
    tokio::io::copy_bidirectional(&mut TokioIo::new(stream), &mut TcpStream::connect(upstream).await?)
        .await?;
    Ok(())
}
