//! Certificates, ClusterIssuers and other kinds as plain JSON.

use anyhow::{Result, ensure};
use hyper::Request;
use hyper::header::CONTENT_TYPE;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::core::GroupVersionKind;
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::eventually;

/// The API group of Certificates and ClusterIssuers, and the prefix of their labels and annotations.
pub const GROUP: &str = "kubeca.effectivesecurity";

/// The Certificates of a namespace.
pub fn certificates(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &resource("Certificate"))
}

/// The ClusterIssuers.
pub fn cluster_issuers(client: &Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &resource("ClusterIssuer"))
}

/// A kind of `certificates.k8s.io` at whichever version is served, in `namespace` unless that is empty.
pub async fn certificates_api(
    client: &Client,
    kind: &str,
    namespace: &str,
) -> Result<Option<Api<DynamicObject>>> {
    let group = kube::discovery::group(client, "certificates.k8s.io").await?;
    let found = group.resources_by_stability().into_iter().find(|(resource, _)| resource.kind == kind);
    Ok(found.map(|(resource, _)| match namespace {
        "" => Api::all_with(client.clone(), &resource),
        _ => Api::namespaced_with(client.clone(), namespace, &resource),
    }))
}

/// The manifest of a Certificate.
pub fn certificate(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({ "name": name, "namespace": namespace });
    json!({ "apiVersion": format!("{GROUP}/v1alpha1"), "kind": "Certificate", "metadata": metadata, "spec": spec })
}

/// An object's condition of the given type, or JSON null.
pub fn condition<'a>(object: &'a DynamicObject, kind: &str) -> &'a Value {
    let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// Waits until an object is `Ready` at its current generation, and returns it.
pub async fn ready(api: &Api<DynamicObject>, name: &str) -> Result<DynamicObject> {
    ready_with(api, name, "status", "True").await
}

/// Waits until an object's `Ready` condition gives `reason` at its current generation, and returns it.
pub async fn ready_reason(api: &Api<DynamicObject>, name: &str, reason: &str) -> Result<DynamicObject> {
    ready_with(api, name, "reason", reason).await
}

async fn ready_with(api: &Api<DynamicObject>, name: &str, field: &str, want: &str) -> Result<DynamicObject> {
    eventually(&format!("the Ready condition of {name} has {field} {want}"), || async {
        let object = api.get(name).await?;
        let ready = condition(&object, "Ready");
        let current = ready["observedGeneration"].as_i64() == object.metadata.generation;
        ensure!(current && ready[field] == want, "it is {ready}");
        Ok(object)
    })
    .await
}

/// Asks for a renewal by setting the annotation to `value`.
pub async fn request_renewal(certificates: &Api<DynamicObject>, name: &str, value: &str) -> Result<()> {
    let patch = json!({ "metadata": { "annotations": { format!("{GROUP}/renew-requested"): value } } });
    Ok(certificates.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)?)
}

/// Waits until a Certificate is `Ready` with this revision, and returns it.
pub async fn revision(certificates: &Api<DynamicObject>, name: &str, want: i64) -> Result<DynamicObject> {
    eventually(&format!("{name} is Ready at revision {want}"), || async {
        let object = certificates.get(name).await?;
        let (status, ready) = (&object.data["status"], condition(&object, "Ready"));
        let current = ready["observedGeneration"].as_i64() == object.metadata.generation;
        ensure!(current && ready["status"] == "True" && status["revision"] == want, "its status is {status}");
        Ok(object)
    })
    .await
}

/// Sends `body` to a path of the API server, and returns the reply.
pub async fn post(client: &Client, path: &str, body: &Value) -> Result<Value> {
    let request = Request::post(path).header(CONTENT_TYPE, "application/json");
    Ok(client.request(request.body(serde_json::to_vec(body)?)?).await?)
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1alpha1", kind))
}
