//! The charts' alert rules, as promtool judges and runs them.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use e2e::{binaries, manifests};
use serde_json::{Value, json};

use super::{PROGRAMS, items, read, render, text};
use crate::charts::first;

const CASES: &str = include_str!("alerts.yaml");

/// The one group of a chart's PrometheusRule.
async fn group(program: &str, rule_values: Value) -> Result<Value> {
    let objects = render(program, "alerts", json!({ "prometheusRule": rule_values })).await?;
    // The rules select by job, which the Prometheus Operator takes from this name.
    assert!(objects.iter().any(|it| it["kind"] == "Service" && it["metadata"]["name"] == program));
    Ok(first(&objects, "PrometheusRule")["spec"]["groups"][0].clone())
}

/// promtool's test that, given `series`, the alert does or does not fire at the time `at`.
fn expectation(alert: &str, at: &Value, series: &Value, fires: bool) -> Value {
    let series = series.as_object().into_iter().flatten();
    let input: Vec<_> =
        series.map(|(series, values)| json!({ "series": series, "values": values })).collect();
    let expr = format!(r#"group(ALERTS{{alertname="{alert}", alertstate="firing"}})"#);
    let samples = if fires { json!([{ "labels": "{}", "value": 1 }]) } else { json!([]) };
    json!({
        "interval": "1m",
        "input_series": input,
        "promql_expr_test": [{ "expr": expr, "eval_time": at, "exp_samples": samples }],
    })
}

#[tokio::test]
async fn promtool_sees_each_alert_fire_and_stay_quiet() -> Result<()> {
    let (folder, cases) = (tempfile::tempdir()?, manifests::parse(CASES)?.remove(0));
    let promtool = async |verb: &str, name: &str, content: Value| {
        fs::write(folder.path().join(name), content.to_string())?;
        let mut command = binaries::command(binaries::tool("promtool")?);
        command.current_dir(folder.path()).args([verb, "rules", name]);
        binaries::output(command).await
    };
    let mut alerts = BTreeSet::new();
    for program in PROGRAMS {
        let group = group(program, json!({ "enabled": true })).await?;
        promtool("check", "rules.json", json!({ "groups": [group] })).await?;
        let mut tests = Vec::new();
        for alert in items(&group["rules"]).map(|rule| text(&rule["alert"])) {
            assert!(alerts.insert(alert.to_owned()), "{alert} is there twice");
            for outcome in ["fires", "quiet"] {
                let cases = cases[alert][outcome].as_array().filter(|cases| !cases.is_empty());
                for case in cases.with_context(|| format!("alerts.yaml lacks {alert}.{outcome}"))? {
                    tests.push(expectation(alert, &case["at"], &case["given"], outcome == "fires"));
                }
            }
        }
        assert!(!tests.is_empty(), "{program} has no alerts");
        let suite = json!({ "rule_files": ["rules.json"], "evaluation_interval": "1m", "tests": tests });
        promtool("test", "tests.json", suite).await?;
    }
    assert_eq!(alerts, cases.as_object().unwrap().keys().cloned().collect());

    let panels = super::queries::of_dashboard()?.into_iter();
    let rules = panels
        .map(|it| json!({ "record": "panel", "expr": it.expression.replace("$__rate_interval", "5m") }));
    let rules: Vec<_> = rules
        .enumerate()
        .map(|(at, mut rule)| {
            rule["labels"] = json!({ "panel": at.to_string() });
            rule
        })
        .collect();
    promtool("check", "panels.json", json!({ "groups": [{ "name": "dashboard", "rules": rules }] }))
        .await
        .map(drop)
}

#[tokio::test]
async fn each_alert_links_to_its_remedy() -> Result<()> {
    let page = read("docs/operations.md")?;
    let mut headings: BTreeSet<_> =
        page.lines().filter_map(|line| line.strip_prefix("#### ")).map(str::to_owned).collect();
    for program in PROGRAMS {
        let group = group(program, json!({ "enabled": true, "docsUrl": "https://git.test/docs/" })).await?;
        for rule in items(&group["rules"]) {
            let alert = text(&rule["alert"]);
            let link = format!("https://git.test/docs/operations.md#{}", alert.to_lowercase());
            assert_eq!(rule["annotations"]["runbook_url"], link);
            assert!(headings.remove(alert), "docs/operations.md has no heading {alert}");
        }
    }
    assert_eq!(headings, BTreeSet::new(), "these remedies have no alert");

    for link in page.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.clone() } else { read(&format!("docs/{file}"))? };
        let is_it = |line: &str| {
            let heading = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            line.starts_with('#') && heading.replace(|c: char| !c.is_alphanumeric() && c != '-', "") == anchor
        };
        assert!(anchor.is_empty() || target.lines().any(is_it), "{link} leads nowhere");
    }
    Ok(())
}
