//! What can go wrong. No message holds key material.

/// A key, certificate or chain that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text between the markers is not base64, or a marker is missing.
    #[error("a PEM block is damaged or cut short")]
    DamagedPem,
    /// There is no block of the kind named.
    #[error("no PEM block holds a {0}")]
    NoPemBlock(&'static str),
    /// A sound file, in a format that is not read here.
    #[error("it is {format}; convert it with `{command}`")]
    OtherFormat {
        /// The format's name.
        format: &'static str,
        /// A command that makes PEM of it.
        command: &'static str,
    },
    /// The key needs a password.
    #[error("the key is encrypted PEM; decrypt it with `openssl pkey`")]
    EncryptedKey,
    /// It would be a guess which one is meant.
    #[error("there is more than one private key")]
    SeveralKeys,
    /// The DER is not a consistent key.
    #[error("the private key is damaged")]
    DamagedKey,
    /// Another algorithm, curve or a weak size.
    #[error("the key must be ECDSA on P-256, P-384 or P-521, or RSA of 2048 to 16384 bits")]
    UnsupportedKey,
    /// The DER is not a certificate.
    #[error("a certificate is damaged: {0}")]
    DamagedCertificate(String),
    /// A PKCS#12 file that cannot be opened.
    #[error("the PFX {0}")]
    BadPfx(&'static str),
    /// Certificates came without their key.
    #[error("it holds no private key")]
    NoKey,
    /// The key belongs to some other certificate.
    #[error("no certificate in it matches its private key")]
    NoMatch,
    /// More than the number given.
    #[error("it holds more than {0} certificates")]
    TooManyCertificates(usize),
    /// A PKCS#10 request that is damaged, forged, or asks for something that cannot be read.
    #[error("the certificate request {0}")]
    BadRequest(String),
    /// It was sealed for another key or purpose, or has been changed.
    #[error("the sealed message does not open with this key")]
    BadSeal,
    /// A certificate in the chain may not do what its place requires.
    #[error("certificate \"{subject}\" {problem}")]
    BadChain {
        /// Its subject.
        subject: String,
        /// What is wrong with it.
        problem: String,
    },
    /// Clients would reject the certificate that was just signed.
    #[error("the CA's chain does not permit this certificate: {0}")]
    NotPermitted(String),
    /// The signer returned something that its certificate does not verify.
    #[error("the signature does not verify against the CA's certificate")]
    BadSignature,
    /// An HSM or KMS made no signature, for the reason given. That may pass.
    #[error("the CA's key is unavailable: {0}")]
    KeyUnavailable(String),
    /// OpenSSL failed on valid input.
    #[error("OpenSSL failed")]
    OpenSsl(#[from] openssl::error::ErrorStack),
}
