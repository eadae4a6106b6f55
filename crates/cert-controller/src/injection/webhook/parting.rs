//! Lets API servers leave a replica that is stopping.
//!
//! An API server goes on using its open connections after a replica has left the Service, and repeats no request
//! that a close cuts off. So the reply itself must tell it to close.

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::middleware::map_response;
use axum::response::Response;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// The webhook's open connections.
#[derive(Clone, Default)]
pub(crate) struct Callers(watch::Sender<()>);

impl Callers {
    /// Counts one until the result is dropped.
    pub(super) fn enter(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }

    /// Waits until there is none.
    pub(crate) async fn gone(&self) {
        self.0.closed().await;
    }
}

/// From `shutdown` on, each reply is its connection's last.
pub(super) fn closing_after(shutdown: CancellationToken, routes: Router) -> Router {
    routes.layer(map_response(move |mut response: Response| {
        if shutdown.is_cancelled() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        std::future::ready(response)
    }))
}
