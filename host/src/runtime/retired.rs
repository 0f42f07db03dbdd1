//! Memory that nobody holds any more, but that a pending kernel may still write to.

use std::sync::Mutex;

use crate::backend::KeepAlive;
use crate::{Queue, lock};

/// One device's list. Each entry is dropped once its queue is seen idle, and is leaked otherwise.
#[derive(Default)]
pub(crate) struct Retired(Mutex<Vec<(Queue, KeepAlive)>>);

impl Retired {
    /// Keeps `kept` alive until `queue` has finished its present work.
    pub fn keep(&self, queue: &Queue, kept: KeepAlive) {
        lock(&self.0).push((queue.clone(), kept));
        self.sweep();
    }

    /// Drops what can be dropped, without waiting.
    pub fn sweep(&self) {
        // Dropping takes the queues' locks, so it happens outside ours.
        let mut entries = std::mem::take(&mut *lock(&self.0));
        entries.retain(|(queue, _)| !queue.is_idle());
        lock(&self.0).append(&mut entries);
    }
}
