//! Carries out a schedule.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use e2e::keyvault::{Operator, Reply};
use e2e::node::AGENT;
use e2e::{ActiveRule, Fault, Rule, within};
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use tokio::time::sleep;

use crate::PATIENCE;
use crate::churn::VAULT;
use crate::fleet::Seat;
use crate::schedule::{Blow, Kind};
use crate::stage::Stage;

/// What a jump leaves of a credential's life. It is longer than [`PATIENCE`].
pub(crate) const MARGIN: SignedDuration = SignedDuration::from_mins(5);

/// Returns once the last fault has ended.
pub(crate) async fn inject(stage: &Stage<'_>, schedule: Vec<Blow>) -> Result<()> {
    let mut lasting = Vec::new();
    for (number, blow) in schedule.into_iter().enumerate() {
        sleep(blow.pause).await;
        let _no_other_restart = stage.restarting.lock().await;
        let (seat, leads) = victim(stage, &blow).await?;
        let whom = match blow.kind {
            Kind::ClockForward | Kind::ClockBack | Kind::ApiServerRestart => "",
            _ => &seat.name,
        };
        let line = format!("{:.3} #{} {:?} {:?} {whom}", Timestamp::now(), number + 1, blow.kind, blow.span);
        stage.history.borrow_mut().push(line);
        stage.count(&format!("Faults: {:?}", blow.kind));
        let rules = strike(stage, &blow, seat, leads).await?;
        if !rules.is_empty() || blow.kind == Kind::SilentWatches {
            lasting.push(tokio::spawn(async move {
                sleep(blow.span).await;
                rules.iter().map(ActiveRule::hits).sum::<usize>()
            }));
        }
    }
    let spoiled = try_join_all(lasting).await?.into_iter().sum();
    stage.tally.borrow_mut().insert("Faults: requests spoiled".to_owned(), spoiled);
    Ok(())
}

/// A program's leader, or any of its replicas while it has none.
async fn victim<'a>(stage: &'a Stage<'_>, blow: &Blow) -> Result<(&'a Seat, bool)> {
    let fits = |seats: &&Vec<Seat>| blow.kind != Kind::LeaderCutOff || seats.len() > 1;
    let programs: Vec<_> = stage.fleet.programs.iter().filter(fits).collect();
    let seats = programs[blow.turn % programs.len()];
    let leader = || async {
        for seat in seats.iter().filter(|_| seats.len() > 1) {
            if seat.leads().await? {
                return Ok(seat);
            }
        }
        anyhow::bail!("no replica of {} leads", seats[0].install.name)
    };
    if blow.kind == Kind::LeaderCutOff {
        return Ok((within(PATIENCE, "there is a leader to cut off", leader).await?, true));
    }
    Ok(leader().await.map_or((&seats[blow.choice / 64 % seats.len()], false), |seat| (seat, true)))
}

/// The rules that it returns stay for the blow's span.
async fn strike(stage: &Stage<'_>, blow: &Blow, seat: &Seat, leads: bool) -> Result<Vec<ActiveRule>> {
    let spoil = |methods: &[&str], fault| {
        Ok(methods.iter().map(|method| seat.proxy.add(Rule::new(method, "", fault))).collect())
    };
    let (azure, uses_azure) = (&stage.grounds.azure, seat.install.namespace == Operator::NAMESPACE);
    match blow.kind {
        Kind::Kill => kill(stage, seat, leads && !(blow.choice / 256).is_multiple_of(8)).await?,
        Kind::Throttle => {
            if uses_azure {
                azure.throttle(VAULT, Some(1), 2);
            }
            return spoil(&["*"], Fault::Throttle);
        }
        Kind::ServerError => {
            if uses_azure {
                azure.answer(VAULT, Reply::error(500, "InternalError", None), 2);
            }
            return spoil(&["*"], Fault::Fail(500));
        }
        Kind::LostReplies => return spoil(&["POST", "PUT", "PATCH", "DELETE"], Fault::CutAfter),
        Kind::LeaderCutOff => {
            let rules = spoil(&["*"], Fault::CutBefore);
            seat.proxy.silence_watches("", blow.span);
            return rules;
        }
        Kind::SilentWatches => _ = seat.proxy.silence_watches("", blow.span),
        Kind::ExpiredWatches => _ = seat.proxy.expire_watches(""),
        Kind::ClockForward => {
            let span = SignedDuration::try_from(blow.span)?;
            all_outlast(stage, span + MARGIN).await?;
            stage.calendar.jump(span)?;
        }
        Kind::ClockBack => stage.calendar.jump(-SignedDuration::try_from(blow.span)?)?,
        Kind::ApiServerRestart => stage.plane.restart_api_server().await?,
    }
    Ok(Vec::new())
}

/// Waits for the renewal of each credential that has less than `span` left, and so is overdue.
pub(crate) async fn all_outlast(stage: &Stage<'_>, span: SignedDuration) -> Result<()> {
    within(PATIENCE, "overdue credentials are renewed", || async {
        let (name, left) =
            stage.ledger.borrow().first_to_end(stage.calendar.now()).context("there is none")?;
        ensure!(left > span, "EXPIRED: {name} is not renewed, with {left:#} left");
        Ok(())
    })
    .await
}

/// Kills and restarts each replica of a program, as a change of its flags needs.
pub(crate) async fn restart(stage: &Stage<'_>, program: &str) -> Result<()> {
    let _no_other_restart = stage.restarting.lock().await;
    for seat in stage.fleet.seats().filter(|seat| seat.install.name == program) {
        kill(stage, seat, seat.leads().await?).await?;
    }
    Ok(())
}

/// A dead leader's Lease runs for 15 seconds, in which no other fault would find its program at work. So most
/// are freed.
async fn kill(stage: &Stage<'_>, seat: &Seat, frees_lease: bool) -> Result<()> {
    let begun = Instant::now();
    seat.kill()?;
    if frees_lease {
        let leases = Api::<Lease>::namespaced(stage.client.clone(), seat.install.namespace);
        let listed = leases.list(&ListParams::default()).await?;
        // Any later, and the holder could be the standby.
        for mut lease in listed.into_iter().filter(|_| begun.elapsed() < Duration::from_secs(2)) {
            lease.spec.get_or_insert_default().holder_identity = None;
            // After a conflict, the Lease just runs out.
            let _ = leases.replace(&lease.name_any(), &PostParams::default(), &lease).await;
        }
    }
    seat.spawn(stage.plane).await?;
    match &stage.volumes {
        Some(volumes) if seat.install.name == AGENT => volumes.node.kubelet.register(None).await,
        _ => Ok(()),
    }
}
