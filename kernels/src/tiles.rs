//! The tile codecs within a kernel. They read and write the bytes of the host's `Coder`.
//!
//! A thread holds a *vec8*: the eight values from `8 * vec8` on. A tile has 256 of those, and all of its bytes
//! are written once each has been encoded, with zeros for values past the end.

use crate::codec::layout::{InGlobal, Unaligned, with_width};
use crate::codec::{Format, TILE_VEC8S, Width};
use crate::{Global, Pack, Slice, SliceMut, Summable, SyncCounts, Thread};

/// Codes of 8, 6, 4 or 3 bits, with a scale for each 32 values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Codec(Width);

impl Codec {
    /// 8.5 bits for a value.
    pub const Q8: Self = Self(Width::Q8);
    /// 6.5 bits for a value.
    pub const Q6: Self = Self(Width::Q6);
    /// 4.5 bits for a value.
    pub const Q4: Self = Self(Width::Q4);
    /// 3.5 bits for a value.
    pub const Q3: Self = Self(Width::Q3);

    /// Those of [`encode`](Self::encode).
    pub const ENCODE_SYNC_COUNTS: SyncCounts = SyncCounts::NONE.shuffles(5);

    /// Encodes a vec8 of `values` that `T` can hold. It writes nothing unless `encoded` has the whole tile.
    ///
    /// # Safety
    /// All 32 lanes make this call, with consecutive vec8s from a multiple of 32 on.
    #[inline(always)]
    pub unsafe fn encode<T: Summable>(
        self,
        t: Thread<'_>,
        values: [f32; 8],
        encoded: SliceMut<u8>,
        vec8: u64,
    ) {
        // SAFETY: the caller brings the warp, and the tile lies in the slice.
        unsafe {
            let coded = Format { width: self.0, dtype: T::DTYPE }.encode(t, values);
            let Some((tile, vec8)) = self.tile_of(*encoded, vec8) else { return };
            with_width!(self.0, |width| match tile.address().is_multiple_of(Pack::BYTES) {
                true => width.write(InGlobal(t, tile), vec8, coded),
                false => width.write(Unaligned(t, tile), vec8, coded),
            });
        }
    }

    /// Decodes a vec8 that was encoded for `T`, if `encoded` has the whole tile. The values are yet to be rounded to `T`.
    #[inline(always)]
    pub fn decode<T: Summable>(
        self,
        t: Thread<'_>,
        encoded: Slice<u8>,
        vec8: u64,
    ) -> Option<[f32; 8]> {
        let (tile, vec8) = self.tile_of(encoded, vec8)?;
        // SAFETY: the tile lies in the slice.
        let coded = with_width!(self.0, |width| unsafe {
            match tile.address().is_multiple_of(Pack::BYTES) {
                true => width.read(InGlobal(t, tile), vec8),
                false => width.read(Unaligned(t, tile), vec8),
            }
        });
        Some(Format { width: self.0, dtype: T::DTYPE }.dequantize(coded))
    }

    /// With the vec8's number in it.
    #[inline(always)]
    fn tile_of(self, encoded: Slice<u8>, vec8: u64) -> Option<(Global<u8>, u32)> {
        let bytes = u64::from(self.0.tile_bytes());
        let tile = encoded.part((vec8 / u64::from(TILE_VEC8S)).saturating_mul(bytes), bytes);
        Some((tile.place(0).filter(|_| tile.len() == bytes)?, vec8 as u32 % TILE_VEC8S))
    }
}
