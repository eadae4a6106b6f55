//! The keys that CAs sign with.

use pki::{Digest, PrivateKey, PublicKey};

/// Where a CA's key lives. A key gets only a digest and may take its time, as one in an HSM or KMS needs.
#[derive(Clone, Debug)]
pub(crate) enum CaKey {
    /// In this process.
    Local(PrivateKey),
}

impl CaKey {
    pub(super) fn public(&self) -> &PublicKey {
        match self {
            Self::Local(key) => key.public(),
        }
    }

    pub(super) async fn sign(&self, digest: &Digest) -> Result<Vec<u8>, pki::Error> {
        match self {
            Self::Local(key) => key.sign(digest),
        }
    }
}
