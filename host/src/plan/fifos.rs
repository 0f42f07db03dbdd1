//! From the tasks of some sends and receives to their grid.

use rankfold_kernels::collective::raw_two_shot::SEGMENT;
use rankfold_kernels::collective::send_recv::shared_bytes;
use rankfold_kernels::warp;

use super::budget::MAX_BLOCK;
use super::channels::{self, NVLINK_CHANNELS, PCIE_CHANNELS};
use super::{Budget, Topology, shared_gpu};
use crate::Shape;

/// Only a launch with this few blocks lets the next start early, which doubles what a long wait keeps
/// resident.
pub(crate) const EARLY_BLOCKS: u32 = 8;

/// A block for each of the `tasks` if the budget allows, with a warp for each segment of a chunk of the
/// `largest` message.
///
/// A receive may wait for long, and no barrier can come before it. So it takes no more blocks than the
/// channels do, and on a shared GPU a narrow number.
pub(crate) fn shape(topology: Topology, budget: Budget, tasks: u32, largest_bytes: u64) -> Shape {
    let apart = if topology.is_pcie { PCIE_CHANNELS } else { NVLINK_CHANNELS };
    // One of the narrow blocks is for the signature.
    let most = shared_gpu::narrow_grid(budget).map_or(apart, |narrow| narrow.max(2) - 1);
    let warps =
        topology.layout.fifos.chunk_packs(largest_bytes).div_ceil(SEGMENT as u32 * warp::SIZE);
    let budget = Budget { max_blocks: budget.max_blocks.min(most), ..budget };
    channels::shape(budget, tasks, (warps * warp::SIZE).min(MAX_BLOCK), |_| shared_bytes(tasks))
}
