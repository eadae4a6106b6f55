//! The cluster under test, and the release on it.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::{Controller, binaries, client_from, eventually, manifests, objects};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};

pub(crate) const NAMESPACE: &str = Controller::NAMESPACE;
pub(crate) const RELEASE: &str = "cert-controller";
/// A kubelet with default settings takes up to two minutes to refresh a mounted Secret.
pub(crate) const KUBELET_PATIENCE: Duration = Duration::from_secs(180);

pub(crate) struct Site {
    pub(crate) client: Client,
    kubeconfig: PathBuf,
    _turn: MutexGuard<'static, ()>,
}

impl Site {
    /// Waits for this test's turn, and sees that the chart is installed with its default values.
    pub(crate) async fn installed() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::const_new(());
        let kubeconfig =
            PathBuf::from(env::var_os("TEST_KUBECONFIG").context("run these with `make test-nodes`")?);
        let site = Self { _turn: TURN.lock().await, client: client_from(&kubeconfig).await?, kubeconfig };
        site.namespace(NAMESPACE).await?;
        site.deploy(&chart(), "--reset-values").await?;
        objects::ready(&objects::cluster_issuers(&site.client), "kubeca").await?;
        Ok(site)
    }

    /// Installs or upgrades the release, waits for it, and returns what Helm printed.
    pub(crate) async fn deploy(&self, chart: &Path, flags: &str) -> Result<String> {
        let output = self
            .run("helm", &format!("upgrade --install {RELEASE} --wait {} {flags}", image_values()), &[chart])
            .await?;
        self.rolled_out().await?;
        Ok(output)
    }

    /// Runs Helm in the release's namespace.
    pub(crate) async fn helm(&self, line: &str) -> Result<String> {
        self.run("helm", line, &[]).await
    }

    /// Runs kubectl, in the release's namespace unless the line names another.
    pub(crate) async fn kubectl(&self, line: &str) -> Result<String> {
        self.run("kubectl", line, &[]).await
    }

    pub(crate) async fn run(&self, tool: &str, line: &str, files: &[&Path]) -> Result<String> {
        let mut command = binaries::command(binaries::tool(tool)?);
        command
            .arg("--kubeconfig")
            .arg(&self.kubeconfig)
            .args(["--namespace", NAMESPACE])
            .env("KUBERC", "off");
        command.args(line.split_whitespace()).args(files);
        binaries::output(command).await.with_context(|| format!("{tool} {line}"))
    }

    /// Applies a namespace that admits only restricted pods, and that the script will remove.
    pub(crate) async fn namespace(&self, name: &str) -> Result<Api<DynamicObject>> {
        let labels =
            json!({ "kubetrust.io/test": "true", "pod-security.kubernetes.io/enforce": "restricted" });
        self.apply(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } })).await?;
        Ok(objects::certificates(&self.client, name))
    }

    pub(crate) async fn apply(&self, manifest: Value) -> Result<DynamicObject> {
        manifests::apply_object(&self.client, &manifest).await
    }

    /// Asks the default issuer for a certificate, and returns its status once it is Ready.
    pub(crate) async fn issue(&self, namespace: &str, name: &str) -> Result<Value> {
        let certificates = self.namespace(namespace).await?;
        self.apply(certificate(namespace, name)).await?;
        Ok(objects::ready(&certificates, name).await?.data["status"].take())
    }

    /// The version of each Secret of a namespace, which any write changes.
    pub(crate) async fn secret_versions(&self, namespace: &str) -> Result<BTreeMap<String, Option<String>>> {
        let secrets =
            Api::<Secret>::namespaced(self.client.clone(), namespace).list(&ListParams::default()).await?;
        Ok(secrets.iter().map(|secret| (secret.name_any(), secret.resource_version())).collect())
    }

    pub(crate) async fn replicas(&self) -> Result<Vec<Pod>> {
        Ok(Api::namespaced(self.client.clone(), NAMESPACE).list(&ListParams::default()).await?.items)
    }

    /// Waits until only the current pods are left and one of them leads, and returns its name.
    pub(crate) async fn rolled_out(&self) -> Result<String> {
        self.kubectl("rollout status deployment/cert-controller --timeout=3m").await?;
        eventually("one of two replicas leads", || async {
            let lease = Api::<Lease>::namespaced(self.client.clone(), NAMESPACE)
                .get("kube-ca-leader-election")
                .await?;
            let holder = lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default();
            let pods = self.replicas().await?;
            ensure!(
                pods.len() == 2 && pods.iter().all(|pod| pod.metadata.deletion_timestamp.is_none()),
                "pods are changing"
            );
            pods.iter()
                .map(Pod::name_any)
                .find(|name| holder.starts_with(&format!("{name}_")))
                .context("none leads")
        })
        .await
    }
}

pub(crate) fn chart() -> PathBuf {
    binaries::repository().join("charts/cert-controller")
}

/// No value at all, unless the images are somewhere else than the chart expects.
pub(crate) fn image_values() -> String {
    env::var("TEST_IMAGE_VALUES").map(|values| format!("--set {values}")).unwrap_or_default()
}

pub(crate) fn certificate(namespace: &str, name: &str) -> Value {
    objects::certificate(
        namespace,
        name,
        json!({ "issuerRef": { "name": "kubeca" }, "dnsNames": [format!("{name}.{namespace}.svc")] }),
    )
}
