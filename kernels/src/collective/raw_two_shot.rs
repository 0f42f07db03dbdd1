//! The exact two-shot over [channels](crate::protocol::channel): the all-reduce, the reduce, and
//! their first half, the reduce-scatter.
//!
//! A unit is one pack of each owner. A chunk is scattered in one step, folded and handed on in the
//! next, and written out in the third. An inbox has a slot for each peer's input, by the distance
//! from sender to owner, and then one for each rank's result.

use core::iter;

use crate::float::{FloatType, branch_on_dtype};
use crate::protocol::channel::{Program, Schedule, Step};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::launch;
use crate::protocol::segment::{Shares, arrived, relay, segments};
use crate::reduce_op::ReduceOp;
use crate::span::Window;
use crate::unroll::{rolled, unroll};
use crate::{Global, Kernel, Pack, Thread, warp};

/// The packs that a lane copies at a time.
pub const SEGMENT: usize = 8;

/// Where data waits between two steps. It is not an enum for the reason that
/// [`Width`](crate::codec::Width) is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Delivery(u32);

impl Delivery {
    /// In its reader's inbox.
    pub const PUSH: Self = Self(0);
    /// The same, but a block stores to one peer at a time, as PCIe needs.
    pub const PUSH_IN_TURN: Self = Self(1);
    /// In its writer's inbox.
    pub const PULL: Self = Self(2);
}

/// A launch is sound if it meets the conditions of [`Schedule::run`] and the buffers are live.
///
/// An all-reduce has a depth of 2 and `2W - 1` slots. Its buffers are dealt to all ranks, equally
/// long, and the same or disjoint. So are those of a reduce, but only its root has an output. A
/// reduce-scatter has a depth of 1 and `W - 1` slots. Its input
/// has a part for each rank, and its output is this rank's part or is disjoint.
///
/// An `EXACT` kernel also needs `N` ranks, and a sum or an average.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub schedule: Schedule,
    pub input: Shares,
    pub output: Shares,
    pub dtype: FloatType,
    pub op: ReduceOp,
    pub delivery: Delivery,
    /// Non-zero unless it is a reduce-scatter.
    pub gathers: u32,
    /// The first and the end of the distances to the ranks whose inboxes get each result at once.
    pub result_inboxes: [u32; 2],
}

/// A lane folds `U` packs of each of `N` ranks at a time.
pub struct RawTwoShot<const N: usize, const U: usize, const EXACT: bool>;

impl<const N: usize, const U: usize, const EXACT: bool> Kernel for RawTwoShot<N, U, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    launch::run_fn!(EXACT, |t, args| args.schedule.run(
        t,
        &args.comm,
        &mut Steps::<N, U, EXACT, false>(args)
    ));
}

/// With `FUSED`, a norm follows in the same kernel. The call is then a sum of whole spans, and its
/// results go to the inboxes alone.
///
/// Its unsafe methods are for the whole block, in a sound launch.
pub(crate) struct Steps<'a, const N: usize, const U: usize, const EXACT: bool, const FUSED: bool>(
    pub &'a Args,
);

impl<const N: usize, const U: usize, const EXACT: bool> Program for Steps<'_, N, U, EXACT, false> {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        // SAFETY: the conditions of `Args` cover the spans and the inboxes. In place, a chunk is
        // written out only after the step that read it, or by the thread that read it.
        unsafe {
            self.scatter_and_reduce::<SEGMENT>(t, step);
            self.write_out::<SEGMENT>(t, step);
        }
    }
}

impl<const N: usize, const U: usize, const EXACT: bool, const FUSED: bool>
    Steps<'_, N, U, EXACT, FUSED>
{
    /// A step's work on the two latest chunks, in segments of `S`.
    #[inline(always)]
    pub unsafe fn scatter_and_reduce<const S: usize>(&self, t: Thread<'_>, step: Step<'_>) {
        // SAFETY: the caller has the same duties.
        unsafe {
            self.scatter_and::<S>(
                t,
                step,
                #[inline(always)]
                |first, start| self.reduce(t, step, first, start),
            );
        }
    }

    /// The same, where `reduce` folds a segment of `U` of this rank's chunk. It gets the chunk's first
    /// unit, and the segment's first pack.
    #[inline(always)]
    pub unsafe fn scatter_and<const S: usize>(
        &self,
        t: Thread<'_>,
        step: Step<'_>,
        reduce: impl Fn(u64, u32),
    ) {
        let Args { ref comm, schedule: Schedule { chunk, .. }, input, delivery, .. } = *self.0;
        let peers = self.ranks().world() - 1;
        // SAFETY: each owner is a rank, and each slot holds a chunk.
        unsafe {
            if let Some(first) = step.chunk(0) {
                for (peer, start) in segments::<S>(t, peers, chunk) {
                    let owner = self.ranks().after(peer + 1);
                    let area = if delivery == Delivery::PULL { comm.rank } else { owner };
                    let slot = iter::once(self.slot(step.outbox(area), peer));
                    relay::<S, FUSED>(
                        t,
                        start,
                        input.chunk(owner, first, chunk),
                        Window::EMPTY,
                        slot,
                    );
                }
            }
            let Some(first) = step.chunk(1) else { return };
            for (_, start) in segments::<U>(t, 1, chunk) {
                reduce(first, start);
            }
            if (delivery == Delivery::PUSH_IN_TURN) & (self.0.gathers != 0) {
                t.barrier();
                let own = input.chunk(comm.rank, first, chunk);
                let from = arrived(self.slot(step.outbox(comm.rank), peers + comm.rank), own);
                for (peer, start) in segments::<S>(t, peers, chunk) {
                    let slot =
                        self.slot(step.outbox(self.ranks().after(peer + 1)), peers + comm.rank);
                    relay::<S, true>(t, start, from, Window::EMPTY, iter::once(slot));
                }
            }
        }
    }

    /// A step's work on its oldest chunk, in segments of `S`.
    #[inline(always)]
    pub unsafe fn write_out<const S: usize>(&self, t: Thread<'_>, step: Step<'_>) {
        let Args { schedule: Schedule { chunk, .. }, output, gathers, .. } = *self.0;
        let Some(first) = step.chunk(2).filter(|_| gathers != 0) else { return };
        for (peer, start) in segments::<S>(t, self.ranks().world() - 1, chunk) {
            let owner = self.ranks().after(peer + 1);
            let output = output.chunk(owner, first, chunk);
            // SAFETY: the owner is a rank, and its slot holds a chunk.
            unsafe {
                let from = arrived(self.result(step, owner), output);
                relay::<S, false>(t, start, from, output, iter::empty());
            }
        }
    }

    /// Where the input of a peer lies, one step after its chunk was taken up.
    #[inline(always)]
    pub unsafe fn input_of(&self, step: Step<'_>, sender: u32) -> Global<Pack> {
        let (rank, ranks) = (self.0.comm.rank, self.ranks());
        let area = if self.0.delivery == Delivery::PULL { sender } else { rank };
        // SAFETY: the sender is a rank.
        self.slot(unsafe { step.inbox_of(area) }, ranks.wrap(rank + ranks.world() - sender) - 1)
    }

    /// Where the result of `owner` lies, two steps after its chunk was taken up.
    #[inline(always)]
    pub unsafe fn result(&self, step: Step<'_>, owner: u32) -> Global<Pack> {
        let area = if self.0.delivery == Delivery::PULL { owner } else { self.0.comm.rank };
        // SAFETY: the owner is a rank.
        self.slot(unsafe { step.inbox_of(area) }, self.ranks().world() - 1 + owner)
    }

    /// Folds one segment of this rank's chunk.
    #[inline(always)]
    unsafe fn reduce(&self, t: Thread<'_>, step: Step<'_>, first: u64, start: u32) {
        let Args { ref comm, schedule: Schedule { chunk, .. }, dtype, op, .. } = *self.0;
        let op = if FUSED { ReduceOp::Sum } else { op };
        let segment = |shares: &Shares| {
            shares.chunk(comm.rank, first, chunk).skip(start).first(U as u32 * warp::SIZE)
        };
        let own = segment(&self.0.input);
        let output = if FUSED { Window::EMPTY } else { segment(&self.0.output) };
        let (own_lane, output_lane) = (own.skip(t.lane()), output.skip(t.lane()));
        // SAFETY: only packs that the input holds are touched, and each has its places.
        unsafe {
            if FUSED || own.is_whole() & output.is_whole() {
                let place = start + t.lane();
                let results = self.fold::<N, U, true>(t, step, own_lane, place, dtype, op);
                self.hand_on::<U, true>(t, step, (own_lane, output_lane), place, results);
                return;
            }
            for offset in rolled(0, U as u32).map(|u| u * warp::SIZE) {
                let (own, place) = (own_lane.skip(offset), start + t.lane() + offset);
                let results = self.fold::<1, 1, false>(t, step, own, place, dtype, op);
                self.hand_on::<1, false>(t, step, (own, output_lane.skip(offset)), place, results);
            }
        }
    }

    /// Folds `V` packs a warp apart, from `place` in the chunk on, taking `B` ranks at a time. `own`
    /// starts at this rank's first.
    #[inline(always)]
    unsafe fn fold<const B: usize, const V: usize, const WHOLE: bool>(
        &self,
        t: Thread<'_>,
        step: Step<'_>,
        own: Window,
        place: u32,
        dtype: FloatType,
        op: ReduceOp,
    ) -> [Pack; V] {
        let (rank, world) = (self.0.comm.rank, self.ranks().world());
        // SAFETY: the caller vouches for the packs.
        let load = |first: u32| unsafe {
            let mut packs = [[Pack::ZERO; B]; V];
            unroll!(k < B => {
                let sender = first + k as u32;
                if sender == rank {
                    unroll!(v < V => { packs[v][k] = own.load::<WHOLE>(t, v as u32 * warp::SIZE) });
                } else if sender < world {
                    let from = arrived(self.input_of(step, sender).at(place.into()), own);
                    unroll!(v < V => { packs[v][k] = from.load::<true>(t, v as u32 * warp::SIZE) });
                }
            });
            packs
        };
        let mut results = [Pack::ZERO; V];
        if EXACT && WHOLE {
            let packs = load(0);
            branch_on_dtype!(dtype, |dtype| if op == ReduceOp::Sum {
                unroll!(v < V => { results[v] = ReduceOp::Sum.fold(dtype, packs[v]) });
            } else {
                unroll!(v < V => { results[v] = ReduceOp::Average.fold(dtype, packs[v]) });
            });
        } else {
            let mut folded = [op.start(); V];
            for first in rolled(0, world.div_ceil(B as u32)).map(|batch| batch * B as u32) {
                let packs = load(first);
                unroll!(v < V => { op.take(&mut folded[v], dtype, packs[v], world - first) });
            }
            unroll!(v < V => { results[v] = dtype.narrow(op.finish(folded[v], dtype, world)) });
        }
        results
    }

    /// Stores what [`fold`](Self::fold) gave.
    #[inline(always)]
    pub unsafe fn hand_on<const V: usize, const WHOLE: bool>(
        &self,
        t: Thread<'_>,
        step: Step<'_>,
        (own, output): (Window, Window),
        place: u32,
        results: [Pack; V],
    ) {
        let Args { ref comm, result_inboxes: [first, end], .. } = *self.0;
        let world = self.ranks().world();
        let first = if FUSED { 0 } else { first };
        // SAFETY: the caller vouches for the packs.
        unsafe {
            for distance in rolled(first, end) {
                let slot =
                    self.slot(step.outbox(self.ranks().after(distance)), world - 1 + comm.rank);
                let to = arrived(slot.at(place.into()), own);
                unroll!(v < V => { to.store::<true>(t, v as u32 * warp::SIZE, results[v]) });
            }
            unroll!(v < V => { output.store::<WHOLE>(t, v as u32 * warp::SIZE, results[v]) });
        }
    }

    #[inline(always)]
    pub fn slot(&self, inbox: Global<Pack>, slot: u32) -> Global<Pack> {
        inbox.at((slot * self.0.schedule.chunk).into())
    }

    #[inline(always)]
    fn ranks(&self) -> Ranks<'_, N, EXACT> {
        Ranks(&self.0.comm)
    }
}
