//! Creates requests through whichever API the cluster has, and watches for their answers.

mod preflight;
mod wire;

use std::future::pending;
use std::sync::{Arc, Mutex};

use api::certificates::{GROUP, POD_CERTIFICATE_REQUEST, VERSIONS};
use api::podcert::{Declaration, NODE};
use common::{ApiError, Cache, Collection, Key, OptionalApi, Selection, lock};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Client;
use pki::PrivateKey;
use serde_json::Value;

use self::wire::Order;
pub(crate) use self::wire::{Answer, request_name};
use crate::PAGE_SIZE;
use crate::flags::Api;
use crate::pods::Pod;

const PCR: &str = "pcr";
const CSR: &str = "csr";

pub(crate) struct Requests {
    client: Client,
    node: String,
    choice: Api,
    pcrs: OptionalApi,
    csrs: Collection,
    /// As the agent's token states it.
    node_uid: Mutex<Option<String>>,
    /// Why no request can be made yet.
    obstacle: Mutex<Option<String>>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("cannot sign the request: {0}")]
    Sign(#[from] pki::Error),
    #[error("{0}")]
    Other(String),
}

/// A request that is ready to go.
struct Draft<'a> {
    api: &'static str,
    collection: &'a Collection,
    key: Key,
    body: Value,
}

impl Requests {
    pub(crate) fn new(client: &Client, node: &str, choice: Api) -> Arc<Self> {
        Arc::new(Self {
            client: client.clone(),
            node: node.to_owned(),
            choice,
            pcrs: OptionalApi::new(client, GROUP, POD_CERTIFICATE_REQUEST, &VERSIONS),
            csrs: Collection::of::<CertificateSigningRequest>(client),
            node_uid: Mutex::default(),
            obstacle: Mutex::new(Some("it is starting".to_owned())),
        })
    }

    pub(crate) fn obstacle(&self) -> Option<String> {
        lock(&self.obstacle).clone()
    }

    /// Watches this node's requests for ever. `observe` gets each one's name, API and answer, and `None` when it
    /// is deleted. Nothing is kept here, so an answer takes memory only while it is awaited.
    pub(crate) async fn follow(
        &self,
        observe: impl Fn(&str, &'static str, Option<Answer>) + Clone + Send + Sync + 'static,
    ) {
        let cache = |api| {
            let observe = observe.clone();
            Cache::new(move |key: &Key, _, new: Option<&()>| {
                if new.is_none() {
                    observe(key.name(), api, None);
                }
            })
        };
        let pcrs = async {
            let selection = Selection {
                fields: format!("spec.nodeName={}", self.node),
                page_size: PAGE_SIZE,
                ..Selection::default()
            };
            let take = |it: common::Object<_>| {
                observe(Key::of(&it.metadata).name(), PCR, Some(Answer::of_pcr(&it.status)))
            };
            if self.choice != Api::Csr {
                self.pcrs.follow(&cache(PCR), &selection, take, || {}).await;
            }
        };
        let csrs = async {
            match self.choice {
                Api::Auto => self.pcrs.absent().await,
                Api::Csr => {}
                Api::Pcr | Api::None => pending().await,
            }
            // They have no field for the node. A watch on each by name would take a connection for each.
            let selection = Selection {
                labels: format!("{NODE}={}", wire::node_label(&self.node)),
                page_size: PAGE_SIZE,
                ..Selection::default()
            };
            let take = |it: common::Object<_>| {
                observe(Key::of(&it.metadata).name(), CSR, Some(Answer::of_csr(&it.status)))
            };
            cache(CSR).follow_in(&self.csrs, &selection, take).await;
        };
        tokio::join!(pcrs, csrs);
    }

    /// Creates the request for `key` unless it exists, and returns the name of the API.
    pub(crate) async fn create(
        &self,
        pod: &Pod,
        volume: &str,
        declaration: &Declaration,
        services_seen: Option<&str>,
        key: &PrivateKey,
    ) -> Result<&'static str, String> {
        let (uid, account, node) = (&pod.uid, &pod.account, &self.node);
        let order = Order { pod: &pod.key, uid, account, volume, declaration, services_seen, key, node };
        let create = async {
            let draft = self.draft(&order, self.account_uid(pod)).await?;
            match draft.collection.create(&draft.key, &draft.body).await {
                Err(error) if !error.is_conflict() => Err(self.learn_from(error)),
                _ => Ok(draft.api),
            }
        };
        create.await.map_err(|error: Error| error.to_string())
    }

    /// The API may have gone, or the Node may have been made anew under its name.
    fn learn_from(&self, error: ApiError) -> Error {
        self.pcrs.note(&error);
        lock(&self.node_uid).take_if(|_| error.is_refusal());
        error.into()
    }

    async fn draft(
        &self,
        order: &Order<'_>,
        account_uid: impl Future<Output = Result<String, Error>>,
    ) -> Result<Draft<'_>, Error> {
        let name = request_name(order.key.public());
        let served = if self.choice == Api::Csr {
            None
        } else {
            self.pcrs.collection().await.map_err(Error::Other)?
        };
        match served {
            Some(collection) => {
                let body =
                    order.as_pcr(collection.version(), &account_uid.await?, &self.node_uid().await?)?;
                Ok(Draft { api: PCR, collection, key: Key::new(order.pod.namespace(), &name), body })
            }
            None if self.choice == Api::Pcr => {
                Err(Error::Other("the cluster serves no PodCertificateRequests; use --api=auto".to_owned()))
            }
            None => {
                Ok(Draft { api: CSR, collection: &self.csrs, key: Key::global(&name), body: order.as_csr()? })
            }
        }
    }

    async fn account_uid(&self, pod: &Pod) -> Result<String, Error> {
        let key = Key::new(pod.key.namespace(), &pod.account);
        let account = Collection::of::<ServiceAccount>(&self.client).read(&key).await?;
        account
            .and_then(|it| it.metadata.uid)
            .ok_or_else(|| Error::Other(format!("ServiceAccount {key} does not exist")))
    }
}
