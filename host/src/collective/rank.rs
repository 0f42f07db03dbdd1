//! What a collective knows of its rank.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rankfold_kernels::protocol::device_comm::DeviceComm;

use super::Kernels;
use crate::Queue;
use crate::plan::tuning::rules::Rules;
use crate::plan::{Placement, Topology};
use crate::transport::{InterNode, Member};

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
    /// The blocks of its latest launch if that admits the next early, or else 0.
    /// The second is for captured launches.
    pub early_blocks: [AtomicU32; 2],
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
