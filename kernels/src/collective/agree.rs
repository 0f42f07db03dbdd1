//! A launch that is only its [signature block](crate::protocol::launch).
//!
//! It is the barrier and every empty call. Across machines it also begins and ends each call, and
//! on a shared GPU it comes before a wide launch.

use crate::protocol::device_comm::DeviceComm;
use crate::protocol::wait::give_up;
use crate::protocol::{launch, signature};
use crate::{Global, Kernel, Thread};

/// A launch is sound if it is one warp, `comm` describes a live communicator, and the call's
/// outputs and `remote` are live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    /// 0 on one machine. Otherwise see [`signature::exchange`].
    pub remote: Global<u32>,
}

pub struct Agree;

impl Kernel for Agree {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, &Args { ref comm, remote }: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let mut has_failed =
                signature::exchange::<2>(t, comm, (!remote.is_null()).then_some(remote), || ());
            // The host may have broken off a step between the machines before any launch saw that.
            let status = if comm.call.compares == 0 { t.load_relaxed(comm.status) } else { 0 };
            if status != 0 {
                give_up(t, comm, status - 1);
                has_failed = true;
            }
            launch::exit::<false>(t, comm, has_failed, || launch::poison_all(t, comm.call.outputs));
        }
    }
}
