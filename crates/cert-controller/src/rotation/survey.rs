//! Finds out from the caches how far each rotation has reached.

use std::collections::BTreeMap;
use std::time::Duration;

use api::kubeca::RotationPhase;
use jiff::Timestamp;
use tokio::time::Instant;

use super::lane::Place;
use super::ledger::Survey;
use super::sweep::Sweep;
use crate::ca::Ca;
use crate::certificate::trust;
use crate::cluster::Context;

/// Between looks at the bundles that were left behind. Each look goes over every Secret.
const RECHECK: Duration = Duration::from_secs(10);

pub(super) struct Surveyor<'a> {
    context: &'a Context,
    /// By label: where the lane ended once every Certificate had joined it, and the wait for those that lag.
    sweeps: BTreeMap<String, (Place, Sweep)>,
    checked: BTreeMap<String, Instant>,
}

impl<'a> Surveyor<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        Self { context, sweeps: BTreeMap::new(), checked: BTreeMap::new() }
    }

    /// Has the sweeps of these labels start again.
    pub(super) fn forget(&mut self, is_stale: impl Fn(&str) -> bool) {
        self.sweeps.retain(|label, _| !is_stale(label));
    }
}

/// Sends every Certificate through the lane.
pub(super) fn line_up(Context { cluster, lane, .. }: &Context) -> Place {
    cluster.certificates.all().iter().for_each(|(key, _)| lane.join(key));
    lane.end()
}

fn lacking_roots(context: &Context, ca: &Ca) -> Vec<String> {
    [context.audience.lagging(ca), trust::lacking_roots(&context.cluster, ca)].concat()
}

impl Survey for Surveyor<'_> {
    fn missed(&mut self, ca: &Ca) -> Option<Vec<String>> {
        let (context, now) = (self.context, Instant::now());
        let (end, sweep) =
            self.sweeps.entry(ca.label.clone()).or_insert_with(|| (line_up(context), Sweep::new(now)));
        if !context.lane.has_passed(*end) {
            return None;
        }
        let lagging = match ca.rotation.as_ref()?.phase {
            RotationPhase::Publishing => lacking_roots(context, ca),
            RotationPhase::Reissuing | RotationPhase::Retiring => trust::not_reissued(&context.cluster, ca),
        };
        sweep.is_over(lagging.len(), now).then_some(lagging)
    }

    fn lacking_roots(&mut self, ca: &Ca) -> Option<Vec<String>> {
        // The first look waits too, so that a new leader's caches have been listed.
        let checked = self.checked.entry(ca.label.clone()).or_insert_with(Instant::now);
        (checked.elapsed() >= RECHECK).then(|| {
            *checked = Instant::now();
            lacking_roots(self.context, ca)
        })
    }

    fn latest_end(&self, ca: &Ca, floor: Timestamp) -> Timestamp {
        trust::latest_end(&self.context.cluster, ca, floor)
    }
}
