//! The all-gather of small parts through the [Lamport buffers](crate::protocol::lamport).
//!
//! It is a one-shot whose column is one pack of each part, so every column hears from every rank.
//! Its packs are [escaped](crate::protocol::escape).

use crate::family::registers;
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::escape::is_escaped;
use crate::protocol::lamport::{Lamport, Payload};
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Thread};

/// A launch is sound if `comm` describes a live communicator, the input is live, the output has a
/// part of that size for each rank, the input is this rank's part or is disjoint, a chunk fits half
/// a Lamport buffer, and every block is whole warps and has a column. Addresses and sizes may be
/// odd, but an `EXACT` kernel needs `N` ranks and whole spans.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Span,
    pub output: Global<u8>,
    pub chunks: Chunks,
}

pub struct AllGather<const N: usize, const EXACT: bool>;

impl<const N: usize, const EXACT: bool> Kernel for AllGather<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, [64, 64, 96]);

    launch::run_fn!(EXACT, |t, args| Self::data(t, args));
}

impl<const N: usize, const EXACT: bool> AllGather<N, EXACT> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, output, chunks } = *args;
        let part =
            |rank: u32| Span { start: output.at(u64::from(rank) * input.bytes).cast(), ..input };
        // SAFETY: the conditions of `Args` cover the buffers and the slots. Each column of a chunk
        // is one thread's on every rank, and a block's threads take the same steps.
        unsafe {
            let load = |at: Cursor| {
                let column = input.window(at.in_message()).only_if(at.has_unit(chunks));
                column.load_bits::<EXACT>(t)
            };
            let phase = Phase::read(t, comm, input.bytes as u32 ^ chunks.each);
            let mut at = Cursor::by_thread(t);
            let mut pack = load(at);
            let mut lamport = Lamport::<N, EXACT>::open(t, comm, phase);
            loop {
                let (column, next, own) = (at.in_chunk(), at.next(chunks), pack);
                lamport.has_column = at.has_unit(chunks);
                lamport.broadcast_bits(lamport.slot(column, comm.rank), own);
                pack = load(next);
                let (skipped, first_slot) = (lamport.skipped_rank(false), lamport.slot(column, 0));
                for first in lamport.ranks.batches() {
                    let packs = lamport.take_batch(first_slot, first, Payload::new(own), skipped);
                    let mut escaped = 0u32;
                    unroll!(k < N => {
                        let rank = first + k as u32;
                        if (rank < lamport.ranks.world()) & lamport.takes_part() {
                            let pack = if rank == skipped { own } else { packs[k] };
                            part(rank).window(at.in_message()).store_bits::<EXACT>(t, pack);
                            escaped |= u32::from(is_escaped(pack) & (rank != skipped)) << k;
                        }
                    });
                    while escaped != 0 {
                        core::hint::cold_path();
                        let rank = first + escaped.trailing_zeros();
                        let output = part(rank).window(at.in_message());
                        lamport.unescape(lamport.slot(column, rank), rank, output);
                        escaped &= escaped - 1;
                    }
                }
                if next.is_past_end(chunks) {
                    lamport.admit_next_launch();
                    return lamport.has_expired();
                }
                if next.starts_chunk(at) {
                    lamport.next_round();
                }
                at = next;
            }
        }
    }
}
