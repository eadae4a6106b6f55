//! What the API server refuses, and what the daemon does where it refuses nothing.

use e2e::Options;

use super::*;

/// Each with what the CRD and the daemon both say of it.
fn wrong_specs() -> [(&'static str, Value, &'static str); 5] {
    let filter = json!({ "expressions": [{ "name": "all", "expression": "true" }] });
    [
        ("dns", denying("dns", &["*"], ""), "a dns behavior only reports"),
        (
            "filter",
            json!({ "mode": "enforce", "podSelector": {}, "monitorFilter": filter }),
            "remove monitorFilter",
        ),
        ("no-selector", json!({ "mode": "enforce" }), "needs podSelector or namespaceSelector"),
        ("no-kind", json!({ "behaviors": [{}] }), "exactly one of"),
        ("two-kinds", json!({ "behaviors": [{ "exec": {}, "open": {} }] }), "exactly one of"),
    ]
}

pub(super) async fn our_crd_refuses_and_defaults(plane: &ControlPlane) -> Result<()> {
    let entries = |count| json!({ "behaviors": vec![json!({ "exec": {} }); count] });
    let others = [
        ("mode", json!({ "mode": "audit" }), "spec.mode: Unsupported value"),
        ("too-many", entries(65), "at most 64"),
        ("empty-filter", json!({ "monitorFilter": { "expressions": [] } }), "at least 1"),
        ("null-selector", json!({ "mode": "enforce", "podSelector": null }), "needs podSelector"),
    ];
    for (name, spec, why) in wrong_specs().into_iter().chain(others) {
        let error = Policy::apply(plane, name, spec).await.err().map(|error| format!("{error:#}"));
        ensure!(error.as_ref().is_some_and(|error| error.contains(why)), "{name}: {error:?}");
    }
    for (name, spec) in
        [("full", entries(64)), ("by-namespace", json!({ "mode": "enforce", "namespaceSelector": {} }))]
    {
        Policy::apply(plane, name, spec).await?;
    }
    let table = plane.kubectl(&["get", "rpol", "full"]).await?;
    let words: Vec<_> = table.split_whitespace().collect();
    ensure!(
        words.starts_with(&["NAME", "MODE", "APPLIED", "REASON", "AGE", "MESSAGE", "full", "monitor"]),
        "{table}"
    );
    Ok(())
}

#[tokio::test]
async fn under_a_crd_that_checks_nothing_each_wrong_policy_fails_alone() -> Result<()> {
    let mut crds = manifests::parse(&runtime::crds().await?)?;
    let anything = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    crds[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] = anything;
    let crds = crds.iter().map(|crd| format!("---\n{crd}\n")).collect();
    let plane = ControlPlane::start(Options { crds, ..Options::default() }).await?;

    let mut policies = Vec::new();
    let malformed = ("malformed", json!({ "behaviors": [{ "exec": { "deny": ["/bin/sh"] } }] }), "exec.deny");
    for (name, spec, why) in wrong_specs().into_iter().chain([malformed]) {
        policies.push((Policy::apply(&plane, name, spec).await?, "CompileFailed", why));
    }
    policies.push((Policy::apply(&plane, "no-mode", json!({})).await?, "NoMode", "spec.mode"));
    policies.push((Policy::apply(&plane, "sound", denying("protocol", &["ssh"], "")).await?, SOUND, ""));
    let daemon = Daemon::start(&plane, &plane.namespace("daemon").await?, "one", &[]).await?;
    for (policy, reason, why) in policies {
        daemon.explain(policy.says("Applied", reason, &[why]).await)?;
        assert_eq!(policy.file(&daemon).exists(), reason == SOUND, "{}", policy.name);
    }
    Ok(())
}
