//! Fixtures for unit tests.

use jiff::Timestamp;
use pki::{Chain, KeyKind, Name, PrivateKey, Role, Template, Usages};

use crate::attributes::Raw;

/// A time on the day that all tests share.
pub(crate) fn at(time: &str) -> Timestamp {
    format!("2030-06-15T{time}Z").parse().unwrap()
}

/// Attributes that are right, until `changes` are made.
pub(crate) fn raw(changes: &[(&str, &str)]) -> Raw {
    let base = [("signerName", "kubeca.svc/peer"), ("credentialBundlePath", "creds.pem")];
    base.iter().chain(changes).map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
}

pub(crate) fn key() -> PrivateKey {
    PrivateKey::generate(KeyKind::P256).unwrap()
}

/// As PEM, from a CA of its own.
pub(crate) fn certificate_for(subject: &PrivateKey, not_before: Timestamp, not_after: Timestamp) -> String {
    leaf_and_root(subject, not_before, not_after).0
}

/// The same, and that CA's root.
pub(crate) fn leaf_and_root(
    subject: &PrivateKey,
    not_before: Timestamp,
    not_after: Timestamp,
) -> (String, String) {
    let (ca_key, role) = (key(), Role::Ca { path_length: None });
    let root = Template { common_name: Some("root".into()), usages: Usages::CA, role, ..Template::default() };
    let chain = Chain::build(root.self_sign(&ca_key).unwrap(), &[], &[]).unwrap();
    let names = [Name::Dns("web".into())].into_iter().collect();
    let leaf = Template { names, not_before, not_after, ..Template::default() };
    let unsigned = leaf.prepare(subject.public(), &chain).unwrap();
    let signature = ca_key.sign(&unsigned.digest()).unwrap();
    (unsigned.finish(&signature).unwrap().to_pem(), chain.root_pem().to_owned())
}
