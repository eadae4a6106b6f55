//! Argo CD's health checks, run by Lua. The programs' tests also pass them objects with a real status.

use anyhow::{Context, Result};
use e2e::{binaries, manifests};
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{PROGRAMS, items, read, text};

const PREFIX: &str = "resource.customizations.health.";

fn checks() -> Result<Value> {
    Ok(manifests::parse(&read("operations/argocd-health.yaml")?)?.remove(0)["data"].take())
}

fn to_lua(value: &Value) -> String {
    let quoted = |text: &str| format!("[====[{text}]====]");
    match value {
        Value::Null => "nil".to_owned(),
        Value::String(text) => quoted(text),
        Value::Array(list) => format!("{{{}}}", list.iter().map(to_lua).collect::<Vec<_>>().join(",")),
        Value::Object(map) => {
            let fields = map.iter().map(|(key, value)| format!("[ {} ]={}", quoted(key), to_lua(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(","))
        }
        _ => value.to_string(),
    }
}

/// The status and message of `object`. As in Argo CD, the check has none of Lua's libraries.
async fn judge(object: &Value) -> Result<(String, String)> {
    let group = text(&object["apiVersion"]).split('/').next().unwrap_or_default();
    let (checks, key) = (checks()?, format!("{PREFIX}{group}_{}", text(&object["kind"])));
    let check = checks[&key].as_str().with_context(|| format!("there is no {key}"))?;
    let script = format!(
        "obj = {}\nlocal write = io.write\ngetmetatable('').__index = nil\nstring, table, math, io, os = nil\n\
         local health = (function()\n{check}\nend)()\nwrite(health.status, ':', health.message)",
        to_lua(object)
    );
    let mut lua = binaries::command(binaries::tool("lua")?);
    lua.arg("-e").arg(script);
    let output = binaries::output(lua).await?;
    let (status, message) = output.split_once(':').context("Lua printed nothing")?;
    Ok((status.to_owned(), message.to_owned()))
}

/// What Argo CD would show for a stored object.
pub(crate) async fn of(object: &DynamicObject) -> Result<String> {
    Ok(judge(&json!(object)).await?.0)
}

#[test]
fn every_kind_with_conditions_has_a_check() -> Result<()> {
    let mut kinds = Vec::new();
    for crds in PROGRAMS.iter().filter_map(|it| read(&format!("charts/{it}/files/crds.yaml")).ok()) {
        for spec in manifests::parse(&crds)?.iter().map(|crd| &crd["spec"]) {
            let conditions = "/schema/openAPIV3Schema/properties/status/properties/conditions";
            if items(&spec["versions"]).any(|version| version.pointer(conditions).is_some()) {
                kinds.push(format!("{PREFIX}{}_{}", text(&spec["group"]), text(&spec["names"]["kind"])));
            }
        }
    }
    kinds.sort();
    let mut checked: Vec<_> = checks()?.as_object().unwrap().keys().cloned().collect();
    checked.sort();
    assert_eq!(checked, kinds);
    Ok(())
}

#[tokio::test]
async fn lua_maps_conditions_to_health() -> Result<()> {
    const CERTIFICATE: [&str; 2] = ["kubeca.effectivesecurity/v1", "Certificate"];
    const ISSUER: [&str; 2] = ["kubeca.effectivesecurity/v1", "ClusterIssuer"];
    const CLUSTER: [&str; 2] = ["cluster.open-cluster-management.io/v1", "ManagedCluster"];
    const POLICY: [&str; 2] = ["runtime.nirmata.io/v1alpha1", "RuntimePolicy"];
    const FAILING: &str = "Ready=True/Issued Issuing=True/Renewal";
    // Conditions are TYPE=STATUS/REASON. The last one gives the message.
    let joined =
        |available| format!("ManagedClusterJoined=True/A ManagedClusterConditionAvailable={available}/B");
    for ([version, kind], conditions, want) in [
        (CERTIFICATE, "Ready=True/Issued", "Healthy"),
        (CERTIFICATE, "Ready=False/IssuanceFailed Issuing=True/Initial", "Progressing"),
        (CERTIFICATE, "Ready=False/IssuerNotReady", "Progressing"),
        (CERTIFICATE, "Ready=False/PolicyViolation", "Degraded"),
        (CERTIFICATE, "Ready=True/Issued Issuing=False/Failed", "Degraded"),
        (CERTIFICATE, FAILING, "Degraded"),
        (CERTIFICATE, "KeystoresReady=True/Written Ready=True/Issued", "Healthy"),
        (CERTIFICATE, "Ready=True/Issued KeystoresReady=False/Pending", "Progressing"),
        (CERTIFICATE, "Ready=True/Issued KeystoresReady=False/PasswordUnavailable", "Degraded"),
        (ISSUER, "Ready=True/CAExpiring", "Healthy"),
        (ISSUER, "Ready=False/CAExpired", "Degraded"),
        (ISSUER, "Ready=True/Loaded CABundleValid=False/InvalidCABundle", "Degraded"),
        (ISSUER, "Ready=True/Loaded CASecretHealthy=False/CASecretDeleted", "Degraded"),
        (CLUSTER, &joined("True"), "Healthy"),
        (CLUSTER, &joined("False"), "Degraded"),
        (CLUSTER, &joined("Unknown"), "Degraded"),
        (POLICY, "Applied=True/Enforcing", "Healthy"),
        (POLICY, "Applied=False/NoMatchingPods", "Healthy"),
        (POLICY, "Applied=Unknown/NodesNotReported", "Progressing"),
        (POLICY, "Applied=False/CompileFailed", "Degraded"),
        (POLICY, "Applied=False/OnlyExemptPods", "Healthy"),
        (POLICY, "Applied=Unknown/DaemonNotReady", "Progressing"),
        (POLICY, "TargetsValid=False/UnresolvedServices Applied=False/UnresolvedServices", "Healthy"),
        (
            POLICY,
            "Applied=False/UnresolvedServices EnforcementAvailable=False/EnforcementUnavailable",
            "Degraded",
        ),
        (POLICY, "Applied=False/UnsupportedPaths", "Degraded"),
        (POLICY, "Applied=False/EnforcementUnavailable", "Degraded"),
        (POLICY, "Applied=False/DaemonSetDeleted", "Degraded"),
    ] {
        let condition = |it: &str| {
            let parts: Vec<_> = it.split(['=', '/']).collect();
            json!({ "type": parts[0], "status": parts[1], "reason": parts[2], "message": it, "observedGeneration": 1 })
        };
        let mut object = json!({
            "apiVersion": version,
            "kind": kind,
            "metadata": { "generation": 1 },
            "spec": { "hubAcceptsClient": true },
            "status": { "conditions": conditions.split(' ').map(condition).collect::<Vec<_>>() },
        });
        if conditions == FAILING {
            object["status"]["failedAttempts"] = json!(1);
        }
        let last = conditions.rsplit(' ').next().unwrap();
        assert_eq!(judge(&object).await?, (want.to_owned(), last.to_owned()), "{kind} {conditions}");

        let mut edited = object.clone();
        (edited["metadata"]["generation"], edited["spec"]) = (json!(2), json!({}));
        let after_an_edit = if kind == CLUSTER[1] { "Suspended" } else { "Progressing" };
        assert_eq!(judge(&edited).await?.0, after_an_edit, "{kind} {conditions}");
        object["status"] = Value::Null;
        assert_eq!(judge(&object).await?.0, "Progressing", "a new {kind}");
    }
    Ok(())
}
