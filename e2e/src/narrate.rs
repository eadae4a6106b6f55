//! Progress for the people who run the demo, the benchmark and the conformance check.

use std::io::{Write, stderr};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Result;

const DOT_INTERVAL: Duration = Duration::from_secs(1);

/// Prints `title`, a dot for each second that `work` takes, and how it went.
pub async fn step<T>(title: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let (start, mut work) = (Instant::now(), pin!(work));
    write!(stderr(), "{title} ..")?;
    let outcome = loop {
        write!(stderr(), ".")?;
        if let Ok(outcome) = tokio::time::timeout(DOT_INTERVAL, &mut work).await {
            break outcome;
        }
    };
    writeln!(stderr(), " {} ({:.1?})", if outcome.is_ok() { "ok" } else { "failed" }, start.elapsed())?;
    outcome
}
