//! From a message's size to its channels and chunks, which every rank must choose alike, and to a
//! grid, which is each rank's own business.

use rankfold_kernels::protocol::channel::Schedule;
use rankfold_kernels::{Global, warp};

use super::shared_gpu::{self, GPU_CHANNELS};
use super::{Budget, Pattern, Topology};
use crate::{Link, Shape};

// The figures here are the best of sweeps over `rankfold bench` on an H100.

/// The most channels of one rank.
const CHANNELS: u32 = 128;

/// Over host memory, many small steps keep both directions of the bus busy.
const HOST_CHUNK_PACKS: u32 = 160;

pub(crate) const BLOCK: u32 = 128;
const PULL_BLOCK: u32 = 256;

/// The fewest loads that a peer barrier is worth in one shot.
const BARRIER_LOADS: u32 = 1024;
/// The fewest packs in two, where the fences of many blocks queue up.
const FENCED_BARRIER_PACKS: u32 = 512;

/// The packs in one stage of a staged pull.
const STAGE_PACKS: u32 = 512;

impl Topology {
    /// The schedule for `units`, at least 1, of `unit_packs` each. That is 1 or at most a tile.
    pub fn schedule(
        self,
        counts: Global<u32>,
        units: u64,
        unit_packs: u32,
        gpu_channels: u32,
    ) -> Schedule {
        let layout = self.layout;
        let most = layout.channels.min(CHANNELS).min(shared_gpu::per_rank(self, gpu_channels));
        let chunk_packs = match self.link {
            Link::Peer => layout.chunk_packs,
            Link::Host => HOST_CHUNK_PACKS.max(unit_packs),
        };
        let (least, limit) = ((BLOCK / unit_packs).max(1), 1 << (chunk_packs / unit_packs).ilog2());
        // A short message is spread over all channels before any takes larger chunks.
        let chunk = units.div_ceil(most.into()).min(limit.into()).next_power_of_two() as u32;
        let chunk = chunk.max(least).min(limit);
        self.spread(counts, units, chunk, most)
    }

    /// The peer barriers of a zero-copy all-reduce in which each rank folds `units` packs, at least
    /// 1.
    pub fn peer_barriers(self, counts: Global<u32>, units: u64, pattern: Pattern) -> Schedule {
        let most = self.layout.channels.min(CHANNELS).min(shared_gpu::per_rank(self, GPU_CHANNELS));
        let least = match pattern {
            Pattern::OneShot => (BARRIER_LOADS / self.world).max(warp::SIZE),
            _ => FENCED_BARRIER_PACKS,
        };
        self.spread(counts, units, least, most)
    }

    fn spread(self, counts: Global<u32>, units: u64, chunk: u32, most: u32) -> Schedule {
        Schedule {
            counts,
            units,
            start_packs: self.layout.channels_start_packs(),
            header_packs: self.layout.header_packs,
            inbox_packs: self.layout.inbox_packs,
            channels: units.div_ceil(chunk.into()).min(most.into()) as u32,
            chunk,
        }
    }
}

/// A block that has a channel's loads in flight all at once, if that is not too large.
/// `staged_packs` is what each thread stages, or 0.
pub(crate) fn pull_block(schedule: Schedule, world: u32, staged_packs: u32) -> u32 {
    let loads = schedule.units.div_ceil(schedule.channels.into()) * u64::from(world);
    let (each, most) = match staged_packs {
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
        fn every_channel_has_work_and_a_chunk_fits_its_inbox(
            topology in topologies(),
            units in (0..40u32).prop_flat_map(|bits| 1..=1u64 << bits),
            unit_packs in select(&[1u32, 56, 72, 104, 136, 256][..]),
        ) {
            let Schedule { channels, chunk, inbox_packs, .. } =
                topology.schedule(Global::new(0), units, unit_packs, shared_gpu::GPU_RAW_CHANNELS);
            prop_assert!((1..=topology.layout.channels).contains(&channels));
            prop_assert!(u64::from((channels - 1) * chunk) < units);
            prop_assert!(chunk.is_power_of_two());
            prop_assert!(2 * (topology.world - 1) * chunk * unit_packs <= inbox_packs);
        }

        #[test]
        fn a_grid_stays_within_its_budget(budget in budgets(), channels in 1..=256u32, kib in 0..32u32) {
            let Shape { grid, block, .. } = shape(budget, channels, PULL_BLOCK, |_| kib << 10);
            prop_assert!(block.is_multiple_of(32) && grid <= channels);
            prop_assert!((1..=budget.max_grid(block, kib << 10)).contains(&grid));
        }
    }
}
