//! From a message's size to its chunks in the Lamport buffers, and a grid.

use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::{Pack, warp};

use super::budget::MAX_BLOCK;
use super::{Budget, Pattern, Topology, shared_gpu};
use crate::Shape;

/// The block of a launch that is free to choose. On an H100, larger ones are slower.
const BLOCK: u32 = 128;
/// The largest that is worth taking so that the next launch can start early.
const EARLY_BLOCK: u32 = 256;

/// A `pattern` is one-shot or two-shot.
impl Topology {
    /// The packs of the message in one column.
    pub fn width(self, pattern: Pattern) -> u32 {
        if pattern == Pattern::TwoShot { self.world } else { 1 }
    }

    /// The columns that fit the Lamport buffers.
    pub fn capacity(self, pattern: Pattern) -> u32 {
        let hops = if pattern == Pattern::TwoShot { 2 } else { 1 };
        self.layout.buffer_packs / (hops * self.world)
    }

    /// The columns that a chunk should have at most.
    pub fn chunk_columns(self, pattern: Pattern) -> u32 {
        self.capacity(pattern).min(shared_gpu::max_chunk_columns(self, self.width(pattern)))
    }

    /// The same with the norm.
    pub fn chunk_columns_with_norm(self, pattern: Pattern) -> u32 {
        shared_gpu::chunk_columns_with_norm(self, self.chunk_columns(pattern))
    }

    /// The chunks of a plain all-reduce of `bytes`, which is not 0.
    pub fn chunks(self, pattern: Pattern, bytes: u64) -> Chunks {
        let (packs, stride) = (bytes.div_ceil(Pack::BYTES), u64::from(SLOT_STRIDE));
        // A column exists if its first pack does.
        let per_group = stride * u64::from(self.width(pattern));
        let columns = packs / per_group * stride + (packs % per_group).min(stride);
        self.chunks_of_columns(pattern, columns)
    }

    /// The packs that a broadcast can send, each with a second slot.
    pub fn broadcast_capacity(self) -> u32 {
        self.layout.buffer_packs / 2
    }

    /// The chunks of an all-gather's `columns`, which is not 0. Each has a second slot too.
    pub fn escaped_chunks(self, columns: u64) -> Chunks {
        let limit = self.chunk_columns(Pattern::OneShot).min(self.capacity(Pattern::TwoShot));
        Chunks::new(columns, limit / warp::SIZE * warp::SIZE, warp::SIZE)
    }

    /// `columns` is not 0.
    pub fn chunks_of_columns(self, pattern: Pattern, columns: u64) -> Chunks {
        Chunks::new(columns, self.chunk_columns(pattern) / warp::SIZE * warp::SIZE, warp::SIZE)
    }
}

/// The launch for `columns`: one thread each if the budget allows, spread over the
/// multiprocessors because each has its own path to memory. `budget` holds at least one warp.
///
/// On a shared GPU it stays narrow, since more turns take less than the barrier before a wide launch.
pub(crate) fn shape(budget: Budget, columns: u32) -> Shape {
    // One of the blocks is for the signature.
    let data_blocks = |blocks: u32| blocks.saturating_sub(1).clamp(1, budget.max_blocks);
    let block_for = |blocks| columns.div_ceil(data_blocks(blocks)).next_multiple_of(warp::SIZE);
    let narrow = shared_gpu::narrow_grid(budget).filter(|&narrow| narrow > 1);
    let most = |block| budget.max_grid(block, 0).min(narrow.map_or(u32::MAX, data_blocks));
    let mut block = match narrow {
        _ if block_for(budget.early_grid()) <= EARLY_BLOCK => block_for(budget.early_grid()),
        Some(narrow) => block_for(1 + most(block_for(narrow).min(MAX_BLOCK))).min(MAX_BLOCK),
        None => block_for(u32::MAX).clamp(BLOCK, MAX_BLOCK),
    };
    while most(block) == 0 {
        block -= warp::SIZE;
    }
    Shape::new(columns.div_ceil(block).min(most(block)), block)
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Link;
    use crate::plan::budget::tests::{budgets, on_h100};
    use crate::transport::layout::tests::layouts;

    pub fn topologies() -> impl Strategy<Value = Topology> {
        let link = prop_oneof![Just(Link::Peer), Just(Link::Host)];
        let max_blocks = prop_oneof![Just(u32::MAX), 1..=64u32];
        (layouts(), prop_oneof![Just(1), 1..=64u32], link, any::<bool>(), max_blocks).prop_map(
            |((world, _, layout), max_ranks_per_gpu, link, is_pcie, max_blocks)| Topology {
                world,
                layout,
                max_ranks_per_gpu: max_ranks_per_gpu.min(world),
                link,
                is_pcie,
                max_blocks,
            },
        )
    }

    #[test]
    fn blocks_grow_only_to_start_early_to_stay_narrow_or_to_keep_a_limit() {
        let launch = |budget, columns| {
            let Shape { grid, block, .. } = shape(budget, columns);
            (grid, block)
        };
        assert_eq!(launch(on_h100(1, 36), 4096), (32, 128));
        assert_eq!(launch(on_h100(1, 36), 32768), (256, 128));
        assert_eq!(launch(on_h100(4, 36), 8192), (32, 256));
        assert_eq!(launch(on_h100(2, 40), 1 << 17), (65, 512));
        assert_eq!(launch(on_h100(8, 40), 4096), (16, 256));
        assert_eq!(launch(Budget { max_blocks: 8, ..on_h100(1, 36) }, 32768), (8, 512));
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn chunks_cover_the_message_and_fit_a_lamport_buffer(
            topology in topologies(),
            bytes in (0..44u32).prop_flat_map(|bits| 1..=1u64 << bits),
            two_shot: bool,
        ) {
            let pattern = if two_shot { Pattern::TwoShot } else { Pattern::OneShot };
            let (world, buffer_packs) = (topology.world, topology.layout.buffer_packs);
            let chunks = topology.chunks(pattern, bytes);
            let count = chunks.total / u64::from(chunks.each);
            prop_assert_eq!(count * u64::from(chunks.each), chunks.total);
            prop_assert!(count == 1 || chunks.each.is_multiple_of(32));

            let (hops, owners) = if two_shot { (2, u64::from(world)) } else { (1, 1) };
            prop_assert!(hops * chunks.each.next_multiple_of(8) * world <= buffer_packs);
            let last_pack = (bytes - 1) / 16;
            let in_group = if (last_pack / 8).is_multiple_of(owners) { last_pack % 8 } else { 7 };
            prop_assert!(last_pack / 8 / owners * 8 + in_group < chunks.total);
        }

        #[test]
        fn a_grid_stays_within_its_budget(
            budget in budgets(),
            columns in (0..29u32).prop_flat_map(|bits| 1..2u32 << bits),
        ) {
            let Shape { grid, block, .. } = shape(budget, columns);
            prop_assert!(block.is_multiple_of(32) && (32..=MAX_BLOCK).contains(&block));
            prop_assert!((1..=budget.max_grid(block, 0)).contains(&grid));
            prop_assert!((grid - 1) * block < columns);
        }
    }
}
