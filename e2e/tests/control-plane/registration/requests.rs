//! Requests that a test files itself, and what becomes of them.

use anyhow::{Context, Result, ensure};
use e2e::authority::Credential;
use e2e::eventually;
use e2e::registration::{CLUSTER_LABEL, Cluster};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use openssl::asn1::Asn1Type;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::x509::{X509NameBuilder, X509Req};
use serde_json::json;

pub(super) const PREFIX: &str = "system:open-cluster-management";
pub(super) const AUTOMATIC: &str = "AutoApprovedByHubCSRApprovingController";

pub(super) struct Request {
    pub(super) label: String,
    pub(super) common_name: String,
    pub(super) groups: Vec<String>,
}

impl Request {
    /// A well-formed one.
    pub(super) fn new(cluster: &str, agent: &str) -> Self {
        Self {
            label: cluster.to_owned(),
            common_name: format!("{PREFIX}:{cluster}:{agent}"),
            groups: vec![format!("{PREFIX}:{cluster}"), format!("{PREFIX}:managed-clusters")],
        }
    }

    /// Files it with a new key, and returns its name.
    pub(super) async fn file(&self, requester: &Client) -> Result<String> {
        let mut subject = X509NameBuilder::new()?;
        for group in &self.groups {
            subject.append_entry_by_nid_with_type(Nid::ORGANIZATIONNAME, group, Asn1Type::UTF8STRING)?;
        }
        subject.append_entry_by_nid_with_type(Nid::COMMONNAME, &self.common_name, Asn1Type::UTF8STRING)?;
        let (key, mut request) = (Credential::root("requester")?.key, X509Req::builder()?);
        request.set_version(0)?;
        request.set_subject_name(&subject.build())?;
        request.set_pubkey(&key)?;
        request.sign(&key, MessageDigest::sha256())?;
        let pem = ByteString(request.build().to_pem()?);
        let object: CertificateSigningRequest = serde_json::from_value(json!({
            "metadata": { "generateName": format!("{}-", self.label), "labels": { CLUSTER_LABEL: self.label } },
            "spec": {
                "signerName": "kubernetes.io/kube-apiserver-client",
                "usages": ["digital signature", "key encipherment", "client auth"],
                "request": pem,
            },
        }))?;
        Ok(Api::all(requester.clone()).create(&PostParams::default(), &object).await?.name_any())
    }
}

async fn verdicts(cluster: &Cluster<'_>, request: &str) -> Result<Vec<CertificateSigningRequestCondition>> {
    let request = Api::<CertificateSigningRequest>::all(cluster.client.clone()).get(request).await?;
    Ok(request.status.and_then(|status| status.conditions).unwrap_or_default())
}

/// Waits until the approver has approved `request`.
pub(super) async fn approved(cluster: &Cluster<'_>, request: &str) -> Result<()> {
    eventually(&format!("{request} is approved"), || async {
        let verdict = verdicts(cluster, request).await?.pop().context("it is pending")?;
        ensure!(verdict.type_ == "Approved" && verdict.reason.as_deref() == Some(AUTOMATIC), "{verdict:?}");
        Ok(())
    })
    .await
}

/// Waits until the approver has objected to `request`, and checks that it has neither approved nor denied it.
pub(super) async fn left_pending(cluster: &Cluster<'_>, request: &str) -> Result<()> {
    let event = cluster.objection(request).await?;
    assert_eq!(event.type_.as_deref(), Some("Warning"));
    assert!(event.note.is_some_and(|note| !note.is_empty()));
    let verdicts = verdicts(cluster, request).await?;
    assert!(verdicts.is_empty(), "{verdicts:?}");
    Ok(())
}
