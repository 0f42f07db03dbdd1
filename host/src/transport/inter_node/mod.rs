//! Groups on several machines: our kernels within each, and NCCL between them.
//!
//! The ranks that have the same place on their machines form a *rail*, which is one communicator of
//! NCCL's. Every step on a rail ends with a [report](rankfold_kernels::collective::inter_node), so
//! a rank that has given up cannot pass off what it holds as data. The ranks that learn of it give
//! up too, and then those that wait for them.

mod watchdog;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankfold_kernels::Global;
use rankfold_kernels::collective::inter_node::{Args, Enter, Leave, REPORT_WORDS, Report};
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::reduce_op::ReduceOp;
use watchdog::Watchdog;

use super::Workspace;
use crate::backend::network::{Network, Step, StepKind, UniqueId};
use crate::runtime::{DataType, LockedQueue, Region};
use crate::{Buffer, Function, Result, Shape, View};

/// What a reduce-scatter goes through, in chunks.
pub(crate) const SCRATCH_BYTES: usize = 4 << 20;

/// One rank's way to the other machines.
pub(crate) struct InterNode {
    watchdog: Watchdog,
    /// In the whole world.
    pub rank: usize,
    pub world: usize,
    pub ranks_per_node: usize,
    /// The report, and then in one word's halves the count of steps and a comparison's outcome.
    words: Buffer<u64>,
    scratch: Buffer<u8>,
    enter: Function<Args>,
    report: Function<Args>,
    leave: Function<Args>,
}

impl InterNode {
    /// Waits up to `timeout` for the rail's other ranks, which have the same `id`. A step then has
    /// that deadline too, until [another is set](Self::set_timeout).
    pub fn connect(
        network: &dyn Network,
        id: UniqueId,
        workspace: &Workspace,
        (rank, world, ranks_per_node): (usize, usize, usize),
        timeout: Duration,
    ) -> Result<Self> {
        let (queue, deadline) = (workspace.queue(), Instant::now() + timeout);
        let device = queue.device();
        let (enter, leave) = (device.load_embedded::<Enter>()?, device.load_embedded::<Leave>()?);
        let report = device.load_embedded::<Report>()?;
        let (words, scratch) = (queue.zeros(REPORT_WORDS + 1)?, queue.zeros(SCRATCH_BYTES)?);
        let (on_rail, owner) = ((rank / ranks_per_node, world / ranks_per_node), queue.clone());
        let gives_up = || Instant::now() > deadline;
        let rail = network.connect(queue.stream(), Arc::new(owner), id, on_rail, &gives_up)?;
        let watchdog = Watchdog::start(rail, queue, Arc::clone(&workspace.status), timeout)?;
        Ok(Self { watchdog, rank, world, ranks_per_node, words, scratch, enter, report, leave })
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.watchdog.set_timeout(timeout);
    }

    pub fn nodes(&self) -> usize {
        self.world / self.ranks_per_node
    }

    /// This rank's place on its machine, which is also its rail's number.
    pub fn local_rank(&self) -> usize {
        self.rank % self.ranks_per_node
    }

    pub fn scratch(&self) -> Region<'_> {
        View::from(&self.scratch).region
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
        let remote = self.count().at(1);
        // SAFETY: there is no step but the report's, and the caller vouches for the rest.
        unsafe { self.with_report(queue, comm, (digest, remote), &[]) }.map(|()| remote)
    }

    /// Takes some steps on this rank's rail.
    ///
    /// # Safety
    /// `queue` and `comm` are this rank's, and the steps' memory is live whenever they run.
    pub unsafe fn enqueue(
        &self,
        queue: &LockedQueue<'_>,
        comm: DeviceComm,
        steps: &[Step],
    ) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe { self.with_report(queue, comm, (0, Global::new(0)), steps) }
    }

    fn count(&self) -> Global<u32> {
        Global::<u64>::new(self.words.address()).at(REPORT_WORDS as u64).cast()
    }

    unsafe fn with_report(
        &self,
        queue: &LockedQueue<'_>,
        comm: DeviceComm,
        (call, remote): (u32, Global<u32>),
        steps: &[Step],
    ) -> Result<()> {
        let report = self.words.address();
        let args = Args {
            comm,
            report: Global::new(report),
            remote,
            count: self.count(),
            watched_count: Global::new(self.watchdog.count_address()),
            rank: self.rank as u32,
            call,
        };
        let combine_reports = Step {
            kind: StepKind::AllReduce(ReduceOp::Max),
            input: report,
            output: report,
            len: REPORT_WORDS,
            data_type: DataType::U64.nccl_code(),
        };
        // SAFETY: the group keeps our own memory, and the caller vouches for the rest.
        unsafe {
            queue.launch(&self.enter, Shape::new(1, 1), &args)?;
            if !steps.is_empty() {
                self.watchdog.enqueue(steps)?;
            }
            queue.launch(&self.report, Shape::new(1, 1), &args)?;
            self.watchdog.enqueue(&[combine_reports])?;
            queue.launch(&self.leave, Shape::new(1, 1), &args)
        }
    }
}
