//! The forms in which a Certificate's Secret can hold its key and certificates.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::DNS_SUBDOMAIN;

/// How a private key is written.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum KeyEncoding {
    /// PKCS#1 for RSA, and SEC1 for ECDSA.
    Pkcs1,
    /// PKCS#8.
    Pkcs8,
}

/// One more file in the Secret.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct OutputFormat {
    /// `CombinedPEM` adds `tls-combined.pem`: the key, then the chain. `DER` adds `key.der`: the key in binary.
    #[serde(rename = "type")]
    pub type_: OutputFormatType,
}

/// The kind of an additional file.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum OutputFormatType {
    /// The key, then the chain.
    #[serde(rename = "CombinedPEM")]
    CombinedPem,
    /// The key in binary.
    #[serde(rename = "DER")]
    Der,
}

/// Password-protected stores.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Keystores {
    /// `keystore.p12`, with the key and the chain, and `truststore.p12`, with the roots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pkcs12: Option<Pkcs12>,
}

/// PKCS#12 stores, with AES-256 and a SHA-256 MAC.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!self.create || has(self.passwordSecretRef)",
    "fieldPath": ".passwordSecretRef",
    "message": "is required when create is true",
}]))]
#[serde(rename_all = "camelCase")]
pub struct Pkcs12 {
    /// Whether to keep the two stores in the Secret.
    pub create: bool,

    /// Where the password of both is. It is read each minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_secret_ref: Option<SecretKeyRef>,
}

/// One key of a Secret in the same namespace.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct SecretKeyRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = DNS_SUBDOMAIN))]
    pub name: String,

    /// The key in its data.
    #[schemars(length(max = 253), regex(pattern = "^[-._a-zA-Z0-9]+$"))]
    pub key: String,
}
