//! Whether the hub Secret will do.

use anyhow::{Context, Result, ensure};
use api::ocm::{Identity, agent_name};
use jiff::Timestamp;
use kube::config::Kubeconfig;

use super::SecretOption;
use crate::driver::Credential;
use crate::kubeconfig::Hub;
use crate::secret::{AGENT_NAME_FILE, CLUSTER_NAME_FILE, Files, KUBECONFIG_FILE, text};

pub(super) struct Standing {
    /// The agent's name, if a flag or the Secret gives one.
    pub(super) agent: Option<String>,
    /// The place among the bootstrap hubs of the one that the Secret is for.
    pub(super) home: Option<usize>,
    pub(super) credential: Result<Credential>,
}

/// It is valid if its kubeconfig leads to one of `hubs`, and the driver finds our credential, unexpired.
pub(super) fn judge(option: &SecretOption, files: &Files, hubs: &[&Hub], now: Timestamp) -> Standing {
    let agent = option.agent.clone().or_else(|| agent_name(text(files, AGENT_NAME_FILE)?).ok());
    let home = || {
        let text = text(files, KUBECONFIG_FILE).context("there is no kubeconfig")?;
        let stored = Hub::of(&Kubeconfig::from_yaml(text).ok().context("its kubeconfig is unreadable")?)?;
        ensure!(
            crate::secret::text(files, CLUSTER_NAME_FILE) == Some(&option.cluster),
            "it is for another cluster's name"
        );
        let home = hubs.iter().position(|hub| hub.fingerprint() == stored.fingerprint());
        home.context("its server, proxy, CA or cluster name differs from the bootstrap kubeconfig's")
    };
    let home = home();
    Standing {
        home: home.as_ref().ok().copied(),
        credential: home.and_then(|_| {
            let identity = Identity {
                cluster: option.cluster.clone(),
                agent: agent.clone().context("it has no agent-name")?,
            };
            let credential = option.driver.credential(files, &identity)?;
            ensure!(credential.not_after > now, "its credential ended at {}", credential.not_after);
            Ok(credential)
        }),
        agent,
    }
}
