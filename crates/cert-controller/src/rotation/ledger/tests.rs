use std::sync::LazyLock;

use pki::{Certificate, Chain, KeyKind, PrivateKey, Role, Template, Usages};

use super::*;
use crate::ca::{CaKey, Profile};
use crate::testing::{at, span};

/// A letter for the root and a digit for the intermediate. `e1` ends at 13:00, and `f1` starts then.
static CAS: LazyLock<BTreeMap<String, Ca>> = LazyLock::new(|| {
    let mut cas = BTreeMap::new();
    for letter in ["a", "b", "c", "e", "f"] {
        let template = |name: &str| Template {
            common_name: Some(name.to_owned()),
            usages: Usages::CA,
            role: Role::Ca { path_length: None },
            not_before: at(if letter == "f" { "13:00:00" } else { "00:00:00" }),
            not_after: at("13:00:00") + span(if letter == "e" { "0s" } else { "1000h" }),
            ..Template::default()
        };
        let root_key = PrivateKey::generate(KeyKind::P256).unwrap();
        let root = template(letter).self_sign(&root_key).unwrap();
        let top = Chain::build(root.clone(), &[], &[]).unwrap();
        for name in [format!("{letter}1"), format!("{letter}2")] {
            let key = PrivateKey::generate(KeyKind::P256).unwrap();
            let unsigned = template(&name).prepare(key.public(), &top).unwrap();
            let signature = root_key.sign(&unsigned.digest()).unwrap();
            let chain = Chain::build(unsigned.finish(&signature).unwrap(), &[], std::slice::from_ref(&root));
            let mut ca = Ca::new("ca", chain.unwrap(), CaKey::Local(key)).unwrap();
            ca.serve(Arc::new(Profile::new("peer", span("4h"), span("5m"), Vec::new()).unwrap()));
            cas.insert(name, ca);
        }
    }
    cas
});

#[derive(Default)]
struct Cluster {
    is_busy: bool,
    longest_leaf: Option<Timestamp>,
}

impl Survey for &Cluster {
    fn lacking_roots(&mut self, _: &Ca) -> Option<Vec<String>> {
        None
    }

    fn missed(&mut self, _: &Ca) -> Option<Vec<String>> {
        (!self.is_busy).then(Vec::new)
    }

    fn latest_end(&self, _: &Ca, floor: Timestamp) -> Timestamp {
        self.longest_leaf.map_or(floor, |end| end.max(floor))
    }
}

/// Takes a step with the files `current` or `current next`, stores the ledger, and describes the result.
fn step(ledger: &mut Ledger, files: &str, cluster: &Cluster, now: Timestamp) -> String {
    let mut cas = files.split(' ').map(|name| CAS[name].clone());
    let lineup =
        Lineup::from([("ca".to_owned(), Candidates { current: cas.next().unwrap(), next: cas.next() })]);
    let mut new = ledger.clone();
    if let Err(error) = new.align(&lineup, now) {
        return error.to_string()[..22].to_owned();
    }
    new.advance(&lineup, &mut &*cluster, span("1h"), now);
    *ledger = serde_json::from_slice(&serde_json::to_vec(&new).unwrap()).unwrap();
    ledger.align(&lineup, now).unwrap();
    let ca = &ledger.authority(&lineup)["ca"];
    let roots = Certificate::all_from_pem(ca.roots.as_bytes()).unwrap();
    let roots: String = roots.iter().filter_map(Certificate::common_name).collect();
    let phase = ca.rotation.as_ref().map(|it| format!(" {:?}", it.phase)).unwrap_or_default();
    format!("{} {roots}{phase}", ca.chain.signer().common_name().unwrap())
}

fn walk(cluster: &Cluster, steps: &[(&str, &str, &str)]) -> Ledger {
    let mut ledger = Ledger::default();
    for (time, files, want) in steps {
        assert_eq!(step(&mut ledger, files, cluster, at(time)), *want, "{files} at {time}");
    }
    ledger
}

const SWITCHED: [(&str, &str, &str); 3] = [
    ("10:00:00", "a1 b1", "a1 ab Publishing"),
    ("10:59:59", "a1 b1", "a1 ab Publishing"),
    ("11:00:00", "a1 b1", "b1 ab Reissuing"),
];

fn after_the_switch(steps: &[(&str, &str, &str)]) -> Ledger {
    walk(&Cluster::default(), &[&SWITCHED, steps].concat())
}

#[test]
fn a_root_is_published_for_the_overlap_and_retires_after_the_longest_lifetime() {
    after_the_switch(&[
        ("11:00:01", "a1 b1", "b1 ab Retiring"),
        ("14:59:59", "a1 b1", "b1 ab Retiring"),
        ("15:00:00", "a1 b1", "b1 b"),
        ("15:00:01", "b1", "b1 b"),
    ]);
    assert_eq!(walk(&Cluster::default(), &[("10:00:00", "a1", "a1 a")]), Ledger::default());
}

#[test]
fn the_overlap_starts_only_after_a_full_pass() {
    let busy = Cluster { is_busy: true, ..Cluster::default() };
    let mut ledger = walk(&busy, &[SWITCHED[0], ("20:00:00", "a1 b1", "a1 ab Publishing")]);
    for (time, want) in [("20:00:01", "a1"), ("21:00:00", "a1"), ("21:00:01", "b1")] {
        assert_eq!(step(&mut ledger, "a1 b1", &Cluster::default(), at(time))[..2], *want, "{time}");
    }
}

#[test]
fn a_leaf_from_a_profile_that_was_longer_keeps_its_root() {
    let cluster = Cluster { longest_leaf: Some(at("20:00:00")), ..Cluster::default() };
    let later = [("19:59:59", "b1", "b1 ab Retiring"), ("20:00:00", "b1", "b1 b")];
    walk(&cluster, &[&SWITCHED[..], &later].concat());
}

#[test]
fn files_that_change_midway_take_no_trust_away() {
    let idle = Cluster::default();
    // Withdrawn, promoted early, and exchanged for a third.
    walk(&idle, &[SWITCHED[0], ("10:30:00", "a1", "a1 a")]);
    walk(&idle, &[SWITCHED[0], ("10:30:00", "b1", "b1 ab Retiring")]);
    walk(
        &idle,
        &[SWITCHED[0], ("10:30:00", "a1 c1", "a1 ac Publishing"), ("11:00:00", "a1 c1", "a1 ac Publishing")],
    );
    // Renewed, rolled back, and followed by another.
    after_the_switch(&[("12:00:00", "a1 b2", "b2 ab Retiring"), ("16:00:00", "a1 b1", "b1 b")]);
    after_the_switch(&[("12:00:00", "a1", "a1 ba Retiring"), ("16:00:00", "a1", "a1 a")]);
    after_the_switch(&[
        ("12:00:00", "b1 c1", "b1 abc Publishing"),
        ("13:00:00", "b1 c1", "c1 abc Reissuing"),
        ("15:00:00", "c1", "c1 bc Retiring"),
        ("17:00:00", "c1", "c1 c"),
    ]);
}

#[test]
fn a_retired_ca_comes_back_only_as_a_successor() {
    after_the_switch(&[
        ("15:00:00", "a1 b1", "b1 b"),
        ("16:00:00", "a1", "CA ca has been rotated"),
        ("16:00:00", "a1 c1", "CA ca has been rotated"),
        // A replica whose files lag behind the promotion.
        ("16:00:00", "b1", "b1 b"),
        ("16:00:00", "a1 b1", "b1 b"),
        ("16:00:00", "a1", "CA ca has been rotated"),
        ("16:00:00", "b1 a1", "b1 ba Publishing"),
    ]);
}

#[test]
fn an_unchanged_root_needs_only_reissuing_and_a_swap_is_a_hard_cut() {
    let idle = Cluster::default();
    walk(&idle, &[("10:00:00", "a1 a2", "a2 a Reissuing"), ("10:00:01", "a1 a2", "a2 a")]);
    walk(&idle, &[("10:00:00", "a1 a1", "a1 a"), ("10:00:01", "b1", "b1 b")]);
    after_the_switch(&[("12:00:00", "c1", "c1 c")]);
}

#[test]
fn the_validity_of_both_cas_bounds_the_switch() {
    let idle = Cluster::default();
    let (ending, late) = ("e1 ea Publishing", "a1 af Publishing");
    walk(
        &idle,
        &[
            ("12:00:00", "e1 a1", ending),
            ("12:29:59", "e1 a1", ending),
            ("12:30:00", "e1 a1", "a1 ea Reissuing"),
        ],
    );
    walk(&Cluster { is_busy: true, longest_leaf: None }, &[("13:00:00", "e1 a1", "a1 ea Reissuing")]);
    walk(
        &idle,
        &[("10:00:00", "a1 f1", late), ("12:59:59", "a1 f1", late), ("13:00:00", "a1 f1", "f1 af Reissuing")],
    );
    walk(&idle, &[("13:00:00", "a1 e1", "a1 ae Publishing"), ("20:00:00", "a1 e1", "a1 ae Publishing")]);
}

/// Whatever successors come and go, and whenever they are promoted.
#[test]
fn every_root_that_has_signed_stays_for_the_longest_lifetime() {
    let names = ["a1", "a2", "b1", "b2", "c1"];
    for seed in 0..200_u32 {
        let (mut ledger, mut now, mut signed) = (Ledger::default(), at("00:00:00"), BTreeMap::new());
        let (mut current, mut next, mut signer) = ("a1".to_owned(), "a1", "a1".to_owned());
        for turn in 0..40_u32 {
            let [action, choice, minutes, ..] = pki::sha256(&(seed * 100 + turn).to_be_bytes());
            now += SignedDuration::from_mins(i64::from(minutes / 2));
            match action % 4 {
                0 => (current, next) = (signer.clone(), names[usize::from(choice) % names.len()]),
                1 => current.clone_from(&signer),
                _ => {}
            }
            let cluster = Cluster { is_busy: choice > 200, longest_leaf: None };
            signed.insert(signer[..1].to_owned(), now);
            let result = step(&mut ledger, &format!("{current} {next}"), &cluster, now);
            let mut words = result.split(' ');
            signer = words.next().unwrap().to_owned();
            let roots = words.next().unwrap();
            assert!(roots.contains(&signer[..1]), "seed {seed}: {result}");
            for (root, time) in &signed {
                assert!(
                    roots.contains(root) || *time + span("4h") <= now,
                    "seed {seed}: {result} lacks {root}"
                );
            }
        }
    }
}
