//! The leader's view of the cluster, and what each change in it wakes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use api::kubeca::keys;
use common::events::Recorder;
use common::workqueue::Queue;
use common::{Cache, Clock, Index, Key, Object};
use k8s_openapi::api::core::v1;
use kube::Client;
use kube::core::PartialObjectMeta;
use tokio::task::JoinSet;

use crate::ca::Authority;
use crate::certificate::{Declared, Stored, certificate_changed};
use crate::issuer::{Bundle, Issuer};
use crate::metrics::Metrics;

/// What the reconcilers share during one term as the leader.
pub(crate) struct Context {
    pub(crate) client: Client,
    pub(crate) clock: Clock,
    pub(crate) events: Recorder,
    pub(crate) metrics: Metrics,
    pub(crate) authority: Authority,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) cluster_domain: String,
}

/// What is cached of a Namespace.
#[derive(Default, PartialEq)]
pub(crate) struct Namespace {
    pub(crate) labels: BTreeMap<String, String>,
    /// Nothing can be created in it any more.
    pub(crate) terminating: bool,
}

/// What is cached of a Service.
#[derive(PartialEq)]
pub(crate) struct Service {
    pub(crate) cluster_ips: Vec<String>,
}

pub(crate) struct Cluster {
    pub(crate) certificates: Arc<Cache<Declared>>,
    pub(crate) issuers: Arc<Cache<Issuer>>,
    pub(crate) secrets: Cache<Stored>,
    pub(crate) bundles: Cache<Bundle>,
    pub(crate) namespaces: Cache<Namespace>,
    pub(crate) services: Cache<Service>,
    /// Secrets labelled for adoption, watched only so that the label takes effect at once.
    offers: Cache<()>,
    wiring: Arc<Wiring>,
}

impl Cluster {
    /// Empty caches, whose changes wake the two queues.
    pub(crate) fn new(certificate_queue: Queue, issuer_queue: Queue) -> Arc<Self> {
        let wiring = Arc::new(Wiring {
            certificate_queue,
            issuer_queue,
            by_secret: Index::default(),
            by_service: Index::default(),
            by_issuer: Index::default(),
            secrets_by_issuer: Index::default(),
        });
        let to = wiring.clone();
        let certificates = Arc::new(Cache::new(move |key, old, new| to.on_certificate(key, old, new)));
        let (to, all_certificates) = (wiring.clone(), certificates.clone());
        let issuers =
            Arc::new(Cache::new(move |key, old, new| to.on_issuer(key, old, new, &all_certificates)));
        let to = wiring.clone();
        let secrets = Cache::new(move |key, old, new| to.on_secret(key, old, new));
        let (to, all_issuers) = (wiring.clone(), issuers.clone());
        let bundles = Cache::new(move |key, _, new| to.on_bundle(key, new, &all_issuers));
        let (to, all_certificates) = (wiring.clone(), certificates.clone());
        let namespaces = Cache::new(move |key, old, new| to.on_namespace(key, old, new, &all_certificates));
        let to = wiring.clone();
        let services = Cache::new(move |key, old: Option<&Service>, new| {
            if old != new {
                to.wake_certificates(to.by_service.get(key));
            }
        });
        let to = wiring.clone();
        let offers = Cache::new(move |key, old, _| {
            if old.is_none() {
                to.wake_certificates(to.by_secret.get(key));
            }
        });
        Arc::new(Self { certificates, issuers, secrets, bundles, namespaces, services, offers, wiring })
    }

    /// Starts the watches, which run until the result is dropped.
    pub(crate) fn follow(self: &Arc<Self>, client: &Client) -> JoinSet<()> {
        let mut watches = JoinSet::new();
        let marked = |label: &str| format!("{label}=true");
        let clones = || (self.clone(), client.clone());
        let (this, client) = clones();
        watches.spawn(async move { this.certificates.follow(&client, "", Declared::summarise).await });
        let (this, client) = clones();
        watches.spawn(async move { this.issuers.follow(&client, "", Issuer::summarise).await });
        let (this, client) = clones();
        watches.spawn(async move {
            this.secrets.follow(&client, &marked(keys::MANAGED), |it| Stored::summarise(&it)).await
        });
        let (this, client) = clones();
        watches.spawn(async move {
            this.bundles.follow(&client, &marked(keys::MANAGED), Bundle::summarise).await
        });
        let (this, client) = clones();
        watches.spawn(async move { this.namespaces.follow(&client, "", summarise_namespace).await });
        let (this, client) = clones();
        watches.spawn(async move { this.services.follow(&client, "", summarise_service).await });
        let (this, client) = clones();
        watches.spawn(async move {
            this.offers.follow::<PartialObjectMeta<v1::Secret>>(&client, &marked(keys::ADOPT), drop).await
        });
        watches
    }

    /// Waits until every cache has had its first list, or says why one has not.
    pub(crate) async fn synced(&self) -> Result<(), String> {
        self.certificates.synced().await?;
        self.issuers.synced().await?;
        self.secrets.synced().await?;
        self.bundles.synced().await?;
        self.namespaces.synced().await?;
        self.services.synced().await?;
        self.offers.synced().await
    }

    /// The live namespaces that hold a Certificate of `issuer`, or a Secret that it has filled.
    pub(crate) fn namespaces_of(&self, issuer: &Key) -> BTreeSet<String> {
        let users = [self.wiring.by_issuer.get(issuer), self.wiring.secrets_by_issuer.get(issuer)].concat();
        let namespaces: BTreeSet<&str> = users.iter().map(Key::namespace).collect();
        let is_live = |name: &&str| self.namespaces.get(&Key::global(name)).is_none_or(|it| !it.terminating);
        namespaces.into_iter().filter(is_live).map(str::to_owned).collect()
    }

    /// Whether `namespace` holds a Certificate of `issuer`, or a Secret that it has filled.
    pub(crate) fn is_used_in(&self, issuer: &Key, namespace: &str) -> bool {
        self.wiring.by_issuer.any_in(issuer, namespace)
            || self.wiring.secrets_by_issuer.any_in(issuer, namespace)
    }
}

fn summarise_namespace(namespace: Object<PartialObjectMeta<v1::Namespace>>) -> Namespace {
    let metadata = namespace.metadata;
    Namespace {
        labels: metadata.labels.unwrap_or_default(),
        terminating: metadata.deletion_timestamp.is_some(),
    }
}

fn summarise_service(service: Object<v1::Service>) -> Service {
    let addresses = service.spec["clusterIPs"].as_array().into_iter().flatten().filter_map(|it| it.as_str());
    Service { cluster_ips: addresses.filter(|address| *address != "None").map(str::to_owned).collect() }
}

struct Wiring {
    certificate_queue: Queue,
    issuer_queue: Queue,
    /// Certificates by the Secret that they name.
    by_secret: Index,
    /// Certificates by the Services that they name.
    by_service: Index,
    /// Certificates by their issuer.
    by_issuer: Index,
    /// Secrets by the issuer that filled them.
    secrets_by_issuer: Index,
}

impl Wiring {
    fn wake_certificates(&self, keys: impl IntoIterator<Item = Key>) {
        keys.into_iter().for_each(|key| self.certificate_queue.wake(key));
    }

    fn on_certificate(&self, key: &Key, old: Option<&Declared>, new: Option<&Declared>) {
        if old.zip(new).is_some_and(|(old, new)| !certificate_changed(old, new)) {
            return;
        }
        let [old_secret, new_secret] = [old, new].map(|it| it.map(|it| it.secret(key)));
        self.by_secret.update(key, old_secret.as_slice(), new_secret.as_slice());
        let [old_services, new_services] =
            [old, new].map(|it| it.map(|it| it.services(key)).unwrap_or_default());
        self.by_service.update(key, &old_services, &new_services);
        self.move_user(&self.by_issuer, key, old.map(Declared::issuer), new.map(Declared::issuer));

        self.certificate_queue.wake(key.clone());
        // Another Certificate may have been waiting for the Secret that this one has let go.
        if let Some(secret) = old_secret.filter(|old| Some(old) != new_secret.as_ref()) {
            self.wake_certificates(self.by_secret.get(&secret));
        }
    }

    fn on_secret(&self, key: &Key, old: Option<&Stored>, new: Option<&Stored>) {
        let [old, new] = [old, new].map(|it| it.and_then(|it| it.annotation(keys::ISSUER)).map(Key::global));
        self.move_user(&self.secrets_by_issuer, key, old, new);
        self.wake_certificates(self.by_secret.get(key));
    }

    /// An issuer cares only about its first user in a namespace and its last.
    fn move_user(&self, index: &Index, user: &Key, old: Option<Key>, new: Option<Key>) {
        let entered = new.clone().filter(|issuer| !index.any_in(issuer, user.namespace()));
        index.update(user, old.as_slice(), new.as_slice());
        let left = old.filter(|issuer| !index.any_in(issuer, user.namespace()));
        entered.into_iter().chain(left).for_each(|issuer| self.issuer_queue.wake(issuer));
    }

    fn on_issuer(
        &self,
        key: &Key,
        old: Option<&Issuer>,
        new: Option<&Issuer>,
        certificates: &Cache<Declared>,
    ) {
        if old.zip(new).is_some_and(|(old, new)| old.identity.has_same_spec(&new.identity)) {
            return;
        }
        self.issuer_queue.wake(key.clone());
        if old.and_then(Issuer::trust_domain) == new.and_then(Issuer::trust_domain) {
            self.wake_certificates(self.by_issuer.get(key));
        } else {
            // A trust domain binds the Certificates of every issuer.
            self.wake_certificates(certificates.all().into_iter().map(|(key, _)| key));
        }
    }

    fn on_bundle(&self, key: &Key, new: Option<&Bundle>, issuers: &Cache<Issuer>) {
        let controller = new.and_then(Bundle::controlling_issuer);
        for (name, issuer) in issuers.all() {
            if issuer.bundle_name() == Some(key.name()) || controller == Some(name.name()) {
                self.issuer_queue.wake(name);
            }
        }
    }

    fn on_namespace(
        &self,
        key: &Key,
        old: Option<&Namespace>,
        new: Option<&Namespace>,
        certificates: &Cache<Declared>,
    ) {
        if old == new {
            return;
        }
        let keys = certificates.keys_in(key.name());
        // The Certificates of a namespace that was made again can be seen before the namespace is.
        if old.is_some_and(|old| old.terminating) {
            keys.iter()
                .filter_map(|key| certificates.get(key))
                .for_each(|it| self.issuer_queue.wake(it.issuer()));
        }
        self.wake_certificates(keys);
    }
}
