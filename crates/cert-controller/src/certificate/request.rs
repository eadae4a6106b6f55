//! Works out the certificate that a Certificate asks for, and whether it may have it.

use std::sync::Arc;

use api::duration;
use api::kubeca::{CertificateSpec, KeyAlgorithm, RotationPolicy};
use common::Key;
use jiff::{SignedDuration, Timestamp};
use pki::{KeyKind, Name, Names};

use super::plan::Observed;
use super::refusal::Refusal;
use super::{given, secret};
use crate::ca::{Ca, MAX_NAMES, Profile};
use crate::issuer::Offer;
use crate::issuer::policy::Requester;

/// Any less could end before it has been renewed, since the start is floored to the minute.
const SHORTEST_USABLE_LIFETIME: SignedDuration = SignedDuration::from_mins(2);

/// A certificate that policy allows.
#[derive(Debug)]
pub(super) struct Request {
    /// The ClusterIssuer's name.
    pub(super) issuer: String,
    pub(super) ca: Arc<Ca>,
    pub(super) profile: Arc<Profile>,
    pub(super) common_name: Option<String>,
    pub(super) names: Names,
    /// From the backdated start, and before it is clipped to the CA's.
    pub(super) lifetime: SignedDuration,
    pub(super) renew_before: Option<SignedDuration>,
    pub(super) key_kind: KeyKind,
    pub(super) keeps_key: bool,
}

pub(super) fn resolve(seen: &Observed<'_>, now: Timestamp) -> Result<Request, Refusal> {
    let spec = &seen.declared.spec;
    secret::check_template(spec).map_err(Refusal::PolicyViolation)?;
    let name = &spec.issuer_ref.name;
    let issuer = seen.issuer.as_ref().ok_or_else(|| {
        Refusal::IssuerNotReady(format!("ClusterIssuer {name:?} does not exist; set spec.issuerRef.name to one that `kubectl get cissuer` lists"))
    })?;
    let offer = issuer.offer(&seen.authority, now);
    let offer =
        offer.map_err(|why| Refusal::IssuerNotReady(format!("ClusterIssuer {name} is not ready: {why}")))?;
    under(&offer, seen).map_err(Refusal::PolicyViolation)
}

fn under(offer: &Offer<'_>, seen: &Observed<'_>) -> Result<Request, String> {
    let spec = &seen.declared.spec;
    let profile = profile(offer, seen.declared.profile(Some(offer.spec)))?;
    let (common_name, names) = (common_name(spec)?, names(seen)?);
    profile.check_kinds(&names)?;
    let requester = Requester {
        object: seen.key,
        account: seen.account.as_deref(),
        namespace_labels: &seen.namespace.labels,
        cluster_domain: seen.cluster_domain,
        trust_domains: &seen.trust_domains,
    };
    offer.policy.check(&requester, common_name, &names).map_err(|violation| violation.to_string())?;

    let longest = offer.longest_lifetime(&profile);
    let lifetime =
        read_duration("duration", spec.duration.as_deref())?.map_or(longest, |asked| asked.min(longest));
    if lifetime - profile.backdate < SHORTEST_USABLE_LIFETIME {
        let [lifetime, least] = [lifetime, profile.backdate + SHORTEST_USABLE_LIFETIME].map(duration::format);
        return Err(format!(
            "spec.duration: a lifetime of {lifetime} is too short; with the backdating of profile {}, it, the \
             profile's expiry and the issuer's maxDuration must each be at least {least}",
            profile.name
        ));
    }
    let key = spec.private_key.unwrap_or_default();
    Ok(Request {
        issuer: spec.issuer_ref.name.clone(),
        ca: offer.ca.clone(),
        profile,
        common_name: common_name.map(str::to_owned),
        names,
        lifetime,
        renew_before: read_duration("renewBefore", spec.renew_before.as_deref())?,
        key_kind: key_kind(key.algorithm, key.size)?,
        keeps_key: key.rotation_policy == RotationPolicy::Never,
    })
}

fn profile(offer: &Offer<'_>, name: Option<&str>) -> Result<Arc<Profile>, String> {
    offer.profiles().find(|profile| Some(profile.name.as_str()) == name).cloned().ok_or_else(|| {
        let offered = offer.profiles().map(|profile| profile.name.as_str()).collect::<Vec<_>>().join(", ");
        match name {
            Some(name) => {
                format!("spec.profile: the issuer offers no profile {name:?}; choose from [{offered}]")
            }
            None => format!(
                "spec.profile: required, as the issuer has no defaultProfile; choose from [{offered}]"
            ),
        }
    })
}

fn common_name(spec: &CertificateSpec) -> Result<Option<&str>, String> {
    match given(spec.common_name.as_deref()) {
        // Some verifiers stop reading at a NUL.
        Some(name) if name.chars().count() > 64 || name.chars().any(char::is_control) => {
            Err("spec.commonName: must have at most 64 characters, and no control characters".to_owned())
        }
        name => Ok(name),
    }
}

/// Every name from every field. Its content decides its kind, whichever field held it.
fn names(seen: &Observed<'_>) -> Result<Names, String> {
    let spec = &seen.declared.spec;
    let from_services = service_names(seen)?;
    let fields = [
        ("dnsNames", &spec.dns_names),
        ("ipAddresses", &spec.ip_addresses),
        ("uris", &spec.uris),
        ("emailAddresses", &spec.email_addresses),
        ("kubernetesNames.services", &from_services),
    ];
    match fields.iter().map(|(_, texts)| texts.len()).sum() {
        0 => {
            return Err(
                "spec: give a name in dnsNames, ipAddresses, uris, emailAddresses or kubernetesNames"
                    .to_owned(),
            );
        }
        1..=MAX_NAMES => {}
        count => {
            return Err(format!(
                "spec: {count} names are more than the {MAX_NAMES} allowed; split the Certificate"
            ));
        }
    }
    let texts = fields.into_iter().flat_map(|(field, texts)| texts.iter().map(move |text| (field, text)));
    texts.map(|(field, text)| Name::parse(text).map_err(|error| format!("spec.{field}: {error}"))).collect()
}

fn service_names(seen: &Observed<'_>) -> Result<Vec<String>, String> {
    let Some(wanted) = &seen.declared.spec.kubernetes_names else { return Ok(Vec::new()) };
    let (namespace, mut names) = (seen.key.namespace(), Vec::new());
    for name in &wanted.services {
        let service = seen.services.get(&Key::new(namespace, name)).ok_or_else(|| {
            format!("ServiceNotFound: there is no Service {namespace}/{name}; create it, or remove it from spec.kubernetesNames.services")
        })?;
        names.push(format!("{name}.{namespace}.svc.{}", seen.cluster_domain));
        if wanted.include_unqualified {
            names.push(format!("{name}.{namespace}.svc"));
        }
        if wanted.include_cluster_ip {
            names.extend_from_slice(&service.cluster_ips);
        }
    }
    Ok(names)
}

/// The CRD checks these too, but an object may have been stored under a laxer one.
fn read_duration(field: &str, text: Option<&str>) -> Result<Option<SignedDuration>, String> {
    match text.map(duration::parse).transpose() {
        Ok(Some(duration)) if !duration.is_positive() => {
            Err(format!("spec.{field}: must be longer than zero"))
        }
        outcome => outcome.map_err(|error| format!("spec.{field}: {error}")),
    }
}

fn key_kind(algorithm: KeyAlgorithm, size: Option<i64>) -> Result<KeyKind, String> {
    match (algorithm, size.unwrap_or(0)) {
        (KeyAlgorithm::Ecdsa, 0 | 256) => Ok(KeyKind::P256),
        (KeyAlgorithm::Ecdsa, 384) => Ok(KeyKind::P384),
        (KeyAlgorithm::Ecdsa, 521) => Ok(KeyKind::P521),
        (KeyAlgorithm::Rsa, 0 | 2048) => Ok(KeyKind::Rsa(2048)),
        (KeyAlgorithm::Rsa, 3072) => Ok(KeyKind::Rsa(3072)),
        (KeyAlgorithm::Rsa, 4096) => Ok(KeyKind::Rsa(4096)),
        _ => Err("spec.privateKey.size: must be 256, 384 or 521 for ECDSA, and 2048, 3072 or 4096 for RSA"
            .to_owned()),
    }
}
