//! A watched collection that keeps a summary of each object in place of the object.
//!
//! kube's own store holds whole objects, and holds them twice during a relist. This one replaces entries
//! as a list arrives and then drops those that the list lacked.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use kube::api::ObjectMeta;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Client, Resource};
use tokio::sync::watch;
use tracing::warn;

use crate::{Key, Kind, Object, lock};

/// A page is held whole while it is summarised, so its size sets the peak of memory.
const PAGE_SIZE: u32 = 250;
/// kube gives up on a silent watch, but not on a list. The API server's own limit is one minute.
const PAGE_TIMEOUT: Duration = Duration::from_secs(90);

type OnChange<T> = Box<dyn Fn(&Key, Option<&T>, Option<&T>) + Send + Sync>;

/// The summaries of the objects that a watch selects.
pub struct Cache<T> {
    entries: Mutex<BTreeMap<Key, Entry<T>>>,
    /// Held across a change and its report, so that reports come in order and may read any cache.
    progress: Mutex<Progress>,
    on_change: OnChange<T>,
    /// `None` while the first list is under way and has not failed.
    first_list: watch::Sender<Option<Result<(), String>>>,
}

struct Entry<T> {
    summary: Arc<T>,
    version: Option<u64>,
    /// The number of the last list that had begun when the server last showed this object.
    list: u64,
}

#[derive(Default)]
struct Progress {
    lists_begun: u64,
    lists_done: u64,
    newest_version: Option<u64>,
}

/// Taken before a write whose reply will go to [`Cache::write_through`].
#[derive(Clone, Copy)]
pub struct Ticket(u64);

impl<T> Cache<T> {
    /// An empty cache. `on_change` gets the key and the summaries before and after each change.
    pub fn new(on_change: impl Fn(&Key, Option<&T>, Option<&T>) + Send + Sync + 'static) -> Self {
        Self {
            entries: Mutex::default(),
            progress: Mutex::default(),
            on_change: Box::new(on_change),
            first_list: watch::Sender::new(None),
        }
    }

    /// One object's summary.
    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        lock(&self.entries).get(key).map(|entry| entry.summary.clone())
    }

    /// Every summary, in the order of the keys.
    pub fn all(&self) -> Vec<(Key, Arc<T>)> {
        lock(&self.entries).iter().map(|(key, entry)| (key.clone(), entry.summary.clone())).collect()
    }

    /// The keys of one namespace.
    pub fn keys_in(&self, namespace: &str) -> Vec<Key> {
        let entries = lock(&self.entries);
        let keys = entries.range(Key::new(namespace, "")..).map(|(key, _)| key);
        keys.take_while(|key| key.namespace() == namespace).cloned().collect()
    }

    /// Waits for the first list. While that keeps failing, this says why at once.
    pub async fn synced(&self) -> Result<(), String> {
        let outcome = self.first_list.subscribe().wait_for(Option::is_some).await.map(|it| it.clone());
        outcome.ok().flatten().unwrap_or(Ok(()))
    }

    /// Lists and watches for ever, riding out errors. An empty `labels` selects every object.
    pub async fn follow<K: Kind + Send + 'static>(
        &self,
        client: &Client,
        labels: &str,
        summarise: impl Fn(Object<K>) -> T,
    ) {
        let api = Object::<K>::api(client, "");
        let mut config = watcher::Config::default().page_size(PAGE_SIZE);
        config.label_selector = (!labels.is_empty()).then(|| labels.to_owned());
        let url = api.resource_url();
        loop {
            let mut events = pin!(watcher(api.clone(), config.clone()).default_backoff());
            let mut patience = PAGE_TIMEOUT;
            while let Ok(Some(event)) = tokio::time::timeout(patience, events.next()).await {
                match event {
                    Ok(event) => {
                        let listing = matches!(event, Event::Init | Event::InitApply(_));
                        patience = if listing { PAGE_TIMEOUT } else { Duration::MAX };
                        self.apply(event, &summarise);
                    }
                    // Routine: the server has compacted its history, and a list follows.
                    Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                    Err(error) => {
                        self.complain(format!("cannot watch {url}: {}", crate::error::cause(&error)))
                    }
                }
            }
            self.complain(format!("listing {url} has stalled; starting again"));
        }
    }

    fn complain(&self, why: String) {
        warn!("{why}");
        if *self.first_list.borrow() != Some(Ok(())) {
            self.first_list.send_replace(Some(Err(why)));
        }
    }

    /// See [`write_through`](Self::write_through).
    pub fn ticket(&self) -> Ticket {
        Ticket(lock(&self.progress).lists_done)
    }

    /// Stores the reply to our own write ahead of the watch, so that the next pass does not repeat the
    /// write. The object must be one that the watch selects.
    pub fn write_through<K: Resource, S: Into<Arc<T>>>(
        &self,
        ticket: Ticket,
        object: K,
        summarise: impl FnOnce(K) -> S,
    ) {
        let progress = lock(&self.progress);
        let (key, version) = (Key::of(object.meta()), version(object.meta()));
        let known = self.stamp(&key);
        // The watch or a list may have passed this write, and even the object's deletion, already.
        let newest = progress.newest_version.max(known.and_then(|(version, _)| version));
        if ticket.0 == progress.lists_done && version > newest {
            let list = known.map_or(0, |(_, list)| list);
            self.set(key, Some(Entry { summary: summarise(object).into(), version, list }));
        }
    }

    fn apply<K: Resource>(&self, event: Event<K>, summarise: impl FnOnce(K) -> T) {
        let mut progress = lock(&self.progress);
        let (listed, deleted) = (matches!(event, Event::InitApply(_)), matches!(event, Event::Delete(_)));
        let object = match event {
            Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) => object,
            Event::Init => {
                progress.lists_begun += 1;
                progress.newest_version = None;
                return;
            }
            Event::InitDone => {
                progress.lists_done += 1;
                return self.finish_list(progress.lists_begun);
            }
        };
        let (key, version, list) = (Key::of(object.meta()), version(object.meta()), progress.lists_begun);
        progress.newest_version = progress.newest_version.max(version);
        let known = self.stamp(&key).and_then(|(known, _)| known).zip(version);
        match known {
            // A list may go back in time, after etcd was restored. A watch only lags behind our writes.
            Some((known, version)) if known > version && !listed => {}
            _ if deleted => self.set(key, None),
            Some((known, version)) if known == version => {
                lock(&self.entries).entry(key).and_modify(|entry| entry.list = list);
            }
            _ => self.set(key, Some(Entry { summary: Arc::new(summarise(object)), version, list })),
        }
    }

    fn finish_list(&self, list: u64) {
        let gone: Vec<_> = lock(&self.entries).extract_if(.., |_, entry| entry.list != list).collect();
        for (key, entry) in gone {
            (self.on_change)(&key, Some(&entry.summary), None);
        }
        self.first_list.send_replace(Some(Ok(())));
    }

    fn stamp(&self, key: &Key) -> Option<(Option<u64>, u64)> {
        lock(&self.entries).get(key).map(|entry| (entry.version, entry.list))
    }

    fn set(&self, key: Key, entry: Option<Entry<T>>) {
        let new = entry.as_ref().map(|entry| entry.summary.clone());
        let old = match entry {
            Some(entry) => lock(&self.entries).insert(key.clone(), entry),
            None => lock(&self.entries).remove(&key),
        };
        (self.on_change)(&key, old.as_ref().map(|entry| &*entry.summary), new.as_deref());
    }
}

/// Within one kind, the API server's versions are increasing integers. Any other text is never compared,
/// which only costs the shortcuts.
fn version(metadata: &ObjectMeta) -> Option<u64> {
    metadata.resource_version.as_deref()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::ResourceExt;

    use super::*;

    /// Runs steps such as `apply a 5` and returns the changes reported, as `a 4>5`.
    fn changes(script: &str) -> String {
        let log = Arc::new(Mutex::new(Vec::new()));
        let sink = log.clone();
        let cache = Cache::new(move |key, old: Option<&String>, new| {
            lock(&sink).push(format!("{key} {}>{}", old.map_or("", |it| it), new.map_or("", |it| it)));
        });
        let summarise = |map: ConfigMap| map.resource_version().unwrap();
        let mut ticket = cache.ticket();
        for step in script.split(", ") {
            let words: Vec<_> = step.split(' ').map(str::to_owned).collect();
            let mut map = ConfigMap::default();
            (map.metadata.name, map.metadata.resource_version) =
                (words.get(1).cloned(), words.get(2).cloned());
            match words[0].as_str() {
                "list" => cache.apply(Event::Init, summarise),
                "item" => cache.apply(Event::InitApply(map), summarise),
                "done" => cache.apply(Event::InitDone, summarise),
                "apply" => cache.apply(Event::Apply(map), summarise),
                "delete" => cache.apply(Event::Delete(map), summarise),
                "send" => ticket = cache.ticket(),
                "reply" => cache.write_through(ticket, map, summarise),
                other => panic!("{other}"),
            }
        }
        lock(&log).join(", ")
    }

    #[test]
    fn a_relist_reports_only_what_differs() {
        let script = "list, item a 1, item b 2, item c 3, done, list, item a 1, item b 4, done";
        assert_eq!(changes(script), "a >1, b >2, c >3, b 2>4, c 3>");
        assert_eq!(changes("list, item a 9, done, list, item a 2, done, apply a 3"), "a >9, a 9>2, a 2>3");
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let script = "list, item a 1, done, send, reply a 5, apply a 2, delete a 3, apply a 5, delete a 6";
        assert_eq!(changes(script), "a >1, a 1>5, a 5>");
    }

    #[test]
    fn a_late_reply_does_not_revive_a_deleted_object() {
        assert_eq!(changes("list, done, send, apply a 5, delete a 6, reply a 5"), "a >5, a 5>");
        assert_eq!(changes("list, done, send, list, done, reply a 5"), "");
        assert_eq!(changes("list, done, send, list, reply a 5, done"), "a >5, a 5>");
    }

    #[test]
    fn opaque_versions_follow_the_watch_alone() {
        assert_eq!(changes("list, item a x, done, send, reply a z, apply a y"), "a >x, a x>y");
    }
}
