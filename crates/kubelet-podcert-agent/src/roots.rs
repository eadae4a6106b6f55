//! Each signer's roots, from the ConfigMap in which cert-controller publishes them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use api::podcert::{Signer, TRUST_BUNDLES};
use common::{Cache, Collection, Key, Selection, lock};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use pki::Certificate;
use serde_json::Value;
use tokio::sync::watch;
use tracing::warn;

pub(crate) struct Roots {
    key: Key,
    /// The last good set of each signer, which outlasts its source.
    sets: Mutex<HashMap<String, Arc<[u8]>>>,
    cache: Cache<()>,
    updates: watch::Sender<()>,
}

impl Roots {
    pub(crate) fn new(namespace: &str) -> Arc<Self> {
        let (key, cache) = (Key::new(namespace, TRUST_BUNDLES), Cache::new(|_, _, _| {}));
        Arc::new(Self { key, sets: Mutex::default(), cache, updates: watch::Sender::new(()) })
    }

    /// As PEM, or what is awaited.
    pub(crate) fn get(&self, signer: &Signer) -> Result<Arc<[u8]>, String> {
        lock(&self.sets).get(&signer.bundle_key()).cloned().ok_or_else(|| {
            format!(
                "the roots of {signer}, which ConfigMap {} lacks (see --trust-bundle-namespace)",
                self.key
            )
        })
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.updates.subscribe()
    }

    pub(crate) async fn follow(&self, client: &Client) {
        let (maps, selection) = (Collection::of::<ConfigMap>(client), Selection::only(&self.key));
        self.cache.follow_in(&maps, &selection, |map| self.take(&map.data)).await;
    }

    pub(crate) async fn found(&self) -> Result<(), String> {
        self.cache.synced().await?;
        self.cache.get(&self.key).map(drop).ok_or_else(|| {
            let key = &self.key;
            format!("ConfigMap {key} is missing; install cert-controller, and name its namespace in --trust-bundle-namespace")
        })
    }

    fn take(&self, data: &Value) {
        for (name, text) in data.as_object().into_iter().flatten() {
            match tidy(text.as_str().unwrap_or_default()) {
                Ok(roots) => drop(lock(&self.sets).insert(name.clone(), roots.into_bytes().into())),
                Err(error) => warn!("ignoring {name} in ConfigMap {}: {error}", self.key),
            }
        }
        self.updates.send_replace(());
    }
}

/// Certificates alone, sorted and without repeats, so that equal sets are equal files.
fn tidy(text: &str) -> Result<String, pki::Error> {
    let mut roots: Vec<String> =
        Certificate::all_from_pem(text.as_bytes())?.iter().map(Certificate::to_pem).collect();
    roots.sort_unstable();
    roots.dedup();
    Ok(roots.concat())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, certificate_for, key};

    #[test]
    fn roots_are_tidied_and_the_last_good_set_stays() {
        let mut two = [key(), key()].map(|key| certificate_for(&key, at("00:00:00"), at("23:00:00")));
        two.sort();
        let ([a, b], roots, signer) = (&two, Roots::new("ca"), Signer::parse("a.b/c").unwrap());
        assert!(roots.get(&signer).unwrap_err().contains("ConfigMap ca/kubetrust-trust-bundles"));
        let untidy = format!("# ours\n{b}{}{b}", a.replace('\n', "\r\n"));
        for data in
            [json!({ "a.b_c": untidy }), json!({ "a.b_c": "" }), json!({ "a.b_c": a[..99] }), json!(null)]
        {
            roots.take(&data);
            assert_eq!(*roots.get(&signer).unwrap(), *two.concat().as_bytes(), "{data}");
        }
    }
}
