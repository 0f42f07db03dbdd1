//! Groups on several machines: our kernels within each, and NCCL between them.
//!
//! A rank is in up to three communicators of NCCL's:
//!
//! | [`Scope`] | Ranks | Carries |
//! |---|---|---|
//! | `Rail` | Those with the same place on their machines | The part of a call that our kernels leave |
//! | `World` | All | Whole calls that have no such part, and messages |
//! | `Envelopes` | All | The [envelopes](messages) of those |
//!
//! Every collective step ends with a [report](rankfold_kernels::collective::inter_node), so a rank
//! that has given up cannot pass off what it holds as data. The ranks that learn of it give up too,
//! and then those that wait for them.

mod all_gather;
mod messages;
mod watchdog;

use std::sync::Arc;

pub(crate) use all_gather::NetworkAllGather;
use messages::Messenger;
pub(crate) use messages::Transfer;
use rankfold_kernels::Global;
use rankfold_kernels::collective::inter_node::{Args, Enter, Leave, REPORT_WORDS, Report};
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::reduce_op::ReduceOp;
pub(crate) use watchdog::Comms;
use watchdog::Watchdog;

use super::Workspace;
use crate::backend::network::{Operator, Step, StepKind};
use crate::bootstrap::Liveness;
use crate::runtime::{DataType, LockedQueue, Region, Timeouts};
use crate::{Buffer, Error, Function, Result, Shape, View};

/// What a reduce-scatter or an all-to-all in place goes through, in chunks. It also holds envelopes.
pub(crate) const SCRATCH_BYTES: usize = 4 << 20;

/// One of NCCL's communicators. Each has a count of its steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Rail,
    World,
    Envelopes,
}

/// Where a rank is among those of all machines.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub rank: usize,
    pub world: usize,
    /// 1 if the machines are uneven, and each rank counts as one.
    pub ranks_per_node: usize,
}

/// One rank's way to the other machines.
pub(crate) struct InterNode {
    watchdog: Watchdog,
    pub position: Position,
    has_world: bool,
    memory: Arc<Memory>,
    enter: Function<Args>,
    report: Function<Args>,
    leave: Function<Args>,
    messenger: Messenger,
}

/// What the rank's pending launches need, which the watchdog keeps until they have ended.
struct Memory {
    /// The report, and then in halves of words each scope's count and a comparison's outcome.
    words: Buffer<u64>,
    scratch: Buffer<u8>,
    /// On uneven machines, where the workspace watches no peer.
    _liveness: Option<Liveness>,
}

impl InterNode {
    /// Its steps have `timeouts` until [others are set](Self::set_timeouts).
    pub fn new(
        comms: Comms,
        workspace: &Workspace,
        position: Position,
        liveness: Option<Liveness>,
        timeouts: Timeouts,
    ) -> Result<Self> {
        let (queue, has_world) = (workspace.queue(), comms.world.is_some());
        let device = queue.device();
        let (enter, leave) = (device.load_embedded::<Enter>()?, device.load_embedded::<Leave>()?);
        let (report, messenger) = (device.load_embedded::<Report>()?, Messenger::new(device)?);
        let (words, scratch) = (queue.zeros(REPORT_WORDS + 2)?, queue.zeros(SCRATCH_BYTES)?);
        let memory = Arc::new(Memory { words, scratch, _liveness: liveness });
        let watchdog = Watchdog::start(comms, workspace, memory.clone(), timeouts)?;
        Ok(Self { watchdog, position, has_world, memory, enter, report, leave, messenger })
    }

    pub fn set_timeouts(&self, timeouts: Timeouts) {
        self.watchdog.set_timeouts(timeouts);
    }

    pub fn nodes(&self) -> usize {
        self.position.world / self.position.ranks_per_node
    }

    /// This rank's place on its machine, which is also its rail's number.
    pub fn local_rank(&self) -> usize {
        self.position.rank % self.position.ranks_per_node
    }

    /// For what needs more than the rails.
    pub fn expect_world(&self, purpose: &str) -> Result<()> {
        if self.has_world {
            return Ok(());
        }
        let expected = format!("with a GPU for each rank {purpose}, as NCCL needs");
        Err(Error::invalid(
            "the group",
            "on several machines, with ranks that share a GPU",
            expected,
        ))
    }

    pub fn scratch(&self) -> Region<'_> {
        View::from(&self.memory.scratch).region
    }

    /// Compares the `digest` of a call on this rank's rail. The word that it returns will hold 0,
    /// or 1 + a rank whose digest differs.
    ///
    /// # Safety
    /// `queue` and `comm` are this rank's.
    pub unsafe fn compare(
        &self,
        queue: &LockedQueue<'_>,
        comm: DeviceComm,
        digest: u32,
    ) -> Result<Global<u32>> {
        let remote = self.counts().at(3);
        let args = Args { call: digest, remote, ..self.args(Scope::Rail, comm) };
        // SAFETY: there is no step but the report's, and the caller vouches for the rest.
        unsafe { self.with_report(queue, Scope::Rail, &args, &[]) }.map(|()| remote)
    }

    /// Takes some steps, which all ranks of the `scope` do.
    ///
    /// # Safety
    /// `queue` and `comm` are this rank's, and the steps' memory is live whenever they run.
    pub unsafe fn enqueue(
        &self,
        queue: &LockedQueue<'_>,
        comm: DeviceComm,
        scope: Scope,
        steps: &[Step],
    ) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe { self.with_report(queue, scope, &self.args(scope, comm), steps) }
    }

    fn counts(&self) -> Global<u32> {
        Global::<u64>::new(self.memory.words.address()).at(REPORT_WORDS as u64).cast()
    }

    fn args(&self, scope: Scope, comm: DeviceComm) -> Args {
        Args {
            comm,
            report: Global::new(self.memory.words.address()),
            remote: Global::new(0),
            count: self.counts().at(scope as u64),
            watched_count: self.watchdog.count_word(scope),
            rank: self.position.rank as u32,
            call: 0,
        }
    }

    unsafe fn with_report(
        &self,
        queue: &LockedQueue<'_>,
        scope: Scope,
        args: &Args,
        steps: &[Step],
    ) -> Result<()> {
        let (kind, report) =
            (StepKind::AllReduce(Operator::Plain(ReduceOp::Max)), args.report.address());
        let combine_reports = typed_step(kind, report, report, REPORT_WORDS * 8, DataType::U64);
        let (stream, timeout) = (queue.stream(), self.watchdog.timeouts().collective);
        // SAFETY: the group keeps our own memory, and the caller vouches for the rest.
        unsafe {
            queue.launch(&self.enter, Shape::new(1, 1), args)?;
            self.watchdog.enqueue(&[(scope, stream, steps)], timeout)?;
            queue.launch(&self.report, Shape::new(1, 1), args)?;
            self.watchdog.enqueue(&[(scope, stream, &[combine_reports])], timeout)?;
            queue.launch(&self.leave, Shape::new(1, 1), args)
        }
    }
}

/// A step whose buffers, or each of their parts, have that many `bytes`.
pub(crate) fn typed_step(
    kind: StepKind,
    input: u64,
    output: u64,
    bytes: usize,
    data_type: DataType,
) -> Step {
    let (len, number) = (bytes / data_type.bytes(), data_type.number());
    Step { kind, input, output, len, data_type: data_type.nccl_code(), number }
}
