//! Whether one of our ValidatingAdmissionPolicies is in force.

use std::sync::Arc;

use common::preflight::Right;
use common::{Any, Cache, Collection, Key, Object, Selection};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::Notify;

/// A policy, and the binding of the same name.
pub(crate) struct Watched {
    key: Key,
    pub(crate) policy: Cache<Object<Any>>,
    pub(crate) binding: Cache<Object<Any>>,
    changed: Arc<Notify>,
}

impl Watched {
    pub(crate) fn new(name: &str) -> Self {
        let changed = Arc::new(Notify::new());
        let cache = |changed: Arc<Notify>| Cache::new(move |_, _, _| changed.notify_one());
        Self {
            key: Key::global(name),
            policy: cache(changed.clone()),
            binding: cache(changed.clone()),
            changed,
        }
    }

    /// Watches for ever. Calls `on_change` once both are listed, and after each change.
    pub(crate) async fn follow(&self, client: &Client, on_change: impl Fn()) {
        let selection = Selection::only(&self.key);
        let policies = Collection::of::<ValidatingAdmissionPolicy>(client);
        let bindings = Collection::of::<ValidatingAdmissionPolicyBinding>(client);
        let review = async {
            self.policy.first_listed().await;
            self.binding.first_listed().await;
            loop {
                on_change();
                self.changed.notified().await;
            }
        };
        tokio::join!(
            self.policy.follow_in(&policies, &selection, |it| it),
            self.binding.follow_in(&bindings, &selection, |it| it),
            review,
        );
    }

    pub(crate) async fn synced(&self) -> Result<(), String> {
        self.policy.synced().await?;
        self.binding.synced().await
    }

    /// Why it is not in force, if it is not.
    pub(crate) fn lapse(&self) -> Option<String> {
        let (policy, binding) = (self.policy.get(&self.key), self.binding.get(&self.key));
        enforced(self.key.name(), policy.as_deref(), binding.as_deref()).err()
    }
}

/// What watching one needs.
pub(crate) fn rights(name: &str) -> [Right; 2] {
    [
        Right::to::<ValidatingAdmissionPolicy>(&["list", "watch"]).named(name),
        Right::to::<ValidatingAdmissionPolicyBinding>(&["list", "watch"]).named(name),
    ]
}

/// The two, if they exist, refuse requests and exempt none. Otherwise what is wrong with them.
pub(crate) fn enforced<'a>(
    name: &str,
    policy: Option<&'a Object<Any>>,
    binding: Option<&'a Object<Any>>,
) -> Result<[&'a Object<Any>; 2], String> {
    let missing = |kind: &str| format!("the {kind} {name} is missing; cert-controller's chart installs it");
    let policy = policy.ok_or_else(|| missing("ValidatingAdmissionPolicy"))?;
    let binding = binding.ok_or_else(|| missing("ValidatingAdmissionPolicyBinding"))?;
    let denies =
        binding.spec["validationActions"].as_array().is_some_and(|list| list.contains(&json!("Deny")));
    let problem = if binding.spec["policyName"] != name || !denies || policy.spec["failurePolicy"] != "Fail" {
        "does not refuse requests; it needs failurePolicy Fail, and a binding with the action Deny".to_owned()
    } else if let Some(field) = exemption(&policy.spec, &binding.spec) {
        format!("exempts some requests; remove {field} from it or its binding")
    } else {
        return Ok([policy, binding]);
    };
    Err(format!("the admission policy {name} {problem}"))
}

/// The first field that narrows it. The identities of a namespace that is left out could be taken.
fn exemption(policy: &Value, binding: &Value) -> Option<&'static str> {
    let (constraints, resources) = (&policy["matchConstraints"], &binding["matchResources"]);
    let shared = ["namespaceSelector", "objectSelector", "excludeResourceRules"];
    let mut fields = shared.into_iter().flat_map(|field| [(constraints, field), (resources, field)]);
    let is_set = |(part, field): &(&Value, &str)| ![Value::Null, json!({}), json!([])].contains(&part[field]);
    let found = fields
        .find(is_set)
        .or_else(|| [(policy, "matchConditions"), (resources, "resourceRules")].into_iter().find(is_set));
    found.map(|(_, field)| field)
}
