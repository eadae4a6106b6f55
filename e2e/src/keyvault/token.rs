//! The stand-in token server. It checks an assertion's claims, but not its signature.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use openssl::base64::{decode_block, encode_block};
use serde_json::{Value, json};

use super::{Reply, TENANT};

const AUDIENCE: &str = "api://AzureADTokenExchange";
const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
const TOKEN_SECONDS: u32 = 3599;

/// Who was given a token, and for what.
#[derive(Clone)]
pub(super) struct Holder {
    pub(super) client_id: String,
    suffix: String,
    expires: i64,
}

impl Holder {
    pub(super) fn may_call(&self, suffix: &str) -> bool {
        self.suffix == suffix && Timestamp::now().as_second() < self.expires
    }
}

#[derive(Default)]
pub(super) struct Directory {
    /// The subjects of each client id.
    subjects: HashMap<String, HashSet<String>>,
    tokens: HashMap<String, Holder>,
    assertions: HashSet<String>,
}

impl Directory {
    pub(super) fn federate(&mut self, client_id: &str, subject: &str) {
        self.subjects.entry(client_id.to_owned()).or_default().insert(subject.to_owned());
    }

    pub(super) fn holder(&self, token: &str) -> Option<&Holder> {
        self.tokens.get(token)
    }

    pub(super) fn revoke(&mut self) {
        self.tokens.values_mut().for_each(|holder| holder.expires = 0);
    }

    pub(super) fn credentials(&self) -> HashSet<String> {
        self.tokens.keys().chain(&self.assertions).cloned().collect()
    }

    /// Remembers an assertion, and returns its subject.
    pub(super) fn note_assertion(&mut self, assertion: &str) -> String {
        let Some(claims) = claims(assertion) else { return String::new() };
        self.assertions.insert(assertion.to_owned());
        claims["sub"].as_str().unwrap_or_default().to_owned()
    }

    pub(super) fn exchange<'a>(&mut self, path: &str, field: impl Fn(&str) -> &'a str) -> Reply {
        if path != format!("/{TENANT}/oauth2/v2.0/token") {
            return refusal(400, "invalid_request", 90002, "There is no such tenant.");
        }
        if field("grant_type") != "client_credentials" || field("client_assertion_type") != ASSERTION_TYPE {
            return refusal(400, "invalid_request", 900144, "The grant type or assertion type is wrong.");
        }
        let scope = field("scope").strip_prefix("https://");
        let Some(suffix) = scope.and_then(|rest| rest.strip_suffix("/.default")) else {
            return refusal(400, "invalid_scope", 70011, "The scope is malformed.");
        };
        let Some(subjects) = self.subjects.get(field("client_id")) else {
            return refusal(400, "unauthorized_client", 700016, "There is no such application.");
        };
        let (claims, now) = (claims(field("client_assertion")).unwrap_or_default(), Timestamp::now());
        if claims["exp"].as_i64().is_none_or(|end| end <= now.as_second()) {
            return refusal(401, "invalid_client", 700024, "The assertion is malformed or has expired.");
        }
        if claims["aud"] != AUDIENCE && claims["aud"] != json!([AUDIENCE]) {
            return refusal(401, "invalid_client", 700212, "No federated credential has this audience.");
        }
        if !claims["sub"].as_str().is_some_and(|subject| subjects.contains(subject)) {
            return refusal(401, "invalid_client", 700213, "No federated credential has this subject.");
        }

        let token = format!("stand-in-token-{}-{:x}", self.tokens.len(), now.as_nanosecond());
        let client_id = field("client_id").to_owned();
        let expires = now.as_second() + i64::from(TOKEN_SECONDS);
        self.tokens.insert(token.clone(), Holder { client_id, suffix: suffix.to_owned(), expires });
        Reply::new(200, json!({ "token_type": "Bearer", "expires_in": TOKEN_SECONDS, "access_token": token }))
    }
}

/// An assertion about `subject` that the stand-in takes for a day, for `AZURE_FEDERATED_TOKEN_FILE`.
pub fn assertion(subject: &str) -> String {
    let claims = json!({ "sub": subject, "aud": [AUDIENCE], "exp": Timestamp::now().as_second() + 86_400 });
    let encode = |part: Value| {
        encode_block(part.to_string().as_bytes()).replace('+', "-").replace('/', "_").replace('=', "")
    };
    format!("{}.{}.", encode(json!({ "alg": "none" })), encode(claims))
}

fn claims(assertion: &str) -> Option<Value> {
    let text = assertion.split('.').nth(1)?.replace('-', "+").replace('_', "/");
    let padding = "=".repeat(text.len().next_multiple_of(4) - text.len());
    serde_json::from_slice(&decode_block(&(text + &padding)).ok()?).ok()
}

fn refusal(status: u16, error: &str, code: u32, text: &str) -> Reply {
    let description = format!("AADSTS{code}: {text}");
    Reply::new(status, json!({ "error": error, "error_description": description, "error_codes": [code] }))
}
