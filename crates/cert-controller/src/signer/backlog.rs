//! The requests that await an answer.

use std::sync::Arc;

use common::workqueue::Queue;
use common::{Any, ApiError, Cache, Collection, Key, Object};
use serde_json::{Value, json};

type Filter = Box<dyn Fn(&Object<Any>) -> bool + Send + Sync>;

/// Holds pending requests whole. Of answered ones, and those for other signers, only the name is kept.
pub(super) struct Backlog {
    pub(super) cache: Cache<Option<Arc<Object<Any>>>>,
    is_pending: Filter,
}

impl Backlog {
    /// One that wakes `queue` for each request that `is_pending`, and once more when it no longer is.
    pub(super) fn new(
        queue: Queue,
        is_pending: impl Fn(&Object<Any>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let cache = Cache::new(move |key: &Key, old: Option<&Option<_>>, new| {
            if old.into_iter().chain(new).any(Option::is_some) {
                queue.wake(key.clone());
            }
        });
        Self { cache, is_pending: Box::new(is_pending) }
    }

    pub(super) fn summarise(&self, request: Object<Any>) -> Option<Arc<Object<Any>>> {
        (request.metadata.deletion_timestamp.is_none() && (self.is_pending)(&request)).then(|| request.into())
    }

    pub(super) fn get(&self, key: &Key) -> Option<Arc<Object<Any>>> {
        Option::clone(&*self.cache.get(key)?)
    }

    /// Writes a status through `part`, and returns the request as it is then. It is a conflict if the
    /// request has changed, or another has taken its name.
    pub(super) async fn write(
        &self,
        collection: &Collection,
        request: &Object<Any>,
        part: &str,
        status: Value,
    ) -> Result<Object<Any>, ApiError> {
        let patch =
            json!({ "metadata": { "resourceVersion": request.metadata.resource_version }, "status": status });
        let ticket = self.cache.ticket();
        let written = collection.update_part(&Key::of(&request.metadata), part, &patch).await?;
        self.cache.write_through(ticket, written.clone(), |request| self.summarise(request));
        Ok(written)
    }
}
