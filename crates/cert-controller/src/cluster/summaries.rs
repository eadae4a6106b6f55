//! What is kept of Kubernetes' own kinds.

use std::collections::BTreeMap;

use common::Object;

/// What is cached of a Namespace.
#[derive(Default, PartialEq)]
pub(crate) struct Namespace {
    pub(crate) labels: BTreeMap<String, String>,
    /// Nothing can be created in it any more.
    pub(crate) terminating: bool,
}

impl Namespace {
    pub(crate) fn summarise<K>(namespace: Object<K>) -> Self {
        let metadata = namespace.metadata;
        Self {
            labels: metadata.labels.unwrap_or_default(),
            terminating: metadata.deletion_timestamp.is_some(),
        }
    }
}

/// What is cached of a Service.
#[derive(PartialEq)]
pub(crate) struct Service {
    pub(crate) cluster_ips: Vec<String>,
    pub(crate) headless: bool,
    /// Empty for an ExternalName Service, on which it has no effect.
    selector: Box<[(String, String)]>,
}

impl Service {
    pub(crate) fn summarise<K>(service: Object<K>) -> Self {
        let spec = &service.spec;
        let addresses = spec["clusterIPs"].as_array().into_iter().flatten().filter_map(|it| it.as_str());
        let pairs =
            spec["selector"].as_object().filter(|_| spec["type"] != "ExternalName").into_iter().flatten();
        Self {
            cluster_ips: addresses.filter(|address| *address != "None").map(str::to_owned).collect(),
            headless: spec["clusterIP"] == "None",
            selector: pairs
                .map(|(key, value)| (key.clone(), value.as_str().unwrap_or_default().into()))
                .collect(),
        }
    }

    /// Whether it leads to pods with these labels.
    pub(crate) fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        !self.selector.is_empty() && self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}
