//! The reduce-scatter.

use rankfold_kernels::collective::reduce_scatter::Args;
use rankfold_kernels::{Global, Pack, catalog};

use super::all_gather::plan_of_part;
use super::any_reduction::AnyReduction;
use super::operands::Operands;
use super::two_shot::TwoShot;
use super::{Call, Collective, Kind, Launcher, Rank, Signature};
use crate::backend::network::{Operator, StepKind};
use crate::plan::{Pattern, Plan, Protocol, lamport};
use crate::transport::{InterNode, SCRATCH_BYTES, Scope, typed_step};
use crate::{Op, Result};

pub(crate) struct ReduceScatter(pub Op);

impl Collective for ReduceScatter {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        call.check_part(rank, ("output", call.output), ("input", call.input))?;
        match AnyReduction::of(call, self.0)? {
            Some(any) => {
                any.check(rank, call).map(|()| Pattern::OneShot.by(AnyReduction::protocol(rank)))
            }
            None => Ok(plan_of_part(rank, call.topology(rank), call.output.bytes)),
        }
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature { op: Some(self.0), ..Signature::new(Kind::ReduceScatter, call, plan) }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        if let Some(any) = AnyReduction::of(call, self.0)? {
            // SAFETY: planning has checked the regions.
            return unsafe { any.reduce_scatter(on, call, plan) };
        }
        let operands = Operands::reducing(call, self.0)?;
        // SAFETY: planning has checked the regions.
        unsafe {
            match on.rank.inter_node() {
                Some(nodes) => across_nodes(on, nodes, operands),
                None => within_node(on, operands, call.output.bytes as u64),
            }
        }
    }
}

/// # Safety
/// The input holds a part as long as the output for each rank of the machine, `stride_bytes` apart.
/// The output is this rank's part, or is disjoint. Both are on the rank's queue.
pub(super) unsafe fn within_node(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    stride_bytes: u64,
) -> Result<()> {
    let (Operands { input, output, dtype, op, .. }, bytes) =
        (operands, operands.output.bytes as u64);
    if bytes == 0 {
        return Ok(());
    }
    let protocol = plan_of_part(on.rank, on.topology, output.bytes).protocol;
    if protocol != Protocol::Lamport {
        let traffic = TwoShot::traffic_of_reduce_scatter(on, output.bytes);
        // SAFETY: those are its conditions.
        return unsafe {
            TwoShot::reduce_scatter(on, operands, protocol, traffic, stride_bytes).launch(on)
        };
    }
    let (input, output) = (Global::new(input.address), output.span());
    let is_whole_sum = operands.is_whole_sum() && stride_bytes.is_multiple_of(Pack::BYTES);
    let variant = on.rank.kernels.get::<catalog::ReduceScatter>().pick(is_whole_sum);
    let chunks = on.topology.chunks_of_columns(Pattern::OneShot, bytes.div_ceil(Pack::BYTES));
    let shape = lamport::shape(on.budget(variant), chunks.each);
    let args = |comm| Args { comm, input, stride_bytes, output, chunks, dtype, op };
    // SAFETY: those and the plan are the conditions of `Args`.
    unsafe { on.launch(variant, shape, chunks.count(), args) }
}

/// A chunk at a time, each machine reduces the parts of this rail's ranks into the scratch, and the
/// rail reduce-scatters those.
unsafe fn across_nodes(on: &Launcher<'_>, nodes: &InterNode, operands: Operands<'_>) -> Result<()> {
    const PACK: usize = Pack::BYTES as usize;
    let Operands { input, output, dtype, op, .. } = operands;
    let (part, each, scratch) = (output.bytes, nodes.position.ranks_per_node, nodes.scratch());
    let chunk = SCRATCH_BYTES / nodes.nodes() / PACK * PACK;
    for offset in (0..part).step_by(chunk) {
        let bytes = chunk.min(part - offset);
        let (kind, result) =
            (StepKind::ReduceScatter(Operator::Plain(op)), output.part(offset, bytes));
        let step = typed_step(kind, scratch.address, result.address, bytes, dtype.into());
        // SAFETY: `part` checks each range. The scratch holds a chunk for each machine.
        unsafe {
            for node in 0..nodes.nodes() {
                let input = input.part(node * each * part + offset, (each - 1) * part + bytes);
                let output = scratch.part(node * bytes, bytes);
                within_node(on, Operands { input, output, ..operands }, part as u64)?;
            }
            on.on_network(nodes, Scope::Rail, &[step])?;
        }
    }
    Ok(())
}
