//! The all-gather.

use rankfold_kernels::collective::all_gather::Args;
use rankfold_kernels::protocol::segment::Shares;
use rankfold_kernels::span::Span;
use rankfold_kernels::{Global, Pack, catalog};

use super::spread::Spread;
use super::{Call, Collective, Kind, Launcher, Rank, Signature, broadcast};
use crate::Result;
use crate::plan::{Plan, Protocol, Topology, lamport};
use crate::runtime::Region;
use crate::transport::{InterNode, Scope};

/// The most of NCCL's calls in one group.
const MAX_STEPS: usize = 256;

pub(crate) struct AllGather;

impl Collective for AllGather {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        call.check_part(rank, ("input", call.input), ("output", call.output))?;
        Ok(plan_of_part(rank, call.topology(rank), call.input.bytes))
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
    let (span, protocol) = (input.span(), plan_of_part(on.rank, on.topology, input.bytes).protocol);
    if input.bytes == 0 {
        return Ok(());
    }
    if protocol != Protocol::Lamport {
        let own = output.address + u64::from(on.rank.device_comm.rank) * span.bytes;
        let parts = Span { start: output.span().start, ..span };
        let spread = Spread {
            input: Shares { span, part_bytes: 0, dealt_to: 1 },
            output: Shares { span: parts, part_bytes: span.bytes, dealt_to: 1 },
            first_owner: 0,
            owners: on.topology.world,
            dealer: None,
            pulls: protocol == Protocol::Pull,
            copies_input: input.address != own,
        };
        // SAFETY: those are its conditions.
        return unsafe { spread.launch(on) };
    }
    let is_whole = span.is_whole() && output.span().is_whole();
    let variant = on.rank.kernels.get::<catalog::AllGather>().pick(is_whole);
    let chunks = on.topology.escaped_chunks(span.bytes.div_ceil(Pack::BYTES));
    let args = |comm| Args { comm, input: span, output: Global::new(output.address), chunks };
    let shape = lamport::shape(on.budget(variant), chunks.each);
    // SAFETY: those and the plan are the conditions of `Args`.
    unsafe { on.launch(variant, shape, chunks.count(), args) }
}

/// The plan of an all-gather or a reduce-scatter with parts of that size.
pub(super) fn plan_of_part(rank: &Rank, topology: Topology, bytes: usize) -> Plan {
    rank.rules.all_gather.within(bytes as u64, topology.max_blocks.div_ceil(topology.world))
}

/// Each rail gathers its ranks' parts, and then each machine those of every machine's ranks.
unsafe fn across_nodes(
    on: &Launcher<'_>,
    nodes: &InterNode,
    input: Region<'_>,
    output: Region<'_>,
) -> Result<()> {
    let (bytes, node_bytes) = (input.bytes, nodes.position.ranks_per_node * input.bytes);
    let of_node = |node| output.part(node * node_bytes, node_bytes);
    let of_rail = |node| of_node(node).part(nodes.local_rank() * bytes, bytes);
    let from = |root| broadcast::rail_step(input, of_rail(root), root);
    let steps: Vec<_> = (0..nodes.nodes()).filter(|_| bytes > 0).map(from).collect();
    // SAFETY: each step reads the input and writes a part of the output, as each gather does.
    unsafe {
        steps.chunks(MAX_STEPS).try_for_each(|steps| on.on_network(nodes, Scope::Rail, steps))?;
        (0..nodes.nodes()).try_for_each(|node| within_node(on, of_rail(node), of_node(node)))
    }
}
