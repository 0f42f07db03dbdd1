//! All that is special to ranks that share a GPU, which is for tests and for one-GPU machines.
//!
//! They run the same kernels as ranks on separate GPUs. The functions here change only the grid,
//! the chunk size, the number of channels, the norm's form and launches, the division of shared memory and when a
//! launch starts or traps, and none changes anything where each rank has a GPU. The tuning table also has entries of its own for such groups. The figures
//! come from sweeps on an H100 and an H200.
//!
//! # Why a late rank can catch up
//!
//! Before its call it may have to run a kernel that needs empty multiprocessors, as a GEMM does. So
//! while a rank waits for a peer to begin, it has only a [narrow](narrow_grid) number of blocks
//! resident, counting a launch that has started early: a data block for each multiprocessor of its
//! part, and the signature block. Those of all ranks but one leave a twelfth of the multiprocessors empty.
//!
//! A waiting block also fixes how its multiprocessor divides L1 cache and shared memory. On Hopper, a
//! launch with clusters that needs more shared memory does not start once over half of them are so held,
//! although the others are empty. No document says so. The collectives therefore [prefer shared
//! memory](prefers_shared_memory). One that joins a busy multiprocessor still keeps its division, so our
//! own kernels also [avoid clusters](always_starts_clusters) where they can meet waiting peers.
//!
//! A wider launch comes behind a barrier of one warp, and so starts only once every rank has begun
//! the call. Such launches together take at most half of the GPU.

use std::time::Duration;

use rankfold_kernels::{Pack, warp};

use super::channels::Traffic;
use super::{Budget, Topology};
use crate::backend::Info;
use crate::{Error, Result};

/// The bytes of all ranks' chunks together. Their Lamport buffers then stay in the L2 cache, which
/// makes the largest cases 1.4 times as fast.
const CHUNK_BYTES: u32 = 4 << 20;

/// Those of an H100. All ranks must agree on their channels, whatever their GPUs are.
const MULTIPROCESSORS: u32 = 132;

/// An estimate of what the barrier before a wide launch adds to a call.
pub(super) const BARRIER_NS: u64 = 1500;

/// How one rank shares its GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    /// The ranks on this one's GPU, itself included.
    pub ranks_per_gpu: usize,
    /// The ranks that share this one's hardware queues: those of its process on its GPU, or on other
    /// partitions of that.
    pub ranks_in_process: usize,
    /// The most ranks on any one GPU.
    pub max_ranks_per_gpu: usize,
    /// The other processes whose first rank on this one's GPU comes before that of its own process.
    earlier_processes: usize,
}

impl Placement {
    /// That of rank `own`, from each rank's GPU and from whose hardware queues it takes.
    pub fn of<G: PartialEq, Q: PartialEq>(own: usize, all: &[(G, Q)]) -> Self {
        let on = |gpu: &G| all.iter().filter(|other| other.0 == *gpu).count();
        let is_new = |&rank: &usize| all[rank].0 == all[own].0 && !all[..rank].contains(&all[rank]);
        Self {
            earlier_processes: (0..own)
                .take_while(|&rank| all[rank] != all[own])
                .filter(is_new)
                .count(),
            ranks_per_gpu: on(&all[own].0),
            ranks_in_process: all.iter().filter(|other| other.1 == all[own].1).count(),
            max_ranks_per_gpu: all.iter().map(|(gpu, _)| on(gpu)).max().unwrap_or(1),
        }
    }

    /// With that many ranks on every GPU or more, some of which may be of other groups.
    pub fn at_least(self, ranks: usize) -> Self {
        Self {
            ranks_per_gpu: self.ranks_per_gpu.max(ranks),
            max_ranks_per_gpu: self.max_ranks_per_gpu.max(ranks),
            ..self
        }
    }

    /// With that many ranks on every GPU, perhaps all of one process.
    pub fn uniform(ranks: usize) -> Self {
        Self {
            ranks_per_gpu: ranks,
            ranks_in_process: ranks,
            max_ranks_per_gpu: ranks,
            earlier_processes: 0,
        }
    }

    /// What this rank adds to the delay of a trap. If three processes on a GPU trap together, the driver
    /// never ends the waits of one.
    pub fn trap_offset(self) -> Duration {
        Duration::from_secs(3) * self.earlier_processes as u32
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

/// The most blocks that a rank may have resident before its peers have begun. A rank alone on its
/// GPU has no such limit.
pub(crate) fn narrow_grid(budget: Budget) -> Option<u32> {
    let (all, ranks) = (budget.gpu.blocks_to_cover, budget.ranks_per_gpu);
    (ranks > 1).then(|| (all / ranks + 1).min((all - all.div_ceil(12)) / (ranks - 1)))
}

/// Whether the kernels that wait for peers ask for the most shared memory.
pub(crate) fn prefers_shared_memory(ranks_per_gpu: usize) -> bool {
    ranks_per_gpu > 1
}

/// Whether a launch with clusters is sure to start while the peers wait in a later call.
pub(super) fn always_starts_clusters(budget: Budget) -> bool {
    budget.ranks_per_gpu == 1
}

/// Whether few large blocks are better than many small ones, which would make a wide launch.
pub(crate) fn prefers_large_blocks(topology: Topology) -> bool {
    topology.max_ranks_per_gpu > 1
}

/// The channels of a kernel whose blocks fill a multiprocessor each. They make a narrow launch.
pub(super) fn large_channels(topology: Topology) -> u32 {
    per_rank(topology, MULTIPROCESSORS).saturating_sub(1).clamp(1, 64)
}

/// The packs that all of a rank's channels take up in one step. With more, the inboxes leave the L2 cache.
pub(super) fn step_packs(topology: Topology, traffic: Traffic) -> u32 {
    let Traffic { units, slots, depth, suits_large_blocks, .. } = traffic;
    let packs = per_rank(topology, 1 << 20) / topology.world.min(2 * slots).max(1);
    // A long two-shot gains more from room in the cache than it loses to further steps.
    let is_long = depth > 1 && units >= 4 * u64::from(packs);
    if suits_large_blocks && !is_long { packs } else { packs / 2 }
}

/// Whether the norm's two-shot can be quicker as a narrow exchange and a wide finish. The exchange then
/// does the barrier's job.
pub(crate) fn may_split(placement: Placement) -> bool {
    placement.ranks_per_gpu > 2
}

/// Whether it then is quicker than one launch with that `grid` and that many `turns`.
pub(crate) fn prefers_split(budget: Budget, grid: u32, turns: u32) -> bool {
    is_wide(budget, grid + 1) || turns > 1
}

/// Whether a norm with fusions may go in one shot. Its kernels have registers for few rows at a time, and
/// for more if they only add FP8 codes.
pub(crate) fn suits_one_shot_with_fusions(
    topology: Topology,
    bytes: u64,
    only_codes: bool,
) -> bool {
    topology.max_ranks_per_gpu == 1 || bytes <= if only_codes { 1 << 20 } else { 256 << 10 }
}

/// Whether the fusions' kernel over channels is the quicker one where the plain norm takes a Lamport two-shot.
pub(crate) fn prefers_channels_with_fusions(topology: Topology, only_codes: bool) -> bool {
    (topology.world, topology.max_ranks_per_gpu) == (2, 2) && !only_codes
}

/// Whether MoE finalize is quicker inside the exchange than before it. A rank's few resident threads
/// have too few of the experts' rows in flight for a larger output.
pub(crate) fn suits_fused_finalize(topology: Topology, bytes: u64) -> bool {
    match topology.max_ranks_per_gpu {
        1 => true,
        ..=4 => bytes <= 256 << 10,
        _ => bytes <= 64 << 10,
    }
}

/// Whether a launch that keeps that many `blocks` resident must come behind a barrier.
pub(crate) fn is_wide(budget: Budget, blocks: u32) -> bool {
    narrow_grid(budget).is_some_and(|narrow| blocks > narrow)
}

/// The most columns of `width` packs in a chunk of the Lamport protocol.
pub(super) fn max_chunk_columns(topology: Topology, width: u32) -> u32 {
    let cached = CHUNK_BYTES / Pack::BYTES as u32 / (topology.world * width);
    if topology.max_ranks_per_gpu > 1 { cached } else { u32::MAX }
}

/// Two ranks on one GPU have blocks for the rows of half a chunk at once. With the norm they are
/// up to a sixth faster without a second wave.
pub(super) fn chunk_columns_with_norm(topology: Topology, columns: u32) -> u32 {
    if (topology.world, topology.max_ranks_per_gpu) == (2, 2) { columns / 2 } else { columns }
}

/// One rank's part of what all ranks of a GPU can have together.
pub(super) fn per_rank(topology: Topology, per_gpu: u32) -> u32 {
    (per_gpu / topology.max_ranks_per_gpu).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_processes_of_a_gpu_trap_in_turn() {
        let all = [('a', 1), ('b', 2), ('a', 3), ('a', 1), ('a', 4), ('a', 3)];
        let offsets = (0..all.len()).map(|rank| Placement::of(rank, &all).trap_offset().as_secs());
        assert_eq!(Vec::from_iter(offsets), [0, 0, 3, 0, 6, 3]);
    }
}
