//! The one path of every call: checks, status, tracing, order on the stream, and what graphs keep.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::KeepAlive;
use crate::collective::{Call, Launcher};
use crate::log::log;
use crate::runtime::Region;
use crate::{Communicator, Result};

impl Communicator {
    /// Checks, plans and enqueues a call. Nothing is enqueued unless every check has passed.
    ///
    /// The public methods take `&mut self`, so no other call of this rank can come between the
    /// halves of a split one.
    pub(crate) fn submit(&self, call: &Call<'_>) -> Result<()> {
        let (kind, rank) = (call.kind, &self.rank);
        let plan = kind.plan(rank, call).inspect_err(|error| {
            log!(error, rank = rank.number(), "refused a call: {error}");
        })?;
        self.status().check()?;
        log!(debug, rank = rank.number(), "{}", kind.signature(rank, call, plan));

        // A replay may hold collectives, and a capture could take one half without the other.
        let _no_graphs = call.between.map(|_| self.queue().block_graphs());
        self.enqueue(call, |on| {
            if rank.checking {
                kind.signature(rank, call, plan).enqueue_check(on)?;
            }
            // SAFETY: the plan is this call's, and any second half follows below.
            unsafe { kind.launch(on, call, plan) }
        })?;
        let Some(between) = call.between else { return Ok(()) };
        let outcome = catch_unwind(AssertUnwindSafe(between));
        // SAFETY: the first half is the rank's latest collective.
        let finished = self.enqueue(call, |on| unsafe { kind.finish(on, call, plan) });
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        finished
    }

    /// For a layer whose users can launch their graphs after this is dropped, in safe code. Once
    /// such a graph has captured a call, the group is never freed.
    #[cfg(feature = "cudarc")]
    pub(crate) fn outlive_foreign_graphs(&self) {
        self.watches_foreign_captures.store(true, Relaxed);
    }

    /// Runs `launches` with the queue locked. A graph that captures them keeps what they use.
    #[inline]
    fn enqueue(
        &self,
        call: &Call<'_>,
        launches: impl FnOnce(&Launcher<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut on = Launcher { rank: &self.rank, queue: self.queue().lock() };
        on.queue.keep_alive_in_graph(|| {
            let regions = [call.input, call.output].into_iter().chain(call.kind.other_regions());
            regions.filter_map(Region::keep_alive).chain([self.keep_alive()])
        });
        self.keep_for_foreign_graph();
        let outcome = launches(&on);
        // Another thread may have begun a capture meanwhile, if it can name this stream.
        if !on.queue.stream().is_per_thread() {
            self.keep_for_foreign_graph();
        }
        outcome
    }

    #[inline]
    fn keep_for_foreign_graph(&self) {
        if self.watches_foreign_captures.load(Relaxed) && self.queue().stream().is_capturing() {
            std::mem::forget(self.keep_alive());
            self.watches_foreign_captures.store(false, Relaxed);
        }
    }

    fn keep_alive(&self) -> KeepAlive {
        Arc::clone(&self.rank.member) as KeepAlive
    }
}
