//! Adds the ledger's findings to the Reports in the cluster.

use std::sync::Mutex;
use std::time::Duration;

use common::{ApiError, Attempt, Collection, Key, Object, lock};
use futures::stream::{self, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use serde::de::IgnoredAny;
use tokio::time::timeout;
use tracing::warn;

use super::finding::Subject;
use super::ledger::{Ledger, Unwritten};
use super::report::{self, Report, Stored};
use super::{crd, events, sanitise};
use crate::metrics::Metrics;

/// A full Report takes about 2 MiB while it is rewritten.
const CONCURRENCY: usize = 3;
/// The client's own timeout ends with a reply's headers.
const DEADLINE: Duration = Duration::from_secs(30);

pub(super) struct Writer<'a> {
    pub(super) client: &'a Client,
    pub(super) node: &'a str,
    pub(super) metrics: &'a Metrics,
    pub(super) events: Option<events::Queue>,
}

enum Outcome {
    /// With each finding's count in the Report.
    Written(Vec<u64>),
    PodDeleted,
    Foreign,
}

impl Writer<'_> {
    pub(super) async fn write_all(&self, ledger: &Mutex<Ledger>) {
        let pods = lock(ledger).pods();
        let writes = stream::iter(pods).map(|uid| self.settle(uid, ledger)).buffer_unordered(CONCURRENCY);
        let faults: Vec<_> = writes.filter_map(std::future::ready).collect().await;
        if let Some(first) = faults.first() {
            warn!(reports = faults.len(), "{}", sanitise(first));
        }
    }

    /// Gives what went wrong, if anything.
    async fn settle(&self, uid: String, ledger: &Mutex<Ledger>) -> Option<String> {
        let unwritten = lock(ledger).take(&uid)?;
        let key = Key::new(unwritten.pod.key.namespace(), &report::name(unwritten.pod.key.name()));
        let write = async {
            match self.write(&key, &unwritten).await {
                // Someone else has written or deleted it since it was read.
                Err(error) if error.is_conflict() || error.is_not_found() => {
                    self.write(&key, &unwritten).await
                }
                outcome => outcome,
            }
        };
        let outcome = match timeout(DEADLINE, write).await {
            Ok(outcome) => outcome.map_err(|error| error.to_string()),
            Err(_) => Err(format!("cannot write Report {key}: no reply")),
        };
        let lose = |reason| {
            unwritten.findings.values().for_each(|it| self.metrics.lose(it.behavior, reason, it.count))
        };
        let (result, fault) = match outcome {
            Ok(Outcome::Written(totals)) => {
                self.events.iter().for_each(|events| events.offer(&unwritten, &totals));
                ("ok", None)
            }
            Ok(Outcome::PodDeleted) => {
                lose("pod_deleted");
                ("skipped", None)
            }
            Ok(Outcome::Foreign) => {
                lose("foreign_report");
                (
                    "skipped",
                    Some(format!("Report {key} is not this pod's; delete it to see the pod's findings")),
                )
            }
            Err(fault) => {
                lock(ledger).restore(unwritten);
                ("error", Some(fault))
            }
        };
        self.metrics.report_writes.get_or_create(&[("result", result)]).inc();
        fault
    }

    async fn write(&self, key: &Key, unwritten: &Unwritten) -> Result<Outcome, ApiError> {
        let (pod, reports) =
            (&unwritten.pod, Collection::new(self.client, crd::GROUP, crd::VERSION, crd::KIND));
        let stored =
            reports.read_text(key).await?.map_or(Ok(Stored::Missing), |text| Stored::parse(&text, pod));
        let stored = stored.map_err(kube::Error::SerdeError).attempt("read Report", key)?;
        match stored {
            Stored::Foreign => return Ok(Outcome::Foreign),
            Stored::Missing | Stored::Namesake { .. } if !self.exists(pod).await? => {
                return Ok(Outcome::PodDeleted);
            }
            _ => {}
        }
        let is_new = stored == Stored::Missing;
        let mut report = Report::new(stored, unwritten, self.node);
        let totals = std::mem::take(&mut report.totals);
        reports.write_large(key, is_new, report).await?;
        Ok(Outcome::Written(totals))
    }

    /// Asked of the API server, since a successor on another node is not in this daemon's cache.
    async fn exists(&self, pod: &Subject) -> Result<bool, ApiError> {
        let live = Object::<Pod, IgnoredAny, IgnoredAny>::read(self.client, &pod.key).await?;
        Ok(live.is_some_and(|live| live.metadata.uid.as_ref() == Some(&pod.uid)))
    }
}
