//! The one path of every call: checks, status, tracing, order on the stream, and what graphs keep.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use rankfold_kernels::protocol::device_comm::CallInfo;

use crate::backend::KeepAlive;
use crate::collective::{Call, Launcher};
use crate::log::log;
use crate::runtime::{Region, UntypedFactor};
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
        let signature = kind.signature(rank, call, plan);
        log!(debug, rank = rank.number(), "{signature}");

        let signature = signature.pack();
        let nothing = Region::empty(self.queue());
        let output = if call.keeps_output { nothing } else { call.output };
        let info = CallInfo {
            signature,
            digest: signature.digest(),
            outputs: [output, kind.second_output().unwrap_or(nothing)].map(Region::span),
            compares: kind.is_collective().into(),
            ..rank.device_comm.call
        };
        // A replay may hold collectives, and a capture could take one half without the other.
        let _no_graphs = call.between.map(|_| {
            (self.queue().block_graphs(), rank.member.workspace().activity.block_graphs())
        });
        // SAFETY: the plan is this call's, and any second half follows below.
        self.enqueue(call, info, |on| unsafe { kind.launch(on, call, plan) })?;
        let Some(between) = call.between else { return Ok(()) };
        let (outcome, info) =
            (catch_unwind(AssertUnwindSafe(between)), CallInfo { compares: 0, ..info });
        // SAFETY: the first half is the rank's latest collective.
        let finished = self.enqueue(call, info, |on| unsafe { kind.finish(on, call, plan) });
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        finished
    }

    /// Counts the queue's work so far among this rank's calls, because it uses the group's memory.
    pub(super) fn extend_latest_call(&self) -> Result<()> {
        let order = self.rank.member.workspace().activity.order.as_ref();
        order.map_or(Ok(()), |order| order.end(self.queue().stream(), &|| self.member()))
    }

    /// Runs `launches` with the queue locked, behind the rank's earlier calls on any stream. A
    /// graph that captures them keeps what they use.
    #[inline]
    fn enqueue(
        &self,
        call: &Call<'_>,
        info: CallInfo,
        launches: impl FnOnce(&Launcher<'_>) -> Result<()>,
    ) -> Result<()> {
        let activity = &self.rank.member.workspace().activity;
        let mut latest = activity.lock();
        latest.calls += 1;
        latest.progress.collectives += u64::from(info.compares);
        if activity.order.is_none() {
            latest.continue_on(self.queue())?;
        }
        let mut queue = self.queue().lock()?;
        queue.keep_alive_in_graph(|| [self.member(), self.open.clone()]);
        queue.keep_alive_in_any_graph(|| {
            let regions = [call.input, call.output]
                .into_iter()
                .chain(call.kind.other_regions())
                .chain(call.factor.and_then(UntypedFactor::region));
            regions.filter_map(Region::keep_alive)
        })?;
        queue.order_graph_with(activity);
        if let Some(order) = &activity.order {
            order.begin(queue.stream(), latest.name(self.queue()), &|| self.member())?;
        }
        let on = Launcher::new(&self.rank, queue, call.topology(&self.rank), info);
        // SAFETY: planning has checked the outputs, which are freed in queue order.
        let outcome = unsafe { on.enqueue(|| launches(&on)) };
        let poisoned = match self.rank.inter_node() {
            // SAFETY: as above.
            Some(_) => unsafe { call.kind.poison_other_results(&on, call) },
            None => Ok(()),
        };
        outcome.and(poisoned).and(self.extend_latest_call())
    }

    fn member(&self) -> KeepAlive {
        Arc::clone(&self.rank.member) as KeepAlive
    }
}
