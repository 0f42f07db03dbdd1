//! The launches around a step that another library takes between machines.
//!
//! That library knows nothing of our failures or deadlines, and sends whatever it holds once it is
//! broken off. So after the data each rank writes a *report*, the library takes the maximum of
//! those, and the last launch reads that. The first and the last count in a word that the host
//! watches, which is odd while the step runs.

use crate::protocol::device_comm::DeviceComm;
use crate::protocol::wait::{ELSEWHERE, MISMATCH_ELSEWHERE, give_up};
use crate::{Global, Kernel, Pack, Thread};

/// A launch of one thread is sound if `comm` describes a live communicator and the rest is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    /// 1 + a rank that has given up or else 0, the call plus the count, its complement, and a spare
    /// word.
    pub report: Global<Pack>,
    /// The same count in device memory, and in host memory.
    pub count: Global<u32>,
    pub watched_count: Global<u32>,
    /// In the whole world.
    pub rank: u32,
    pub call: u32,
}

pub struct Enter;

pub struct Report;

pub struct Leave;

impl Kernel for Enter {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe { args.count(t) }
    }
}

impl Kernel for Report {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let failed = if t.load_relaxed(args.comm.status) != 0 { 1 + args.rank } else { 0 };
            // With the count, a report that is left over from an earlier step does not agree.
            let call = args.call.wrapping_add(t.load(args.count));
            t.store(args.report, Pack([failed, call, !call, 0]));
        }
    }
}

impl Kernel for Leave {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let Pack([failed, greatest, least_complement, _]) = t.load(args.report);
            // The host sets the status before it breaks a step off.
            let status = t.load_relaxed(args.comm.status);
            if status != 0 {
                give_up(t, &args.comm, status - 1);
            } else if failed != 0 {
                give_up(t, &args.comm, ELSEWHERE + failed - 1);
            } else if greatest != !least_complement {
                give_up(t, &args.comm, MISMATCH_ELSEWHERE);
            }
            args.count(t);
        }
    }
}

impl Args {
    #[inline(always)]
    unsafe fn count(&self, t: Thread<'_>) {
        // SAFETY: the caller's launch meets the conditions.
        unsafe { t.store_relaxed(self.watched_count, t.fetch_add(self.count, 1).wrapping_add(1)) }
    }
}
