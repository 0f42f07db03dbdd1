//! The calls that NCCL makes as a whole when a group has several machines.

use rankfold_kernels::Pack;
use rankfold_kernels::reduce_op::ReduceOp;

use super::{AllToAll, Call, Launcher};
use crate::Result;
use crate::backend::network::{Operator, Step, StepKind};
use crate::runtime::{Region, UntypedFactor};
use crate::transport::{InterNode, Position, SCRATCH_BYTES, Scope, typed_step};

/// An all-reduce, a reduce-scatter or a reduce, as `kind` says.
///
/// # Safety
/// The call has passed the checks of that kind, and `nodes` is its rank's.
pub(super) unsafe fn reduce(
    on: &Launcher<'_>,
    nodes: &InterNode,
    call: &Call<'_>,
    op: ReduceOp,
    kind: impl FnOnce(Operator) -> StepKind,
) -> Result<()> {
    let kind = kind(match call.factor {
        None => Operator::Plain(op),
        Some(UntypedFactor::Bits(bits)) => Operator::Factor(bits),
        Some(UntypedFactor::Device(region)) => Operator::FactorAt(region.address),
    });
    let Call { input, output, element, .. } = *call;
    let bytes = if let StepKind::ReduceScatter(_) = kind { output.bytes } else { input.bytes };
    let step = typed_step(kind, input.address, output.address, bytes, element.listed()?);
    // SAFETY: the caller has the same duties.
    unsafe { on.on_network(nodes, Scope::World, (bytes > 0).then_some(step).as_slice()) }
}

/// An all-to-all, a gather or a scatter of parts of that size, which is not 0.
///
/// # Safety
/// As for [`reduce`].
pub(super) unsafe fn exchange_parts(
    on: &Launcher<'_>,
    nodes: &InterNode,
    which: AllToAll,
    call: &Call<'_>,
    part_bytes: usize,
) -> Result<()> {
    let (Call { input, output, .. }, rank, peers) =
        (*call, nodes.position.rank, 0..nodes.position.world);
    let sends = peers.clone().map(|peer| send(input.part(peer * part_bytes, part_bytes), peer));
    let receives = peers.map(|peer| recv(output.part(peer * part_bytes, part_bytes), peer));
    let steps = match which {
        AllToAll::Whole if input.is(output) => {
            // SAFETY: the caller has the same duties.
            return unsafe { exchange_in_place(on, nodes, output) };
        }
        AllToAll::Whole => sends.chain(receives).collect(),
        AllToAll::Gather { root } if root == rank => receives.chain([send(input, root)]).collect(),
        AllToAll::Gather { root } => vec![send(input, root)],
        AllToAll::Scatter { root } if root == rank => sends.chain([recv(output, root)]).collect(),
        AllToAll::Scatter { root } => vec![recv(output, root)],
    };
    // SAFETY: `part` checks each range.
    unsafe { on.on_network(nodes, Scope::World, &steps) }
}

/// Gives every rank all of each tensor, of which it has its own part. The parts may differ in size.
///
/// # Safety
/// The tensors are the call's, and are alike on all ranks. `nodes` is its rank's and has the world.
pub(super) unsafe fn gather_in_place<'a>(
    on: &Launcher<'_>,
    nodes: &InterNode,
    tensors: &[Region<'a>],
    part_of: impl Fn(Region<'a>, usize) -> Region<'a>,
) -> Result<()> {
    /// The sends in one of NCCL's groups, unless one tensor has more.
    const MAX_SENDS: usize = 256;
    let Position { rank, world, .. } = nodes.position;
    tensors.chunks(MAX_SENDS.div_ceil(world)).try_for_each(|tensors| {
        let mut steps = Vec::new();
        for &tensor in tensors {
            for peer in (0..world).filter(|&peer| peer != rank) {
                steps
                    .extend([send(part_of(tensor, rank), peer), recv(part_of(tensor, peer), peer)]);
            }
        }
        steps.retain(|step| step.len > 0);
        // SAFETY: the parts lie in the tensors. If any is not empty, every rank has a step.
        unsafe { on.on_network(nodes, Scope::World, &steps) }
    })
}

/// A chunk of each part is copied to the scratch, and sent from there.
unsafe fn exchange_in_place(
    on: &Launcher<'_>,
    nodes: &InterNode,
    buffer: Region<'_>,
) -> Result<()> {
    const PACK: usize = Pack::BYTES as usize;
    let Position { rank, world, .. } = nodes.position;
    let (part_bytes, chunk) = (buffer.bytes / world, SCRATCH_BYTES / world / PACK * PACK);
    (0..part_bytes).step_by(chunk).try_for_each(|offset| {
        let bytes = chunk.min(part_bytes - offset);
        let own = |peer| buffer.part(peer * part_bytes + offset, bytes);
        let staged = |peer| nodes.scratch().part(peer * chunk, bytes);
        let copies = (0..world).flat_map(|peer| [send(own(peer), rank), recv(staged(peer), rank)]);
        let exchange =
            (0..world).flat_map(|peer| [send(staged(peer), peer), recv(own(peer), peer)]);
        // SAFETY: `part` checks each range.
        unsafe {
            on.on_network(nodes, Scope::World, &Vec::from_iter(copies))?;
            on.on_network(nodes, Scope::World, &Vec::from_iter(exchange))
        }
    })
}

fn send(Region { address, bytes, .. }: Region<'_>, peer: usize) -> Step {
    Step::of_bytes(StepKind::Send(peer), address, address, bytes)
}

fn recv(Region { address, bytes, .. }: Region<'_>, peer: usize) -> Step {
    Step::of_bytes(StepKind::Recv(peer), address, address, bytes)
}
