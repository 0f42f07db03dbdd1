//! All that is special to ranks that share a GPU, which is for tests and for one-GPU machines.
//!
//! They run the same kernels as ranks on separate GPUs. The functions here change only the grid,
//! the chunk size and the number of channels, and none changes anything for a rank alone on its
//! GPU. The tuning table also has entries of its own for such groups. The figures are the best of
//! sweeps over `rankfold bench` on an H100.
//!
//! # Why a late rank's blocks can be resident
//!
//! A launch that lets the next one start early takes up to a third of its rank's part of the GPU,
//! and any launch up to a half. What is left must come in spaces that hold a whole block. Some
//! multiprocessor is no fuller than the average, so it is enough that the average load and the size
//! of one block add up to no more than one multiprocessor. A cluster also needs its blocks close
//! together, which this does not prove and the margins have to cover.

use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::protocol::phase::SHARED_BYTES;
use rankfold_kernels::{Pack, warp};

use super::lamport::MAX_BLOCK;
use super::{Budget, Topology};
use crate::backend::Info;
use crate::{Error, Result, Shape};

/// The bytes of all ranks' chunks together. Their Lamport buffers then stay in the L2 cache, which
/// makes the largest cases 1.4 times as fast.
const CHUNK_BYTES: u32 = 4 << 20;

/// The most channels of all ranks on one GPU: as many blocks as are resident there at once.
pub(crate) const GPU_CHANNELS: u32 = 256;
/// The same for the raw two-shot, which takes fewer registers.
pub(crate) const GPU_RAW_CHANNELS: u32 = 320;

/// How one rank shares its GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    /// The ranks on this one's GPU, itself included.
    pub ranks_per_gpu: usize,
    /// Those of them that are in this process, and so share its hardware queues.
    pub ranks_in_process: usize,
    /// The most ranks on any one GPU.
    pub max_ranks_per_gpu: usize,
}

impl Placement {
    /// That of rank `own`, from each rank's GPU and process.
    pub fn of<G: PartialEq, P: PartialEq>(own: usize, all: &[(G, P)]) -> Self {
        let on = |gpu: &G| all.iter().filter(|other| other.0 == *gpu).count();
        Self {
            ranks_per_gpu: on(&all[own].0),
            ranks_in_process: all.iter().filter(|&other| *other == all[own]).count(),
            max_ranks_per_gpu: all.iter().map(|(gpu, _)| on(gpu)).max().unwrap_or(1),
        }
    }

    /// With that many ranks on every GPU, perhaps all of one process.
    pub fn uniform(ranks: usize) -> Self {
        Self { ranks_per_gpu: ranks, ranks_in_process: ranks, max_ranks_per_gpu: ranks }
    }

    pub fn shares_gpu(self) -> bool {
        self.ranks_per_gpu > 1
    }
}

/// Two ranks in one hardware queue would wait for each other. Each of `ranks` takes `each` queues.
pub(crate) fn check_hardware_queues(gpu: &Info, ranks: usize, each: usize) -> Result<()> {
    let limit = (gpu.hardware_queues / each).max(1);
    if ranks <= limit {
        return Ok(());
    }
    let remedy = match ranks * each {
        needed @ ..=32 => {
            format!("set CUDA_DEVICE_MAX_CONNECTIONS={needed} or more before CUDA starts")
        }
        _ => "no GPU has more than 32 hardware queues, so use more GPUs or the emulator".into(),
    };
    Err(Error::TooManyRanks { device: gpu.name.clone(), ranks, limit, remedy })
}

/// Checks that each rank can have one warp with `shared_bytes` resident.
pub(crate) fn check_budget(gpu: &Info, budget: Budget, shared_bytes: u32) -> Result<()> {
    let fits =
        |ranks_per_gpu| Budget { ranks_per_gpu, ..budget }.max_grid(warp::SIZE, shared_bytes) > 0;
    if fits(budget.ranks_per_gpu) {
        return Ok(());
    }
    Err(Error::TooManyRanks {
        device: gpu.name.clone(),
        ranks: budget.ranks_per_gpu as usize,
        limit: (1..budget.ranks_per_gpu).rfind(|&ranks| fits(ranks)).unwrap_or(0) as usize,
        remedy: "use more GPUs".into(),
    })
}

/// The most of a multiprocessor's `slots` that the ranks' launches may take, in quarters of a
/// block.
///
/// A quarter of the slots is reserved for the previous launch, which dependent launch keeps
/// resident, and one more slot stays free for a late rank's block.
pub(super) fn max_quarter_slots(ranks: u32, slots: u32) -> u32 {
    if ranks == 1 { u32::MAX } else { (3 * slots).saturating_sub(4) }
}

/// [`Budget::admits_next`] for two ranks or more, whose blocks take `load` of the GPU's `whole`
/// slots.
pub(super) fn admits_next(ranks: u32, load: u32, whole: u32, multiprocessors: u32) -> bool {
    // Until the last rank comes, the others' next launches must become resident, which needs
    // load <= (ranks + 1) / 4(ranks - 1). Then so must that rank's blocks, which needs
    // load + block <= (ranks + 1) / 2 ranks.
    3 * load <= whole
        && 4 * (ranks - 1) * load <= (ranks + 1) * whole
        && 2 * ranks * (load + multiprocessors) <= (ranks + 1) * whole
}

/// The most columns of `width` packs in a chunk of the Lamport protocol.
pub(super) fn max_chunk_columns(topology: Topology, width: u32) -> u32 {
    let cached = CHUNK_BYTES / Pack::BYTES as u32 / (topology.world * width);
    if topology.max_ranks_per_gpu > 1 { cached } else { u32::MAX }
}

/// Two ranks on one GPU have blocks for the rows of three quarters of a chunk at once. With the
/// norm they are up to a sixth faster without a second wave.
pub(super) fn chunk_columns_with_norm(topology: Topology, columns: u32) -> u32 {
    if (topology.world, topology.max_ranks_per_gpu) == (2, 2) { columns / 4 * 3 } else { columns }
}

/// One rank's part of what all ranks of a GPU can have together.
pub(crate) fn per_rank(topology: Topology, per_gpu: u32) -> u32 {
    per_gpu / topology.max_ranks_per_gpu
}

/// A launch of a plain all-reduce whose threads take two columns each, if that admits the next
/// launch early and `wide` does not. It saves a twentieth. It would lose as much with several
/// chunks, or if it left many multiprocessors without a block.
pub(super) fn narrow_shape(budget: Budget, chunks: Chunks, wide: Shape) -> Option<Shape> {
    let (threads, all) = (chunks.each.div_ceil(2), budget.gpu.multiprocessors);
    let block = threads.div_ceil(all).next_power_of_two().max(warp::SIZE);
    let grid = threads.div_ceil(block);
    let gains = budget.ranks_per_gpu > 1
        && chunks.total == u64::from(chunks.each)
        && block <= MAX_BLOCK
        && 8 * grid >= 7 * all
        && budget.admits_next(grid, block, SHARED_BYTES)
        && !budget.admits_next(wide.grid, wide.block, SHARED_BYTES);
    gains.then_some(Shape { grid, block, ..wide })
}
