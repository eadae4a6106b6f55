//! cert-controller on the CA Secret, Certificates and TLS Secrets of its other version.

use anyhow::{Result, ensure};
use e2e::tls::{self, Identity};
use e2e::{ControlPlane, Controller, binaries, eventually, manifests, objects, step};
use serde_json::{Value, json};

use crate::fixtures::{self, object};
use crate::walk::{Walk, stop};

pub(crate) const PROGRAM: &str = "cert-controller";
pub(crate) const NAMESPACE: &str = "shop";
const CA_SECRET: &str = "secret/kubetrust-ca";

pub(crate) async fn run(walk: Walk<'_>) -> Result<()> {
    walk.first.select(PROGRAM);
    let plane = &ControlPlane::for_certificates(None).await?;
    add_issuer(plane).await?;
    let mut stored: Vec<(&str, String, Value)> = Vec::new();
    for (round, version) in (1..).zip(walk.alone()) {
        step(&format!("Certificates: {PROGRAM} of {version}"), async {
            // The chart's CRDs change with its program, in a rollback too.
            plane.apply(&version.ask(PROGRAM, "crds").await?).await?;
            let controller = Controller::on(plane).start().await?;
            controller.explain(serve(plane, round).await)?;
            stop(&controller).await?;
            for (namespace, name, before) in &stored {
                let after = object(plane, namespace, name).await?;
                ensure!(content(&after) == content(before), "{name} has been changed");
            }
            for (namespace, name) in
                [(NAMESPACE, format!("secret/web-{round}")), (Controller::NAMESPACE, CA_SECRET.to_owned())]
            {
                let secret = object(plane, namespace, &name).await?;
                stored.push((namespace, name, secret));
            }
            Ok(())
        })
        .await?;
        if round == 1 {
            fixtures::keep(walk, PROGRAM, "at-rest", scene(plane).await?).await?;
        }
    }
    if walk.records && walk.first.ask(PROGRAM, "--help").await?.contains("--ca-overlap") {
        step("Certificates: recording a rotation", record_rotation(walk, plane)).await?;
    }
    Ok(())
}

/// The example's issuer on the embedded CA, and a namespace.
pub(crate) async fn add_issuer(plane: &ControlPlane) -> Result<()> {
    let examples = manifests::files(&binaries::repository().join("examples/cert-controller"))?;
    plane.apply_path(&examples[0]).await?;
    plane.kubectl(&["create", "namespace", NAMESPACE]).await.map(drop)
}

/// Issues a Certificate that the first round's must accept, and renews another once more.
async fn serve(plane: &ControlPlane, round: i64) -> Result<()> {
    let client = plane.client()?;
    let (certificates, name) = (objects::certificates(&client, NAMESPACE), format!("web-{round}"));
    for name in [&name, "renewed"] {
        let spec = json!({
            "issuerRef": { "name": "kubeca" },
            "secretName": name,
            "dnsNames": [format!("{name}.{NAMESPACE}.svc")],
            "secretTemplate": { "labels": { "team": "shop" } },
        });
        manifests::apply_object(&client, &objects::certificate(NAMESPACE, name, spec)).await?;
    }
    if round > 1 {
        objects::request_renewal(&certificates, "renewed", &round.to_string()).await?;
    }
    objects::revision(&certificates, "renewed", round).await?;
    for earlier in 1..=round {
        objects::revision(&certificates, &format!("web-{earlier}"), 1).await?;
    }
    let server = Identity::fetch(&client, NAMESPACE, "web-1").await?;
    tls::handshake_openssl(&server, &Identity::fetch(&client, NAMESPACE, &name).await?, "web-1.shop.svc")
}

/// A first rotation runs to its last phase, and a second stays in its first.
async fn record_rotation(walk: Walk<'_>, plane: &ControlPlane) -> Result<()> {
    for (overlap, phase) in [("0s", "Retiring"), ("1h", "Publishing")] {
        let controller = Controller::on(plane).args(["--ca-overlap", overlap]).start().await?;
        let request = format!("{}/rotate-requested={phase}", objects::GROUP);
        plane.kubectl(&["-n", Controller::NAMESPACE, "annotate", "--overwrite", CA_SECRET, &request]).await?;
        let reached = eventually("the rotation waits for its next step", || async {
            let issuer = object(plane, NAMESPACE, "clusterissuer/kubeca").await?;
            let rotation = &issuer["status"]["rotation"];
            ensure!(rotation["phase"] == phase && rotation["nextStepTime"].is_string(), "it is {rotation}");
            Ok(())
        });
        controller.explain(reached.await)?;
        stop(&controller).await?;
        fixtures::keep(walk, PROGRAM, &phase.to_lowercase(), scene(plane).await?).await?;
    }
    Ok(())
}

fn content(secret: &Value) -> [&Value; 2] {
    [&secret["metadata"]["uid"], &secret["data"]]
}

async fn scene(plane: &ControlPlane) -> Result<Value> {
    Ok(json!({
        "ca": object(plane, Controller::NAMESPACE, CA_SECRET).await?,
        "issuer": object(plane, NAMESPACE, "clusterissuer/kubeca").await?,
        "certificate": object(plane, NAMESPACE, "ktcert/web-1").await?,
        "secret": object(plane, NAMESPACE, "secret/web-1").await?,
    }))
}
