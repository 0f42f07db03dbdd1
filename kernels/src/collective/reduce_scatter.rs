//! The reduce-scatter of small parts through the [Lamport buffers](crate::protocol::lamport).
//!
//! It is the first half of a [two-shot](crate::protocol::two_shot). A column is one pack of each
//! part, so every column hears from every rank.

use crate::float::FloatType;
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::lamport::{Lamport, Payload};
use crate::protocol::launch;
use crate::protocol::phase::PhaseRead;
use crate::reduce_op::ReduceOp;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

const BATCH: usize = 4;

/// A launch is sound if `comm` describes a live communicator, the output is live, the input is live
/// and has a part of that size for each rank, the output is this rank's part or is disjoint, a
/// chunk fits a Lamport buffer, every block is whole warps and has a column, and the launch has the
/// phase's shared memory.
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

pub struct ReduceScatter;

impl Kernel for ReduceScatter {
    type Args = Args;
    const MAX_REGISTERS: u32 = 96;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            launch::run::<false>(
                t,
                &args.comm,
                #[inline(always)]
                |t| Self::data(t, args),
            )
        }
    }
}

impl ReduceScatter {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, stride_bytes, output, chunks, dtype, op } = *args;
        let part =
            |rank: u32| Span { start: input.at(u64::from(rank) * stride_bytes).cast(), ..output };
        // SAFETY: the conditions of `Args` cover the buffers and the slots. Each column of a chunk
        // is one thread's on every rank, and a block's threads take the same steps.
        unsafe {
            let phase = PhaseRead::start(t, comm, chunks.parity != 0, dtype as u32);
            let mut lamport = Lamport::<BATCH, false>::open(t, comm, phase);
            let mut at = Cursor::by_thread(t);
            loop {
                let (column, next, mut own) = (at.in_chunk(), at.next(chunks), Pack::ZERO);
                lamport.has_column = at.has_unit(chunks);
                for first in lamport.ranks.batches() {
                    let mut packs = [Pack::ZERO; BATCH];
                    unroll!(k < BATCH => {
                        let (rank, window) = (first + k as u32, part(first + k as u32).window(at.in_message()));
                        packs[k] = window.only_if(lamport.has_column & (rank < comm.world)).load::<false>(t, 0);
                    });
                    lamport.scatter(column, first, packs, &mut own);
                }
                let result = lamport.take_and_fold(column, Payload::new(own), comm.rank, dtype, op);
                output
                    .window(at.in_message())
                    .only_if(lamport.takes_part())
                    .store::<false>(t, 0, result);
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
