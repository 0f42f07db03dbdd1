//! The launches around a step that another library takes between machines.
//!
//! That library knows nothing of our failures or deadlines, and sends whatever it holds once it is
//! broken off. So after the data each rank writes a *report*, the library takes the maximum of
//! those, and the last launch reads that. The first and the last count in a word that the host
//! watches, which is odd while the step runs.

use crate::protocol::device_comm::DeviceComm;
use crate::protocol::wait::{ELSEWHERE, MISMATCH_ELSEWHERE, give_up};
use crate::{Global, Kernel, Thread};

/// The words of a report: 1 + a rank that has given up or else 0, the call with its rank in the low
/// half, and the complement of that. The maxima so name a rank with the greatest call, and one with
/// the least.
pub const REPORT_WORDS: usize = 3;

/// A launch of one thread is sound if `comm` describes a live communicator and the rest is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub report: Global<u64>,
    /// Where to put 1 + a rank whose call differs, or 0 if none does. The machine's other ranks
    /// must hear of it before this one gives up. If this is 0, the rank gives up at once.
    pub remote: Global<u32>,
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
            let call = u64::from(call) << 32 | u64::from(args.rank);
            t.store(args.report, failed.into());
            t.store(args.report.at(1), call);
            t.store(args.report.at(2), !call);
        }
    }
}

impl Kernel for Leave {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let (failed, own) =
                (t.load(args.report) as u32, args.call.wrapping_add(t.load(args.count)));
            let (greatest, least) = (t.load(args.report.at(1)), !t.load(args.report.at(2)));
            let other = if (greatest >> 32) as u32 != own { greatest } else { least };
            let differing =
                if (other >> 32) as u32 != own { 1 + u32::from(other as u16) } else { 0 };
            if !args.remote.is_null() {
                t.store(args.remote, differing);
            }
            // The host sets the status before it breaks a step off.
            let status = t.load_relaxed(args.comm.status);
            if status != 0 {
                give_up(t, &args.comm, status - 1);
            } else if failed != 0 {
                give_up(t, &args.comm, ELSEWHERE + failed - 1);
            } else if (differing != 0) & args.remote.is_null() {
                give_up(t, &args.comm, MISMATCH_ELSEWHERE + differing - 1);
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
