//! `kubeca.effectivesecurity/v1alpha1`: Certificates, ClusterIssuers and the keys on what they own.

#![allow(unreachable_pub, reason = "the KubeSchema derive makes a private copy of each public struct")]
#![allow(clippy::duplicated_attributes, reason = "several printer columns have the same type")]

mod certificate;
mod cluster_issuer;
pub mod keys;
mod rotation;
mod rules;

pub use certificate::{
    Certificate, CertificateSpec, CertificateStatus, IssuerRef, KeyAlgorithm, KubernetesNames, PrivateKey,
    RotationPolicy, SecretTemplate,
};
pub use cluster_issuer::{
    CaBundle, ClusterIssuer, ClusterIssuerSpec, ClusterIssuerStatus, Policy, ProfileStatus, Spiffe,
};
pub use rotation::{Rotation, RotationPhase};

/// The API group.
pub const GROUP: &str = "kubeca.effectivesecurity";
/// The condition that both kinds have.
pub const READY: &str = "Ready";
/// The condition of a Certificate that says whether a new certificate is on its way.
pub const ISSUING: &str = "Issuing";
