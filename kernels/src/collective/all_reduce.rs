//! Lamport all-reduce: who sends what in one-shot and in two-shot.
//!
//! The variants of one algorithm are the same on the wire, so each rank picks its own. An `EXACT`
//! one serves sums of whole spans among `N` ranks; the other serves everything.
//!
//! A thread's first column is loaded without streaming, which would cost a call of one token up to
//! 7% in `rankfold bench` on an H100. Choosing by the message's size at run time costs as much.

use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::lamport::{Lamport, Payload, SLOT_STRIDE, first_slot};
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::protocol::two_shot::load_batch;
use crate::reduce_op::ReduceOp;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Kernel, Pack, Thread};

/// With fewer, `ptxas` works values out again between a load and its send, and small calls take 3%
/// longer in `rankfold bench` on an H100.
pub(super) const REGISTERS: [u32; 3] = [48, 64, 96];

/// The arguments of both algorithms.
///
/// A launch is sound if `comm` describes a live communicator, the spans are live, equally long and
/// either the same or disjoint, a chunk fits a Lamport buffer, and every block is whole warps and has
/// a column. The output may also be empty. An `EXACT` kernel also needs `N` ranks and whole spans, and
/// always sums.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Span,
    pub output: Span,
    pub chunks: Chunks,
    pub dtype: FloatType,
    pub op: ReduceOp,
}

/// Every rank sends everything to every peer, and sums it all. A column is one pack.
pub struct OneShot<const N: usize, const EXACT: bool>;

/// Each rank sums a share and sends it back: see [`two_shot`](crate::protocol::two_shot).
pub struct TwoShot<const N: usize, const EXACT: bool>;

impl<const N: usize, const EXACT: bool> Kernel for OneShot<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, REGISTERS);

    launch::run_fn!(EXACT, |t, args| one_shot::<N, EXACT>(t, args));
}

impl<const N: usize, const EXACT: bool> Kernel for TwoShot<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, REGISTERS);

    launch::run_fn!(EXACT, |t, args| two_shot::<N, EXACT>(t, args));
}

impl Args {
    #[inline(always)]
    fn op<const EXACT: bool>(&self) -> ReduceOp {
        if EXACT { ReduceOp::Sum } else { self.op }
    }
}

#[inline(always)]
unsafe fn one_shot<const N: usize, const EXACT: bool>(t: Thread<'_>, args: &Args) -> bool {
    let Args { ref comm, input, output, chunks, dtype, .. } = *args;
    // SAFETY: the conditions of `Args` cover the spans and the slots. Each column of a chunk is
    // one thread's on every rank, and a block's threads take the same steps.
    unsafe {
        let load = |at: Cursor, is_first| {
            let column = input.window(at.in_message()).kept_if(is_first);
            column.only_if(at.has_unit(chunks)).load::<EXACT>(t, 0)
        };
        let phase = Phase::read(t, comm, input.bytes as u32 ^ args.dtype as u32);
        let mut at = Cursor::by_thread(t);
        let mut pack = load(at, true);
        let mut lamport = Lamport::<N, EXACT>::open(t, comm, phase);
        loop {
            let own = Payload::new(pack);
            lamport.has_column = at.has_unit(chunks);
            lamport.broadcast(lamport.slot(at.in_chunk(), comm.rank), own, false);
            let next = at.next(chunks);
            pack = load(next, false);
            let sum = lamport.take_and_fold(
                at.in_chunk(),
                own,
                lamport.skipped_rank(false),
                dtype,
                args.op::<EXACT>(),
            );
            if next.is_past_end(chunks) {
                lamport.admit_next_launch();
            }
            output.window(at.in_message()).only_if(lamport.takes_part()).store::<EXACT>(t, 0, sum);
            if next.is_past_end(chunks) {
                return lamport.has_expired();
            }
            if next.starts_chunk(at) {
                lamport.next_round();
            }
            at = next;
        }
    }
}

#[inline(always)]
unsafe fn two_shot<const N: usize, const EXACT: bool>(t: Thread<'_>, args: &Args) -> bool {
    let Args { ref comm, input, chunks, .. } = *args;
    // SAFETY: as in `one_shot`.
    unsafe {
        // With a single batch, the loads are in flight while the phase is read or the round
        // changes.
        let load_ahead = |at: Cursor, is_first| {
            let column = input.window(first_slot(at.in_message(), N as u32)).kept_if(is_first);
            load_batch::<N, EXACT>(
                t,
                column.only_if(EXACT && at.has_unit(chunks)),
                (comm.rank, 0),
                N as u32,
            )
        };
        let phase = Phase::read(t, comm, input.bytes as u32 ^ args.dtype as u32);
        let mut at = Cursor::by_thread(t);
        let mut packs = load_ahead(at, true);
        let mut lamport = Lamport::<N, EXACT>::open(t, comm, phase);
        loop {
            lamport.has_column = at.has_unit(chunks);
            two_shot_column(t, args, &mut lamport, at, packs);
            let next = at.next(chunks);
            if next.is_past_end(chunks) {
                return lamport.has_expired();
            }
            packs = load_ahead(next, false);
            if next.starts_chunk(at) {
                lamport.next_round();
            }
            at = next;
        }
    }
}

/// If `EXACT`, `packs` is the column's input.
///
/// # Safety
/// The launch meets the conditions of `Args`, and the whole warp makes this call.
#[inline(always)]
unsafe fn two_shot_column<const N: usize, const EXACT: bool>(
    t: Thread<'_>,
    args: &Args,
    lamport: &mut Lamport<'_, N, EXACT>,
    at: Cursor,
    mut packs: [Pack; N],
) {
    let (ranks, column) = (lamport.ranks, at.in_chunk());
    let first_pack = first_slot(at.in_message(), ranks.world());
    let mut own = Pack::ZERO;
    // SAFETY: the conditions of `Args` cover the spans and the slots.
    unsafe {
        for first in ranks.batches() {
            if !EXACT {
                packs = load_batch::<N, false>(
                    t,
                    args.input.window(first_pack).only_if(lamport.has_column),
                    (args.comm.rank, first),
                    ranks.world(),
                );
            }
            lamport.scatter(column, first, packs, &mut own);
        }
        let sum = lamport.reduce(column, own, false, args.dtype, args.op::<EXACT>());
        if at.next(args.chunks).is_past_end(args.chunks) {
            lamport.admit_next_launch();
        }
        for first in ranks.batches() {
            let sums = lamport.gather(column, first, sum, lamport.skipped_rank(false));
            let output = args.output.window(first_pack).only_if(lamport.takes_part());
            unroll!(k < N => {
                let owner = first + k as u32;
                if owner < ranks.world() {
                    output.store::<EXACT>(t, owner * SLOT_STRIDE, sums[k]);
                }
            });
        }
    }
}
