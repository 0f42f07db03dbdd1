//! The [Lamport all-reduce](super::all_reduce) of a message that gives each thread one column at
//! most. It is the same on the wire.
//!
//! Such a call takes as long as the instructions between its wait and its end, so it has no loop,
//! no 64-bit index and no choice that the host can make.

use super::all_reduce::{Args, REGISTERS};
use crate::all_reduce::Columns;
use crate::family::registers;
use crate::protocol::lamport::{Lamport, Payload, SLOT_STRIDE, first_slot};
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::reduce_op::ReduceOp::Sum;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

/// Beside the conditions of an exact kernel with [`Args`], a launch needs a single chunk with no
/// more columns than threads, an output, and no multicast. In two shots, every column has all of its packs.
pub struct SmallAllReduce<const N: usize, const TWO_SHOT: bool>;

impl<const N: usize, const TWO_SHOT: bool> Kernel for SmallAllReduce<N, TWO_SHOT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, true, REGISTERS);

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let column = t.block() * t.block_size() + t.index();
        // SAFETY: the launch meets the conditions above.
        unsafe {
            launch::run::<true>(
                t,
                &args.comm,
                #[inline(always)]
                |t| match TWO_SHOT {
                    false => one_shot::<N>(t, args, column),
                    true => two_shot::<N>(t, args, column),
                },
            )
        }
    }
}

/// See [`Phase::read`].
#[inline(always)]
fn needed<const N: usize>(
    args: &Args,
    column: u32,
    input: Global<Pack>,
    output: Global<Pack>,
) -> u32 {
    let slot = first_slot(column.into(), N as u32) as u32 + args.comm.rank * SLOT_STRIDE;
    slot ^ (input.address() ^ output.address()) as u32 ^ args.dtype as u32
}

#[inline(always)]
unsafe fn one_shot<const N: usize>(t: Thread<'_>, args: &Args, column: u32) -> bool {
    let Args { ref comm, input, output, chunks, dtype, .. } = *args;
    // A spare thread loads the last column again, which takes less than a branch.
    let place = u64::from(column.min(chunks.each - 1));
    let (input, output) = (input.start.at(place), output.start.at(place));
    // SAFETY: the launch's conditions cover the spans and the slots.
    unsafe {
        let phase = Phase::read(t, comm, needed::<N>(args, column, input, output));
        let own = Payload::new(t.load(input));
        let lamport = Lamport::<N, true>::open(t, comm, phase).without_multicast();
        let mut columns = Columns { lamport, count: chunks.each };
        columns.send(column, own);
        let (sum, lamport) = (columns.take_sum(column, own, dtype), columns.lamport);
        if lamport.takes_part() {
            t.store(output, sum);
        }
        lamport.admit_next_launch();
        lamport.has_expired()
    }
}

#[inline(always)]
unsafe fn two_shot<const N: usize>(t: Thread<'_>, args: &Args, column: u32) -> bool {
    let Args { ref comm, input, output, chunks, dtype, .. } = *args;
    let first = first_slot(column.min(chunks.each - 1).into(), N as u32);
    let (input, output) = (input.start.at(first), output.start.at(first));
    // SAFETY: the launch's conditions cover the spans and the slots.
    unsafe {
        let phase = Phase::read(t, comm, needed::<N>(args, column, input, output));
        let (mut packs, mut own) = ([Pack::ZERO; N], Pack::ZERO);
        unroll!(k < N => {
            let owner = (comm.rank + k as u32) % N as u32;
            packs[k] = t.load(input.at((owner * SLOT_STRIDE).into()));
        });
        let mut lamport = Lamport::<N, true>::open(t, comm, phase).without_multicast();
        lamport.has_column = column < chunks.each;
        lamport.scatter(column, 0, packs, &mut own);
        let sum = lamport.reduce(column, own, false, dtype, Sum);
        lamport.admit_next_launch();
        let sums = lamport.gather(column, 0, sum, comm.rank);
        unroll!(k < N => {
            if lamport.takes_part() {
                t.store(output.at(k as u64 * u64::from(SLOT_STRIDE)), sums[k]);
            }
        });
        lamport.has_expired()
    }
}
