//! How much of its GPU a launch may take.
//!
//! A block that waits for a peer keeps its place, so every block of a call must be resident at once
//! on every rank. Measured against a rank's part of the GPU, a launch takes at most a half, so a second
//! group can run beside it. Before it has heard from its peers, it lets the next one start only if it
//! takes at most a quarter, and the two together leave half of the multiprocessors empty. Otherwise
//! two groups could each keep the other's large blocks from one GPU.
//! CUDA promises residency only to clusters and cooperative grids. We rely on it
//! starting any block that fits, and the deadline covers the rest.
//!
//! [Ranks that share a GPU](super::shared_gpu) have stricter limits.

use rankfold_kernels::warp;

use super::shared_gpu;
use crate::backend::Resources;

/// The largest block that the collectives' registers allow.
pub(super) const MAX_BLOCK: u32 = 512;

/// Shared memory that the driver takes for each block.
const RESERVED_SHARED_BYTES: u32 = 1024;

/// One rank's part of its GPU, for one kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub gpu: Resources,
    /// The kernel's warps that a multiprocessor has registers for.
    pub warps: u32,
    /// The ranks on the GPU.
    pub ranks_per_gpu: u32,
    /// The caller's limit on the data blocks.
    pub max_blocks: u32,
}

impl Budget {
    /// The most data blocks of this shape in a launch without clusters. May be 0.
    pub fn max_grid(self, block: u32, shared_bytes: u32) -> u32 {
        self.max_clusters(block, shared_bytes, 1)
    }

    /// The most clusters of data blocks in one launch, which has one more for its signature.
    ///
    /// Where the budget is a single warp, as it can be on the emulator, the launch takes two: all
    /// of the rank's part of the GPU.
    pub fn max_clusters(self, block: u32, shared_bytes: u32, cluster: u32) -> u32 {
        let (slots, all) = (self.slots(block, shared_bytes), self.gpu.multiprocessors);
        let mut blocks = slots * all / (2 * self.ranks_per_gpu);
        if let Some(narrow) = shared_gpu::narrow_grid(self).filter(|_| slots > 0 && cluster == 1) {
            // Each of these can have a multiprocessor of its own.
            blocks = blocks.max(narrow.min(all / self.ranks_per_gpu));
        }
        match blocks {
            1 if (block, cluster) == (warp::SIZE, 1) => 1,
            blocks => (blocks / cluster).saturating_sub(1).min(self.max_blocks / cluster),
        }
    }

    /// Whether the next launch may become resident beside one of that many `blocks` in all.
    pub fn admits_next(self, blocks: u32, block: u32, shared_bytes: u32) -> bool {
        let whole = self.slots(block, shared_bytes) * self.gpu.multiprocessors;
        blocks <= self.early_grid() && 4 * blocks * self.ranks_per_gpu <= whole
    }

    /// The most blocks with which that can be so. Two such launches keep to the caller's limit together.
    pub fn early_grid(self) -> u32 {
        (self.early_pair() / 2).min(self.max_blocks / 2 + 1)
    }

    /// The most blocks of such a launch and the next together, if that is to start early.
    pub fn early_pair(self) -> u32 {
        let part = self.gpu.blocks_to_cover / self.ranks_per_gpu.max(2);
        shared_gpu::narrow_grid(self).map_or(part, |narrow| narrow.min(part))
    }

    /// The blocks of this shape that one multiprocessor holds.
    pub fn slots(self, block: u32, shared_bytes: u32) -> u32 {
        let shared_bytes = (shared_bytes + RESERVED_SHARED_BYTES).next_multiple_of(128);
        let by_registers = self.warps / block.div_ceil(warp::SIZE);
        by_registers.min(self.gpu.shared_bytes / shared_bytes).min(self.gpu.blocks)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub const H100: Resources = Resources {
        multiprocessors: 132,
        blocks_to_cover: 132,
        blocks: 32,
        shared_bytes: 228 << 10,
        has_clusters: true,
    };

    pub fn budgets() -> impl Strategy<Value = Budget> {
        let gpu = (64..200u32, 16..=32u32, 100..=228u32, any::<bool>()).prop_map(
            |(multiprocessors, blocks, kib, has_clusters)| Resources {
                multiprocessors,
                blocks_to_cover: multiprocessors,
                blocks,
                shared_bytes: kib << 10,
                has_clusters,
            },
        );
        let max_blocks = prop_oneof![Just(u32::MAX), 1..=64u32];
        (gpu, 4..=16u32, prop_oneof![Just(1), 1..=32u32], max_blocks).prop_map(
            |(gpu, quads, ranks_per_gpu, max_blocks)| Budget {
                gpu,
                warps: 4 * quads,
                ranks_per_gpu,
                max_blocks,
            },
        )
    }

    pub fn on_h100(ranks_per_gpu: u32, warps: u32) -> Budget {
        Budget { gpu: H100, warps, ranks_per_gpu, max_blocks: u32::MAX }
    }

    #[test]
    fn a_rank_takes_half_of_its_part() {
        let budget = |ranks_per_gpu| on_h100(ranks_per_gpu, 48);
        assert_eq!(budget(1).max_grid(128, 16), 6 * 132 - 1);
        assert_eq!(budget(4).max_grid(128, 16), 6 * 33 - 1);
        // Shared memory allows four blocks, and registers one.
        assert_eq!(budget(1).max_clusters(128, 48 << 10, 8), 2 * 132 / 8 - 1);
        assert_eq!((budget(1).max_grid(1024, 16), budget(4).max_grid(1024, 16)), (65, 32));
        assert!(budget(4).admits_next(16, 128, 16) && !budget(4).admits_next(17, 128, 16));
        assert!(budget(1).admits_next(33, 128, 16) && !budget(1).admits_next(34, 128, 16));
        let limited = Budget { max_blocks: 16, ..budget(1) };
        assert!(limited.admits_next(9, 128, 16) && !limited.admits_next(10, 128, 16));
        assert_eq!(Budget { max_blocks: 9, ..budget(1) }.max_clusters(128, 16, 4), 2);
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn a_launch_leaves_room_for_a_second_group_or_a_late_rank(
            budget in budgets(),
            (warps, shared_bytes) in (1..=16u32, 0..48u32 << 10),
        ) {
            let (block, all, ranks) = (32 * warps, budget.gpu.multiprocessors, budget.ranks_per_gpu);
            let (grid, slots) = (budget.max_grid(block, shared_bytes), budget.slots(block, shared_bytes));
            prop_assert!(grid <= budget.max_blocks);
            if grid > 1 && shared_gpu::narrow_grid(budget).is_none_or(|narrow| grid + 1 > narrow) {
                prop_assert!(2 * ranks * (grid + 1) <= slots * all);
            }
            if let Some(narrow) = shared_gpu::narrow_grid(budget) {
                prop_assert!(ranks * budget.early_pair() <= all);
                prop_assert!(12 * (ranks - 1) * narrow <= 11 * all);
            }
        }
    }
}
