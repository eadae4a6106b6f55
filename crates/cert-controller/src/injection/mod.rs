//! INTERFACE ONLY.
#![allow(dead_code, unused_variables)]

use common::preflight::Right;

use crate::term::Term;

#[derive(clap::Args, Clone, Debug)]
#[group(skip)]
pub(crate) struct Flags {}

impl Flags {
    /// The rights without which the program stays unready.
    pub(crate) fn rights(&self) -> Vec<Right> {
        Vec::new()
    }
}

/// Works until shutdown, if the flags say so. It is called on the leader once the caches are listed, and only
/// with the operator.
pub(crate) async fn run(term: &Term<'_>, flags: &Flags) {}

impl Flags {
    /// Refuses bad flags, before anything else happens.
    pub(crate) fn check(&self, operator: bool) -> anyhow::Result<()> {
        Ok(())
    }
}

/// Serves the webhook on every replica, and returns only with an error that ends the program. It is first
/// polled before the program turns ready, so a `process.unready` taken at once holds `/readyz` back. It is
/// dropped when the leader's work has drained.
pub(crate) async fn serve(
    process: &common::process::Process,
    flags: &crate::flags::Flags,
    authorities: crate::ca::Authorities,
) -> anyhow::Error {
    std::future::pending().await
}

/// The labelled Pods, for one term as the leader.
pub(crate) struct Pods {}

impl Pods {
    /// `certificates` wakes a Certificate.
    pub(crate) fn new(
        process: &common::process::Process,
        flags: &crate::flags::Flags,
        certificates: common::workqueue::Queue,
    ) -> Self {
        Self {}
    }

    /// The value of `${SERVICE_ACCOUNT}` for a Certificate whose controller is the Pod `owner`. `Pending` while
    /// that cannot be known, as before the first list: the Certificate is then left alone until it is woken.
    pub(crate) fn account_of(
        &self,
        certificate: &common::Key,
        declared: &crate::certificate::Declared,
        owner: &k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference,
    ) -> std::task::Poll<Option<String>> {
        std::task::Poll::Ready(None)
    }
}
