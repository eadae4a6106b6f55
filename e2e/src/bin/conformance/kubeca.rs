//! kubeca's own ca-config and example manifests, on a real control plane.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use e2e::authority::Credential;
use e2e::tls::{self, Identity};
use e2e::{ControlPlane, Controller, manifests, objects, step};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

pub(crate) const CA_CONFIG: &str = "ca-config.yaml";

/// Where kubeca's sample Certificates ask for more than its sample issuer and profiles allow: the text at
/// fault, the reason that we must give, and what to put in its place.
const OVERREACH: [(&str, &str, &str); 2] = [
    ("spiffe://cluster.local/", "PolicyViolation", "spiffe://example.org/"),
    ("*.", "IssuanceFailed", "db-0."),
];

pub(crate) async fn check(kubeca: &Path) -> Result<()> {
    let files = manifests::files(kubeca)?;
    let plane = step("Starting a control plane", ControlPlane::for_certificates(None)).await?;
    let launch = Controller::on(&plane).arg("-ca-cfg").arg(ca_config(&plane, &kubeca.join(CA_CONFIG))?);
    let _controller = step("Loading kubeca's ca-config.yaml", launch.start()).await?;

    let mut stored = Vec::new();
    for file in files.iter().filter(|file| !file.ends_with(CA_CONFIG)) {
        let title = format!("Admitting {}", file.file_name().unwrap_or_default().display());
        stored.extend(step(&title, admit(&plane, file)).await?);
    }
    let of_kind = |kind: &'static str| {
        stored.iter().filter(move |it| it.types.as_ref().is_some_and(|types| types.kind == kind))
    };
    ensure!(of_kind("Certificate").count() > 0, "{} holds no Certificate", kubeca.display());
    for issuer in of_kind("ClusterIssuer").map(ResourceExt::name_any) {
        let issuers = objects::cluster_issuers(&plane.client()?);
        step(&format!("ClusterIssuer {issuer} turns Ready"), objects::ready(&issuers, &issuer)).await?;
    }
    for certificate in of_kind("Certificate") {
        issue(&plane, certificate).await?;
    }
    println!("kubeca: {} objects admitted, and the ca-config loaded.", stored.len());
    Ok(())
}

/// The file with a throwaway CA in place of its three placeholders.
fn ca_config(plane: &ControlPlane, file: &Path) -> Result<PathBuf> {
    let root = Credential::root("conformance root")?;
    let ca = root.intermediate("conformance CA")?;
    let mut text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    for (placeholder, pem) in [
        ("ISSUER_CERT_FILE", ca.certificate_pem()?),
        ("ISSUER_KEY_FILE", ca.key_pem()?),
        ("ROOT_BUNDLE_FILE", root.certificate_pem()?),
    ] {
        text = text.replace(placeholder, &json!(plane.write_file("ca.pem", pem)?).to_string());
    }
    plane.write_file(CA_CONFIG, text)
}

/// Applies a file unchanged, after the namespaces and accounts that it takes for granted.
async fn admit(plane: &ControlPlane, file: &Path) -> Result<Vec<DynamicObject>> {
    for manifest in manifests::parse(&fs::read_to_string(file)?)? {
        let Some(namespace) = manifest["metadata"]["namespace"].as_str() else { continue };
        let metadata =
            json!({ "name": namespace, "labels": { format!("{}/enabled", objects::GROUP): "true" } });
        plane
            .apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }).to_string())
            .await?;
        if let Some(account) = manifest["spec"]["serviceAccountName"].as_str() {
            let metadata = json!({ "name": account, "namespace": namespace });
            plane
                .apply(
                    &json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata })
                        .to_string(),
                )
                .await?;
        }
    }
    plane.apply_path(file).await
}

async fn issue(plane: &ControlPlane, certificate: &DynamicObject) -> Result<()> {
    let (name, namespace) = (certificate.name_any(), certificate.namespace().unwrap_or_default());
    let (client, spec) = (plane.client()?, &certificate.data["spec"]);
    let (api, mut patch) = (objects::certificates(&client, &namespace), json!({ "spec": spec }).to_string());
    for (text, reason, replacement) in OVERREACH {
        if !patch.contains(text) {
            continue;
        }
        patch = patch.replace(text, replacement);
        step(&format!("Certificate {name} is refused {text:?}, as the sample rules require"), async {
            let refused = objects::ready_reason(&api, &name, reason).await?;
            let message = objects::condition(&refused, "Ready")["message"].to_string();
            ensure!(message.contains(text), "it was refused for something else: {message}");
            plane
                .kubectl(&["-n", &namespace, "patch", "certificate", &name, "--type=merge", "-p", &patch])
                .await
        })
        .await?;
    }
    step(&format!("Certificate {name} is issued within those rules, and verifies"), async {
        objects::ready(&api, &name).await?;
        let secret = spec["secretName"].as_str().unwrap_or(&name);
        tls::verify_strict(&Identity::fetch(&client, &namespace, secret).await?).await
    })
    .await
}
