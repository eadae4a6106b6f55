//! A policy's conditions, which count every node that has reported.

use std::cmp::Reverse;

use super::{Voice, cause};
use crate::status::leader::placement::ExpectedSourceNodes;
use crate::status::leader::uncovered::Coverage;
use crate::status::report::{APPLIED, ENFORCEMENT, OBSERVATION, PODS_MATCHED, Status, VALIDITY, Word};

const SOURCES: &str = "EventSourcesAvailable";
/// The reasons of a node's own `Applied`, gravest first.
const FAULTS: [&str; 3] = ["CompileFailed", "NoMode", "EvaluationFailed"];
/// The reason of a node's true `PodsMatched`, when none of those pods is ever blocked.
const ONLY_EXEMPT_PODS: &str = "OnlyExemptPods";
/// How many nodes a message names.
const NAMED: usize = 5;

/// Says which of the nodes that should have reported have not. `voices` are in the order of their names.
pub(super) fn silence(voices: &[Voice], expected: &ExpectedSourceNodes) -> Option<String> {
    let is_silent = |name: &&String| voices.binary_search_by_key(&name.as_str(), |it| it.node).is_err();
    let silent: Vec<_> = expected.names.keys().filter(is_silent).collect();
    let all = expected.desired.max(expected.names.len());
    let without_pod = all - expected.names.len();
    let count = silent.len() + without_pod;
    if count == 0 {
        return voices.is_empty().then(|| "no node has reported".to_owned());
    }
    let named = (!silent.is_empty()).then(|| some(silent.iter().map(|it| (*it).clone()), silent.len(), ", "));
    let unnamed = (without_pod > 0).then(|| format!("{without_pod} without a daemon pod"));
    let which: Vec<_> = named.into_iter().chain(unnamed).collect();
    Some(format!("{count} of {all} nodes have not reported: {}", which.join("; ")))
}

/// Only `Applied` is there on the word of no node.
pub(super) fn derive(
    voices: &[Voice],
    expected: &ExpectedSourceNodes,
    coverage: &Coverage,
    silence: Option<&str>,
) -> Vec<(&'static str, Word)> {
    let available = |kind| (kind, availability(voices, kind));
    let valid = |kind| (kind, validity(voices, kind));
    let others = [
        available(ENFORCEMENT),
        available(OBSERVATION),
        (SOURCES, sources(voices, expected, silence)),
        (PODS_MATCHED, pods_matched(voices)),
    ];
    let mut all: Vec<_> = others
        .into_iter()
        .chain(VALIDITY.map(valid))
        .filter_map(|(kind, word)| Some((kind, word?)))
        .collect();
    all.insert(0, (APPLIED, applied(voices, &all, missing_daemons(voices, expected, coverage, silence))));
    all
}

/// The first that holds wins, so the order is the policy.
fn applied(voices: &[Voice], others: &[(&str, Word)], missing_daemons: Option<Word>) -> Word {
    let find = |kind| others.iter().find(|it| it.0 == kind).map(|it| &it.1);
    let unmet = |kind| find(kind).filter(|it| it.status != Status::True).cloned();
    let rank = |word: &Word| FAULTS.iter().position(|it| *it == word.reason).unwrap_or(FAULTS.len());
    let mut faults = said(voices, APPLIED, Status::False);
    let gravest = faults.iter().map(|it| rank(it.1)).min();
    faults.retain(|it| Some(rank(it.1)) == gravest);
    complaint(&faults, voices.len())
        .or_else(|| VALIDITY.into_iter().find_map(unmet))
        .or_else(|| [ENFORCEMENT, OBSERVATION, SOURCES].into_iter().find_map(unmet))
        // A node without a working daemon may have matching pods.
        .or(missing_daemons)
        .or_else(|| unmet(PODS_MATCHED))
        .or_else(|| {
            let message = "it selects only the daemon's own pods and those in exempt namespaces, which are never blocked";
            let matched = find(PODS_MATCHED).filter(|it| it.reason == ONLY_EXEMPT_PODS);
            matched.map(|_| Word::new(Status::False, ONLY_EXEMPT_PODS, message))
        })
        .unwrap_or_else(|| match find(ENFORCEMENT) {
            Some(available) => Word::new(Status::True, "Enforcing", &available.message),
            None => Word::new(Status::True, "Monitoring", ""),
        })
}

/// Why some node has no daemon to vouch for it.
fn missing_daemons(
    voices: &[Voice],
    expected: &ExpectedSourceNodes,
    coverage: &Coverage,
    silence: Option<&str>,
) -> Option<Word> {
    if let missed @ [_, ..] = &coverage.missed_nodes[..] {
        let names = some(missed.iter().cloned(), missed.len(), ", ");
        let message = format!("it selects pods on nodes where the DaemonSet does not run: {names}");
        return Some(Word::new(Status::False, "NodesNotCovered", message));
    }
    if let Some(silence) = silence {
        return Some(Word::new(Status::Unknown, "NodesNotReported", silence));
    }
    let unready: Vec<_> =
        voices.iter().map(|it| it.node).filter(|node| expected.unready.contains(*node)).collect();
    let names = some(unready.iter().map(|node| (*node).to_owned()), unready.len(), ", ");
    let message = format!("the daemon is not Ready on {names}, so new pods there may have no rules");
    (!unready.is_empty()).then(|| Word::new(Status::Unknown, "DaemonNotReady", message))
}

fn availability(voices: &[Voice], kind: &str) -> Option<Word> {
    if let failing @ [(_, first), ..] = &said(voices, kind, Status::False)[..] {
        return Some(Word::new(Status::False, &first.reason, by_node(failing)));
    }
    // A node notes that it has exempt pods, that it cannot save the rules, or both. The longest says most.
    let working = said(voices, kind, Status::True);
    working.iter().min_by_key(|it| Reverse(it.1.message.len())).map(|it| it.1.clone())
}

fn validity(voices: &[Voice], kind: &str) -> Option<Word> {
    complaint(&said(voices, kind, Status::False), voices.len()).or_else(|| first(voices, kind, Status::True))
}

fn pods_matched(voices: &[Voice]) -> Option<Word> {
    let none = |it: Word| Word {
        message: "no node that has reported has a pod that the selectors match".to_owned(),
        ..it
    };
    let matched = said(voices, PODS_MATCHED, Status::True).into_iter().map(|(_, word)| word);
    matched
        .min_by_key(|word| word.reason == ONLY_EXEMPT_PODS)
        .cloned()
        .or_else(|| first(voices, PODS_MATCHED, Status::False).map(none))
}

fn sources(voices: &[Voice], expected: &ExpectedSourceNodes, silence: Option<&str>) -> Option<Word> {
    voices.iter().flat_map(Voice::needed).next()?;
    let having = |status: Status, describe: fn(&str, Option<&Word>) -> String| {
        let is_such = |it: &(&str, Option<&Word>)| it.1.map_or(Status::Unknown, |it| it.status) == status;
        let found: Vec<_> =
            voices.iter().filter_map(|it| Some((it.node, it.needed().find(is_such)?))).collect();
        let lines = found.iter().map(|(node, (name, state))| format!("{node}: {}", describe(name, *state)));
        (!found.is_empty()).then(|| some(lines, found.len(), "; "))
    };
    let failure = |name: &str, state: Option<&Word>| {
        format!("{name} has failed: {}", state.map(cause).unwrap_or_default())
    };
    if let Some(message) = having(Status::False, failure) {
        return Some(Word::new(Status::False, "EventSourcesUnavailable", message));
    }
    // Without a DaemonSet, every Node that does not report counts as uncovered.
    let is_unplaced = !expected.is_complete() && !expected.names.is_empty();
    let doubt = silence
        .map(str::to_owned)
        .or_else(|| is_unplaced.then(|| "the DaemonSet does not show which nodes should report".to_owned()))
        .or_else(|| having(Status::Unknown, |name, _| format!("{name} is starting")));
    Some(doubt.map_or_else(
        || Word::new(Status::True, SOURCES, ""),
        |it| Word::new(Status::Unknown, "EventSourcesUnknown", it),
    ))
}

/// The nodes that give a condition this status, and their words.
fn said<'a>(voices: &[Voice<'a>], kind: &str, status: Status) -> Vec<(&'a str, &'a Word)> {
    let words = voices.iter().filter_map(|it| Some((it.node, it.verdict.conditions.get(kind)?)));
    words.filter(|it| it.1.status == status).collect()
}

fn first(voices: &[Voice], kind: &str, status: Status) -> Option<Word> {
    voices.iter().find_map(|it| it.verdict.conditions.get(kind).filter(|it| it.status == status)).cloned()
}

/// What all nodes say alike is a fault of the policy, and names none of them.
fn complaint(words: &[(&str, &Word)], nodes: usize) -> Option<Word> {
    let (_, first) = *words.first()?;
    let is_unanimous = words.len() == nodes && words.iter().all(|it| it.1 == first);
    Some(if is_unanimous { first.clone() } else { Word::new(first.status, &first.reason, by_node(words)) })
}

fn by_node(words: &[(&str, &Word)]) -> String {
    some(words.iter().map(|(node, word)| format!("{node}: {}", cause(word))), words.len(), "; ")
}

/// The first few of `count` items, and how many more there are.
fn some(items: impl Iterator<Item = String>, count: usize, separator: &str) -> String {
    let rest = (count > NAMED).then(|| format!("and {} more", count - NAMED));
    items.take(NAMED).chain(rest).collect::<Vec<_>>().join(separator)
}
