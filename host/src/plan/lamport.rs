//! From a message's size to its chunks in the Lamport buffers, and a grid.

use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::protocol::phase::SHARED_BYTES;
use rankfold_kernels::{Pack, warp};

use super::{Budget, Pattern, Topology, shared_gpu};
use crate::Shape;

/// The largest block of an all-reduce. On an H100, larger ones are slower, or vary from run to run.
pub(super) const MAX_BLOCK: u32 = 128;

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

    /// `columns` is not 0.
    pub fn chunks_of_columns(self, pattern: Pattern, columns: u64) -> Chunks {
        Chunks::new(columns, self.chunk_columns(pattern) / warp::SIZE * warp::SIZE, warp::SIZE)
    }
}

/// The launch for `columns`: one thread each if the budget allows, spread over the
/// multiprocessors because each has its own path to memory. `budget` holds at least one warp.
pub(crate) fn shape(budget: Budget, columns: u32) -> Shape {
    let spread_over = |count| columns.div_ceil(count).next_multiple_of(warp::SIZE).min(MAX_BLOCK);
    // Small blocks load the GPU more evenly, but take more of its block slots.
    let mut block = spread_over(budget.gpu.multiprocessors);
    if !budget.admits_next(columns.div_ceil(block), block, SHARED_BYTES) {
        block = spread_over(budget.multiprocessors());
    }
    while budget.max_grid(block, SHARED_BYTES) == 0 {
        block -= warp::SIZE;
    }
    let grid = columns.div_ceil(block).min(budget.max_grid(block, SHARED_BYTES));
    Shape::new(grid, block).shared_bytes(SHARED_BYTES)
}

/// The launch of a plain all-reduce.
pub(crate) fn all_reduce_shape(budget: Budget, chunks: Chunks) -> Shape {
    let wide = shape(budget, chunks.each);
    shared_gpu::narrow_shape(budget, chunks, wide).unwrap_or(wide)
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Link;
    use crate::plan::budget::tests::{H100, budgets};
    use crate::transport::layout::tests::layouts;

    pub fn topologies() -> impl Strategy<Value = Topology> {
        let link = prop_oneof![Just(Link::Peer), Just(Link::Host)];
        (layouts(), prop_oneof![Just(1), 1..=64u32], link).prop_map(
            |((world, _, layout), max_ranks_per_gpu, link)| Topology {
                world,
                layout,
                max_ranks_per_gpu: max_ranks_per_gpu.min(world),
                link,
            },
        )
    }

    #[test]
    fn a_thread_takes_two_columns_where_that_admits_the_next_launch() {
        let launch = |ranks_per_gpu, warps, columns, limit| {
            let budget = Budget { gpu: H100, warps, ranks_per_gpu };
            let shape = all_reduce_shape(budget, Chunks::new(columns, limit, warp::SIZE));
            (shape.grid, shape.block)
        };
        assert_eq!(launch(4, 36, 16384, 16384), (128, 64));
        // Early as it is, too few blocks, two chunks, and a GPU for each rank.
        assert_eq!(launch(4, 36, 8192, 16384), (128, 64));
        assert_eq!(launch(8, 24, 4096, 4096), (32, 128));
        assert_eq!(launch(4, 36, 32768, 16384), (128, 128));
        assert_eq!(launch(1, 24, 32768, 1 << 17), (256, 128));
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
            prop_assert_eq!(count % 2, u64::from(chunks.parity));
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
            let plain = all_reduce_shape(budget, Chunks::new(columns.into(), 1 << 29, warp::SIZE));
            for Shape { grid, block, .. } in [shape(budget, columns), plain] {
                prop_assert!(block.is_multiple_of(32) && (32..=MAX_BLOCK).contains(&block));
                prop_assert!((1..=budget.max_grid(block, SHARED_BYTES)).contains(&grid));
                prop_assert!((grid - 1) * block < columns);
            }
        }
    }
}
