//! What is read of a workload and of its pods. The rest is skipped unparsed.

use std::collections::BTreeSet;

use api::kubeca::keys;
use common::metadata::annotation;
use common::{Key, Object};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::plan::{Part, Record, Use};

pub(super) type WorkloadObject<K> = Object<K, Spec, IgnoredAny>;
pub(super) type PodObject = Object<Pod, PodSpec, PodStatus>;

/// What is cached of a workload that asks to be rolled.
pub(super) struct Workload {
    pub(super) uid: String,
    pub(super) version: String,
    /// Selects its pods.
    pub(super) selector: String,
    pub(super) uses: BTreeSet<Use>,
    pub(super) record: Record,
}

impl Workload {
    /// `None` for one that does not ask.
    pub(super) fn summarise<K>(object: WorkloadObject<K>) -> Option<Box<Self>> {
        let (metadata, spec) = (object.metadata, object.spec);
        if annotation(&metadata, keys::RESTART_ON_RENEWAL) != Some("true")
            || metadata.deletion_timestamp.is_some()
        {
            return None;
        }
        // A damaged record is no record.
        let record =
            annotation(&metadata, keys::SECRETS_READ).and_then(|text| serde_json::from_str(text).ok());
        Some(Box::new(Self {
            record: record.unwrap_or_default(),
            uid: metadata.uid?,
            version: metadata.resource_version?,
            selector: Selector::try_from(spec.selector).map(|it| it.to_string()).unwrap_or_default(),
            uses: spec.template.spec.uses(),
        }))
    }

    /// The Secrets of the workload `key`.
    pub(super) fn secrets(&self, key: &Key) -> Vec<Key> {
        self.uses.iter().map(|it| Key::new(key.namespace(), &it.secret)).collect()
    }
}

/// A pod with a running container.
pub(super) struct Running {
    /// When the oldest of them started.
    pub(super) since: Timestamp,
    pub(super) uses: BTreeSet<Use>,
}

impl Running {
    pub(super) fn summarise(pod: PodObject) -> Option<Self> {
        let starts =
            pod.status.container_statuses.iter().filter_map(|it| it.state.running.started_at.as_ref());
        let since = starts.filter_map(|text| text.parse().ok()).min()?;
        pod.metadata.deletion_timestamp.is_none().then(|| Self { since, uses: pod.spec.uses() })
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Spec {
    selector: LabelSelector,
    template: Template,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    volumes: Vec<Volume>,
    containers: Option<Vec<Container>>,
    init_containers: Vec<Container>,
}

impl PodSpec {
    pub(super) fn uses(&self) -> BTreeSet<Use> {
        let projected = self.volumes.iter().flat_map(|it| it.projected.sources.iter().flatten());
        let mounted = self.volumes.iter().chain(projected).map(|it| &it.secret);
        let containers = self.containers.iter().flatten().chain(&self.init_containers);
        let variables = containers.flat_map(|container| {
            let single = container.env.iter().map(|it| &it.value_from.secret_key_ref);
            single.chain(container.env_from.iter().map(|it| &it.secret_ref))
        });
        mounted.chain(variables).filter(|it| !it.name.is_empty()).flat_map(Reference::uses).collect()
    }
}

/// A volume, or one source of a projected volume.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Volume {
    secret: Reference,
    projected: Projected,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Projected {
    /// Kubernetes sends null for none.
    sources: Option<Vec<Volume>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    env: Vec<Variable>,
    env_from: Vec<Variables>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    value_from: ValueSource,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ValueSource {
    secret_key_ref: Reference,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Variables {
    secret_ref: Reference,
}

/// Any of the ways to name a Secret: the whole of it, one `key`, or some `items`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Reference {
    #[serde(alias = "secretName")]
    name: String,
    key: Option<String>,
    items: Vec<Item>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Item {
    key: String,
}

impl Reference {
    fn uses(&self) -> impl Iterator<Item = Use> {
        let files = self.key.iter().chain(self.items.iter().map(|it| &it.key));
        let chosen: Vec<_> = files.map(|file| Part::of(file)).collect();
        let parts = Part::ALL.into_iter().filter(move |part| chosen.is_empty() || chosen.contains(part));
        parts.map(|part| Use { secret: self.name.clone(), part })
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodStatus {
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: State,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct State {
    running: Start,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Start {
    started_at: Option<String>,
}
