//! Derives a policy's status from the nodes' reports.

mod conditions;

use std::hash::{DefaultHasher, Hash, Hasher};

use common::conditions::api_time;
use common::shorten;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::placement::ExpectedSourceNodes;
use super::shards::NodeReport;
use super::uncovered::{Coverage, PolicyScope};
use crate::model::Source;
use crate::status::report::{
    APPLIED, ENFORCEMENT, OBSERVATION, PODS_MATCHED, Status, VALIDITY, Verdict, Word, Words,
};

/// Of a message that is repeated for each node.
const MAX_CAUSE_BYTES: usize = 256;
/// With the spec and the record of field managers, the policy must fit etcd's 1.5 MiB.
const MAX_NODES_BYTES: usize = 512 << 10;

/// What is kept of a policy.
pub(super) struct Stored {
    pub(super) uid: String,
    pub(super) version: String,
    pub(super) generation: i64,
    pub(super) conditions: Vec<Value>,
    /// The [`digest`] of its status.
    pub(super) digest: u64,
    pub(super) scope: Option<PolicyScope>,
}

impl Stored {
    pub(super) fn applied(&self) -> Option<&Value> {
        self.conditions.iter().find(|condition| condition["type"] == APPLIED)
    }

    pub(super) fn is_applied(&self) -> bool {
        self.applied().is_some_and(|condition| condition["status"] == "True")
    }
}

pub(super) struct Derived {
    pub(super) status: Value,
    /// Whether a node that should have reported has not, or its daemon is not Ready.
    pub(super) is_waiting: bool,
}

/// One node's word on the policy's current generation.
struct Voice<'a> {
    node: &'a str,
    second: i64,
    verdict: &'a Verdict,
    sources: &'a Words,
}

/// `reports` are those of the Nodes that exist.
pub(super) fn aggregate(
    policy: &Stored,
    reports: &[&NodeReport],
    expected: &ExpectedSourceNodes,
    coverage: &Coverage,
    max_nodes: usize,
    now: Timestamp,
) -> Derived {
    let mut voices = Vec::with_capacity(reports.len());
    for report in reports.iter().filter(|it| expected.admits(&it.node, &it.pod_uid)) {
        if let Some((shard, second)) =
            report.shard(&policy.uid).filter(|it| it.0.generation == policy.generation)
        {
            voices.push(Voice {
                node: &report.node,
                second: *second,
                verdict: &shard.verdict,
                sources: &report.sources,
            });
        }
    }
    voices.sort_unstable_by_key(|it| it.node);
    let unlisted = || "the pods on the nodes without a daemon have not been listed yet".to_owned();
    let silence = conditions::silence(&voices, expected).or_else(|| coverage.is_unknown.then(unlisted));
    let is_waiting = silence.is_some() || voices.iter().any(|it| expected.unready.contains(it.node));
    let conditions = conditions::derive(&voices, expected, coverage, silence.as_deref());
    let conditions: Vec<_> =
        conditions.iter().map(|(kind, word)| condition(policy, kind, word, now)).collect();
    let mut nodes = list(&voices, max_nodes, false);
    if nodes.len() < voices.len() {
        nodes = list(&voices, max_nodes, true);
    }
    // The times all have one form, in which text sorts as time does.
    let newest = nodes.iter().filter_map(|it| it["lastEvaluatedTime"].as_str()).max().map(str::to_owned);
    let mut status = json!({ "conditions": conditions, "lastEvaluatedTime": newest });
    status["nodes"] = if nodes.is_empty() { Value::Null } else { nodes.into() };
    Derived { status, is_waiting }
}

/// The status once the DaemonSet has been deleted. The reports that its daemons leave behind no longer count.
pub(super) fn removed(policy: &Stored, now: Timestamp) -> Derived {
    let message = "the DaemonSet was deleted, so each daemon lifts its node's rules as its pod stops";
    let applied = condition(policy, APPLIED, &Word::new(Status::False, "DaemonSetDeleted", message), now);
    Derived {
        status: json!({ "conditions": [applied], "lastEvaluatedTime": null, "nodes": null }),
        is_waiting: false,
    }
}

fn condition(policy: &Stored, kind: &str, word: &Word, now: Timestamp) -> Value {
    let old = policy.conditions.iter().find(|it| it["type"] == kind && it["status"] == json!(word.status));
    let mut condition = json!(word);
    (condition["type"], condition["observedGeneration"]) = (kind.into(), policy.generation.into());
    condition["lastTransitionTime"] =
        old.map_or_else(|| json!(api_time(now)), |it| it["lastTransitionTime"].clone());
    condition
}

/// Equal for two statuses with equal content.
pub(super) fn digest(status: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    ["conditions", "lastEvaluatedTime", "nodes"].map(|field| &status[field]).hash(&mut hasher);
    hasher.finish()
}

/// The entries of `status.nodes`, as many as there is room for.
fn list(voices: &[Voice], max_nodes: usize, failing_first: bool) -> Vec<Value> {
    let is_first = |it: &&Voice| failing_first && it.is_failing();
    let ordered = voices.iter().filter(is_first).chain(voices.iter().filter(|it| !is_first(it)));
    let mut bytes = 0;
    let fits = |entry: &Value| {
        bytes += entry.to_string().len();
        bytes <= MAX_NODES_BYTES
    };
    ordered.take(max_nodes).map(Voice::entry).take_while(fits).collect()
}

impl Voice<'_> {
    /// The sources that the policy needs here, each with its state if the node gave one.
    fn needed(&self) -> impl Iterator<Item = (&'static str, Option<&Word>)> {
        let names = Source::ALL.into_iter().map(Source::name);
        names
            .filter(|name| self.verdict.needs.iter().any(|it| it == name))
            .map(|it| (it, self.sources.get(it)))
    }

    fn is_failing(&self) -> bool {
        self.verdict.fault().is_some()
            || VALIDITY
                .iter()
                .any(|kind| self.verdict.conditions.get(*kind).is_some_and(|it| it.status == Status::False))
            || self.verdict.availability().is_some_and(|it| it.status != Status::True)
            || self.needed().any(|(_, state)| state.is_none_or(|it| it.status != Status::True))
    }

    fn entry(&self) -> Value {
        let time = Timestamp::from_second(self.second).unwrap_or_default();
        let mut entry = json!({ "nodeName": self.node, "lastEvaluatedTime": api_time(time) });
        let flags = [
            ("enforcementAvailable", ENFORCEMENT),
            ("observationAvailable", OBSERVATION),
            ("podsMatched", PODS_MATCHED),
        ];
        for (field, kind) in flags {
            if let Some(word) = self.verdict.conditions.get(kind) {
                entry[field] = (word.status == Status::True).into();
            }
        }
        let mut causes = [self.verdict.fault(), self.verdict.availability()].into_iter().flatten();
        if let Some(word) = causes.find(|it| !it.message.is_empty()) {
            entry["message"] = cause(word).into();
        }
        let source = |(name, state): (&str, Option<&Word>)| {
            state.map(
                |it| json!({ "name": name, "status": it.status, "reason": it.reason, "message": cause(it) }),
            )
        };
        let sources: Vec<_> = self.needed().filter_map(source).collect();
        if !sources.is_empty() {
            entry["eventSources"] = sources.into();
        }
        entry
    }
}

fn cause(word: &Word) -> String {
    shorten(word.message.clone(), MAX_CAUSE_BYTES)
}

#[cfg(test)]
mod tests;
