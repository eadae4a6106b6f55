//! What users do meanwhile. Each program's users work in a lane of their own, so that an outage holds up no other.

use anyhow::Result;
use e2e::keyvault::{self, Issued, Operator};
use e2e::objects::{self, GROUP};
use e2e::{tls, within};
use serde_json::json;
use tokio::time::sleep;

use crate::credential::FORBIDDEN;
use crate::hub::{self, OFFENCES};
use crate::schedule::Dice;
use crate::stage::{SHOP, Stage};
use crate::{PATIENCE, ca};

pub(crate) const ISSUER: &str = "kubeca";
/// These Certificates and Ingresses are never deleted.
pub(crate) const STANDING: [&str; 4] = ["web", "api", "queue", "store"];
/// The Certificate that comes and goes.
pub(crate) const PASSING: &str = "passing";
pub(crate) const VAULT: &str = "contoso";
const CLASS: &str = "webapprouting.kubernetes.azure.com";
const CLIENT_ID: &str = "c11e0000-0000-4000-8000-000000000001";

/// Creates what is there from the start.
pub(crate) async fn populate(stage: &Stage<'_>) -> Result<()> {
    let spec = json!({
        "issuerLabel": "kubeca.svc",
        "defaultProfile": "peer",
        "spiffe": { "trustDomain": "chaos" },
        "policy": { "allowedDNSNames": [r"\.shop\.test$"] },
        "caBundle": { "configMapName": "roots" },
    });
    let (version, metadata) = (format!("{GROUP}/v1alpha1"), json!({ "name": ISSUER }));
    stage
        .apply(&json!({ "apiVersion": version, "kind": "ClusterIssuer", "metadata": metadata, "spec": spec }))
        .await?;
    certificate(stage, FORBIDDEN, FORBIDDEN).await?;

    stage.grounds.azure.federate(CLIENT_ID, &keyvault::subject(SHOP, "keyvault"));
    stage.grounds.azure.allow(CLIENT_ID, VAULT);
    for namespace in [SHOP, FORBIDDEN] {
        Operator::allow_tokens(stage.plane, namespace).await?;
        stage.apply(&keyvault::account(namespace, "keyvault", CLIENT_ID)).await?;
    }
    for name in STANDING {
        certificate(stage, name, "first.shop").await?;
        renew_in_vault(stage, name)?;
        ingress(stage, SHOP, name).await?;
    }
    ingress(stage, FORBIDDEN, STANDING[0]).await?;
    hub::add_stranger(stage).await?;
    hub::claim(stage, 0).await?;
    if let Some(volumes) = &stage.volumes {
        volumes.offend(stage).await?;
        for name in STANDING {
            volumes.start(stage, name).await?;
        }
    }
    if let Some(traffic) = &stage.traffic {
        traffic.revise_policy(stage, 0).await?;
        traffic.start(stage, "sender").await?;
    }
    Ok(())
}

/// Goes on until the last fault has passed.
pub(crate) async fn run(stage: &Stage<'_>, seed: u64) -> Result<()> {
    let mut seeds = Dice::new(!seed);
    let mut lane = |name, pause| Lane { stage, name, pause, dice: Dice::new(seeds.below(u64::MAX)) };
    tokio::try_join!(
        lane("Certificates", 500).run(certificates),
        lane("changes of CA", 5_000).run_until(ca::change, || stage.ca.is_between_decks()),
        lane("vault versions", 1_500).run(vault),
        lane("registration", 1_500).run(registration),
        lane("pods with volumes", 1_500).run(volumes),
        lane("runtime policies and their pods", 1_500).run(policies),
    )
    .map(drop)
}

struct Lane<'a> {
    stage: &'a Stage<'a>,
    name: &'static str,
    /// The longest, in milliseconds.
    pause: u64,
    dice: Dice,
}

impl Lane<'_> {
    async fn run(self, act: impl AsyncFn(&Stage<'_>, &mut Dice, u64) -> Result<()>) -> Result<()> {
        self.run_until(act, || true).await
    }

    /// Goes on after the last fault until it `may_stop`.
    async fn run_until(
        mut self,
        act: impl AsyncFn(&Stage<'_>, &mut Dice, u64) -> Result<()>,
        may_stop: impl Fn() -> bool,
    ) -> Result<()> {
        for round in 1.. {
            act(self.stage, &mut self.dice, round).await?;
            self.stage.count(&format!("Churn: {}", self.name));
            let next = tokio::time::Instant::now() + self.dice.millis(self.pause / 4, self.pause);
            while tokio::time::Instant::now() < next {
                if self.stage.is_calm.get() && may_stop() {
                    return Ok(());
                }
                sleep(std::time::Duration::from_millis(50)).await;
            }
        }
        Ok(())
    }
}

async fn certificates(stage: &Stage<'_>, dice: &mut Dice, round: u64) -> Result<()> {
    // The last is left alone, so that only the clock and the CA renew it.
    let (name, host) = (STANDING[dice.below(3) as usize], format!("v{round}.shop"));
    let api = objects::certificates(&stage.client, SHOP);
    match dice.below(6) {
        0 => {
            let value = round.to_string();
            within(PATIENCE, "a renewal is requested", || objects::request_renewal(&api, name, &value)).await
        }
        1 => {
            certificate(stage, name, FORBIDDEN).await?;
            sleep(dice.millis(0, 500)).await;
            certificate(stage, name, &host).await
        }
        2 => stage.delete(&api, &format!("{PASSING}-{}", round % 4)).await,
        3 => certificate(stage, &format!("{PASSING}-{}", round % 4), &host).await,
        _ => certificate(stage, name, &host).await,
    }
}

async fn vault(stage: &Stage<'_>, dice: &mut Dice, _: u64) -> Result<()> {
    renew_in_vault(stage, STANDING[dice.below(4) as usize])
}

async fn registration(stage: &Stage<'_>, dice: &mut Dice, round: u64) -> Result<()> {
    match OFFENCES.get(dice.below(6) as usize) {
        Some(offence) => hub::offend(stage, offence).await,
        None => hub::claim(stage, round).await,
    }
}

async fn volumes(stage: &Stage<'_>, dice: &mut Dice, _: u64) -> Result<()> {
    let Some(volumes) = &stage.volumes else { return Ok(()) };
    match dice.below(4) {
        0 => volumes.offend(stage).await,
        number => volumes.start(stage, &format!("{PASSING}-{number}")).await,
    }
}

async fn policies(stage: &Stage<'_>, dice: &mut Dice, round: u64) -> Result<()> {
    let Some(traffic) = &stage.traffic else { return Ok(()) };
    match dice.below(4) {
        0 => traffic.start(stage, &format!("sender-{}", round % 3)).await,
        1 => traffic.toggle_policy(stage, round).await,
        _ => traffic.revise_policy(stage, round).await,
    }
}

/// For the name `HOST.test`.
async fn certificate(stage: &Stage<'_>, name: &str, host: &str) -> Result<()> {
    let spec =
        json!({ "issuerRef": { "name": ISSUER }, "duration": "6h", "dnsNames": [format!("{host}.test")] });
    stage.apply(&objects::certificate(SHOP, name, spec)).await.map(drop)
}

async fn ingress(stage: &Stage<'_>, namespace: &str, name: &str) -> Result<()> {
    let uri = keyvault::uri(VAULT, name);
    stage.apply(&keyvault::ingress(namespace, name, CLASS, &uri, Some("keyvault"))).await.map(drop)
}

fn renew_in_vault(stage: &Stage<'_>, name: &str) -> Result<()> {
    let issued = Issued::new(&format!("{name}.test"))?;
    stage.grounds.azure.put(VAULT, name, &issued.content()?);
    stage.in_vault.borrow_mut().insert(name.to_owned(), tls::serial(&issued.leaf.certificate)?);
    Ok(())
}
