//! What a collective knows of its rank.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rankfold_kernels::protocol::device_comm::DeviceComm;

use super::Kernels;
use crate::plan::tuning::rules::Rules;
use crate::plan::{Placement, Topology};
use crate::transport::{InterNode, Member};
use crate::{Error, Queue, Result};

/// One rank. On several machines, all but [`inter_node`](Self::inter_node) describe its own
/// machine.
pub(crate) struct Rank {
    pub member: Arc<Member>,
    /// That of its next call.
    pub queue: Queue,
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
        self.inter_node().map_or(self.device_comm.rank as usize, |nodes| nodes.position.rank)
    }

    pub fn world_size(&self) -> usize {
        self.inter_node().map_or(self.topology.world as usize, |nodes| nodes.position.world)
    }

    #[inline]
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Checks that `number` names a rank.
    pub fn check_rank(&self, argument: &'static str, number: usize) -> Result<()> {
        if number < self.world_size() {
            return Ok(());
        }
        Err(Error::invalid(argument, number, format!("below {}", self.world_size())))
    }

    /// For what crosses machines in one step of all ranks.
    #[inline]
    pub fn expect_world(&self, purpose: &str) -> Result<()> {
        self.inter_node().map_or(Ok(()), |nodes| nodes.expect_world(purpose))
    }

    /// For what cannot cross machines.
    pub fn expect_one_machine(&self, purpose: &str) -> Result<()> {
        match self.inter_node() {
            None => Ok(()),
            Some(_) => {
                Err(Error::invalid("self", "on several machines", format!("on one {purpose}")))
            }
        }
    }

    #[inline]
    pub fn inter_node(&self) -> Option<&InterNode> {
        self.member.inter_node.get()
    }
}
