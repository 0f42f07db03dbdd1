//! The broadcast of a small message through the [Lamport buffers](crate::protocol::lamport).
//!
//! Only the root sends data, in one round, with a slot for each [escaped](crate::protocol::escape)
//! pack. The round hears from the other ranks by their [signatures](crate::protocol::signature).

use crate::protocol::device_comm::DeviceComm;
use crate::protocol::escape::is_escaped;
use crate::protocol::lamport::Lamport;
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::span::Span;
use crate::unroll::strided;
use crate::{Kernel, Pack, Thread};

/// A launch is sound if `comm` describes a live communicator, the spans are live, equally long and
/// either the same or disjoint, they fit half a Lamport buffer, and the blocks are whole warps. It
/// compares signatures, or follows a barrier. Addresses and sizes may be odd, but an `EXACT` kernel
/// needs `N` ranks and whole spans.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Span,
    pub output: Span,
    pub root: u32,
}

pub struct Broadcast<const N: usize, const EXACT: bool>;

impl<const N: usize, const EXACT: bool> Kernel for Broadcast<N, EXACT> {
    type Args = Args;

    launch::run_fn!(EXACT, |t, args| Self::data(t, args));
}

impl<const N: usize, const EXACT: bool> Broadcast<N, EXACT> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, output, root } = *args;
        let (first, threads) =
            (t.block() * t.block_size() + t.index(), t.grid_size() * t.block_size());
        // SAFETY: the conditions of `Args` cover the spans and the slots, each of which is one
        // thread's.
        unsafe {
            let load = |slot: u32| {
                input.window(slot.into()).only_if(comm.rank == root).load_bits::<EXACT>(t)
            };
            let phase = Phase::read(t, comm, input.bytes as u32 ^ root);
            let mut ahead = load(first);
            let mut lamport = Lamport::<N, EXACT>::open(t, comm, phase);
            let receives = lamport.skipped_rank(false) != root;
            for slot in strided(first, input.bytes.div_ceil(Pack::BYTES) as u32, threads) {
                let mut pack = ahead;
                if comm.rank == root {
                    ahead = load(slot + threads);
                    lamport.broadcast_bits(slot, pack);
                }
                if receives {
                    pack = lamport.take_one(slot, root);
                }
                let output = output.window(slot.into()).only_if(lamport.takes_part());
                output.store_bits::<EXACT>(t, pack);
                if receives & is_escaped(pack) {
                    core::hint::cold_path();
                    lamport.unescape(slot, root, output);
                }
            }
            lamport.has_expired()
        }
    }
}
