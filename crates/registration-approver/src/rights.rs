//! What the approver checks before it starts: its rights, and the admission policy.

use anyhow::{Result, anyhow};
use api::ocm::ManagedCluster;
use common::admission_policy::RequiredPolicy;
use common::lease;
use common::preflight::Right;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, ServiceAccount};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, RoleBinding};
use kube::Client;

use crate::flags::{Driver, Flags};

/// The API group of rights that stand for no real resource.
pub(crate) const REGISTER_GROUP: &str = "register.open-cluster-management.io";
const POLICY: &str = include_str!("../../../charts/registration-approver/files/policy.yaml");

/// Those that it uses. The API server also wants it to have every right that it grants.
pub(crate) fn needed(flags: &Flags, namespace: &str) -> Vec<Right> {
    const KEEP: &[&str] = &["list", "watch", "create", "patch", "delete"];
    let mut rights = vec![
        Right::to::<ManagedCluster>(&["get", "list", "watch", "patch"]),
        Right::to::<ManagedCluster>(&["patch"]).on_status(),
        Right::to_resource(REGISTER_GROUP, "managedclusters", &["update"]).on("accept"),
        Right::to::<CertificateSigningRequest>(&["list", "watch"]),
        Right::to::<CertificateSigningRequest>(&["patch"]).on("approval"),
        Right::to::<SubjectAccessReview>(&["create"]),
        Right::to::<Namespace>(&["list", "watch", "create", "patch"]),
        Right::to::<ConfigMap>(&["list", "watch", "create", "patch"]).in_namespace(namespace),
        Right::to::<ClusterRole>(KEEP),
        Right::to::<ClusterRoleBinding>(KEEP),
        Right::to::<RoleBinding>(KEEP),
        Right::to::<Lease>(&["get", "list", "watch", "create", "delete"]),
        Right::to::<Event>(&["create"]),
    ];
    let signers = flags.enabled_registration_drivers.iter().map(|driver| driver.signer());
    rights.extend(
        signers.map(|name| Right::to_resource("certificates.k8s.io", "signers", &["approve"]).named(name)),
    );
    let removed = flags.gc_resource_list.0.iter();
    rights.extend(removed.map(|[group, _, plural]| Right::to_resource(group, plural, &["list", "delete"])));
    if flags.has(Driver::Token) {
        let accounts = |verbs| Right::to::<ServiceAccount>(verbs).in_namespace(&flags.token_namespace);
        rights.extend([
            accounts(&["list", "watch", "create", "patch", "delete"]),
            accounts(&["create"]).on("token"),
        ]);
        rights.push(Right::to::<CertificateSigningRequest>(&["patch", "delete"]));
    }
    if !flags.disable_leader_election {
        rights.extend(lease::rights(namespace, crate::PROGRAM));
    }
    rights
}

/// Without the policy, whoever may create a ManagedCluster could create an accepted one.
pub(crate) async fn check_policy(client: &Client) -> Result<()> {
    let checked = RequiredPolicy::new(POLICY, &[]).read_and_check(client).await;
    checked.map(drop).map_err(|problem| {
        anyhow!(
            "{problem}. Without it, any bootstrap user could accept its own cluster; give --no-policy-check only \
             if a webhook guards that"
        )
    })
}
