//! The floating-point types of a buffer, which a kernel widens to `f32` in order to compute.

use super::float::FloatType;
use super::fp8::Fp8;
use crate::memory::sealed::InPack;
use crate::unroll::unroll;
use crate::{Bits, Pack};

/// `f32`, [`F16`], [`Bf16`], [`F8E4M3`] or [`F8E5M2`].
pub trait Float: Bits {
    /// Converts exactly.
    #[inline(always)]
    fn widen(self) -> f32 {
        Self::widen_eight([self.into_pack(), Pack::ZERO])[0]
    }

    /// Rounds to nearest with ties to even. Subnormals and signed zeros are kept, and a NaN stays one. What is too
    /// large becomes infinite, or in FP8 the largest finite value.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_pack(Self::narrow_eight([value; 8])[0])
    }

    /// From as many of the low bytes as eight values take.
    #[doc(hidden)]
    fn widen_eight(packs: [Pack; 2]) -> [f32; 8];

    #[doc(hidden)]
    fn narrow_eight(values: [f32; 8]) -> [Pack; 2];
}

/// The types that an [all-reduce](crate::all_reduce) and the [codecs](crate::tiles) take: `f32`, [`F16`] and
/// [`Bf16`].
pub trait Summable: Float {
    #[doc(hidden)]
    const DTYPE: FloatType;
}

macro_rules! stored_as {
    ($($(#[$doc:meta])* $name:ident($bits:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub $bits);

        impl Bits for $name {}

        impl InPack for $name {
            #[inline(always)]
            fn into_pack(self) -> Pack {
                self.0.into_pack()
            }

            #[inline(always)]
            fn from_pack(pack: Pack) -> Self {
                Self(<$bits>::from_pack(pack))
            }
        }
    )*};
}

stored_as! {
    /// The bits of an `f16`.
    F16(u16);
    /// The bits of a `bf16`.
    Bf16(u16);
    /// The bits of an FP8 value with four bits of exponent and no infinity, up to 448.
    F8E4M3(u8);
    /// The bits of an FP8 value with five bits of exponent, up to 57,344.
    F8E5M2(u8);
}

impl Float for f32 {
    #[inline(always)]
    fn widen_eight(packs: [Pack; 2]) -> [f32; 8] {
        FloatType::join(packs)
    }

    #[inline(always)]
    fn narrow_eight(values: [f32; 8]) -> [Pack; 2] {
        FloatType::halve(values)
    }
}

impl Summable for f32 {
    const DTYPE: FloatType = FloatType::F32;
}

macro_rules! halves {
    ($($name:ident),*) => {$(
        impl Float for $name {
            #[inline(always)]
            fn widen_eight([pack, _]: [Pack; 2]) -> [f32; 8] {
                FloatType::$name.widen(pack)
            }

            #[inline(always)]
            fn narrow_eight(values: [f32; 8]) -> [Pack; 2] {
                [FloatType::$name.narrow(values), Pack::ZERO]
            }
        }

        impl $name {
            /// Widens the eight values of a pack.
            #[inline(always)]
            pub fn widen_pack(pack: Pack) -> [f32; 8] {
                FloatType::$name.widen(pack)
            }
        }

        impl Summable for $name {
            const DTYPE: FloatType = FloatType::$name;
        }
    )*};
}

halves!(F16, Bf16);

macro_rules! bytes {
    ($($name:ident: $layout:expr),*) => {$(
        impl Float for $name {
            #[inline(always)]
            fn widen_eight([Pack(words), _]: [Pack; 2]) -> [f32; 8] {
                let mut values = [0.0; 8];
                unroll!(i < 8 => { values[i] = $layout.widen(words[i / 4] >> (i % 4 * 8)) });
                values
            }

            #[inline(always)]
            fn narrow_eight(values: [f32; 8]) -> [Pack; 2] {
                let mut words = [0; 4];
                unroll!(i < 8 => { words[i / 4] |= $layout.narrow(values[i]) << (i % 4 * 8) });
                [Pack(words), Pack::ZERO]
            }
        }
    )*};
}

bytes!(F8E4M3: Fp8::E4M3, F8E5M2: Fp8::E5M2);
