//! Reads and conditional writes of Secrets.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::{ApiError, Attempt, Key};

/// Changes to a Secret. Whatever is not named stays as it is.
#[derive(Clone, Default, PartialEq)]
pub struct Edit {
    /// Labels to set or, with `None`, to remove.
    pub labels: BTreeMap<String, Option<String>>,
    /// Annotations to set or, with `None`, to remove.
    pub annotations: BTreeMap<String, Option<String>>,
    /// A new list of owners.
    pub owners: Option<Vec<OwnerReference>>,
    /// Files to set.
    pub data: BTreeMap<String, ByteString>,
}

impl Edit {
    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether `secret` shows the labels, annotations and files. An admission webhook can undo them.
    pub fn is_applied_to(&self, secret: &Secret) -> bool {
        self.labels.iter().all(|(key, value)| secret.labels().get(key) == value.as_ref())
            && self.annotations.iter().all(|(key, value)| secret.annotations().get(key) == value.as_ref())
            && self.data.iter().all(|(name, content)| file(secret, name) == Some(&content.0))
    }

    /// Sets one file.
    pub fn set_file(&mut self, name: &str, content: impl Into<Vec<u8>>) {
        self.data.insert(name.to_owned(), ByteString(content.into()));
    }
}

/// One of a Secret's files.
pub fn file<'a>(secret: &'a Secret, name: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(name)?.0)
}

/// Reads a Secret from the API server.
pub async fn read(client: &Client, key: &Key) -> Result<Option<Secret>, ApiError> {
    api(client, key).get_opt(key.name()).await.attempt("read Secret", key)
}

/// Creates a Secret of type `kind`. It is a conflict if one exists.
pub async fn create(client: &Client, key: &Key, kind: &str, edit: Edit) -> Result<Secret, ApiError> {
    let set = |map: BTreeMap<String, Option<String>>| {
        Some(map.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
    };
    let metadata = ObjectMeta {
        name: Some(key.name().to_owned()),
        labels: set(edit.labels),
        annotations: set(edit.annotations),
        owner_references: edit.owners,
        ..ObjectMeta::default()
    };
    let secret =
        Secret { metadata, type_: Some(kind.to_owned()), data: Some(edit.data), ..Secret::default() };
    api(client, key).create(&PostParams::default(), &secret).await.attempt("create Secret", key)
}

/// Edits a Secret in one request. It is a conflict if the Secret is no longer at `version`.
pub async fn update(client: &Client, key: &Key, version: &str, edit: Edit) -> Result<Secret, ApiError> {
    let mut patch = json!({
        "metadata": { "resourceVersion": version, "labels": edit.labels, "annotations": edit.annotations },
        "data": edit.data,
    });
    if let Some(owners) = edit.owners {
        patch["metadata"]["ownerReferences"] = json!(owners);
    }
    let patch = Patch::Merge(patch);
    api(client, key).patch(key.name(), &PatchParams::default(), &patch).await.attempt("update Secret", key)
}

fn api(client: &Client, key: &Key) -> Api<Secret> {
    Api::namespaced(client.clone(), key.namespace())
}
