//! Copying bytes, and saying that they have arrived.

use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

/// The packs that a thread has in flight.
pub const BATCH: usize = 4;

/// A launch is sound if both spans are live and disjoint. Their addresses and sizes may be odd.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub from: Span,
    pub to: Span,
}

/// Fills `to` with the start of `from`, and with zeros past its end.
pub struct Fill;

impl Kernel for Fill {
    type Args = Args;
    const MAX_REGISTERS: u32 = 48;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, &Args { from, to }: &Args) {
        let each = u64::from(BATCH as u32 * t.block_size());
        let mut first = u64::from(t.block()) * each + u64::from(t.index());
        while first * Pack::BYTES < to.bytes {
            let (from, to) = (from.window(first), to.window(first));
            let mut packs = [Pack::ZERO; BATCH];
            // SAFETY: the spans are live.
            unsafe {
                unroll!(k < BATCH => { packs[k] = from.load_any(t, k as u32 * t.block_size()) });
                unroll!(k < BATCH => { to.store_any(t, k as u32 * t.block_size(), packs[k]) });
            }
            first += u64::from(t.grid_size()) * each;
        }
    }
}

/// A launch is sound if the flag is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SignalArgs {
    pub flag: Global<u32>,
    pub value: u32,
}

/// Sets a flag, for anyone who acquires it, after the stores of all earlier launches.
pub struct Signal;

impl Kernel for Signal {
    type Args = SignalArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &SignalArgs) {
        // SAFETY: the flag is live.
        unsafe { t.store_release(args.flag, args.value) }
    }
}
