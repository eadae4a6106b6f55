//! The optional files of a Secret, as OpenSSL and Java read them.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::tls::handshake_rustls;
use e2e::{Controller, Fault, Proxy, Rule, binaries, eventually, objects};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use openssl::pkcs12::{ParsedPkcs12_2, Pkcs12};
use openssl::pkey::PKey;
use openssl::x509::X509;
use serde_json::{Value, json};

use super::scene::{becomes, patch};
use super::{Scene, key, shared};
use crate::clusters::exclusive;

const KEYSTORE: &str = "keystore.p12";
const TRUSTSTORE: &str = "truststore.p12";

pub(super) fn stores() -> Value {
    json!({ "keystores": { "pkcs12": { "create": true, "passwordSecretRef": { "name": "pw", "key": "value" } } } })
}

impl Scene<'_> {
    pub(super) async fn set_password(&self, text: &str) -> Result<()> {
        self.apply("Secret", "pw", json!({ "data": { "value": ByteString(text.into()) } })).await.map(drop)
    }

    /// Has the password read now, in place of within a minute.
    async fn nudge(&self, name: &str, value: &str) -> Result<()> {
        patch(&self.certificates, name, json!({ "metadata": { "annotations": { "nudge": value } } }))
            .await
            .map(drop)
    }

    async fn file(&self, secret: &str, name: &str) -> Result<Vec<u8>> {
        let mut data = self.secrets.get(secret).await?.data.unwrap_or_default();
        Ok(data.remove(name).with_context(|| format!("there is no {name}"))?.0)
    }

    async fn has_files(&self, want: &str) -> Result<()> {
        becomes("the list of files", json!(want), || async {
            let names: Vec<_> = self.secrets.get("web").await?.data.unwrap_or_default().into_keys().collect();
            Ok(json!(names.join(" ")))
        })
        .await
    }

    /// Waits until both stores open with `password`, and hold what the PEM files do.
    async fn stores_match(&self, secret: &str, password: &str) -> Result<()> {
        let pem =
            |all: &mut dyn Iterator<Item = X509>| all.flat_map(|it| it.to_pem().unwrap()).collect::<Vec<_>>();
        eventually("the stores match the PEM files", || async {
            let open = async |name| -> Result<ParsedPkcs12_2> {
                Ok(Pkcs12::from_der(&self.file(secret, name).await?)?.parse2(password)?)
            };
            let (keys, trust, identity) =
                (open(KEYSTORE).await?, open(TRUSTSTORE).await?, self.identity(secret).await?);
            ensure!(keys.pkey.context("no key")?.public_eq(&*PKey::private_key_from_pem(&identity.key)?));
            ensure!(pem(&mut keys.cert.into_iter().chain(keys.ca.into_iter().flatten())) == identity.chain);
            ensure!(trust.pkey.is_none() && pem(&mut trust.ca.into_iter().flatten()) == identity.roots);
            Ok(())
        })
        .await
    }

    /// The message, once the condition KeystoresReady has this reason.
    async fn stores_are(&self, reason: &str) -> Result<String> {
        eventually(&format!("KeystoresReady has reason {reason}"), || async {
            let object = self.certificates.get("web").await?;
            let condition = objects::condition(&object, "KeystoresReady");
            ensure!(condition["reason"] == reason, "{condition}");
            assert_eq!(condition["status"] == "True", reason == "Written");
            Ok(condition["message"].to_string())
        })
        .await
    }

    async fn keytool(&self, secret: &str, store: &str, password: &str, action: &[&str]) -> Result<String> {
        let file = self.plane.write_file(store, self.file(secret, store).await?)?;
        let mut keytool = binaries::command(binaries::tool("keytool")?);
        keytool.args(action).args(["-J-Duser.language=en", "-storepass", password, "-keystore"]).arg(file);
        binaries::output(keytool).await
    }
}

#[tokio::test]
async fn stores_are_written_once_when_switched_on_and_once_for_a_new_password() -> Result<()> {
    let scene = Scene::new().await?;
    let first = scene.issue("web", json!({})).await?;
    scene.set_password("first-password").await?;

    scene.edit("web", stores()).await?;
    scene.stores_match("web", "first-password").await?;
    scene.stores_are("Written").await?;
    scene.set_password("second-password").await?;
    scene.nudge("web", "changed").await?;
    scene.stores_match("web", "second-password").await?;
    scene.at_rest().await?;
    scene.nudge("web", "idle").await?;
    scene.at_rest().await?;

    assert_eq!(scene.writes("secrets"), 1 + 2);
    assert_eq!(scene.revision("web", 1).await?["serialNumber"], first["serialNumber"]);
    let metadata = json!([scene.secrets.get("web").await?.metadata, scene.status("web").await?]);
    let output = shared().await?.controller.logs() + &metadata.to_string();
    for password in ["first-password", "second-password"] {
        let encoded = json!(ByteString(password.into()));
        assert!(!output.contains(password) && !output.contains(encoded.as_str().unwrap()));
    }

    patch(&scene.secrets, "web", json!({ "data": { KEYSTORE: "" } })).await?;
    scene.stores_match("web", "second-password").await?;
    scene.edit("web", json!({ "keystores": { "pkcs12": { "create": false } } })).await?;
    scene.has_files("ca.crt tls.crt tls.key").await?;
    assert_eq!(scene.revision("web", 1).await?["conditions"].as_array().unwrap().len(), 2);
    Ok(())
}

#[tokio::test]
async fn keytool_reads_both_stores_and_trusts_the_root() -> Result<()> {
    let scene = Scene::new().await?;
    // As `echo` leaves it in a file.
    scene.set_password("changeit\n").await?;
    for algorithm in ["ECDSA", "RSA", "Ed25519"] {
        let (name, mut spec) = (algorithm.to_lowercase(), stores());
        spec["privateKey"] = json!({ "algorithm": algorithm });
        scene.issue(&name, spec).await?;
        // To sign a request, Java must decrypt the key.
        let action = ["-certreq", "-alias", "certificate", "-dname", "CN=web"];
        let request = scene.keytool(&name, KEYSTORE, "changeit", &action).await?;
        let public = scene.identity(&name).await?.leaf()?.public_key()?;
        assert!(openssl::x509::X509Req::from_pem(request.as_bytes())?.verify(&public)?, "{algorithm}");
    }
    assert_eq!(scene.writes("secrets"), 3, "a first write holds the stores");

    let identity = scene.identity("ecdsa").await?;
    for (store, entry, pem) in
        [(KEYSTORE, "PrivateKeyEntry", identity.chain), (TRUSTSTORE, "trustedCertEntry", identity.roots)]
    {
        let list = scene.keytool("ecdsa", store, "changeit", &["-list", "-rfc"]).await?;
        assert!(
            list.contains("contains 1 entry") && list.contains(&format!("Entry type: {entry}")),
            "{list}"
        );
        assert_eq!(X509::stack_from_pem(list.as_bytes())?, X509::stack_from_pem(&pem)?);
    }
    let error = scene.keytool("ecdsa", TRUSTSTORE, "another", &["-list"]).await.unwrap_err().to_string();
    assert!(error.contains("password was incorrect"), "{error}");

    let mut openssl = binaries::command(binaries::tool("openssl")?);
    let file = scene.plane.write_file(KEYSTORE, scene.file("ecdsa", KEYSTORE).await?)?;
    let info =
        openssl.args(["pkcs12", "-info", "-noout", "-passin", "pass:changeit", "-in"]).arg(file).output()?;
    let info = String::from_utf8(info.stderr)?;
    assert!(info.contains("MAC: sha256") && info.matches("PBKDF2, AES-256-CBC").count() == 2, "{info}");
    Ok(())
}

#[tokio::test]
async fn a_missing_password_blocks_no_renewal_and_costs_no_store() -> Result<()> {
    let scene = Scene::new().await?;
    scene.issue("web", stores()).await?;
    assert!(scene.stores_are("PasswordUnavailable").await?.contains("there is no Secret pw"));
    scene.has_files("ca.crt tls.crt tls.key").await?;
    scene.events("web", &["Normal Issued", "Warning PasswordUnavailable"]).await?;

    scene.set_password("password").await?;
    scene.stores_match("web", "password").await?;
    scene.stores_are("Written").await?;

    // A read that fails is no reason to think that the password has gone.
    let outage = scene.proxy.add(Rule::new("GET", scene.path("secrets/pw"), Fault::Fail(500)));
    scene.renew("web", "during an outage").await?;
    scene.revision("web", 2).await?;
    scene.stores_match("web", "password").await?;
    assert!(outage.hits() > 0);
    outage.remove();

    scene.secrets.delete("pw", &Default::default()).await?;
    scene.nudge("web", "deleted").await?;
    scene.stores_are("PasswordUnavailable").await?;
    scene.stores_match("web", "password").await?;
    scene.renew("web", "without a password").await?;
    scene.revision("web", 3).await?;
    scene.stores_match("web", "password").await
}

#[tokio::test]
async fn a_password_that_cannot_be_read_delays_a_first_certificate_only_briefly() -> Result<()> {
    let scene = Scene::new().await?;
    let outage = scene.proxy.add(Rule::new("GET", scene.path("secrets/pw"), Fault::Fail(403)));
    scene.issue("web", stores()).await?;
    assert!(scene.stores_are("PasswordUnavailable").await?.contains("HTTP 403") && outage.hits() >= 5);
    Ok(())
}

#[tokio::test]
async fn encodings_and_extra_files_change_without_signing() -> Result<()> {
    let scene = Scene::new().await?;
    scene.issue("web", json!({})).await?;
    let first = scene.identity("web").await?;
    patch(&scene.secrets, "web", json!({ "data": { KEYSTORE: ByteString("theirs".into()) } })).await?;

    let formats = json!([{ "type": "CombinedPEM" }, { "type": "DER" }]);
    for (encoding, label) in [("PKCS1", "EC PRIVATE KEY"), ("PKCS8", "PRIVATE KEY")] {
        let spec = json!({ "additionalOutputFormats": formats, "privateKey": { "encoding": encoding } });
        scene.edit("web", spec).await?;
        scene.revision("web", 1).await?;
        let (identity, der) = (scene.identity("web").await?, scene.file("web", "key.der").await?);
        let text = String::from_utf8(identity.key.clone())?;
        assert!(text.starts_with(&format!("-----BEGIN {label}-----")) && identity.chain == first.chain);
        let body: String = text.lines().filter(|line| !line.starts_with('-')).collect();
        assert_eq!(json!(ByteString(der)), body);
        assert_eq!(
            scene.file("web", "tls-combined.pem").await?,
            [&identity.key[..], &identity.chain].concat()
        );
        handshake_rustls(&identity, &identity, "web.test")?;
    }

    scene.renew("web", "now").await?;
    scene.revision("web", 2).await?;
    let second = scene.identity("web").await?;
    assert!(second.key.starts_with(b"-----BEGIN PRIVATE KEY"));
    assert_eq!(scene.file("web", "tls-combined.pem").await?, [&second.key[..], &second.chain].concat());

    scene.edit("web", json!({ "additionalOutputFormats": null, "privateKey": null })).await?;
    scene.has_files("ca.crt keystore.p12 tls.crt tls.key").await?;
    assert!(scene.identity("web").await?.key.starts_with(b"-----BEGIN EC PRIVATE KEY"));
    scene.at_rest().await?;
    assert_eq!(scene.writes("secrets"), 5);
    scene.revision("web", 2).await.map(drop)
}

/// These need a controller of their own, whose clock can be put forward.
#[tokio::test]
async fn stores_outlast_a_restart_and_follow_the_password_and_a_rotation_for_keytool() -> Result<()> {
    let (plane, _turn) = exclusive().await?;
    let (proxy, offset) = (Proxy::start(plane)?, plane.write_file("offset", "0")?);
    let launch =
        Controller::on(plane).executable("shifted-cert-controller").env("CLOCK_OFFSET_FILE", &offset);
    let launch = launch.through(&proxy).arg("-enable-leader-election=false");
    let controller = launch.start().await?;
    let policy = json!({ "allowedSubjects": ["^O=shop$"] });
    let scene = Scene::on(plane, &proxy, json!({ "issuerLabel": "kubeca.svc", "policy": policy })).await?;
    scene.set_password("first-password").await?;
    scene.issue("web", stores()).await?;
    let mut with_subject = stores();
    with_subject["subject"] = json!({ "organizations": ["shop"] });
    scene.issue("refused", with_subject).await?;
    scene.edit_issuer(json!({ "policy": null })).await?;
    scene.refusal("refused", "PolicyViolation").await?;

    drop(controller);
    let reads = || proxy.requests(&scene.path("secrets/pw")).len();
    let before = reads();
    let controller = launch.start().await?;
    becomes("both have read the password", json!(true), || async { Ok(json!(reads() >= before + 2)) })
        .await?;
    scene.at_rest().await?;
    assert_eq!(scene.writes("secrets"), 2);

    scene.set_password("second-password").await?;
    fs::rename(plane.write_file("offset", "60")?, &offset)?;
    // The wall clock is consulted every ten seconds, so no timer of a minute can pass this.
    tokio::time::timeout(Duration::from_secs(40), scene.stores_match("web", "second-password")).await??;
    scene.stores_match("refused", "second-password").await?;
    assert_eq!(scene.writes("secrets"), 4);

    // The next controller never sees the password.
    drop(controller);
    scene.secrets.delete("pw", &Default::default()).await?;
    let _controller = launch.start().await?;
    assert!(scene.stores_are("PasswordUnavailable").await?.contains("renewed with the last password"));
    scene.renew("web", "without a password").await?;
    scene.revision("web", 2).await?;
    scene.stores_match("web", "second-password").await?;

    let request = json!({ "metadata": { "annotations": { key("rotate-requested"): "now" } } });
    patch(&Api::<Secret>::namespaced(plane.client()?, Controller::NAMESPACE), "kubetrust-ca", request)
        .await?;
    for name in ["web", "refused"] {
        let roots = || async { Ok(json!(X509::stack_from_pem(&scene.identity(name).await?.roots)?.len())) };
        becomes("the number of roots", json!(2), roots).await?;
        scene.stores_match(name, "second-password").await?;
    }
    let list = scene.keytool("refused", TRUSTSTORE, "second-password", &["-list"]).await?;
    assert_eq!((list.matches("trustedCertEntry").count(), scene.writes("secrets")), (2, 7), "{list}");
    Ok(())
}
