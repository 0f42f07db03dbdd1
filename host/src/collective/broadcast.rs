//! The broadcast.

use rankfold_kernels::Pack;
use rankfold_kernels::collective::routed::Route;

use super::operands::Operands;
use super::routed::Routing;
use super::{Call, Collective, Kind, Launcher, Rank, Signature, all_gather};
use crate::backend::network::{Step, StepKind};
use crate::plan::{Plan, Protocol};
use crate::runtime::{DataType, Region};
use crate::{Error, Result};

pub(crate) struct Broadcast {
    pub root: usize,
}

impl Collective for Broadcast {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        call.check_pair(rank)?;
        if self.root >= rank.world_size() {
            return Err(Error::invalid("root", self.root, format!("below {}", rank.world_size())));
        }
        Ok(rank.rules.all_gather.at(call.input.bytes as u64))
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature { root: Some(self.root), ..Signature::new(Kind::Broadcast, call, plan) }
    }

    /// Across machines, the root's rail carries the data to each, which then broadcasts it.
    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, _: Plan) -> Result<()> {
        let (Call { input, output, .. }, root) = (*call, self.root);
        // SAFETY: planning has checked the regions and the root.
        unsafe {
            let Some(nodes) = on.rank.inter_node() else {
                return within_node(on, input, output, root as u32);
            };
            let (root_node, local_root) =
                (root / nodes.ranks_per_node, root % nodes.ranks_per_node);
            if output.bytes > 0 && local_root == nodes.local_rank() {
                on.on_rail(nodes, &[rail_step(input, output, root_node)])?;
            }
            within_node(on, output, output, local_root as u32)
        }
    }
}

/// # Safety
/// The regions are on the rank's queue, equally long, and the same or disjoint. `root` is a rank of
/// the machine.
pub(super) unsafe fn within_node(
    on: &Launcher<'_>,
    input: Region<'_>,
    output: Region<'_>,
    root: u32,
) -> Result<()> {
    let (bytes, peers) = (input.bytes as u64, u64::from(on.rank.topology.world - 1));
    // SAFETY: those are the conditions of both kernels.
    unsafe {
        match on.rank.rules.all_gather.at(bytes).protocol {
            _ if bytes == 0 || peers == 0 => all_gather::within_node(on, input, output),
            Protocol::Lamport => all_gather::through_lamport(on, input, output, root),
            _ => {
                // Each peer's share starts on a cache line.
                let units = bytes.div_ceil(Pack::BYTES * peers).next_multiple_of(8);
                let (route, share_bytes) = (Route::BROADCAST, units * Pack::BYTES);
                Routing { route, bytes, share_bytes, units, parameter: root }
                    .launch(on, Operands::copying(input, output))
            }
        }
    }
}

/// NCCL's broadcast from the machine `root`.
pub(super) fn rail_step(input: Region<'_>, output: Region<'_>, root: usize) -> Step {
    let (kind, data_type) = (StepKind::Broadcast { root }, DataType::U8.nccl_code());
    Step { kind, input: input.address, output: output.address, len: output.bytes, data_type }
}
