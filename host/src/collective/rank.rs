//! What a collective knows of its rank, and the launch that every collective ends in.

use std::sync::Arc;

use rankfold_kernels::protocol::device_comm::DeviceComm;

use super::Kernels;
use super::kernels::Variant;
use crate::backend::network::Step;
use crate::plan::tuning::rules::Rules;
use crate::plan::{Placement, Topology};
use crate::runtime::LockedQueue;
use crate::transport::{InterNode, Member};
use crate::{Queue, Result, Shape};

/// One rank. On several machines, all but [`inter_node`](Self::inter_node) describe its own
/// machine.
pub(crate) struct Rank {
    pub member: Arc<Member>,
    pub device_comm: DeviceComm,
    pub kernels: Kernels,
    pub topology: Topology,
    pub placement: Placement,
    /// The part of the tuning table that covers this group.
    pub rules: Rules,
    pub dependent_launch: bool,
    pub checking: bool,
}

/// A rank with its queue locked, so that a call's launches follow each other.
pub(crate) struct Launcher<'a> {
    pub rank: &'a Rank,
    pub queue: LockedQueue<'a>,
}

impl Rank {
    /// In the whole world.
    pub fn number(&self) -> usize {
        self.inter_node().map_or(self.device_comm.rank as usize, |nodes| nodes.rank)
    }

    pub fn world_size(&self) -> usize {
        self.inter_node().map_or(self.topology.world as usize, |nodes| nodes.world)
    }

    #[inline]
    pub fn queue(&self) -> &Queue {
        self.member.workspace().queue()
    }

    #[inline]
    pub fn inter_node(&self) -> Option<&InterNode> {
        self.member.inter_node.get()
    }
}

impl Launcher<'_> {
    /// Enqueues a collective kernel.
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
        let dependent = self.rank.dependent_launch;
        let admit_early =
            dependent && variant.budget.admits_next(shape.grid, shape.block, shape.shared_bytes);
        let args = args(DeviceComm { admit_early: admit_early.into(), ..self.rank.device_comm });
        // SAFETY: the caller vouches for the arguments. Buffers are freed in queue order, and the
        // group's memory only once every rank's queue is idle.
        unsafe { self.queue.launch(&variant.function, shape.dependent(dependent), &args) }
    }

    /// Enqueues NCCL's `steps`. The rail's ranks then give up unless all have the same `call`.
    ///
    /// # Safety
    /// `nodes` is this rank's, and the steps stay within the call's buffers and its scratch.
    pub(crate) unsafe fn on_rail(
        &self,
        nodes: &InterNode,
        call: u32,
        steps: &[Step],
    ) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe { nodes.enqueue(&self.queue, self.rank.device_comm, call, steps) }
    }
}
