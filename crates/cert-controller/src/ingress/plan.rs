//! What to do about one Certificate, given all who ask for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use api::kubeca::Certificate;
use api::routing::items;
use common::metadata::controller;
use common::{Key, Object};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::{Value, json};

use super::owner::{Owner, Terms, kind_of};

/// The part of a Certificate that follows its owners. Other fields are the user's.
#[derive(Debug, PartialEq)]
pub(super) struct Shape {
    pub(super) terms: Terms,
    pub(super) hosts: BTreeSet<String>,
    pub(super) owners: Vec<OwnerReference>,
}

/// What is cached of a Certificate that has our label.
pub(super) struct Held {
    pub(super) uid: String,
    pub(super) version: String,
    pub(super) deleting: bool,
    pub(super) shape: Shape,
}

impl Held {
    pub(super) fn summarise(object: Object<Certificate>) -> Self {
        let (metadata, spec) = (object.metadata, &object.spec);
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let terms = Terms {
            issuer: text(&spec["issuerRef"]["name"]).unwrap_or_default(),
            profile: text(&spec["profile"]),
            duration: text(&spec["duration"]),
            renew_before: text(&spec["renewBefore"]),
        };
        let hosts = items(&spec["dnsNames"]).filter_map(text).collect();
        Self {
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
            shape: Shape { terms, hosts, owners: metadata.owner_references.unwrap_or_default() },
        }
    }
}

impl Shape {
    /// As a merge patch, and as the body of a create, where the API server drops the nulls.
    pub(super) fn to_json(&self, key: &Key) -> Value {
        let Terms { issuer, profile, duration, renew_before } = &self.terms;
        json!({
            "metadata": { "ownerReferences": self.owners },
            "spec": {
                "issuerRef": { "name": issuer },
                "profile": profile,
                "duration": duration,
                "renewBefore": renew_before,
                "secretName": key.name(),
                "dnsNames": self.hosts,
            },
        })
    }
}

pub(super) struct Observed<'a> {
    pub(super) key: &'a Key,
    pub(super) held: Option<Arc<Held>>,
    /// The owners that name the Secret now.
    pub(super) claimants: Vec<Arc<Owner>>,
    /// Whether one of the Certificate's owners lives on, and does not name the Secret.
    pub(super) is_withdrawn: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Plan {
    Leave,
    /// Its controller is not an Ingress or Gateway.
    Foreign,
    Write(Shape),
    Delete,
}

impl Observed<'_> {
    /// The claimant whose terms count: the present controller, or else the oldest.
    pub(super) fn lead(&self) -> Option<&Arc<Owner>> {
        let present = self.held.as_ref().and_then(|held| controller(&held.shape.owners));
        let is_present = |owner: &Owner| present.is_some_and(|it| it.uid == owner.uid);
        self.claimants.iter().min_by_key(|owner| (!is_present(owner), owner.created, owner.kind, &owner.key))
    }

    /// The claimants whose terms differ from the lead's.
    pub(super) fn overruled(&self) -> impl Iterator<Item = &Arc<Owner>> {
        let lead = self.lead().and_then(|owner| terms(owner));
        self.claimants.iter().filter(move |owner| terms(owner) != lead)
    }
}

fn terms(owner: &Owner) -> Option<&Terms> {
    owner.wish.as_ref().map(|wish| &wish.terms)
}

pub(super) fn plan(seen: &Observed<'_>) -> Plan {
    let stored = seen.held.as_ref().map_or(&[][..], |held| &held.shape.owners);
    if seen.held.as_ref().is_some_and(|held| held.deleting) {
        return Plan::Leave;
    } else if controller(stored).is_some_and(|owner| kind_of(owner).is_none()) {
        return Plan::Foreign;
    }
    let Some((lead, terms)) = seen.lead().and_then(|lead| Some((lead, terms(lead)?.clone()))) else {
        // The Certificate of a deleted owner is left to the garbage collector, which honours --cascade=orphan.
        return if seen.is_withdrawn { Plan::Delete } else { Plan::Leave };
    };
    let wishes = seen.claimants.iter().filter_map(|owner| owner.wish.as_ref()?.hosts.get(seen.key.name()));
    let hosts: BTreeSet<_> = wishes.flatten().cloned().collect();
    let others = stored.iter().filter(|owner| kind_of(owner).is_none()).cloned();
    let owners = others.chain(seen.claimants.iter().map(|owner| owner.reference(owner.uid == lead.uid)));
    let shape = Shape { terms, hosts, owners: owners.collect() };
    if shape.hosts.is_empty() && seen.is_withdrawn {
        return Plan::Delete;
    } else if shape.hosts.is_empty() || seen.held.as_ref().is_some_and(|held| held.shape == shape) {
        return Plan::Leave;
    }
    Plan::Write(shape)
}
