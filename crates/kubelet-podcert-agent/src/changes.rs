//! Tells those who keep the volumes that there is something new.

use common::workqueue::Queue;
use tokio::sync::watch;

use crate::volume::Target;

#[derive(Clone)]
pub(crate) struct Changes {
    volumes: Queue<Target>,
    waiting: watch::Sender<()>,
}

impl Changes {
    pub(crate) fn new(volumes: Queue<Target>) -> Self {
        Self { volumes, waiting: watch::Sender::new(()) }
    }

    /// Has these volumes looked at, and every publish that waits look again.
    pub(crate) fn announce(&self, targets: impl IntoIterator<Item = Target>) {
        targets.into_iter().for_each(|target| self.volumes.wake(target));
        self.waiting.send_replace(());
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.waiting.subscribe()
    }
}
