//! Capturing calls once and replaying them.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::Activity;
use super::queue::Captured;
use crate::backend::{KeepAlive, Recording};
use crate::{Queue, Result};

/// Calls that were captured on a queue: a CUDA graph.
///
/// It keeps the buffers and communicators of those calls alive. A replay of a collective counts as
/// one more call. On one machine, the other ranks may match it with a replay or with a plain call.
pub struct Graph {
    recording: Box<dyn Recording>,
    queue: Queue,
    /// Other queues whose calls it holds. A replay counts as work on those too.
    forked: Vec<Queue>,
    /// Each rank that it has calls of, with the queue of each call, in an order that all graphs share.
    ranks: Vec<(Arc<Activity>, Queue)>,
    _uses: Vec<KeepAlive>,
}

impl Queue {
    /// Records, without running it, all that `enqueue` enqueues on this queue.
    ///
    /// Meanwhile the methods that allocate, copy or wait give [`Error::Capturing`], and so does all
    /// work that another thread brings.
    ///
    /// ```
    /// # use rankfold::{Communicator, Device, Op};
    /// # let mut comm = Communicator::for_devices(&[Device::auto()?])?.remove(0);
    /// let queue = comm.queue().clone();
    /// let (mut input, mut output) = (queue.zeros::<f32>(2)?, queue.zeros(2)?);
    /// let graph = queue.capture(|| comm.all_reduce(&input, &mut output, Op::Sum))?;
    /// input.write(&[1.0, 2.0])?;
    /// graph.replay()?;
    /// assert_eq!(output.to_vec()?, [1.0, 2.0]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    ///
    /// [`Error::Capturing`]: crate::Error::Capturing
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        {
            let (_operation, mut state) = (self.lock_operation(), self.state());
            self.refuse_during_capture("begin a capture")?;
            state.expect_capturable()?;
            self.stream().begin_capture()?;
            (state.captured, state.leads_capture) = (Some(Captured::by_this_thread()), true);
            state.captures += 1;
        }
        // The capture must end even on a panic, or the queue would stay unusable.
        let outcome = catch_unwind(AssertUnwindSafe(enqueue));
        let operation = self.lock_operation();
        let forked = {
            let mut state = self.state();
            state.leads_capture = false;
            std::mem::take(&mut state.forked)
        };
        let (mut uses, mut ranks) = (Vec::new(), Vec::new());
        let recording = {
            let mut states = Self::states(forked.iter().chain([self]));
            let joined = forked.iter().try_for_each(|other| self.stream().follow(other.stream()));
            let recording = self.stream().end_capture();
            let is_whole =
                states.iter().try_for_each(|each| each.refuse_if_blocked("end a capture"));
            for (queue, state) in forked.iter().chain([self]).zip(&mut states) {
                let Some(captured) = state.captured.take() else { continue };
                uses.extend(captured.uses);
                ranks.extend(captured.ranks.into_iter().map(|rank| (rank, queue.clone())));
            }
            joined.and(is_whole).and(recording)
        };
        drop(operation);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        ranks.sort_by_key(|(rank, _)| Arc::as_ptr(rank));
        Ok(Graph { recording: recording?, queue: self.clone(), forked, ranks, _uses: uses })
    }

    /// Prepares for work that this queue hands to `helper`, on the same device: if this one is
    /// being captured, so is that from here on.
    pub(crate) fn fork_capture(&self, helper: &Self) -> Result<()> {
        if self == helper {
            return Ok(());
        }
        let mut states = Self::states([self, helper]);
        if states[0].forked.contains(helper) {
            return Ok(());
        }
        states[0].refuse_other_threads()?;
        helper.refuse_during_capture("take work from another queue")?;
        if !states[0].leads_capture {
            // The replays of any other capture's graph would not be ordered with the helper's work.
            return self.refuse_during_capture("use a second queue, except in `Queue::capture`,");
        }
        states[1].expect_capturable()?;
        helper.stream().follow(self.stream())?;
        states[0].forked.push(helper.clone());
        states[1].captured = Some(Captured::by_this_thread());
        Ok(())
    }

    /// Holds back this queue's later work until that on `leader` so far has ended. One of the two
    /// has [enlisted](Self::fork_capture) the other.
    pub(crate) fn follow(&self, leader: &Self) -> Result<()> {
        if self == leader {
            return Ok(());
        }
        let states = Self::states([self, leader]);
        if !states[0].forked.contains(leader) && !states[1].forked.contains(self) {
            [self, leader]
                .iter()
                .try_for_each(|each| each.refuse_during_capture("use a second queue"))?;
        }
        self.stream().follow(leader.stream())
    }
}

impl Graph {
    /// Enqueues the captured calls on their queue.
    pub fn replay(&self) -> Result<()> {
        let queues = || self.forked.iter().chain([&self.queue]);
        let _operations = Queue::lock_all(queues(), Queue::lock_operation);
        queues().try_for_each(|queue| queue.refuse_during_capture("replay a graph"))?;
        let mut no_other_call = Vec::new();
        for calls in self.ranks.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            no_other_call.push(calls[0].0.begin_replay(calls.iter().map(|(_, queue)| queue))?);
        }
        let mut states = Queue::states(queues());
        for state in &mut states {
            state.refuse_if_blocked("replay a graph")?;
            state.watched.check(false)?;
        }
        let stream = self.queue.stream();
        self.forked.iter().try_for_each(|other| stream.follow(other.stream()))?;
        // SAFETY: the graph holds the queue and all of our memory that the launches use. Whoever
        // brought in other memory vouched for replays.
        unsafe { self.recording.replay()? };
        self.forked.iter().try_for_each(|other| other.stream().follow(stream))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("queue", &self.queue).finish_non_exhaustive()
    }
}
