//! Publishes each pod signer's roots: in one ConfigMap for the agent, and as ClusterTrustBundles for kubelets.
//!
//! They follow the loaded CAs alone, and no signer's entry is ever removed. So no mistake in an issuer or in
//! `--pod-signer-domains` takes trust away from running pods.

use std::collections::BTreeMap;
use std::sync::Arc;

use api::certificates::{CLUSTER_TRUST_BUNDLE, ClusterTrustBundleSpec, GROUP, VERSIONS};
use api::podcert::{Signer, TRUST_BUNDLES};
use common::workqueue::{Next, Queue};
use common::{Any, ApiError, Cache, Collection, Key, Object, OptionalApi, Selection};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::Flags;
use crate::cluster::Context;
use crate::signer::Delay;

pub(super) struct Publisher {
    /// The fields that each object must have. The one key with a namespace is the ConfigMap's.
    wanted: Arc<BTreeMap<Key, Value>>,
    queue: Queue,
    map_key: Key,
    map_api: Collection,
    map: Cache<Value>,
    bundle_api: OptionalApi,
    bundles: Cache<Value>,
}

impl Publisher {
    pub(super) fn new(context: &Context, flags: &Flags, namespace: &str, queue: Queue) -> Arc<Self> {
        let map_key = Key::new(namespace, TRUST_BUNDLES);
        let (mut wanted, mut files) = (BTreeMap::new(), BTreeMap::new());
        let authority = context.authority();
        for ca in flags.pod_signer_domains.iter().filter_map(|label| authority.get(label)) {
            for signer in ca.profiles.keys().filter_map(|name| Signer::parse(&format!("{}/{name}", ca.label)))
            {
                let roots = &ca.roots;
                let spec = ClusterTrustBundleSpec {
                    signer_name: signer.to_string(),
                    trust_bundle: roots.to_owned(),
                };
                wanted.insert(Key::global(&signer.bundle_name()), json!({ "spec": spec }));
                files.insert(signer.bundle_key(), roots);
            }
        }
        wanted.insert(map_key.clone(), json!({ "data": files }));
        let wanted = Arc::new(wanted);
        let cache = |queue: Queue| Cache::new(move |key: &Key, _, _| queue.wake(key.clone()));
        queue.wake(map_key.clone());
        Arc::new(Self {
            map_api: Collection::of::<ConfigMap>(&context.client),
            map: cache(queue.clone()),
            bundle_api: OptionalApi::new(&context.client, GROUP, CLUSTER_TRUST_BUNDLE, &VERSIONS),
            bundles: cache(queue.clone()),
            wanted,
            queue,
            map_key,
        })
    }

    /// Runs the watches, for ever.
    pub(super) async fn follow(&self) {
        let (one, all) = (Selection::only(&self.map_key), Selection::default());
        let wake_all = || self.wanted.keys().for_each(|key| self.queue.wake(key.clone()));
        tokio::join!(
            self.map.follow_in(&self.map_api, &one, |it| self.summarise(it)),
            self.bundle_api.follow(&self.bundles, &all, |it| self.summarise(it), wake_all),
        );
    }

    fn summarise(&self, object: Object<Any>) -> Value {
        let is_ours = self.wanted.contains_key(&Key::of(&object.metadata));
        if is_ours { json!({ "spec": object.spec, "data": object.data }) } else { Value::Null }
    }

    pub(super) async fn reconcile(self: Arc<Self>, key: Key) -> Result<Next, Delay> {
        let Some(wanted) = self.wanted.get(&key) else { return Ok(Next::OnChange) };
        let (cache, collection) = match key == self.map_key {
            true => (&self.map, Some(&self.map_api)),
            false => (&self.bundles, self.bundle_api.collection().await.map_err(Delay::Waiting)?),
        };
        if let Some(collection) = collection {
            cache.synced().await.map_err(Delay::Waiting)?;
            self.write(cache, collection, &key, wanted)
                .await
                .inspect_err(|error| self.bundle_api.note(error))?;
        }
        Ok(Next::OnChange)
    }

    async fn write(
        &self,
        cache: &Cache<Value>,
        to: &Collection,
        key: &Key,
        wanted: &Value,
    ) -> Result<(), ApiError> {
        let ticket = cache.ticket();
        let written = match cache.get(key) {
            Some(stored) if holds(&stored, wanted) => return Ok(()),
            Some(_) => to.update(key, wanted).await?,
            None => {
                let mut body = wanted.clone();
                body["metadata"] =
                    json!({ "name": key.name(), "labels": { "app.kubernetes.io/part-of": "kubetrust" } });
                to.create(key, &body).await?
            }
        };
        cache.write_through(ticket, written, |it| self.summarise(it));
        Ok(())
    }
}

/// Whether the merge patch `wanted` would change nothing.
fn holds(stored: &Value, wanted: &Value) -> bool {
    match wanted.as_object() {
        Some(fields) => fields.iter().all(|(name, value)| holds(&stored[name], value)),
        None => stored == wanted,
    }
}
