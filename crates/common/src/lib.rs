//! What every kubetrust program needs around its own job. No domain types live here.
//!
//! A program starts a [`process::Process`], checks its [`preflight`] needs and wins a [`lease`]. It then
//! follows objects into [`Cache`]s, whose changes wake keys on a [`workqueue`].

pub mod admission_policy;
mod cache;
pub mod client;
mod clock;
mod collection;
pub mod conditions;
pub mod document;
mod error;
pub mod events;
mod index;
mod key;
pub mod lease;
pub mod metadata;
pub mod metrics;
mod object;
mod optional;
mod paging;
pub mod preflight;
pub mod process;
mod raw;
pub mod secret;
pub mod throttle;
mod watching;
pub mod workqueue;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cache::{Cache, Ticket};
pub use clock::{Clock, reply_date};
pub use collection::{Collection, Selection};
pub use error::{ApiError, Attempt, cause};
pub use index::Index;
pub use key::Key;
pub use object::{Any, Kind, Object, vouched_metadata};
pub use optional::OptionalApi;
pub use paging::list;
pub use watching::watch;

/// Locks through poison, so that a panic over one object does not spread to all the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cuts `text` to at most `limit` bytes, marking the cut.
pub fn shorten(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub('…'.len_utf8())));
        text.push('…');
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn shortening_keeps_characters_whole() {
        assert_eq!(super::shorten("ééé".into(), 6), "ééé");
        assert_eq!(super::shorten("éééé".into(), 6), "é…");
    }
}
