//! Work that takes a core for seconds, such as making an RSA key. It is done outside any pass, so that one
//! tenant's cannot occupy the workers that everyone shares.

use std::num::NonZero;
use std::sync::Arc;
use std::task::Poll;
use std::thread::available_parallelism;

use tokio::sync::Semaphore;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::{Item, Queue};

const MAX_THREADS: usize = 4;

/// Does jobs in order, on half the cores.
pub struct Workshop<K> {
    threads: Arc<Semaphore>,
    queue: Queue<K>,
}

/// Work under way. Dropping this withdraws it.
pub struct Job<T>(oneshot::Receiver<T>);

impl<K: Item> Workshop<K> {
    /// One that wakes keys on `queue`.
    pub fn new(queue: Queue<K>) -> Self {
        let half_the_cores = available_parallelism().map_or(1, NonZero::get) / 2;
        Self { threads: Arc::new(Semaphore::new(half_the_cores.clamp(1, MAX_THREADS))), queue }
    }

    /// Has `work` done, and `key` woken then.
    pub fn start<T: Send + 'static>(&self, key: K, work: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let (sender, delivery) = oneshot::channel();
        let (threads, queue) = (self.threads.clone(), self.queue.clone());
        tokio::spawn(async move {
            let _thread = threads.acquire().await;
            if !sender.is_closed() {
                let _ = tokio::task::spawn_blocking(move || drop(sender.send(work()))).await;
                queue.wake(key);
            }
        });
        Job(delivery)
    }
}

impl<T> Job<T> {
    /// The result once there is one, which is `None` if the work was interrupted.
    pub fn take(&mut self) -> Poll<Option<T>> {
        match self.0.try_recv() {
            Err(TryRecvError::Empty) => Poll::Pending,
            outcome => Poll::Ready(outcome.ok()),
        }
    }
}
