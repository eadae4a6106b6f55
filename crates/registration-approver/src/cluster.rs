//! What the approver keeps of a ManagedCluster.

use std::time::Duration;

use api::ocm::{AVAILABLE, HUB_ACCEPTED, lease_duration};
use common::conditions::Shared;
use common::metadata::annotation;
use common::{Any, Object};
use jiff::Timestamp;
use serde_json::Value;

/// Names the one agent that may speak for the cluster.
pub(crate) const HOLDER: &str = "kubetrust.io/agent-name";
pub(crate) const AUTO_ACCEPTED: &str = "open-cluster-management.io/automatically-accepted-on";
const SKIP_CLOCK_CHECK: &str = "registration.open-cluster-management.io/skip-clock-sync-check";

#[derive(Clone, Debug, Default)]
pub(crate) struct Cluster {
    pub(crate) version: String,
    pub(crate) created: Timestamp,
    pub(crate) is_deleted: bool,
    pub(crate) is_accepted: bool,
    pub(crate) was_auto_accepted: bool,
    pub(crate) skips_clock_check: bool,
    pub(crate) holder: Option<String>,
    /// The time between heartbeats.
    pub(crate) period: Duration,
    pub(crate) finalizers: Vec<String>,
    pub(crate) taints: Vec<Value>,
    pub(crate) conditions: Shared,
}

impl Cluster {
    pub(crate) fn of(Object { metadata, spec, status, .. }: Object<Any>) -> Self {
        Self {
            is_deleted: metadata.deletion_timestamp.is_some(),
            is_accepted: spec["hubAcceptsClient"] == true,
            was_auto_accepted: annotation(&metadata, AUTO_ACCEPTED).is_some(),
            skips_clock_check: annotation(&metadata, SKIP_CLOCK_CHECK) == Some("true"),
            holder: annotation(&metadata, HOLDER).map(str::to_owned),
            period: lease_duration(&spec),
            taints: spec["taints"].as_array().cloned().unwrap_or_default(),
            conditions: Shared::of(&status),
            version: metadata.resource_version.unwrap_or_default(),
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            finalizers: metadata.finalizers.unwrap_or_default(),
        }
    }

    /// Whether the hub has ever acted on its acceptance.
    pub(crate) fn was_accepted(&self) -> bool {
        self.conditions.status(HUB_ACCEPTED).is_some()
    }

    pub(crate) fn is_denied(&self) -> bool {
        !self.is_accepted && (self.was_accepted() || self.was_auto_accepted)
    }

    pub(crate) fn availability(&self) -> &'static str {
        availability(&self.conditions)
    }
}

/// `True`, `False` or `Unknown`.
pub(crate) fn availability(conditions: &Shared) -> &'static str {
    match conditions.status(AVAILABLE) {
        Some("True") => "True",
        Some("False") => "False",
        _ => "Unknown",
    }
}
