//! The kernels that a benchmark needs beside the one it times.

use crate::span::Span;
use crate::unroll::strided;
use crate::{Global, Kernel, Pack, Thread};

/// Does nothing: the cost of a launch.
pub struct Empty;

impl Kernel for Empty {
    type Args = u32;

    unsafe fn run(t: Thread<'_>, _: &u32) {
        t.wait_for_previous_launch();
    }
}

/// Loads every pack of a span and stores it again, in the place of the GEMM that writes a call's
/// input. A launch is sound if the span is live and whole, and has under 2³¹ packs.
pub struct Producer;

impl Kernel for Producer {
    type Args = Span;

    unsafe fn run(t: Thread<'_>, span: &Span) {
        let (first, threads) =
            (t.block() * t.block_size() + t.index(), t.grid_size() * t.block_size());
        for pack in strided(first, (span.bytes / Pack::BYTES) as u32, threads) {
            let place = span.start.at(pack.into());
            // SAFETY: the pack lies in the span, and is this thread's alone.
            unsafe { t.store(place, t.load(place)) };
        }
    }
}

/// Holds a queue until the host raises a word to `open_at`, or for `patience_ns` at most. So
/// the time that the host takes to fill the other queues is not measured, or a rank comes late.
pub struct Gate;

/// A launch is sound if `word` is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GateArgs {
    pub word: Global<u32>,
    pub patience_ns: u64,
    pub open_at: u32,
}

impl Kernel for Gate {
    type Args = GateArgs;

    unsafe fn run(t: Thread<'_>, args: &GateArgs) {
        let until_ns = t.clock_ns() + args.patience_ns;
        // SAFETY: the word is live.
        while unsafe { t.load_relaxed(args.word) } < args.open_at && t.clock_ns() < until_ns {
            t.idle(until_ns);
        }
    }
}
