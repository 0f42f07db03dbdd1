//! From a fused call's rows to its pieces, blocks, clusters and loads. No choice here changes a bit
//! of the result.

use rankfold_kernels::comm::mailbox::SLOT_STRIDE;
use rankfold_kernels::ops::norm::{shared_bytes, takes_one_load};
use rankfold_kernels::{Pack, cluster, warp};

use super::room::Room;
use super::variant::Variant;
use crate::function::MAX_SHARED_BYTES;
use crate::{Error, Result, Shape};

/// The largest block that the norm kernels' registers allow.
const MAX_BLOCK: u32 = 512;

/// The rows that one launch works on at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    /// In one piece; at least 1.
    pub rows: u32,
    pub row_bytes: u32,
    /// The packs in a column.
    pub width: u32,
    /// The packs that a thread takes in for each column.
    pub fan_in: u32,
    /// A multiprocessor must have room for this many blocks.
    pub least_slots: u32,
}

/// One launch of a norm kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub grid: u32,
    pub block: u32,
    pub cluster: u32,
    /// The columns of a row that each thread takes.
    pub loads: u32,
    pub covered_packs: u32,
    pub shared_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// Staged, and mostly with one load: the kernels for whole packs.
    Fast,
    /// Residual and weights are prefetched into shared memory.
    Staged,
    Direct,
}

/// The columns of a row. Each group of them is whole, so the last may hold padding.
pub(super) fn columns(row_bytes: u32, width: u32) -> u32 {
    row_bytes.div_ceil(Pack::BYTES as u32 * width * SLOT_STRIDE) * SLOT_STRIDE
}

impl Plan {
    pub fn shape(self) -> Shape {
        Shape::new(self.grid, self.block).cluster(self.cluster).shared_bytes(self.shared_bytes)
    }
}

impl Work {
    /// Takes `fast`, which always stages, if it has a plan. Otherwise takes `general`, staged if it
    /// `may_stage` and can. Returns the kernel, its plan, and whether that is staged.
    pub fn choose<'v, A>(
        self,
        fast: Option<&'v Variant<A>>,
        general: &'v Variant<A>,
        may_stage: bool,
    ) -> Result<(&'v Variant<A>, Plan, bool)> {
        let options = [
            (fast, Mode::Fast),
            (may_stage.then_some(general), Mode::Staged),
            (Some(general), Mode::Direct),
        ];
        let found = options.into_iter().find_map(|(variant, mode)| {
            Some((variant?, self.plan(variant?.room, mode)?, mode != Mode::Direct))
        });
        found.ok_or_else(|| {
            let expected = format!("shorter, with {} ranks on one GPU", general.room.sharing);
            Error::invalid("hidden", format!("a row of {} bytes", self.row_bytes), expected)
        })
    }

    /// The quickest launch that fits the room, if any does.
    fn plan(self, room: Room, mode: Mode) -> Option<Plan> {
        let columns = columns(self.row_bytes, self.width);
        let max_cluster = if room.gpu.has_clusters { cluster::MAX_SIZE } else { 1 };
        let (staged, one_load) = (
            mode != Mode::Direct,
            mode == Mode::Fast && takes_one_load(self.width, room.gpu.has_clusters),
        );
        let mut best: Option<(u64, Plan)> = None;
        for cluster in [1, 2, 4, 8].into_iter().filter(|&cluster| cluster <= max_cluster) {
            let mut loads = columns.div_ceil(cluster * MAX_BLOCK);
            while loads == 1 || !one_load {
                let block = columns.div_ceil(cluster * loads).next_multiple_of(warp::SIZE);
                if let Some(plan) = self.fit(room, staged, block, cluster, loads) {
                    let cost = self.cost(room, plan);
                    best = best.filter(|&(least, _)| least <= cost).or(Some((cost, plan)));
                }
                if block == warp::SIZE {
                    break;
                }
                loads *= 2;
            }
        }
        best.map(|(_, plan)| plan)
    }

    fn fit(self, room: Room, staged: bool, block: u32, cluster: u32, loads: u32) -> Option<Plan> {
        let block_packs = block * loads * self.width;
        let covered_packs = cluster * block_packs;
        let shared_bytes = shared_bytes(covered_packs, if staged { block_packs } else { 0 });
        let clusters = (room.max_grid(block, shared_bytes) / cluster).min(self.rows);
        let is_small = room.slots(block, shared_bytes) >= self.least_slots;
        (shared_bytes <= MAX_SHARED_BYTES && clusters > 0 && is_small).then_some(Plan {
            grid: clusters * cluster,
            block,
            cluster,
            loads,
            covered_packs,
            shared_bytes,
        })
    }

    /// Roughly nanoseconds, fitted to the cases of `rankfold bench` on an H100 under every plan.
    fn cost(self, room: Room, Plan { grid, block, cluster, loads, .. }: Plan) -> u64 {
        // All of a block's accesses take one multiprocessor's path to memory.
        let accesses = block * loads * self.fan_in;
        let per_row = 1300 + 700 * loads + accesses * 8 / 10;
        // Each 128 bytes of a row cost a store to every other block of the cluster. Past some
        // number of those in all, they queue up.
        let rows = u64::from(self.rows) * u64::from(room.sharing);
        let remote_stores = rows * u64::from(self.row_bytes / 128 * (cluster - 1));
        let turns = u64::from(self.rows.div_ceil(grid / cluster));
        turns * u64::from(per_row) + remote_stores.saturating_sub(4096) / 20
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::Resources;
    use crate::ops::room::tests::{H100, rooms, seeded};

    #[test]
    fn a_long_row_takes_a_cluster_where_there_are_clusters_and_more_loads_where_not() {
        let work = Work { rows: 1, row_bytes: 2 * 65_536, width: 1, fan_in: 8, least_slots: 1 };
        let plan = |gpu, mode| work.plan(Room { gpu, warps: 24, sharing: 1 }, mode);
        assert_eq!(plan(H100, Mode::Staged).map(|plan| (plan.cluster, plan.grid)), Some((8, 8)));

        let a100 = Resources { has_clusters: false, ..H100 };
        assert_eq!(plan(a100, Mode::Staged), None);
        assert_eq!(plan(a100, Mode::Direct).map(|plan| (plan.block, plan.loads)), Some((512, 16)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_plan_covers_the_row_and_fits_its_room(
            room in rooms(),
            rows in 1..5000u32,
            row_bytes in (1..=18u32).prop_flat_map(|bits| (1..=1u32 << bits).prop_map(|n| 2 * n)),
            width in 1..=64u32,
            mode in proptest::sample::select(&[Mode::Fast, Mode::Staged, Mode::Direct][..]),
        ) {
            let staged = mode != Mode::Direct;
            let Some(plan) = (Work { rows, row_bytes, width, fan_in: width, least_slots: 1 }).plan(room, mode) else {
                // Only staging, or a crowd on a small GPU, leaves no plan.
                prop_assert!(staged || room.sharing > 16);
                return Ok(());
            };
            let Plan { grid, block, cluster, loads, covered_packs, shared_bytes } = plan;
            prop_assert!(columns(row_bytes, width) * width * 16 >= row_bytes);
            prop_assert!(cluster * block * loads >= columns(row_bytes, width));
            prop_assert_eq!(covered_packs, cluster * block * loads * width);
            prop_assert!(block.is_multiple_of(32) && (32..=512).contains(&block));
            prop_assert!(cluster == 1 || (room.gpu.has_clusters && cluster <= 8));
            prop_assert!(grid.is_multiple_of(cluster) && (1..=rows).contains(&(grid / cluster)));
            prop_assert!(grid <= room.max_grid(block, shared_bytes) && shared_bytes <= 48 << 10);
            prop_assert!(loads == 1 || mode != Mode::Fast || (!room.gpu.has_clusters && width < 4));
            let staging_bytes = if staged { 32 * block * loads * width } else { 0 };
            prop_assert!(shared_bytes >= 32 + covered_packs + staging_bytes);
        }
    }
}
