//! Private keys held in this process, and their public halves.

use std::fmt;

use openssl::bn::BigNumContext;
use openssl::ec::{EcGroup, EcKey, EcPoint};
use openssl::ecdsa::EcdsaSig;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private};
use openssl::pkey_ctx::PkeyCtx;
use openssl::rsa::{Padding, Rsa};
use x509_parser::oid_registry::OID_SIG_ED25519;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use zeroize::Zeroizing;

use crate::{Digest, Error, Hash, pem};

/// Below this range keys are weak; above it OpenSSL refuses to verify.
const RSA_BITS: std::ops::RangeInclusive<u32> = 2048..=16384;

/// A key's algorithm and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// ECDSA on NIST P-256.
    P256,
    /// ECDSA on NIST P-384.
    P384,
    /// ECDSA on NIST P-521.
    P521,
    /// RSA with a modulus of this many bits.
    Rsa(u32),
    /// Ed25519. It signs whole messages and never a digest, so no CA has such a key.
    Ed25519,
}

impl KeyKind {
    /// The hash of matching strength.
    pub(crate) fn hash(self) -> Hash {
        match self {
            Self::P256 | Self::Rsa(..3072) => Hash::Sha256,
            Self::P384 | Self::Rsa(3072..4096) => Hash::Sha384,
            Self::P521 | Self::Rsa(4096..) | Self::Ed25519 => Hash::Sha512,
        }
    }

    /// The signature algorithm that a CA with this key uses (RFC 5758 and RFC 4055).
    pub(crate) fn signature_oid(self) -> &'static [u64] {
        match (self, self.hash()) {
            (Self::Rsa(_), Hash::Sha256) => &[1, 2, 840, 113549, 1, 1, 11],
            (Self::Rsa(_), Hash::Sha384) => &[1, 2, 840, 113549, 1, 1, 12],
            (Self::Rsa(_), Hash::Sha512) => &[1, 2, 840, 113549, 1, 1, 13],
            (_, Hash::Sha256) => &[1, 2, 840, 10045, 4, 3, 2],
            (_, Hash::Sha384) => &[1, 2, 840, 10045, 4, 3, 3],
            (_, Hash::Sha512) => &[1, 2, 840, 10045, 4, 3, 4],
        }
    }
}

/// How a private key is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    /// SEC1 for ECDSA and PKCS#1 for RSA. Ed25519 has only PKCS#8.
    #[default]
    Traditional,
    /// PKCS#8.
    Pkcs8,
}

impl Encoding {
    /// That of the key in `text`, by its label.
    pub fn of_pem(text: &[u8]) -> Self {
        let is_pkcs8 = String::from_utf8_lossy(text).contains("-----BEGIN PRIVATE KEY");
        if is_pkcs8 { Self::Pkcs8 } else { Self::Traditional }
    }

    /// The one that a key of this kind gets when this one is asked for.
    pub fn for_key(self, kind: KeyKind) -> Self {
        if kind == KeyKind::Ed25519 { Self::Pkcs8 } else { self }
    }
}

/// A public key, as the DER of its SubjectPublicKeyInfo.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(pub(crate) Vec<u8>);

impl PublicKey {
    /// Takes the DER of a SubjectPublicKeyInfo, of a key that we make or sign.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        let is_whole = SubjectPublicKeyInfo::from_der(der).is_ok_and(|(rest, _)| rest.is_empty());
        Some(Self(der.to_vec())).filter(|key| is_whole && key.kind().is_some())
    }

    /// The DER of its SubjectPublicKeyInfo.
    pub fn der(&self) -> &[u8] {
        &self.0
    }

    /// Its kind, if a CA can sign with it.
    pub(crate) fn ca_kind(&self) -> Result<KeyKind, Error> {
        self.kind().filter(|kind| *kind != KeyKind::Ed25519).ok_or(Error::UnsupportedKey)
    }

    /// `None` for a key that we neither make nor sign with.
    pub fn kind(&self) -> Option<KeyKind> {
        let (_, info) = SubjectPublicKeyInfo::from_der(&self.0).ok()?;
        if info.algorithm.algorithm == OID_SIG_ED25519 {
            return (info.subject_public_key.data.len() == 32).then_some(KeyKind::Ed25519);
        }
        match info.parsed().ok()? {
            x509_parser::public_key::PublicKey::RSA(rsa) => {
                let modulus = openssl::bn::BigNum::from_slice(rsa.modulus).ok()?;
                let bits = u32::try_from(modulus.num_bits()).ok()?;
                RSA_BITS.contains(&bits).then_some(KeyKind::Rsa(bits))
            }
            x509_parser::public_key::PublicKey::EC(_) => {
                match info.algorithm.parameters.as_ref()?.as_oid().ok()?.to_id_string().as_str() {
                    "1.2.840.10045.3.1.7" => Some(KeyKind::P256),
                    "1.3.132.0.34" => Some(KeyKind::P384),
                    "1.3.132.0.35" => Some(KeyKind::P521),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// Whether both are the same key, even if one has a compressed point or spells out its curve.
    pub fn is(&self, other: &Self) -> bool {
        let parse = |key: &Self| PKey::public_key_from_der(&key.0);
        self == other || matches!((parse(self), parse(other)), (Ok(a), Ok(b)) if a.public_eq(&b))
    }

    /// The identifier of RFC 5280, 4.2.1.2: SHA-1 of the key's bits. It names a key and secures nothing.
    pub(crate) fn identifier(&self) -> Vec<u8> {
        let mut hasher = openssl::sha::Sha1::new();
        match SubjectPublicKeyInfo::from_der(&self.0) {
            Ok((_, info)) => hasher.update(&info.subject_public_key.data),
            Err(_) => hasher.update(&self.0),
        }
        hasher.finish().to_vec()
    }
}

/// OpenSSL's algorithm-specific types read and write DER ten times faster than its generic one.
#[derive(Clone)]
enum Material {
    Ec(EcKey<Private>),
    Rsa(Rsa<Private>),
    Ed25519(PKey<Private>),
}

/// An ECDSA, RSA or Ed25519 private key.
#[derive(Clone)]
pub struct PrivateKey {
    material: Material,
    public: PublicKey,
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(redacted)")
    }
}

impl PrivateKey {
    /// Makes a key. RSA takes up to seconds, so keep that off async threads.
    pub fn generate(kind: KeyKind) -> Result<Self, Error> {
        let on = |curve| EcKey::generate(EcGroup::from_curve_name(curve)?.as_ref()).map(Material::Ec);
        Self::new(match kind {
            KeyKind::P256 => on(Nid::X9_62_PRIME256V1)?,
            KeyKind::P384 => on(Nid::SECP384R1)?,
            KeyKind::P521 => on(Nid::SECP521R1)?,
            KeyKind::Rsa(bits) if RSA_BITS.contains(&bits) => Material::Rsa(Rsa::generate(bits)?),
            KeyKind::Rsa(_) => return Err(Error::UnsupportedKey),
            KeyKind::Ed25519 => Material::Ed25519(PKey::generate_ed25519()?),
        })
    }

    /// Reads the one ECDSA or RSA key in `text`, as PKCS#1, SEC1 or PKCS#8, passing over other blocks.
    pub fn from_pem(text: &[u8]) -> Result<Self, Error> {
        match Self::any_from_pem(text)? {
            Self { material: Material::Ed25519(_), .. } => Err(Error::UnsupportedKey),
            key => Ok(key),
        }
    }

    /// The same, but the key may be Ed25519 too.
    pub fn any_from_pem(text: &[u8]) -> Result<Self, Error> {
        let blocks = pem::decode(text)?;
        let mut keys = blocks.iter().filter(|block| block.tag().ends_with("PRIVATE KEY"));
        let block = keys.next().ok_or(Error::NoPemBlock("private key"))?;
        if keys.next().is_some() {
            return Err(Error::SeveralKeys);
        }
        if block.tag().starts_with("ENCRYPTED") || block.headers().get("Proc-Type").is_some() {
            return Err(Error::EncryptedKey);
        }
        let der = block.contents();
        let material = if let Ok(key) = EcKey::private_key_from_der(der) {
            Material::Ec(key)
        } else if let Ok(key) = Rsa::private_key_from_der(der) {
            Material::Rsa(key)
        } else {
            match PKey::private_key_from_der(der).map_err(|_| Error::DamagedKey)? {
                key if key.id() == Id::ED25519 => Material::Ed25519(key),
                key => return Self::from_general(&key),
            }
        };
        Self::checked(material)
    }

    pub(crate) fn from_general(key: &PKey<Private>) -> Result<Self, Error> {
        Self::checked(match key.id() {
            Id::EC => Material::Ec(key.ec_key()?),
            Id::RSA => Material::Rsa(key.rsa()?),
            _ => return Err(Error::UnsupportedKey),
        })
    }

    fn checked(material: Material) -> Result<Self, Error> {
        let key = Self::new(material)?;
        if key.public.kind().is_none() {
            return Err(Error::UnsupportedKey);
        }
        key.halves_agree().then_some(key).ok_or(Error::DamagedKey)
    }

    fn new(material: Material) -> Result<Self, Error> {
        let public = match &material {
            Material::Ec(key) => key.public_key_to_der()?,
            Material::Rsa(key) => key.public_key_to_der()?,
            Material::Ed25519(key) => key.public_key_to_der()?,
        };
        Ok(Self { material, public: PublicKey(public) })
    }

    /// A key file states its public half, which need not be true. OpenSSL's full checks test
    /// primality or the point's order, at many times the cost, so the public half is only derived again.
    fn halves_agree(&self) -> bool {
        match &self.material {
            Material::Ec(key) => derives_its_point(key).unwrap_or(false),
            Material::Rsa(key) => key.p().zip(key.q()).is_some_and(|(p, q)| p * q == *key.n()),
            Material::Ed25519(_) => true,
        }
    }

    /// SEC1 for ECDSA, PKCS#1 for RSA, PKCS#8 for Ed25519.
    pub fn to_pem(&self) -> Result<String, Error> {
        self.encode_pem(Encoding::Traditional)
    }

    /// As one PEM block.
    pub fn encode_pem(&self, encoding: Encoding) -> Result<String, Error> {
        let tag = match (&self.material, encoding) {
            (Material::Ec(_), Encoding::Traditional) => "EC PRIVATE KEY",
            (Material::Rsa(_), Encoding::Traditional) => "RSA PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        Ok(pem::encode(tag, &self.encode_der(encoding)?))
    }

    /// The content of that block, which is wiped when it is dropped.
    pub fn encode_der(&self, encoding: Encoding) -> Result<Zeroizing<Vec<u8>>, Error> {
        Ok(Zeroizing::new(match (&self.material, encoding) {
            (Material::Ec(key), Encoding::Traditional) => key.private_key_to_der()?,
            (Material::Rsa(key), Encoding::Traditional) => key.private_key_to_der()?,
            _ => self.general()?.private_key_to_pkcs8()?,
        }))
    }

    /// PKCS#8 PEM, which is wiped when it is dropped.
    pub fn to_pkcs8_pem(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        Ok(self.general()?.private_key_to_pem_pkcs8()?.into())
    }

    /// In the form that OpenSSL takes for any algorithm.
    pub(crate) fn general(&self) -> Result<PKey<Private>, Error> {
        Ok(match &self.material {
            Material::Ec(key) => PKey::from_ec_key(key.clone())?,
            Material::Rsa(key) => PKey::from_rsa(key.clone())?,
            Material::Ed25519(key) => key.clone(),
        })
    }

    /// The public half.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// Signs as X.509 wants it: a DER pair for ECDSA, PKCS#1 v1.5 for RSA.
    pub fn sign(&self, digest: &Digest) -> Result<Vec<u8>, Error> {
        match &self.material {
            Material::Ec(key) => Ok(EcdsaSig::sign(&digest.bytes, key)?.to_der()?),
            Material::Rsa(key) => {
                let key = PKey::from_rsa(key.clone())?;
                let mut context = PkeyCtx::new(&key)?;
                context.sign_init()?;
                context.set_rsa_padding(Padding::PKCS1)?;
                context.set_signature_md(digest.md())?;
                let mut signature = Vec::new();
                context.sign_to_vec(&digest.bytes, &mut signature)?;
                Ok(signature)
            }
            Material::Ed25519(_) => Err(Error::UnsupportedKey),
        }
    }
}

fn derives_its_point(key: &EcKey<Private>) -> Result<bool, Error> {
    let (group, mut context) = (key.group(), BigNumContext::new()?);
    let mut point = EcPoint::new(group)?;
    point.mul_generator2(group, key.private_key(), &mut context)?;
    Ok(!point.is_infinity(group) && point.eq(group, key.public_key(), &mut context)?)
}
