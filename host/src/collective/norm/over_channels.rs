//! The sum over channels with the norm in its last step.

use rankfold_kernels::norm::over_channels::{Args, WIDTH};
use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::reduce_op::ReduceOp;
use rankfold_kernels::{Pack, catalog};

use super::epilogue::Batch;
use crate::Result;
use crate::collective::Launcher;
use crate::collective::operands::Operands;
use crate::collective::two_shot::TwoShot;
use crate::plan::channels::Traffic;
use crate::plan::norm::{Geometry, chunk_granule};
use crate::plan::{Protocol, channels, shared_gpu};

/// The two-shot in which every step ends whole rows, if the call suits that. It is the same on every
/// rank.
pub(super) fn plan<'a>(
    on: &Launcher<'_>,
    operands: Operands<'a>,
    batch: Batch,
    protocol: Protocol,
) -> Option<TwoShot<'a>> {
    let is_plain_sum = matches!(protocol, Protocol::Push | Protocol::Pull)
        && operands.op == ReduceOp::Sum
        && on.rank.inter_node().is_none();
    let has_kernel = on.rank.kernels.get::<catalog::NormOverChannels>().exact.is_some();
    if !is_plain_sum || !has_kernel || batch.row_count() == 0 {
        return None;
    }
    let Geometry { block, .. } = Geometry::of_one_block(batch.row_bytes(), WIDTH as u32)?;
    let granule = chunk_granule(batch.row_bytes(), on.topology.world)?;
    let plain = TwoShot::traffic_of_all_reduce(on, operands.input.bytes);
    // A row sets the size of a block.
    let suits_large_blocks = on.topology.is_pcie
        || (shared_gpu::prefers_large_blocks(on.topology) && block > channels::SMALL_BLOCK);
    let traffic = Traffic { granule, suits_large_blocks, ..plain };
    on.topology
        .holds(traffic.slots, granule)
        .then(|| TwoShot::all_reduce(on, operands, protocol, traffic))
}

/// Launches it with the norm, or without if this rank's buffers or budget rule that out. Returns
/// whether the rows are normalised.
///
/// # Safety
/// `two_shot` is the [`plan`] for the batch, which has passed its checks.
pub(super) unsafe fn launch(
    on: &Launcher<'_>,
    two_shot: &TwoShot<'_>,
    batch: Batch,
) -> Result<bool> {
    let (schedule, variants) =
        (two_shot.schedule, on.rank.kernels.get::<catalog::NormOverChannels>());
    let geometry = Geometry::of_one_block(batch.row_bytes(), WIDTH as u32);
    let fused = variants.exact.as_ref().zip(geometry).filter(|(variant, geometry)| {
        batch.is_whole && on.budget(variant).max_grid(geometry.block, geometry.shared_bytes) > 0
    });
    let Some((variant, geometry @ Geometry { block, shared_bytes, .. })) = fused else {
        // SAFETY: the caller vouches for the regions.
        return unsafe { two_shot.launch(on) }.map(|()| false);
    };
    let shape = channels::shape(on.budget(variant), schedule.channels, block, |_| shared_bytes);
    let step_bytes = on.topology.world * schedule.chunk * Pack::BYTES as u32;
    let args = |comm| Args {
        exchange: two_shot.args(comm),
        rows: batch.rows(Chunks { total: 0, each: 0 }, WIDTH as u32, geometry),
        step_rows: step_bytes / batch.row_bytes(),
        chunk_reciprocal: (1u64 << 40).div_ceil(schedule.chunk.into()),
    };
    // SAFETY: the checked batch and its geometry meet the conditions of `Args`.
    unsafe { on.launch(variant, shape, schedule.exchanges.into(), args) }.map(|()| true)
}
