//! Checks the alerts' and the dashboard's queries against what a running program exports.
//!
//! A labelled metric appears only once it has a sample, so each program's own test of its metrics calls this.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use e2e::{Program, eventually, manifests};
use serde_json::Value;

use super::{PROGRAMS, items, read, text};

/// Prometheus adds these to every series.
const TARGET_LABELS: [&str; 2] = ["job", "pod"];
/// Only real pods cause findings. The node tier asserts this series.
const ONLY_ON_NODES: &str = r#"nirmata_runtime_findings_emitted_total{policy="p",behavior="network"} 1"#;
/// The start of a metric's name, and the program that answers for it. The first match wins.
const OWNERS: [(&str, &str); 9] = [
    ("kubeca_", "cert-controller"),
    ("kubetrust_", "cert-controller"),
    ("kubelet_", "kubelet-podcert-agent"),
    ("podcert_", "kubelet-podcert-agent"),
    ("registration_cluster", "registration-approver"),
    ("registration_requests", "registration-approver"),
    ("registration_", "registration-agent"),
    ("keyvault_", "keyvault-ingress"),
    ("nirmata_", "runtime-policy-daemon"),
];

#[derive(Debug, Default)]
pub(super) struct Query {
    pub(super) expression: String,
    metrics: BTreeSet<String>,
    /// Those that it selects by, groups by or shows.
    labels: BTreeSet<String>,
}

impl Query {
    /// `caption` is a legend or an alert's annotations. promtool checks the syntax, so this only picks out names.
    fn new(expression: &str, caption: &str) -> Self {
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let mut query = Self { expression: expression.to_owned(), ..Self::default() };
        let mut rest = expression;
        while let Some(next) = rest.chars().next() {
            let (word, after) = rest.split_at(rest.find(|c| !is_name(c)).unwrap_or(rest.len()));
            let following = after.trim_start();
            rest = match (next, word) {
                ('"', _) => rest[1..].split_once('"').unwrap().1,
                ('[', _) => rest.split_once(']').unwrap().1,
                (_, "") => &rest[1..],
                (_, "by" | "on" | "without" | "ignoring") => {
                    let (list, after) = following[1..].split_once(')').unwrap();
                    query.labels.extend(list.split(',').map(|label| label.trim().to_owned()));
                    after
                }
                _ if next.is_ascii_digit() || ["and", "or", "unless", "offset"].contains(&word) => after,
                _ if following.starts_with('(') || following.starts_with("by ") => after,
                _ if after.starts_with(['=', '!']) => {
                    query.labels.insert(word.to_owned());
                    after
                }
                _ => {
                    query.metrics.insert(word.to_owned());
                    after
                }
            };
        }
        let shown = caption.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0.trim()));
        query.labels.extend(shown.filter(|it| *it != "$value").map(|it| it.replace("$labels.", "")));
        query
    }

    fn owner<'a>(&self, metric: &str) -> Option<&'a str> {
        let by_job = PROGRAMS.into_iter().find(|it| self.expression.contains(&format!("job=\"{it}\"")));
        by_job.or(OWNERS.into_iter().find(|(start, _)| metric.starts_with(start)).map(|(_, owner)| owner))
    }

    /// Some series of `metric` in `scrape` must have every label that the query uses.
    fn check(&self, metric: &str, scrape: &str) -> Result<()> {
        let series = scrape.lines().filter_map(|line| line.strip_prefix(metric));
        let series: Vec<_> = series.filter(|rest| rest.starts_with(['{', ' '])).collect();
        let has_labels = |series: &&str| {
            let series = series.replacen('{', ",", 1);
            let mut own = self.labels.iter().filter(|label| !TARGET_LABELS.contains(&label.as_str()));
            own.all(|label| series.contains(&format!(",{label}=\"")))
        };
        ensure!(series.iter().any(has_labels), "{metric} has only {series:?}, for {self:?}");
        Ok(())
    }
}

pub(super) fn of_dashboard() -> Result<Vec<Query>> {
    let dashboard: Value = serde_json::from_str(&read("operations/dashboard.json")?)?;
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    Ok(targets.map(|it| Query::new(text(&it["expr"]), text(&it["legendFormat"]))).collect())
}

fn all() -> Result<Vec<Query>> {
    let mut queries = of_dashboard()?;
    for program in PROGRAMS {
        let rules = manifests::parse(&read(&format!("charts/{program}/files/alerts.yaml"))?)?.remove(0);
        queries.extend(items(&rules).map(|it| Query::new(text(&it["expr"]), &it["annotations"].to_string())));
    }
    Ok(queries)
}

/// Waits until `running` exports every metric and label that a query asks of the program `name`.
pub(crate) async fn are_answered(name: &str, running: &Program) -> Result<()> {
    let queries = all()?;
    let asked = queries.iter().flat_map(|query| query.metrics.iter().map(move |metric| (query, metric)));
    let asked: Vec<_> = asked.filter(|(query, it)| *it != "up" && query.owner(it) == Some(name)).collect();
    ensure!(!asked.is_empty(), "no query reads {name}");
    eventually("the alerts' and the dashboard's metrics are there", || async {
        let scrape = format!("{}\n{ONLY_ON_NODES}", running.metrics().await?);
        asked.iter().try_for_each(|(query, metric)| query.check(metric, &scrape))
    })
    .await
}

#[test]
fn every_metric_in_a_query_is_some_programs_and_the_dashboard_shows_all_six() -> Result<()> {
    for query in all()? {
        assert!(!query.metrics.is_empty(), "{query:?}");
        for metric in query.metrics.iter().filter(|metric| *metric != "up") {
            query.owner(metric).with_context(|| format!("no program answers for {metric}"))?;
        }
    }
    let panels = of_dashboard()?;
    let shown = panels.iter().flat_map(|query| query.metrics.iter().filter_map(|metric| query.owner(metric)));
    assert_eq!(shown.collect::<BTreeSet<_>>(), PROGRAMS.into());
    Ok(())
}

#[test]
fn a_query_fails_on_a_missing_metric_or_label() {
    let query =
        Query::new(r#"sum by (a, pod) (rate(m_total{b!="x y"}[5m] offset 1h)) > 0"#, "{{ $labels.c }}");
    assert_eq!(query.metrics, ["m_total".to_owned()].into());
    for (scrape, passes) in [
        (r#"m_total{a="",b="",c=""} 1"#, true),
        (r#"m_total_2{a="",b="",c=""} 1"#, false),
        (r#"m_total{aa="",b="",c=""} 1"#, false),
        (r#"m_total{a="",c=""} 1"#, false),
        (r#"m_total{a="",b=""} 1"#, false),
    ] {
        assert_eq!(query.check("m_total", scrape).is_ok(), passes, "{scrape}");
    }
}
