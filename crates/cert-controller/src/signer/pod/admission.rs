//! Whether the admission policy is in force. A PodCertificateRequest does not record who made it, so only
//! that policy keeps one node's agent from naming another node.

use std::sync::Arc;

use api::podcert::POLICY;
use common::{Any, Cache, Collection, Key, Object, Selection};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::Flags;

pub(super) struct Admission {
    policy: Cache<Object<Any>>,
    binding: Cache<Object<Any>>,
    /// Notified when either changes.
    pub(super) changed: Arc<Notify>,
}

impl Admission {
    pub(super) fn new() -> Self {
        let changed = Arc::new(Notify::new());
        let cache = |changed: Arc<Notify>| Cache::new(move |_, _, _| changed.notify_one());
        Self { policy: cache(changed.clone()), binding: cache(changed.clone()), changed }
    }

    pub(super) async fn follow(&self, client: &Client) {
        let selection = Selection::only(&Key::global(POLICY));
        let policies = Collection::of::<ValidatingAdmissionPolicy>(client);
        let bindings = Collection::of::<ValidatingAdmissionPolicyBinding>(client);
        tokio::join!(
            self.policy.follow_in(&policies, &selection, |it| it),
            self.binding.follow_in(&bindings, &selection, |it| it),
        );
    }

    pub(super) async fn synced(&self) -> Result<(), String> {
        self.policy.synced().await?;
        self.binding.synced().await
    }

    /// Since when it has been in force, or what is wrong with it.
    pub(super) fn in_force_since(&self, flags: &Flags) -> Result<Timestamp, String> {
        let key = Key::global(POLICY);
        judge(self.policy.get(&key).as_deref(), self.binding.get(&key).as_deref(), flags)
    }
}

pub(super) fn judge(
    policy: Option<&Object<Any>>,
    binding: Option<&Object<Any>>,
    flags: &Flags,
) -> Result<Timestamp, String> {
    let missing = |kind: &str| format!("the {kind} {POLICY} is missing; cert-controller's chart installs it");
    let policy = policy.ok_or_else(|| missing("ValidatingAdmissionPolicy"))?;
    let binding = binding.ok_or_else(|| missing("ValidatingAdmissionPolicyBinding"))?;
    let lists = |list: &Value, item: &str| list.as_array().is_some_and(|list| list.contains(&json!(item)));
    // Both variables are literals, which CEL and JSON write alike.
    let variable = |name: &str| {
        let found = policy.spec["variables"].as_array().into_iter().flatten().find(|it| it["name"] == name);
        found
            .and_then(|it| serde_json::from_str::<Value>(it["expression"].as_str()?).ok())
            .unwrap_or_default()
    };
    let (agent, domains) = (variable("agent"), variable("domains"));
    let problem = if binding.spec["policyName"] != POLICY
        || !lists(&binding.spec["validationActions"], "Deny")
        || policy.spec["failurePolicy"] != "Fail"
    {
        "does not refuse requests; it needs failurePolicy Fail, and a binding with the action Deny".to_owned()
    } else if agent != flags.pod_agent_user.as_str() {
        format!("knows the agent as {agent}, but --pod-agent-user is {:?}", flags.pod_agent_user)
    } else if let Some(domain) = flags.pod_signer_domains.iter().find(|domain| !lists(&domains, domain)) {
        format!("covers the domains {domains}, but --pod-signer-domains has {domain}")
    } else {
        let created =
            |it: &Object<Any>| it.metadata.creation_timestamp.as_ref().map_or(Timestamp::MAX, |it| it.0);
        return Ok(created(policy).max(created(binding)));
    };
    Err(format!("the admission policy {POLICY} {problem}"))
}
