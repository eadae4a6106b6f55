//! A Pod, and the names that follow from it.

use std::collections::BTreeMap;

use api::podcert::MIRROR;
use common::{Any, Key, Object};
use pki::Name;
use serde_json::Value;

use crate::cluster::Service;

pub(super) struct Workload {
    pub(super) key: Key,
    pub(super) uid: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) node: String,
    pub(super) account: String,
    /// A node made it, and so chose all of it.
    pub(super) is_mirror: bool,
    pub(super) is_finished: bool,
    pub(super) volumes: Vec<Value>,
    /// Its node reports these, and could report any.
    pub(super) addresses: Vec<String>,
    hostname: String,
    subdomain: String,
}

impl Workload {
    pub(super) fn of(pod: Object<Any>) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let Object { metadata, spec, status, .. } = pod;
        Self {
            key: Key::of(&metadata),
            is_mirror: common::metadata::annotation(&metadata, MIRROR).is_some(),
            uid: metadata.uid.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            node: text(&spec["nodeName"]),
            account: text(&spec["serviceAccountName"]),
            is_finished: status["phase"] == "Succeeded" || status["phase"] == "Failed",
            volumes: spec["volumes"].as_array().cloned().unwrap_or_default(),
            addresses: status["podIPs"].as_array().into_iter().flatten().map(|it| text(&it["ip"])).collect(),
            hostname: text(&spec["hostname"]),
            subdomain: text(&spec["subdomain"]),
        }
    }

    /// The names under which a Service that selects this pod leads to it.
    pub(super) fn names_through(&self, name: &str, service: &Service, cluster_domain: &str) -> Vec<Name> {
        let mut hosts = vec![name.to_owned()];
        if service.headless && self.subdomain == name && !self.hostname.is_empty() {
            hosts.push(format!("{}.{name}", self.hostname));
        }
        hosts.iter().flat_map(|host| self.in_cluster(host, cluster_domain)).collect()
    }

    /// The names that its hostname and subdomain give it, whether or not a Service stands behind them.
    pub(super) fn host_names(&self, cluster_domain: &str) -> Vec<Name> {
        self.in_cluster(&format!("{}.{}", self.hostname, self.subdomain), cluster_domain)
    }

    /// `<host>.<namespace>.svc`, with the cluster's domain and without. Invalid ones are left out.
    fn in_cluster(&self, host: &str, cluster_domain: &str) -> Vec<Name> {
        let short = format!("{host}.{}.svc", self.key.namespace());
        [format!("{short}.{cluster_domain}"), short]
            .iter()
            .filter_map(|name| Name::parse(name).ok())
            .collect()
    }
}

pub(super) fn spiffe_id(trust_domain: &str, namespace: &str, account: &str) -> Name {
    Name::Uri(format!("spiffe://{trust_domain}/ns/{namespace}/sa/{account}"))
}
