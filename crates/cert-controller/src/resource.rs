//! Reads and writes our two custom kinds without trusting what is stored.
//!
//! They travel as plain JSON, since one object that did not fit its type would fail a whole list.

use common::{ApiError, Attempt, Key};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::document;

/// The objects of kind `K` in `namespace`, or in all if that is empty.
pub(crate) fn api<K: Resource<DynamicType = ()>>(client: &Client, namespace: &str) -> Api<DynamicObject> {
    let kind = ApiResource::erase::<K>(&());
    match namespace {
        "" => Api::all_with(client.clone(), &kind),
        _ => Api::namespaced_with(client.clone(), namespace, &kind),
    }
}

/// Reads one object from the API server.
pub(crate) async fn read<K: Resource<DynamicType = ()>>(
    client: &Client,
    key: &Key,
) -> Result<Option<DynamicObject>, ApiError> {
    let outcome = api::<K>(client, key.namespace()).get_opt(key.name()).await;
    outcome.attempt("read", format_args!("{} {key}", K::kind(&())))
}

/// Writes a status. It is a conflict if the object is no longer the one that was judged.
pub(crate) async fn write_status<K: Resource<DynamicType = ()>>(
    client: &Client,
    key: &Key,
    judged: &Identity,
    status: &impl Serialize,
) -> Result<DynamicObject, ApiError> {
    let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": judged.version }, "status": status }));
    let outcome =
        api::<K>(client, key.namespace()).patch_status(key.name(), &PatchParams::default(), &patch).await;
    outcome.attempt("write the status of", format_args!("{} {key}", K::kind(&())))
}

/// Which object this is, at which point of its life.
#[derive(Debug, Default)]
pub(crate) struct Identity {
    pub(crate) uid: String,
    pub(crate) version: String,
    pub(crate) generation: i64,
    pub(crate) deleting: bool,
}

impl Identity {
    pub(crate) fn of(object: &DynamicObject) -> Self {
        let metadata = &object.metadata;
        Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            version: metadata.resource_version.clone().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
        }
    }

    /// Whether both ask for the same, though their metadata and status may differ.
    pub(crate) fn has_same_spec(&self, other: &Self) -> bool {
        (&self.uid, self.generation, self.deleting) == (&other.uid, other.generation, other.deleting)
    }
}

/// An object's spec, or which of its fields is wrong.
pub(crate) fn spec<T: DeserializeOwned>(object: &DynamicObject) -> Result<T, String> {
    document::interpret("spec", &object.data["spec"]).map_err(|error| error.to_string())
}

/// An object's status. One that cannot be read counts as empty, and so is written afresh.
pub(crate) fn status<T: DeserializeOwned + Default>(object: &DynamicObject) -> T {
    T::deserialize(&object.data["status"]).unwrap_or_default()
}
