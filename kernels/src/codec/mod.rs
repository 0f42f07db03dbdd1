//! The tile codecs, in format version 1.
//!
//! A *tile* is 2048 values, a *vec8* 8 of them, and a *run* 8 vec8s. The even positions of a run
//! share one scale, and the odd ones another: those are its two *groups*. On the GPU a thread holds
//! a vec8, so 8 neighbouring lanes hold a run.

mod arithmetic;
#[cfg(not(target_arch = "nvptx64"))]
mod cpu;
mod lanes;
pub mod layout;

use crate::float::FloatType;

/// The values in a tile.
pub const TILE_LEN: u32 = 2048;

/// The vec8s in a tile.
pub const TILE_VEC8S: u32 = TILE_LEN / 8;

/// The vec8s in a run.
pub(crate) const RUN_VEC8S: u32 = 8;

/// The bits of each code. It is a run-time argument, like [`FloatType`].
///
/// A full match on an enum would become a jump table with a trap in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Width(u32);

/// How values are coded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Format {
    pub width: Width,
    /// The type whose range the codes have. Scales are `f16` for `f16`, and `bf16` otherwise. With
    /// [`Width::HALF`] it is a 16-bit type.
    pub dtype: FloatType,
}

/// An encoded vec8.
#[derive(Clone, Copy, Default)]
pub struct Coded {
    /// Two codes in each word, with the even position's in the low half.
    pairs: [u32; 4],
    /// The scales of the run, in the same way.
    scales: u32,
}

impl Width {
    pub const Q3: Self = Self(3);
    pub const Q4: Self = Self(4);
    pub const Q6: Self = Self(6);
    pub const Q8: Self = Self(8);
    /// Each code is a 16-bit value itself, and there are no scales.
    pub const HALF: Self = Self(16);

    /// A multiple of 128.
    #[inline(always)]
    pub const fn tile_bytes(self) -> u32 {
        self.code_bytes() + if matches!(self, Self::HALF) { 0 } else { TILE_LEN / 16 }
    }

    /// The part of a tile that lies before its scales.
    #[inline(always)]
    const fn code_bytes(self) -> u32 {
        TILE_VEC8S * self.0
    }
}
