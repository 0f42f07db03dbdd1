//! The one-shot all-reduce of any [element type](crate::number), in which every bit pattern is data.
//!
//! It is the [all-gather](super::all_gather) through the Lamport buffers, with a fold in the place of
//! the stores.

use crate::number::{Folded, NumberType, take_first};
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::lamport::Lamport;
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::reduce_op::ReduceOp;
use crate::span::Span;
use crate::unroll::rolled;
use crate::{Kernel, Thread};

/// A launch is sound if `comm` describes a live communicator, the spans are live and either the same
/// or disjoint, a chunk fits half a Lamport buffer, and every block is whole warps and has a column.
/// The output is as long as the input, or is empty. Addresses and sizes may be odd.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Span,
    pub output: Span,
    pub chunks: Chunks,
    pub number: NumberType,
    pub op: ReduceOp,
}

pub struct AnyOneShot<const N: usize>;

impl<const N: usize> Kernel for AnyOneShot<N> {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    launch::run_fn!(false, |t, args| Self::data(t, args));
}

impl<const N: usize> AnyOneShot<N> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, output, chunks, number, op } = *args;
        // SAFETY: the conditions of `Args` cover the spans and the slots. Each column of a chunk is
        // one thread's on every rank, and a block's threads take the same steps.
        unsafe {
            let load = |at: Cursor| {
                input.window(at.in_message()).only_if(at.has_unit(chunks)).load_any(t, 0)
            };
            let (phase, mut at) =
                (Phase::read(t, comm, input.bytes as u32 ^ chunks.each), Cursor::by_thread(t));
            let mut own = load(at);
            let mut lamport = Lamport::<N, false>::open(t, comm, phase);
            loop {
                let (column, next, mut folded) =
                    (at.in_chunk(), at.next(chunks), Folded::default());
                lamport.has_column = at.has_unit(chunks);
                lamport.broadcast_bits(lamport.slot(column, comm.rank), own);
                for first in lamport.ranks.batches() {
                    let mut packs =
                        lamport.take_bits(column, first, own, lamport.skipped_rank(false));
                    for rank in rolled(first, comm.world.min(first + N as u32)) {
                        number.take(op, &mut folded, take_first(&mut packs), None, rank == 0);
                    }
                }
                let output = output.window(at.in_message()).only_if(lamport.takes_part());
                output.store_any(t, 0, number.finish(op, folded, comm.world));
                if next.is_past_end(chunks) {
                    lamport.admit_next_launch();
                    return lamport.has_expired();
                }
                own = load(next);
                if next.starts_chunk(at) {
                    lamport.next_round();
                }
                at = next;
            }
        }
    }
}
