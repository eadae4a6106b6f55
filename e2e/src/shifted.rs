//! A wall clock that a test can put forward, as a host's is after it has slept.

use std::{env, fs};

use common::Clock;
use jiff::{SignedDuration, Timestamp};

/// The file that `CLOCK_OFFSET_FILE` names holds the offset in seconds. No released program has such a switch.
pub fn shifted_clock() -> Clock {
    let file = env::var_os("CLOCK_OFFSET_FILE").unwrap_or_default();
    Clock::from_fn(move || {
        let seconds = fs::read_to_string(&file).ok().and_then(|text| text.parse().ok());
        Timestamp::now() + SignedDuration::from_secs(seconds.unwrap_or(0))
    })
}
