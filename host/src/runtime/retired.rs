//! Memory that nobody holds any more, but that a pending kernel may still write to.

use std::sync::{Arc, Mutex};

use super::activity::{Activity, free_spare_host_memory};
use crate::backend::KeepAlive;
use crate::{Queue, lock};

/// One device's list. Each entry is dropped once its work is seen idle, and is leaked otherwise.
#[derive(Default)]
pub(crate) struct Retired(Mutex<Vec<(Arc<Activity>, KeepAlive)>>);

impl Retired {
    /// Keeps `kept` alive until `activity` has finished its present work.
    pub fn keep(&self, activity: &Arc<Activity>, kept: KeepAlive) {
        if !activity.is_idle() {
            lock(&self.0).push((Arc::clone(activity), kept));
        }
    }

    /// Drops what can be dropped.
    pub fn sweep(&self) {
        // Dropping takes the queues' locks, so it happens outside ours.
        let mut entries = std::mem::take(&mut *lock(&self.0));
        entries.retain(|(activity, _)| !activity.is_idle());
        lock(&self.0).append(&mut entries);
        free_spare_host_memory();
    }
}

/// Buffers that the caller's graph owns. Its end reaches us on a thread of ours, where freeing them on their
/// stream could spoil a capture that the caller is beginning. So they wait for the device's next sweep.
pub(super) struct UntilSweep {
    queue: Queue,
    kept: Vec<KeepAlive>,
}

impl UntilSweep {
    pub fn new(queue: &Queue, kept: Vec<KeepAlive>) -> Self {
        Self { queue: queue.clone(), kept }
    }
}

impl Drop for UntilSweep {
    fn drop(&mut self) {
        let kept = Arc::new(std::mem::take(&mut self.kept));
        lock(&self.queue.device().retired().0).push((Activity::of_queue(&self.queue), kept));
    }
}
