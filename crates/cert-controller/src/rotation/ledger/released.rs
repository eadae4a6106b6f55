//! The CA Secrets of earlier releases, each opened at the time when it was recorded.

use common::{Key, secret};
use serde_json::json;

use super::*;
use crate::ca::embedded::{self, LABEL};
use crate::fixtures::stored;
use crate::testing::object;

#[test]
fn a_released_ca_secret_gives_the_same_signer_roots_and_phase() {
    for (name, roots) in [("at-rest", 1), ("retiring", 2), ("publishing", 3)] {
        for (version, scene) in stored(name) {
            let (ca_secret, tls_secret) = (object(scene["ca"].clone()), object(scene["secret"].clone()));
            let lineup = embedded::open(&ca_secret, &Key::new("ns", "ca")).unwrap();
            let ledger = secret::file(&ca_secret, FILE).map(|json| serde_json::from_slice(&json).unwrap());
            let mut ledger: Ledger = ledger.unwrap_or_default();
            ledger.align(&lineup, scene["time"].as_str().unwrap().parse().unwrap()).unwrap();

            let (ca, case) = (&ledger.authority(&lineup)[LABEL], format!("{name} of {version}"));
            let [chain, trusted] = ["tls.crt", "ca.crt"]
                .map(|file| String::from_utf8(secret::file(&tls_secret, file).unwrap()).unwrap());
            assert!(chain.ends_with(&ca.chain.signer().to_pem()), "{case} has another signer");
            assert_eq!((&ca.roots, trusted.matches("BEGIN").count()), (&trusted, roots), "{case}");
            // Otherwise the request would start another rotation.
            assert_eq!(ledger.served_request.as_deref(), embedded::request(&ca_secret), "{case}");
            let (rotation, told) = (json!(ca.rotation), &scene["issuer"]["status"]["rotation"]);
            for field in ["phase", "nextStepTime", "nextIssuerKeyID"] {
                assert_eq!(rotation[field], told[field], "{field} in {case}");
            }
        }
    }
}
