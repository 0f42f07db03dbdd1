//! The launches of one call. The first compares its signature, and any that fails poisons its
//! outputs.

use std::cell::Cell;

use rankfold_kernels::collective::agree;
use rankfold_kernels::protocol::device_comm::{CallInfo, DeviceComm};
use rankfold_kernels::{Global, catalog, warp};

use super::Rank;
use super::kernels::Variant;
use crate::backend::network::Step;
use crate::runtime::LockedQueue;
use crate::transport::InterNode;
use crate::{Result, Shape};

/// A rank with its queue locked, so that a call's launches follow each other.
pub(crate) struct Launcher<'a> {
    pub rank: &'a Rank,
    pub queue: LockedQueue<'a>,
    call: CallInfo,
    /// Whether the next launch is the one to compare.
    compares: Cell<bool>,
}

impl<'a> Launcher<'a> {
    #[inline]
    pub fn new(rank: &'a Rank, queue: LockedQueue<'a>, call: CallInfo) -> Self {
        Self { rank, queue, call, compares: Cell::new(call.compares != 0) }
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

    /// Enqueues a collective kernel. `shape` is that of its data blocks.
    ///
    /// # Safety
    /// The arguments and the shape meet the kernel's conditions, given a live communicator, and the
    /// grid is within the variant's budget.
    #[inline]
    pub(super) unsafe fn launch<A: Copy + Send + Sync + 'static>(
        &self,
        variant: &Variant<A>,
        shape: Shape,
        args: impl FnOnce(DeviceComm) -> A,
    ) -> Result<()> {
        let (Shape { grid, block, cluster, shared_bytes, .. }, dependent) =
            (shape, self.rank.dependent_launch);
        let admit_early =
            dependent && variant.budget.admits_next(grid + cluster - 1, block, shared_bytes);
        let args = args(DeviceComm {
            call: CallInfo { compares: self.compares.replace(false).into(), ..self.call },
            admit_early: admit_early.into(),
            data_blocks: grid,
            data_clusters: grid / cluster,
            ..self.rank.device_comm
        });
        let shape = Shape { grid: grid + cluster, ..shape }.dependent(dependent);
        // SAFETY: the caller vouches for the arguments. Buffers are freed in queue order, and the
        // group's memory only once every rank is idle.
        unsafe { self.queue.launch(&variant.function, shape, &args) }
    }

    /// Enqueues NCCL's `steps`.
    ///
    /// # Safety
    /// `nodes` is this rank's, and the steps stay within the call's buffers and its scratch.
    pub(super) unsafe fn on_rail(&self, nodes: &InterNode, steps: &[Step]) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe { nodes.enqueue(&self.queue, self.rank.device_comm, steps) }
    }

    /// Enqueues a launch with no data blocks.
    unsafe fn agree(&self, remote: Global<u32>) -> Result<()> {
        let kernel = self.rank.kernels.get::<catalog::Agree>().general();
        // SAFETY: every budget holds one warp, and the caller vouches for the memory.
        unsafe {
            self.launch(kernel, Shape::new(0, warp::SIZE), |comm| agree::Args { comm, remote })
        }
    }
}
