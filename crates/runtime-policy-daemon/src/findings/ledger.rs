//! The findings that are not written yet.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use common::Key;

use super::finding::{Finding, Fingerprint, Subject};
use super::peer::{Peer, PeerName};
use super::report::MAX_RESULTS;
use crate::metrics::Metrics;
use crate::model::PolicyCatalog;

/// For the node: about 6 MiB.
pub(super) const MAX_FINDINGS: usize = 8192;

/// Which Report findings go to next. They pass from one to the next, so that a failed write repeats no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Pod,
    Workload,
    DeletedPods,
}

impl Stage {
    pub(super) const ALL: [Self; 3] = [Self::Pod, Self::Workload, Self::DeletedPods];
}

/// A stage, and the namespace and UID of a pod. At [`Stage::Workload`] the UID is that of the pods' controller.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BatchKey(pub(super) Stage, pub(super) Key);

impl BatchKey {
    fn new(stage: Stage, pod: &Subject) -> Self {
        let controller = pod.controller.as_ref().filter(|_| stage == Stage::Workload);
        Self(stage, Key::new(pod.key.namespace(), controller.map_or(&pod.uid, |controller| &controller.uid)))
    }
}

/// What one Report lacks.
#[derive(Clone, Debug)]
pub(super) struct Unwritten {
    pub(super) stage: Stage,
    /// At [`Stage::Workload`], any one of the controller's pods.
    pub(super) pod: Subject,
    /// By [`Finding::identity`].
    pub(super) findings: BTreeMap<Fingerprint, Box<Finding>>,
    /// Whether some had to go.
    pub(super) is_truncated: bool,
}

impl Unwritten {
    /// Asks `name` about each peer that is a bare address, and merges the findings that turn out to be one.
    pub(super) async fn name_peers(&mut self, name: impl AsyncFn(&Peer) -> PeerName) {
        for mut finding in std::mem::take(&mut self.findings).into_values() {
            if let Some(mut peer) = finding.peer.take_if(|peer| !peer.is_named()) {
                peer.name = name(&peer).await;
                finding.set_peer(*peer, &self.pod.uid);
            }
            match self.findings.entry(finding.identity) {
                Entry::Occupied(known) => known.into_mut().absorb(*finding),
                Entry::Vacant(place) => _ = place.insert(finding),
            }
        }
    }

    /// Drops the findings of deleted policies, and the arguments that a policy does not ask for.
    pub(super) fn conform(&mut self, policies: &PolicyCatalog) {
        self.findings.retain(|_, finding| {
            let policy = policies.get(&finding.policy).filter(|policy| policy.uid == finding.policy_uid);
            if !policy.is_some_and(|policy| policy.reports_arguments) {
                finding.argv = String::new();
            }
            policy.is_some()
        });
    }
}

pub(super) struct Ledger {
    batches: BTreeMap<BatchKey, Unwritten>,
    size: usize,
    metrics: Metrics,
}

impl Ledger {
    pub(super) fn new(metrics: Metrics) -> Self {
        Self { batches: BTreeMap::new(), size: 0, metrics }
    }

    /// Without room, the batch that has the most loses its oldest, so that no pod can crowd out another.
    pub(super) fn add(&mut self, stage: Stage, pod: &Subject, finding: Finding) {
        let key = BatchKey::new(stage, pod);
        let new = || Unwritten { stage, pod: pod.clone(), findings: BTreeMap::new(), is_truncated: false };
        let unwritten = self.batches.entry(key.clone()).or_insert_with(new);
        match unwritten.findings.entry(finding.identity) {
            Entry::Occupied(known) => return known.into_mut().absorb(finding),
            Entry::Vacant(place) => _ = place.insert(Box::new(finding)),
        }
        self.size += 1;
        if unwritten.findings.len() > MAX_RESULTS {
            self.drop_oldest(&key);
        } else if self.size > MAX_FINDINGS
            && let Some((fullest, _)) = self.batches.iter().max_by_key(|(_, batch)| batch.findings.len())
        {
            self.drop_oldest(&fullest.clone());
        }
    }

    fn drop_oldest(&mut self, key: &BatchKey) -> Option<()> {
        let unwritten = self.batches.get_mut(key)?;
        let oldest = unwritten.findings.values().min_by_key(|it| it.last)?.identity;
        let lost = unwritten.findings.remove(&oldest)?;
        (unwritten.is_truncated, self.size) = (true, self.size - 1);
        if unwritten.findings.is_empty() {
            self.batches.remove(key);
        }
        self.metrics.lose(lost.behavior, "buffer_full", lost.count);
        Some(())
    }

    /// The batches that wait at `stage`.
    pub(super) fn batches(&self, stage: Stage) -> Vec<BatchKey> {
        self.batches.keys().filter(|key| key.0 == stage).cloned().collect()
    }

    pub(super) fn take(&mut self, key: &BatchKey) -> Option<Unwritten> {
        self.batches.remove(key).inspect(|it| self.size -= it.findings.len())
    }

    /// Takes back what is still to be written, beside what has come since.
    pub(super) fn restore(&mut self, Unwritten { stage, pod, findings, is_truncated }: Unwritten) {
        findings.into_values().for_each(|finding| self.add(stage, &pod, *finding));
        if let Some(unwritten) = self.batches.get_mut(&BatchKey::new(stage, &pod)) {
            unwritten.is_truncated |= is_truncated;
        }
    }
}
