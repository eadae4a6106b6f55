//! Keeps each ClusterIssuer's status and bundle ConfigMaps.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use api::kubeca::{ClusterIssuer, READY};
use common::events::Subject;
use common::workqueue::Next;
use common::{ApiError, Attempt, Key, Object, conditions, lock};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, Preconditions};
use tokio::sync::OnceCell;

use super::Issuer;
use super::bundle::{Bundle, Owner, Step};
use super::status::{self, LOADED, Report};
use crate::cluster::Context;
use crate::resource::{self, Identity};

/// The controller's name in metrics and logs.
pub(crate) const CONTROLLER_NAME: &str = "clusterissuer";
/// A ConfigMap that is not ours is not watched either, so nothing tells us when it goes.
const CONFLICT_RETRY: Duration = Duration::from_secs(300);
const CONCURRENT_WRITES: usize = 4;

pub(crate) struct Reconciler {
    context: Arc<Context>,
    /// The problems with ConfigMaps that each issuer has reported, so that a retry does not repeat them.
    reported: Mutex<HashMap<Key, BTreeMap<Key, String>>>,
}

impl Reconciler {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, reported: Mutex::default() })
    }

    pub(crate) async fn reconcile(self: Arc<Self>, key: Key) -> Result<Next, ApiError> {
        let context = &*self.context;
        let mut reported = lock(&self.reported).remove(&key).unwrap_or_default();
        let Some(issuer) = context.cluster.issuers.get(&key).filter(|issuer| !issuer.identity.deleting)
        else {
            return Ok(Next::OnChange);
        };
        let now = context.clock.now();
        let authority = context.authority();
        let offer = issuer.offer(&authority, now);
        let report = status::report(&issuer, &offer, now);
        let pass = Pass { context, key: &key, issuer: &issuer, is_current: OnceCell::new() };
        let mut outcome = pass.write_status(&report).await;
        // An unready issuer leaves its bundles alone: what it has issued is still in use.
        if let Ok(offer) = &offer {
            outcome = outcome.and(pass.keep_bundles(&offer.ca.roots, &mut reported).await);
        }
        let next = match report.next {
            Next::At(time) if !reported.is_empty() => Next::At(time.min(now + CONFLICT_RETRY)),
            next => next,
        };
        lock(&self.reported).insert(key.clone(), reported);
        outcome.map(|()| next)
    }
}

struct Pass<'a> {
    context: &'a Context,
    key: &'a Key,
    issuer: &'a Issuer,
    is_current: OnceCell<bool>,
}

impl Pass<'_> {
    fn subject(&self) -> Subject {
        Subject::new::<ClusterIssuer>(self.key, &self.issuer.identity.uid)
    }

    async fn write_status(&self, report: &Report) -> Result<(), ApiError> {
        let Context { client, cluster, events, .. } = self.context;
        if report.status == self.issuer.status {
            return Ok(());
        }
        let ticket = cluster.issuers.ticket();
        let written =
            resource::write_status::<ClusterIssuer>(client, self.key, &self.issuer.identity, &report.status)
                .await?;
        cluster.issuers.write_through(ticket, written, Issuer::summarise);
        match conditions::find(&self.issuer.status.conditions, READY) {
            Some(before) if before.reason == report.reason => {}
            _ if report.reason == LOADED => events.normal(self.subject(), READY, report.message.clone()),
            _ => events.warning(self.subject(), report.reason, report.message.clone()),
        }
        Ok(())
    }

    /// One namespace's failure does not hold up the others.
    async fn keep_bundles(
        &self,
        root_pem: &str,
        reported: &mut BTreeMap<Key, String>,
    ) -> Result<(), ApiError> {
        let cluster = &self.context.cluster;
        let namespaces = cluster.namespaces_of(self.key);
        let wanted: BTreeSet<Key> = match self.issuer.bundle_name() {
            Some(name) => namespaces.iter().map(|namespace| Key::new(namespace, name)).collect(),
            None => BTreeSet::new(),
        };
        let writes =
            stream::iter(wanted.clone()).map(|key| async move { (self.publish(&key, root_pem).await, key) });
        let outcomes: Vec<_> = writes.buffer_unordered(CONCURRENT_WRITES).collect().await;

        let (mut first_error, mut unserved) = (Ok(()), BTreeSet::new());
        reported.retain(|key, _| wanted.contains(key));
        for (outcome, key) in outcomes {
            let problem = match &outcome {
                Ok(None) => {
                    reported.remove(&key);
                    continue;
                }
                Ok(Some(why)) => Some(("ConfigMapConflict", format!("ConfigMap {key} {why}"))),
                Err(error) => (!error.is_conflict()).then(|| ("ConfigMapWriteFailed", error.to_string())),
            };
            if let Some((reason, message)) = problem
                && reported.insert(key.clone(), message.clone()).as_ref() != Some(&message)
            {
                self.context.events.warning(self.subject(), reason, message);
            }
            first_error = first_error.and(outcome.map(drop));
            unserved.insert(key.namespace().to_owned());
        }
        for (key, bundle) in cluster.bundles.all() {
            // A copy under an earlier name stays until its successor is in place.
            let is_needed = wanted.contains(&key) || unserved.contains(key.namespace());
            if bundle.controlling_issuer() == Some(self.key.name()) && !is_needed {
                first_error = first_error.and(self.retire(&key, &bundle).await);
            }
        }
        first_error
    }

    /// Returns the conflict, if there is one.
    async fn publish(&self, key: &Key, root_pem: &str) -> Result<Option<String>, ApiError> {
        let owner = Owner { name: self.key.name(), uid: &self.issuer.identity.uid };
        let stored = match self.context.cluster.bundles.get(key) {
            None => Object::read(&self.context.client, key).await?.map(Bundle::summarise).map(Arc::new),
            cached => cached,
        };
        match owner.plan(stored.as_deref(), root_pem) {
            Step::Keep => Ok(None),
            Step::Conflict(why) => Ok(Some(why)),
            Step::Write => self.write(key, &owner, stored.as_deref(), Some(root_pem)).await.map(|()| None),
        }
    }

    /// Deletes a copy, or hands it to an issuer that wants that name there, so that it is never missing.
    async fn retire(&self, key: &Key, bundle: &Bundle) -> Result<(), ApiError> {
        let cluster = &self.context.cluster;
        let heir = cluster.issuers.all().into_iter().find(|(name, issuer)| {
            issuer.bundle_name() == Some(key.name())
                && !issuer.identity.deleting
                && cluster.is_used_in(name, key.namespace())
        });
        match heir {
            // A Certificate has arrived since this pass began.
            Some((name, _)) if name == *self.key => Ok(()),
            Some((name, heir)) => {
                self.write(key, &Owner { name: name.name(), uid: &heir.identity.uid }, Some(bundle), None)
                    .await
            }
            None if self.is_current().await? => {
                let preconditions =
                    Preconditions { resource_version: Some(bundle.version.clone()), uid: None };
                let deleted = Object::<ConfigMap>::api(&self.context.client, key.namespace())
                    .delete(key.name(), &DeleteParams::default().preconditions(preconditions))
                    .await;
                deleted
                    .map(drop)
                    .attempt("delete ConfigMap", key)
                    .or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
            }
            None => Ok(()),
        }
    }

    async fn write(
        &self,
        key: &Key,
        owner: &Owner<'_>,
        stored: Option<&Bundle>,
        root_pem: Option<&str>,
    ) -> Result<(), ApiError> {
        if !self.is_current().await? {
            return Ok(());
        }
        let Context { client, cluster, .. } = self.context;
        let (body, ticket) = (owner.body(key.name(), stored, root_pem), cluster.bundles.ticket());
        let written = match stored {
            Some(_) => Object::update(client, key, &body).await?,
            None => Object::create(client, key, &body).await?,
        };
        cluster.bundles.write_through(ticket, written, Bundle::summarise);
        Ok(())
    }

    /// Asks the API server, once a pass. Acting on a stale issuer could take back the ConfigMaps that
    /// `kubectl delete --cascade=orphan` has just set free. Its change will wake it again.
    async fn is_current(&self) -> Result<bool, ApiError> {
        let ask = || async {
            let live = Object::<ClusterIssuer>::read(&self.context.client, self.key).await?;
            Ok(live.is_some_and(|live| Identity::of(&live).has_same_spec(&self.issuer.identity)))
        };
        self.is_current.get_or_try_init(ask).await.copied()
    }
}
