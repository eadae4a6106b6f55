//! The mounted volumes: found again at start, kept in step with the manager and the roots, and removed when
//! their pods are gone.
//!
//! File operations run on the async thread. On a tmpfs they take microseconds, and none can interleave.

mod content;
mod files;
mod publish;
mod target;
#[cfg(test)]
mod tests;
mod tmpfs;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use common::workqueue::Next;
use common::{Clock, lock};
use jiff::{SignedDuration, Timestamp};
use tracing::{info, warn};

use self::content::Content;
pub(crate) use self::content::Layout;
pub(crate) use self::publish::Refusal;
pub(crate) use self::target::Target;
use crate::attributes::Attributes;
use crate::changes::Changes;
use crate::manager::{Credential, Manager, Resumed, Source};
use crate::pods::{NodePods, Pod, PodManager};
use crate::roots::Roots;

/// The kubelet gets this long to unpublish the volume of a pod that is gone.
const ORPHAN_PATIENCE: SignedDuration = SignedDuration::from_mins(10);
/// A replaced set stays this long, for a reader who had just followed `..data` to it.
const READER_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Volumes {
    /// The kubelet's `pods`.
    pub(crate) folder: PathBuf,
    pub(crate) domains: Vec<String>,
    pub(crate) manager: Arc<dyn Manager>,
    pub(crate) pods: Arc<NodePods>,
    pub(crate) roots: Arc<Roots>,
    pub(crate) changes: Changes,
    pub(crate) clock: Clock,
    /// Each with the time since which its Pod has been missing.
    pub(crate) mounted: Mutex<HashMap<Target, Option<Timestamp>>>,
    pub(crate) turns: Mutex<HashMap<Target, Arc<tokio::sync::Mutex<()>>>>,
}

impl Volumes {
    /// Takes over the mounts of an earlier agent. A damaged one is reissued in place, once its Pod is seen.
    pub(crate) fn recover(&self) -> Result<()> {
        let real_folder = self.folder.canonicalize().with_context(|| self.folder.display().to_string())?;
        let mounts = tmpfs::ours().context("cannot read the mount table")?;
        let mut held = Vec::new();
        for target in mounts.iter().filter_map(|path| Target::parse(&real_folder, path)) {
            let path = target.path(&self.folder);
            if tmpfs::is_unfinished(&path) && tmpfs::unmount(&path).is_ok() {
                info!(volume = %target, "removed a volume that was never finished");
            } else if tmpfs::is_mounted(&path) && lock(&self.mounted).insert(target.clone(), None).is_none() {
                match resumable(&path, &target) {
                    Ok(resumed) => held.push(resumed),
                    Err(error) => {
                        warn!(volume = %target, "a volume is damaged, and will be reissued: {error:#}")
                    }
                }
            }
        }
        info!(volumes = held.len(), "resumed");
        self.manager.resume(held);
        Ok(())
    }

    pub(crate) fn wake_all(&self) {
        self.changes.announce(lock(&self.mounted).keys().cloned());
    }

    pub(crate) async fn reconcile(self: Arc<Self>, target: Target) -> Result<Next, String> {
        self.keep(&target).await.map_err(|error| format!("{error:#}"))
    }

    async fn keep(&self, target: &Target) -> Result<Next> {
        let (pod, now) = (self.pods.pod_by_uid(&target.uid), self.clock.now());
        let missing_since = match lock(&self.mounted).get_mut(target) {
            Some(since) => {
                *since = since.or(Some(now)).filter(|_| pod.is_none());
                *since
            }
            None => return Ok(Next::OnChange),
        };
        let orphaned_at = missing_since.map(|since| since + ORPHAN_PATIENCE);
        if orphaned_at.is_some_and(|time| time <= now) {
            if self.pods.exists(&target.uid).await? {
                return Ok(Next::At(now + ORPHAN_PATIENCE));
            }
            warn!(volume = %target, "removing a volume whose pod has been gone for 10 minutes");
            self.unpublish(target).await?;
        } else if self.update(target, pod.as_deref())? {
            return Ok(Next::After(READER_GRACE));
        }
        Ok(orphaned_at.map_or(Next::OnChange, Next::At))
    }

    /// Writes what is new, keeps what has no successor, and says whether anything was written.
    fn update(&self, target: &Target, pod: Option<&Pod>) -> Result<bool> {
        let path = target.path(&self.folder);
        // Whatever has unmounted it, a key must not go to the disk below.
        if !tmpfs::is_mounted(&path) {
            return Ok(false);
        }
        let stored = Content::read(&path).ok();
        let Some(layout) = stored.as_ref().map(|it| it.layout.clone()).or_else(|| layout_in(pod?, target))
        else {
            return Ok(false);
        };
        let attributes = Attributes::parse(&layout.attributes).map_err(|why| anyhow!(why))?;
        let credential = self.manager.credential_bundle(&Source::new(&layout.pod, target)).ok();
        let credential = credential.or_else(|| Some(stored.as_ref()?.credential.clone()));
        let roots = self.roots_for(&attributes).ok().or_else(|| Some(stored.as_ref()?.roots.clone()));
        let wanted = credential.zip(roots).map(|(credential, roots)| Content { layout, credential, roots });
        match wanted.filter(|wanted| stored.is_none_or(|stored| !stored.looks_like(wanted))) {
            Some(wanted) => self.write(target, &wanted).map(|()| true),
            None => Ok(files::prune(&path).map(|()| false)?),
        }
    }

    fn roots_for(&self, attributes: &Attributes) -> Result<Arc<[u8]>, String> {
        if attributes.wants_roots() {
            self.roots.get(&attributes.declaration.signer)
        } else {
            Ok(Arc::default())
        }
    }
}

fn resumable(path: &Path, target: &Target) -> Result<Resumed> {
    let Content { layout, credential, .. } = Content::read(path)?;
    let signer =
        Attributes::parse(&layout.attributes).map_err(|why| anyhow!(why))?.declaration.signer.to_string();
    Ok(Resumed {
        source: Source::new(&layout.pod, target),
        signer,
        credential: Credential::clone(&credential),
    })
}

fn layout_in(pod: &Pod, target: &Target) -> Option<Layout> {
    let attributes = pod.attributes(&target.volume)?.clone();
    Some(Layout { pod: pod.key.clone(), uid: pod.uid.clone(), attributes, group: pod.fs_group })
}
