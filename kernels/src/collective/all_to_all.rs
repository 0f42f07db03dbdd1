//! The all-to-all of small, equal parts through the [Lamport buffers](crate::protocol::lamport).
//!
//! A column is one pack of each part, so every column hears from every rank. Its packs are
//! [escaped](crate::protocol::escape). A thread reads all of a column before it writes any, so the
//! call can work in place.

use crate::family::registers;
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::lamport::Lamport;
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

/// A launch is sound if `comm` describes a live communicator, both buffers are live and either the
/// same or disjoint, a chunk fits half a Lamport buffer, and every block is whole warps and has a
/// column. Addresses and sizes may be odd, but an `EXACT` kernel needs `N` ranks and whole parts.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Global<u8>,
    pub output: Global<u8>,
    /// Each buffer has that many for each rank.
    pub part_bytes: u64,
    pub chunks: Chunks,
}

pub struct AllToAll<const N: usize, const EXACT: bool>;

impl<const N: usize, const EXACT: bool> Kernel for AllToAll<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, [64, 64, 96]);

    launch::run_fn!(EXACT, |t, args| Self::data(t, args));
}

impl<const N: usize, const EXACT: bool> AllToAll<N, EXACT> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, output, part_bytes, chunks } = *args;
        let ranks = Ranks::<N, EXACT>(comm);
        let pack_of = |buffer: Global<u8>, rank: u32, at: Cursor| {
            let start = buffer.at(u64::from(rank) * part_bytes).cast();
            Span { start, bytes: part_bytes }.window(at.in_message())
        };
        // SAFETY: the conditions of `Args` cover the buffers and the slots. Each column of a chunk
        // is one thread's on every rank, and a block's threads take the same steps.
        unsafe {
            let load = |at: Cursor, first: u32| {
                let mut packs = [Pack::ZERO; N];
                unroll!(k < N => {
                    let exists = at.has_unit(chunks) & (first + (k as u32) < ranks.world());
                    packs[k] = pack_of(input, ranks.after(first + k as u32), at).only_if(exists).load_bits::<EXACT>(t);
                });
                packs
            };
            let (phase, mut at) =
                (Phase::read(t, comm, part_bytes as u32 ^ chunks.each), Cursor::by_thread(t));
            let mut ahead = if EXACT { load(at, 0) } else { [Pack::ZERO; N] };
            let mut lamport = Lamport::<N, EXACT>::open(t, comm, phase);
            loop {
                let (column, next, mut own) = (at.in_chunk(), at.next(chunks), Pack::ZERO);
                lamport.has_column = at.has_unit(chunks);
                for first in ranks.batches() {
                    let packs = if EXACT { ahead } else { load(at, first) };
                    unroll!(k < N => {
                        if first + k as u32 == 0 {
                            own = packs[k];
                        } else if first + (k as u32) < ranks.world() {
                            lamport.send_bits((first, k), lamport.slot(column, comm.rank), packs[k]);
                        }
                    });
                }
                for first in ranks.batches() {
                    let packs = lamport.take_bits(column, first, own, comm.rank);
                    unroll!(k < N => {
                        let exists = lamport.takes_part() & (first + (k as u32) < ranks.world());
                        pack_of(output, first + k as u32, at).only_if(exists).store_bits::<EXACT>(t, packs[k]);
                    });
                }
                if next.is_past_end(chunks) {
                    lamport.admit_next_launch();
                    return lamport.has_expired();
                }
                if EXACT {
                    ahead = load(next, 0);
                }
                if next.starts_chunk(at) {
                    lamport.next_round();
                }
                at = next;
            }
        }
    }
}
