//! Which well-formed requests are approved without a person.

use api::ocm::{HOLDER, token_user};
use jiff::Timestamp;

use super::form::Applicant;
use super::request::{Request, State};
use crate::cluster::Cluster;
use crate::flags::{Driver, Flags, Rejoin};
use crate::holders::Holders;

/// Why a request is left to a person: a word for the metric, and a sentence for the event.
pub(super) type Objection = (&'static str, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Errand {
    /// By someone who is not yet the agent.
    Bootstrap,
    /// By the agent, with its current credential.
    Renewal,
}

pub(super) fn errand(flags: &Flags, request: &Request, applicant: &Applicant) -> Errand {
    let own = match request.driver {
        Driver::Csr => applicant.identity.common_name(),
        Driver::Token => token_user(&flags.token_namespace, &applicant.identity.cluster),
    };
    if request.requester.username == own { Errand::Renewal } else { Errand::Bootstrap }
}

/// A renewal must also pass an access review.
pub(super) fn judge(
    flags: &Flags,
    errand: Errand,
    user: &str,
    agent: &str,
    cluster: Option<&Cluster>,
) -> Result<(), Objection> {
    let object = |reason, message: &str| Err((reason, message.to_owned()));
    let is_listed = !user.is_empty() && flags.auto_approved_csr_users.iter().any(|it| it == user);
    if errand == Errand::Bootstrap && !is_listed {
        return object("UnlistedUser", &format!("{user:?} is not in --auto-approved-csr-users"));
    }
    let Some(cluster) = cluster else { return object("NoCluster", "its ManagedCluster does not exist") };
    let heeds_holder = errand == Errand::Renewal || flags.rejoin != Rejoin::Any;
    match (errand, &cluster.holder) {
        _ if cluster.is_deleted => object("Deleted", "its cluster is being deleted"),
        _ if cluster.is_denied() => object("NotAccepted", "its cluster has been denied"),
        (Errand::Renewal, _) if !cluster.is_accepted => object("NotAccepted", "its cluster is not accepted"),
        (_, Some(holder)) if holder != agent && heeds_holder => object(
            "OtherAgent",
            &format!("agent {holder:?} holds its cluster's name, and it is from agent {agent:?}"),
        ),
        // The bindings of an earlier cluster of this name may not have been removed yet.
        (Errand::Renewal, None) if !cluster.has_joined() => {
            object("OtherAgent", "no agent has joined under its ManagedCluster, so it is from an earlier one")
        }
        (Errand::Renewal, _) => Ok(()),
        _ if flags.rejoin == Rejoin::Manual && cluster.has_joined() => {
            object("Joined", "its cluster has already joined, and --rejoin is manual")
        }
        (_, None) if heeds_holder && cluster.availability() != "Unknown" => {
            object("OtherAgent", "another agent is reporting for its cluster")
        }
        _ => Ok(()),
    }
}

/// Keeps out the agent of a deleted cluster, and one that has been replaced, whatever `--rejoin` says.
pub(super) fn refuse_former_holder(
    agent: &str,
    is_rejoining: bool,
    cluster: &Cluster,
    holders: &Holders,
) -> Result<(), Objection> {
    let may_be_holder = holders.current.as_ref().map_or(cluster.has_joined(), |holder| holder == agent);
    let why = if holders.is_former(agent) {
        format!(
            "agent {agent:?} held its cluster's name earlier, and its old certificates may still be valid, so even \
             an approval gives it no access. Give the agent another --agent-id, or, to trust those certificates \
             again, set the ManagedCluster's annotation {HOLDER} to that name"
        )
    } else if is_rejoining && !may_be_holder {
        "its agent's cluster was deleted, or has another holder; approving it makes that agent the holder"
            .into()
    } else {
        return Ok(());
    };
    Err(("FormerAgent", why))
}

/// Whether an automatic approval of a bootstrap also accepts the cluster, its namespace permitting. An agent can
/// erase the conditions that show a denial, but not the holder.
pub(super) fn is_undecided(cluster: &Cluster) -> bool {
    !cluster.is_accepted && !cluster.is_denied() && cluster.holder.is_none()
}

/// The agent of the cluster's latest approved bootstrap, if a person approved that. Former holders do not count.
pub(super) fn chosen_by_hand<'a>(
    flags: &Flags,
    cluster: &Cluster,
    holders: &Holders,
    requests: &'a [Request],
) -> Option<&'a str> {
    let bootstraps = requests.iter().filter_map(|request| approved_bootstrap(flags, request));
    let latest = bootstraps
        .filter(|(at, _, agent)| *at >= cluster.created && !holders.is_former(agent))
        .max_by_key(|(at, by_hand, _)| (*at, *by_hand));
    latest.and_then(|(_, by_hand, agent)| by_hand.then_some(agent))
}

/// When a well-formed bootstrap was approved, whether by a person, and for which agent.
pub(super) fn approved_bootstrap<'a>(
    flags: &Flags,
    request: &'a Request,
) -> Option<(Timestamp, bool, &'a str)> {
    let (&State::Approved { at, by_hand }, Ok(applicant)) = (&request.state, &request.form) else {
        return None;
    };
    (errand(flags, request, applicant) == Errand::Bootstrap).then_some((
        at,
        by_hand,
        &applicant.identity.agent,
    ))
}

#[cfg(test)]
mod tests {
    use api::ocm::{AVAILABLE, HUB_ACCEPTED, JOINED};
    use clap::Parser;

    use super::Errand::{Bootstrap, Renewal};
    use super::*;

    #[test]
    fn a_cluster_that_has_had_an_agent_is_not_accepted_automatically_even_without_its_conditions() {
        assert!(is_undecided(&Cluster::default()));
        assert!(!is_undecided(&Cluster { holder: Some("a".into()), ..Cluster::default() }));
        assert!(!is_undecided(&Cluster { was_auto_accepted: true, ..Cluster::default() }));
    }

    #[test]
    fn a_former_holder_is_refused_under_its_old_name_and_when_it_says_that_it_is_rejoining() {
        for (agent, is_rejoining, current, has_joined, is_refused) in [
            ("new", false, None, false, false),
            ("former", false, None, false, true),
            ("former", false, Some("a"), true, true),
            ("new", true, None, false, true),
            ("new", true, Some("a"), true, true),
            ("a", true, Some("a"), true, false),
            ("a", true, None, true, false),
        ] {
            let mut cluster = Cluster::default();
            let joined = if has_joined { "True" } else { "False" };
            cluster.conditions.set(JOINED, joined, "R", "", Timestamp::UNIX_EPOCH);
            let holders = Holders {
                current: current.map(str::to_owned),
                former: vec!["former".into()],
                ..Holders::default()
            };
            let outcome = refuse_former_holder(agent, is_rejoining, &cluster, &holders);
            assert_eq!(outcome.is_err(), is_refused, "{agent} {is_rejoining} {current:?} {has_joined}");
        }
    }

    #[test]
    fn each_rule_objects_in_its_own_word() {
        let cluster = |is_accepted, holder: Option<&str>, conditions: &[&str]| {
            let mut cluster =
                Cluster { is_accepted, holder: holder.map(str::to_owned), ..Cluster::default() };
            conditions
                .iter()
                .for_each(|kind| cluster.conditions.set(kind, "True", "R", "", Timestamp::UNIX_EPOCH));
            Some(cluster)
        };
        let joined = |holder| cluster(true, holder, &[HUB_ACCEPTED, JOINED, AVAILABLE]);
        let deleted = joined(None).map(|it| Cluster { is_deleted: true, ..it });
        let cases = [
            ("manual", Bootstrap, "listed", cluster(false, None, &[]), ""),
            ("manual", Bootstrap, "other", cluster(false, None, &[]), "UnlistedUser"),
            ("manual", Bootstrap, "listed", None, "NoCluster"),
            ("manual", Bootstrap, "listed", cluster(true, Some("b"), &[]), "OtherAgent"),
            ("manual", Bootstrap, "listed", joined(Some("a")), "Joined"),
            ("same-agent", Bootstrap, "listed", joined(Some("a")), ""),
            ("same-agent", Bootstrap, "listed", joined(Some("b")), "OtherAgent"),
            ("same-agent", Bootstrap, "listed", joined(None), "OtherAgent"),
            ("same-agent", Bootstrap, "listed", cluster(true, None, &[JOINED]), ""),
            ("any", Bootstrap, "listed", joined(Some("b")), ""),
            ("any", Bootstrap, "listed", cluster(false, None, &[HUB_ACCEPTED]), "NotAccepted"),
            ("any", Bootstrap, "listed", deleted.clone(), "Deleted"),
            ("manual", Renewal, "self", joined(Some("a")), ""),
            ("manual", Renewal, "self", joined(None), ""),
            ("manual", Renewal, "self", joined(Some("b")), "OtherAgent"),
            ("manual", Renewal, "self", cluster(false, None, &[]), "NotAccepted"),
            ("any", Renewal, "self", joined(Some("b")), "OtherAgent"),
            ("manual", Renewal, "self", cluster(true, None, &[HUB_ACCEPTED]), "OtherAgent"),
            ("manual", Renewal, "self", deleted, "Deleted"),
        ];
        for (at, (rejoin, errand, user, cluster, expected)) in cases.into_iter().enumerate() {
            let flags = Flags::parse_from(["x", "--auto-approved-csr-users=listed", "--rejoin", rejoin]);
            let word = judge(&flags, errand, user, "a", cluster.as_ref()).err().map(|(word, _)| word);
            assert_eq!(word.unwrap_or_default(), expected, "row {at}");
        }
    }
}
