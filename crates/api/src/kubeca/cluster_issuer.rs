//! The ClusterIssuer kind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Rotation;
use super::rules::{
    DNS_SUBDOMAIN, KNOWN_PLACEHOLDERS, cidrs, duration_of_at_least, label_selector, regular_expressions,
};

const EXPOSES_ITS_DEFAULT: &str = "!has(self.defaultProfile) || size(self.defaultProfile) == 0 \
    || !has(self.profiles) || size(self.profiles) == 0 || self.defaultProfile in self.profiles";

/// Which CA is offered, with which profiles, to whom.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[kube(
    group = "kubeca.effectivesecurity",
    version = "v1alpha1",
    kind = "ClusterIssuer",
    doc = "Offers one of the controller's CAs to Certificates, under naming rules.",
    derive = "Default",
    status = "ClusterIssuerStatus",
    shortname = "cissuer",
    category = "kubetrust",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Label", type_ = "string", json_path = ".spec.issuerLabel"),
    printcolumn(name = "CA Not After", type_ = "string", json_path = ".status.caNotAfter"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new(EXPOSES_ITS_DEFAULT).field_path(".defaultProfile").message("must be one of profiles"))]
#[serde(rename_all = "camelCase")]
pub struct ClusterIssuerSpec {
    /// The label of an issuer in the controller's ca-config, or `kubeca.svc` for the embedded CA.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("cannot be changed; create another ClusterIssuer"))]
    pub issuer_label: String,

    /// The profiles that Certificates may ask for. Empty offers all that the CA serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 253)))]
    pub profiles: Vec<String>,

    /// The profile of Certificates that name none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub default_profile: Option<String>,

    /// A Certificate that names no profile, and whose duration is longer than defaultProfile allows, gets an
    /// offered profile with a longer expiry that has the same usages and allows the same names.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub select_profile_by_duration: bool,

    /// The SPIFFE trust domain that this issuer speaks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spiffe: Option<Spiffe>,

    /// Of the issuers that could answer a pod's request or a CertificateSigningRequest, the one with the highest
    /// priority does, and then the oldest. Absent means 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,

    /// Who may ask for which names. Without a policy, a namespace may ask for its own names and for names outside
    /// the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,

    /// Publishes the root certificate to each namespace that holds one of this issuer's Certificates, and
    /// to those that it selects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<CaBundle>,
}

/// SPIFFE settings.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spiffe {
    /// A lower-case DNS name, such as `cluster.local`.
    #[schemars(length(max = 253), regex(pattern = DNS_SUBDOMAIN))]
    pub trust_domain: String,
}

/// Naming rules. Expressions are RE2 and match anywhere in a name unless anchored with `^` and `$`.
/// They may hold `${NAMESPACE}`, `${NAME}`, `${CLUSTER_DOMAIN}` and `${SERVICE_ACCOUNT}`.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    /// The namespaces that may use the issuer. Absent selects all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = label_selector())]
    pub namespace_selector: Option<LabelSelector>,

    /// Longer lifetimes are shortened to this.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    #[x_kube(validation = duration_of_at_least("1m"))]
    pub max_duration: Option<String>,

    /// Each DNS name must match one of these. Absent allows the namespace's own names and names outside the
    /// cluster, `[]` none.
    #[serde(rename = "allowedDNSNames", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(max = 16_384), regex(pattern = KNOWN_PLACEHOLDERS)))]
    #[x_kube(validation = regular_expressions())]
    pub allowed_dns_names: Option<Vec<String>>,

    /// The common name must match one of these. Servers read it as a user name, so absent allows only
    /// `<user>@<namespace>` and host names that the issuer would sign. `[]` allows none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(max = 16_384), regex(pattern = KNOWN_PLACEHOLDERS)))]
    #[x_kube(validation = regular_expressions())]
    pub allowed_common_names: Option<Vec<String>>,

    /// Each URI must match one of these. Absent allows all but SPIFFE IDs outside `/ns/<namespace>/`, `[]` none.
    #[serde(rename = "allowedURIs", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(max = 16_384), regex(pattern = KNOWN_PLACEHOLDERS)))]
    #[x_kube(validation = regular_expressions())]
    pub allowed_uris: Option<Vec<String>>,

    /// Each email address must match one of these. Absent allows all, `[]` none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(max = 16_384), regex(pattern = KNOWN_PLACEHOLDERS)))]
    #[x_kube(validation = regular_expressions())]
    pub allowed_email_addresses: Option<Vec<String>>,

    /// Whether certificates may hold IP addresses.
    #[serde(default, rename = "allowIPAddresses", skip_serializing_if = "std::ops::Not::not")]
    pub allow_ip_addresses: bool,

    /// Narrows `allowIPAddresses` to these CIDRs, such as `10.0.0.0/8`. Absent allows all but the cluster IPs of
    /// other namespaces' Services, `[]` none.
    #[serde(rename = "allowedIPRanges", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(max = 64)))]
    #[x_kube(validation = cidrs())]
    pub allowed_ip_ranges: Option<Vec<String>>,

    /// Each part of a Certificate's `subject`, written as `O=value`, `OU=value`, `C=value`, `ST=value` or
    /// `L=value`, must match one of these. Servers read them as groups, so absent allows none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), inner(length(max = 16_384), regex(pattern = KNOWN_PLACEHOLDERS)))]
    #[x_kube(validation = regular_expressions())]
    pub allowed_subjects: Option<Vec<String>>,
}

/// Where the root certificate is published.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CaBundle {
    /// The ConfigMap whose key `ca.crt` holds the root.
    #[schemars(length(max = 253), regex(pattern = DNS_SUBDOMAIN))]
    pub config_map_name: String,

    /// Further namespaces that get the ConfigMap, with or without Certificates. `{}` selects all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,

    /// Further CA certificates for the ConfigMap, as PEM, such as another cluster's root. Secrets and pod
    /// volumes do not get them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 262_144))]
    #[x_kube(validation = Rule::new("!self.contains('PRIVATE KEY')").message("must hold no private key"))]
    pub additional_roots: Option<String>,
}

// Unset fields serialise as null, so that the whole status is a merge patch that also clears them.
/// The CA behind the issuer.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterIssuerStatus {
    /// `Ready` says whether the issuer can sign. `CABundleValid` is there, and false, while `caBundle` is wrong.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,

    /// The signing CA's subject key identifier.
    #[serde(rename = "issuerKeyID")]
    pub issuer_key_id: Option<String>,

    /// The signing CA and any further intermediates, as PEM.
    pub ca_certificate: Option<String>,

    /// The root that clients should trust, as PEM. There are several during a rotation.
    pub root_certificate: Option<String>,

    /// The earliest end of any certificate in the chain.
    pub ca_not_after: Option<Time>,

    /// The profiles on offer, by name.
    pub profiles: Option<Vec<ProfileStatus>>,

    /// Present while the CA is being replaced.
    pub rotation: Option<Rotation>,
}

/// A profile on offer.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct ProfileStatus {
    /// What a Certificate puts in `spec.profile`.
    pub name: String,

    /// The longest lifetime.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub expiry: String,

    /// How far in the past certificates start, to allow for slow clocks.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub backdate: String,

    /// What certificates may be used for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub usages: Vec<String>,
}
