//! The launches of one call. The first compares its signature, and any that fails poisons its
//! outputs.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use rankfold_kernels::collective::agree;
use rankfold_kernels::protocol::channel::Schedule;
use rankfold_kernels::protocol::device_comm::{CallInfo, DeviceComm};
use rankfold_kernels::{Global, catalog, warp};

use super::Rank;
use super::kernels::Variant;
use crate::backend::network::Step;
use crate::plan::channels::Traffic;
use crate::plan::{Budget, Topology, shared_gpu};
use crate::runtime::LockedQueue;
use crate::transport::{InterNode, Scope, Transfer};
use crate::{Result, Shape};

/// A rank with its queue locked, so that a call's launches follow each other.
pub(crate) struct Launcher<'a> {
    pub rank: &'a Rank,
    pub queue: LockedQueue<'a>,
    /// With the call's limit on blocks.
    pub topology: Topology,
    call: CallInfo,
    /// Whether the next launch is the one to compare.
    compares: Cell<bool>,
    /// A limit beside the budget's on the launches that let the next one start early.
    pub(super) most_blocks_to_admit: Cell<u32>,
}

impl<'a> Launcher<'a> {
    #[inline]
    pub fn new(rank: &'a Rank, queue: LockedQueue<'a>, topology: Topology, call: CallInfo) -> Self {
        Self {
            rank,
            queue,
            topology,
            call,
            compares: Cell::new(call.compares != 0),
            most_blocks_to_admit: u32::MAX.into(),
        }
    }

    #[inline]
    pub(super) fn budget<A>(&self, variant: &Variant<A>) -> Budget {
        Budget { max_blocks: self.topology.max_blocks, ..variant.budget }
    }

    /// The channels' schedule, and the block that suits it.
    pub(super) fn schedule(&self, traffic: Traffic) -> (Schedule, u32) {
        self.topology.schedule(self.rank.member.workspace().step_counts(), traffic)
    }

    /// Has the next launch compare the signatures, even if an earlier one has.
    pub(super) fn compare_next(&self) {
        self.compares.set(true);
    }

    /// Enqueues `launches`, with what it takes for the signatures to be compared before them.
    ///
    /// # Safety
    /// The call's outputs are live whenever the launches run.
    #[inline]
    pub unsafe fn enqueue(&self, launches: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the caller has the same duty.
        unsafe {
            let Some(nodes) = self.rank.inter_node().filter(|_| self.compares.get()) else {
                launches()?;
                return if self.compares.get() { self.agree(Global::new(0)) } else { Ok(()) };
            };
            // NCCL hangs on steps that differ, so the rails compare first, and then each machine.
            let remote = nodes.compare(&self.queue, self.rank.device_comm, self.call.digest);
            let outcome = remote.and_then(|remote| self.agree(remote)).and_then(|()| launches());
            // NCCL's kernels know of no failure, so the poison comes after them.
            outcome.and(self.agree(Global::new(0)))
        }
    }

    /// Enqueues a collective kernel. `shape` is that of its data blocks, and each of its `rounds`
    /// flips the phase.
    ///
    /// # Safety
    /// The arguments and the shape meet the kernel's conditions, given a live communicator, and the
    /// grid is within the variant's budget.
    #[inline]
    pub(super) unsafe fn launch<A: Copy + Send + Sync + 'static>(
        &self,
        variant: &Variant<A>,
        shape: Shape,
        rounds: u64,
        args: impl FnOnce(DeviceComm) -> A,
    ) -> Result<()> {
        let (Shape { grid, block, cluster, shared_bytes, .. }, budget) =
            (shape, self.budget(variant));
        // Of the signature's cluster, only one block stays.
        let (blocks, mut dependent) = (grid + 1, self.rank.dependent_launch);
        let admit_early = dependent
            && blocks <= self.most_blocks_to_admit.get()
            && budget.admits_next(blocks, block, shared_bytes);
        let is_capturing = self.queue.stream().is_capturing();
        let early_blocks = &self.rank.early_blocks[usize::from(is_capturing)];
        let before = early_blocks.swap(if admit_early { blocks } else { 0 }, Relaxed);
        if grid > 0 && shared_gpu::is_wide(budget, blocks) && self.compares.get() {
            // SAFETY: the caller vouches for the call's outputs.
            unsafe { self.barrier_before_wide_launch()? };
        } else {
            dependent &= before == 0 || before + blocks <= budget.early_pair();
            // Behind such a kernel, a small call ends 0.2 µs later if it is a dependent launch.
            dependent &=
                !(admit_early && is_capturing && self.queue.stream().follows_ordinary_kernel());
        }
        let args = args(DeviceComm {
            admit_early: admit_early.into(),
            data_blocks: grid,
            data_clusters: grid / cluster,
            flips_phase: (rounds % 2) as u32,
            ..self.next_comm()
        });
        let shape = Shape { grid: grid + cluster, ..shape }.dependent(dependent).remote();
        // A call with few blocks is meant to run beside a GEMM, and would else wait for all of that one's.
        let shape = shape.urgent(self.topology.max_blocks != u32::MAX);
        // SAFETY: the caller vouches for the arguments. Buffers are freed in queue order, and the
        // group's memory only once every rank is idle.
        unsafe { self.queue.launch(&variant.function, shape, &args) }
    }

    /// It admits the next launch only by ending.
    unsafe fn barrier_before_wide_launch(&self) -> Result<()> {
        let kernel = &self.rank.kernels.get::<catalog::Agree>().general().function;
        let shape = Shape::new(1, warp::SIZE).dependent(self.rank.dependent_launch);
        let args = agree::Args { comm: self.next_comm(), remote: Global::new(0) };
        // SAFETY: the communicator is live, and the caller vouches for the outputs.
        unsafe { self.queue.launch(kernel, shape, &args) }
    }

    /// For a launch with no data blocks.
    #[inline]
    fn next_comm(&self) -> DeviceComm {
        let call = CallInfo { compares: self.compares.replace(false).into(), ..self.call };
        DeviceComm { call, ..self.rank.device_comm }
    }

    /// Enqueues NCCL's `steps`, if there are any. All ranks of the `scope` have some, or none has.
    ///
    /// # Safety
    /// `nodes` is this rank's and has that scope, and the steps stay within the call's buffers and its
    /// scratch.
    pub(super) unsafe fn on_network(
        &self,
        nodes: &InterNode,
        scope: Scope,
        steps: &[Step],
    ) -> Result<()> {
        if steps.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller has the same duties.
        unsafe { nodes.enqueue(&self.queue, self.rank.device_comm, scope, steps) }
    }

    /// Enqueues sends and receives across machines.
    ///
    /// # Safety
    /// As for [`InterNode::transfer`], and `nodes` is this rank's.
    pub(super) unsafe fn transfer(
        &self,
        nodes: &InterNode,
        transfers: &[Transfer<'_>],
    ) -> Result<()> {
        let is_collective = self.call.compares != 0;
        // SAFETY: the caller has the same duties.
        unsafe {
            let outcome =
                nodes.transfer(&self.queue, self.rank.device_comm, transfers, is_collective);
            // A failure traps in this launch, with which a collective ends anyway.
            if is_collective { outcome } else { outcome.and(self.agree(Global::new(0))) }
        }
    }

    /// Enqueues a launch with no data blocks.
    unsafe fn agree(&self, remote: Global<u32>) -> Result<()> {
        let kernel = self.rank.kernels.get::<catalog::Agree>().general();
        // SAFETY: every budget holds one warp, and the caller vouches for the memory.
        unsafe {
            self.launch(kernel, Shape::new(0, warp::SIZE), 0, |comm| agree::Args { comm, remote })
        }
    }
}
