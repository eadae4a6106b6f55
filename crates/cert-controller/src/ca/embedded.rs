//! The CA that needs no configuration: a root and an intermediate, kept in one Secret.
//!
//! A new CA silently breaks every client that trusts the old one. So the Secret is never replaced, and
//! is created only where nothing shows that a CA was here before.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use api::kubeca::{ClusterIssuer, keys};
use common::metadata::annotation;
use common::secret::{self, Edit};
use common::{ApiError, Attempt, Key, Object, Selection};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use kube::{Client, ResourceExt};
use pki::{Certificate, Chain, KeyKind, PrivateKey, Role, Template, Usages};
use tracing::info;

use super::{Authority, Ca, CaKey, Fields, Profile};

pub(super) const LABEL: &str = "kubeca.svc";
const ROOT_CERTIFICATE: &str = "root.crt";
const ROOT_KEY: &str = "root.key";
const INTERMEDIATE_CERTIFICATE: &str = "intermediate.crt";
const INTERMEDIATE_KEY: &str = "intermediate.key";

const ROOT_YEARS: i64 = 20;
const INTERMEDIATE_YEARS: i64 = 5;
/// Longer than any profile's, so that no leaf starts before its CA.
const BACKDATE: SignedDuration = SignedDuration::from_hours(1);

/// Why there is no CA to sign with.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(
        "the CA Secret {secret} is missing, but {trace} shows that there was a CA; restore the Secret from a \
         backup, give --ca-cfg if that CA was configured, or start with --new-ca to have every client trust a new one"
    )]
    Lost { secret: Key, trace: String },
    #[error(
        "the CA Secret {secret} is damaged ({cause:#}); restore it from a backup, or delete it and start with --new-ca"
    )]
    Damaged { secret: Key, cause: anyhow::Error },
    #[error(
        "the CA Secret {0} is missing, and with --enable-operator=false nothing would show that there was a CA; \
         restore the Secret, or start once with --new-ca"
    )]
    Untraceable(Key),
    #[error("cannot generate a CA: {0}")]
    Generate(#[from] pki::Error),
    #[error(transparent)]
    Api(#[from] ApiError),
}

/// The CA in the Secret, or `None` if there is no Secret.
pub(crate) async fn load(client: &Client, key: &Key) -> Result<Option<Authority>, Error> {
    Object::read(client, key).await?.map(|secret| open(&secret, key)).transpose()
}

/// The CA in the Secret, which is created first if that is safe or `new_ca` insists.
pub(crate) async fn load_or_create(
    client: &Client,
    key: &Key,
    new_ca: bool,
    leaves_traces: bool,
    now: Timestamp,
) -> Result<Authority, Error> {
    loop {
        if let Some(authority) = load(client, key).await? {
            return Ok(authority);
        }
        if !new_ca && !leaves_traces {
            return Err(Error::Untraceable(key.clone()));
        }
        if !new_ca && let Some(trace) = trace_of_earlier_ca(client).await? {
            return Err(Error::Lost { secret: key.clone(), trace });
        }
        match secret::create(client, key, "Opaque", &generate(now)?).await {
            // Another replica was first, and its CA is the one.
            Err(error) if error.is_conflict() => {}
            created => {
                let authority = open(&created?, key)?;
                info!(secret = %key, "created a new CA; back this Secret up");
                return Ok(authority);
            }
        }
    }
}

async fn trace_of_earlier_ca(client: &Client) -> Result<Option<String>, ApiError> {
    let issuers = Object::<ClusterIssuer>::api(client, "").list(&ListParams::default()).await;
    let mut issuers = issuers.attempt("list", "ClusterIssuers")?.into_iter();
    if let Some(issuer) = issuers.find(|issuer| issuer.status["issuerKeyID"].is_string()) {
        return Ok(Some(format!("the status of ClusterIssuer {}", issuer.name_any())));
    }
    let secrets = Object::<PartialObjectMeta<Secret>>::api(client, "");
    let managed = Selection { labels: format!("{}=true", keys::MANAGED), ..Selection::default() };
    let traces = common::list(&secrets, &managed, |secret| {
        annotation(&secret.metadata, keys::SERIAL).map(|_| format!("Secret {}", Key::of(&secret.metadata)))
    });
    Ok(traces.await?.into_iter().flatten().next())
}

fn generate(now: Timestamp) -> Result<Edit, pki::Error> {
    let (root_key, key) = (PrivateKey::generate(KeyKind::P256)?, PrivateKey::generate(KeyKind::P256)?);
    // Subjects differ from cluster to cluster, so that several such roots can share a bundle.
    let tag = pki::hex(&pki::sha256(now.to_string().as_bytes())[..4]);
    let template = |tier: &str, years: i64, path_length: Option<u32>| Template {
        common_name: Some(format!("kubetrust {tier} CA {tag}")),
        usages: Usages::CA,
        role: Role::Ca { path_length },
        not_before: now - BACKDATE,
        not_after: now + SignedDuration::from_hours(years * 365 * 24 + years * 6),
        ..Template::default()
    };
    let root = template("root", ROOT_YEARS, None).self_sign(&root_key)?;
    let chain = Chain::build(root.clone(), &[], &[])?;
    let unsigned = template("issuing", INTERMEDIATE_YEARS, Some(0)).prepare(key.public(), &chain)?;
    let signature = root_key.sign(&unsigned.digest())?;

    let mut edit = Edit::default();
    edit.set_file(ROOT_CERTIFICATE, root.to_pem());
    edit.set_file(ROOT_KEY, root_key.to_pem()?);
    edit.set_file(INTERMEDIATE_CERTIFICATE, unsigned.finish(&signature)?.to_pem());
    edit.set_file(INTERMEDIATE_KEY, key.to_pem()?);
    Ok(edit)
}

/// Signing does not need the root's key, so it may have been moved to safer storage.
fn open(secret: &Object<Secret>, key: &Key) -> Result<Authority, Error> {
    let open = || -> Result<Authority> {
        let file = |name: &str| secret::file(secret, name).with_context(|| format!("it has no {name}"));
        let root = Certificate::from_pem(&file(ROOT_CERTIFICATE)?).context(ROOT_CERTIFICATE)?;
        let signer =
            Certificate::from_pem(&file(INTERMEDIATE_CERTIFICATE)?).context(INTERMEDIATE_CERTIFICATE)?;
        let key = PrivateKey::from_pem(&file(INTERMEDIATE_KEY)?).context(INTERMEDIATE_KEY)?;
        let chain = Chain::build(signer, &[], &[root]).context(INTERMEDIATE_CERTIFICATE)?;
        let mut ca = Ca::new(LABEL, chain, CaKey::Local(key)).context(INTERMEDIATE_KEY)?;
        profiles()?.into_iter().for_each(|profile| ca.serve(Arc::new(profile)));
        Ok(Authority::from([(LABEL.to_owned(), Arc::new(ca))]))
    };
    open().map_err(|cause| Error::Damaged { secret: key.clone(), cause })
}

pub(super) fn profiles() -> Result<Vec<Profile>> {
    let dns = Fields { dns: true, ..Fields::default() };
    let uri = Fields { uri: true, ..Fields::default() };
    let all = Fields { ip: true, uri: true, ..dns };
    let (server, client) = ("server auth", "client auth");
    let table: [(&str, i64, i64, &[&str], Fields); 7] = [
        ("peer", 8760, 30, &[server, client], all),
        ("server", 8760, 30, &[server], all),
        ("client", 8760, 30, &[client], uri),
        ("peer-24h", 24, 5, &[server, client], all),
        ("server-24h", 24, 5, &[server], all),
        ("client-24h", 24, 5, &[client], uri),
        ("webhook", 168, 5, &[server], dns),
    ];
    let profile = |(name, hours, backdate_minutes, purposes, fields): (&str, i64, i64, &[&str], Fields)| {
        let usages = ["signing", "key encipherment"].iter().chain(purposes).map(|usage| (*usage).to_owned());
        let (expiry, backdate) =
            (SignedDuration::from_hours(hours), SignedDuration::from_mins(backdate_minutes));
        let profile =
            Profile::new(name, expiry, backdate, usages.collect()).map_err(|usage| anyhow!(usage))?;
        Ok(Profile { fields: Some(fields), ..profile })
    };
    table.into_iter().map(profile).collect()
}

#[cfg(test)]
pub(crate) fn for_tests(now: Timestamp) -> Authority {
    open(&crate::testing::object(generate(now).unwrap().to_json()), &Key::new("ns", "ca")).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_new_ca_lasts_five_years_under_a_root_of_twenty() {
        let ca = &for_tests(at("12:00:00"))[LABEL];
        let root = Certificate::from_pem(ca.chain.root_pem().as_bytes()).unwrap();
        assert_eq!(ca.chain.not_after().strftime("%Y-%m").to_string(), "2035-06");
        assert_eq!(root.not_after().strftime("%Y-%m").to_string(), "2050-06");
        assert_eq!(ca.chain.signer().role(), Role::Ca { path_length: Some(0) });
        let names: Vec<_> = ca.profiles.keys().collect();
        assert_eq!(names, ["client", "client-24h", "peer", "peer-24h", "server", "server-24h", "webhook"]);
    }

    #[test]
    fn damage_is_reported_with_its_file() {
        let (ours, other) = (generate(at("12:00:00")).unwrap().data, generate(at("13:00:00")).unwrap().data);
        for (file, content, cause) in [
            (ROOT_KEY, None, None),
            (ROOT_CERTIFICATE, None, Some("it has no root.crt")),
            (ROOT_CERTIFICATE, other.get(ROOT_CERTIFICATE), Some("intermediate.crt: certificate")),
            (
                INTERMEDIATE_KEY,
                other.get(INTERMEDIATE_KEY),
                Some("intermediate.key: the key does not belong"),
            ),
            (INTERMEDIATE_KEY, ours.get(ROOT_CERTIFICATE), Some("intermediate.key: no PEM block")),
        ] {
            let mut data = ours.clone();
            data.remove(file);
            data.extend(content.map(|content| (file.to_owned(), content.clone())));
            let error =
                open(&crate::testing::object(serde_json::json!({ "data": data })), &Key::new("ns", "ca"))
                    .err();
            match (error.map(|error| error.to_string()), cause) {
                (Some(error), Some(cause)) => assert!(error.contains(cause), "{error}"),
                (error, cause) => assert_eq!(error.as_deref(), cause, "{file}"),
            }
        }
    }
}
