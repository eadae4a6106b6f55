//! What the program checks before it starts: its rights, and other projects' CRDs.

use anyhow::{Result, ensure};
use api::routing::GATEWAY_GROUP;
use common::lease;
use common::preflight::Right;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod, Secret, ServiceAccount};
use k8s_openapi::api::networking::v1::Ingress;
use kube::Client;

use crate::cluster::{owner_api, provider_class_api};
use crate::flags::{Flags, Mode};
use crate::names::{DRIVER_GROUP, NGINX_GROUP};
use crate::owner::Kind;

const WATCH: &[&str] = &["list", "watch"];

/// All but the right to ask for ServiceAccounts' tokens, which each namespace gives or withholds.
///
/// No Deployment is ever deleted, but with OwnerReferencesPermissionEnforcement it takes `delete` to adopt one.
pub(crate) fn needed(flags: &Flags, namespace: &str) -> Vec<Right> {
    let classes = |verbs| Right::to_resource(DRIVER_GROUP, "secretproviderclasses", verbs);
    let mut rights = match flags.mode {
        Mode::Csi => vec![
            classes(&["list", "watch", "create", "patch", "delete"]),
            Right::to::<Deployment>(&["get", "list", "watch", "create", "patch", "delete"]),
            Right::to::<Event>(&["list", "watch", "create", "patch"]),
            Right::to::<Pod>(&["get"]),
            Right::to::<Secret>(if flags.watch_secrets { &["get", "list", "watch"] } else { &[] }),
        ],
        Mode::Direct => vec![
            classes(&["list", "watch", "patch", "delete"]),
            Right::to::<Deployment>(&["get", "patch", "delete"]),
            Right::to::<Event>(&["create", "patch"]),
            Right::to::<Pod>(&["list"]),
            Right::to::<Secret>(&["get", "list", "watch", "create", "patch", "delete"]),
        ],
    };
    rights.extend([Right::to::<Ingress>(&["list", "watch", "patch"]), Right::to::<ServiceAccount>(WATCH)]);
    rights.push(Right::to::<Namespace>(&["get"]));
    // A listener can name an Ingress's Secret, so Gateways are watched even when they are not served.
    let gateway_verbs = if flags.enable_gateway_tls { &["list", "watch", "patch"] } else { WATCH };
    rights.push(Right::to_resource(GATEWAY_GROUP, "gateways", gateway_verbs));
    if flags.ingress_class.is_empty() {
        rights.push(Right::to_resource(NGINX_GROUP, "nginxingresscontrollers", WATCH));
    }
    if !flags.disable_leader_election {
        rights.extend(lease::rights(namespace, crate::PROGRAM));
    }
    rights
}

pub(crate) async fn check_crds(flags: &Flags, client: &Client) -> Result<()> {
    ensure!(
        flags.mode == Mode::Direct || provider_class_api(client).is_served().await?,
        "the CRD secretproviderclasses.{DRIVER_GROUP} is not installed; \
         install the Secrets Store CSI driver, or give --mode=direct"
    );
    ensure!(
        !flags.enable_gateway_tls || owner_api(client, Kind::Gateway).is_served().await?,
        "the CRD gateways.{GATEWAY_GROUP} is not installed at v1; install Gateway API, or drop --enable-gateway-tls"
    );
    Ok(())
}
