//! The check that all ranks are about to make the same call.
//!
//! It is a one-shot of one column through the [Lamport buffers](crate::protocol::lamport), whatever
//! the call is.

use crate::protocol::device_comm::DeviceComm;
use crate::protocol::lamport::{Lamport, Payload};
use crate::protocol::phase::PhaseRead;
use crate::protocol::wait::{MISMATCH, give_up};
use crate::unroll::unroll;
use crate::{Kernel, Pack, Thread};

const BATCH: usize = 4;

/// A launch is sound if `comm` describes a live communicator, and it is one warp with the phase's
/// shared memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    /// No word is the sentinel.
    pub call: Pack,
}

/// Gives up unless every rank has the same `call`. So the launch after it sends nothing.
pub struct Agree;

impl Kernel for Agree {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, &Args { ref comm, call }: &Args) {
        let own = Payload::new(call);
        // SAFETY: every Lamport buffer holds a column, and only thread 0 has it.
        unsafe {
            let phase = PhaseRead::start(t, comm, true, 0);
            let mut lamport = Lamport::<BATCH, false>::open(t, comm, phase);
            lamport.has_column = t.index() == 0;
            lamport.broadcast(lamport.slot(0, comm.rank), own, lamport.skipped_rank());
            for first in lamport.ranks.batches() {
                let calls =
                    lamport.take_batch(lamport.slot(0, 0), first, own, lamport.skipped_rank());
                unroll!(k < BATCH => {
                    let mut differences = 0;
                    unroll!(i < 4 => { differences |= calls[k].0[i] ^ call.0[i] });
                    if lamport.takes_part() & (differences != 0) {
                        give_up(t, comm, MISMATCH + first + k as u32);
                    }
                });
            }
        }
    }
}
