//! A Certificate's Secret: what it holds, whether it is ours, and what to write to it.

use std::collections::BTreeMap;

use api::duration;
use api::kubeca::{self, CertificateSpec, keys};
use common::metadata::{self, controller_reference, is_label_key, is_label_value};
use common::secret::{Edit, file};
use common::{Key, Object};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use pki::{Certificate, PrivateKey, sha256};

use super::Declared;
use super::refusal::Refusal;
use super::request::Request;

pub(super) const TYPE: &str = "kubernetes.io/tls";
pub(super) const KEY_FILE: &str = "tls.key";
const CHAIN_FILE: &str = "tls.crt";
pub(super) const ROOT_FILE: &str = "ca.crt";
/// The API server allows an object 256 KiB of annotations, and we add some.
const MAX_TEMPLATE_BYTES: usize = 128 << 10;

type Pairs = BTreeMap<String, String>;

/// What is cached of a Secret. It holds no key, and none of the metadata that others put there.
#[derive(Debug)]
pub(crate) struct Stored {
    pub(crate) version: String,
    /// Its type, unless that is TLS.
    foreign_type: Option<String>,
    immutable: bool,
    owners: Vec<OwnerReference>,
    labels: Pairs,
    annotations: Pairs,
    pub(super) content: Content,
    chain_digest: [u8; 32],
    root_digest: [u8; 32],
}

#[derive(Debug)]
pub(super) enum Content {
    /// The certificate or the key is absent or unreadable.
    Missing,
    /// The key is not the certificate's.
    Mismatched,
    Leaf(Box<Certificate>),
}

impl Stored {
    pub(crate) fn summarise(secret: &Object<Secret>) -> Self {
        let [chain, key, root] =
            [CHAIN_FILE, KEY_FILE, ROOT_FILE].map(|name| file(secret, name).unwrap_or_default());
        let content = match (Certificate::from_pem(&chain), PrivateKey::from_pem(&key)) {
            (Ok(leaf), Ok(key)) if key.public().is(leaf.public_key()) => Content::Leaf(Box::new(leaf)),
            (Ok(_), Ok(_)) => Content::Mismatched,
            _ => Content::Missing,
        };
        let ours = |all: &Pairs, record: &str| -> Pairs {
            let templated: Vec<_> = recorded(secret.annotations(), record).collect();
            let ours = all.iter().filter(|(key, _)| is_reserved(key) || templated.contains(&key.as_str()));
            ours.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        Self {
            version: secret.resource_version().unwrap_or_default(),
            foreign_type: secret.type_.as_str().filter(|kind| *kind != TYPE).map(str::to_owned),
            immutable: secret.immutable == true,
            owners: secret.owner_references().to_vec(),
            labels: ours(secret.labels(), keys::TEMPLATE_LABELS),
            annotations: ours(secret.annotations(), keys::TEMPLATE_ANNOTATIONS),
            content,
            chain_digest: sha256(&chain),
            root_digest: sha256(&root),
        }
    }

    /// One of our own annotations.
    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// The certificate, if its key is there too.
    pub(super) fn leaf(&self) -> Option<&Certificate> {
        if let Content::Leaf(leaf) = &self.content { Some(leaf) } else { None }
    }

    /// Whether its `ca.crt` is exactly `pem`.
    pub(super) fn has_roots(&self, pem: &str) -> bool {
        self.root_digest == sha256(pem.as_bytes())
    }

    /// The other Certificate in its namespace that it says it belongs to.
    pub(super) fn claimant(&self, certificate: &Key) -> Option<Key> {
        let (namespace, name) = self.annotation(keys::CERTIFICATE)?.split_once('/')?;
        (namespace == certificate.namespace() && name != certificate.name())
            .then(|| Key::new(namespace, name))
    }

    /// Checks that `certificate` may write this Secret. `rival` is a [claimant](Self::claimant) that uses it.
    pub(super) fn check_ownership(
        &self,
        certificate: &Key,
        secret: &Key,
        rival: Option<&Key>,
    ) -> Result<(), Refusal> {
        let is_offered =
            [keys::MANAGED, keys::ADOPT].iter().any(|label| metadata::is_marked(&self.labels, label));
        let (problem, remedy) = match (metadata::controller(&self.owners), &self.foreign_type, rival) {
            (Some(owner), ..) if !metadata::refers_to::<kubeca::Certificate>(owner, certificate.name()) => (
                format!("is controlled by {} {} ({})", owner.kind, owner.name, owner.api_version),
                String::new(),
            ),
            (_, Some(kind), _) => (format!("has type {kind}, not {TYPE}"), "delete it, or ".to_owned()),
            _ if self.immutable => ("is immutable".to_owned(), "delete it, or ".to_owned()),
            (None, _, Some(rival)) => (format!("belongs to Certificate {}", rival.name()), String::new()),
            (None, ..) if !is_offered => {
                ("is not ours".to_owned(), format!("label it {}=true, delete it, or ", keys::ADOPT))
            }
            _ => return Ok(()),
        };
        let name = secret.name();
        Err(Refusal::SecretConflict(format!(
            "Secret {name} {problem}; {remedy}recreate this Certificate with another spec.secretName"
        )))
    }
}

/// Checks that the API server will take the template's labels and annotations.
pub(super) fn check_template(spec: &CertificateSpec) -> Result<(), String> {
    let Some(template) = &spec.secret_template else { return Ok(()) };
    let rule = "at most 63 letters and digits, with `-`, `_` or `.` between them";
    let bad_key = |field: &str, key: &str| {
        Err(format!(
            "spec.secretTemplate.{field}: the key {key:?} must be {rule}, after an optional DNS prefix and `/`"
        ))
    };
    for (key, value) in usable(&template.labels) {
        if !is_label_key(key) {
            return bad_key("labels", key);
        } else if !is_label_value(value) {
            return Err(format!("spec.secretTemplate.labels: the value of {key} must be {rule}"));
        }
    }
    if let Some((key, _)) =
        usable(&template.annotations).find(|(key, _)| !is_label_key(&key.to_ascii_lowercase()))
    {
        return bad_key("annotations", key);
    }
    // Each key is stored twice: as itself, and in the record of what came from the template.
    let all = usable(&template.labels).chain(usable(&template.annotations));
    if all.map(|(key, value)| 2 * key.len() + value.len()).sum::<usize>() > MAX_TEMPLATE_BYTES {
        return Err("spec.secretTemplate: must hold less than 128 KiB".to_owned());
    }
    Ok(())
}

/// A Secret as it should be.
pub(super) struct Target<'a> {
    pub(super) certificate: &'a Key,
    pub(super) declared: &'a Declared,
    pub(super) request: &'a Request,
    pub(super) leaf: &'a Certificate,
}

impl Target<'_> {
    /// What differs in `stored`, apart from the key and the history of issuance.
    pub(super) fn mend(&self, stored: Option<&Stored>) -> Edit {
        let (none, template) = (Pairs::new(), self.declared.spec.secret_template.clone().unwrap_or_default());
        let (labels, annotations) =
            stored.map_or((&none, &none), |stored| (&stored.labels, &stored.annotations));
        let mut edit = Edit::default();
        for (record, wanted) in
            [(keys::TEMPLATE_LABELS, &template.labels), (keys::TEMPLATE_ANNOTATIONS, &template.annotations)]
        {
            let changes =
                if record == keys::TEMPLATE_LABELS { &mut edit.labels } else { &mut edit.annotations };
            changes.extend(recorded(annotations, record).map(|key| (key.to_owned(), None)));
            changes.extend(usable(wanted).map(|(key, value)| (key.clone(), Some(value.clone()))));
            let list = usable(wanted).map(|(key, _)| key.as_str()).collect::<Vec<_>>().join(",");
            edit.annotations.insert(record.to_owned(), Some(list).filter(|list| !list.is_empty()));
        }
        edit.labels.insert(keys::MANAGED.to_owned(), Some("true".to_owned()));
        edit.annotations.extend(self.facts().map(|(key, value)| (key.to_owned(), Some(value))));
        edit.labels.retain(|key, value| labels.get(key) != value.as_ref());
        edit.annotations.retain(|key, value| annotations.get(key) != value.as_ref());

        let (owners, uid) = (stored.map_or(&[][..], |stored| &stored.owners), &self.declared.identity.uid);
        if metadata::controller(owners).is_none_or(|owner| owner.uid != *uid) {
            let reference = controller_reference::<kubeca::Certificate>(self.certificate.name(), uid);
            edit.owners = Some(metadata::with_controller(owners, reference));
        }
        let chain = &self.request.ca.chain;
        for (name, digest, pem) in [
            (CHAIN_FILE, stored.map(|stored| stored.chain_digest), self.leaf.to_pem() + chain.pem()),
            (ROOT_FILE, stored.map(|stored| stored.root_digest), self.request.ca.roots.clone()),
        ] {
            if digest != Some(sha256(pem.as_bytes())) {
                edit.set_file(name, pem);
            }
        }
        edit
    }

    /// What stores a new leaf and its key over `stored`.
    pub(super) fn fill(
        &self,
        stored: Option<&Stored>,
        key_pem: &str,
        issued_at: Timestamp,
        revision: i64,
    ) -> Edit {
        let mut edit = self.mend(stored);
        edit.set_file(KEY_FILE, key_pem);
        edit.annotations.extend([
            (keys::ISSUED_AT.to_owned(), Some(format!("{issued_at:.0}"))),
            (keys::REVISION.to_owned(), Some(revision.to_string())),
            (keys::RENEW_REQUESTED.to_owned(), self.declared.renew_request.clone()),
        ]);
        edit
    }

    fn facts(&self) -> [(&'static str, String); 7] {
        [
            (keys::CERTIFICATE, self.certificate.to_string()),
            (keys::ISSUER, self.request.issuer.clone()),
            (keys::PROFILE, self.request.profile.name.clone()),
            (keys::DURATION, duration::format(self.request.lifetime)),
            (keys::SERIAL, self.leaf.serial_text()),
            (keys::NOT_BEFORE, self.leaf.not_before().to_string()),
            (keys::NOT_AFTER, self.leaf.not_after().to_string()),
        ]
    }
}

fn is_reserved(key: &str) -> bool {
    key.starts_with(keys::PREFIX) || [keys::TEMPLATE_LABELS, keys::TEMPLATE_ANNOTATIONS].contains(&key)
}

fn usable(template: &Pairs) -> impl Iterator<Item = (&String, &String)> {
    template.iter().filter(|(key, _)| !is_reserved(key))
}

/// The keys that a template once put on a Secret, which are ours to remove.
fn recorded<'a>(annotations: &'a Pairs, record: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    annotations.get(record).into_iter().flat_map(|list| list.split(',')).filter(|key| !is_reserved(key))
}
