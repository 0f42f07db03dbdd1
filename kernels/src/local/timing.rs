//! The two kernels that a benchmark needs beside the one it times.

use crate::{Global, Kernel, Thread};

/// Does nothing: the cost of a launch.
pub struct Empty;

impl Kernel for Empty {
    type Args = u32;

    unsafe fn run(t: Thread<'_>, _: &u32) {
        t.wait_for_previous_launch();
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
