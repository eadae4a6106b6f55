use anyhow::Result;
use e2e::authority::Credential;
use e2e::tls::{Identity, handshake_openssl, handshake_rustls, verify_strict};

fn identity(signed_by: &Credential, trusts: &Credential) -> Result<Identity> {
    let intermediate = signed_by.intermediate("intermediate")?;
    let leaf = intermediate.leaf(&[("CN", "leaf")])?;
    Ok(Identity {
        chain: [leaf.certificate_pem()?, intermediate.certificate_pem()?].concat(),
        key: leaf.key_pem()?,
        roots: trusts.certificate_pem()?,
    })
}

#[test]
fn handshakes_check_the_name_and_both_chains() -> Result<()> {
    let (root, other) = (Credential::root("root")?, Credential::root("other")?);
    let (good, stranger) = (identity(&root, &root)?, identity(&other, &root)?);
    handshake_openssl(&good, &good, "localhost")?;
    handshake_rustls(&good, &good, "localhost")?;

    for (case, server, client, name, openssl_says, rustls_says) in [
        ("wrong name", &good, &good, "web.test", "hostname mismatch", "not valid for name"),
        ("unknown server", &stranger, &good, "localhost", "unable to get local issuer", "UnknownIssuer"),
        ("unknown client", &good, &stranger, "localhost", "unable to get local issuer", "UnknownIssuer"),
    ] {
        let error = format!("{:#}", handshake_openssl(server, client, name).unwrap_err());
        assert!(error.contains(openssl_says), "{case}: {error}");
        let error = format!("{:#}", handshake_rustls(server, client, name).unwrap_err());
        assert!(error.contains(rustls_says), "{case}: {error}");
    }
    Ok(())
}

#[tokio::test]
async fn strict_verification_trusts_only_the_given_roots() -> Result<()> {
    let (root, other) = (Credential::root("root")?, Credential::root("other")?);
    verify_strict(&identity(&root, &root)?).await?;
    let error = verify_strict(&identity(&other, &root)?).await.unwrap_err().to_string();
    assert!(error.contains("unable to get local issuer"), "{error}");
    Ok(())
}
