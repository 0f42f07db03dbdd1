//! How much of its GPU a launch may take.
//!
//! A block that waits for a peer keeps its place, so every block of a call must be resident at once
//! on every rank. Measured against a rank's part of the GPU, a launch takes at most a half, and it
//! lets the next one start early only if it takes at most a quarter. So a second group can run
//! beside it. CUDA promises residency only to clusters and cooperative grids. We rely on it
//! starting any block that fits, and the deadline covers the rest.
//!
//! [Ranks that share a GPU](super::shared_gpu) have stricter limits.

use rankfold_kernels::warp;

use super::shared_gpu;
use crate::backend::Resources;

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
}

impl Budget {
    /// The multiprocessors that fall to this rank.
    pub fn multiprocessors(self) -> u32 {
        (self.gpu.multiprocessors / self.ranks_per_gpu).max(1)
    }

    /// The most data blocks of this shape in a launch without clusters. May be 0.
    pub fn max_grid(self, block: u32, shared_bytes: u32) -> u32 {
        self.max_clusters(block, shared_bytes, 1)
    }

    /// The most clusters of data blocks in one launch, which has one more for its signature.
    ///
    /// Where the budget is a single warp, as it can be on the emulator, the launch takes two: all
    /// of the rank's part of the GPU.
    pub fn max_clusters(self, block: u32, shared_bytes: u32, cluster: u32) -> u32 {
        match self.blocks(block, shared_bytes) {
            1 if (block, cluster) == (warp::SIZE, 1) => 1,
            blocks => (blocks / cluster).saturating_sub(1),
        }
    }

    fn blocks(self, block: u32, shared_bytes: u32) -> u32 {
        let slots = self.slots(block, shared_bytes);
        let quarters = (2 * slots).min(shared_gpu::max_quarter_slots(self.ranks_per_gpu, slots));
        quarters * self.gpu.multiprocessors / (4 * self.ranks_per_gpu)
    }

    /// Whether the next launch, of any shape, may become resident beside one of `grid` blocks and a
    /// signature block.
    pub fn admits_next(self, grid: u32, block: u32, shared_bytes: u32) -> bool {
        let (slots, ranks) = (self.slots(block, shared_bytes), self.ranks_per_gpu);
        let all = self.gpu.multiprocessors;
        let (load, whole) = ((grid + 1) * ranks, slots * all);
        if ranks == 1 {
            4 * load <= whole
        } else {
            shared_gpu::admits_next(ranks, load, whole, all)
        }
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

    pub const H100: Resources =
        Resources { multiprocessors: 132, blocks: 32, shared_bytes: 228 << 10, has_clusters: true };

    pub fn budgets() -> impl Strategy<Value = Budget> {
        let gpu = (64..200u32, 16..=32u32, 100..=228u32, any::<bool>()).prop_map(
            |(multiprocessors, blocks, kib, has_clusters)| Resources {
                multiprocessors,
                blocks,
                shared_bytes: kib << 10,
                has_clusters,
            },
        );
        (gpu, 4..=16u32, prop_oneof![Just(1), 1..=32u32])
            .prop_map(|(gpu, quads, ranks_per_gpu)| Budget { gpu, warps: 4 * quads, ranks_per_gpu })
    }

    #[test]
    fn a_rank_takes_half_of_its_part() {
        let budget = |ranks_per_gpu| Budget { gpu: H100, warps: 48, ranks_per_gpu };
        assert_eq!(budget(1).max_grid(128, 16), 6 * 132 - 1);
        assert_eq!(budget(4).max_grid(128, 16), 6 * 33 - 1);
        // Shared memory allows four blocks, and registers one.
        assert_eq!(budget(1).max_clusters(128, 48 << 10, 8), 2 * 132 / 8 - 1);
        assert_eq!((budget(1).max_grid(1024, 16), budget(2).max_grid(1024, 16)), (65, 0));
        assert!(budget(4).admits_next(131, 128, 16) && !budget(4).admits_next(132, 128, 16));
        assert!(budget(1).admits_next(395, 128, 16) && !budget(1).admits_next(396, 128, 16));
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn two_launches_on_every_rank_leave_room_for_their_blocks(
            budget in budgets(),
            shapes in [(1..=32u32, 0..48u32 << 10), (1..=32u32, 0..48u32 << 10)],
            narrowing in 1..40u32,
        ) {
            let [first, next] = shapes.map(|(warps, shared_bytes)| (32 * warps, shared_bytes));
            let grids = [budget.max_grid(first.0, first.1) / narrowing, budget.max_grid(next.0, next.1)];
            if grids.iter().all(|&grid| grid > 0) && budget.admits_next(grids[0], first.0, first.1) {
                let [a, b] = [first, next].map(|(block, bytes)| 1.0 / f64::from(budget.slots(block, bytes)));
                let all = f64::from(budget.gpu.multiprocessors);
                let (load_a, load_b) = (a * f64::from(grids[0] + 1) / all, b * f64::from(grids[1] + 1) / all);
                let ranks = f64::from(budget.ranks_per_gpu);
                if budget.ranks_per_gpu == 1 {
                    prop_assert!(load_a + load_b <= 0.75 + 1e-9);
                } else {
                    prop_assert!(ranks * load_a + (ranks - 1.0) * load_b + a <= 1.0 + 1e-9);
                    prop_assert!((ranks - 1.0) * (load_a + load_b) + b <= 1.0 + 1e-9);
                }
            }
        }
    }
}
