//! The Lamport protocol: data is its own arrival flag.
//!
//! Each rank has two *Lamport buffers*, and every word of them holds [`SENTINEL`] unless it is
//! carrying data. A sender stores into the receiver's buffer. The receiver polls until no word of
//! the slot is the sentinel, and *clears* the slot at once, by putting the sentinel back. A *round*
//! is one chunk of one call, and rounds alternate between the buffers.
//!
//! # Why clearing never erases data
//!
//! Rank A's store in round `n + 2` must land after rank B's clear of that slot in round `n`. In
//! every round, every column hears from every rank, and A starts `n + 2` only after `n + 1`. So it
//! is enough that B's clear is ordered before the stores of `n + 1` that A has seen:
//!
//! - If `n` ends a launch, all of B's clears are done before B's next launch sends anything,
//!   because a kernel waits for the previous launch before it touches a buffer. Hearing from B in
//!   any column will do, and so will its signature. PTX orders the end of a launch only before its own queue's next one, so
//!   this rests on the hardware: a clear is local, and by then has reached the cache that peers
//!   store through. Host memory has no such cache, and gets a fence in [`Lamport::open`].
//! - If `n` and `n + 1` are chunks of one launch, B's thread for a column clears, passes B's fence
//!   in [`Lamport::next_round`], and sends in that column. A's thread for the column reads that,
//!   passes A's fence, and reuses only the slots of its own column. The two fences are totally
//!   ordered, and A's cannot be the first, or its read would precede the store that it saw.
//! - If `n + 2` instead starts a new launch, A has heard from B in every column of `n + 1`, and
//!   those are all the columns of `n`, because chunks are equal. B has fenced, and A's end of
//!   launch stands in for its fence, as in the first case.
//!
//! A multicast store reaches a slot by another address than the poll and the clear. Both the store
//! and the poll are relaxed at system scope, so the poll sees it in the end. Using the slot again
//! takes an alias fence, which `next_round` has, or a grid that starts after the last has ended. So
//! the host never combines multicast with dependent launch.
//!
//! # Why no wait lasts for ever
//!
//! Threads take their columns in rising order, and send in a column before they wait in it. So the
//! lowest unfinished column has a running thread on every rank, whatever each rank's grid is, as
//! long as all blocks are resident. The host sizes the grids for that. The norm goes by rows: a
//! thread sends all its columns of a row before it waits in any, and the lowest unfinished row has
//! a running cluster on every rank.

use super::device_comm::{DeviceComm, Ranks};
use super::phase::Phase;
use super::wait;
use crate::float::{FloatType, branch_on_dtype};
use crate::reduce_op::ReduceOp;
use crate::unroll::unroll;
use crate::{Global, Pack, Thread};

/// An unwritten word. It is NaN in every element type, so replacing it with another NaN loses
/// nothing, where the usual -0 would lose the sign of zero.
pub const SENTINEL: u32 = u32::MAX;

/// What is sent in its place: another NaN.
pub const ESCAPE: u32 = SENTINEL - 1;

const EMPTY: Pack = Pack([SENTINEL; 4]);

/// The distance between the slots of one column: a cache line of packs.
pub const SLOT_STRIDE: u32 = 8;

/// Stands for no rank, where one may be left out.
pub const NOBODY: u32 = u32::MAX;

/// The slot of rank 0 in `column`. Neighbouring columns lie side by side, so that a warp's accesses
/// cover whole lines, and the layout does not depend on the message's length.
#[inline(always)]
pub const fn first_slot(column: u64, world: u32) -> u64 {
    let lane = column % SLOT_STRIDE as u64;
    (column - lane) * world as u64 + lane
}

/// A pack with no sentinel in it, and so fit to send.
#[derive(Clone, Copy)]
pub struct Payload(Pack);

impl Payload {
    /// For where no rank is left out, and so no `own` is needed.
    pub const NONE: Self = Self(Pack::ZERO);

    #[inline(always)]
    pub fn new(Pack(mut words): Pack) -> Self {
        unroll!(i < 4 => { words[i] = words[i].min(ESCAPE) });
        Self(Pack(words))
    }
}

/// One thread's access to the current round. Slots are counted in packs from the buffer's start.
pub struct Lamport<'a, const N: usize, const EXACT: bool> {
    pub(super) t: Thread<'a>,
    pub ranks: Ranks<'a, N, EXACT>,
    buffer: u32,
    multicast: Global<Pack>,
    expired: bool,
    /// Whether the thread has a column at this step. One that has none makes the same calls as the
    /// rest of its warp, and they do nothing.
    pub has_column: bool,
}

impl<'a, const N: usize, const EXACT: bool> Lamport<'a, N, EXACT> {
    /// Opens the launch's first round.
    ///
    /// # Safety
    /// Every thread of the grid makes this call, with what it has read. `comm` describes a live
    /// communicator, whose world is `N` if `EXACT`.
    #[inline(always)]
    pub unsafe fn open(t: Thread<'a>, comm: &'a DeviceComm, phase: Phase) -> Self {
        // SAFETY: the caller has the same duties.
        unsafe {
            Self::begin(t, comm);
            Self::in_phase(t, comm, phase)
        }
    }

    /// The first half of [`open`](Self::open), which does not wait for the phase to arrive.
    ///
    /// # Safety
    /// As there, and the previous launch has ended.
    #[inline(always)]
    pub unsafe fn begin(t: Thread<'a>, comm: &'a DeviceComm) {
        if !EXACT && comm.over_host != 0 {
            if t.index() == 0 {
                // Orders the clears of earlier launches before what follows the barrier.
                t.fence();
            }
            // SAFETY: the caller brings the whole block.
            unsafe { t.barrier() };
        }
        // Coming after the wait, this keeps a queue to two resident launches.
        if comm.admit_early != 0 {
            t.admit_next_launch();
        }
    }

    /// The second half, which a thread may repeat.
    ///
    /// # Safety
    /// The thread has passed [`begin`](Self::begin), and `phase` is what it has read.
    #[inline(always)]
    pub unsafe fn in_phase(t: Thread<'a>, comm: &'a DeviceComm, phase: Phase) -> Self {
        Self {
            t,
            ranks: Ranks(comm),
            buffer: if phase.is_second() { comm.buffer_packs } else { 0 },
            multicast: comm.multicast,
            expired: phase.has_failed(),
            has_column: true,
        }
    }

    /// Drops the code for multicast, in a kernel that is never launched with it.
    #[inline(always)]
    #[must_use]
    pub fn without_multicast(self) -> Self {
        Self { multicast: Global::new(0), ..self }
    }

    /// Whether the rank has given up. From then on this thread sends nothing and waits for nothing,
    /// and what it takes is not data. It must still come to the block's barriers.
    #[inline(always)]
    pub fn has_expired(&self) -> bool {
        self.expired
    }

    /// Lets the next launch start, if it could not from the beginning. Call this in a thread's last
    /// column once every rank is heard from, which shows that their blocks are resident.
    #[inline(always)]
    pub fn admit_next_launch(&self) {
        if self.ranks.0.admit_early == 0 && self.has_column {
            self.t.admit_next_launch();
        }
    }

    /// Moves on to the launch's next round.
    ///
    /// # Safety
    /// Every thread of the block makes this call.
    #[inline(always)]
    pub unsafe fn next_round(&mut self) {
        // The barriers extend one thread's fence to its block. A fence in every warp makes large
        // messages twice as slow on an H100.
        // SAFETY: the caller brings the whole block.
        unsafe {
            self.t.barrier();
            if self.t.index() == 0 {
                // Pairs with the same fence on each peer: see the module's argument.
                self.t.fence();
                if !self.multicast.is_null() {
                    self.t.fence_aliases();
                }
            }
            self.t.barrier();
        }
        self.buffer ^= self.ranks.0.buffer_packs;
    }

    /// The slot of `rank` in `column`.
    #[inline(always)]
    pub fn slot(&self, column: u32, rank: u32) -> u32 {
        first_slot(column.into(), self.ranks.world()) as u32 + rank * SLOT_STRIDE
    }

    /// Where the second half of the buffer starts.
    #[inline(always)]
    pub fn second_half(&self) -> u32 {
        self.ranks.0.buffer_packs / 2
    }

    /// Stores into a slot of the rank `first + k` places after this one. `k` is a constant.
    ///
    /// # Safety
    /// That is below the world size, `slot` lies in the buffer, and the rank takes it in this round.
    #[inline(always)]
    pub unsafe fn send(&self, (first, k): (u32, usize), slot: u32, payload: Payload) {
        // SAFETY: every rank has two buffers of the same size.
        unsafe {
            let workspace = self.ranks.workspace(self.t, first, k);
            if self.takes_part() {
                self.t.store_relaxed(workspace.at((self.buffer + slot).into()), payload.0);
            }
        }
    }

    /// The rank that such a [`broadcast`](Self::broadcast) leaves out: this one, or [`NOBODY`].
    /// Multicast reaches every rank.
    #[inline(always)]
    pub fn skipped_rank(&self, to_self: bool) -> u32 {
        if to_self | !self.multicast.is_null() { NOBODY } else { self.ranks.0.rank }
    }

    /// Stores into the same slot of every peer, and perhaps of this rank.
    ///
    /// # Safety
    /// `slot` lies in the buffer, and all but the [skipped rank](Self::skipped_rank) take it in this
    /// round.
    #[inline(always)]
    pub unsafe fn broadcast(&self, slot: u32, payload: Payload, to_self: bool) {
        // SAFETY: the ranks exist, and the caller vouches for the slot.
        unsafe {
            if self.multicast.is_null() {
                for first in self.ranks.batches() {
                    unroll!(k < N => {
                        if self.ranks.includes(first + k as u32, if to_self { NOBODY } else { 0 }) {
                            self.send((first, k), slot, payload);
                        }
                    });
                }
            } else if self.takes_part() {
                self.t.store_multicast(self.multicast.at((self.buffer + slot).into()), payload.0);
            }
        }
    }

    /// Takes one slot, which `sender` stores to.
    ///
    /// # Safety
    /// The slot lies in the buffer, and no other thread takes it in this round.
    #[inline(always)]
    pub unsafe fn take_one(&mut self, slot: u32, sender: u32) -> Pack {
        let (t, comm, mut pack) = (self.t, self.ranks.0, Pack::ZERO);
        let place = comm.own.at((self.buffer + slot).into());
        if self.takes_part() {
            // SAFETY: the caller vouches for the slot.
            unsafe {
                self.expired = !wait::until(t, comm, || {
                    pack = t.load_relaxed(place);
                    (!has_arrived(pack)).then_some(sender)
                });
                t.store_relaxed(place, EMPTY);
            }
        }
        pack
    }

    /// Takes the slots of ranks `first..first + N` in a column whose rank 0 has `first_slot`. The
    /// entries of `except` and of ranks past the world hold `own`.
    ///
    /// # Safety
    /// The whole warp makes this call. The column's slots lie in the buffer, and no other thread
    /// takes them in this round.
    #[inline(always)]
    pub unsafe fn take_batch(
        &mut self,
        first_slot: u32,
        first: u32,
        own: Payload,
        except: u32,
    ) -> [Pack; N] {
        let t = self.t;
        let start = self.ranks.0.own.at((self.buffer + first_slot + first * SLOT_STRIDE).into());
        let place = |k: usize| -> Global<Pack> { start.at(k as u64 * u64::from(SLOT_STRIDE)) };
        let mut packs = [own.0; N];
        let mut missing = [false; N];
        unroll!(k < N => { missing[k] = self.ranks.includes(first + k as u32, except) & self.takes_part() });
        // SAFETY: only the slots of ranks are touched, and the caller vouches for those.
        unsafe {
            self.expired |= !wait::until(
                t,
                self.ranks.0,
                #[inline(always)]
                || {
                    // All loads go out before the first is looked at.
                    unroll!(k < N => {
                        if missing[k] {
                            packs[k] = t.load_relaxed(place(k));
                        }
                    });
                    let mut any_missing = false;
                    unroll!(k < N => {
                        missing[k] = !has_arrived(packs[k]);
                        any_missing |= missing[k];
                    });
                    any_missing.then(|| first + lowest(missing))
                },
            );
            // Lanes leave the loop one by one, and would run all that follows one by one. Each has
            // sent all that the others' data can depend on.
            t.warp_barrier();
            unroll!(k < N => {
                if self.ranks.includes(first + k as u32, except) & self.has_column {
                    t.store_relaxed(place(k), EMPTY);
                }
            });
        }
        packs
    }

    /// Takes the slots in `column`, with `own` for that of `except`, and folds them: in rank order,
    /// in `f32`, with one final rounding.
    ///
    /// # Safety
    /// As for [`take_batch`](Self::take_batch).
    #[inline(always)]
    pub unsafe fn take_and_fold(
        &mut self,
        column: u32,
        own: Payload,
        except: u32,
        dtype: FloatType,
        op: ReduceOp,
    ) -> Pack {
        if EXACT {
            // SAFETY: the caller vouches for the column.
            let packs = unsafe { self.take_batch(self.slot(column, 0), 0, own, except) };
            return branch_on_dtype!(dtype, |dtype| op.fold(dtype, packs));
        }
        let mut folded = op.start();
        for first in self.ranks.batches() {
            // SAFETY: the caller vouches for the column.
            let packs = unsafe { self.take_batch(self.slot(column, 0), first, own, except) };
            op.take(&mut folded, dtype, packs, self.ranks.world() - first);
        }
        dtype.narrow(op.finish(folded, dtype, self.ranks.world()))
    }

    /// Whether this thread sends and takes data at this step.
    #[inline(always)]
    pub fn takes_part(&self) -> bool {
        self.has_column & !self.expired
    }
}

/// A 16-byte store may arrive word by word, so every word is checked.
#[inline(always)]
fn has_arrived(Pack([a, b, c, d]): Pack) -> bool {
    (a != SENTINEL) & (b != SENTINEL) & (c != SENTINEL) & (d != SENTINEL)
}

#[inline(always)]
fn lowest<const N: usize>(flags: [bool; N]) -> u32 {
    let mut lowest = 0;
    unroll!(k < N => {
        if flags[N - 1 - k] {
            lowest = (N - 1 - k) as u32;
        }
    });
    lowest
}
