//! What the ledger keeps of a CA: enough to know it again, and to publish its root after its files have gone.

use jiff::Timestamp;
use pki::Certificate;
use serde::{Deserialize, Serialize};

use crate::ca::Ca;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Known {
    #[serde(rename = "keyID")]
    pub(super) key_id: String,
    pub(super) root: Root,
}

/// Stored as PEM.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Root(Certificate);

impl Known {
    pub(super) fn of(ca: &Ca) -> Self {
        Self { key_id: ca.chain.key_id().to_owned(), root: Root(ca.chain.root().clone()) }
    }

    /// A certificate that is renewed on the same key and subject is the same CA.
    pub(super) fn is(&self, ca: &Ca) -> bool {
        self.key_id == ca.chain.key_id() && self.root.is_of(ca)
    }
}

impl Root {
    pub(super) fn is(&self, other: &Self) -> bool {
        self.0.is_same_ca(&other.0)
    }

    pub(super) fn is_of(&self, ca: &Ca) -> bool {
        self.0.is_same_ca(ca.chain.root())
    }

    pub(super) fn not_after(&self) -> Timestamp {
        self.0.not_after()
    }
}

impl TryFrom<String> for Root {
    type Error = pki::Error;

    fn try_from(pem: String) -> Result<Self, pki::Error> {
        Certificate::from_pem(pem.as_bytes()).map(Self)
    }
}

impl From<Root> for String {
    fn from(root: Root) -> Self {
        root.0.to_pem()
    }
}

/// Each root once, since a ClusterTrustBundle refuses a repeat.
pub(super) fn pem<'a>(roots: impl Iterator<Item = &'a Root>) -> String {
    let mut distinct: Vec<&Root> = Vec::new();
    for root in roots {
        if !distinct.contains(&root) {
            distinct.push(root);
        }
    }
    distinct.into_iter().map(|root| root.0.to_pem()).collect()
}
