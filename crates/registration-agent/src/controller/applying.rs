//! Gets a new credential: with a bootstrap kubeconfig, or with the current one.

use std::time::Duration;

use anyhow::{Result, bail};
use api::ocm::{Identity, ManagedCluster};
use common::{Collection, Key};
use jiff::SignedDuration;
use kube::Client;
use tokio::time::Instant;
use tracing::info;

use super::SecretController;
use crate::application::Progress;
use crate::kubeconfig::{Hub, to_yaml};
use crate::link::{Link, code};
use crate::secret::{AGENT_NAME_FILE, CLUSTER_NAME_FILE, Files, KUBECONFIG_FILE};

const FIRST_RETRY: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_RETRY: SignedDuration = SignedDuration::from_hours(1);

/// What a bootstrap starts from. Hubs are named by their place among the bootstraps.
pub(super) struct Errand {
    /// The hub that the Secret is for.
    pub(super) home: Option<usize>,
    /// A hub that is not to be asked.
    pub(super) avoid: Option<usize>,
}

impl SecretController<'_> {
    pub(super) async fn join(&mut self, errand: Errand) -> Result<Duration> {
        let at = match self.chosen {
            Some(at) => at,
            None => self.choose(&errand).await?,
        };
        self.chosen = Some(at);
        let error = match self.ask(at, errand).await {
            Ok(pause) => return Ok(pause),
            Err(error) => error,
        };
        self.chosen = None;
        self.bootstraps[at].disconnect();
        let file = self.bootstraps[at].file.display();
        Err(match code(&error) {
            Some(401) => error.context(format!(
                "the hub refuses the credential in {file}, which may have expired; on the hub, make a new one with \
                 `registration-approver bootstrap-kubeconfig`"
            )),
            _ => error.context(format!("cannot join {} with {file}", self.bootstraps[at].hub.server)),
        })
    }

    /// The Secret's own hub if that will have us, else the first that will.
    async fn choose(&mut self, errand: &Errand) -> Result<usize> {
        if self.bootstraps.len() == 1 {
            return Ok(0);
        }
        let (others, mut problems) =
            ((0..self.bootstraps.len()).filter(|at| Some(*at) != errand.home), Vec::new());
        for at in errand.home.into_iter().chain(others).filter(|at| Some(*at) != errand.avoid) {
            let bootstrap = &mut self.bootstraps[at];
            match bootstrap.check(&self.option.cluster).await {
                Ok(()) => return Ok(at),
                Err(error) => problems.push(format!("{}: {error:#}", bootstrap.file.display())),
            }
            bootstrap.disconnect();
        }
        bail!("no bootstrap kubeconfig leads to a hub that will take this cluster; {}", problems.join("; "))
    }

    async fn ask(&mut self, at: usize, errand: Errand) -> Result<Duration> {
        let (option, hub) = (self.option, self.bootstraps[at].hub.clone());
        let purpose = format!("join {} {} {}", hub.fingerprint(), option.driver.signer(), option.cluster);
        let is_new = self.application.as_ref().is_none_or(|it| it.purpose != purpose);
        if is_new && let Some(pause) = self.hold_off(&purpose) {
            return Ok(pause);
        }
        // A cluster that the hub has deleted is not brought back while its Secret is there.
        if errand.home != Some(at) {
            self.bootstraps[at].announce(&option.cluster, &option.manifest).await?;
        }
        if is_new {
            self.application = Some(self.begin(purpose).await?);
        }
        let client = self.bootstraps[at].client().await?;
        self.advance(&hub, &client, false).await
    }

    pub(super) async fn renew(&mut self, link: &Link, agent: String) -> Result<Duration> {
        let purpose = renewal_of(link);
        if self.application.as_ref().is_none_or(|it| it.purpose != purpose) {
            if let Some(pause) = self.hold_off(&purpose) {
                return Ok(pause);
            }
            self.application = Some(self.begin_renewal(purpose, agent).await?);
        }
        let outcome = self.advance(&link.hub, &link.client().await?, true).await;
        outcome.map_err(|error| error.context("cannot renew the credential"))
    }

    /// How long it is until a request for `purpose` may follow one that was refused.
    fn hold_off(&mut self, purpose: &str) -> Option<Duration> {
        self.refusals.take_if(|(_, refused, _)| refused != purpose);
        let left = self.refusals.as_ref()?.2.duration_since(self.now());
        left.is_positive().then(|| left.unsigned_abs())
    }

    async fn advance(&mut self, hub: &Hub, client: &Client, is_renewal: bool) -> Result<Duration> {
        let (now, update_status) = (self.now(), self.update_status);
        let Some(application) = &mut self.application else { return Ok(Duration::ZERO) };
        // Without a link, nothing keeps the estimate of the hub's time fresh.
        let time = if is_renewal { now } else { self.clock.now() };
        let mut progress = application.process(&*self.option.driver, client, time).await?;
        let (pause, is_overdue) = (application.pause(), application.is_overdue());
        let (identity, purpose) = (application.identity.clone(), application.purpose.clone());
        if let Progress::Granted(files) = &progress
            && self.store.get().await.is_ok_and(|old| !old.is_empty())
        {
            progress =
                self.try_out(hub, files, &identity, is_renewal).await?.map_or(progress, Progress::Refused);
        }
        let problem = match progress {
            Progress::Waiting(_) if is_renewal && !is_overdue => return Ok(pause),
            Progress::Waiting(why) | Progress::Stalled(why) => why,
            Progress::Refused(why) => {
                self.discard_key(identity.agent, purpose.clone()).await;
                let count = self.refusals.as_ref().map_or(0, |(count, ..)| *count);
                let retry = now + LONGEST_RETRY.min(FIRST_RETRY * (1 << count.min(8)));
                (self.application, self.chosen, self.refusals) =
                    (None, None, Some((count + 1, purpose, retry)));
                format!("{why}; asking again at {retry:.0}")
            }
            Progress::Granted(files) => {
                let end = self.option.driver.credential(&files, &identity)?.not_after;
                // If this fails, the next pass collects the same answer.
                self.store.save(&self.complete(files, hub, identity)).await?;
                info!(hub = hub.server, until = %end, "stored a new credential");
                (self.application, self.received, self.refusals) = (None, Some(Instant::now()), None);
                if !is_renewal {
                    (self.offset, self.doubted) = (SignedDuration::ZERO, None);
                }
                is_renewal.then(|| update_status(Ok(end)));
                return Ok(Duration::ZERO);
            }
        };
        is_renewal.then(|| update_status(Err(problem.clone())));
        self.complain(problem);
        Ok(pause)
    }

    /// Why the hub does not take a new credential, which then must not replace the stored one. After a
    /// bootstrap, 403 only means that the cluster is not accepted yet.
    async fn try_out(
        &self,
        hub: &Hub,
        files: &Files,
        identity: &Identity,
        is_renewal: bool,
    ) -> Result<Option<String>> {
        let link = Link::new(
            hub.clone(),
            self.option.driver.credential(files, identity)?,
            self.clock.clone(),
            self.offset,
        );
        match Collection::of::<ManagedCluster>(&link.client().await?)
            .read(&Key::global(&identity.cluster))
            .await
        {
            Err(error) if error.code() == Some(401) || (is_renewal && error.code() == Some(403)) => {
                Ok(Some(format!("the new credential does not work: {error}")))
            }
            outcome => Ok(outcome.map(|_| None)?),
        }
    }

    fn complete(&self, mut files: Files, hub: &Hub, Identity { cluster, agent }: Identity) -> Files {
        let kubeconfig = to_yaml(&self.option.driver.build_kubeconfig(hub.base_kubeconfig()));
        let extra = [(KUBECONFIG_FILE, kubeconfig), (CLUSTER_NAME_FILE, cluster), (AGENT_NAME_FILE, agent)];
        files.extend(extra.map(|(name, content)| (name.to_owned(), content.into_bytes())));
        files
    }
}

/// The purpose of a request that renews this link's credential.
pub(super) fn renewal_of(link: &Link) -> String {
    format!("renew {} {}", link.hub.fingerprint(), link.credential.not_after)
}
