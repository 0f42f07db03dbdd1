//! Where a vec8's codes and scales lie in a tile.
//!
//! A code is cut into a low part and, unless its width is a power of two, a high part. A tile holds
//! all low parts, then all high parts, then the scales.

use super::{Coded, RUN_VEC8S, TILE_VEC8S, Width};
use crate::{Bits, Global, Pack, Shared, Thread};

/// The bytes of one tile, wherever they are. Offsets are multiples of the size of `T`.
pub trait Tile: Copy {
    /// # Safety
    /// The tile is live, and holds the bytes at `offset`.
    unsafe fn get<T: Bits>(self, offset: u32) -> T;
    /// # Safety
    /// As for [`get`](Self::get).
    unsafe fn put<T: Bits>(self, offset: u32, value: T);
}

/// A tile in global memory, aligned to 16 bytes.
#[derive(Clone, Copy)]
pub struct InGlobal<'a>(pub Thread<'a>, pub Global<u8>);

/// A tile in global memory at any address.
#[derive(Clone, Copy)]
pub struct Unaligned<'a>(pub Thread<'a>, pub Global<u8>);

/// A tile in shared memory.
#[derive(Clone, Copy)]
pub struct InShared<'a>(pub Thread<'a>, pub Shared<Pack>);

/// Evaluates `$body` with `$known` bound to a width that has scales, as a constant.
macro_rules! with_width {
    ($width:expr, |$known:ident| $body:expr) => {
        $crate::codec::layout::with_width!(@arms $width, $known, $body, Q8 Q6 Q4)
    };
    (@arms $width:expr, $known:ident, $body:expr, $($arm:ident)*) => {
        match $width {
            $($crate::codec::Width::$arm => {
                let $known = $crate::codec::Width::$arm;
                $body
            })*
            _ => {
                let $known = $crate::codec::Width::Q3;
                $body
            }
        }
    };
}

pub(crate) use with_width;

impl Width {
    /// Writes the codes of `vec8`, and with the first vec8 of a run its scales.
    ///
    /// # Safety
    /// `tile` is live and has this width's size, and `vec8` is below [`TILE_VEC8S`].
    #[inline(always)]
    pub unsafe fn write(self, tile: impl Tile, vec8: u32, Coded { pairs, scales }: Coded) {
        // SAFETY: the caller has the same duties, and the scales lie in the tile.
        unsafe {
            self.write_codes(tile, vec8, pairs);
            if self != Self::HALF && vec8.is_multiple_of(RUN_VEC8S) {
                tile.put(self.scales_offset(vec8), scales);
            }
        }
    }

    /// Writes the scale of one `group` of the run that holds `vec8`.
    ///
    /// # Safety
    /// As for [`write`](Self::write). The width has scales, and `group` is 0 or 1.
    #[inline(always)]
    pub unsafe fn write_scale(self, tile: impl Tile, vec8: u32, group: u32, scale: u16) {
        // SAFETY: the scales lie in the tile.
        unsafe { tile.put(self.scales_offset(vec8) + 2 * group, scale) }
    }

    /// Writes the codes alone.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn write_codes(self, tile: impl Tile, vec8: u32, pairs: [u32; 4]) {
        let [a, b, c, d] = pairs;
        // SAFETY: each offset lies in a tile of this width.
        unsafe {
            match self {
                Self::HALF => tile.put(16 * vec8, Pack(pairs)),
                Self::Q8 => tile.put(8 * vec8, u64::from(a | b << 8) | u64::from(c | d << 8) << 32),
                Self::Q6 => {
                    tile.put(4 * vec8, join(pairs, 0, 4, 4));
                    tile.put(4 * TILE_VEC8S + 2 * vec8, interleave(pairs, 4, 2) as u16);
                }
                Self::Q4 => tile.put(4 * vec8, a | b << 4 | c << 8 | d << 12),
                _ => {
                    tile.put(2 * vec8, interleave(pairs, 0, 2) as u16);
                    tile.put(2 * TILE_VEC8S + vec8, interleave(pairs, 2, 1) as u8);
                }
            }
        }
    }

    /// Reads the codes and the scales of `vec8`.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn read(self, tile: impl Tile, vec8: u32) -> Coded {
        let both = |[a, b, c, d]: [u32; 4], [e, f, g, h]: [u32; 4]| [a | e, b | f, c | g, d | h];
        // SAFETY: each offset lies in a tile of this width.
        unsafe {
            let pairs = match self {
                Self::HALF => return Coded { pairs: tile.get::<Pack>(16 * vec8).0, scales: 0 },
                Self::Q8 => {
                    let bytes: u64 = tile.get(8 * vec8);
                    let [a, b, ..] = split(bytes as u32, 0, 8, 8);
                    let [c, d, ..] = split((bytes >> 32) as u32, 0, 8, 8);
                    [a, b, c, d]
                }
                Self::Q6 => {
                    let low = tile.get(4 * vec8);
                    let high: u16 = tile.get(4 * TILE_VEC8S + 2 * vec8);
                    both(split(low, 0, 4, 4), deinterleave(high.into(), 4, 2))
                }
                Self::Q4 => split(tile.get(4 * vec8), 0, 4, 4),
                _ => {
                    let low: u16 = tile.get(2 * vec8);
                    let high: u8 = tile.get(2 * TILE_VEC8S + vec8);
                    both(deinterleave(low.into(), 0, 2), deinterleave(high.into(), 2, 1))
                }
            };
            Coded { pairs, scales: tile.get(self.scales_offset(vec8)) }
        }
    }

    #[inline(always)]
    fn scales_offset(self, vec8: u32) -> u32 {
        self.code_bytes() + vec8 / RUN_VEC8S * 4
    }
}

/// `bits` ones at the bottom of both halves of a word.
#[inline(always)]
fn mask(bits: u32) -> u32 {
    ((1 << bits) - 1) * 0x0001_0001
}

/// Takes `bits` bits from `first` on of each code, and lays the pairs `stride` bits apart. Even
/// positions end up in the low half of the word, and odd ones in the high half.
#[inline(always)]
fn join([a, b, c, d]: [u32; 4], first: u32, bits: u32, stride: u32) -> u32 {
    let part = |pair: u32| pair >> first & mask(bits);
    part(a) | part(b) << stride | part(c) << (2 * stride) | part(d) << (3 * stride)
}

/// The inverse of [`join`].
#[inline(always)]
fn split(word: u32, first: u32, bits: u32, stride: u32) -> [u32; 4] {
    let pair = |i: u32| (word >> (i * stride) & mask(bits)) << first;
    [pair(0), pair(1), pair(2), pair(3)]
}

/// As [`join`], but with the parts in the order of their positions, in the low `8 * bits` bits.
#[inline(always)]
fn interleave(pairs: [u32; 4], first: u32, bits: u32) -> u32 {
    let word = join(pairs, first, bits, 2 * bits);
    word | word >> (16 - bits)
}

/// The inverse of [`interleave`].
#[inline(always)]
fn deinterleave(parts: u32, first: u32, bits: u32) -> [u32; 4] {
    split(parts | parts >> bits << 16, first, bits, 2 * bits)
}

impl Tile for InGlobal<'_> {
    #[inline(always)]
    unsafe fn get<T: Bits>(self, offset: u32) -> T {
        // SAFETY: the caller vouches for the bytes, and they are aligned.
        unsafe { self.0.load(self.1.at(offset.into()).cast()) }
    }

    #[inline(always)]
    unsafe fn put<T: Bits>(self, offset: u32, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.store(self.1.at(offset.into()).cast(), value) }
    }
}

impl Tile for Unaligned<'_> {
    #[inline(always)]
    unsafe fn get<T: Bits>(self, offset: u32) -> T {
        let start = self.1.at(offset.into());
        // SAFETY: the caller vouches for the bytes.
        T::from_pack(unsafe { crate::span::load_bytes(self.0, start, size_of::<T>() as u32) })
    }

    #[inline(always)]
    unsafe fn put<T: Bits>(self, offset: u32, value: T) {
        let start = self.1.at(offset.into());
        // SAFETY: as in `get`.
        unsafe { crate::span::store_bytes(self.0, start, size_of::<T>() as u32, value.into_pack()) }
    }
}

impl Tile for InShared<'_> {
    #[inline(always)]
    unsafe fn get<T: Bits>(self, offset: u32) -> T {
        // SAFETY: the caller vouches for the bytes, and they are aligned.
        unsafe { self.0.load_shared(Shared::new(self.1.offset_bytes() + offset)) }
    }

    #[inline(always)]
    unsafe fn put<T: Bits>(self, offset: u32, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.store_shared(Shared::new(self.1.offset_bytes() + offset), value) }
    }
}
