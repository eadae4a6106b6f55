//! Reads each certificate once per identity and interval, however many owners want it, and wakes them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use common::lock;
use common::workqueue::Queue;
use kube::Client;
use tokio::task::AbortHandle;

use super::Azure;
use super::poll::{Board, Context, Latest, Poll};
use super::token::Credential;
use super::vault::Vault;
use crate::access::{Identity, Source};
use crate::owner::OwnerId;

pub(crate) struct Poller {
    context: Arc<Context>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    subscriptions: HashMap<OwnerId, Vec<Arc<Feed>>>,
    feeds: Pool<Source, Feed>,
    credentials: Pool<Identity, Credential>,
    vaults: Pool<String, Vault>,
}

/// Polling ends with the last subscription.
#[derive(Default)]
struct Feed {
    board: Arc<Mutex<Board>>,
    task: OnceLock<AbortHandle>,
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.get().inspect(|task| task.abort());
    }
}

/// One value for each key, for as long as somebody holds it.
struct Pool<K, V>(HashMap<K, Weak<V>>);

impl<K, V> Default for Pool<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V: Default> Pool<K, V> {
    fn share(&mut self, key: K) -> Arc<V> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
            // So that the next sweep is as far off as this one was long.
            self.0.reserve(self.0.len());
        }
        let place = self.0.entry(key).or_default();
        let value = place.upgrade().unwrap_or_default();
        *place = Arc::downgrade(&value);
        value
    }
}

fn folded(source: &Source) -> Source {
    Source { identity: source.identity.clone(), address: source.address.folded() }
}

impl Poller {
    pub(crate) fn new(azure: Arc<Azure>, client: Client, interval: Duration, queue: Queue<OwnerId>) -> Self {
        Self { context: Arc::new(Context { azure, client, interval, queue }), state: Mutex::default() }
    }

    /// Makes `sources` all that `owner` wants. Whether it may have them has been decided before.
    pub(crate) fn subscribe<'a>(&self, owner: &OwnerId, sources: impl Iterator<Item = &'a Source>) {
        let State { subscriptions, feeds, credentials, vaults } = &mut *lock(&self.state);
        let feed = |source: &Source| {
            let feed = feeds.share(folded(source));
            feed.task.get_or_init(|| {
                let poll = Poll {
                    context: self.context.clone(),
                    credential: credentials.share(source.identity.clone()),
                    vault: vaults.share(source.address.vault.to_ascii_lowercase()),
                    source: source.clone(),
                    decoded: None,
                };
                tokio::spawn(poll.run(feed.board.clone())).abort_handle()
            });
            feed
        };
        let wanted: Vec<_> = sources.map(feed).collect();
        for old in subscriptions.remove(owner).unwrap_or_default() {
            lock(&old.board).readers.remove(owner);
        }
        for feed in &wanted {
            lock(&feed.board).readers.insert(owner.clone());
        }
        if !wanted.is_empty() {
            subscriptions.insert(owner.clone(), wanted);
        }
    }

    pub(crate) fn latest(&self, source: &Source) -> Latest {
        let feed = lock(&self.state).feeds.0.get(&folded(source)).and_then(Weak::upgrade);
        feed.map(|feed| lock(&feed.board).latest.clone()).unwrap_or_default()
    }
}
