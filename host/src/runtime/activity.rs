//! Whether a rank has calls pending, and the freeing of pinned memory, which needs none to have.

use std::sync::{Arc, Mutex, Weak};

use crate::backend::{self, CallOrder};
use crate::{Queue, Result, lock};

/// Of every rank on a real GPU.
static RANKS: Mutex<Vec<Weak<Activity>>> = Mutex::new(Vec::new());

/// Where some work runs.
pub(crate) struct Activity {
    pub queue: Queue,
    /// Present for a rank on a lent stream, whose graphs may run on any other.
    pub order: Option<Box<dyn CallOrder>>,
}

impl Activity {
    pub fn of_rank(queue: &Queue) -> Result<Arc<Self>> {
        let this = Arc::new(Self { queue: queue.clone(), order: queue.stream().call_order()? });
        if !queue.device().is_emulated() {
            let mut ranks = lock(&RANKS);
            ranks.retain(|rank| rank.strong_count() > 0);
            ranks.push(Arc::downgrade(&this));
        }
        Ok(this)
    }

    /// All work on the queue.
    #[cfg(feature = "cudarc")]
    pub fn of_queue(queue: &Queue) -> Arc<Self> {
        Arc::new(Self { queue: queue.clone(), order: None })
    }

    /// Never waits, and is false when unsure. For a rank on a lent stream it does not touch that
    /// stream, on which the caller may be beginning a capture.
    pub fn is_idle(&self) -> bool {
        self.order.as_ref().map_or_else(|| self.queue.is_idle(), |order| order.is_idle())
    }

    /// Waits for all of it, whether or not a collective gave up.
    pub fn drain(&self) -> Result<()> {
        self.queue.drain()?;
        self.order.as_ref().map_or(Ok(()), |order| order.wait())
    }
}

/// Frees the pinned memory of groups that are gone, unless a rank may be waiting for a peer.
///
/// The driver first waits for every kernel on every GPU, and holds up the launches of other threads
/// meanwhile. So all ranks must be idle, and stay so.
pub(crate) fn free_spare_host_memory() {
    if !backend::has_spare_host_memory() {
        return;
    }
    let Ok(no_new_rank) = RANKS.try_lock() else { return };
    let ranks: Vec<_> = no_new_rank.iter().filter_map(Weak::upgrade).collect();
    let mut no_new_launch = Vec::new();
    for (at, rank) in ranks.iter().enumerate() {
        if ranks[..at].iter().all(|earlier| earlier.queue != rank.queue) {
            let Some(state) = rank.queue.try_state() else { return };
            no_new_launch.push(state);
        }
        let is_idle = match &rank.order {
            // The caller can launch a graph at any time.
            Some(order) => order.is_idle() && !order.has_graphs(),
            None => !rank.queue.stream().is_capturing() && rank.queue.stream().is_idle(),
        };
        if !is_idle {
            return;
        }
    }
    backend::free_spare_host_memory();
}
