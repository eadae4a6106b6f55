//! The SecretProviderClass reconciler.

use std::sync::Arc;

use api::routing::items;
use common::{Any, Object};
use serde_json::{Value, json};

use crate::access::{Identity, Source};
use crate::cluster::Cluster;
use crate::flags::Flags;
use crate::held::{Content, Digest, Held, digest, metadata_for};
use crate::names::{PROVIDER_CLASS, TLS_TYPE};
use crate::owner::Owner;
use crate::report::{Reason, Report};
use crate::uri::Address;

#[derive(Debug, PartialEq)]
pub(crate) struct ProviderClass {
    pub(super) generation: i64,
    /// Whether it has the driver write a Secret.
    pub(crate) writes_secret: bool,
    digest: Digest,
}

impl Content for ProviderClass {
    fn of(object: &Object<Any>) -> Self {
        Self {
            generation: object.metadata.generation.unwrap_or_default(),
            writes_secret: items(&object.spec["secretObjects"]).next().is_some(),
            digest: digest(object.spec.clone()),
        }
    }
}

/// The owner's SecretProviderClass, once it says what it should.
pub(super) async fn reconcile(
    cluster: &Cluster,
    owner: &Owner,
    source: &Source,
    report: &mut Report,
) -> Option<Arc<Held<ProviderClass>>> {
    let (store, spec) = (&cluster.provider_classes, spec(&cluster.flags, report.key.name(), source));
    match store.cache.get(&report.key) {
        Some(class) if !class.marks.belongs_to(&owner.uid) => {
            report.name_conflict(PROVIDER_CLASS);
            None
        }
        Some(class) if class.marks.deleting => None,
        Some(class) if class.marks.are_right_for(owner) && class.content.digest == digest(spec.clone()) => {
            Some(class)
        }
        seen => {
            // The AKS operator applies an empty status. Dropping that would be a new generation.
            let body = json!({ "metadata": metadata_for(owner), "spec": spec, "status": {} });
            let outcome = store.apply(&report.key, seen.as_deref(), body).await;
            report.attempt(Reason::FailedUpdateOrCreateSpc, outcome)
        }
    }
}

fn spec(flags: &Flags, secret: &str, Source { identity, address }: &Source) -> Value {
    let mut parameters = json!({
        "keyvaultName": address.vault,
        "tenantId": flags.tenant(),
        "objects": objects(address),
    });
    if !flags.cloud.is_empty() {
        parameters["cloudName"] = json!(flags.cloud);
    }
    match identity {
        Identity::Shared(id) => {
            (parameters["useVMManagedIdentity"], parameters["userAssignedIdentityID"]) =
                (json!("true"), json!(**id));
        }
        Identity::Account(account) => parameters["clientID"] = json!(account.client_id),
    }
    let data = ["tls.key", "tls.crt"].map(|key| json!({ "objectName": address.name, "key": key }));
    let secrets = [json!({ "secretName": secret, "type": TLS_TYPE, "data": data })];
    json!({ "provider": "azure", "parameters": parameters, "secretObjects": secrets })
}

/// JSON within JSON within a string. Another order of keys would be a new generation, and roll the placeholder.
fn objects(Address { name, version, .. }: &Address) -> String {
    let version = version.as_ref().map(|it| format!(r#","objectVersion":"{it}""#)).unwrap_or_default();
    json!({ "array": [format!(r#"{{"objectName":"{name}","objectType":"secret"{version}}}"#)] }).to_string()
}
