//! Answers approved requests of the `token` driver with a ServiceAccount's token, sealed to their key.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use api::ocm::{CLUSTER_LABEL, SEALED_TOKEN, TOKEN_SIGNER};
use common::conditions::api_time;
use common::workqueue::{Next, Worker};
use common::{Key, lock};
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::{Value, json};
use tracing::info;

use super::Approver;
use super::form::Applicant;
use super::request::{ANSWERED, Request, State};
use super::rules::{Errand, approved_bootstrap, errand};
use crate::cluster::Cluster;
use crate::flags::{Driver, Flags, Rejoin};
use crate::hub::Hub;

const KEPT: SignedDuration = SignedDuration::from_hours(1);

pub(crate) struct TokenIssuer {
    hub: Arc<Hub>,
    worker: Mutex<Option<Worker>>,
}

impl TokenIssuer {
    pub(crate) fn new(hub: Arc<Hub>, worker: Worker) -> Self {
        Self { hub, worker: Mutex::new(Some(worker)) }
    }
}

impl Approver for TokenIssuer {
    fn run(&self, workers: usize) -> BoxFuture<'_, ()> {
        let Some(worker) = lock(&self.worker).take() else { return async {}.boxed() };
        self.hub.drive(worker, workers, |key| pass(self.hub.clone(), key)).boxed()
    }

    /// Deleting the account voids every token of it.
    fn cleanup<'a>(&'a self, cluster: &'a Key) -> BoxFuture<'a, Result<()>> {
        let account = self.hub.account_of(cluster);
        let delete = async move {
            if self.hub.accounts.get(&account).is_some() {
                self.hub.api::<ServiceAccount>().delete(&account).await?;
            }
            Ok(())
        };
        delete.boxed()
    }

    fn subjects(&self, cluster: &Key) -> Vec<Value> {
        let account = self.hub.account_of(cluster);
        let subject =
            json!({ "kind": "ServiceAccount", "name": account.name(), "namespace": account.namespace() });
        self.hub.accounts.get(&account).map(|_| subject).into_iter().collect()
    }
}

async fn pass(hub: Arc<Hub>, key: Key) -> Result<Next> {
    let mut next = None::<Timestamp>;
    let requests: Vec<_> =
        hub.requests_of(&key).into_iter().filter(|it| it.driver == Driver::Token).collect();
    let approved = |request: &Request| Some(approved_bootstrap(&hub.flags, request)?.0);
    let last_answered = requests.iter().filter(|it| it.answered.is_some()).filter_map(approved).max();
    for request in &requests {
        let (cluster, account) = (hub.clusters.get(&key), hub.accounts.get(&hub.account_of(&key)));
        match request.answered.map(|at| at.checked_add(KEPT).unwrap_or(at)) {
            Some(end) if end <= hub.clock.now() => {
                hub.api::<CertificateSigningRequest>().delete(&request.key).await?
            }
            Some(end) => next = Some(next.map_or(end, |next| next.min(end))),
            // It would be the latest again once the answered one has been deleted.
            None if approved(request).is_some_and(|at| Some(at) < last_answered) => {
                hub.api::<CertificateSigningRequest>().delete(&request.key).await?;
            }
            None => {
                if let Some(applicant) =
                    cluster.and_then(|it| entitled(&hub.flags, request, &it, account.as_deref()))
                {
                    answer(&hub, request, applicant).await?;
                }
            }
        }
    }
    Ok(next.map_or(Next::OnChange, Next::At))
}

/// An approval counts for nothing once the cluster or the account that it was given under has been replaced.
fn entitled<'a>(
    flags: &Flags,
    request: &'a Request,
    cluster: &Cluster,
    account: Option<&String>,
) -> Option<&'a Applicant> {
    let (State::Approved { at, .. }, Ok(applicant)) = (&request.state, &request.form) else { return None };
    let is_holder = cluster.holder.as_ref() == Some(&applicant.identity.agent) || flags.rejoin == Rejoin::Any;
    let is_own = match errand(flags, request, applicant) {
        Errand::Bootstrap => is_holder,
        Errand::Renewal => account == Some(&request.requester.uid) && (is_holder || cluster.holder.is_none()),
    };
    (is_own && cluster.is_accepted && !cluster.is_deleted && *at >= cluster.created).then_some(applicant)
}

async fn answer(hub: &Hub, request: &Request, applicant: &Applicant) -> Result<()> {
    let (accounts, account) = (hub.api::<ServiceAccount>(), hub.account_of(&request.cluster));
    if hub.accounts.get(&account).is_none() {
        let metadata = json!({ "name": account.name(), "labels": { CLUSTER_LABEL: account.name() } });
        let ticket = hub.accounts.ticket();
        let created = accounts
            .create(&account, &json!({ "metadata": metadata, "automountServiceAccountToken": false }))
            .await;
        // As text, so that someone else's account of this name is reported and not taken for a lost race.
        let created = created.map_err(|error| anyhow::anyhow!("{error}"))?;
        hub.accounts.write_through(ticket, created, |it| it.metadata.uid.unwrap_or_default());
    }
    let seconds = request.seconds.unwrap_or(u64::MAX).min(hub.flags.token_max_seconds.into());
    let reply =
        accounts.create_part(&account, "token", &json!({ "spec": { "expirationSeconds": seconds } })).await?;
    let token = reply.status["token"].as_str().context("the API server's reply has no token")?;
    let sealed = openssl::base64::encode_block(&applicant.key.seal(
        TOKEN_SIGNER,
        request.uid.as_bytes(),
        token.as_bytes(),
    )?);
    let annotations = json!({ SEALED_TOKEN: sealed, ANSWERED: api_time(hub.clock.now()) });
    hub.update_request(request, None, json!({ "metadata": { "annotations": annotations } })).await?;
    info!(request = %request.key, seconds, "issued a token");
    Ok(())
}
