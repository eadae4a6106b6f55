//! An interface as sorted lines of `subject aspect value`, and which changes to them break a user.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result};

type Values = BTreeSet<String>;

/// The values of each aspect of each flag or field.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Facts(BTreeMap<String, BTreeMap<String, Values>>);

impl Facts {
    /// Neither `subject` nor `aspect` may have a space.
    pub(super) fn add(&mut self, subject: &str, aspect: &str, value: impl ToString) {
        let aspects = self.0.entry(subject.to_owned()).or_default();
        aspects.entry(aspect.to_owned()).or_default().insert(value.to_string());
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut facts = Self::default();
        for line in text.lines() {
            let parts =
                line.split_once(' ').and_then(|(subject, rest)| Some((subject, rest.split_once(' ')?)));
            let (subject, (aspect, value)) = parts.with_context(|| format!("{line:?} is not a fact"))?;
            facts.add(subject, aspect, value);
        }
        Ok(facts)
    }

    /// Each change by which `new` would refuse, or read differently, something that these allow.
    pub(super) fn broken_by(&self, new: &Self) -> Vec<String> {
        let (mut breaks, none) = (Vec::new(), Values::new());
        for (subject, before) in &self.0 {
            let Some(after) = new.0.get(subject) else {
                breaks.push(format!("- {subject}, with all its lines"));
                continue;
            };
            for aspect in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
                let [old, new] = [before, after].map(|aspects| aspects.get(aspect).unwrap_or(&none));
                if !is_compatible(aspect, old, new) {
                    breaks.extend(old.difference(new).map(|value| format!("- {subject} {aspect} {value}")));
                    breaks.extend(new.difference(old).map(|value| format!("+ {subject} {aspect} {value}")));
                }
            }
        }
        breaks
    }
}

fn is_compatible(aspect: &str, old: &Values, new: &Values) -> bool {
    let bound = |values: &Values| values.first().and_then(|text| text.parse::<f64>().ok());
    let is_looser = |holds: fn(f64, f64) -> bool| match (bound(old), bound(new)) {
        (Some(old), Some(new)) => holds(old, new),
        _ => new.is_empty(),
    };
    match aspect {
        // What is offered may grow.
        "alias"
        | "env"
        | "shortNames"
        | "categories"
        | "column"
        | "subresource"
        | "selectable"
        | "nullable"
        | "x-kubernetes-preserve-unknown-fields" => old.is_subset(new),
        // So may a choice, or it may be lifted.
        "enum" => new.is_empty() || (!old.is_empty() && old.is_subset(new)),
        "type" => !old.is_empty() && old.is_subset(new) || old == new,
        // A demand may only go.
        "required" | "rule" | "pattern" | "format" | "closed" => new.is_subset(old),
        "maximum" | "maxLength" | "maxItems" | "maxProperties" => is_looser(|old, new| new >= old),
        "minimum" | "minLength" | "minItems" | "minProperties" => is_looser(|old, new| new <= old),
        _ => old == new,
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (subject, aspects) in &self.0 {
            for (aspect, values) in aspects {
                values.iter().try_for_each(|value| writeln!(f, "{subject} {aspect} {value}"))?;
            }
        }
        Ok(())
    }
}

#[test]
fn only_a_change_that_refuses_or_rereads_old_input_breaks() {
    let facts = |lines: &str| Facts::parse(&format!("a type string\n{}", lines.replace(';', "\n"))).unwrap();
    for (old, new, breaks) in [
        ("", "b type object;b required c;b.c type string", false),
        ("b type string", "", true),
        ("b type string", "b type integer", true),
        ("", "a type null", false),
        ("", "a required b", true),
        ("a required b", "", false),
        ("a enum x", "a enum x;a enum y", false),
        ("a enum x;a enum y", "a enum x", true),
        ("", "a enum x", true),
        ("a enum x", "", false),
        ("a maximum 9", "a maximum 10", false),
        ("a maximum 10", "a maximum 9", true),
        ("", "a maxLength 9", true),
        ("a minimum 1", "a minimum 2", true),
        ("a minimum 1", "", false),
        ("a pattern x", "a pattern y", true),
        ("", "a rule self > 1", true),
        ("", "a alias -b", false),
        ("a env B", "", true),
        ("a default 1", "a default 2", true),
        ("", "a default 1", true),
        ("a x-kubernetes-preserve-unknown-fields true", "", true),
        ("a unheardOf 1", "a unheardOf 2", true),
    ] {
        assert_eq!(!facts(old).broken_by(&facts(new)).is_empty(), breaks, "{old:?} to {new:?}");
        assert_eq!(Facts::parse(&facts(new).to_string()).unwrap(), facts(new));
    }
}
