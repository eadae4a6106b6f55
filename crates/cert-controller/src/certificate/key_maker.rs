//! Makes keys. An RSA key takes a core for up to seconds, so it is made outside any pass: one tenant's RSA
//! Certificates must not occupy the workers that everyone shares.

use std::num::NonZero;
use std::sync::Arc;
use std::thread::available_parallelism;

use common::Key;
use common::workqueue::Queue;
use pki::{KeyKind, PrivateKey};
use tokio::sync::Semaphore;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::issuance::Error;

const MAX_THREADS: usize = 4;

pub(super) struct KeyMaker {
    threads: Arc<Semaphore>,
    queue: Queue,
}

/// A key that is being made. Dropping this withdraws the order.
pub(super) struct Order {
    kind: KeyKind,
    delivery: oneshot::Receiver<Result<PrivateKey, pki::Error>>,
}

impl KeyMaker {
    pub(super) fn new(queue: Queue) -> Self {
        let half_the_cores = available_parallelism().map_or(1, NonZero::get) / 2;
        Self { threads: Arc::new(Semaphore::new(half_the_cores.clamp(1, MAX_THREADS))), queue }
    }

    /// A new key, or `None` if it is not made yet. `certificate` is woken when it is.
    pub(super) fn take(
        &self,
        certificate: &Key,
        kind: KeyKind,
        order: &mut Option<Order>,
    ) -> Result<Option<PrivateKey>, Error> {
        let earlier = order.take().filter(|order| order.kind == kind);
        if !matches!(kind, KeyKind::Rsa(_)) {
            return Ok(Some(PrivateKey::generate(kind)?));
        }
        let mut current = earlier.unwrap_or_else(|| self.place(certificate.clone(), kind));
        match current.delivery.try_recv() {
            Ok(key) => Ok(Some(key?)),
            Err(TryRecvError::Closed) => Err(Error::Interrupted),
            Err(TryRecvError::Empty) => {
                *order = Some(current);
                Ok(None)
            }
        }
    }

    fn place(&self, certificate: Key, kind: KeyKind) -> Order {
        let (sender, delivery) = oneshot::channel();
        let (threads, queue) = (self.threads.clone(), self.queue.clone());
        tokio::spawn(async move {
            let _thread = threads.acquire().await;
            if !sender.is_closed() {
                let _ =
                    tokio::task::spawn_blocking(move || drop(sender.send(PrivateKey::generate(kind)))).await;
                queue.wake(certificate);
            }
        });
        Order { kind, delivery }
    }
}
