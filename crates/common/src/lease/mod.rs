//! Leader election on a Lease, with the timings and fields of Kubernetes' own controllers.
//!
//! No decision compares clocks across nodes. A standby takes over when it has itself seen the Lease
//! unchanged for the Lease's duration, and a leader steps down sooner than that after it last *began* a
//! renewal that succeeded. `kube-lease-manager` does neither: a leader that is cut off keeps leading.

mod crowd;
mod election;
mod gauge;

use k8s_openapi::api::coordination::v1::Lease;

pub use self::crowd::Crowd;
pub use self::election::Election;
pub use self::gauge::LeaderGauge;
use crate::lock;
use crate::preflight::Right;
use crate::process::Process;

/// Runs `term` whenever this process holds the Lease `name`, or at once if there is no name, until shutdown. A
/// term is dropped the moment that the Lease is lost, and must end soon after shutdown. A standby is ready.
pub async fn lead<F: Future<Output = ()>>(process: &Process, name: Option<&str>, term: impl Fn() -> F) {
    lead_among(process, name, &Crowd::default(), term).await;
}

/// The same among many candidates, each of which then reads the Lease less often.
pub async fn lead_among<F: Future<Output = ()>>(
    process: &Process,
    name: Option<&str>,
    crowd: &Crowd,
    term: impl Fn() -> F,
) {
    let gauge = LeaderGauge::register(&mut lock(&process.registry));
    let term = || async {
        let _at_work = gauge.raise();
        term().await;
    };
    process.finish_starting();
    let Some(name) = name else { return term().await };
    let mut election = Election::new(process, name);
    election.crowd = crowd.clone();
    election.stand(&process.shutdown, term).await;
    election.release().await;
}

/// The rights that an election on the Lease `name` needs.
pub fn rights(namespace: &str, name: &str) -> [Right; 2] {
    let leases = |verbs| Right::to::<Lease>(verbs).in_namespace(namespace);
    [leases(&["create"]), leases(&["get", "update"]).named(name)]
}
