//! The all-gather.

use rankfold_kernels::collective::all_gather::{Args, COLUMN_BYTES};
use rankfold_kernels::collective::routed::Route;
use rankfold_kernels::protocol::lamport::NOBODY;
use rankfold_kernels::{Global, catalog};

use super::operands::Operands;
use super::routed::Routing;
use super::{Call, Collective, Kind, Launcher, Rank, Signature, broadcast};
use crate::Result;
use crate::plan::{Pattern, Plan, Protocol, lamport};
use crate::runtime::Region;
use crate::transport::InterNode;

/// The most of NCCL's calls in one group.
const MAX_STEPS: usize = 256;

pub(crate) struct AllGather;

impl Collective for AllGather {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        call.check_part(rank, ("input", call.input), ("output", call.output))?;
        Ok(rank.rules.all_gather.at(call.input.bytes as u64))
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature::new(Kind::AllGather, call, plan)
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, _: Plan) -> Result<()> {
        // SAFETY: planning has checked the regions.
        unsafe {
            match on.rank.inter_node() {
                Some(nodes) => across_nodes(on, nodes, call.input, call.output),
                None => within_node(on, call.input, call.output),
            }
        }
    }
}

/// # Safety
/// `output` has a part for each rank of the machine, and `input` is this rank's part of it, or is
/// as long as that and disjoint. Both are on the rank's queue.
pub(super) unsafe fn within_node(
    on: &Launcher<'_>,
    input: Region<'_>,
    output: Region<'_>,
) -> Result<()> {
    let bytes = input.bytes as u64;
    // SAFETY: those are the conditions of both kernels.
    unsafe {
        match on.rank.rules.all_gather.at(bytes).protocol {
            _ if bytes == 0 => Ok(()),
            Protocol::Lamport => through_lamport(on, input, output, NOBODY),
            _ => Routing::whole(Route::ALL_GATHER, bytes)
                .launch(on, Operands::copying(input, output)),
        }
    }
}

/// # Safety
/// The regions and `root` meet the conditions of [`Args`], and are not empty.
pub(super) unsafe fn through_lamport(
    on: &Launcher<'_>,
    input: Region<'_>,
    output: Region<'_>,
    root: u32,
) -> Result<()> {
    let (bytes, variant) =
        (input.bytes as u64, on.rank.kernels.get::<catalog::AllGather>().general());
    let [input, output] = [input, output].map(|region| Global::new(region.address));
    let columns = bytes.div_ceil(COLUMN_BYTES);
    let chunks = on.rank.topology.chunks_of_columns(Pattern::OneShot, columns);
    let args = |comm| Args { comm, input, output, bytes, chunks, root };
    // SAFETY: the caller vouches for the regions, and the plan for the rest.
    unsafe { on.launch(variant, lamport::shape(variant.budget, chunks.each), args) }
}

/// Each rail gathers its ranks' parts, and then each machine those of every machine's ranks.
unsafe fn across_nodes(
    on: &Launcher<'_>,
    nodes: &InterNode,
    input: Region<'_>,
    output: Region<'_>,
) -> Result<()> {
    let (bytes, node_bytes) = (input.bytes, nodes.ranks_per_node * input.bytes);
    let of_node = |node| output.part(node * node_bytes, node_bytes);
    let of_rail = |node| of_node(node).part(nodes.local_rank() * bytes, bytes);
    let from = |root| broadcast::rail_step(input, of_rail(root), root);
    let steps: Vec<_> = (0..nodes.nodes()).filter(|_| bytes > 0).map(from).collect();
    // SAFETY: each step reads the input and writes a part of the output, as each gather does.
    unsafe {
        steps.chunks(MAX_STEPS).try_for_each(|steps| on.on_rail(nodes, steps))?;
        (0..nodes.nodes()).try_for_each(|node| within_node(on, of_rail(node), of_node(node)))
    }
}
