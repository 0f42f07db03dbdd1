//! One buffer or a list of tensors, cut into equal chunks of work.

use core::ops::Range;

use super::fragment::Fragment;
use crate::float::FloatType;
use crate::{Global, Pack, Thread};

/// The elements in a tile. A tensor's last tile may have fewer. Error feedback needs it to be a
/// codec's tile too.
pub const TILE_LEN: u32 = crate::codec::TILE_LEN;

/// The quads of a tile that a thread takes, unless its kernel says otherwise.
pub(super) const BATCH: usize = 4;

/// The threads that then share a tile.
pub const BLOCK: u32 = block_for(BATCH);

/// The tiles of one buffer, or those that a table lists.
///
/// They are *live* if all the memory that they describe is.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tiles {
    /// A [row](table_row) for each tile, or 0 for one buffer.
    pub table: Global<Pack>,
    /// The buffer, and its elements. Both are 0 with a table.
    pub start: u64,
    pub len: u64,
    pub count: u32,
    /// The buffer's. Each row of a table has its own.
    pub dtype: FloatType,
}

/// A buffer that has a place for every tile, at the tile's offset. It need only exist at those places, so its
/// start may have wrapped below 0.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Flat {
    pub start: u64,
    pub dtype: FloatType,
}

/// Tiles that are dealt to the blocks in runs of `each`. The grid has a block for each run.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Runs {
    pub tiles: Tiles,
    pub each: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub own: Fragment,
    /// Of its first element in a flat buffer.
    pub offset: u64,
}

/// The threads of a block in which each takes `batch` quads of a tile.
pub const fn block_for(batch: usize) -> u32 {
    TILE_LEN / 4 / batch as u32
}

/// Describes the `len` elements at `address`, whose `offset` is below 2^48.
pub const fn table_row(address: u64, offset: u64, len: u32, dtype: FloatType) -> [u64; 2] {
    const { assert!(TILE_LEN < 1 << 12) };
    [address, offset << 16 | (dtype as u64) << 12 | len as u64]
}

impl Tiles {
    /// # Safety
    /// The tile exists, and the table is live if there is one.
    #[inline(always)]
    pub(super) unsafe fn get(&self, t: Thread<'_>, index: u32) -> Tile {
        if self.table.is_null() {
            let offset = u64::from(index) * u64::from(TILE_LEN);
            let len = (self.len - offset).min(TILE_LEN.into()) as u32;
            return Tile { own: self.as_flat().fragment(offset, len), offset };
        }
        // SAFETY: the caller vouches for the row.
        let Pack([a, b, c, d]) = unsafe { t.load(self.table.at(index.into())) };
        let wide = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        // SAFETY: `table_row` has put a type there. A `match` would become a table in memory.
        let dtype = unsafe { core::mem::transmute::<u32, FloatType>(c >> 12 & 0xF) };
        let own = Fragment { start: wide(a, b), len: c & 0xFFF, dtype, is_streamed: false };
        Tile { own, offset: wide(c, d) >> 16 }
    }

    /// What goes with `tile`, which is number `index` of a list of equally long tensors: the same
    /// tile of a list, or its place in a buffer.
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    #[inline(always)]
    pub(super) unsafe fn beside(&self, t: Thread<'_>, index: u32, tile: Tile) -> Fragment {
        if self.table.is_null() {
            tile.place_in(self.as_flat())
        } else {
            // SAFETY: the caller has the same duties.
            unsafe { self.get(t, index).own }
        }
    }

    #[inline(always)]
    fn as_flat(&self) -> Flat {
        Flat { start: self.start, dtype: self.dtype }
    }
}

impl Flat {
    #[inline(always)]
    fn fragment(self, offset: u64, len: u32) -> Fragment {
        let bytes = offset << if self.dtype == FloatType::F32 { 2 } else { 1 };
        Fragment {
            start: self.start.wrapping_add(bytes),
            len,
            dtype: self.dtype,
            is_streamed: false,
        }
    }
}

impl Runs {
    /// The numbers of this block's tiles.
    #[inline(always)]
    pub(super) fn of_block(&self, t: Thread<'_>) -> impl Iterator<Item = u32> + use<> {
        crate::unroll::strided(self.range(t).start, self.range(t).end, 1)
    }

    #[inline(always)]
    pub(super) fn range(&self, t: Thread<'_>) -> Range<u32> {
        let first = t.block() * self.each;
        first..self.tiles.count.min(first + self.each)
    }
}

impl Tile {
    #[inline(always)]
    pub fn place_in(self, flat: Flat) -> Fragment {
        flat.fragment(self.offset, self.own.len)
    }

    #[inline(always)]
    pub fn floats_in(self, start: Global<f32>) -> Fragment {
        self.place_in(Flat { start: start.address(), dtype: FloatType::F32 })
    }

    /// Its place in a buffer of bytes, for the methods that take a size.
    #[inline(always)]
    pub fn bytes_in(self, start: Global<u8>) -> Fragment {
        Fragment { start: start.at(self.offset).address(), ..self.own }
    }
}

/// The number of the tensor that a tile is part of: 0 if there are no `owners`.
///
/// # Safety
/// `owners` is 0 or has an entry for the tile.
#[inline(always)]
pub(super) unsafe fn owner(t: Thread<'_>, owners: Global<u32>, tile: u32) -> u64 {
    // SAFETY: the caller has the same duty.
    if owners.is_null() { 0 } else { unsafe { t.load(owners.at(tile.into())) }.into() }
}
