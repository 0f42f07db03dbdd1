//! From a message's size to its channels and chunks, which every rank must choose alike, and to a
//! grid, which is each rank's own business.

use rankfold_kernels::protocol::channel::Schedule;
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::{Global, warp};

use super::budget::MAX_BLOCK;
use super::{Budget, Pattern, Topology, shared_gpu};
use crate::{Link, Shape};

// The figures here come from sweeps on an H100, unless they name another library.

/// The most channels of a kernel with large blocks over NVLink. NCCL takes 16 to 64.
pub(super) const NVLINK_CHANNELS: u32 = 32;
/// The same over PCIe, where FlashInfer found that stores from many blocks stall the bus.
pub(super) const PCIE_CHANNELS: u32 = 8;
/// The most channels of a kernel with small blocks, on one rank and on one GPU.
const CHANNELS: u32 = 128;
const GPU_CHANNELS: u32 = 256;

const SMALL_BLOCK: u32 = 128;
const PULL_BLOCK: u32 = 256;

/// A short message is spread over more channels only while each has a chunk this large.
pub(crate) const MIN_CHUNK_PACKS: u32 = 128;
const MAX_CHUNK_PACKS: u32 = 1 << 16;
/// Over host memory, many small steps keep both directions of the bus busy. This is what all
/// channels of a rank take up together.
const HOST_STEP_PACKS: u32 = 128 * 40;

/// The fewest loads that a peer barrier is worth in one shot.
const BARRIER_LOADS: u32 = 1024;
/// The fewest packs in two, where the fences of many blocks queue up.
const FENCED_BARRIER_PACKS: u32 = 512;

/// The packs in one stage of a staged pull.
const STAGE_PACKS: u32 = 512;

/// What a call sends over the channels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traffic {
    /// At least 1.
    pub units: u64,
    /// 1, or the size of a tile.
    pub unit_packs: u32,
    /// The chunks that an inbox holds: up to `2W - 1`, and `2W - 2` of tiles.
    pub slots: u32,
    /// The steps after the one that takes a chunk up. At least 1.
    pub depth: u32,
    /// A chunk is a multiple of this many units. One of each slot [fits](Topology::holds).
    pub granule: u32,
    /// Whether its kernel is as fast with few large blocks as with many small ones.
    pub suits_large_blocks: bool,
}

impl Traffic {
    /// For a kernel that moves whole cache lines of packs, a segment at a time.
    pub fn of_packs(units: u64, slots: u32, depth: u32) -> Self {
        let (slots, granule) = (slots.max(1), SLOT_STRIDE);
        Self { units, unit_packs: 1, slots, depth, granule, suits_large_blocks: true }
    }
}

impl Topology {
    /// Whether one channel has room for a chunk of `packs` in each of that many slots.
    pub fn holds(self, slots: u32, packs: u32) -> bool {
        slots * packs <= self.layout.half_packs && packs <= MAX_CHUNK_PACKS
    }

    /// The schedule, and the block that suits it.
    pub fn schedule(self, counts: Global<u32>, traffic: Traffic) -> (Schedule, u32) {
        let Traffic { units, unit_packs, slots, depth, granule, suits_large_blocks } = traffic;
        let is_alone = self.max_ranks_per_gpu == 1;
        let (channels, block) = match self.link {
            Link::Peer if self.is_pcie && suits_large_blocks => (PCIE_CHANNELS, MAX_BLOCK),
            Link::Peer if is_alone && suits_large_blocks => (NVLINK_CHANNELS, MAX_BLOCK),
            Link::Peer if suits_large_blocks => (shared_gpu::large_channels(self), MAX_BLOCK),
            _ => (self.many_channels(), SMALL_BLOCK),
        };
        let granule_packs = granule * unit_packs;
        let room = self.layout.half_packs / slots.max(1);
        let least = (MIN_CHUNK_PACKS / unit_packs).max(1).next_multiple_of(granule);
        let most = channels.min(self.max_blocks).min(self.layout.channels);
        let most = most.min(room / (least * unit_packs)).max(1);
        let step_packs = match self.link {
            Link::Host => HOST_STEP_PACKS.max(most * MIN_CHUNK_PACKS),
            Link::Peer if is_alone => u32::MAX,
            Link::Peer => shared_gpu::step_packs(self, traffic),
        };
        let wanted = step_packs.div_ceil(most).min(MAX_CHUNK_PACKS).next_multiple_of(granule_packs);
        let limit = wanted.min(room / most).min(MAX_CHUNK_PACKS);
        let limit = (limit / granule_packs).max(1) * granule;
        // Every channel takes the same number of steps, so the chunks are as even as can be.
        let turns = units.div_ceil(u64::from(most) * u64::from(limit));
        let chunk = (units.div_ceil(u64::from(most) * turns) as u32).next_multiple_of(granule);
        let chunk = chunk.max(least).min(limit);
        let mut schedule = self.spread(counts, units, chunk, most);
        let turns = units.div_ceil(u64::from(schedule.channels) * u64::from(chunk));
        (schedule.inbox_packs, schedule.exchanges) =
            (slots * chunk * unit_packs, turns as u32 + depth - 1);
        // A limit on the blocks makes them larger.
        (schedule, (block * (channels / channels.min(self.max_blocks))).min(MAX_BLOCK))
    }

    /// The peer barriers of a zero-copy all-reduce in which each rank folds `units` packs, at least
    /// 1.
    pub fn peer_barriers(self, counts: Global<u32>, units: u64, pattern: Pattern) -> Schedule {
        let channels = match shared_gpu::prefers_large_blocks(self) {
            true => shared_gpu::large_channels(self),
            false => CHANNELS,
        };
        let most = self.layout.channels.min(channels).min(self.max_blocks);
        let least = match pattern {
            Pattern::OneShot => (BARRIER_LOADS / self.world).max(warp::SIZE),
            _ => FENCED_BARRIER_PACKS,
        };
        self.spread(counts, units, least, most)
    }

    fn many_channels(self) -> u32 {
        CHANNELS.min(shared_gpu::per_rank(self, GPU_CHANNELS))
    }

    fn spread(self, counts: Global<u32>, units: u64, chunk: u32, most: u32) -> Schedule {
        Schedule {
            counts,
            units,
            flags_packs: self.layout.flags_start_packs(),
            header_packs: self.layout.header_packs,
            halves_packs: self.layout.halves_start_packs(),
            half_packs: self.layout.half_packs,
            inbox_packs: 0,
            channels: units.div_ceil(chunk.into()).min(most.into()) as u32,
            chunk,
            exchanges: 0,
        }
    }
}

/// A block that has a channel's loads in flight all at once, if that is not too large.
/// `staged_packs` is what each thread stages, or 0.
pub(crate) fn pull_block(topology: Topology, schedule: Schedule, staged_packs: u32) -> u32 {
    let world = topology.world;
    let loads = schedule.units.div_ceil(schedule.channels.into()) * u64::from(world);
    let (each, most) = match staged_packs {
        0 if shared_gpu::prefers_large_blocks(topology) => (world.max(8), MAX_BLOCK),
        0 => (world.max(8), PULL_BLOCK),
        packs => (packs, STAGE_PACKS / packs),
    };
    (loads.div_ceil(each.into()).min(most.into()) as u32).next_multiple_of(2 * warp::SIZE)
}

/// A block for each channel if the budget allows, or else an equal number of channels for each
/// block. `block` is whole warps, and shrinks if it must. `budget` holds at least one warp.
pub(crate) fn shape(
    budget: Budget,
    channels: u32,
    mut block: u32,
    shared_bytes: impl Fn(u32) -> u32,
) -> Shape {
    let most = |block| budget.max_grid(block, shared_bytes(block));
    while block > warp::SIZE && most(block) == 0 {
        block -= warp::SIZE;
    }
    let turns = channels.div_ceil(most(block));
    Shape::new(channels.div_ceil(turns), block).shared_bytes(shared_bytes(block))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::plan::budget::tests::budgets;
    use crate::plan::lamport::tests::topologies;

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn every_channel_has_work_and_all_inboxes_fit_their_half(
            topology in topologies(),
            packs in (0..36u32).prop_flat_map(|bits| 1..=1u64 << bits),
            unit_packs in select(&[1u32, 56, 72, 104, 136, 256][..]),
            lines in 1..200u32,
            depth in 1..5u32,
            suits_large_blocks: bool,
        ) {
            let units = packs.div_ceil(unit_packs.into());
            let slots = 2 * topology.world - if unit_packs == 1 { 1 } else { 2 };
            let granule = match unit_packs {
                1 if topology.holds(slots, 8 * lines) => 8 * lines,
                1 => 8,
                _ => 1,
            };
            let traffic = Traffic { units, unit_packs, slots, depth, granule, suits_large_blocks };
            let (schedule, block) = topology.schedule(Global::new(0), traffic);
            let Schedule { channels, chunk, inbox_packs, half_packs, exchanges, .. } = schedule;
            prop_assert!((1..=topology.layout.channels.min(topology.max_blocks)).contains(&channels));
            prop_assert!(u64::from((channels - 1) * chunk) < units && chunk.is_multiple_of(granule));
            prop_assert!(slots * chunk * unit_packs <= inbox_packs);
            prop_assert!(channels * inbox_packs <= half_packs);
            let step = u64::from(channels * chunk);
            prop_assert_eq!(u64::from(exchanges + 1 - depth), units.div_ceil(step));
            prop_assert!(block.is_multiple_of(32) && (32..=MAX_BLOCK).contains(&block));
        }

        #[test]
        fn a_grid_stays_within_its_budget(budget in budgets(), channels in 1..=256u32, kib in 0..32u32) {
            let Shape { grid, block, .. } = shape(budget, channels, MAX_BLOCK, |_| kib << 10);
            prop_assert!(block.is_multiple_of(32) && grid <= channels);
            prop_assert!((1..=budget.max_grid(block, kib << 10)).contains(&grid));
        }
    }
}
