//! The program's life: load files, wait for what it needs, stand by, lead, and stop.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use api::kubeca::{Certificate, ClusterIssuer};
use common::events::Recorder;
use common::lease::Election;
use common::preflight::{self, Missing};
use common::process::Process;
use common::{Clock, Key, lock, workqueue};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::ca::{self, Authority, embedded};
use crate::cluster::{Cluster, Context};
use crate::flags::Flags;
use crate::issuer::default::{DefaultIssuer, Mode};
use crate::metrics::Metrics;
use crate::signer::{general, pod};
use crate::term::Term;
use crate::{PROGRAM, certificate, ingress, injection, issuer, restart, rights};

/// With the release of the Lease, these stay within a pod's default 30 seconds of grace.
const WORK_DRAIN: Duration = Duration::from_secs(15);
const EVENT_DRAIN: Duration = Duration::from_secs(5);

pub(crate) async fn run(flags: &Flags, clock: Clock) -> Result<()> {
    flags.check()?;
    let configured = match ca::config::Source::from_flags(flags)? {
        Some(source) => {
            Some(source.load().await?.into_iter().map(|(label, it)| (label, Arc::new(it.current))).collect())
        }
        None => None,
    };
    let default_issuer = flags.default_issuer.as_deref().map(DefaultIssuer::load).transpose()?;

    let process = Process::start(PROGRAM, &flags.process(), clock).await?;
    info!(version = env!("CARGO_PKG_VERSION"), namespace = process.namespace, "starting");
    let (events, sending) = Recorder::new(&process);
    let sending = tokio::spawn(sending);
    let metrics = Metrics::register(&mut lock(&process.registry));
    let queue_metrics = workqueue::Metrics::register(&mut lock(&process.registry));
    let mut election =
        flags.enable_leader_election.then(|| Election::new(&process, &flags.leader_election_id));

    let program = Program { flags, process, configured, default_issuer, events, metrics, queue_metrics };
    let outcome = program.serve(election.as_mut()).await;
    if let Some(election) = election {
        election.release().await;
    }
    drop(program);
    if timeout(EVENT_DRAIN, sending).await.is_err() {
        warn!("some events were not sent; they are in the log only");
    }
    outcome
}

struct Program<'a> {
    flags: &'a Flags,
    process: Process,
    /// `None` on the embedded CA.
    configured: Option<Authority>,
    default_issuer: Option<DefaultIssuer>,
    events: Recorder,
    metrics: Metrics,
    queue_metrics: workqueue::Metrics,
}

impl Program<'_> {
    async fn serve(&self, election: Option<&mut Election>) -> Result<()> {
        let Some(authority) = self.process.shutdown.run_until_cancelled(self.prepare()).await else {
            return Ok(());
        };
        // A refused manifest keeps every new replica unready, which stalls a rollout, but stops no renewal.
        let vet = async {
            if let Some(issuer) = &self.default_issuer {
                self.process.insist(|| issuer.apply(&self.process.client, Mode::DryRun)).await;
            }
            self.process.finish_starting();
            pending().await
        };
        let (_sender, authorities) = tokio::sync::watch::channel(Arc::new(authority.clone()));
        tokio::select! {
            biased;
            error = injection::serve(&self.process, self.flags, authorities) => Err(error),
            outcome = self.stand(authority, election) => outcome,
            never = vet => never,
        }
    }

    /// Stands by and leads in turn, until shutdown.
    async fn stand(&self, mut authority: Authority, election: Option<&mut Election>) -> Result<()> {
        let shutdown = &self.process.shutdown;
        let Some(election) = election else { return self.lead(authority).await };
        while shutdown.run_until_cancelled(election.win()).await.is_some() {
            let term = async {
                self.refresh(&mut authority).await;
                self.lead(authority.clone()).await
            };
            tokio::select! {
                biased;
                () = election.hold() => {}
                outcome = term => return outcome,
            }
        }
        Ok(())
    }

    /// Waits for the CRDs, the rights and the CA. Every replica does, so that a standby is ready to sign.
    async fn prepare(&self) -> Authority {
        let Self { process, flags, .. } = self;
        process.insist(|| self.preflight()).await;
        let (secret, client) = (self.ca_secret(), &process.client);
        let authority = match &self.configured {
            Some(authority) => authority.clone(),
            None => {
                process
                    .insist(|| {
                        embedded::load_or_create(
                            client,
                            &secret,
                            flags.new_ca,
                            flags.enable_operator,
                            process.clock.now(),
                        )
                    })
                    .await
            }
        };
        for ca in authority.values() {
            info!(label = ca.label, key_id = ca.chain.key_id(), not_after = %ca.chain.not_after(), "loaded a CA");
        }
        authority
    }

    async fn preflight(&self) -> Result<(), Missing> {
        let Process { client, namespace, .. } = &self.process;
        if self.flags.enable_operator {
            preflight::crd::<Certificate>(client, PROGRAM).await?;
        }
        preflight::crd::<ClusterIssuer>(client, PROGRAM).await?;
        let issuer = self.default_issuer.as_ref().map(DefaultIssuer::key);
        let rights = rights::needed(self.flags, namespace, issuer.as_ref(), self.configured.is_none());
        preflight::rights(client, &rights).await
    }

    /// The embedded CA may have been restored or made anew while this replica stood by.
    async fn refresh(&self, authority: &mut Authority) {
        if self.configured.is_some() {
            return;
        }
        let (secret, process) = (self.ca_secret(), &self.process);
        let read = || async {
            match embedded::load(&process.client, &secret).await {
                Err(embedded::Error::Api(error)) => Err(error),
                other => Ok(other),
            }
        };
        match process.shutdown.run_until_cancelled(process.insist(read)).await {
            Some(Ok(Some(stored))) => *authority = stored,
            Some(Ok(None)) => {
                warn!("the CA Secret {secret} is gone; signing from memory, but restore it before a restart")
            }
            Some(Err(error)) => warn!("signing from memory: {error}"),
            None => {}
        }
    }

    fn ca_secret(&self) -> Key {
        Key::new(&self.process.namespace, &self.flags.ca_secret)
    }

    /// Does the work until shutdown. Dropping this stops it at once.
    async fn lead(&self, authority: Authority) -> Result<()> {
        let Process { client, clock, shutdown, .. } = &self.process;
        let queue = |name| workqueue::new(name, clock.clone(), self.queue_metrics.clone());
        let (certificate_queue, certificate_worker) = queue(certificate::CONTROLLER_NAME);
        let (issuer_queue, issuer_worker) = queue(issuer::CONTROLLER_NAME);
        let cluster = Cluster::new(certificate_queue.clone(), issuer_queue);
        let operator = self.flags.enable_operator;
        let mut watches = cluster.follow(client, operator);

        let (_sender, authorities) = tokio::sync::watch::channel(Arc::new(authority));
        let context = Arc::new(Context {
            client: client.clone(),
            clock: clock.clone(),
            events: self.events.clone(),
            metrics: self.metrics.clone(),
            authorities,
            lane: Default::default(),
            audience: Default::default(),
            pods: injection::Pods::new(&self.process, self.flags, certificate_queue.clone()),
            cluster,
            cluster_domain: self.flags.cluster_domain.clone(),
        });
        let (certificates, issuers) = (
            certificate::Reconciler::new(context.clone(), certificate_queue),
            issuer::Reconciler::new(context.clone()),
        );
        if operator {
            issuers.join_audience();
        }
        let concurrency = self.flags.max_concurrent_reconciles.into();
        let operate = async move {
            if operator {
                tokio::join!(
                    certificate_worker.run(concurrency, shutdown, |key| certificates.clone().reconcile(key)),
                    issuer_worker.run(concurrency, shutdown, |key| issuers.clone().reconcile(key)),
                );
            }
        };
        let term =
            Term { context: &context, process: &self.process, metrics: &self.queue_metrics, concurrency };
        let Flags { pod_signer, csr_signer, .. } = self.flags;
        let work = async {
            shutdown.run_until_cancelled(self.process.insist(|| context.cluster.synced(operator))).await;
            self.metrics.describe(&context.cluster);
            tokio::join!(
                operate,
                async {
                    if operator {
                        tokio::join!(
                            injection::run(&term, &self.flags.injection),
                            ingress::run(&term, &self.flags.ingress),
                            restart::run(&term, &self.flags.restart)
                        );
                    }
                },
                pod::run(&term, pod_signer),
                general::run(&term, csr_signer, &pod_signer.pod_agent_user),
            )
        };
        let out_of_time = async {
            shutdown.cancelled().await;
            sleep(WORK_DRAIN).await;
        };
        tokio::select! {
            _ = work => Ok(()),
            () = out_of_time => Ok(()),
            () = self.apply_default_issuer() => Ok(()),
            Some(ended) = watches.join_next() => Err(anyhow!("a watch has stopped: {ended:?}")),
        }
    }

    /// Runs beside the work, so that a refused manifest does not stop renewals. It never returns.
    async fn apply_default_issuer(&self) {
        if let Some(issuer) = &self.default_issuer {
            self.process.insist(|| issuer.apply(&self.process.client, Mode::Write)).await;
        }
        pending().await
    }
}
