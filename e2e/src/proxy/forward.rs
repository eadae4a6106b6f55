//! Carries one request to the API server and its reply back. An error closes the caller's connection.

use std::sync::Arc;

use anyhow::{Result, bail};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{ACCEPT_ENCODING, CONTENT_TYPE, HOST, RETRY_AFTER, TRANSFER_ENCODING};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use kube::Client;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{Exchange, Fault, Shared};
use crate::sandbox::lock;

pub(super) type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

pub(super) async fn serve(listener: TcpListener, upstream: Client, shared: Arc<Shared>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::task::yield_now().await;
            continue;
        };
        // Otherwise a reply's second packet can wait 40 ms for the first one's acknowledgement.
        let _ = stream.set_nodelay(true);
        let (upstream, shared) = (upstream.clone(), shared.clone());
        let service = service_fn(move |request| handle(request, upstream.clone(), shared.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn handle(request: Request<Incoming>, upstream: Client, shared: Arc<Shared>) -> Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let (method, path) = (head.method.to_string(), head.uri.to_string());
    let fault = shared.rules.claim(&method, &path);
    let exchange = Exchange { method, path, status: None, fault };
    let entry = {
        let mut log = lock(&shared.log);
        log.push(exchange.clone());
        log.len() - 1
    };
    let record = |status: u16| lock(&shared.log)[entry].status = Some(status);

    match fault {
        Some(Fault::Fail(code)) => {
            record(code);
            return failure(code);
        }
        Some(Fault::Throttle) => {
            record(429);
            let mut response = failure(429)?;
            response.headers_mut().insert(RETRY_AFTER, 1.into());
            return Ok(response);
        }
        Some(Fault::CutBefore) => bail!("cut by a rule"),
        Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
        Some(Fault::CutAfter) | None => {}
    }

    // The first two describe the caller's connection; compression would hide where watch events end.
    for header in [HOST, TRANSFER_ENCODING, ACCEPT_ENCODING] {
        head.headers.remove(header);
    }
    let response = upstream.send(Request::from_parts(head, body.into())).await?;
    record(response.status().as_u16());
    if fault == Some(Fault::CutAfter) {
        bail!("cut by a rule");
    }
    let is_open_watch = exchange.is_watch() && response.status().is_success();
    let response = response.map(|body| body.map_err(anyhow::Error::from).boxed_unsync());
    Ok(if is_open_watch { response.map(|body| shared.watches.relay(exchange.path, body)) } else { response })
}

fn failure(code: u16) -> Result<Response<Body>> {
    let reason = match code {
        410 => "Expired".to_owned(),
        422 => "Invalid".to_owned(),
        500 => "InternalError".to_owned(),
        504 => "Timeout".to_owned(),
        _ => StatusCode::from_u16(code)?.canonical_reason().unwrap_or_default().replace(' ', ""),
    };
    let body = Full::from(status(code, &reason).to_string()).map_err(anyhow::Error::from).boxed_unsync();
    Ok(Response::builder().status(code).header(CONTENT_TYPE, "application/json").body(body)?)
}

/// A failure as the API server words it.
pub(super) fn status(code: u16, reason: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Status",
        "metadata": {},
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": "injected by the test proxy",
    })
}
