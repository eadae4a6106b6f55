//! keyvault-ingress, a stand-in for the parts of Azure that it calls, and the objects that it reads.
//!
//! Tests that share a control plane each start an [`Operator`] for classes of their own.

mod azure;
mod content;
mod listener;
mod objects;
mod operator;
mod token;
mod vault;

use anyhow::Result;

pub use self::azure::{Azure, Reply, Request};
pub use self::content::{Content, Issued, Part};
pub use self::objects::{
    account, as_restored, event_on, events_on, gateway, gateways, ingress, listener, provider_classes,
};
pub use self::operator::{Launch, Operator};
pub use self::token::assertion;
use crate::ControlPlane;

/// The only tenant that the stand-in knows.
pub const TENANT: &str = "7e57ab1e-0000-4000-8000-000000000001";
/// What follows a stand-in vault's name in its host name.
pub const SUFFIX: &str = "vault.azure.test";
/// The stand-in token server's host name.
pub const AUTHORITY: &str = "login.azure.test";

/// The annotation, or listener option, that names the certificate.
pub const URI_KEY: &str = "kubernetes.azure.com/tls-cert-keyvault-uri";
/// The annotation, or listener option, that names the ServiceAccount.
pub const ACCOUNT_KEY: &str = "kubernetes.azure.com/tls-cert-service-account";
/// The annotation that hands an Ingress's `spec.tls` to the operator.
pub const MANAGED_KEY: &str = "kubernetes.azure.com/tls-cert-keyvault-managed";

/// A file of grants that lets every namespace read everything as the shared identity.
pub const GRANT_EVERYTHING: &str = "- {namespaces: ['*'], vault: '*', certificates: ['*']}";

/// Schemaless stand-ins for SecretProviderClass, Gateway and NginxIngressController. A test of garbage
/// collection passes them in [`Options::crds`](crate::Options::crds).
pub const CRDS: &str = include_str!("../../manifests/keyvault-crds.yaml");

/// Adds [`CRDS`] to a running control plane.
pub async fn install_crds(plane: &ControlPlane) -> Result<()> {
    plane.apply(CRDS).await.map(drop)
}

/// The URI of a certificate's current version.
pub fn uri(vault: &str, name: &str) -> String {
    format!("https://{vault}.{SUFFIX}/certificates/{name}")
}

/// How a ServiceAccount's tokens name it.
pub fn subject(namespace: &str, account: &str) -> String {
    format!("system:serviceaccount:{namespace}:{account}")
}
