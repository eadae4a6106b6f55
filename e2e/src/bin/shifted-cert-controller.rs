//! cert-controller on a wall clock that a test can put forward, as a host's is after it has slept.
//!
//! The file that `CLOCK_OFFSET_FILE` names holds the offset in seconds. The released program has no such switch.

use std::process::ExitCode;
use std::{env, fs};

use common::Clock;
use jiff::{SignedDuration, Timestamp};

fn main() -> ExitCode {
    let file = env::var_os("CLOCK_OFFSET_FILE").unwrap_or_default();
    cert_controller::main(Clock::from_fn(move || {
        let seconds = fs::read_to_string(&file).ok().and_then(|text| text.parse().ok());
        Timestamp::now() + SignedDuration::from_secs(seconds.unwrap_or(0))
    }))
}
