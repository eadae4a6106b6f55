//! The path from a signing CA up to its root.

use jiff::Timestamp;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Public};
use openssl::sign::Verifier;
use openssl::stack::Stack;
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509StoreContext};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::certificate::describe;
use crate::{Certificate, Error, Hash, KeyKind, Role};

/// Far more than any real hierarchy has. It also ends a walk round CAs that sign each other.
const MAX_LENGTH: usize = 10;

/// A signing CA, the intermediates above it, and the root.
#[derive(Clone, Debug)]
pub struct Chain {
    /// The signer first and the root last; one certificate if the root signs directly.
    path: Vec<Certificate>,
    key: PKey<Public>,
    pub(crate) key_kind: KeyKind,
    key_id: String,
    pem: String,
    root_pem: String,
}

impl Chain {
    /// Finds the path from `signer` to a certificate that is self-signed or among `roots`.
    ///
    /// Bundles may be in any order and hold strangers. Of several possible parents the one that ends
    /// last wins, so that a renewed CA can lie beside its predecessor. Expiry is no error here, since it
    /// depends on the time: see [`Chain::not_after`].
    pub fn build(
        signer: Certificate,
        intermediates: &[Certificate],
        roots: &[Certificate],
    ) -> Result<Self, Error> {
        let key_kind = signer.public_key().ca_kind()?;
        let key = PKey::public_key_from_der(&signer.public_key().0)?;
        let key_id = crate::hex(&signer.key_id());
        let mut path = Vec::new();
        let mut current = signer;
        let root_pem = loop {
            check_may_sign(&current, path.len())?;
            path.push(current.clone());
            if is_parent(&current, &current) {
                break current.to_pem();
            }
            let parents =
                intermediates.iter().chain(roots).filter(|it| !path.contains(it) && is_parent(it, &current));
            // A root goes before its cross-signed twin, whose own root may be missing.
            match parents.max_by_key(|it| (roots.contains(it), it.not_after())) {
                Some(parent) if path.len() < MAX_LENGTH => current = parent.clone(),
                _ if roots.contains(&current) => break current.to_pem(),
                _ => {
                    let problem =
                        format!("was signed by \"{}\", which no bundle holds", describe(&current.issuer));
                    return Err(bad(&current, &problem));
                }
            }
        };
        let pem = path.iter().take((path.len() - 1).max(1)).map(Certificate::to_pem).collect();
        Ok(Self { path, key, key_kind, key_id, pem, root_pem })
    }

    /// The CA that signs.
    pub fn signer(&self) -> &Certificate {
        &self.path[0]
    }

    /// The signer's subject key identifier, in lower-case hex.
    pub fn key_id(&self) -> &str {
        &self.key_id
    }

    /// What follows a leaf in a handshake: the signer and any further intermediates.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// The same, but empty if the root signs directly.
    pub fn intermediates_pem(&self) -> &str {
        if self.path.len() > 1 { &self.pem } else { "" }
    }

    /// The last certificate on the path.
    pub fn root(&self) -> &Certificate {
        self.path.last().unwrap_or(self.signer())
    }

    /// What clients trust.
    pub fn root_pem(&self) -> &str {
        &self.root_pem
    }

    /// The latest start on the path, before which nothing under it verifies.
    pub fn not_before(&self) -> Timestamp {
        self.path.iter().map(Certificate::not_before).max().unwrap_or(Timestamp::MIN)
    }

    /// The earliest end on the path, after which nothing under it verifies.
    pub fn not_after(&self) -> Timestamp {
        self.path.iter().map(Certificate::not_after).min().unwrap_or(Timestamp::MIN)
    }

    /// Whether the name constraints on the path allow this name. Signing has the last word, and alone judges
    /// email addresses.
    pub fn permits(&self, name: &crate::Name) -> bool {
        self.path.iter().filter_map(|ca| ca.constraints.as_ref()).all(|constraints| constraints.allow(name))
    }

    /// [`Chain::permits`] for a DNS name.
    pub fn permits_dns(&self, name: &str) -> bool {
        self.permits(&crate::Name::Dns(name.to_owned()))
    }

    /// Whether `leaf` names the signer by subject and key identifier, and bears its signature.
    pub fn signed(&self, leaf: &Certificate) -> bool {
        leaf.issuer == self.signer().subject
            && leaf.authority_key_id.as_deref() == Some(&self.signer().key_id())
            && self.verify(leaf).unwrap_or(false)
    }

    fn verify(&self, leaf: &Certificate) -> Result<bool, Error> {
        let Ok((_, parsed)) = X509Certificate::from_der(&leaf.der) else { return Ok(false) };
        let algorithm = parsed.signature_algorithm.algorithm.iter();
        if !algorithm.is_some_and(|arcs| arcs.eq(self.key_kind.signature_oid().iter().copied())) {
            // Signed by other software with another hash or padding: take OpenSSL's slow, general way.
            return Ok(X509::from_der(&leaf.der)?.verify(&self.key)?);
        }
        let hash = match self.key_kind.hash() {
            Hash::Sha256 => MessageDigest::sha256(),
            Hash::Sha384 => MessageDigest::sha384(),
            Hash::Sha512 => MessageDigest::sha512(),
        };
        let mut verifier = Verifier::new(hash, &self.key)?;
        Ok(verifier.verify_oneshot(&parsed.signature_value.data, parsed.tbs_certificate.as_ref())?)
    }

    /// Checks a certificate that was just signed.
    pub(crate) fn check(&self, leaf: &Certificate) -> Result<(), Error> {
        if !self.signed(leaf) {
            return Err(Error::BadSignature);
        }
        // `build` has checked all else that could make a client refuse the path.
        if !self.path.iter().any(|ca| ca.constraints.is_some()) {
            return Ok(());
        }
        let mut trusted = X509StoreBuilder::new()?;
        trusted.set_flags(X509VerifyFlags::NO_CHECK_TIME | X509VerifyFlags::PARTIAL_CHAIN)?;
        let mut intermediates = Stack::new()?;
        for (index, ca) in self.path.iter().rev().enumerate() {
            let ca = X509::from_der(&ca.der)?;
            if index == 0 { trusted.add_cert(ca)? } else { intermediates.push(ca)? }
        }
        let (trusted, leaf) = (trusted.build(), X509::from_der(&leaf.der)?);
        let refusal = X509StoreContext::new()?.init(&trusted, &leaf, &intermediates, |context| {
            Ok((!context.verify_cert()?).then(|| context.error().to_string()))
        })?;
        refusal.map_or(Ok(()), |why| Err(Error::NotPermitted(why)))
    }
}

impl Certificate {
    /// Whether `child` names this certificate as its issuer, and bears its signature.
    pub fn is_parent_of(&self, child: &Self) -> bool {
        is_parent(self, child)
    }
}

fn is_parent(parent: &Certificate, child: &Certificate) -> bool {
    let verify = || -> Result<bool, Error> {
        let (parent, child) = (X509::from_der(&parent.der)?, X509::from_der(&child.der)?);
        Ok(parent.subject_name().try_cmp(child.issuer_name())?.is_eq()
            && child.verify(&*parent.public_key()?)?)
    };
    verify().unwrap_or(false)
}

fn check_may_sign(ca: &Certificate, cas_below: usize) -> Result<(), Error> {
    match ca.role() {
        Role::Leaf => Err(bad(ca, "is not a CA: its basic constraints lack CA:TRUE")),
        _ if ca.usages().key != 0 && !ca.usages().signs_certificates() => {
            Err(bad(ca, "may not sign certificates: its key usage lacks keyCertSign"))
        }
        Role::Ca { path_length: Some(limit) } if cas_below > limit as usize => {
            Err(bad(ca, &format!("allows {limit} CAs below it, but there are {cas_below}")))
        }
        Role::Ca { .. } => Ok(()),
    }
}

fn bad(certificate: &Certificate, problem: &str) -> Error {
    Error::BadChain { subject: describe(&certificate.subject), problem: problem.to_owned() }
}
