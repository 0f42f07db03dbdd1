//! The exact two-shot over [channels](crate::protocol::channel).
//!
//! The message is dealt out to its owners a chunk at a time, and a unit is one pack of each owner.
//! A chunk is scattered in one step, folded and handed on in the next, and written out in the
//! third. An inbox has a slot for each peer's input, and then one for each peer's result.
//!
//! Data waits either in its reader's area, or in its writer's for the reader to *pull*. An `EXACT`
//! variant serves sums of whole spans among `N` ranks; the other serves everything.

use crate::arch::target::opaque;
use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::channel::{Program, Schedule, Step};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::launch;
use crate::reduce_op::ReduceOp;
use crate::span::{Span, Window};
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Thread};

/// A launch is sound if it meets the conditions of [`Schedule::run`], the spans are live, equally
/// long and either the same or disjoint, and an inbox holds two chunks for each peer. An `EXACT`
/// kernel also needs `N` ranks and whole spans, and always sums.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub schedule: Schedule,
    pub input: Span,
    pub output: Span,
    pub dtype: FloatType,
    pub op: ReduceOp,
    /// Non-zero if data waits in its writer's area.
    pub pulls: u32,
    /// Non-zero if the next kernel reads the output, which should then stay in the cache.
    pub keeps_output: u32,
}

/// A thread has `U` packs of each of `N` ranks in flight.
pub struct RawTwoShot<const N: usize, const U: usize, const EXACT: bool>;

impl<const N: usize, const U: usize, const EXACT: bool> Kernel for RawTwoShot<N, U, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, [128, 96, 96]);

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            launch::run::<EXACT>(
                t,
                &args.comm,
                #[inline(always)]
                |t| args.schedule.run(t, &args.comm, &Steps::<N, U, EXACT>(args)),
            )
        }
    }
}

/// Its unsafe methods need a sound launch, and a step that has their chunk.
struct Steps<'a, const N: usize, const U: usize, const EXACT: bool>(&'a Args);

impl<const N: usize, const U: usize, const EXACT: bool> Program for Steps<'_, N, U, EXACT> {
    #[inline(always)]
    fn depth(&self) -> u32 {
        2
    }

    #[inline(always)]
    unsafe fn step(&self, t: Thread<'_>, step: Step<'_>) {
        let Args { input, output, .. } = *self.0;
        // Hoisted out of the steps, each peer's offsets would take more registers than the data.
        let args = || {
            let comm = DeviceComm { rank: opaque(self.0.comm.rank), ..self.0.comm };
            let schedule = Schedule { chunk: opaque(self.0.schedule.chunk), ..self.0.schedule };
            Args { comm, schedule, ..*self.0 }
        };
        let window = |span: Span, first: u64| span.window(first * u64::from(self.world()));
        // SAFETY: the conditions of `Args` cover the spans and the inboxes. In place, a chunk is
        // written out only after the step that read it, or by the thread that read it.
        unsafe {
            if let Some(first) = step.chunk(0) {
                Steps::<N, U, EXACT>(&args()).scatter(t, step, window(input, first));
            }
            if let Some(first) = step.chunk(1) {
                Steps::<N, U, EXACT>(&args()).reduce(
                    t,
                    step,
                    window(input, first),
                    window(output, first),
                );
            }
            if let Some(first) = step.chunk(2) {
                Steps::<N, U, EXACT>(&args()).gather(t, step, window(output, first));
            }
        }
    }
}

impl<const N: usize, const U: usize, const EXACT: bool> Steps<'_, N, U, EXACT> {
    #[inline(always)]
    unsafe fn scatter(&self, t: Thread<'_>, step: Step<'_>, input: Window) {
        let comm = &self.0.comm;
        // SAFETY: a pack that the span holds has an owner, and a place in a slot.
        unsafe {
            self.for_peers(
                t,
                input,
                |_, _, offset| input.load::<EXACT>(t, offset),
                |owner, pack, _, value| {
                    let (area, slot) = if self.0.pulls != 0 {
                        (comm.rank, comm.index_of(owner))
                    } else {
                        (owner, comm.own_index_at(owner))
                    };
                    t.store(self.place(step.outbox(area), slot, pack), value);
                },
            );
        }
    }

    #[inline(always)]
    unsafe fn reduce(&self, t: Thread<'_>, step: Step<'_>, input: Window, output: Window) {
        let Args { ref comm, schedule: Schedule { chunk, .. }, dtype, pulls, .. } = *self.0;
        let (world, op) = (self.world(), if EXACT { ReduceOp::Sum } else { self.0.op });
        let mine = comm.rank * chunk;
        for start in strided(t.index(), chunk, U as u32 * t.block_size()) {
            let pack = |u: usize| start + u as u32 * t.block_size();
            let exists = |u: usize| (pack(u) < chunk) & input.reaches(mine + pack(u));
            let mut folded = [op.start(); U];
            // SAFETY: only packs that the span holds are touched, and each has its places.
            unsafe {
                for first in Ranks::<N, EXACT>(comm).batches() {
                    let mut packs = [[Pack::ZERO; N]; U];
                    unroll!(k < N => {
                        let sender = first + k as u32;
                        if sender == comm.rank {
                            unroll!(u < U => {
                                packs[u][k] = input.only_if(exists(u)).load::<EXACT>(t, mine + pack(u));
                            });
                        } else if sender < world {
                            let (area, slot) = if pulls != 0 {
                                (sender, comm.own_index_at(sender))
                            } else {
                                (comm.rank, comm.index_of(sender))
                            };
                            let inbox = step.inbox_of(area);
                            unroll!(u < U => {
                                if exists(u) {
                                    packs[u][k] = t.load(self.place(inbox, slot, pack(u)));
                                }
                            });
                        }
                    });
                    unroll!(u < U => { op.take(&mut folded[u], dtype, packs[u], world - first) });
                }
                let mut results = [Pack::ZERO; U];
                unroll!(u < U => {
                    results[u] = dtype.narrow(op.finish(folded[u], dtype, world));
                    self.write(t, output.only_if(exists(u)), mine + pack(u), results[u]);
                });
                for peer_index in 0..if pulls != 0 { (world - 1).min(1) } else { world - 1 } {
                    let peer = comm.peer_at(peer_index);
                    let (area, slot) =
                        if pulls != 0 { (comm.rank, 0) } else { (peer, comm.own_index_at(peer)) };
                    let outbox = step.outbox(area);
                    unroll!(u < U => {
                        if exists(u) {
                            t.store(self.place(outbox, world - 1 + slot, pack(u)), results[u]);
                        }
                    });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn gather(&self, t: Thread<'_>, step: Step<'_>, output: Window) {
        let comm = &self.0.comm;
        // SAFETY: a pack that the span holds has an owner, and a place in a slot.
        unsafe {
            let load = |owner, pack, _| {
                let (area, slot) =
                    if self.0.pulls != 0 { (owner, 0) } else { (comm.rank, comm.index_of(owner)) };
                t.load(self.place(step.inbox_of(area), self.world() - 1 + slot, pack))
            };
            self.for_peers(t, output, load, |_, _, offset, value| {
                self.write(t, output, offset, value)
            });
        }
    }

    /// Moves each pack of the peers' chunks that `window` holds. The closures get its owner, its
    /// place in the chunk and its offset in the window.
    #[inline(always)]
    fn for_peers(
        &self,
        t: Thread<'_>,
        window: Window,
        load: impl Fn(u32, u32, u32) -> Pack,
        store: impl Fn(u32, u32, u32, Pack),
    ) {
        let (comm, chunk, peers) = (&self.0.comm, self.0.schedule.chunk, self.world() - 1);
        for start in strided(t.index(), chunk, U as u32 * t.block_size()) {
            for first in Ranks::<N, EXACT>(comm).batches() {
                let item = |k: usize, u: usize| {
                    let (peer_index, pack) = (first + k as u32, start + u as u32 * t.block_size());
                    let (owner, offset) =
                        (comm.peer_at(peer_index), comm.peer_at(peer_index) * chunk + pack);
                    (
                        (peer_index < peers) & (pack < chunk) & window.reaches(offset),
                        owner,
                        pack,
                        offset,
                    )
                };
                let mut packs = [[Pack::ZERO; U]; N];
                unroll!(k < N => { unroll!(u < U => {
                    if let (true, owner, pack, offset) = item(k, u) {
                        packs[k][u] = load(owner, pack, offset);
                    }
                }) });
                unroll!(k < N => { unroll!(u < U => {
                    if let (true, owner, pack, offset) = item(k, u) {
                        store(owner, pack, offset, packs[k][u]);
                    }
                }) });
            }
        }
    }

    #[inline(always)]
    unsafe fn write(&self, t: Thread<'_>, output: Window, offset: u32, pack: Pack) {
        // SAFETY: the span is live, and whole if `EXACT`.
        unsafe {
            if EXACT && self.0.keeps_output != 0 && output.reaches(offset) {
                t.store(output.start.at(offset.into()), pack);
            } else {
                output.store::<EXACT>(t, offset, pack);
            }
        }
    }

    #[inline(always)]
    fn place(&self, inbox: Global<Pack>, slot: u32, pack: u32) -> Global<Pack> {
        inbox.at((slot * self.0.schedule.chunk + pack).into())
    }

    #[inline(always)]
    fn world(&self) -> u32 {
        Ranks::<N, EXACT>(&self.0.comm).world()
    }
}
