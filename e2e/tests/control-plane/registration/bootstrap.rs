//! Getting the first credential, and bootstrap kubeconfigs that are wrong or change.

use anyhow::{Context, Result, ensure};
use e2e::authority::Credential;
use e2e::registration::{AVAILABLE, Agent, Files};
use e2e::{Tunnel, eventually};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use openssl::base64::{decode_block, encode_block};
use serde_json::json;

use super::scene::{Scene, with_field, with_void_token};

/// Keeps the signer from answering the requests of one cluster, as on a hub that signs no client certificates.
const NO_SIGNING: &str = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-signing}
spec:
  matchConstraints:
    objectSelector:
      matchLabels: {open-cluster-management.io/cluster-name: unsigned}
    resourceRules:
      - apiGroups: [certificates.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [certificatesigningrequests/status]
  validations:
    - expression: 'false'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-signing}
spec: {policyName: no-signing, validationActions: [Deny]}
";

#[tokio::test]
async fn restarts_while_approval_is_pending_leave_one_request_that_completes_the_join() -> Result<()> {
    let scene = Scene::new("restless").await?;
    scene.agent.set_bootstrap(&scene.hub.unlisted)?;
    let mut program = scene.agent.spawn().await?;
    let request = scene.cluster.pending_request().await?;
    for _ in 0..5 {
        program.kill()?;
        program = scene.agent.spawn().await?;
        program.wait_until_unready(&format!("kubectl certificate approve {request}")).await?;
    }

    scene.cluster.approve(&request).await?;
    scene.cluster.accept(true).await?;
    program.wait_until_ready().await?;
    assert_eq!(scene.cluster.requests().await?.len(), 1);
    eventually("the pending Secret is gone", || async {
        ensure!(
            scene.agent.secrets.get_opt(&format!("{}-pending", Agent::SECRET)).await?.is_none(),
            "it is there"
        );
        Ok(())
    })
    .await
}

#[tokio::test]
async fn an_agent_joins_without_a_restart_once_a_wrong_proxy_is_corrected() -> Result<()> {
    let scene = Scene::new("misrouted").await?;
    let (wrong, right) = (Tunnel::start(&scene.other.plane)?, Tunnel::start(&scene.hub.plane)?);
    scene.agent.set_bootstrap(&with_field(&scene.hub.listed, "proxy-url", &wrong.url()))?;
    let program = scene.agent.spawn().await?;
    program.wait_until_unready("cannot join").await?;

    scene.agent.set_bootstrap(&with_field(&scene.hub.listed, "proxy-url", &right.url()))?;
    program.wait_until_ready().await?;
    assert!(right.connections() > 0, "the agent went round its proxy");
    assert_eq!(scene.stored_hub().await?["proxy-url"], right.url());
    Ok(())
}

#[tokio::test]
async fn an_agent_joins_without_a_restart_once_a_wrong_ca_is_corrected() -> Result<()> {
    let scene = Scene::new("mistrusting").await?;
    let ca = encode_block(&Credential::root("another hub")?.certificate_pem()?);
    scene.agent.set_bootstrap(&with_field(&scene.hub.listed, "certificate-authority-data", &ca))?;
    let program = scene.agent.spawn().await?;
    program.wait_until_unready("cannot join").await?;
    assert!(scene.cluster.requests().await?.is_empty());

    scene.agent.set_bootstrap(&scene.hub.listed)?;
    program.wait_until_ready().await
}

#[tokio::test]
async fn a_request_that_is_approved_but_never_signed_is_not_repeated_and_tokens_are_suggested() -> Result<()>
{
    let mut scene = Scene::new("unsigned").await?;
    scene.hub.plane.apply(NO_SIGNING).await?;
    scene.agent.set_bootstrap(&scene.hub.unlisted)?;
    scene.agent.shift_clock(0)?;
    let program = scene.agent.spawn().await?;
    let request = scene.cluster.pending_request().await?;
    let requests = Api::<CertificateSigningRequest>::all(scene.cluster.client.clone());
    eventually("the signer is barred", || async {
        let (dry_run, patch) = (PatchParams::default().dry_run(), Patch::Merge(json!({ "status": {} })));
        let error = requests.patch_status(&request, &dry_run, &patch).await.err().context("it is not")?;
        ensure!(error.to_string().contains("no-signing"), "{error}");
        Ok(())
    })
    .await?;

    scene.cluster.approve(&request).await?;
    program.wait_until_unready("is approved; waiting for the answer").await?;
    assert!(!program.logs().contains("--registration-auth=token"), "{}", program.logs());
    scene.agent.shift_clock(121)?;
    program.wait_until_unready("the hub has not signed it").await?;
    program.wait_until_unready("--registration-auth=token").await?;
    let names: Vec<_> = scene.cluster.requests().await?.iter().map(|it| it.name_any()).collect();
    assert_eq!(names, [request]);
    Ok(())
}

#[tokio::test]
async fn a_denied_request_is_followed_by_one_with_a_new_key_a_minute_later() -> Result<()> {
    let mut scene = Scene::new("rebuffed").await?;
    scene.agent.set_bootstrap(&scene.hub.unlisted)?;
    scene.agent.shift_clock(0)?;
    let program = scene.agent.spawn().await?;
    let first = scene.cluster.pending_request().await?;
    scene.hub.plane.kubectl(&["certificate", "deny", &first]).await?;
    program.wait_until_unready("asking again at").await?;
    assert_eq!(scene.cluster.requests().await?.len(), 1);

    scene.agent.shift_clock(61)?;
    assert_ne!(scene.cluster.pending_request().await?, first);
    Ok(())
}

#[tokio::test]
async fn a_restart_after_a_denial_keeps_the_agents_name_and_drops_its_key() -> Result<()> {
    let scene = Scene::new("spurned").await?;
    scene.agent.set_bootstrap(&scene.hub.unlisted)?;
    let program = scene.agent.spawn().await?;
    let first = scene.cluster.pending_request().await?;
    let pending = scene.agent.secrets.get(&format!("{}-pending", Agent::SECRET)).await?.data.unwrap();
    scene.hub.plane.kubectl(&["certificate", "deny", &first]).await?;
    program.wait_until_unready("asking again at").await?;
    program.kill()?;
    scene.hub.plane.kubectl(&["delete", "csr", &first]).await?;

    let _program = scene.agent.spawn().await?;
    let second = scene.cluster.pending_request().await?;
    assert_ne!(second, first);
    scene.cluster.approve(&second).await?;
    let files = scene.agent.changed("tls.crt", &Files::new()).await?;
    assert_eq!(files["agent-name"].as_bytes(), pending["agent-name"].0);
    Ok(())
}

#[tokio::test]
async fn a_refused_bootstrap_credential_is_reported_with_its_remedy() -> Result<()> {
    let scene = Scene::new("lapsed").await?;
    scene.agent.set_bootstrap(&with_void_token(&scene.hub.listed))?;
    let program = scene.agent.spawn().await?;
    program.wait_until_unready("registration-approver bootstrap-kubeconfig").await?;
    assert!(!program.logs().contains("no-longer-valid"), "the token was logged");

    scene.agent.set_bootstrap(&scene.hub.listed)?;
    program.wait_until_ready().await
}

#[tokio::test]
async fn a_restart_with_a_valid_secret_needs_no_bootstrap_credential_and_files_no_request() -> Result<()> {
    let scene = Scene::new("returning").await?;
    assert!(scene.join().await?.terminate().await?.success());
    let before = scene.agent.files().await?;
    scene.agent.set_bootstrap(&with_void_token(&scene.hub.listed))?;

    let program = scene.agent.start().await?;
    scene.cluster.heartbeats(1).await?;
    assert!(scene.agent.files().await? == before, "the Secret has changed");
    assert_eq!(scene.cluster.requests().await?.len(), 1);
    assert!(!program.logs().contains("refuses the credential"), "{}", program.logs());
    Ok(())
}

#[tokio::test]
async fn an_agent_moves_to_the_hub_that_its_bootstrap_kubeconfig_comes_to_name() -> Result<()> {
    let scene = Scene::new("moving").await?;
    let _program = scene.join().await?;
    let before = scene.agent.files().await?;

    scene.agent.set_bootstrap(&scene.other.listed)?;
    scene.other.cluster("moving")?.condition(AVAILABLE, "True").await?;
    assert_eq!(scene.stored_hub().await?["server"], scene.other.plane.url());
    assert_eq!(scene.agent.files().await?["agent-name"], before["agent-name"]);
    Ok(())
}

#[tokio::test]
async fn of_several_hubs_an_agent_takes_the_first_that_works_and_the_next_when_it_is_denied() -> Result<()> {
    let mut scene = Scene::new("choosing").await?;
    scene.agent.set_bootstrap(&with_void_token(&scene.other.listed))?;
    scene.agent.add_bootstrap(&scene.hub.listed)?;
    let _program = scene.join().await?;

    // The preferred hub comes back, which is no reason to leave.
    scene.agent.set_bootstrap(&scene.other.listed)?;
    scene.cluster.heartbeats(2).await?;
    let elsewhere = scene.other.cluster("choosing")?;
    assert!(elsewhere.requests().await?.is_empty());

    scene.cluster.accept(false).await?;
    elsewhere.condition(AVAILABLE, "True").await?;
    assert_eq!(scene.stored_hub().await?["server"], scene.other.plane.url());
    Ok(())
}

#[tokio::test]
async fn a_root_that_the_hubs_ca_gains_or_loses_needs_no_bootstrap_and_stops_no_heartbeat() -> Result<()> {
    let scene = Scene::new("rerooted").await?;
    let program = scene.join().await?;
    let available = scene.cluster.condition(AVAILABLE, "True").await?;
    let field = "certificate-authority-data";
    let in_use = decode_block(scene.hub.listed["clusters"][0]["cluster"][field].as_str().context("no CA")?)?;
    let next = Credential::root("the hub's next CA")?.certificate_pem()?;
    let set_roots = |pem: &[u8]| {
        scene.agent.set_bootstrap(&with_void_token(&with_field(&scene.hub.listed, field, &encode_block(pem))))
    };

    let (both, before) = ([&in_use[..], &next].concat(), scene.agent.files().await?);
    set_roots(&both)?;
    let gained = scene.agent.changed("tls.crt", &before).await?;
    assert_eq!(scene.stored_hub().await?[field], encode_block(&both));

    // The root that the hub still serves with is dropped too soon.
    set_roots(&next)?;
    scene.cluster.condition("ClusterCertificateRotated", "False").await?;
    scene.cluster.heartbeats(1).await?;
    assert!(scene.agent.files().await? == gained, "the Secret has changed");

    set_roots(&in_use)?;
    scene.agent.changed("kubeconfig", &gained).await?;
    assert_eq!(scene.stored_hub().await?[field], encode_block(&in_use));
    scene.cluster.condition("ClusterCertificateRotated", "True").await?;
    assert_eq!(scene.cluster.condition(AVAILABLE, "True").await?, available);
    assert!(!program.logs().contains("refuses the credential"), "{}", program.logs());
    Ok(())
}
