//! The CAs that this process can sign with.

pub(crate) mod config;
pub(crate) mod embedded;
mod key;
mod profile;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use api::kubeca::Rotation;
use pki::{Certificate, Chain, Copied, Links, PublicKey, Template};
use tokio::sync::watch;

pub(crate) use self::key::CaKey;
pub(crate) use self::profile::{Fields, NameRule, Profile};

/// In one certificate. Public CAs stop at 100, and TLS stacks at about 100 kB of certificates.
pub(crate) const MAX_NAMES: usize = 1000;

/// The CAs, by the label that a ClusterIssuer names.
pub(crate) type Authority = BTreeMap<String, Arc<Ca>>;

/// The CAs as they change.
pub(crate) type Authorities = watch::Receiver<Arc<Authority>>;

/// The CAs that files or the embedded CA's Secret offer, by label.
pub(crate) type Lineup = BTreeMap<String, Candidates>;

#[derive(Clone, Debug)]
pub(crate) struct Candidates {
    pub(crate) current: Ca,
    /// Its successor, with the same label and profiles.
    pub(crate) next: Option<Ca>,
}

/// One signing CA and the profiles that it serves.
#[derive(Clone, Debug)]
pub(crate) struct Ca {
    pub(crate) label: String,
    pub(crate) chain: Chain,
    /// What clients must trust, as PEM: the chain's root, and others during a rotation.
    pub(crate) roots: String,
    pub(crate) rotation: Option<Rotation>,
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
        let roots = chain.root_pem().to_owned();
        Ok(Self { label, chain, roots, rotation: None, profiles, links, omits_extensions: false, key })
    }

    pub(crate) fn serve(&mut self, profile: Arc<Profile>) {
        self.profiles.insert(profile.name.clone(), profile);
    }

    /// Whether Secrets and bundles get the same chain and roots from both.
    pub(crate) fn shows_the_same_as(&self, other: &Self) -> bool {
        self.chain.pem() == other.chain.pem() && self.roots == other.roots
    }

    /// Whether no Certificate would notice a change from one to the other. Reloaded profiles count as new.
    pub(crate) fn issues_the_same_as(&self, other: &Self) -> bool {
        self.shows_the_same_as(other)
            && self.profiles.values().map(Arc::as_ptr).eq(other.profiles.values().map(Arc::as_ptr))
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
