//! The ClusterIssuer that `--default-issuer` has the controller apply.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use api::kubeca::ClusterIssuer;
use common::document;
use common::metadata::is_dns_subdomain;
use common::{ApiError, Attempt, Key, Object};
use kube::api::{Patch, PatchParams};
use kube::{Client, Resource, ResourceExt};
use serde_json::{Value, json};

use super::policy::Policy;
use super::reach::Reach;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Only ask whether the API server would take it.
    DryRun,
    Write,
}

pub(crate) struct DefaultIssuer {
    issuer: ClusterIssuer,
    /// As written, so that the API server sees and refuses a misspelt field.
    spec: Value,
}

impl DefaultIssuer {
    pub(crate) fn load(file: &Path) -> Result<Self> {
        let load = || Self::new(&document::read(file)?);
        load().with_context(|| format!("--default-issuer {}", file.display()))
    }

    fn new(manifest: &Value) -> Result<Self> {
        for (key, want) in
            [("apiVersion", ClusterIssuer::api_version(&())), ("kind", ClusterIssuer::kind(&()))]
        {
            ensure!(manifest[key] == *want, "{key}: must be {want}");
        }
        let issuer: ClusterIssuer = document::interpret("", manifest)?;
        ensure!(
            is_dns_subdomain(issuer.metadata.name.as_deref().unwrap_or_default()),
            "metadata.name: must be a lower-case DNS name"
        );
        Policy::new(issuer.spec.policy.as_ref()).map_err(anyhow::Error::msg)?;
        if let Some(problem) = Reach::new(issuer.spec.ca_bundle.as_ref()).problem {
            bail!(problem);
        }
        Ok(Self { issuer, spec: manifest["spec"].clone() })
    }

    pub(crate) fn key(&self) -> Key {
        Key::global(&self.issuer.name_any())
    }

    /// Applies it, unless the cluster has it already.
    pub(crate) async fn apply(&self, client: &Client, mode: Mode) -> Result<(), ApiError> {
        let (key, labels, annotations) = (self.key(), self.issuer.labels(), self.issuer.annotations());
        if let Some(stored) = Object::<ClusterIssuer>::read(client, &key).await?
            && stored.spec == self.spec
            && labels.iter().all(|(key, value)| stored.labels().get(key) == Some(value))
            && annotations.iter().all(|(key, value)| stored.annotations().get(key) == Some(value))
        {
            return Ok(());
        }
        let manifest = json!({
            "apiVersion": ClusterIssuer::api_version(&()),
            "kind": ClusterIssuer::kind(&()),
            "metadata": { "name": key.name(), "labels": labels, "annotations": annotations },
            "spec": self.spec,
        });
        let mut params = PatchParams::apply(crate::PROGRAM).force().validation_strict();
        params.dry_run = mode == Mode::DryRun;
        let applied = Object::<ClusterIssuer>::api(client, "")
            .patch(key.name(), &params, &Patch::Apply(manifest))
            .await;
        applied.map(drop).attempt("apply the default ClusterIssuer", &key)
    }
}
