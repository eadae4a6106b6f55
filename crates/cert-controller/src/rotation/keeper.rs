//! Keeps the CAs of this replica in step with their files and with the CA Secret.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use common::process::Process;
use common::{ApiError, Clock, Key, Object, Selection, secret};
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use kube::core::PartialObjectMeta;
use tokio::sync::{Mutex, MutexGuard, Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::ledger::{self, Ledger};
use crate::ca::config::Source;
use crate::ca::{Authorities, Authority, Lineup, embedded};
use crate::flags::Flags;

const FILE_CHECK: Duration = Duration::from_secs(2);
/// For a read that failed, a key store that was out of reach, and a Secret that we may not watch.
const RETRY: Duration = Duration::from_secs(10);

pub(crate) struct Keeper {
    client: Client,
    clock: Clock,
    pub(super) key: Key,
    held: Mutex<Held>,
    sender: watch::Sender<Arc<Authority>>,
}

/// What the CAs in use were derived from.
#[derive(Default)]
pub(super) struct Held {
    pub(super) is_embedded: bool,
    pub(super) lineup: Lineup,
    /// Aligned with the lineup.
    pub(super) ledger: Ledger,
    /// The Secret as it was last read, and the ledger in it.
    pub(super) stored: Option<(Object<Secret>, Ledger)>,
    /// Why the Secret cannot be followed. It is not written meanwhile.
    pub(super) trouble: Option<String>,
}

impl Keeper {
    /// Loads the CAs, and creates the embedded one if there are no `configured` ones and that is safe.
    pub(crate) async fn open(process: &Process, flags: &Flags, configured: Option<Lineup>) -> Result<Self> {
        let (client, key) = (&process.client, Key::new(&process.namespace, &flags.ca_secret));
        let (now, operator) = (process.clock.now(), flags.enable_operator);
        let secret = match configured {
            None => Some(embedded::read_or_create(client, &key, flags.new_ca, operator, now).await?),
            Some(_) => Object::read(client, &key).await.or_else(|error| unless_optional(error, operator))?,
        };
        let mut held = Held {
            is_embedded: configured.is_none(),
            lineup: configured.unwrap_or_default(),
            ..Held::default()
        };
        let keeper = Self {
            client: client.clone(),
            clock: process.clock.clone(),
            key,
            held: Mutex::default(),
            sender: watch::Sender::default(),
        };
        keeper.absorb(&mut held, secret)?;
        Ok(Self { held: Mutex::new(held), ..keeper })
    }

    pub(crate) fn authorities(&self) -> Authorities {
        self.sender.subscribe()
    }

    pub(super) async fn hold(&self) -> MutexGuard<'_, Held> {
        self.held.lock().await
    }

    /// Follows the Secret and the files, for ever.
    pub(crate) async fn follow(&self, source: Option<&Source>, operator: bool) {
        let changed = Notify::new();
        let watch = async {
            let api = Object::<PartialObjectMeta<Secret>>::api(&self.client, self.key.namespace());
            if operator {
                common::watch(
                    api,
                    &Selection::only(&self.key),
                    |_| changed.notify_one(),
                    |why, _| warn!("{why}"),
                )
                .await;
            }
        };
        let read = async {
            loop {
                match self.refresh(operator).await {
                    Ok(()) if operator => changed.notified().await,
                    Ok(()) => sleep(RETRY).await,
                    Err(error) => {
                        warn!("{error}");
                        let _ = timeout(RETRY, changed.notified()).await;
                    }
                }
            }
        };
        let reload = async {
            if let Some(source) = source {
                self.reload(source).await;
            }
        };
        tokio::join!(watch, read, reload);
    }

    /// Reads the Secret live. One that is lost or damaged leaves the CAs as they are.
    pub(crate) async fn refresh(&self, operator: bool) -> Result<(), ApiError> {
        let mut held = self.hold().await;
        match Object::read(&self.client, &self.key).await {
            Ok(secret) => self.take(&mut held, secret),
            Err(error) => drop(unless_optional(error, operator || held.is_embedded)?),
        }
        Ok(())
    }

    pub(super) fn take(&self, held: &mut Held, secret: Option<Object<Secret>>) {
        let trouble = self.absorb(held, secret).err().map(|error| format!("{error:#}"));
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != held.trouble) {
            warn!("signing from memory: {trouble}");
        }
        held.trouble = trouble;
    }

    fn absorb(&self, held: &mut Held, secret: Option<Object<Secret>>) -> Result<()> {
        let lineup = match &secret {
            Some(secret) if held.is_embedded => embedded::open(secret, &self.key)?,
            None if held.is_embedded => {
                bail!("the CA Secret {} is gone; restore it before a restart", self.key)
            }
            _ => held.lineup.clone(),
        };
        let stored =
            secret.map(|secret| self.ledger_in(&secret).map(|ledger| (secret, ledger))).transpose()?;
        // The leader writes a lost ledger back from memory.
        let ledger = stored.as_ref().map_or(&held.ledger, |(_, ledger)| ledger).clone();
        self.adopt(held, lineup, ledger, false)?;
        held.stored = stored;
        Ok(())
    }

    fn ledger_in(&self, secret: &Object<Secret>) -> Result<Ledger> {
        let Some(json) = secret::file(secret, ledger::FILE) else { return Ok(Ledger::default()) };
        serde_json::from_slice(&json).with_context(|| {
            format!("{} in the CA Secret {} is damaged; restore it from a backup", ledger::FILE, self.key)
        })
    }

    async fn reload(&self, source: &Source) {
        let mut pause = FILE_CHECK;
        loop {
            sleep(pause).await;
            if pause == FILE_CHECK && !source.has_changed() {
                continue;
            }
            let loaded = source.load().await;
            pause = if loaded.as_ref().is_err_and(|error| error.is_transient) { RETRY } else { FILE_CHECK };
            let mut held = self.hold().await;
            let ledger = held.stored.as_ref().map_or(&held.ledger, |(_, ledger)| ledger).clone();
            match loaded.map_err(anyhow::Error::from).and_then(|it| self.adopt(&mut held, it, ledger, true)) {
                Ok(()) => info!("reloaded the CA's files"),
                Err(error) => warn!("keeping the old CA, as its new files cannot be used: {error:#}"),
            }
        }
    }

    /// `is_reload` says that profiles may have changed, which cannot be compared.
    fn adopt(&self, held: &mut Held, lineup: Lineup, mut ledger: Ledger, is_reload: bool) -> Result<()> {
        ledger.align(&lineup, self.clock.now())?;
        let authority = ledger.authority(&lineup);
        (held.lineup, held.ledger) = (lineup, ledger);
        self.sender.send_if_modified(|old| {
            let mut is_news = is_reload;
            for (label, ca) in &authority {
                let before = old.get(label);
                if before.is_none_or(|before| before.chain.pem() != ca.chain.pem()) {
                    info!(label, key_id = ca.chain.key_id(), not_after = %ca.chain.not_after(), "loaded a CA");
                }
                is_news |= before.is_none_or(|before| !before.shows_the_same_as(ca) || before.rotation != ca.rotation);
            }
            if is_news {
                *old = Arc::new(authority);
            }
            is_news
        });
        Ok(())
    }
}

/// A configured CA that only signs requests needs no right to Secrets, and follows no rotation without one.
fn unless_optional(error: ApiError, is_needed: bool) -> Result<Option<Object<Secret>>, ApiError> {
    if is_needed || error.code() != Some(403) { Err(error) } else { Ok(None) }
}
