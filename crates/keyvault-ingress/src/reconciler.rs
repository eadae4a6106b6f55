//! One pass over an Ingress or a Gateway: what both modes share.

use std::sync::Arc;

use common::workqueue::Next;
use common::{ApiError, Clock, Key};
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::watch;

use crate::access::{Rules, Source};
use crate::cluster::Cluster;
use crate::direct::Poller;
use crate::grants::Grants;
use crate::held::{Content, Held, Marks, Store};
use crate::ledger::Ledger;
use crate::names::{self, CLASS};
use crate::owner::{Owner, OwnerId, Reference, Wiring};
use crate::report::{REMINDER, Reason, Report};
use crate::{csi, direct, events};

pub(crate) struct Reconciler {
    pub(crate) cluster: Arc<Cluster>,
    /// `None` in csi mode.
    pub(crate) poller: Option<Poller>,
    pub(crate) grants: watch::Receiver<Option<Grants>>,
    pub(crate) shared_identity: Option<Arc<str>>,
    pub(crate) ledger: Ledger,
    pub(crate) clock: Clock,
}

impl Reconciler {
    pub(crate) async fn pass(self: Arc<Self>, id: OwnerId) -> Result<Next, ApiError> {
        // Garbage collection removes what a deleted owner had.
        let Some(owner) = self.cluster.owner(&id).filter(|owner| !owner.deleting) else {
            self.subscribe(&id, &[]);
            self.ledger.forget(&id);
            return Ok(Next::OnChange);
        };
        let is_managed = self.cluster.manager.is_managing(&owner);
        let references = if is_managed { &owner.references[..] } else { &[] };
        let now = self.clock.now();
        let mut reports: Vec<_> = references.iter().map(|it| Report::new(it, now)).collect();
        let sources = self.admit(references, &mut reports);
        self.subscribe(&id, &sources);

        let mut edits = Vec::new();
        for (at, (reference, source)) in references.iter().zip(&sources).enumerate() {
            let report = &mut reports[at];
            let is_served = self.serve(&owner, source.as_ref(), report).await;
            match &reference.wiring {
                Wiring::Edit(step) if is_served => edits.push((at, step.clone())),
                Wiring::Missing if source.is_some() => report.add(Reason::SecretNotReferenced.with(format!(
                    "no entry of spec.tls has secretName {}, so the certificate is not served; add one",
                    reference.key.name()
                ))),
                _ => {}
            }
        }
        if let Some((first, _)) = edits.first() {
            let steps: Vec<_> = edits.iter().map(|(_, step)| step.clone()).collect();
            reports[*first]
                .attempt(Reason::FailedUpdateUpstreamCertRef, self.cluster.edit(&owner, &steps).await);
        }
        let cleaned = self.clean_up(&owner).await;
        self.announce(&owner, &mut reports, self.clock.now()).await?;
        cleaned?;
        let again = reports.iter().filter_map(|it| it.again).min();
        reports.into_iter().find_map(|it| it.error).map_or(Ok(again.map_or(Next::OnChange, Next::At)), Err)
    }

    /// The source of each reference that may be served.
    fn admit(&self, references: &[Reference], reports: &mut [Report]) -> Vec<Option<Source>> {
        let (flags, grants) = (&self.cluster.flags, self.grants.borrow());
        let shared = self.shared_identity.as_ref();
        let rules = Rules { mode: flags.mode, suffix: flags.suffix(), shared, grants: grants.as_ref() };
        let admit = |(at, (reference, report)): (usize, (&Reference, &mut Report))| {
            if references[..at].iter().any(|earlier| earlier.key == reference.key) {
                report.add(
                    Reason::NameConflict
                        .with("its Secret's name is cut to that of another listener; shorten it"),
                );
                return None;
            }
            let verdict =
                rules.judge(reference, |key| self.cluster.accounts.get(key).map(|it| (*it).clone()));
            let (source, advice) = verdict.map_err(|refusal| report.add(refusal)).ok()?;
            advice.into_iter().for_each(|advice| report.add(advice));
            Some(source)
        };
        references.iter().zip(reports).enumerate().map(admit).collect()
    }

    fn subscribe(&self, owner: &OwnerId, sources: &[Option<Source>]) {
        if let Some(poller) = &self.poller {
            poller.subscribe(owner, sources.iter().flatten());
        }
    }

    /// Says whether the owner's TLS fields may now name the Secret. Without a source, what exists stays.
    async fn serve(&self, owner: &Owner, source: Option<&Source>, report: &mut Report) -> bool {
        let cluster = &*self.cluster;
        let is_served = match (source, &self.poller) {
            (Some(source), Some(poller)) => {
                direct::serve(cluster, owner, poller.latest(source), report).await
            }
            (Some(source), None) => csi::serve(cluster, owner, source, report).await,
            (None, _) => false,
        };
        let secret = match self.poller {
            Some(_) => cluster.secrets.owned(&report.key, owner),
            None => {
                cluster.provider_classes.owned(&report.key, owner).and(cluster.secrets.cache.get(&report.key))
            }
        };
        if let Some(validity) = secret.and_then(|it| it.content.validity) {
            report.serving(validity);
        }
        is_served
    }

    async fn clean_up(&self, owner: &Owner) -> Result<(), ApiError> {
        let cluster = &*self.cluster;
        self.tidy(owner, &cluster.provider_classes, cluster.provider_classes_of(owner)).await?;
        // In csi mode the driver's Secrets go with their placeholders.
        if self.poller.is_some() {
            self.tidy(owner, &cluster.secrets, cluster.secrets_of(owner)).await?;
        }
        Ok(())
    }

    async fn tidy<T: Content>(
        &self,
        owner: &Owner,
        store: &Store<T>,
        objects: Vec<(Key, Arc<Held<T>>)>,
    ) -> Result<(), ApiError> {
        for (key, held) in objects {
            match fate(owner, &key, &held.marks, |class| self.cluster.manager.serves(owner.id.kind, class)) {
                Fate::Keep => {}
                Fate::Delete => store.delete(&key, &held).await?,
                Fate::Mark => {
                    let metadata =
                        json!({ "resourceVersion": held.version, "annotations": { CLASS: owner.class } });
                    store.write(store.api.update(&key, &json!({ "metadata": metadata }))).await?;
                }
            }
        }
        Ok(())
    }

    /// Sends the findings that are new, and those that need a reminder.
    async fn announce(&self, owner: &Owner, reports: &mut [Report], now: Timestamp) -> Result<(), ApiError> {
        let (mut said, mut outcome) = (Vec::new(), Ok(()));
        for report in &mut *reports {
            let mut looks = Vec::new();
            for finding in &report.findings {
                let (key, repeats) = (events::key_of(owner, finding), finding.reason.needs_action());
                let is_fresh = |time: &Timestamp| !repeats || now.duration_since(*time) < REMINDER;
                let time = match self.ledger.said(&owner.id, &key).filter(is_fresh) {
                    Some(time) => time,
                    None => match events::announce(&self.cluster.client, owner, finding, now).await {
                        Ok(()) => now,
                        Err(error) => {
                            outcome = Err(error);
                            continue;
                        }
                    },
                };
                said.push((key, time));
                looks.extend(finding.reason.next_look(time, now));
            }
            looks.into_iter().for_each(|time| report.again_at(time));
        }
        self.ledger.record(&owner.id, reports, said);
        outcome
    }
}

impl Drop for Reconciler {
    fn drop(&mut self) {
        self.ledger.clear();
    }
}

/// What becomes of an object that names an owner as its controller.
#[derive(Debug, PartialEq)]
enum Fate {
    Keep,
    /// It names a class that the owner has left for another of ours.
    Mark,
    Delete,
}

/// An owner that we do not serve must have moved here from a class that we do. Otherwise it is the flags that have
/// changed, perhaps by mistake, or the object is another installation's.
fn fate(owner: &Owner, key: &Key, marks: &Marks, serves: impl Fn(&str) -> bool) -> Fate {
    let former_class = marks.class.as_deref().filter(|class| *class != owner.class);
    // A listener that was renamed serves its old Secret until the new one is wired.
    let is_wanted =
        owner.references.iter().any(|it| it.key == *key || it.wired.iter().any(|name| name == key.name()));
    match serves(&owner.class) {
        _ if marks.deleting || !key.name().starts_with(names::prefix(owner.id.kind)) => Fate::Keep,
        true if !is_wanted => Fate::Delete,
        true if former_class.is_some() => Fate::Mark,
        false if former_class.is_some_and(serves) => Fate::Delete,
        _ => Fate::Keep,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::URI;
    use crate::owner::Kind;
    use crate::owner::tests::{WEB, owner};

    #[test]
    fn only_a_removed_reference_or_a_move_from_our_class_deletes() {
        for (case, annotations, served, name, written_for, want) in [
            ("in use", json!({ URI: WEB }), "now", "keyvault-shop", Some("now"), Fate::Keep),
            ("mistyped, and moved", json!({ URI: "" }), "old now", "keyvault-shop", Some("old"), Fate::Mark),
            ("removed", json!({}), "now", "keyvault-shop", None, Fate::Delete),
            ("another controller's", json!({}), "now", "shop-tls", None, Fate::Keep),
            ("moved away", json!({ URI: WEB }), "old", "keyvault-shop", Some("old"), Fate::Delete),
            (
                "moved between others' classes",
                json!({ URI: WEB }),
                "ours",
                "keyvault-shop",
                Some("old"),
                Fate::Keep,
            ),
            ("wrong flag", json!({ URI: WEB }), "typo", "keyvault-shop", Some("now"), Fate::Keep),
            ("never adopted", json!({}), "old", "keyvault-shop", None, Fate::Keep),
        ] {
            let owner = owner(Kind::Ingress, "shop", annotations, json!({ "ingressClassName": "now" }));
            let marks = Marks { class: written_for.map(str::to_owned), ..Marks::default() };
            assert_eq!(
                fate(&owner, &Key::new("ns", name), &marks, |class| served.contains(class)),
                want,
                "{case}"
            );
        }
    }

    #[test]
    fn a_renamed_listener_keeps_its_old_secret_while_it_serves_that() {
        for (wired, want) in [("kv-gw-cert-gw-old", Fate::Keep), ("kv-gw-cert-gw-new", Fate::Delete)] {
            let tls = json!({ "options": { URI: WEB }, "certificateRefs": [{ "name": wired }] });
            let owner = owner(
                Kind::Gateway,
                "gw",
                json!({}),
                json!({ "listeners": [{ "name": "new", "tls": tls }] }),
            );
            assert_eq!(fate(&owner, &Key::new("ns", "kv-gw-cert-gw-old"), &Marks::default(), |_| true), want);
        }
    }
}
