//! The order of a rank's calls across queues, whether any are pending, and the freeing of pinned memory, which needs none to have.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::WeakQueue;
use crate::backend::{self, CallOrder};
use crate::{Device, Error, Queue, Result, lock};

/// Of every rank on a real GPU.
static RANKS: Mutex<Vec<Weak<Activity>>> = Mutex::new(Vec::new());

/// Where some work runs.
pub(crate) struct Activity {
    /// The one that it began on.
    queue: Queue,
    /// Present for a rank on a lent stream, whose graphs may run on any other.
    pub order: Option<Box<dyn CallOrder>>,
    /// It is locked around each call and each replay, after any operation and before any state.
    latest: Mutex<Latest>,
}

/// The queues of a rank's latest calls.
pub(crate) struct Latest {
    /// Without an `order`, that of the last call or replay, whose work follows all earlier ones.
    enqueued: Queue,
    /// That of the last captured call or, with an `order`, of any last call. A lent stream may be
    /// destroyed right after its call, so this does not hold it.
    named: WeakQueue,
    /// The resets and the split calls under way, during which no graph with its calls is replayed.
    graph_blockers: usize,
    /// How many have been enqueued or captured.
    pub calls: u64,
    pub progress: Progress,
}

/// What a rank has enqueued or captured since its last reset, of the calls that all ranks make.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Progress {
    pub collectives: u64,
    /// Of graphs with its calls.
    replays: u64,
}

impl Activity {
    pub fn of_rank(queue: &Queue) -> Result<Arc<Self>> {
        let this = Self::new(queue, queue.stream().call_order()?);
        if !queue.device().is_emulated() {
            let mut ranks = lock(&RANKS);
            ranks.retain(|rank| rank.strong_count() > 0);
            ranks.push(Arc::downgrade(&this));
        }
        Ok(this)
    }

    /// All work on the queue.
    pub fn of_queue(queue: &Queue) -> Arc<Self> {
        Self::new(queue, None)
    }

    fn new(queue: &Queue, order: Option<Box<dyn CallOrder>>) -> Arc<Self> {
        let latest = Mutex::new(Latest {
            enqueued: queue.clone(),
            named: queue.downgrade(),
            graph_blockers: 0,
            calls: 0,
            progress: Progress::default(),
        });
        Arc::new(Self { queue: queue.clone(), order, latest })
    }

    pub(super) fn device(&self) -> &Device {
        self.queue.device()
    }

    /// Keeps every other call and replay of the rank waiting.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Latest> {
        lock(&self.latest)
    }

    /// As [`Queue::block_graphs`], for the rank's graphs on every queue.
    pub fn block_graphs(&self) -> impl Drop + '_ {
        struct Blocker<'a>(&'a Activity);

        impl Drop for Blocker<'_> {
            fn drop(&mut self) {
                self.0.lock().graph_blockers -= 1;
            }
        }

        self.lock().graph_blockers += 1;
        Blocker(self)
    }

    /// Puts a replay of calls that were captured on `queues` behind the earlier calls. Later ones wait
    /// while the result lives.
    pub(super) fn begin_replay<'q>(
        &self,
        mut queues: impl Iterator<Item = &'q Queue>,
    ) -> Result<MutexGuard<'_, Latest>> {
        let mut latest = self.lock();
        if latest.graph_blockers > 0 {
            return Err(Error::ExchangeOpen { action: "replay a graph" });
        }
        // An order has nodes of its own in the graph.
        if self.order.is_none() {
            queues.try_for_each(|queue| latest.enqueue_on(queue))?;
        }
        latest.progress.replays += 1;
        Ok(latest)
    }

    /// Never waits, and is false when unsure. For a rank on a lent stream it does not touch that
    /// stream, on which the caller may be beginning a capture.
    pub fn is_idle(&self) -> bool {
        let are_queues_idle = || {
            let latest = self.latest.try_lock().ok().map(|latest| latest.enqueued.clone());
            self.queue.is_idle()
                && latest.is_some_and(|latest| latest == self.queue || latest.is_idle())
        };
        self.order.as_ref().map_or_else(are_queues_idle, |order| order.is_idle())
    }

    /// Waits for all of it, whether or not a collective gave up.
    pub fn drain(&self) -> Result<()> {
        self.queue.drain()?;
        let latest = self.lock().enqueued.clone();
        self.order.as_ref().map_or_else(|| latest.drain(), |order| order.wait())
    }
}

impl Latest {
    /// Notes a call on `queue`, and returns whether the last that was noted was on another.
    #[inline]
    pub fn name(&mut self, queue: &Queue) -> bool {
        let has_moved = !self.named.is(queue);
        if has_moved {
            self.named = queue.downgrade();
        }
        has_moved
    }

    /// For a rank without an `order`: puts the next call on `queue` behind the earlier ones. Those
    /// outside a capture come before its replays.
    #[inline]
    pub fn continue_on(&mut self, queue: &Queue) -> Result<()> {
        if self.enqueued == *queue && self.named.is(queue) {
            return Ok(());
        }
        if !queue.stream().is_capturing() {
            return self.enqueue_on(queue).map(|()| _ = self.name(queue));
        }
        let captured = self.named.upgrade().filter(|earlier| earlier.stream().is_capturing());
        captured.map_or(Ok(()), |earlier| queue.follow(&earlier)).map(|()| _ = self.name(queue))
    }

    fn enqueue_on(&mut self, queue: &Queue) -> Result<()> {
        queue.follow(&self.enqueued).map(|()| self.enqueued = queue.clone())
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
    let Some(no_new_call) =
        ranks.iter().map(|rank| rank.latest.try_lock().ok()).collect::<Option<Vec<_>>>()
    else {
        return;
    };
    let (mut queues, mut no_new_capture) = (Vec::new(), Vec::new());
    for (rank, Latest { enqueued, .. }) in
        ranks.iter().zip(no_new_call.iter().map(|latest| &**latest))
    {
        if !queues.contains(&enqueued) {
            let Some(state) = enqueued.try_state() else { return };
            no_new_capture.push(state);
            queues.push(enqueued);
        }
        let is_idle = match &rank.order {
            // The caller can launch a graph at any time.
            Some(order) => order.is_idle() && !order.has_graphs(),
            None => !enqueued.stream().is_capturing() && enqueued.stream().is_idle(),
        };
        if !is_idle {
            return;
        }
    }
    backend::free_spare_host_memory();
}
