//! What the approver keeps of a namespace.

use api::ocm::CLUSTER_LABEL;
use common::metadata::{annotation, label};
use common::{Any, Object};

use crate::holders::{HOLDERS, Holders};

pub(crate) struct NamespaceSummary {
    /// Whether it is labelled as belonging to the cluster of its own name.
    pub(crate) is_for_cluster: bool,
    pub(crate) is_terminating: bool,
    pub(crate) holders: Option<Holders>,
}

impl NamespaceSummary {
    pub(crate) fn of(Object { metadata, .. }: Object<Any>) -> Self {
        Self {
            is_for_cluster: label(&metadata, CLUSTER_LABEL) == metadata.name.as_deref(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            holders: annotation(&metadata, HOLDERS).and_then(|text| serde_json::from_str(text).ok()),
        }
    }
}
