//! Reductions over one warp.
//!
//! A block's last warp may have fewer than 32 lanes; only the lanes that exist count. Values are
//! combined in a tree that depends on the number of lanes alone, so results repeat bit for bit.

use crate::op::Operator;
use crate::unroll::unroll;
use crate::{Bits, Pack, Thread};

/// The number of lanes in a full warp.
pub const SIZE: u32 = crate::arch::WARP_SIZE;

/// Combines the values of all lanes. Lane 0 gets the result, and the others an unspecified value.
///
/// # Safety
/// Every thread of the warp makes this call.
#[inline(always)]
pub unsafe fn reduce<T: Bits>(t: Thread<'_>, value: T, op: impl Operator<T>) -> T {
    // SAFETY: the caller brings the whole warp.
    unsafe { reduce_first(t, value, op, lanes(t)) }
}

/// Combines the values of all lanes, and gives every lane the same bits.
///
/// # Safety
/// Every thread of the warp makes this call.
#[inline(always)]
pub unsafe fn all_reduce<T: Bits>(t: Thread<'_>, value: T, op: impl Operator<T>) -> T {
    // SAFETY: the caller brings the whole warp, which is the lanes of the mask.
    unsafe { by_words(reduce(t, value, op), |word| t.shuffle(mask(t), word, 0)) }
}

/// [`reduce`] over the values of the first `count` lanes. Every lane still takes part.
#[inline(always)]
pub(crate) unsafe fn reduce_first<T: Bits>(
    t: Thread<'_>,
    mut value: T,
    op: impl Operator<T>,
    count: u32,
) -> T {
    unroll!(step < 5 => {
        let flip = (SIZE / 2) >> step;
        // SAFETY: the caller brings the whole warp, which is the lanes of the mask.
        let other = by_words(value, |word| unsafe { t.shuffle_xor(mask(t), word, flip) });
        // Lane 0's tree reaches a lane only through lower ones, so it loses nothing here.
        if t.lane() ^ flip < count {
            value = op.apply(value, other);
        }
    });
    value
}

#[inline(always)]
fn lanes(t: Thread<'_>) -> u32 {
    (t.block_size() - t.warp() * SIZE).min(SIZE)
}

#[inline(always)]
fn mask(t: Thread<'_>) -> u32 {
    u32::MAX >> (SIZE - lanes(t))
}

/// Passes each 32-bit word of `value` through `exchange`.
#[inline(always)]
fn by_words<T: Bits>(value: T, exchange: impl Fn(u32) -> u32) -> T {
    let Pack(mut words) = value.into_pack();
    unroll!(i < size_of::<T>().div_ceil(4) => {
        words[i % 4] = exchange(words[i % 4]);
    });
    T::from_pack(Pack(words))
}
