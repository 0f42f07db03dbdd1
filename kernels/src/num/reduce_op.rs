//! Combining the values of all ranks, with an operator that is chosen at run time.

use crate::Pack;
use crate::arch::target;
use crate::float::{FloatType, Values, with_dtype};
use crate::unroll::unroll;

/// An operator. Values are combined in `f32`, in the order in which they are taken.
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
        if self.adds() {
            with_dtype!(dtype, |dtype| unroll!(k < N => {
                if (k as u32) < count {
                    dtype.accumulate(folded, packs[k]);
                }
            }));
        } else {
            unroll!(k < N => {
                if (k as u32) < count {
                    self.take_other(folded, dtype.widen(packs[k]));
                }
            });
        }
    }

    /// The result for `world` ranks, before it is rounded to the element type.
    #[inline(always)]
    pub fn finish(self, mut folded: Values, world: u32) -> Values {
        if self == Self::Average {
            unroll!(j < 8 => { folded[j] /= world as f32 });
        }
        folded
    }

    #[inline(always)]
    fn adds(self) -> bool {
        matches!(self, Self::Sum | Self::Average)
    }

    #[inline(always)]
    fn take_other(self, folded: &mut Values, values: Values) {
        match self {
            Self::Min => unroll!(j < 8 => { folded[j] = target::min(folded[j], values[j]) }),
            Self::Max => unroll!(j < 8 => { folded[j] = target::max(folded[j], values[j]) }),
            _ => unroll!(j < 8 => { folded[j] *= values[j] }),
        }
    }
}
