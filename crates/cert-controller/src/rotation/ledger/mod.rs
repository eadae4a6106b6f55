//! How far each CA's rotation has come, and what follows from that. No client, clock or randomness.
//!
//! What must stay true: a root is in `roots` before its CA signs, and stays until all that it signed has ended.

#[cfg(test)]
mod released;
mod root;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use api::kubeca::{Rotation, RotationPhase};
use common::conditions::api_time;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use self::root::{Known, Root};
use crate::ca::{Authority, Ca, Candidates, Lineup};

/// Its file in the CA Secret.
pub(super) const FILE: &str = "rotation.json";
const MAX_UNWRITTEN: usize = 20;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Ledger {
    /// The value of the rotate-requested annotation that was last served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) served_request: Option<String>,
    /// By label. An entry outlives its rotation, to stop a replica whose files are older from going back.
    issuers: BTreeMap<String, Progress>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    signer: Known,
    /// The CA that signed before.
    replaced: Option<Known>,
    next: Option<Successor>,
    reissuing: bool,
    retiring: Vec<Retiring>,
    /// Some of the bundles that a new root has not reached. It only shrinks, so no tenant can keep it changing.
    #[serde(default)]
    unwritten: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Successor {
    ca: Known,
    /// When it takes over. Known once its root has been everywhere that it can be written.
    signs_from: Option<Timestamp>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct Retiring {
    root: Root,
    until: Timestamp,
}

/// What the leader knows of the cluster.
pub(super) trait Survey {
    /// Once the work of `ca`'s phase has been tried everywhere: what it has not reached.
    fn missed(&mut self, ca: &Ca) -> Option<Vec<String>>;

    /// Now and then: the bundles that lack the roots of `ca`.
    fn lacking_roots(&mut self, ca: &Ca) -> Option<Vec<String>>;

    /// The latest end of a stored leaf that `ca` has signed, if that is after `floor`; else `floor`.
    fn latest_end(&self, ca: &Ca, floor: Timestamp) -> Timestamp;
}

/// The files lead back to a CA that clients no longer trust.
#[derive(Debug, thiserror::Error)]
#[error(
    "CA {label} has been rotated to key {signer}, which its files no longer name, and the root of their key has \
     retired; make that key the issuer's cert and key. To go back to the old one, then give it as next"
)]
pub(super) struct Retired {
    label: String,
    signer: String,
}

impl Ledger {
    /// Brings it in line with CAs that may have changed since it was written.
    pub(super) fn align(&mut self, lineup: &Lineup, now: Timestamp) -> Result<(), Retired> {
        // The entry of a label that is not loaded stays, for the label may come back.
        for (label, candidates) in lineup {
            let Candidates { current, next } = candidates;
            let mut progress = self.issuers.remove(label).unwrap_or_else(|| Progress::at_rest(current));
            let signer = progress.signer_among(candidates);
            if progress.signer.is(signer) {
                progress.signer = Known::of(signer);
            } else if progress.roots().any(|root| root.is_of(signer)) {
                progress.hand_over(signer, last_end(signer, now));
            } else if progress.replaced.as_ref().is_some_and(|old| old.is(signer)) {
                return Err(Retired { label: label.clone(), signer: progress.signer.key_id });
            } else {
                progress = Progress::at_rest(signer);
            }
            let earlier = progress.next.take();
            progress.next = next.as_ref().filter(|next| !progress.signer.is(next)).map(|next| {
                let signs_from = earlier.filter(|it| it.ca.root.is_of(next)).and_then(|it| it.signs_from);
                Successor { ca: Known::of(next), signs_from }
            });
            if progress.phase().is_some() || progress.replaced.is_some() {
                self.issuers.insert(label.clone(), progress);
            }
        }
        Ok(())
    }

    /// Takes each rotation one step on, if it is due. The ledger must be aligned with `lineup`.
    pub(super) fn advance(
        &mut self,
        lineup: &Lineup,
        survey: &mut impl Survey,
        overlap: SignedDuration,
        now: Timestamp,
    ) {
        for (label, candidates) in lineup {
            let Some(progress) = self.issuers.get_mut(label) else { continue };
            let ca = progress.apply(candidates);
            progress.retiring.retain(|old| now < old.until);
            if !progress.unwritten.is_empty()
                && let Some(lacking) = survey.lacking_roots(&ca)
            {
                progress.unwritten.retain(|name| lacking.contains(name));
            }
            let (Some(successor), Some(next)) = (&mut progress.next, &candidates.next) else {
                progress.reissuing = progress.reissuing && survey.missed(&ca).is_none();
                continue;
            };
            let left = ca.chain.not_after().duration_since(now);
            let is_due = progress.signer.root.is_of(next)
                || !left.is_positive()
                || successor.signs_from.is_some_and(|time| time <= now);
            if is_due && next.chain.not_before() <= now && now < next.chain.not_after() {
                progress.hand_over(next, survey.latest_end(&ca, last_end(&ca, now)));
                progress.next = None;
            } else if successor.signs_from.is_none()
                && let Some(mut missed) = survey.missed(&ca)
            {
                // A CA that is about to end keeps half of its time for replacing what it has signed.
                successor.signs_from = Some((now + overlap.min(left / 2)).max(next.chain.not_before()));
                missed.truncate(MAX_UNWRITTEN);
                progress.unwritten = missed;
            }
        }
    }

    /// The CAs that sign, each with the roots to trust. The ledger must be aligned with `lineup`.
    pub(super) fn authority(&self, lineup: &Lineup) -> Authority {
        let ca = |label, candidates: &Candidates| {
            self.issuers.get(label).map_or_else(|| candidates.current.clone(), |it| it.apply(candidates))
        };
        lineup.iter().map(|(label, candidates)| (label.clone(), Arc::new(ca(label, candidates)))).collect()
    }

    /// Whether the successor among `candidates` has taken over.
    pub(super) fn has_switched(&self, candidates: &Candidates) -> bool {
        let (Some(next), Some(progress)) = (&candidates.next, self.issuers.get(&candidates.current.label))
        else {
            return false;
        };
        progress.signer.is(next)
    }
}

impl Progress {
    fn at_rest(ca: &Ca) -> Self {
        Self {
            signer: Known::of(ca),
            replaced: None,
            next: None,
            reissuing: false,
            retiring: Vec::new(),
            unwritten: Vec::new(),
        }
    }

    fn signer_among<'a>(&self, Candidates { current, next }: &'a Candidates) -> &'a Ca {
        // The successor's intermediate may have been renewed since it took over.
        let signs = |next: &&Ca| match self.signer.root.is_of(current) {
            true => self.signer.is(next) && !self.signer.is(current),
            false => self.signer.root.is_of(next),
        };
        next.as_ref().filter(signs).unwrap_or(current)
    }

    fn hand_over(&mut self, to: &Ca, last_end: Timestamp) {
        let old = std::mem::replace(&mut self.signer, Known::of(to));
        if !old.root.is_of(to) {
            // This root may be retiring already, from an earlier turn as the signer's.
            let earlier = self.retiring.extract_if(.., |it| it.root.is(&old.root)).map(|it| it.until);
            let until = earlier.fold(last_end, Timestamp::max).min(old.root.not_after());
            self.retiring.push(Retiring { root: old.root.clone(), until });
        }
        (self.replaced, self.reissuing) = (Some(old), true);
    }

    /// Oldest first, so that the text stays the same when the signer changes. One root may come twice.
    fn roots(&self) -> impl Iterator<Item = &Root> {
        let retiring = self.retiring.iter().map(|old| &old.root).filter(|root| !root.is(&self.signer.root));
        retiring.chain([&self.signer.root]).chain(self.next.iter().map(|next| &next.ca.root))
    }

    fn phase(&self) -> Option<RotationPhase> {
        if self.next.is_some() {
            Some(RotationPhase::Publishing)
        } else if self.reissuing {
            Some(RotationPhase::Reissuing)
        } else {
            (!self.retiring.is_empty()).then_some(RotationPhase::Retiring)
        }
    }

    fn apply(&self, candidates: &Candidates) -> Ca {
        let next = self.next.as_ref();
        let rotation = self.phase().map(|phase| Rotation {
            phase,
            next_issuer_key_id: next.map(|next| next.ca.key_id.clone()),
            next_step_time: match phase {
                RotationPhase::Publishing => next.and_then(|next| next.signs_from),
                RotationPhase::Reissuing => None,
                RotationPhase::Retiring => self.retiring.iter().map(|old| old.until).max(),
            }
            .map(api_time),
            unwritten_targets: Some(self.unwritten.clone()).filter(|names| !names.is_empty()),
        });
        let mut ca = self.signer_among(candidates).clone();
        (ca.roots, ca.rotation) = (root::pem(self.roots()), rotation);
        ca
    }
}

/// When a certificate that `ca` signs `now` ends at the latest.
fn last_end(ca: &Ca, now: Timestamp) -> Timestamp {
    let longest = ca.profiles.values().map(|profile| profile.expiry).max().unwrap_or_default();
    now.checked_add(longest).unwrap_or(Timestamp::MAX)
}
