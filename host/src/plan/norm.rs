//! From a fused call's rows to its chunks, blocks, clusters and loads. No choice here changes a bit
//! of the result.

use rankfold_kernels::norm::{fusions, shared_bytes, takes_one_load};
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::{Pack, cluster, warp};

use super::budget::MAX_BLOCK;
use super::{Budget, shared_gpu};
use crate::{Error, Result, Shape};

/// The rows that one launch works on at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    /// In one chunk; at least 1.
    pub rows: u32,
    pub row_bytes: u32,
    /// The packs in a column.
    pub width: u32,
    /// The packs that a thread takes in for each column.
    pub fan_in: u32,
    /// A multiprocessor must have room for this many blocks.
    pub least_slots: u32,
    /// Whether the blocks wait for the peers to begin the call.
    pub waits: bool,
    /// The planes of shared memory that a kernel with fusions stages. It then takes one load.
    pub fusion_planes: Option<u32>,
}

/// One launch of a norm kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub grid: u32,
    pub block: u32,
    pub cluster: u32,
    /// The columns of a row that each thread takes.
    pub loads: u32,
    pub covered_packs: u32,
    pub shared_bytes: u32,
    /// Whether residual and weights are prefetched into shared memory.
    pub staged: bool,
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
pub(crate) fn columns(row_bytes: u32, width: u32) -> u32 {
    row_bytes.div_ceil(Pack::BYTES as u32 * width * SLOT_STRIDE) * SLOT_STRIDE
}

/// The least chunk of a two-shot over channels that is whole cache lines, and with which all owners'
/// chunks together are whole rows.
pub(crate) fn chunk_granule(row_bytes: u32, world: u32) -> Option<u32> {
    let row_packs = Some(row_bytes / 16).filter(|_| row_bytes.is_multiple_of(16))?;
    // The worlds that have the kernel are powers of two.
    let shared_twos = row_packs.trailing_zeros().min((SLOT_STRIDE * world).trailing_zeros());
    Some(SLOT_STRIDE * (row_packs >> shared_twos))
}

impl Geometry {
    /// The threads that take one row over channels, with a column of `width` for each.
    pub fn of_team(row_bytes: u32, width: u32) -> Option<Self> {
        let block = columns(row_bytes, width).next_multiple_of(warp::SIZE);
        (block <= MAX_BLOCK).then_some(Self {
            grid: 1,
            block,
            cluster: 1,
            loads: 1,
            covered_packs: block * width,
            shared_bytes: 0,
            staged: false,
        })
    }

    pub fn shape(self) -> Shape {
        Shape::new(self.grid, self.block).cluster(self.cluster).shared_bytes(self.shared_bytes)
    }
}

impl Work {
    /// Checks that [`choose`](Self::choose) finds a launch. It is much quicker than that.
    pub fn check(self, fast: Option<Budget>, general: Budget, may_stage: bool) -> Result<()> {
        let mut options = Self::options(fast, general, may_stage);
        let fits = options.any(|(budget, mode)| self.candidates(budget, mode).next().is_some());
        if fits { Ok(()) } else { Err(self.too_long(general)) }
    }

    /// Takes the `fast` kernel, which always stages, if it has a launch. Otherwise takes the
    /// `general` one, staged if it `may_stage` and can. Returns the launch, and whether it is the
    /// fast kernel's.
    pub fn choose(
        self,
        fast: Option<Budget>,
        general: Budget,
        may_stage: bool,
    ) -> Result<(Geometry, bool)> {
        let mut options = Self::options(fast, general, may_stage);
        let found =
            options.find_map(|(budget, mode)| Some((self.plan(budget, mode)?, mode == Mode::Fast)));
        found.ok_or_else(|| self.too_long(general))
    }

    fn options(
        fast: Option<Budget>,
        general: Budget,
        may_stage: bool,
    ) -> impl Iterator<Item = (Budget, Mode)> {
        let staged = may_stage.then_some((general, Mode::Staged));
        [fast.map(|fast| (fast, Mode::Fast)), staged, Some((general, Mode::Direct))]
            .into_iter()
            .flatten()
    }

    fn too_long(self, budget: Budget) -> Error {
        let expected = format!("shorter, with {} ranks on one GPU", budget.ranks_per_gpu);
        Error::invalid("hidden", format!("a row of {} bytes", self.row_bytes), expected)
    }

    /// The quickest launch that fits the budget, if any does.
    fn plan(self, budget: Budget, mode: Mode) -> Option<Geometry> {
        let narrow = shared_gpu::narrow_grid(budget).filter(|_| self.waits);
        let narrowed = |geometry: Geometry| {
            let clusters =
                Some(narrow?.saturating_sub(1) / geometry.cluster).filter(|&count| count > 0)?;
            Some(Geometry { grid: geometry.grid.min(clusters * geometry.cluster), ..geometry })
        };
        let all = self.candidates(budget, mode).flat_map(|wide| [Some(wide), narrowed(wide)]);
        let is_at_risk = |geometry: Geometry| {
            !self.waits && geometry.cluster > 1 && !shared_gpu::always_starts_clusters(budget)
        };
        all.flatten().min_by_key(|&geometry| (is_at_risk(geometry), self.cost(budget, geometry)))
    }

    /// For each cluster size, the launches that fit with ever more loads and smaller blocks.
    fn candidates(self, budget: Budget, mode: Mode) -> impl Iterator<Item = Geometry> {
        let columns = columns(self.row_bytes, self.width);
        let max_cluster = if budget.gpu.has_clusters { cluster::MAX_SIZE } else { 1 };
        let one_load = mode == Mode::Fast
            && (self.fusion_planes.is_some()
                || takes_one_load(self.width, budget.gpu.has_clusters));
        let clusters = [1, 2, 4, 8].into_iter().filter(move |&cluster| cluster <= max_cluster);
        clusters.flat_map(move |cluster| {
            let block = move |loads| columns.div_ceil(cluster * loads).next_multiple_of(warp::SIZE);
            let doubled = move |&loads: &u32| (block(loads) > warp::SIZE).then_some(2 * loads);
            std::iter::successors(Some(columns.div_ceil(cluster * MAX_BLOCK)), doubled)
                .take_while(move |&loads| loads == 1 || !one_load)
                .filter_map(move |loads| {
                    self.fit(budget, mode != Mode::Direct, block(loads), cluster, loads)
                })
        })
    }

    fn fit(
        self,
        budget: Budget,
        staged: bool,
        block: u32,
        cluster: u32,
        loads: u32,
    ) -> Option<Geometry> {
        let block_packs = block * loads * self.width;
        let covered_packs = cluster * block_packs;
        let shared_bytes = match self.fusion_planes.filter(|_| staged) {
            Some(planes) => fusions::shared_bytes(covered_packs, planes * block_packs),
            None => shared_bytes(covered_packs, if staged { block_packs } else { 0 }),
        };
        let clusters = budget.max_clusters(block, shared_bytes, cluster).min(self.rows);
        let is_small = budget.slots(block, shared_bytes) >= self.least_slots;
        (shared_bytes <= Shape::MAX_SHARED_BYTES && clusters > 0 && is_small).then_some(Geometry {
            grid: clusters * cluster,
            block,
            cluster,
            loads,
            covered_packs,
            shared_bytes,
            staged,
        })
    }

    /// Roughly nanoseconds, fitted to the cases of `rankfold bench` on an H100 under every plan.
    fn cost(self, budget: Budget, Geometry { grid, block, cluster, loads, .. }: Geometry) -> u64 {
        // All of a block's accesses take one multiprocessor's path to memory.
        let accesses = block * loads * self.fan_in;
        let per_row = 1300 + 700 * loads + accesses * 8 / 10;
        // Each 128 bytes of a row cost a store to every other block of the cluster. Past some
        // number of those in all, they queue up.
        let rows = u64::from(self.rows) * u64::from(budget.ranks_per_gpu);
        let remote_stores = rows * u64::from(self.row_bytes / 128 * (cluster - 1));
        let turns = u64::from(self.rows.div_ceil(grid / cluster));
        let is_wide = self.waits && shared_gpu::is_wide(budget, grid + 1);
        let barrier = if is_wide { shared_gpu::BARRIER_NS } else { 0 };
        let late_start = if self.waits && grid >= budget.early_grid() { 300 } else { 0 };
        let fixed = barrier + late_start + 50 * u64::from(cluster);
        fixed + turns * u64::from(per_row) + remote_stores.saturating_sub(4096) / 20
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::Resources;
    use crate::plan::budget::tests::{H100, budgets, on_h100};

    #[test]
    fn a_long_row_takes_a_cluster_where_there_are_clusters_and_more_loads_where_not() {
        let work = Work {
            rows: 1,
            row_bytes: 2 * 65_536,
            width: 1,
            fan_in: 8,
            least_slots: 1,
            waits: true,
            fusion_planes: None,
        };
        let plan = |gpu, mode| work.plan(Budget { gpu, ..on_h100(1, 24) }, mode);
        assert_eq!(plan(H100, Mode::Staged).map(|plan| (plan.cluster, plan.grid)), Some((8, 8)));

        let a100 = Resources { has_clusters: false, ..H100 };
        assert_eq!(plan(a100, Mode::Staged), None);
        assert_eq!(plan(a100, Mode::Direct).map(|plan| (plan.block, plan.loads)), Some((512, 16)));
    }

    #[test]
    fn on_a_shared_gpu_a_launch_that_can_meet_waiting_peers_takes_a_cluster_only_if_it_must() {
        let cluster = |ranks, row_bytes| {
            let (least_slots, fusion_planes) = (1, None);
            let work = Work {
                rows: 1,
                row_bytes,
                width: 4,
                fan_in: 4,
                least_slots,
                waits: false,
                fusion_planes,
            };
            work.plan(on_h100(ranks, 24), Mode::Fast).unwrap().cluster
        };
        assert!(cluster(1, 16 << 10) > 1 && cluster(2, 64 << 10) > 1);
        assert_eq!(cluster(2, 16 << 10), 1);
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn a_plan_covers_the_row_and_fits_its_budget(
            budget in budgets(),
            rows in 1..5000u32,
            row_bytes in (1..=18u32).prop_flat_map(|bits| (1..=1u32 << bits).prop_map(|n| 2 * n)),
            width in 1..=64u32,
            mode in proptest::sample::select(&[Mode::Fast, Mode::Staged, Mode::Direct][..]),
            fusion_planes in proptest::option::of(2..=5u32),
        ) {
            let staged = mode != Mode::Direct;
            let Some(plan) = (Work { rows, row_bytes, width, fan_in: width, least_slots: 1, waits: true, fusion_planes }).plan(budget, mode) else {
                // Only staging, or many ranks on a small GPU, leaves no plan.
                prop_assert!(staged || budget.ranks_per_gpu > 16);
                return Ok(());
            };
            let Geometry { grid, block, cluster, loads, covered_packs, shared_bytes, .. } = plan;
            prop_assert!(columns(row_bytes, width) * width * 16 >= row_bytes);
            prop_assert!(cluster * block * loads >= columns(row_bytes, width));
            prop_assert_eq!(covered_packs, cluster * block * loads * width);
            prop_assert!(block.is_multiple_of(32) && (32..=512).contains(&block));
            prop_assert!(cluster == 1 || (budget.gpu.has_clusters && cluster <= 8));
            prop_assert!(grid.is_multiple_of(cluster) && (1..=rows).contains(&(grid / cluster)));
            prop_assert!(grid <= budget.max_grid(block, shared_bytes) && shared_bytes <= 48 << 10);
            prop_assert!(loads == 1 || mode != Mode::Fast || (!budget.gpu.has_clusters && width < 4 && fusion_planes.is_none()));
            let staging_bytes = if staged { 16 * fusion_planes.unwrap_or(2) * block * loads * width } else { 0 };
            prop_assert!(shared_bytes >= 32 + covered_packs + staging_bytes);
        }

        #[test]
        fn the_owners_chunks_together_are_whole_rows(packs in 1..2000u32, doublings in 1..=3u32) {
            let (world, is_whole) = (1 << doublings, |chunk: u32| (chunk << doublings).is_multiple_of(packs));
            let least = (1..).map(|lines| 8 * lines).find(|&chunk| is_whole(chunk));
            prop_assert_eq!(chunk_granule(16 * packs, world), least);
        }
    }
}
