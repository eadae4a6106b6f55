//! The objects that name a vault's certificate, as plain JSON, and the events on them.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Event;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::core::GroupVersionKind;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::{ACCOUNT_KEY, URI_KEY};
use crate::eventually;

/// An Ingress for the host `NAME.test` that uses the Secret `keyvault-NAME`. Without a ServiceAccount it
/// asks for the shared identity.
pub fn ingress(namespace: &str, name: &str, class: &str, uri: &str, account: Option<&str>) -> Value {
    let (host, mut annotations) = (format!("{name}.test"), json!({ URI_KEY: uri }));
    if let Some(account) = account {
        annotations[ACCOUNT_KEY] = json!(account);
    }
    let backend = json!({ "service": { "name": "web", "port": { "number": 80 } } });
    let paths = json!([{ "path": "/", "pathType": "Prefix", "backend": backend }]);
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": { "name": name, "namespace": namespace, "annotations": annotations },
        "spec": {
            "ingressClassName": class,
            "rules": [{ "host": host, "http": { "paths": paths } }],
            "tls": [{ "hosts": [host], "secretName": format!("keyvault-{name}") }],
        },
    })
}

/// A Gateway with these [`listener`]s.
pub fn gateway(namespace: &str, name: &str, class: &str, listeners: &[Value]) -> Value {
    json!({
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "Gateway",
        "metadata": { "name": name, "namespace": namespace },
        "spec": { "gatewayClassName": class, "listeners": listeners },
    })
}

/// An HTTPS listener for the host `NAME.test`, without `certificateRefs`.
pub fn listener(name: &str, uri: &str, account: &str) -> Value {
    let tls = json!({ "mode": "Terminate", "options": { URI_KEY: uri, ACCOUNT_KEY: account } });
    json!({ "name": name, "hostname": format!("{name}.test"), "port": 443, "protocol": "HTTPS", "tls": tls })
}

/// A ServiceAccount with a workload identity.
pub fn account(namespace: &str, name: &str, client_id: &str) -> Value {
    let annotations = json!({ "azure.workload.identity/client-id": client_id });
    let metadata = json!({ "name": name, "namespace": namespace, "annotations": annotations });
    json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata })
}

/// A stored object as a backup tool creates it again: without its UID, its status and its owner references.
pub fn as_restored(stored: &Value) -> Value {
    let mut object = stored.clone();
    let kept = ["name", "namespace", "labels", "annotations"];
    object["metadata"] = kept.into_iter().map(|field| (field, stored["metadata"][field].clone())).collect();
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    object
}

/// The Gateways of a namespace.
pub fn gateways(client: &Client, namespace: &str) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk("gateway.networking.k8s.io", "v1", "Gateway");
    Api::namespaced_with(client.clone(), namespace, &ApiResource::from_gvk_with_plural(&kind, "gateways"))
}

/// The SecretProviderClasses of a namespace.
pub fn provider_classes(client: &Client, namespace: &str) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk("secrets-store.csi.x-k8s.io", "v1", "SecretProviderClass");
    let resource = ApiResource::from_gvk_with_plural(&kind, "secretproviderclasses");
    Api::namespaced_with(client.clone(), namespace, &resource)
}

/// The events on an object.
pub async fn events_on(client: &Client, namespace: &str, kind: &str, name: &str) -> Result<Vec<Event>> {
    let on = ListParams::default().fields(&format!("involvedObject.kind={kind},involvedObject.name={name}"));
    Ok(Api::namespaced(client.clone(), namespace).list(&on).await?.items)
}

/// Waits until an object has an event with this reason and `text` in its message, and returns it.
pub async fn event_on(
    client: &Client,
    namespace: &str,
    kind: &str,
    name: &str,
    reason: &str,
    text: &str,
) -> Result<Event> {
    eventually(&format!("{kind} {name} has the event {reason} with {text:?}"), || async {
        let events = events_on(client, namespace, kind, name).await?;
        let seen: Vec<_> = events.iter().map(|event| (&event.reason, &event.message)).collect();
        let found = events.iter().find(|event| {
            event.reason.as_deref() == Some(reason)
                && event.message.as_ref().is_some_and(|message| message.contains(text))
        });
        found.cloned().with_context(|| format!("it has {seen:?}"))
    })
    .await
}
