//! One Certificate and its surroundings, as JSON.

use futures::FutureExt;
use jiff::Timestamp;
use pki::PrivateKey;

use super::*;
use crate::certificate::plan::{Observed, plan};
use crate::certificate::secret::Target;
use crate::cluster::Service;
use crate::testing::{AUTHORITY, issuer, merged, object};

/// The keys `certificate`, `secret`, `issuer` (a spec) and `rival`.
#[derive(Clone)]
pub(super) struct World(pub(super) Value, Key);

impl World {
    pub(super) fn new() -> Self {
        let spec = json!({ "issuerRef": { "name": "ca" }, "dnsNames": ["web.shop"] });
        let certificate = json!({ "metadata": { "name": "web", "uid": "1", "generation": 1 }, "spec": spec });
        Self(
            json!({ "certificate": certificate, "issuer": { "defaultProfile": "peer-24h" } }),
            Key::new("shop", "web"),
        )
    }

    /// After a first issuance at noon.
    pub(super) fn settled() -> Self {
        Self::new().reconciled(at("12:00:00"))
    }

    pub(super) fn with(&self, patch: &Value) -> Self {
        Self(merged(self.0.clone(), patch), self.1.clone())
    }

    pub(super) fn seen(&self) -> Observed<'_> {
        let part = |name: &str| self.0.get(name).cloned();
        let service = Arc::new(Service::summarise::<k8s_openapi::api::core::v1::Service>(object(
            json!({ "spec": { "clusterIPs": ["10.0.0.7"] } }),
        )));
        Observed {
            key: &self.1,
            declared: Arc::new(Declared::summarise(object(self.0["certificate"].clone()))),
            stored: part("secret")
                .map(|it| Arc::new(Stored::summarise(&serde_json::from_value(it).unwrap()))),
            rival: self.0["rival"].as_str().map(|name| Key::new("shop", name)),
            issuer: part("issuer").map(|spec| Arc::new(issuer(spec))),
            namespace: Arc::default(),
            services: BTreeMap::from([(Key::new("shop", "db"), service)]),
            trust_domains: Vec::new(),
            authority: Arc::new(AUTHORITY.clone()),
            account: None,
            cluster_domain: "cluster.local",
        }
    }

    pub(super) fn plan(&self, now: Timestamp) -> Plan {
        plan(&self.seen(), now)
    }

    /// The plan in words.
    pub(super) fn verdict(&self, now: Timestamp) -> String {
        match self.plan(now) {
            Plan::Refuse(refusal) => format!("{}: {refusal}", refusal.reason()),
            Plan::Keep(_, edit) => if edit.is_empty() { "keep" } else { "mend" }.to_owned(),
            Plan::Issue(_, trigger) => trigger.reason().to_owned(),
        }
    }

    /// After carrying out the plan and writing the status.
    pub(super) fn reconciled(&self, now: Timestamp) -> Self {
        let seen = self.seen();
        let (request, edit) = match self.plan(now) {
            Plan::Refuse(refusal) => panic!("{refusal}"),
            Plan::Keep(request, edit) => (request, edit),
            Plan::Issue(request, trigger) => {
                let key = PrivateKey::generate(request.key_kind).unwrap();
                let signed = issuance::sign(&request, key, trigger, now).now_or_never().unwrap().unwrap();
                let target = Target {
                    certificate: seen.key,
                    declared: &seen.declared,
                    request: &request,
                    leaf: &signed.leaf,
                };
                let edit = target.fill(
                    seen.stored.as_deref(),
                    &signed.key.to_pem().unwrap(),
                    now,
                    seen.history().revision.saturating_add(1),
                );
                (request, edit)
            }
        };
        let world = self.with(&json!({ "secret": edit.to_json() }));
        let status = status::after(&world.seen(), &Outcome::Ready(request, None), false, now);
        world.with(&json!({ "certificate": { "status": status } }))
    }
}
