//! A pod's Report: whose a stored one is, and what it becomes with more findings.

mod entry;

use std::cmp::Reverse;
use std::collections::HashMap;

use common::metadata::{label, name_stem};
use common::vouched_metadata;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::entry::{Entry, first};
use super::finding::Subject;
use super::ledger::Unwritten;
use super::{SOURCE, crd};

pub(super) const MAX_RESULTS: usize = 500;
/// etcd takes 1.5 MiB. Only results full of escapes or wide characters come near.
const MAX_RESULT_BYTES: usize = 1 << 20;
/// Of a label's value, and of a Report's name so that it can be one.
const MAX_NAME_BYTES: usize = 63;
const NAME_HASH_BYTES: usize = 8;

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const NODE: &str = "runtime.nirmata.io/node";
const POD_UID: &str = "runtime.nirmata.io/pod-uid";
const TRUNCATED: &str = "runtime.nirmata.io/truncated-results";

pub(super) fn name(pod: &str) -> String {
    let name = format!("{SOURCE}-{pod}");
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    let hash = pki::hex(&pki::sha256(name.as_bytes())[..NAME_HASH_BYTES]);
    format!("{}-{hash}", name_stem(&name, MAX_NAME_BYTES - 1 - hash.len()))
}

/// What stands under the name of a pod's Report.
#[derive(Debug, PartialEq)]
pub(super) enum Stored {
    Missing,
    /// Another program's, or that of another pod whose name gives the same.
    Foreign,
    /// That of an earlier or a later pod of this name.
    Namesake {
        version: String,
    },
    Own {
        version: String,
        results: Vec<Entry>,
    },
}

impl Stored {
    /// Results that were edited into another shape are given up, and do not stand in the way of new ones.
    pub(super) fn parse(text: &str, pod: &Subject) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            #[serde(deserialize_with = "vouched_metadata")]
            metadata: ObjectMeta,
        }
        #[derive(Deserialize)]
        struct Body {
            /// One too many, so that the Report is marked as truncated.
            #[serde(deserialize_with = "first::<_, _, { MAX_RESULTS + 1 }>")]
            results: Vec<Entry>,
        }
        let Head { metadata } = serde_json::from_str(text)?;
        let version = metadata.resource_version.clone().unwrap_or_default();
        let is_anothers = metadata
            .owner_references
            .iter()
            .flatten()
            .any(|it| it.kind == "Pod" && it.name != pod.key.name());
        Ok(if label(&metadata, MANAGED_BY) != Some(SOURCE) || is_anothers {
            Self::Foreign
        } else if label(&metadata, POD_UID) == Some(&pod.uid) {
            Self::Own {
                version,
                results: serde_json::from_str(text).map_or_else(|_| Vec::new(), |it: Body| it.results),
            }
        } else {
            Self::Namesake { version }
        })
    }
}

/// A whole Report to create, or a merge patch to the stored one, which keeps others' labels and annotations.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report {
    api_version: String,
    kind: &'static str,
    metadata: Value,
    source: &'static str,
    configuration: Value,
    summary: Value,
    results: Vec<Entry>,
    /// The count that each of the unwritten findings now has, in their order.
    #[serde(skip)]
    pub(super) totals: Vec<u64>,
}

impl Report {
    pub(super) fn new(
        stored: Stored,
        Unwritten { pod, findings, is_truncated }: &Unwritten,
        node: &str,
    ) -> Self {
        let mut metadata = json!({
            "name": name(pod.key.name()),
            "namespace": pod.key.namespace(),
            "labels": { MANAGED_BY: SOURCE, NODE: name_stem(node, MAX_NAME_BYTES), POD_UID: pod.uid },
            "ownerReferences": [{ "apiVersion": "v1", "kind": "Pod", "name": pod.key.name(), "uid": pod.uid }],
        });
        let mut known = HashMap::new();
        match stored {
            Stored::Missing | Stored::Foreign => {}
            Stored::Namesake { version } => {
                (metadata["resourceVersion"], metadata["annotations"]) =
                    (version.into(), json!({ TRUNCATED: null }));
            }
            Stored::Own { version, results } => {
                metadata["resourceVersion"] = version.into();
                let ours = results.into_iter().filter(|it| !it.fingerprint().is_empty());
                known.extend(ours.map(|it| (it.fingerprint().to_owned(), it)));
            }
        }
        let mut results: Vec<_> = findings.values().map(|finding| Entry::new(finding, pod, node)).collect();
        for entry in &mut results {
            if let Some(earlier) = known.remove(entry.fingerprint()) {
                entry.continue_from(earlier);
            }
        }
        let totals = results.iter().map(Entry::count).collect();
        results.extend(known.into_values());
        if keep_latest(&mut results) || *is_truncated {
            metadata["annotations"] = json!({ TRUNCATED: "true" });
        }
        results.sort_unstable_by(|a, b| a.order().cmp(&b.order()));
        let count = |result: &str| results.iter().filter(|it| it.result == result).count();
        Self {
            api_version: format!("{}/{}", crd::GROUP, crd::VERSION),
            kind: crd::KIND,
            metadata,
            source: SOURCE,
            configuration: json!({ "limits": { "maxResults": MAX_RESULTS } }),
            summary: json!({ "pass": 0, "fail": count("fail"), "warn": count("warn"), "error": 0, "skip": 0 }),
            results,
            totals,
        }
    }
}

/// Says whether any had to go.
fn keep_latest(results: &mut Vec<Entry>) -> bool {
    results.sort_by_key(|it| Reverse(it.timestamp));
    let (all, mut bytes) = (results.len(), 0);
    results.truncate(MAX_RESULTS);
    results.retain(|it| {
        bytes += it.bytes();
        bytes <= MAX_RESULT_BYTES
    });
    results.len() < all
}
