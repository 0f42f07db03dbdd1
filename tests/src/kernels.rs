//! Loading and launching the tests' own kernels.

use std::time::Duration;

use rankfold::{Function, Ptx, Queue, Shape};
use rankfold_kernels::Global;
use rankfold_test_kernels::delay::{self, LateCopy};

macro_rules! module {
    ($name:literal) => {
        Ptx::new(&[
            (80, include_str!(concat!("../kernels/ptx/sm_80/", $name, ".ptx"))),
            (90, include_str!(concat!("../kernels/ptx/sm_90/", $name, ".ptx"))),
        ])
    };
}

/// The module of the reductions.
pub static REDUCE: Ptx = module!("reduce");
/// The module of what else a kernel's author builds on.
pub static BUILDING_BLOCKS: Ptx = module!("building_blocks");
/// The module of everything else.
pub static SUPPORT: Ptx = module!("support");

/// Makes one queue late.
pub struct Staller {
    queue: Queue,
    function: Function<delay::Args>,
}

impl Staller {
    /// Loads the kernel, so no collective may be pending.
    pub fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), function: queue.device().load::<LateCopy>(SUPPORT).unwrap() }
    }

    /// Enqueues a kernel that takes this long.
    pub fn stall(&self, delay: Duration) {
        // SAFETY: nothing is copied.
        unsafe { self.stall_then_copy(delay, 0, 0, 0) }
    }

    /// Waits for a short stall, during which all other queues get as far as they can.
    pub fn let_others_run(&self) {
        self.stall(Duration::from_millis(1));
        self.queue.synchronize().unwrap();
    }

    /// Enqueues a kernel that admits the next launch, stalls, and then copies `bytes`.
    ///
    /// # Safety
    /// Both ranges belong to this queue.
    pub unsafe fn stall_then_copy(&self, delay: Duration, from: u64, to: u64, bytes: usize) {
        let args = delay::Args {
            from: Global::new(from),
            to: Global::new(to),
            len: bytes as u64 / 2,
            delay_ns: delay.as_nanos() as u64,
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.queue.launch(&self.function, Shape::new(1, 32), &args).unwrap() }
    }
}
