//! The one source of wall-clock time.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use axum::http::{HeaderMap, header};
use jiff::{SignedDuration, Timestamp};

/// Tells the time of day. Timeouts and backoff use tokio's monotonic clock instead.
#[derive(Clone)]
pub struct Clock {
    now: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    lag_seconds: Arc<AtomicI64>,
}

impl Clock {
    /// The machine's clock.
    pub fn system() -> Self {
        Self::from_fn(Timestamp::now)
    }

    /// A clock that a test controls.
    pub fn from_fn(now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self { now: Arc::new(now), lag_seconds: Arc::default() }
    }

    /// The current time.
    pub fn now(&self) -> Timestamp {
        (self.now)()
    }

    /// How far this clock was behind the API server's at its last reply, or zero if it was not behind.
    pub fn lag(&self) -> SignedDuration {
        SignedDuration::from_secs(self.lag_seconds.load(Ordering::Relaxed))
    }

    pub(crate) fn compare_with_reply(&self, headers: &HeaderMap) {
        if let Some(date) = reply_date(headers) {
            self.lag_seconds.store(date.duration_since(self.now()).as_secs().max(0), Ordering::Relaxed);
        }
    }
}

/// The time that a server put on its reply.
pub fn reply_date(headers: &HeaderMap) -> Option<Timestamp> {
    jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(headers.get(header::DATE)?).ok()
}
