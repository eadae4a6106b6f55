//! Keeps a request's key in the pending Secret, so that the next leader goes on with that request.

use std::time::Duration;

use anyhow::{Context, Result};
use api::ocm::{Identity, agent_name};
use pki::{KeyKind, PrivateKey};
use tokio::time::timeout;
use tracing::warn;

use super::SecretController;
use crate::application::Application;
use crate::secret::Pending;

/// How often a renewal tries the pending Secret before it goes ahead without.
const TRIES: u8 = 4;
/// For each try. The shortest token is renewed two minutes before its end.
const PATIENCE: Duration = Duration::from_secs(5);

impl SecretController<'_> {
    /// Takes up the key that an earlier run left, or stores a new one.
    pub(super) async fn begin(&mut self, purpose: String) -> Result<Application> {
        let earlier = self.store.pending().await?;
        let agent = self
            .agent
            .clone()
            .or_else(|| agent_name(&earlier.as_ref()?.agent).ok())
            .map_or_else(random_name, Ok)?;
        let usable =
            earlier.filter(|it| it.purpose == purpose && it.agent == agent && self.refusals.is_none());
        self.has_pending = true;
        let key = match usable.and_then(|it| PrivateKey::from_pem(it.key_pem.as_bytes()).ok()) {
            Some(key) => key,
            None => {
                let key = PrivateKey::generate(KeyKind::P256)?;
                self.store
                    .save_pending(Pending {
                        agent: agent.clone(),
                        purpose: purpose.clone(),
                        key_pem: key.to_pem()?,
                    })
                    .await?;
                key
            }
        };
        Ok(Application::new(
            Identity { cluster: self.option.cluster.clone(), agent },
            purpose,
            key,
            self.option.expiration_seconds,
        ))
    }

    /// The same, but the credential must not lapse for want of a second Secret, as under a quota.
    pub(super) async fn begin_renewal(&mut self, purpose: String, agent: String) -> Result<Application> {
        let outcome = timeout(PATIENCE, self.begin(purpose.clone())).await;
        let outcome = outcome.context("no answer about the pending Secret").flatten();
        self.false_starts = if outcome.is_ok() { 0 } else { (self.false_starts + 1) % TRIES };
        match outcome {
            Err(error) if self.false_starts == 0 => {
                self.complain(format!("a restart would not resume this renewal: {error:#}"));
                let identity = Identity { cluster: self.option.cluster.clone(), agent };
                let key = PrivateKey::generate(KeyKind::P256)?;
                Ok(Application::new(identity, purpose, key, self.option.expiration_seconds))
            }
            outcome => outcome,
        }
    }

    /// Sees that no later leader asks with a key that was refused. The agent's name stays stored.
    pub(super) async fn discard_key(&self, agent: String, purpose: String) {
        if let Err(error) = self.store.save_pending(Pending { agent, purpose, key_pem: String::new() }).await
        {
            warn!("cannot discard the refused key: {error}");
        }
    }

    /// For a credential that does not seem due: whether an earlier leader, which may have known the hub's time
    /// better, began its `renewal`. Any other pending Secret is deleted.
    pub(super) async fn inherits(&mut self, renewal: &str) -> Result<bool> {
        if !self.has_pending {
            return Ok(false);
        }
        // Once this leader has stored a credential, what is pending is its own finished request.
        if self.received.is_none()
            && self.store.pending().await?.is_some_and(|it| it.purpose == renewal && !it.key_pem.is_empty())
        {
            return Ok(true);
        }
        self.store.delete_pending().await?;
        self.has_pending = false;
        Ok(false)
    }
}

fn random_name() -> Result<String> {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";
    let mut bytes = [0; 5];
    openssl::rand::rand_bytes(&mut bytes)?;
    Ok(bytes.iter().map(|byte| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()])).collect())
}
