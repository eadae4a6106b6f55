//! Keeps a working credential in the hub Secret, whatever its driver.

mod applying;
#[cfg(test)]
mod released;
mod resuming;
mod standing;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use common::Clock;
use common::process::Wait;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use self::applying::{Errand, renewal_of};
use crate::application::Application;
use crate::bootstrap::Bootstrap;
use crate::driver::RegisterDriver;
use crate::link::{Link, ask_offset};
use crate::secret::{Files, Store};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

/// Is told how each renewal went. It is not called during a bootstrap, when there is no status to write.
pub(crate) type StatusUpdate<'a> = &'a (dyn Fn(Result<Timestamp, String>) + Sync);

/// What the controller is to keep, and where.
pub(crate) struct SecretOption {
    pub(crate) cluster: String,
    pub(crate) agent: Option<String>,
    pub(crate) driver: Box<dyn RegisterDriver>,
    pub(crate) expiration_seconds: i32,
    /// The ManagedCluster to create.
    pub(crate) manifest: Value,
    pub(crate) mirror: Option<PathBuf>,
    pub(crate) resync: Duration,
    pub(crate) hub_timeout: Duration,
}

pub(crate) struct SecretController<'a> {
    option: &'a SecretOption,
    store: &'a Store,
    clock: Clock,
    bootstraps: &'a mut [Bootstrap],
    /// The link of the current credential.
    links: &'a watch::Sender<Option<Arc<Link>>>,
    update_status: StatusUpdate<'a>,
    wait: Wait,
    /// What was last logged, so that it is not repeated.
    complaint: String,
    /// The last name that the agent had, which outlives a Secret that is deleted.
    agent: Option<String>,
    /// How far the hub's clock was last known to be ahead. It outlives the link, or an expiry would be undone.
    offset: SignedDuration,
    /// When the hub was last asked the time for a credential that seemed to have ended.
    doubted: Option<Instant>,
    application: Option<Application>,
    /// The hub that is being asked, by its place among the bootstraps.
    chosen: Option<usize>,
    /// When this process got the current credential. The hub's time may not have been known then.
    received: Option<Instant>,
    /// How many requests in a row were refused, what they were for, and when the next may be made.
    refusals: Option<(u32, String, Timestamp)>,
    /// Whether the pending Secret may exist.
    has_pending: bool,
    /// How often in a row the pending Secret has kept a renewal from beginning.
    false_starts: u8,
}

impl<'a> SecretController<'a> {
    pub(crate) fn new(
        (option, store, bootstraps): (&'a SecretOption, &'a Store, &'a mut [Bootstrap]),
        links: &'a watch::Sender<Option<Arc<Link>>>,
        update_status: StatusUpdate<'a>,
        clock: Clock,
        wait: Wait,
    ) -> Self {
        let (application, chosen, received, refusals) = (None, None, None, None);
        Self {
            option,
            store,
            clock,
            bootstraps,
            links,
            update_status,
            wait,
            application,
            chosen,
            received,
            refusals,
            agent: None,
            offset: SignedDuration::ZERO,
            doubted: None,
            complaint: String::new(),
            has_pending: true,
            false_starts: 0,
        }
    }

    /// Runs for ever: when the Secret has `changed`, when a request or a renewal is due, and at each resync.
    pub(crate) async fn run(mut self, changed: &Notify) {
        let (mut backoff, mut read) = (FIRST_BACKOFF, Instant::now());
        loop {
            if read.elapsed() >= self.option.resync {
                self.bootstraps.iter_mut().for_each(Bootstrap::reload);
                read = Instant::now();
            }
            let pause = match self.pass().await {
                Ok(pause) => {
                    backoff = FIRST_BACKOFF;
                    pause
                }
                Err(error) => {
                    self.complain(format!("{error:#}"));
                    backoff = LONGEST_BACKOFF.min(backoff * 2);
                    backoff + crate::report::jitter(backoff / 2)
                }
            };
            let _ = timeout(pause.min(self.option.resync.saturating_sub(read.elapsed())), changed.notified())
                .await;
        }
    }

    /// A credential's times are the hub's.
    fn now(&self) -> Timestamp {
        let now = self.clock.now();
        now.checked_add(self.offset).unwrap_or(now)
    }

    /// Only an agent without a credential is unready for it.
    fn complain(&mut self, why: String) {
        if self.links.borrow().is_none() {
            self.wait.set(why);
        } else if self.complaint != why {
            warn!("{why}");
            self.complaint = why;
        }
    }

    /// Our clock may have jumped since the hub's last reply, and a bootstrap may need a person. So the hub is
    /// asked the time before a credential is given up as ended, and again at each resync. False if it was
    /// asked and did not answer.
    async fn update_offset(&mut self, files: &Files) -> bool {
        let link = self.links.borrow().clone();
        self.offset = link.as_ref().map_or(self.offset, |link| link.offset());
        let hubs: Vec<_> = self.bootstraps.iter().map(|it| &it.hub).collect();
        let timeless = standing::judge(self.option, files, &hubs, Timestamp::MIN);
        let has_ended = timeless.credential.is_ok_and(|it| it.not_after <= self.now());
        let is_due = link.is_some() || self.doubted.is_none_or(|at| at.elapsed() >= self.option.resync);
        let Some(home) = timeless.home.filter(|_| has_ended && is_due) else { return true };
        let answer = ask_offset(hubs[home], &self.clock, self.offset).await;
        match answer {
            Some(offset) => {
                (self.offset, self.doubted) = (offset, Some(Instant::now()));
                link.inspect(|link| link.set_offset(offset));
            }
            // The next pass asks again. A heartbeat may have learned the time meanwhile.
            None => self.offset = link.map_or(self.offset, |link| link.offset()),
        }
        answer.is_some()
    }

    /// Returns how long it may rest.
    async fn pass(&mut self) -> Result<Duration> {
        let files = self.store.get().await.map_err(|why| anyhow!(why))?;
        let knows_the_time = self.update_offset(&files).await;
        let hubs: Vec<_> = self.bootstraps.iter().map(|it| &it.hub).collect();
        let now = self.now();
        let standing = standing::judge(self.option, &files, &hubs, now);
        self.agent = standing.agent.or(self.agent.take());
        let (home, credential) = match (standing.home, standing.credential) {
            (Some(home), Ok(credential)) => (home, credential),
            (home, credential) => {
                self.links.send_if_modified(|link| link.take().is_some());
                let why = credential.err().map(|why| format!("{why:#}")).unwrap_or_default();
                if !files.is_empty() && std::mem::replace(&mut self.complaint, why.clone()) != why {
                    info!("the hub Secret needs replacing: {why}");
                }
                // With other hubs to go to, a silent one must not hold the agent back.
                ensure!(
                    knows_the_time || hubs.len() > 1,
                    "the credential seems to have ended, and the hub does not answer"
                );
                return self.join(Errand { home, avoid: None }).await;
            }
        };

        let hub = &self.bootstraps[home].hub;
        let current =
            self.links.borrow().clone().filter(|link| link.hub == *hub && link.credential == credential);
        let link = current.unwrap_or_else(|| {
            let link = Link::new(hub.clone(), credential, self.clock.clone(), self.offset);
            self.links.send_replace(Some(link.clone()));
            link
        });
        self.wait.clear();
        if let Some(Err(error)) =
            self.option.mirror.as_ref().map(|folder| crate::mirror::write(folder, &files))
        {
            warn!("cannot write to --hub-kubeconfig-dir: {error}");
        }
        let received = self.received.and_then(|at| now.checked_sub(at.elapsed()).ok());
        // The link stays up meanwhile. If it recovers, the new request is dropped.
        let is_lost = self.bootstraps.len() > 1 && link.is_lost(self.option.hub_timeout);
        if link.is_rejected() || is_lost {
            let avoid = Some(home).filter(|_| !link.is_rejected());
            let renewal = renewal_of(&link);
            let kept = (
                self.application.take_if(|it| it.purpose == renewal),
                self.refusals.take_if(|it| it.1 == renewal),
            );
            let outcome = self.join(Errand { home: Some(home), avoid }).await;

            // With no other hub to go to, the credential must not lapse.
            if outcome.is_ok() || link.is_rejected() || self.now() < link.credential.renewal_time(received) {
                return outcome;
            }
            (self.application, self.refusals) = kept;
        }
        self.chosen = None;
        let until_due = link.credential.renewal_time(received).duration_since(now);
        // The hub's time is only estimated, and a request that has been filed is not dropped for a new estimate.
        let renewal = renewal_of(&link);
        let is_renewing = self.application.as_ref().is_some_and(|it| it.purpose == renewal);
        if until_due.is_positive() && !is_renewing {
            self.application = None;
            let inherited = self.inherits(&renewal).await;
            if !inherited.inspect_err(|error| self.complain(format!("{error:#}"))).unwrap_or(false) {
                return Ok(until_due.unsigned_abs());
            }
        }
        let pause = self.renew(&link, self.agent.clone().unwrap_or_default()).await?;
        Ok(pause.min(link.credential.not_after.duration_since(self.now()).unsigned_abs()))
    }
}
