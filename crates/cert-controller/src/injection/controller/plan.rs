//! Decides what one Pod's Certificate needs. No client, clock or randomness.

use std::sync::Arc;

use api::kubeca::{CertificateSpec, keys};
use common::Key;
use common::metadata::refers_to;
use jiff::Timestamp;
use k8s_openapi::api::core::v1;

use super::names;
use super::pod::{Pod, Wish};
use crate::ca::Authority;
use crate::certificate::Declared;
use crate::cluster::{Namespace, Service};
use crate::issuer::Issuer;

/// All that the decision depends on.
pub(super) struct Observed<'a> {
    pub(super) key: &'a Key,
    pub(super) pod: Arc<Pod>,
    /// The Certificate that has the name which the Pod's should have.
    pub(super) certificate: Option<Arc<Declared>>,
    pub(super) issuer: Option<Arc<Issuer>>,
    pub(super) namespace: Arc<Namespace>,
    /// Those whose selector matches the Pod.
    pub(super) services: Vec<(Key, Arc<Service>)>,
    pub(super) trust_domains: Vec<String>,
    pub(super) authority: Arc<Authority>,
    pub(super) cluster_domain: &'a str,
    pub(super) now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub(super) enum Plan {
    Keep,
    Create(Key, Box<CertificateSpec>),
    /// Replace the spec of the Certificate at this version.
    Update(Key, Box<CertificateSpec>, String),
    Refuse(String),
    /// The name is still taken by the Certificate of an earlier Pod of this name.
    Wait(String),
}

pub(super) fn plan(seen: &Observed<'_>) -> Plan {
    match (&seen.pod.wish, &seen.certificate) {
        _ if seen.pod.is_deleting => Plan::Keep,
        (_, None) if seen.pod.is_finished => Plan::Keep,
        (Err(why), _) => Plan::Refuse(why.clone()),
        (Ok(wish), None) => create(seen, wish),
        (Ok(_), Some(declared)) if declared.identity.deleting => Plan::Keep,
        (Ok(wish), Some(declared)) if seen.pod.controls(declared) => update(seen, wish, declared),
        (Ok(_), Some(_)) if seen.pod.is_finished => Plan::Keep,
        (Ok(wish), Some(declared)) => {
            let name = wish.certificate.name();
            if declared.controller.as_ref().is_some_and(|owner| refers_to::<v1::Pod>(owner, seen.key.name()))
            {
                return Plan::Wait(format!(
                    "Certificate {name} belongs to an earlier Pod of this name, and has yet to go"
                ));
            }
            Plan::Refuse(format!(
                "Certificate {name} is not this Pod's; delete it, or choose another {}",
                keys::SECRET_NAME
            ))
        }
    }
}

fn create(seen: &Observed<'_>, wish: &Wish) -> Plan {
    let names = names::allowed(seen, wish).unwrap_or_else(|| names::unjudged(seen, wish));
    if names.as_slice().is_empty() {
        return no_name(seen, wish);
    }
    Plan::Create(wish.certificate.clone(), wish.spec(&names).into())
}

fn update(seen: &Observed<'_>, wish: &Wish, declared: &Declared) -> Plan {
    let key = &wish.certificate;
    if declared.spec.secret_name.as_ref().is_some_and(|name| *name != wish.secret) {
        return Plan::Refuse(format!(
            "Certificate {} is for another Secret than {}; delete it",
            key.name(),
            wish.secret
        ));
    }
    // While the issuer would sign nothing, the names stay as they are, and the Certificate says why.
    let Some(names) = names::allowed(seen, wish) else { return Plan::Keep };
    match wish.spec(&names) {
        _ if names.as_slice().is_empty() && seen.pod.is_finished => Plan::Keep,
        _ if names.as_slice().is_empty() => no_name(seen, wish),
        spec if spec == declared.spec => Plan::Keep,
        spec => Plan::Update(key.clone(), spec.into(), declared.identity.version.clone()),
    }
}

fn no_name(seen: &Observed<'_>, wish: &Wish) -> Plan {
    let issuer = &wish.issuer;
    Plan::Refuse(match seen.issuer {
        None => format!(
            "{}: ClusterIssuer {issuer} does not exist; `kubectl get cissuer` lists them",
            keys::ISSUER
        ),
        Some(_) => format!(
            "the Pod has no name that ClusterIssuer {issuer} allows, and gets no address before its Secret exists; \
             select it with a Service, set {}, or give the issuer a spiffe.trustDomain",
            keys::SAN
        ),
    })
}
