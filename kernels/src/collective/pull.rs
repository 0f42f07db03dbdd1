//! The all-reduce that reads its peers' inputs where they lie, during a
//! [peer barrier](crate::protocol::peer_barrier).
//!
//! In one shot, each rank folds the whole message into its own output. In two, it folds its share
//! into every rank's output; each element is then one thread's alone, so that form works in place.
//! The channels cut a rank's work into segments, which changes no result.

use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::channel::Schedule;
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::launch;
use crate::protocol::peer_barrier::{self, Header, PeerBarrier};
use crate::reduce_op::ReduceOp;
use crate::span::{Span, Window};
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Shared, Thread};

/// The stages of shared memory that a staged launch goes round.
const STAGES: u32 = 3;

/// The shared memory of a block whose threads each stage `packs` at a time.
pub const fn shared_bytes(block: u32, packs: u32) -> u32 {
    peer_barrier::SHARED_BYTES + STAGES * block * packs * Pack::BYTES as u32
}

/// A launch is sound if it meets the conditions of [`PeerBarrier::open`] and has its
/// [`shared_bytes`], and the spans are equally long and stay mapped on every rank's GPU. They are
/// disjoint, or in two shots the same. An `EXACT` kernel also needs `N` ranks and whole spans, and
/// always sums.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    /// Its units are the packs that one rank folds.
    pub schedule: Schedule,
    pub input: Span,
    pub output: Span,
    /// See [`Header::offsets`].
    pub offsets: [Global<u64>; 2],
    pub dtype: FloatType,
    pub op: ReduceOp,
    /// Non-zero for two shots.
    pub two_shot: u32,
}

/// A thread has `U` packs of each of `N` ranks in flight. If `STAGED`, which needs `EXACT`, it has
/// that many in each stage.
pub struct Pull<const N: usize, const U: usize, const EXACT: bool, const STAGED: bool>;

impl<const N: usize, const U: usize, const EXACT: bool, const STAGED: bool> Kernel
    for Pull<N, U, EXACT, STAGED>
{
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, [64, 64, if STAGED { 72 } else { 64 }]);

    launch::run_fn!(EXACT, |t, args| Self::data(t, args));
}

impl<const N: usize, const U: usize, const EXACT: bool, const STAGED: bool>
    Pull<N, U, EXACT, STAGED>
{
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, ref schedule, input, output, offsets, .. } = *args;
        let header =
            Header { input: input.start, output: output.start, offsets, terms: args.terms() };
        t.wait_for_previous_launch();
        if comm.admit_early != 0 {
            t.admit_next_launch();
        }
        for channel in strided(t.block(), schedule.channels, t.grid_size()) {
            // SAFETY: the launch meets the conditions of `Args`, and so do the peers' launches,
            // whose terms are the same. The whole block takes every branch.
            unsafe {
                let Some(peers) = PeerBarrier::open(t, comm, schedule, channel, header) else {
                    return true;
                };
                if channel + t.grid_size() >= schedule.channels {
                    // The peers have been heard from, so their blocks are resident.
                    t.admit_next_launch();
                }
                let segment = Segment::<N, U, EXACT>::new(t, args, &peers, channel);
                if STAGED {
                    segment.fold_staged()
                } else {
                    segment.fold()
                }
                let Some(()) = peers.close(args.two_shot != 0) else { return true };
            }
        }
        false
    }
}

impl Args {
    #[inline(always)]
    fn terms(&self) -> u64 {
        let is_whole = self.input.is_whole() & self.output.is_whole();
        let form = u32::from(is_whole) | self.two_shot << 1;
        let options = form | (self.dtype as u32) << 2 | (self.op as u32) << 8;
        self.input.bytes << 12 | u64::from(options)
    }
}

/// One thread's part of a channel's work: `U` packs, a block apart, at every `stride`.
///
/// Its unsafe methods need a sound launch and an open peer barrier.
struct Segment<'a, const N: usize, const U: usize, const EXACT: bool> {
    t: Thread<'a>,
    args: &'a Args,
    peers: &'a PeerBarrier<'a>,
    first: u64,
    stride: u64,
    /// The end of this rank's share of the message.
    end_bytes: u64,
}

impl<'a, const N: usize, const U: usize, const EXACT: bool> Segment<'a, N, U, EXACT> {
    #[inline(always)]
    fn new(t: Thread<'a>, args: &'a Args, peers: &'a PeerBarrier<'a>, channel: u32) -> Self {
        let Schedule { units, channels, .. } = args.schedule;
        let start = if args.two_shot != 0 { u64::from(args.comm.rank) * units } else { 0 };
        let each = U as u32 * t.block_size();
        Self {
            t,
            args,
            peers,
            first: start + u64::from(channel * each + t.index()),
            stride: (channels * each).into(),
            end_bytes: ((start + units) * Pack::BYTES).min(args.input.bytes),
        }
    }

    #[inline(always)]
    unsafe fn fold(&self) {
        let (t, ranks, op) = (self.t, Ranks::<N, EXACT>(&self.args.comm), self.operator());
        let mut at = self.first;
        while let Some(window) = self.window(at) {
            let mut folded = [op.start(); U];
            for first in ranks.batches() {
                let mut packs = [[Pack::ZERO; N]; U];
                unroll!(k < N => {
                    if first + (k as u32) < ranks.world() {
                        // SAFETY: every rank's input is as long as ours, and whole if that is.
                        unsafe {
                            let input = Window { start: self.peers.input(first + k as u32).at(at), ..window };
                            unroll!(u < U => { packs[u][k] = input.kept_if(true).load::<EXACT>(t, self.offset(u)) });
                        }
                    }
                });
                unroll!(u < U => {
                    op.take(&mut folded[u], self.args.dtype, packs[u], ranks.world() - first);
                });
            }
            // SAFETY: the caller has the same duties.
            unsafe { self.write(at, window, folded) };
            at += self.stride;
        }
    }

    /// Each thread stages its own packs, so the stages need no barrier.
    #[inline(always)]
    unsafe fn fold_staged(&self) {
        let (t, op) = (self.t, self.operator());
        let (mut at, mut stage) = (self.first, 0);
        // SAFETY: the caller vouches for the launch. A stage is read after the wait for its copies,
        // and filled again only after that.
        unsafe {
            for ahead in 0..STAGES - 1 {
                self.prefetch(at + u64::from(ahead) * self.stride, ahead);
            }
            while let Some(window) = self.window(at) {
                let free = if stage == 0 { STAGES - 1 } else { stage - 1 };
                self.prefetch(at + u64::from(STAGES - 1) * self.stride, free);
                t.wait_for_older_copies::<{ STAGES - 1 }>();
                let mut folded = [op.start(); U];
                unroll!(u < U => {
                    let mut packs = [Pack::ZERO; N];
                    unroll!(k < N => {
                        if window.reaches(self.offset(u)) {
                            packs[k] = t.load_shared(self.slot(stage, k, u));
                        }
                    });
                    op.take(&mut folded[u], self.args.dtype, packs, N as u32);
                });
                self.write(at, window, folded);
                (at, stage) = (at + self.stride, if stage == STAGES - 1 { 0 } else { stage + 1 });
            }
        }
    }

    #[inline(always)]
    unsafe fn prefetch(&self, at: u64, stage: u32) {
        if let Some(window) = self.window(at) {
            unroll!(k < N => {
                // SAFETY: every rank's input is whole and as long as ours, and the stage is free.
                unsafe {
                    let input = self.peers.input(k as u32).at(at);
                    unroll!(u < U => {
                        if window.reaches(self.offset(u)) {
                            self.t.copy_async(self.slot(stage, k, u), input.at(self.offset(u).into()));
                        }
                    });
                }
            });
        }
        self.t.end_copy_group();
    }

    #[inline(always)]
    unsafe fn write(&self, at: u64, window: Window, folded: [[f32; 8]; U]) {
        let Args { ref comm, dtype, two_shot, .. } = *self.args;
        let world = Ranks::<N, EXACT>(comm).world();
        let mut results = [Pack::ZERO; U];
        unroll!(u < U => { results[u] = dtype.narrow(self.operator().finish(folded[u], dtype, world)) });
        for rank in if two_shot != 0 { 0..world } else { comm.rank..comm.rank + 1 } {
            // SAFETY: in two shots, every rank's output is as long as ours, and whole if that is.
            unsafe {
                let output = Window { start: self.peers.output(rank).at(at), ..window };
                unroll!(u < U => { output.store::<EXACT>(self.t, self.offset(u), results[u]) });
            }
        }
    }

    /// The share from pack `at` of the input on, if there is any.
    #[inline(always)]
    fn window(&self, at: u64) -> Option<Window> {
        let window = Span { bytes: self.end_bytes, ..self.args.input }.window(at);
        window.reaches(0).then_some(window)
    }

    #[inline(always)]
    fn offset(&self, u: usize) -> u32 {
        u as u32 * self.t.block_size()
    }

    #[inline(always)]
    fn slot(&self, stage: u32, k: usize, u: usize) -> Shared<Pack> {
        let row = stage * (N * U) as u32 + (k * U + u) as u32;
        Shared::new(peer_barrier::SHARED_BYTES).at(row * self.t.block_size() + self.t.index())
    }

    #[inline(always)]
    fn operator(&self) -> ReduceOp {
        if EXACT { ReduceOp::Sum } else { self.args.op }
    }
}
