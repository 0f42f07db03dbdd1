//! The running sum over a block.

use crate::unroll::{strided, unroll};
use crate::{Shared, Thread, warp};

/// The sum of the values of the threads before this one, and that of all.
///
/// # Safety
/// Every thread of a block of whole warps makes this call. It takes the start of shared memory.
#[inline(always)]
pub(super) unsafe fn scan(t: Thread<'_>, value: u64) -> (u64, u64) {
    let (totals, mut sum) = (Shared::<u64>::new(0), value);
    // SAFETY: the caller brings the block.
    unsafe {
        unroll!(step < 5 => {
            let from = t.lane().wrapping_sub(1 << step);
            let word = |shift: u32| u64::from(t.shuffle(u32::MAX, (sum >> shift) as u32, from)) << shift;
            let earlier = word(0) | word(32);
            sum += if from < warp::SIZE { earlier } else { 0 };
        });
        if t.lane() == warp::SIZE - 1 {
            t.store_shared(totals.at(t.warp()), sum);
        }
        t.barrier();
        let (mut before, mut all) = (sum - value, 0);
        for warp in strided(0, t.block_size() / warp::SIZE, 1) {
            let total = t.load_shared(totals.at(warp));
            before += if warp < t.warp() { total } else { 0 };
            all += total;
        }
        // Keeps the next scan's totals off these.
        t.barrier();
        (before, all)
    }
}
