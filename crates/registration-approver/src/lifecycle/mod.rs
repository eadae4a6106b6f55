//! Gives an accepted cluster its access, says whether it is heard from, and takes the access away again.

mod access;
mod heartbeats;
mod marks;
mod rbac;
mod removal;

use std::sync::Arc;

use anyhow::{Result, ensure};
use api::ocm::{AVAILABLE, CLUSTER_LABEL, HUB_ACCEPTED, cluster_name};
use common::conditions::Shared;
use common::metadata::label;
use common::workqueue::{Next, Queue};
use common::{Any, ApiError, Cache, Key, Object, Selection};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;
use tracing::info;

use self::access::{Access, Part, shared_roles};
use self::heartbeats::Heartbeats;
use self::rbac::Rbac;
use crate::approver::{Aggregated, Approver};
use crate::cluster::Cluster;
use crate::hub::Hub;

const CLOCK_SYNCED: &str = "ManagedClusterConditionClockSynced";
/// How many heartbeats may be missed, and by how many periods a clock may be off.
const GRACE_PERIODS: u32 = 5;

pub(crate) struct Lifecycle {
    hub: Arc<Hub>,
    approver: Arc<Aggregated>,
    rbac: Rbac,
    shared_roles: [Part; 2],
    heartbeats: Heartbeats,
    /// Those that are labelled as a cluster's.
    namespaces: Cache<Home>,
}

struct Home {
    has_own_label: bool,
    is_terminating: bool,
}

impl Home {
    fn of(Object { metadata, .. }: Object<Any>) -> Self {
        let has_own_label = label(&metadata, CLUSTER_LABEL) == metadata.name.as_deref();
        Self { has_own_label, is_terminating: metadata.deletion_timestamp.is_some() }
    }
}

impl Lifecycle {
    pub(crate) fn new(hub: Arc<Hub>, approver: Arc<Aggregated>, queue: Queue) -> Self {
        Self {
            rbac: Rbac::new(&hub.client, &queue),
            shared_roles: shared_roles(),
            heartbeats: Heartbeats::new(&hub.client, hub.clock.clone(), queue.clone()),
            namespaces: Cache::new(move |key, _, _| queue.wake(key.clone())),
            hub,
            approver,
        }
    }

    pub(crate) async fn follow(&self) {
        let (api, ours) = (
            self.hub.api::<Namespace>(),
            Selection { labels: CLUSTER_LABEL.to_owned(), ..Selection::default() },
        );
        tokio::join!(
            self.rbac.follow(),
            self.heartbeats.follow(),
            self.namespaces.follow_in(&api, &ours, Home::of)
        );
    }

    pub(crate) async fn synced(&self) -> Result<(), String> {
        tokio::try_join!(self.rbac.synced(), self.heartbeats.synced(), self.namespaces.synced()).map(drop)
    }

    pub(crate) async fn pass(self: Arc<Self>, key: Key) -> Result<Next> {
        match (cluster_name(key.name()), self.hub.clusters.get(&key)) {
            (Ok(_), None) => self.remove_orphans(&key).await,
            (Ok(_), Some(cluster)) if cluster.is_deleted => self.remove(&key, &cluster).await,
            (Ok(_), Some(cluster)) => self.keep(&key, cluster).await,
            // A cluster with a reserved name gets nothing. The shared roles wake such names.
            (Err(_), Some(cluster)) if cluster.is_deleted => self.release(&key, &cluster).await,
            (Err(_), _) => self.ensure_shared_roles().await.map(|()| Next::OnChange),
        }
    }

    async fn keep(&self, key: &Key, mut cluster: Arc<Cluster>) -> Result<Next> {
        let access = Access::of(key.name(), cluster.is_accepted, self.approver.subjects(key));
        let is_denied = !cluster.is_accepted && (cluster.is_denied() || self.rbac.exists(&access.role));
        if is_denied {
            self.revoke(key, &access).await?;
        }
        if let Some(patch) = marks::patch(&cluster, self.hub.clock.now()) {
            cluster = self.hub.update_cluster(key, &cluster, None, patch).await?;
        }
        let granted = if cluster.is_accepted { self.grant(key, &access).await } else { Ok(()) };

        let (mut conditions, now) = (cluster.conditions.clone(), self.hub.clock.now());
        let mut say =
            |status, reason, message: &str| conditions.set(HUB_ACCEPTED, status, reason, message, now);
        match &granted {
            Ok(()) if cluster.is_accepted => say("True", "HubClusterAdminAccepted", "Accepted by the hub"),
            Ok(()) if is_denied => say("False", "HubClusterAdminDenied", "Denied by the hub"),
            // False stops the agent, which a passing fault of the API server must not.
            Err(error) if error.downcast_ref().is_none_or(ApiError::is_refusal) => {
                say("False", "Error", &format!("{error:#}"))
            }
            _ => {}
        }
        let next = self.judge_heartbeats(key, &cluster, &mut conditions).await?;
        if conditions != cluster.conditions {
            self.write_conditions(key, &cluster, conditions).await?;
        }
        granted.map(|()| next)
    }

    async fn grant(&self, key: &Key, access: &Access) -> Result<()> {
        let home = self.namespaces.get(key);
        if home.as_ref().is_none_or(|home| !home.has_own_label) {
            let (ticket, body) = (
                self.namespaces.ticket(),
                json!({ "metadata": { "labels": { CLUSTER_LABEL: key.name() } } }),
            );
            let written = self.hub.api::<Namespace>().apply(key, crate::PROGRAM, body).await?;
            self.namespaces.write_through(ticket, written, Home::of);
        }
        let is_terminating = self.namespaces.get(key).is_some_and(|home| home.is_terminating);
        // The namespace cannot go before the work agent has wound up, which needs this binding.
        if is_terminating && self.list(key, removal::WORKS).await?.is_empty() {
            self.rbac.remove(&access.work).await?;
        }
        ensure!(!is_terminating, "namespace {key} is being deleted; it is made again once it has gone");
        self.ensure_shared_roles().await?;
        self.rbac.ensure(&access.role).await?;
        let bindings = join_all(
            [&access.binding, &access.registration, &access.work].map(|part| self.rbac.ensure(part)),
        );
        let (bound, lease) = tokio::join!(bindings, self.heartbeats.ensure(key));
        bound.into_iter().chain([lease]).collect()
    }

    async fn ensure_shared_roles(&self) -> Result<()> {
        for role in &self.shared_roles {
            self.rbac.ensure(role).await?;
        }
        Ok(())
    }

    /// Each step is tried, whichever of the others fails.
    async fn revoke(&self, key: &Key, access: &Access) -> Result<()> {
        let steps = [
            self.rbac.ensure(&access.role).await,
            self.rbac.remove(&access.registration).await,
            self.rbac.remove(&access.work).await,
            self.approver.cleanup(key).await,
            self.rbac.ensure(&access.binding).await,
        ];
        steps.into_iter().collect()
    }

    /// Returns when the cluster will be overdue.
    async fn judge_heartbeats(&self, key: &Key, cluster: &Cluster, conditions: &mut Shared) -> Result<Next> {
        if conditions.status(HUB_ACCEPTED).is_none() {
            return Ok(Next::OnChange);
        }
        let (beat, grace, now) =
            (self.heartbeats.last(key), cluster.period * GRACE_PERIODS, self.hub.clock.now());
        match beat.skew {
            Some(skew) if skew >= grace && !cluster.skips_clock_check => {
                conditions.set(
                    CLOCK_SYNCED,
                    "False",
                    "ManagedClusterClockOutOfSync",
                    "The agent's clock is far from the hub's",
                    now,
                );
            }
            Some(_) => {
                conditions.set(CLOCK_SYNCED, "True", "ManagedClusterClockSynced", "The clocks agree", now)
            }
            None => {}
        }
        match grace.checked_sub(beat.seen.elapsed()) {
            Some(left) => return Ok(Next::After(left)),
            None if conditions.status(AVAILABLE) == Some("Unknown") => {}
            None if self.heartbeats.is_silent(key).await? => {
                conditions.set(
                    AVAILABLE,
                    "Unknown",
                    "ManagedClusterLeaseUpdateStopped",
                    "The agent's heartbeats have stopped",
                    now,
                );
            }
            None => return Ok(Next::After(grace)),
        }
        Ok(Next::OnChange)
    }

    async fn write_conditions(&self, key: &Key, cluster: &Cluster, conditions: Shared) -> Result<()> {
        let patch = json!({ "status": { "conditions": conditions.0 } });
        self.hub.update_cluster(key, cluster, Some("status"), patch).await?;
        for kind in [HUB_ACCEPTED, AVAILABLE] {
            if let Some(status) =
                conditions.status(kind).filter(|it| Some(*it) != cluster.conditions.status(kind))
            {
                info!(cluster = %key, "{kind} is {status}");
            }
        }
        Ok(())
    }
}
