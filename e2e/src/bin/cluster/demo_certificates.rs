//! The part of `make demo` in which two services use their certificates, and one is renewed.

use anyhow::{Result, ensure};
use e2e::tls::{self, Identity};
use e2e::{ControlPlane, objects, step};

use crate::walk::show;

const SERVER_NAME: &str = "web.shop.svc";

pub(crate) async fn run(plane: &ControlPlane) -> Result<()> {
    let client = plane.client()?;
    show(plane, "get clusterissuers").await?;
    show(plane, "-n shop get certificates").await?;

    let checkout = Identity::fetch(&client, "shop", "checkout-tls").await?;
    let before = Identity::fetch(&client, "shop", "web-tls").await?;
    step("Mutual TLS from checkout to web.shop.svc, with the issued files", connect(&before, &checkout))
        .await?;

    let renew = format!("-n shop annotate certificate web {}/renew-requested=now", objects::GROUP);
    show(plane, &renew).await?;
    step("Waiting for the renewal", objects::revision(&objects::certificates(&client, "shop"), "web", 2))
        .await?;
    let after = Identity::fetch(&client, "shop", "web-tls").await?;
    step("Mutual TLS again, with the new key and certificate", connect(&after, &checkout)).await?;
    let (old, new) = (serial(&before)?, serial(&after)?);
    ensure!(old != new, "the serial number has not changed");
    println!("\nOld serial: {old}\nNew serial: {new}");
    Ok(())
}

async fn connect(server: &Identity, client: &Identity) -> Result<()> {
    tls::verify_strict(server).await?;
    tls::handshake_openssl(server, client, SERVER_NAME)?;
    tls::handshake_rustls(server, client, SERVER_NAME)
}

fn serial(identity: &Identity) -> Result<String> {
    let bytes = identity.leaf()?.serial_number().to_bn()?.to_vec();
    Ok(bytes.iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":"))
}
