//! The end of a gradient exchange, which takes effect only if no call of it has failed.

use super::begin;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

/// The packs that a thread has in flight.
pub const BATCH: usize = 4;

/// A launch is sound if all that it names is live and disjoint, and `from` is as long as `to`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    /// 0, or what [`ReadFactor`](super::optimize::ReadFactor) gave. NaN stands for a failure.
    pub factor: Global<f32>,
    pub from: Span,
    pub to: Span,
    pub poisoned: Span,
}

/// Copies `from` to `to`, or else sets every bit of `poisoned` after a failure.
pub struct Commit;

impl Kernel for Commit {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let each = u64::from(BATCH as u32 * t.block_size());
        let mut first = u64::from(t.block()) * each + u64::from(t.index());
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let has_failed = !args.factor.is_null() && t.load(args.factor).is_nan();
            let to = if has_failed { args.poisoned } else { args.to };
            while first * Pack::BYTES < to.bytes {
                let (from, to) = (args.from.window(first), to.window(first));
                let mut packs = [Pack([u32::MAX; 4]); BATCH];
                if !has_failed {
                    unroll!(k < BATCH => { packs[k] = from.load::<false>(t, k as u32 * t.block_size()) });
                }
                unroll!(k < BATCH => { to.store::<false>(t, k as u32 * t.block_size(), packs[k]) });
                first += u64::from(t.grid_size()) * each;
            }
        }
    }
}
