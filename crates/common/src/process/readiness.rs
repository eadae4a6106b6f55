//! Why a program is not ready. Several tasks can each have a reason at once.

use std::sync::{Arc, Mutex};

use crate::lock;

#[derive(Default)]
pub(super) struct Readiness(Mutex<Vec<String>>);

/// Keeps the program unready until it is dropped.
#[must_use]
pub struct Obstacle {
    readiness: Arc<Readiness>,
    pub(super) why: String,
}

impl Readiness {
    pub(super) fn block(self: &Arc<Self>, why: String) -> Obstacle {
        lock(&self.0).push(why.clone());
        Obstacle { readiness: self.clone(), why }
    }

    /// The newest reason.
    pub(super) fn obstacle(&self) -> Option<String> {
        lock(&self.0).last().cloned()
    }
}

impl Drop for Obstacle {
    fn drop(&mut self) {
        let mut reasons = lock(&self.readiness.0);
        if let Some(at) = reasons.iter().position(|why| *why == self.why) {
            reasons.remove(at);
        }
    }
}
