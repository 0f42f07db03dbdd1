//! The floating-point types that kernels compute on, and the conversion of a pack of them to and
//! from `f32`.

use crate::Pack;
use crate::arch::target;

/// The type of a message's elements.
///
/// It is a run-time argument: moving packs is the same for every type, and a branch that the whole
/// grid takes the same way costs less than three times the code to load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

/// The elements of one pack as `f32`. A pack of `f32` fills the first four and leaves zeros.
pub type Values = [f32; 8];

/// Evaluates `$body` with `$known` bound to the value of `$dtype` as a constant, so that the
/// conversions inside cost one branch in all.
macro_rules! with_dtype {
    ($dtype:expr, |$known:ident| $body:expr) => {
        match $dtype {
            $crate::float::FloatType::Bf16 => {
                let $known = $crate::float::FloatType::Bf16;
                $body
            }
            $crate::float::FloatType::F16 => {
                let $known = $crate::float::FloatType::F16;
                $body
            }
            $crate::float::FloatType::F32 => {
                let $known = $crate::float::FloatType::F32;
                $body
            }
        }
    };
}

/// [`with_dtype`] for a type that is known only at run time. It tests bits, because `ptxas` would
/// turn the comparisons into a jump table, which each launch must fetch from memory.
macro_rules! branch_on_dtype {
    ($dtype:expr, |$known:ident| $body:expr) => {{
        let bits = $crate::arch::target::opaque($dtype as u32);
        if bits & $crate::float::FloatType::Bf16 as u32 != 0 {
            let $known = $crate::float::FloatType::Bf16;
            $body
        } else if bits & $crate::float::FloatType::F16 as u32 != 0 {
            let $known = $crate::float::FloatType::F16;
            $body
        } else {
            let $known = $crate::float::FloatType::F32;
            $body
        }
    }};
}

pub(crate) use {branch_on_dtype, with_dtype};

// The vec8 accesses, the training kernels' fragments and the codecs take any type but `f32` for one
// of 16 bits. This match stops compiling when a type is added, so that they are not forgotten.
const _: fn(FloatType) = |dtype| match dtype {
    FloatType::F32 | FloatType::F16 | FloatType::Bf16 => {}
};

impl FloatType {
    /// The number of elements in a pack.
    #[inline(always)]
    pub const fn per_pack(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 8,
        }
    }

    /// The size of an element.
    pub const fn bytes(self) -> usize {
        Pack::BYTES as usize / self.per_pack()
    }

    /// Converts exactly.
    #[inline(always)]
    pub fn widen(self, Pack([a, b, c, d]): Pack) -> Values {
        let float = f32::from_bits;
        let [[v0, v1], [v2, v3], [v4, v5], [v6, v7]] = match self {
            Self::F32 => [[float(a), float(b)], [float(c), float(d)], [0.0; 2], [0.0; 2]],
            Self::F16 => {
                let pair = target::widen_f16_pair;
                [pair(a), pair(b), pair(c), pair(d)]
            }
            Self::Bf16 => {
                let pair = |word: u32| [float(word << 16), float(word & 0xFFFF_0000)];
                [pair(a), pair(b), pair(c), pair(d)]
            }
        };
        [v0, v1, v2, v3, v4, v5, v6, v7]
    }

    /// Rounds to nearest with ties to even. Overflow gives infinity, subnormals and signed zeros
    /// are kept, and a NaN stays a NaN with an unspecified payload.
    #[inline(always)]
    pub fn narrow(self, [v0, v1, v2, v3, v4, v5, v6, v7]: Values) -> Pack {
        Pack(match self {
            Self::F32 => {
                let bits = target::result_bits;
                [bits(v0), bits(v1), bits(v2), bits(v3)]
            }
            Self::F16 => {
                let pair = target::narrow_f16_pair;
                [pair(v0, v1), pair(v2, v3), pair(v4, v5), pair(v6, v7)]
            }
            Self::Bf16 => {
                let pair = target::narrow_bf16_pair;
                [pair(v0, v1), pair(v2, v3), pair(v4, v5), pair(v6, v7)]
            }
        })
    }

    /// Eight `f32` from two packs.
    #[inline(always)]
    pub fn join([low, high]: [Pack; 2]) -> Values {
        let ([v0, v1, v2, v3, ..], [v4, v5, v6, v7, ..]) =
            (Self::F32.widen(low), Self::F32.widen(high));
        [v0, v1, v2, v3, v4, v5, v6, v7]
    }

    /// The inverse of [`join`](Self::join).
    #[inline(always)]
    pub fn halve(values: Values) -> [Pack; 2] {
        let [.., v4, v5, v6, v7] = values;
        [Self::F32.narrow(values), Self::F32.narrow([v4, v5, v6, v7, 0.0, 0.0, 0.0, 0.0])]
    }

    /// `a + b`, rounded to this type. Rounding to `f32` first would give the same, because that has over
    /// twice the digits of either 16-bit type.
    #[inline(always)]
    pub(crate) fn add_packs(self, Pack(mut a): Pack, Pack(b): Pack) -> Pack {
        crate::unroll::unroll!(i < 4 => {
            a[i] = match self {
                Self::F32 => target::result_bits(f32::from_bits(a[i]) + f32::from_bits(b[i])),
                Self::F16 => target::add_f16_pair(a[i], b[i]),
                Self::Bf16 => target::add_bf16_pair(a[i], b[i]),
            };
        });
        Pack(a)
    }

    /// Adds the elements of `pack` to `sums`, each with one rounding to `f32`.
    #[inline(always)]
    pub fn accumulate(self, sums: &mut Values, pack: Pack) {
        let values = self.widen(pack);
        crate::unroll::unroll!(i < 8 => {
            if i < self.per_pack() {
                sums[i] += values[i];
            }
        });
    }
}
