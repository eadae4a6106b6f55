//! Answers an AdmissionReview. Every answer allows the Pod.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::post;
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tracing::debug;

use super::patch::{self, Change, Pod};

/// An API server takes requests of up to 3 MiB. What comes after this much is dropped.
pub(super) const MAX_BODY_BYTES: usize = 4 << 20;
/// Bodies over this size take turns, so that together they fit in memory.
const SMALL_BODY_BYTES: usize = 64 << 10;
const LARGE_BODIES: usize = 4;
/// An API server has given up by then, unless it was told to wait longer.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// An API server may cut a longer one.
const MAX_WARNING_BYTES: usize = 256;
const MAX_WARNINGS: usize = 8;
const MAX_UID_BYTES: usize = 128;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    kind: Kind,
    operation: String,
    object: Option<Pod>,
}

#[derive(Deserialize)]
struct Kind {
    group: String,
    kind: String,
}

pub(super) fn routes() -> Router {
    Router::new().route("/mutate-pod", post(mutate)).with_state(Arc::new(Semaphore::new(LARGE_BODIES)))
}

async fn mutate(State(turns): State<Arc<Semaphore>>, body: Body) -> impl IntoResponse {
    let (mut bytes, mut turn) = (Vec::new(), None);
    // A body that is late or broken is answered like any other that cannot be read.
    let _ = timeout(BODY_TIMEOUT, read(body, &mut bytes, &turns, &mut turn)).await;
    ([(CONTENT_TYPE, "application/json")], answer(&bytes, &random_secret()).to_string())
}

async fn read<'a>(
    body: Body,
    bytes: &mut Vec<u8>,
    turns: &'a Semaphore,
    turn: &mut Option<SemaphorePermit<'a>>,
) {
    let mut chunks = body.into_data_stream();
    while let Some(Ok(chunk)) = chunks.next().await {
        if bytes.len() + chunk.len() > SMALL_BODY_BYTES && turn.is_none() {
            *turn = turns.acquire().await.ok();
        }
        bytes.extend_from_slice(&chunk[..chunk.len().min(MAX_BODY_BYTES - bytes.len())]);
    }
}

fn random_secret() -> String {
    let symbols: String = std::iter::repeat_with(|| fastrand::digit(36)).take(8).collect();
    format!("kubeca-{symbols}")
}

/// `spare_secret` is for a Pod that has no name yet, and names no Secret.
pub(super) fn answer(body: &[u8], spare_secret: &str) -> Value {
    let (uid, change) = match serde_json::from_slice::<Review>(body) {
        Ok(Review { request: Request { uid, kind, operation, object } }) => {
            let pod = object.filter(|_| kind.group.is_empty() && kind.kind == "Pod" && operation == "CREATE");
            (uid, pod.map(|pod| patch::plan(&pod, spare_secret)).unwrap_or_default())
        }
        Err(error) => {
            // serde would quote the value that it could not read.
            debug!(bytes = body.len(), column = error.column(), "the webhook cannot read a request");
            let why = if body.len() < MAX_BODY_BYTES { "cannot be read" } else { "is larger than 4 MiB" };
            (salvage_uid(body), Change::none(format!("the request {why}")))
        }
    };
    let mut response = json!({ "uid": common::shorten(uid, MAX_UID_BYTES), "allowed": true });
    if !change.steps.is_empty() {
        response["patchType"] = json!("JSONPatch");
        response["patch"] =
            json!(openssl::base64::encode_block(Value::from(change.steps).to_string().as_bytes()));
    }
    if !change.warnings.is_empty() {
        let warnings = change.warnings.into_iter().take(MAX_WARNINGS);
        response["warnings"] = warnings.map(|text| common::shorten(text, MAX_WARNING_BYTES)).collect();
    }
    json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
}

/// An answer without the request's UID counts as a failure. An API server writes that before any other.
fn salvage_uid(body: &[u8]) -> String {
    let start = String::from_utf8_lossy(&body[..body.len().min(1024)]);
    let after = start.split_once("\"uid\"").and_then(|(_, after)| after.split('"').nth(1));
    after.unwrap_or_default().to_owned()
}
