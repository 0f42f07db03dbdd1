//! Loops that are certain to unroll, and those that are not meant to.

use crate::arch::target::{no_unroll, opaque};

/// Runs `$body` with `$k` = 0, 1, … below `$count`, a constant of at most 8.
///
/// An array stays in registers only while every index is a constant, and whether LLVM unrolls a
/// `for` loop depends on the size of its body.
macro_rules! unroll {
    ($k:ident < $count:expr => $body:block) => {{
        const { assert!($count <= 8) };
        $crate::unroll::unroll!(@steps $k, $count, $body, 0 1 2 3 4 5 6 7);
    }};
    (@steps $k:ident, $count:expr, $body:block, $($step:literal)*) => {$(
        if const { matches!(usize::checked_sub($count, $step), Some(1..)) } {
            // Even in a dead branch, an index past the end would not compile.
            let $k: usize = usize::wrapping_rem($step, $count);
            $body
        }
    )*};
}

pub(crate) use unroll;

/// `start`, `start + stride`, … below `end`. `step_by` would divide, and could panic.
#[inline(always)]
pub(crate) fn strided(mut start: u32, end: u32, stride: u32) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let current = start;
        start = start.wrapping_add(stride);
        (current < end).then_some(current)
    })
}

/// `start..end`, for a loop that neither LLVM nor `ptxas` is to unroll.
#[inline(always)]
pub(crate) fn rolled(mut start: u32, end: u32) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        no_unroll();
        let current = start;
        start = opaque(start + 1);
        (current < end).then_some(current)
    })
}
