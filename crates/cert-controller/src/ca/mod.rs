//! The CAs that this process can sign with.

pub(crate) mod config;
pub(crate) mod embedded;
mod profile;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use pki::{Certificate, Chain, Copied, Digest, Links, PrivateKey, PublicKey, Template};

pub(crate) use self::profile::{Fields, NameRule, Profile};

/// In one certificate. Public CAs stop at 100, and TLS stacks at about 100 kB of certificates.
pub(crate) const MAX_NAMES: usize = 1000;

/// The CAs, by the label that a ClusterIssuer names.
pub(crate) type Authority = BTreeMap<String, Arc<Ca>>;

/// Where a CA's key lives. A key gets only a digest and may take its time, as one in an HSM or KMS needs.
#[derive(Debug)]
pub(crate) enum CaKey {
    /// In this process.
    Local(PrivateKey),
}

impl CaKey {
    fn public(&self) -> &PublicKey {
        match self {
            Self::Local(key) => key.public(),
        }
    }

    async fn sign(&self, digest: &Digest) -> Result<Vec<u8>, pki::Error> {
        match self {
            Self::Local(key) => key.sign(digest),
        }
    }
}

/// One signing CA and the profiles that it serves.
#[derive(Debug)]
pub(crate) struct Ca {
    pub(crate) label: String,
    pub(crate) chain: Chain,
    pub(crate) profiles: BTreeMap<String, Arc<Profile>>,
    pub(crate) links: Links,
    /// Whether a request's extensions that a profile does not allow are left out, rather than refused.
    pub(crate) omits_extensions: bool,
    key: CaKey,
}

impl Ca {
    /// A CA that serves no profile yet.
    pub(crate) fn new(label: &str, chain: Chain, key: CaKey) -> Result<Self> {
        ensure!(
            key.public().is(chain.signer().public_key()),
            "the key does not belong to the CA's certificate"
        );
        let (label, profiles, links) = (label.to_owned(), BTreeMap::new(), Links::default());
        Ok(Self { label, chain, profiles, links, omits_extensions: false, key })
    }

    pub(crate) fn serve(&mut self, profile: Arc<Profile>) {
        self.profiles.insert(profile.name.clone(), profile);
    }

    /// Signs a certificate for `key`, and verifies the result against the chain.
    pub(crate) async fn sign(&self, template: &Template, key: &PublicKey) -> Result<Certificate, pki::Error> {
        self.sign_with(template, key, &Copied::default()).await
    }

    /// The same, with parts of a request in it.
    pub(crate) async fn sign_with(
        &self,
        template: &Template,
        key: &PublicKey,
        copied: &Copied,
    ) -> Result<Certificate, pki::Error> {
        let unsigned = template.prepare_with(key, &self.chain, copied)?;
        let signature = self.key.sign(&unsigned.digest()).await?;
        unsigned.finish(&signature)
    }
}
