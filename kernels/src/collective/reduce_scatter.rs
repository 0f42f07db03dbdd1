//! The reduce-scatter of small parts through the [Lamport buffers](crate::protocol::lamport).
//!
//! It is the first half of a [two-shot](crate::protocol::two_shot). A column is one pack of each
//! part, so every column hears from every rank.

use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::lamport::{Lamport, Payload};
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::reduce_op::ReduceOp;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

/// A launch is sound if `comm` describes a live communicator, the output is live, the input is live
/// and has a part of that size for each rank, the output is this rank's part or is disjoint, a
/// chunk fits a Lamport buffer, and every block is whole warps and has a column. An `EXACT`
/// kernel also needs `N` ranks and whole parts, and always sums.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Global<u8>,
    /// From one part of the input to the next.
    pub stride_bytes: u64,
    pub output: Span,
    pub chunks: Chunks,
    pub dtype: FloatType,
    pub op: ReduceOp,
}

pub struct ReduceScatter<const N: usize, const EXACT: bool>;

impl<const N: usize, const EXACT: bool> Kernel for ReduceScatter<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, [48, 64, 96]);

    launch::run_fn!(EXACT, |t, args| Self::data(t, args));
}

impl<const N: usize, const EXACT: bool> ReduceScatter<N, EXACT> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, stride_bytes, output, chunks, dtype, op } = *args;
        let (ranks, op) = (Ranks::<N, EXACT>(comm), if EXACT { ReduceOp::Sum } else { op });
        // SAFETY: the conditions of `Args` cover the buffers and the slots. Each column of a chunk
        // is one thread's on every rank, and a block's threads take the same steps.
        unsafe {
            let load = |at: Cursor, first: u32| {
                let mut packs = [Pack::ZERO; N];
                unroll!(k < N => {
                    let distance = first + k as u32;
                    let start = input.at(u64::from(ranks.after(distance)) * stride_bytes).cast();
                    let column = Span { start, ..output }.window(at.in_message());
                    let exists = at.has_unit(chunks) & (distance < ranks.world());
                    packs[k] = column.only_if(exists).load::<EXACT>(t, 0);
                });
                packs
            };
            let (phase, mut at) =
                (Phase::read(t, comm, stride_bytes as u32 ^ dtype as u32), Cursor::by_thread(t));
            let mut packs = if EXACT { load(at, 0) } else { [Pack::ZERO; N] };
            let mut lamport = Lamport::<N, EXACT>::open(t, comm, phase);
            loop {
                let (column, next, mut own) = (at.in_chunk(), at.next(chunks), Pack::ZERO);
                lamport.has_column = at.has_unit(chunks);
                for first in ranks.batches() {
                    lamport.scatter(
                        column,
                        first,
                        if EXACT { packs } else { load(at, first) },
                        &mut own,
                    );
                }
                let result = lamport.take_and_fold(column, Payload::new(own), comm.rank, dtype, op);
                let output = output.window(at.in_message()).only_if(lamport.takes_part());
                output.store::<EXACT>(t, 0, result);
                if next.is_past_end(chunks) {
                    lamport.admit_next_launch();
                    return lamport.has_expired();
                }
                if EXACT {
                    packs = load(next, 0);
                }
                if next.starts_chunk(at) {
                    lamport.next_round();
                }
                at = next;
            }
        }
    }
}
