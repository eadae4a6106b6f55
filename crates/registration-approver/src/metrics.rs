//! The approver's own metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Clone, Default)]
pub(crate) struct Metrics {
    requests: Family<Labels<2>, Counter>,
    clusters: Family<Labels<1>, Gauge>,
}

impl Metrics {
    pub(crate) fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "registration_requests",
            "Requests approved, or left to a person",
            metrics.requests.clone(),
        );
        registry.register(
            "registration_clusters",
            "ManagedClusters, by availability",
            metrics.clusters.clone(),
        );
        metrics
    }

    pub(crate) fn count_request(&self, outcome: &'static str, reason: &'static str) {
        self.requests.get_or_create(&[("outcome", outcome), ("reason", reason)]).inc();
    }

    pub(crate) fn count_clusters(&self, availability: &'static str, change: i64) {
        self.clusters.get_or_create(&[("availability", availability)]).inc_by(change);
    }

    /// A replica that does not lead knows nothing of them.
    pub(crate) fn forget_clusters(&self) {
        self.clusters.clear();
    }
}
