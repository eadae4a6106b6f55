//! Takes a pod's request from its watch to its answer. A key with a namespace is a PodCertificateRequest's,
//! and one without is a CertificateSigningRequest's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use api::certificates::{
    APPROVED, DENIED, FAILED, GROUP, ISSUED, POD_CERTIFICATE_REQUEST, PodCertificateRequestStatus, VERSIONS,
    Verdict,
};
use api::podcert::refresh_time;
use common::events::Subject;
use common::workqueue::{Next, Queue};
use common::{Any, Collection, Key, Object, OptionalApi, Selection, lock, shorten};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use pki::Certificate;
use serde_json::json;
use tracing::info;

use super::admission::Admission;
use super::claim::{Claim, lacks_key};
use super::plan::{Grant, Observed, plan};
use super::{Flags, Objection, Reason};
use crate::cluster::Context;
use crate::signer::backlog::Backlog;
use crate::signer::surroundings::Surroundings;
use crate::signer::workload::Workload;
use crate::signer::{Delay, csr};

/// Keeps a stream of unrelated changes from becoming a stream of passes.
const WAKE_PAUSE: Duration = Duration::from_secs(1);
/// A message quotes what a pod's author wrote.
const MAX_MESSAGE_BYTES: usize = 700;

pub(super) struct Reconciler {
    context: Arc<Context>,
    flags: Flags,
    queue: Queue,
    pcr_api: OptionalApi,
    pcrs: Backlog,
    csrs: csr::Requests,
    /// `None` if it is waived.
    admission: Option<Admission>,
    /// What each request that is held up has been said to wait for.
    delayed: Mutex<HashMap<Key, String>>,
}

enum Answer {
    Issued { leaf: Box<Certificate>, chain: String },
    Denied(Reason, String),
}

impl Reconciler {
    pub(super) fn new(context: Arc<Context>, flags: Flags, queue: Queue) -> Arc<Self> {
        let (for_pcrs, for_csrs) = (flags.clone(), flags.clone());
        Arc::new(Self {
            pcr_api: OptionalApi::new(&context.client, GROUP, POD_CERTIFICATE_REQUEST, &VERSIONS),
            pcrs: Backlog::new(queue.clone(), move |request| {
                for_pcrs.serves(csr::signer_name(request)) && request.status["conditions"][0].is_null()
            }),
            csrs: csr::Requests::new(&context.client, queue.clone(), move |request| {
                csr::username(request) == for_csrs.pod_agent_user
                    && for_csrs.serves(csr::signer_name(request))
            }),
            admission: (!flags.no_policy_check).then(Admission::new),
            delayed: Mutex::default(),
            context,
            flags,
            queue,
        })
    }

    /// Runs the watches, for ever.
    pub(super) async fn follow(&self) {
        let all = Selection::default();
        let pcrs = self.pcr_api.follow(&self.pcrs.cache, &all, |it| self.pcrs.summarise(it), || {});
        let admission = async {
            let Some(admission) = &self.admission else { return };
            let wake = async {
                loop {
                    admission.changed.notified().await;
                    self.wake_delayed().await;
                }
            };
            tokio::join!(admission.follow(&self.context.client), wake);
        };
        let surroundings = async {
            let mut changes = self.context.cluster.changes();
            while changes.changed().await.is_ok() {
                self.wake_delayed().await;
            }
        };
        tokio::join!(pcrs, self.csrs.follow(), admission, surroundings);
    }

    async fn wake_delayed(&self) {
        lock(&self.delayed).keys().for_each(|key| self.queue.wake(key.clone()));
        tokio::time::sleep(WAKE_PAUSE).await;
    }

    pub(super) async fn synced(&self) -> Result<(), String> {
        self.pcrs.cache.synced().await?;
        self.csrs.backlog.cache.synced().await?;
        let Some(admission) = &self.admission else { return Ok(()) };
        admission.synced().await
    }

    pub(super) async fn reconcile(self: Arc<Self>, key: Key) -> Result<Next, Delay> {
        let is_csr = key.namespace().is_empty();
        if let Some(request) = if is_csr { self.csrs.backlog.get(&key) } else { self.pcrs.get(&key) } {
            let claim = if is_csr { Claim::of_csr(&request) } else { self.read_pcr(&key, &request).await? };
            let pod = claim.as_ref().ok().map(|claim| Subject::new::<Pod>(&claim.pod, &claim.pod_uid));
            if let Err(delay) = self.answer(&key, &request, claim).await {
                self.report(key, pod, &delay);
                return Err(delay);
            }
        }
        lock(&self.delayed).remove(&key);
        Ok(Next::OnChange)
    }

    fn report(&self, key: Key, pod: Option<Subject>, delay: &Delay) {
        // The request has changed or gone, and its watch will say which.
        if matches!(delay, Delay::Api(error) if error.is_conflict() || error.is_not_found()) {
            return;
        }
        let message = delay.to_string();
        if let Some(pod) = pod
            && lock(&self.delayed).insert(key, message.clone()).as_ref() != Some(&message)
        {
            self.context.events.warning(pod, "SigningDelayed", message);
        }
    }

    async fn pcr_collection(&self) -> Result<&Collection, Delay> {
        let served = self.pcr_api.collection().await.map_err(Delay::Waiting)?;
        served.ok_or_else(|| Delay::Waiting("the cluster no longer serves PodCertificateRequests".to_owned()))
    }

    async fn read_pcr(&self, key: &Key, request: &Object<Any>) -> Result<Result<Claim, Objection>, Delay> {
        if !lacks_key(request) {
            return Ok(Claim::of_pcr(request));
        }
        let older = self.pcr_collection().await?.at("v1beta1").read(key).await?;
        let unreadable =
            || Delay::Waiting("its key can be read only at v1beta1, which is not served".to_owned());
        Ok(Claim::of_pcr(&older.filter(|it| it.metadata.uid == request.metadata.uid).ok_or_else(unreadable)?))
    }

    async fn answer(
        &self,
        key: &Key,
        request: &Object<Any>,
        claim: Result<Claim, Objection>,
    ) -> Result<(), Delay> {
        let decision = match &claim {
            Ok(claim) => self.decide(claim).await?,
            Err(objection) => Err(objection.clone()),
        };
        let answer = match decision {
            Ok(Grant { ca, key, template }) => match ca.sign(&template, &key).await {
                Ok(leaf) => {
                    Answer::Issued { chain: leaf.to_pem() + ca.chain.intermediates_pem(), leaf: leaf.into() }
                }
                Err(error @ pki::Error::NotPermitted(_)) => {
                    Answer::Denied(Reason::NameNotAllowed, error.to_string())
                }
                Err(error) => return Err(error.into()),
            },
            Err(Objection::Denied(reason, message)) => {
                Answer::Denied(reason, shorten(message, MAX_MESSAGE_BYTES))
            }
            Err(Objection::Delayed(why)) => return Err(Delay::Waiting(why)),
        };
        let (reason, detail) = match &answer {
            Answer::Issued { leaf, .. } => (ISSUED, format!("serial {}", leaf.serial_text())),
            Answer::Denied(reason, message) => (reason.name(), message.clone()),
        };
        let api = match key.namespace() {
            "" => self.write_csr(request, answer).await.map(|()| "csr")?,
            _ => self.write_pcr(request, answer).await.map(|()| "pcr")?,
        };
        let (pod, node) = claim.map(|claim| (claim.pod.to_string(), claim.node)).unwrap_or_default();
        info!(request = %key, pod, node, reason, "{detail}");
        self.context.metrics.count_answer("pod", api, reason);
        Ok(())
    }

    /// The Pod is always read live. That costs one request, where a cache would hold the cluster's every Pod.
    async fn decide(&self, claim: &Claim) -> Result<Result<Grant, Objection>, Delay> {
        let Context { client, clock, cluster, authority, cluster_domain, .. } = &*self.context;
        let since = self.admission.as_ref().map(|admission| admission.in_force_since(&self.flags));
        let policy_since = since.transpose().map_err(Delay::Waiting)?;
        let (namespace, pods) = (claim.pod.namespace(), Collection::of::<Pod>(client));
        let account = async {
            let Some((name, _)) = &claim.account else { return Ok(None) };
            Collection::of::<ServiceAccount>(client).read(&Key::new(namespace, name)).await
        };
        let (pod, account) = tokio::try_join!(pods.read(&claim.pod), account)?;
        let (pod, account_uid) = (pod.map(Workload::of), account.and_then(|it| it.metadata.uid));
        let judge = |surroundings: &Surroundings| {
            let (pod, account_uid) = (pod.as_ref(), account_uid.as_deref());
            plan(
                &Observed { claim, policy_since, pod, account_uid, surroundings, authority, cluster_domain },
                clock.now(),
            )
        };
        Ok(match judge(&Surroundings::cached(cluster, namespace)) {
            Err(Objection::Denied(reason, _)) if reason.rests_on_caches() => {
                judge(&Surroundings::live(client, namespace).await?)
            }
            decision => decision,
        })
    }

    async fn write_pcr(&self, request: &Object<Any>, answer: Answer) -> Result<(), Delay> {
        let now = self.context.clock.now();
        let status = match answer {
            Answer::Issued { leaf, chain } => PodCertificateRequestStatus {
                conditions: vec![Verdict::new(ISSUED, ISSUED, format!("serial {}", leaf.serial_text()), now)],
                certificate_chain: chain,
                not_before: Some(leaf.not_before()),
                begin_refresh_at: Some(refresh_time(leaf.not_before(), leaf.not_after())),
                not_after: Some(leaf.not_after()),
            },
            Answer::Denied(reason, message) => PodCertificateRequestStatus {
                conditions: vec![Verdict::new(DENIED, reason.name(), message, now)],
                ..PodCertificateRequestStatus::default()
            },
        };
        let written = self.pcrs.write(self.pcr_collection().await?, request, "status", json!(status)).await;
        Ok(written.map(drop).inspect_err(|error| self.pcr_api.note(error))?)
    }

    /// Someone else's approval counts for nothing, but it cannot be turned into a denial.
    async fn write_csr(&self, request: &Object<Any>, answer: Answer) -> Result<(), Delay> {
        let (now, is_approved) = (self.context.clock.now(), csr::has(request, APPROVED));
        match answer {
            Answer::Issued { chain, .. } if is_approved => self.csrs.issue(request, chain).await?,
            Answer::Issued { chain, .. } => {
                let approval =
                    Verdict::new(APPROVED, "PodVerified", "the pod is on the requester's node".into(), now);
                self.csrs.issue(&self.csrs.add(request, approval).await?, chain).await?;
            }
            Answer::Denied(reason, message) => {
                let kind = if is_approved { FAILED } else { DENIED };
                self.csrs.add(request, Verdict::new(kind, reason.name(), message, now)).await?;
            }
        }
        Ok(())
    }
}
