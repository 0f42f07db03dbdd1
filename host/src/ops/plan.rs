//! From a message's size to its pieces in the mailbox, and a grid.
//!
//! The pieces must be the same on every rank, so they depend only on what all ranks share. The grid
//! is each rank's own business.

use rankfold_kernels::comm::mailbox::SLOT_STRIDE;
use rankfold_kernels::comm::pieces::Pieces;
use rankfold_kernels::comm::round::SHARED_BYTES;
use rankfold_kernels::{Pack, warp};

use super::room::Room;
use crate::comm::layout::Layout;
use crate::{Link, Shape};

/// The largest block of an all-reduce. On an H100, larger ones are slower, or vary from run to run.
const MAX_BLOCK: u32 = 128;

/// The bytes of all ranks' pieces together, where ranks share a GPU. Their mailboxes then stay in
/// an H100's L2 cache, which makes the largest cases of `rankfold bench` 1.4 times as fast.
const SHARED_PIECE_BYTES: u32 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shots {
    One,
    Two,
}

/// What every rank of a group knows alike.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fabric {
    pub world: u32,
    pub layout: Layout,
    /// The most ranks on any one GPU.
    pub crowd: u32,
    pub link: Link,
}

impl Fabric {
    /// The packs of the message in one column.
    pub fn width(self, shots: Shots) -> u32 {
        match shots {
            Shots::One => 1,
            Shots::Two => self.world,
        }
    }

    /// The columns that fit the mailbox.
    pub fn capacity(self, shots: Shots) -> u32 {
        let hops = shots as u32 + 1;
        self.layout.buffer_packs / (hops * self.world)
    }

    /// The columns that a piece should have at most.
    pub fn piece_columns(self, shots: Shots) -> u32 {
        let cached = SHARED_PIECE_BYTES / Pack::BYTES as u32 / (self.world * self.width(shots));
        if self.crowd > 1 { self.capacity(shots).min(cached) } else { self.capacity(shots) }
    }

    /// The same with the norm. Two ranks that share an H100 have room for the rows of three quarters
    /// of a piece at once, and are up to a sixth faster without a second wave.
    pub fn piece_columns_with_norm(self, shots: Shots) -> u32 {
        let columns = self.piece_columns(shots);
        if (self.world, self.crowd) == (2, 2) { columns / 4 * 3 } else { columns }
    }

    /// The pieces of a plain all-reduce of `bytes`, which is not 0.
    pub fn pieces(self, shots: Shots, bytes: u64) -> Pieces {
        let (packs, stride) = (bytes.div_ceil(Pack::BYTES), u64::from(SLOT_STRIDE));
        // A column exists if its first pack does.
        let per_group = stride * u64::from(self.width(shots));
        let columns = packs / per_group * stride + (packs % per_group).min(stride);
        self.pieces_of_columns(shots, columns)
    }

    /// `columns` is not 0.
    pub fn pieces_of_columns(self, shots: Shots, columns: u64) -> Pieces {
        Pieces::new(columns, self.piece_columns(shots) / warp::SIZE * warp::SIZE, warp::SIZE)
    }
}

/// The launch for `columns`: one thread each if there is room, spread over the
/// multiprocessors because each has its own path to memory. `room` holds at least one warp.
pub(super) fn shape(room: Room, columns: u32) -> Shape {
    let spread_over = |count| columns.div_ceil(count).next_multiple_of(warp::SIZE).min(MAX_BLOCK);
    // Ranks that share a GPU load it more evenly with small blocks, but those take more room.
    let mut block = spread_over(room.gpu.multiprocessors);
    if !room.admits_next(columns.div_ceil(block), block, SHARED_BYTES) {
        block = spread_over(room.multiprocessors());
    }
    while room.max_grid(block, SHARED_BYTES) == 0 {
        block -= warp::SIZE;
    }
    let grid = columns.div_ceil(block).min(room.max_grid(block, SHARED_BYTES));
    Shape::new(grid, block).shared_bytes(SHARED_BYTES)
}

/// The launch of a plain all-reduce. Where ranks share a GPU, a thread takes two columns if only that
/// admits the next launch early, which saves a twentieth on an H100. It loses as much with several
/// pieces, or if it leaves many multiprocessors without a block.
pub(super) fn all_reduce_shape(room: Room, pieces: Pieces) -> Shape {
    let (wide, all) = (shape(room, pieces.each), room.gpu.multiprocessors);
    let threads = pieces.each.div_ceil(2);
    let block = threads.div_ceil(all).next_power_of_two().max(warp::SIZE);
    let grid = threads.div_ceil(block);
    let is_narrow = room.sharing > 1
        && pieces.total == u64::from(pieces.each)
        && block <= MAX_BLOCK
        && 8 * grid >= 7 * all
        && room.admits_next(grid, block, SHARED_BYTES)
        && !room.admits_next(wide.grid, wide.block, SHARED_BYTES);
    if is_narrow { Shape { grid, block, ..wide } } else { wide }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::comm::layout::tests::layouts;
    use crate::ops::room::tests::{H100, rooms, seeded};

    pub fn fabrics() -> impl Strategy<Value = Fabric> {
        let link = prop_oneof![Just(Link::Peer), Just(Link::Host)];
        (layouts(), prop_oneof![Just(1), 1..=64u32], link).prop_map(
            |((world, _, layout), crowd, link)| Fabric {
                world,
                layout,
                crowd: crowd.min(world),
                link,
            },
        )
    }

    #[test]
    fn a_thread_takes_two_columns_where_that_admits_the_next_launch() {
        let launch = |sharing, warps, columns, limit| {
            let room = Room { gpu: H100, warps, sharing };
            let shape = all_reduce_shape(room, Pieces::new(columns, limit, warp::SIZE));
            (shape.grid, shape.block)
        };
        assert_eq!(launch(4, 36, 16384, 16384), (128, 64));
        // Early as it is, too few blocks, two pieces, and a GPU for each rank.
        assert_eq!(launch(4, 36, 8192, 16384), (128, 64));
        assert_eq!(launch(8, 24, 4096, 4096), (32, 128));
        assert_eq!(launch(4, 36, 32768, 16384), (128, 128));
        assert_eq!(launch(1, 24, 32768, 1 << 17), (256, 128));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn pieces_cover_the_message_and_fit_the_mailbox(
            fabric in fabrics(),
            bytes in (0..44u32).prop_flat_map(|bits| 1..=1u64 << bits),
            two_shot: bool,
        ) {
            let shots = if two_shot { Shots::Two } else { Shots::One };
            let (world, buffer_packs) = (fabric.world, fabric.layout.buffer_packs);
            let pieces = fabric.pieces(shots, bytes);
            let count = pieces.total / u64::from(pieces.each);
            prop_assert_eq!(count * u64::from(pieces.each), pieces.total);
            prop_assert_eq!(count % 2, u64::from(pieces.parity));
            prop_assert!(count == 1 || pieces.each.is_multiple_of(32));

            let (hops, owners) = if two_shot { (2, u64::from(world)) } else { (1, 1) };
            prop_assert!(hops * pieces.each.next_multiple_of(8) * world <= buffer_packs);
            let last_pack = (bytes - 1) / 16;
            let in_group = if (last_pack / 8).is_multiple_of(owners) { last_pack % 8 } else { 7 };
            prop_assert!(last_pack / 8 / owners * 8 + in_group < pieces.total);
        }

        #[test]
        fn a_grid_stays_within_its_room(
            room in rooms(),
            columns in (0..29u32).prop_flat_map(|bits| 1..2u32 << bits),
        ) {
            let plain = all_reduce_shape(room, Pieces::new(columns.into(), 1 << 29, warp::SIZE));
            for Shape { grid, block, .. } in [shape(room, columns), plain] {
                prop_assert!(block.is_multiple_of(32) && (32..=MAX_BLOCK).contains(&block));
                prop_assert!((1..=room.max_grid(block, SHARED_BYTES)).contains(&grid));
                prop_assert!((grid - 1) * block < columns);
            }
        }
    }
}
