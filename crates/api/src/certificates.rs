//! `certificates.k8s.io`: the kinds whose version differs from one Kubernetes release to the next.
//!
//! k8s-openapi is compiled for one release, so these are our own. One shape serves every version, since no
//! field has changed its meaning.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

/// The API group.
pub const GROUP: &str = "certificates.k8s.io";
/// The versions that either kind has had, newest first.
pub const VERSIONS: [&str; 3] = ["v1", "v1beta1", "v1alpha1"];
/// A kind, from Kubernetes 1.34.
pub const POD_CERTIFICATE_REQUEST: &str = "PodCertificateRequest";
/// A kind.
pub const CLUSTER_TRUST_BUNDLE: &str = "ClusterTrustBundle";

/// A PodCertificateRequest's condition that comes with its certificate.
pub const ISSUED: &str = "Issued";
/// The condition of a CertificateSigningRequest that may be signed.
pub const APPROVED: &str = "Approved";
/// The condition of a request that is refused.
pub const DENIED: &str = "Denied";
/// The condition of a request that cannot be signed.
pub const FAILED: &str = "Failed";

/// What a PodCertificateRequest asks for.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodCertificateRequestSpec {
    /// Who is asked.
    pub signer_name: String,
    /// The pod, in the request's namespace.
    pub pod_name: String,
    /// Its UID.
    #[serde(rename = "podUID")]
    pub pod_uid: String,
    /// Its account.
    pub service_account_name: String,
    /// The account's UID.
    #[serde(rename = "serviceAccountUID")]
    pub service_account_uid: String,
    /// Its node.
    pub node_name: String,
    /// The node's UID.
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    /// The longest lifetime that it accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_expiration_seconds: Option<i64>,
    /// The key, before `v1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pkix_public_key: Option<ByteString>,
    /// That key's signature over the pod's UID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proof_of_possession: Option<ByteString>,
    /// The key as a PKCS#10 request, from Kubernetes 1.36.
    #[serde(rename = "stubPKCS10Request", skip_serializing_if = "Option::is_none")]
    pub stub_pkcs10_request: Option<ByteString>,
    /// What the pod's author tells the signer, from `v1beta1`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unverified_user_annotations: BTreeMap<String, String>,
}

impl PodCertificateRequestSpec {
    /// Gives the key in the form that `version` takes, and drops what that version lacks. `stub` makes a
    /// PKCS#10 request, and `pair` the public key and its proof.
    pub fn fill_in_for<E>(
        &mut self,
        version: &str,
        stub: impl FnOnce() -> Result<Vec<u8>, E>,
        pair: impl FnOnce() -> Result<(Vec<u8>, Vec<u8>), E>,
    ) -> Result<(), E> {
        if version == "v1" {
            self.stub_pkcs10_request = Some(ByteString(stub()?));
        } else {
            // Kubernetes 1.35 serves v1beta1 without the stub.
            let (key, proof) = pair()?;
            (self.pkix_public_key, self.proof_of_possession) =
                (Some(ByteString(key)), Some(ByteString(proof)));
        }
        if version == "v1alpha1" {
            self.unverified_user_annotations.clear();
        }
        Ok(())
    }
}

/// A signer's answer to a PodCertificateRequest. It is final.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodCertificateRequestStatus {
    /// One of [`ISSUED`], [`DENIED`] and [`FAILED`].
    pub conditions: Vec<Verdict>,
    /// The leaf and its intermediates, as PEM.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub certificate_chain: String,
    /// The leaf's start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    /// When to ask for the next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin_refresh_at: Option<Timestamp>,
    /// The leaf's end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_after: Option<Timestamp>,
}

/// A condition of either kind of request.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Verdict {
    /// Such as [`DENIED`].
    #[serde(rename = "type")]
    pub type_: String,
    /// `True`.
    pub status: String,
    /// One word.
    pub reason: String,
    /// For people.
    pub message: String,
    /// Text, since another writer's may lie beyond what a timestamp holds.
    pub last_transition_time: Option<String>,
}

impl Verdict {
    /// One that is given `now`.
    pub fn new(kind: &str, reason: &str, message: String, now: Timestamp) -> Self {
        Self {
            type_: kind.to_owned(),
            status: "True".to_owned(),
            reason: reason.to_owned(),
            message,
            last_transition_time: Some(format!("{now:.0}")),
        }
    }

    /// Whether it is of this type, and holds.
    pub fn is(&self, kind: &str) -> bool {
        self.type_ == kind && self.status == "True"
    }
}

/// What is read of a CertificateSigningRequest's status.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SigningRequestStatus {
    /// Its conditions, which may include types of others'.
    pub conditions: Vec<Verdict>,
    /// The leaf and its intermediates, as PEM.
    pub certificate: Option<ByteString>,
}

/// The roots of one signer.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterTrustBundleSpec {
    /// Whose they are.
    pub signer_name: String,
    /// The roots, as PEM.
    pub trust_bundle: String,
}
