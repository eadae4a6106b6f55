//! The leader's part: it spreads each change of the CAs, and moves the ledger on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use api::kubeca::RotationPhase;
use common::events::Subject;
use common::{Object, secret};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Flags;
use super::keeper::{Held, Keeper};
use super::ledger::{self, Ledger};
use super::survey::{Surveyor, line_up};
use crate::ca::embedded::{self, Files, Roll};
use crate::ca::{Authority, Ca};
use crate::certificate::trust;
use crate::cluster::Context;

const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(3);

/// Runs for ever. Without the `operator` it cannot tell how far roots have come, and so only follows.
pub(crate) async fn drive(context: &Context, keeper: &Keeper, flags: &Flags, operator: bool) {
    let mut authorities = context.authorities.clone();
    let spread = authorities.borrow_and_update().clone();
    let mut driver =
        Driver { context, keeper, flags, spread, surveyor: Surveyor::new(context), lacks_root_key: false };
    let steps = async {
        loop {
            driver.spread(authorities.borrow_and_update().clone());
            if operator && let Err(error) = driver.step().await {
                warn!("cannot move the CA's rotation on: {error:#}");
                // Whatever has stopped this write may have stopped the others, which deserve their time again.
                driver.surveyor.forget(|_| true);
                sleep(RETRY).await;
            }
            let _ = timeout(TICK, authorities.changed()).await;
        }
    };
    tokio::join!(steps, context.lane.run(context.cluster.certificate_queue(), flags.ca_rotation_rate));
}

struct Driver<'a> {
    context: &'a Context,
    keeper: &'a Keeper,
    flags: &'a Flags,
    /// The CAs that everything has been woken for.
    spread: Arc<Authority>,
    surveyor: Surveyor<'a>,
    lacks_root_key: bool,
}

impl Driver<'_> {
    fn spread(&mut self, new: Arc<Authority>) {
        let (old, cluster) = (std::mem::replace(&mut self.spread, new.clone()), &self.context.cluster);
        if Arc::ptr_eq(&old, &new) {
            return;
        }
        cluster.wake_issuers();
        let differs = |label: &str, same: fn(&Ca, &Ca) -> bool| {
            !old.get(label).zip(new.get(label)).is_some_and(|(old, new)| same(old, new))
        };
        self.surveyor.forget(|label| differs(label, Ca::shows_the_same_as));
        if is_hard_cut(&old, &new, self.context.clock.now()) {
            cluster.certificates.all().into_iter().for_each(|(key, _)| cluster.certificate_queue().wake(key));
        } else if old.keys().any(|label| differs(label, Ca::issues_the_same_as)) {
            line_up(self.context);
        }
    }

    async fn step(&mut self) -> Result<()> {
        let mut held = self.keeper.hold().await;
        // A sweep must not be judged against CAs that its passes have not seen.
        if held.trouble.is_some() || !Arc::ptr_eq(&self.spread, &self.context.authority()) {
            return Ok(());
        }
        let (mut ledger, now) = (held.ledger.clone(), self.context.clock.now());
        ledger.advance(&held.lineup, &mut self.surveyor, self.flags.ca_overlap, now);
        let files = if held.is_embedded { self.roll(&held, &mut ledger, now)? } else { Files::new() };
        let stored = held.stored.as_ref().map(|(_, ledger)| ledger);
        if files.is_empty() && ledger == *stored.unwrap_or(&Ledger::default()) {
            return Ok(());
        }
        let mut data: BTreeMap<_, _> =
            files.into_iter().map(|(name, content)| (name, content.map(ByteString))).collect();
        data.insert(ledger::FILE.to_owned(), Some(ByteString(serde_json::to_vec_pretty(&ledger)?)));
        let (client, key) = (&self.context.client, &self.keeper.key);
        let written = match held.stored.as_ref().map(|(secret, _)| secret.resource_version()) {
            Some(version) => {
                let patch = json!({ "metadata": { "resourceVersion": version }, "data": data });
                Object::update(client, key, &patch).await?
            }
            None => {
                Object::create(client, key, &json!({ "metadata": { "name": key.name() }, "data": data }))
                    .await?
            }
        };
        self.keeper.take(&mut held, Some(written));
        Ok(())
    }

    /// The changes that the embedded CA's files need.
    fn roll(&mut self, held: &Held, ledger: &mut Ledger, now: Timestamp) -> Result<Files> {
        let (Some((secret, _)), Some(candidates)) = (&held.stored, held.lineup.values().next()) else {
            return Ok(Files::new());
        };
        if candidates.next.is_some() {
            return Ok(if ledger.has_switched(candidates) {
                embedded::promote(secret)
            } else {
                Files::new()
            });
        }
        let (chain, request) = (&candidates.current.chain, embedded::request(secret));
        // A third root in the middle of reissuing would make every leaf that still waits look urgent.
        let mut rotations = self.spread.values().filter_map(|ca| ca.rotation.as_ref());
        if rotations.any(|rotation| rotation.phase == RotationPhase::Reissuing) {
            return Ok(Files::new());
        }
        let is_requested = request.is_some() && request != ledger.served_request.as_deref();
        let Some(roll) = Roll::due(chain, is_requested, now) else { return Ok(Files::new()) };
        if is_requested {
            ledger.served_request = request.map(str::to_owned);
        }
        let files = roll.prepare(chain, secret::file(secret, embedded::ROOT_KEY).as_deref(), now);
        let was_lacking = std::mem::replace(&mut self.lacks_root_key, files.is_err());
        Ok(files.unwrap_or_else(|error| {
            if !was_lacking {
                let subject = Subject::new::<Secret>(&self.keeper.key, &secret.uid().unwrap_or_default());
                self.context.events.warning(subject, "CANotRenewed", format!("{error:#}"));
            }
            Files::new()
        }))
    }
}

/// Whether certificates are of no use until they are replaced, so that nothing is gained by pacing them.
fn is_hard_cut(old: &Authority, new: &Authority, now: Timestamp) -> bool {
    new.iter().any(|(label, new)| {
        old.get(label).is_none_or(|old| {
            old.chain.not_after() <= now || !trust::carries_on(old.chain.root_pem().as_bytes(), &new.roots)
        })
    })
}
