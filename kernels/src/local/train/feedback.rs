//! Error feedback for the formats that the all-reduce applies itself.

use super::begin;
use crate::codec::{Format, TILE_LEN};
use crate::float::FloatType;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Kernel, Thread};

/// A launch is sound if the spans are live, disjoint, equally long and of `f32`, and it has a
/// block for each tile, with a thread for each vec8.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub values: Span,
    pub residual: Span,
    pub format: Format,
}

/// Adds the residual to the values, and replaces it by what encoding those will drop, wherever that
/// is finite.
pub struct Feedback;

impl Kernel for Feedback {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let first = u64::from(t.block()) * u64::from(TILE_LEN / 4);
        let (tile, kept) = (args.values.window(first), args.residual.window(first));
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let mut values = tile.load_vec8::<false>(t, FloatType::F32, t.index());
            let mut residual = kept.load_vec8::<false>(t, FloatType::F32, t.index());
            unroll!(j < 8 => { values[j] += residual[j] });
            let sent = args.format.decode(args.format.encode(t, values));
            unroll!(j < 8 => {
                let dropped = values[j] - sent[j];
                residual[j] = if dropped.is_finite() { dropped } else { residual[j] };
            });
            tile.store_vec8::<false>(t, FloatType::F32, t.index(), values);
            kept.store_vec8::<false>(t, FloatType::F32, t.index(), residual);
        }
    }
}
