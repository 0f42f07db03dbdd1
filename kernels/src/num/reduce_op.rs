//! Combining the values of all ranks, with an operator that is chosen at run time.

use crate::Pack;
use crate::arch::target;
use crate::float::{FloatType, Values, with_dtype};
use crate::unroll::unroll;

/// An average sums 16-bit values at this scale. That is exact in `f32`, even for their subnormals,
/// and lets 65,536 of the largest add up.
const HALF_SCALE: f32 = 1.0 / (1 << 16) as f32;

/// An average sums `f32` values as they are, and at this scale in the four spare places of the
/// [`Values`]. Those serve where the first sum overflows.
const SPARE_SCALE: f32 = 1.0 / (1 << 25) as f32;

/// An operator. Values are combined in `f32`, in the order in which they are taken. An average of
/// up to 65,536 finite values is finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ReduceOp {
    Sum,
    Average,
    Product,
    Min,
    Max,
}

impl ReduceOp {
    /// Values that change nothing they are combined with, not even the sign of a zero.
    #[inline(always)]
    pub fn start(self) -> Values {
        let infinity = if self == Self::Min { f32::INFINITY } else { f32::NEG_INFINITY };
        let other = if self == Self::Product { 1.0 } else { infinity };
        [if self.adds() { -0.0 } else { other }; 8]
    }

    /// Combines `folded` with the first `count` of `packs`, or with all if there are fewer.
    #[inline(always)]
    pub fn take<const N: usize>(
        self,
        folded: &mut Values,
        dtype: FloatType,
        packs: [Pack; N],
        count: u32,
    ) {
        if self == Self::Sum {
            with_dtype!(dtype, |dtype| unroll!(k < N => {
                if (k as u32) < count {
                    dtype.accumulate(folded, packs[k]);
                }
            }));
        } else {
            unroll!(k < N => {
                if (k as u32) < count {
                    self.take_other(folded, dtype, packs[k], 1.0);
                }
            });
        }
    }

    /// The rounded result for the packs of all ranks.
    #[inline(always)]
    pub fn fold<const N: usize>(self, dtype: FloatType, packs: [Pack; N]) -> Pack {
        let mut folded = self.start();
        self.take(&mut folded, dtype, packs, N as u32);
        dtype.narrow(self.finish(folded, dtype, N as u32))
    }

    /// [`take`](Self::take) for one pack, which in an average counts `weight` times.
    #[inline(always)]
    pub fn take_weighted(self, folded: &mut Values, dtype: FloatType, pack: Pack, weight: f32) {
        if self == Self::Sum {
            self.take(folded, dtype, [pack], 1);
        } else {
            self.take_other(folded, dtype, pack, weight);
        }
    }

    /// The scale at which a caller that adds 16-bit values by itself must do so.
    #[inline(always)]
    pub fn scale_of_halves(self) -> f32 {
        if self == Self::Average { HALF_SCALE } else { 1.0 }
    }

    /// The result for `count` inputs, before it is rounded to the element type.
    #[inline(always)]
    pub fn finish(self, mut folded: Values, dtype: FloatType, count: u32) -> Values {
        if self == Self::Average {
            let is_f32 = dtype == FloatType::F32;
            // A power of two has an exact reciprocal, which gives a division's bits much sooner.
            let divide = |sum: f32, scale: f32, inverse: f32| match count.is_power_of_two() {
                true => sum * (f32::from_bits((127 - count.trailing_zeros()) << 23) * inverse),
                false => sum / (count as f32 * scale),
            };
            let (half, spare) = ((HALF_SCALE, 1.0 / HALF_SCALE), (SPARE_SCALE, 1.0 / SPARE_SCALE));
            unroll!(j < 4 => {
                let overflowed = is_f32 & !folded[j].is_finite();
                let sum = if overflowed { folded[j + 4] } else { folded[j] };
                let (scale, inverse) = if overflowed { spare } else if is_f32 { (1.0, 1.0) } else { half };
                let mean = divide(sum, scale, inverse);
                // The sum's roundings could carry a mean of the largest values past them.
                folded[j] = if sum.is_finite() { mean.clamp(f32::MIN, f32::MAX) } else { mean };
                folded[j + 4] = divide(folded[j + 4], half.0, half.1);
            });
        }
        folded
    }

    #[inline(always)]
    fn adds(self) -> bool {
        matches!(self, Self::Sum | Self::Average)
    }

    #[inline(always)]
    fn take_other(self, folded: &mut Values, dtype: FloatType, pack: Pack, weight: f32) {
        let values = dtype.widen(pack);
        match self {
            Self::Average => {
                let is_f32 = dtype == FloatType::F32;
                let (low, high) =
                    if is_f32 { (1.0, SPARE_SCALE) } else { (HALF_SCALE, HALF_SCALE) };
                unroll!(j < 4 => {
                    let second = if is_f32 { values[j] } else { values[j + 4] };
                    folded[j] = target::fma(values[j], weight * low, folded[j]);
                    folded[j + 4] = target::fma(second, weight * high, folded[j + 4]);
                });
            }
            Self::Min => unroll!(j < 8 => { folded[j] = target::min(folded[j], values[j]) }),
            Self::Max => unroll!(j < 8 => { folded[j] = target::max(folded[j], values[j]) }),
            _ => unroll!(j < 8 => { folded[j] *= values[j] }),
        }
    }
}
