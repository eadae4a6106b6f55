//! Work for the registration pair: claims to report, and requests that must stay pending.

use anyhow::Result;
use e2e::authority::Credential;
use e2e::registration::{CLUSTER_LABEL, Cluster};
use e2e::{client_from, within};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::{ApiResource, PostParams};
use kube::{Api, Client};
use openssl::hash::MessageDigest;
use openssl::x509::{X509NameBuilder, X509Req};
use serde_json::{Value, json};

use crate::PATIENCE;
use crate::credential::FORBIDDEN;
use crate::stage::Stage;

pub(crate) const AGENT_NAMESPACE: &str = "open-cluster-management-agent";
pub(crate) const CLUSTER: &str = "prod";
/// It has a ManagedCluster, and no agent.
const STRANGER: &str = "stranger";
const PREFIX: &str = "system:open-cluster-management";
/// Why each request must stay pending.
pub(crate) const OFFENCES: [&str; 3] = ["unlisted-user", "extra-group", "second-agent"];

pub(crate) async fn claim(stage: &Stage<'_>, value: u64) -> Result<()> {
    let (version, spec) =
        ("cluster.open-cluster-management.io/v1alpha1", json!({ "value": value.to_string() }));
    let claim = json!({ "apiVersion": version, "kind": "ClusterClaim", "metadata": { "name": "round" }, "spec": spec });
    stage.apply(&claim).await.map(drop)
}

pub(crate) async fn add_stranger(stage: &Stage<'_>) -> Result<()> {
    Cluster::on(stage.plane, STRANGER)?.create(json!({ "hubAcceptsClient": false })).await
}

pub(crate) fn request_name(offence: &str) -> String {
    format!("{FORBIDDEN}-{offence}")
}

/// Files a request in place of the last with this offence.
pub(crate) async fn offend(stage: &Stage<'_>, offence: &str) -> Result<()> {
    let hub = &stage.grounds.hub;
    let (user, cluster, group) = match offence {
        "unlisted-user" => (&hub.unlisted, STRANGER, None),
        "extra-group" => (&hub.listed, STRANGER, Some("operators")),
        _ => (&hub.listed, CLUSTER, None),
    };
    let name = request_name(offence);
    let request: CertificateSigningRequest = serde_json::from_value(json!({
        "metadata": { "name": name, "labels": { CLUSTER_LABEL: cluster } },
        "spec": {
            "signerName": "kubernetes.io/kube-apiserver-client",
            "usages": ["digital signature", "key encipherment", "client auth"],
            "request": ByteString(pkcs10(cluster, group)?),
        },
    }))?;
    let kind = ApiResource::erase::<CertificateSigningRequest>(&());
    let as_user = Api::<CertificateSigningRequest>::all(client_of(stage, user).await?);
    within(PATIENCE, "a request is filed", || async {
        stage.delete(&Api::all_with(stage.client.clone(), &kind), &name).await?;
        Ok(as_user.create(&PostParams::default(), &request).await.map(drop)?)
    })
    .await
}

async fn client_of(stage: &Stage<'_>, kubeconfig: &Value) -> Result<Client> {
    client_from(&stage.plane.write_file("user.kubeconfig", kubeconfig.to_string())?).await
}

fn pkcs10(cluster: &str, extra_group: Option<&str>) -> Result<Vec<u8>> {
    let mut subject = X509NameBuilder::new()?;
    for group in [format!("{PREFIX}:{cluster}").as_str()].into_iter().chain(extra_group) {
        subject.append_entry_by_text("O", group)?;
    }
    subject.append_entry_by_text("CN", &format!("{PREFIX}:{cluster}:other"))?;
    let (key, mut request) = (Credential::root("requester")?.key, X509Req::builder()?);
    request.set_version(0)?;
    request.set_subject_name(&subject.build())?;
    request.set_pubkey(&key)?;
    request.sign(&key, MessageDigest::sha256())?;
    Ok(request.build().to_pem()?)
}
