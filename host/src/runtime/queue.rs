//! An ordered stream of work on one device.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::{self, ThreadId};

use super::retired::UntilSweep;
use super::watched::Watched;
use super::{Activity, IndexStatus, Status};
use crate::backend::{KeepAlive, Stream};
use crate::{Device, Error, Result, lock};

/// Work that one device does in order: a CUDA stream. Clones are the same queue.
#[derive(Clone)]
pub struct Queue(Arc<Inner>);

pub(crate) struct WeakQueue(Weak<Inner>);

impl WeakQueue {
    pub fn upgrade(&self) -> Option<Queue> {
        self.0.upgrade().map(Queue)
    }

    #[inline]
    pub fn is(&self, queue: &Queue) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&queue.0)
    }
}

struct Inner {
    device: Device,
    stream: Box<dyn Stream>,
    state: Mutex<QueueState>,
    operation: Mutex<()>,
    local_norm: Mutex<Option<KeepAlive>>,
    norm_fusions: Mutex<Option<KeepAlive>>,
}

/// A queue that no other thread can launch on, replay on, or begin or end a capture of.
pub(crate) struct LockedQueue<'a> {
    queue: &'a Queue,
    state: MutexGuard<'a, QueueState>,
}

/// What a queue holds on to. It is locked around each launch, so that none slips into a capture
/// unrecorded.
#[derive(Default)]
pub(crate) struct QueueState {
    /// Present during our own capture.
    pub(super) captured: Option<Captured>,
    /// Whether that capture began here, and if so the other queues that take part in it.
    pub leads_capture: bool,
    pub forked: Vec<Queue>,
    /// Set on a stream on which safe code can enqueue work that our graph would know nothing of. It can also
    /// capture that stream itself.
    pub is_open_to_safe_code: bool,
    /// The number of captures that have begun here.
    pub captures: u64,
    /// The resets under way, and the split all-reduces whose second half is yet to be enqueued.
    graph_blockers: usize,
    pub index_status: Option<IndexStatus>,
    pub watched: Watched,
    has_optimizer: bool,
}

pub(super) struct Captured {
    thread: ThreadId,
    /// All that the captured launches use.
    pub uses: Vec<KeepAlive>,
    /// The ranks whose calls it holds, and that a replay must order itself with.
    pub ranks: Vec<Arc<Activity>>,
}

impl Queue {
    /// A new queue. It does not synchronise with CUDA's default stream.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self::over(device, Arc::clone(device.gpu()).create_stream()?))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for all work enqueued so far.
    ///
    /// If a collective on this queue has failed, it gives that error until the communicator is
    /// reset. So does every other method that waits. Once the communicator is dropped, a failure
    /// lasts until a wait has given it. The first to
    /// wait for an expansion of bad indices gives [`Error::BadIndices`], and for a bad expert
    /// index [`Error::BadExpertIndex`].
    pub fn synchronize(&self) -> Result<()> {
        self.drain()?;
        self.state().check_results()
    }

    /// As [`synchronize`](Self::synchronize), for a new group. The failure of a dropped one is no
    /// error here if the caller knows of it.
    pub(crate) fn synchronize_for_setup(&self) -> Result<()> {
        self.drain()?;
        let mut state = self.state();
        state.watched.remove_spent(Status::is_known);
        state.check_results()
    }

    pub(crate) fn downgrade(&self) -> WeakQueue {
        WeakQueue(Arc::downgrade(&self.0))
    }

    /// Makes this queue's waits report a rank's failures, and its optimizers skip their steps.
    pub(crate) fn watch(&self, status: &Arc<Status>) -> Result<()> {
        self.state().watched.add(self.stream(), status)
    }

    /// The list of status words that an optimizer's kernel walks. Only the first call allocates.
    pub(crate) fn watched_statuses(&self) -> Result<u64> {
        let QueueState { watched, has_optimizer, .. } = &mut *self.state();
        *has_optimizer = true;
        watched.remove_spent(|_| false);
        watched.head(self.stream())
    }

    pub(crate) fn over(device: &Device, stream: Box<dyn Stream>) -> Self {
        Self(Arc::new(Inner {
            device: device.clone(),
            stream,
            state: Mutex::default(),
            operation: Mutex::default(),
            local_norm: Mutex::default(),
            norm_fusions: Mutex::default(),
        }))
    }

    pub(crate) fn stream(&self) -> &dyn Stream {
        &*self.0.stream
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, QueueState> {
        lock(&self.0.state)
    }

    pub(super) fn try_state(&self) -> Option<MutexGuard<'_, QueueState>> {
        self.0.state.try_lock().ok()
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<LockedQueue<'_>> {
        let state = self.state();
        state.refuse_other_threads()?;
        Ok(LockedQueue { queue: self, state })
    }

    /// Where the norm keeps its kernels as this queue launches them.
    pub(crate) fn local_norm_slot(&self) -> MutexGuard<'_, Option<KeepAlive>> {
        lock(&self.0.local_norm)
    }

    /// The same for the kernels of its fusions.
    pub(crate) fn norm_fusions_slot(&self) -> MutexGuard<'_, Option<KeepAlive>> {
        lock(&self.0.norm_fusions)
    }

    /// Reports the bad indices that work has come across so far, once. It never waits for that work.
    #[cfg(feature = "cudarc")]
    pub(crate) fn check_indices(&self) -> Result<()> {
        self.state().check_indices()
    }

    /// The states of several different queues.
    pub(crate) fn states<'q>(
        queues: impl IntoIterator<Item = &'q Self>,
    ) -> Vec<MutexGuard<'q, QueueState>> {
        Self::lock_all(queues, Self::state)
    }

    /// Keeps replays, and the start and end of a capture, from coming between the launches of one
    /// operation. It is taken before any state.
    pub(crate) fn lock_operation(&self) -> MutexGuard<'_, ()> {
        lock(&self.0.operation)
    }

    /// Locks something of several different queues, in an order that all threads share.
    pub(crate) fn lock_all<'q, G>(
        queues: impl IntoIterator<Item = &'q Self>,
        lock: impl Fn(&'q Self) -> G,
    ) -> Vec<G> {
        let mut queues: Vec<_> = queues.into_iter().enumerate().collect();
        queues.sort_by_key(|(_, queue)| Arc::as_ptr(&queue.0));
        let mut guards: Vec<_> = queues.into_iter().map(|(at, queue)| (at, lock(queue))).collect();
        guards.sort_by_key(|&(at, _)| at);
        guards.into_iter().map(|(_, guard)| guard).collect()
    }

    /// A number for the capture that is under way, if one is. Those of the caller's own have the top bit set.
    pub(crate) fn capture_number(&self) -> Option<u64> {
        let state = self.state();
        let callers = || 1 << 63 | self.stream().capture_id().unwrap_or(0);
        self.stream()
            .is_capturing()
            .then(|| if state.leads_capture { state.captures } else { callers() })
    }

    /// Until the result is dropped, refuses replays, which may hold collectives, and captures,
    /// which could take one half of a split exchange without the other.
    pub(crate) fn block_graphs(&self) -> impl Drop + '_ {
        struct Blocker<'a>(&'a Queue);

        impl Drop for Blocker<'_> {
            fn drop(&mut self) {
                self.0.state().graph_blockers -= 1;
            }
        }

        self.state().graph_blockers += 1;
        Blocker(self)
    }

    /// Waits for all work enqueued so far, whether or not a collective gave up.
    pub(crate) fn drain(&self) -> Result<()> {
        self.refuse_during_capture("wait")?;
        // After a trap, a status says more than the driver does.
        self.stream().synchronize().map_err(|error| match error {
            Error::Driver { .. } => self.state().watched.check(false).err().unwrap_or(error),
            _ => error,
        })?;
        // A failure lasts until those have let go of its group.
        let late_writers = self.state().watched.late_writers();
        late_writers.iter().chain([self.device()]).for_each(|device| device.retired().sweep());
        Ok(())
    }

    pub(crate) fn refuse_during_capture(&self, action: &'static str) -> Result<()> {
        if self.stream().is_capturing() { Err(Error::Capturing { action }) } else { Ok(()) }
    }

    /// Waits for the queue, then makes a blocking copy of `bytes` unless a collective gave up.
    pub(crate) fn copy(
        &self,
        bytes: usize,
        copy: impl FnOnce(&dyn Stream) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.hold_idle()?;
        state.check_results()?;
        if bytes == 0 { Ok(()) } else { copy(self.stream()) }
    }

    /// Waits for the queue, and keeps it idle while the result lives.
    ///
    /// A copy starts only on an idle queue. One that waited inside the driver, or under the
    /// state's lock, could hold up the very rank that the queue is waiting for.
    pub(crate) fn hold_idle(&self) -> Result<MutexGuard<'_, QueueState>> {
        loop {
            self.drain()?;
            let state = self.state();
            // It is, unless something was enqueued a moment ago.
            if !self.stream().is_capturing() && self.stream().is_idle() {
                return Ok(state);
            }
        }
    }

    /// Whether all work has ended. Never waits, and is false when unsure.
    pub(crate) fn is_idle(&self) -> bool {
        let no_new_capture = self.try_state();
        no_new_capture.is_some() && !self.stream().is_capturing() && self.stream().is_idle()
    }

    /// Checks that `argument`, which belongs to `other`, can be used here.
    #[inline]
    pub(crate) fn expect_same(&self, argument: &'static str, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        self.device().expect_same(argument, other.device())?;
        Err(Error::WrongQueue { argument })
    }
}

impl LockedQueue<'_> {
    #[inline]
    pub fn stream(&self) -> &dyn Stream {
        self.queue.stream()
    }

    /// During one of our own captures, makes its graph hold on to `uses`.
    #[inline]
    pub fn keep_alive_in_graph<U: IntoIterator<Item = KeepAlive>>(
        &mut self,
        uses: impl FnOnce() -> U,
    ) {
        if let Some(captured) = &mut self.state.captured {
            captured.uses.extend(uses());
        }
    }

    /// [`keep_alive_in_graph`](Self::keep_alive_in_graph), and also in a graph that safe code captures.
    pub fn keep_alive_in_any_graph<U: IntoIterator<Item = KeepAlive>>(
        &mut self,
        uses: impl FnOnce() -> U,
    ) -> Result<()> {
        if !self.state.is_open_to_safe_code {
            self.keep_alive_in_graph(uses);
            return Ok(());
        }
        let mut uses = Vec::from_iter(uses());
        if uses.is_empty() {
            return Ok(());
        }
        self.stream().keep_in_capture(&mut || {
            Arc::new(UntilSweep::new(self.queue, std::mem::take(&mut uses)))
        })
    }

    /// During one of our own captures, has each replay follow the earlier calls of a `rank`.
    #[inline]
    pub fn order_graph_with(&mut self, rank: &Arc<Activity>) {
        let ranks = self.state.captured.as_mut().map(|captured| &mut captured.ranks);
        if let Some(ranks) =
            ranks.filter(|ranks| !ranks.iter().any(|known| Arc::ptr_eq(known, rank)))
        {
            ranks.push(Arc::clone(rank));
        }
    }
}

impl Captured {
    pub fn by_this_thread() -> Self {
        Self { thread: thread::current().id(), uses: Vec::new(), ranks: Vec::new() }
    }
}

impl QueueState {
    /// Another thread's work would become part of the graph, and its caller would take it for done.
    #[inline]
    pub(super) fn refuse_other_threads(&self) -> Result<()> {
        match &self.captured {
            Some(captured) if captured.thread != thread::current().id() => {
                Err(Error::Capturing { action: "enqueue work from another thread" })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn expect_capturable(&self) -> Result<()> {
        if self.is_open_to_safe_code {
            return Err(Error::invalid(
                "the queue",
                "over a stream of cudarc's",
                "captured with cudarc",
            ));
        }
        self.refuse_if_blocked("begin a capture")
    }

    pub fn refuse_if_blocked(&self, action: &'static str) -> Result<()> {
        if self.graph_blockers > 0 { Err(Error::ExchangeOpen { action }) } else { Ok(()) }
    }

    /// All that a wait reports.
    fn check_results(&mut self) -> Result<()> {
        self.watched.check(true)?;
        self.check_indices()
    }

    fn check_indices(&self) -> Result<()> {
        self.index_status.as_ref().map_or(Ok(()), IndexStatus::take)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        if self.stream.is_lent() {
            // The caller's graphs can outlive this queue, and report to it.
            std::mem::forget(state.index_status.take());
        }
        let has_words = state.index_status.is_some() || state.has_optimizer;
        if has_words && (self.stream.is_capturing() || !self.stream.is_idle()) {
            // A pending kernel may still use them.
            std::mem::forget((state.index_status.take(), std::mem::take(&mut state.watched)));
        }
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Queue {}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("device", self.device()).finish_non_exhaustive()
    }
}
