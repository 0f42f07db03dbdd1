//! Where the summed packs of a row come from.
//!
//! As in the plain norm, a thread sends all its columns of a row before it waits for any. A general
//! kernel sends a rank's own packs to itself too, so that it never reads the input twice.

use super::Fusions;
use crate::Pack;
use crate::arch::target::opaque;
use crate::norm::place::Place;
use crate::norm::source::through_lamport;
use crate::protocol::chunks::Cursor;
use crate::protocol::lamport::{Lamport, NOBODY, Payload, SLOT_STRIDE};
use crate::reduce_op::ReduceOp;
use crate::unroll::{rolled, unroll};

/// One thread's part of one row, or of one stripe of [sharded](super::Shards) rows.
pub(super) struct Row<'a, const N: usize, const FAST: bool> {
    pub at: Place<'a, N, FAST>,
    pub fusions: &'a Fusions,
    pub number: u64,
    pub rank: u32,
    pub world: u32,
    /// Where it starts in a Lamport buffer.
    first_column: u32,
    is_last: bool,
}

/// The rows of its buffers that the epilogue works on. One past the last stands for none.
#[derive(Clone, Copy)]
pub(super) struct RowNumbers {
    pub residual: u64,
    pub output: u64,
}

/// Gives the epilogue a column's sums `N` at a time.
///
/// # Safety
/// Its methods need a launch that meets the conditions of its kernel's arguments. For each row,
/// every thread calls `take` for each batch of each load, and the two that share for each load if the
/// call has those results.
pub(super) trait Sums<const N: usize, const FAST: bool> {
    #[inline(always)]
    fn rows_of(row: &Row<'_, N, FAST>) -> RowNumbers {
        RowNumbers { residual: row.number, output: row.number }
    }

    unsafe fn take(&mut self, row: &Row<'_, N, FAST>, load: u32, first: u32) -> [Pack; N];

    /// Pack `k` of the residual's batch that starts at pack `index`. Past the end it is unspecified.
    #[inline(always)]
    unsafe fn residual(&self, row: &Row<'_, N, FAST>, index: u32, k: usize) -> Pack {
        // SAFETY: the caller has the same duties.
        unsafe { row.at.residual(Self::rows_of(row).residual, index, k) }
    }

    /// The batch's residual has been used, so its registers are free for the next row's loads.
    #[inline(always)]
    unsafe fn read_next(&mut self) {}

    /// Passes on a column's output, where the peers do not work it out themselves.
    #[inline(always)]
    unsafe fn share_output(&mut self, _: &Row<'_, N, FAST>, _load: u32, _: [Pack; N]) {}

    /// The same for its codes and their scale.
    #[inline(always)]
    unsafe fn share_codes(&mut self, _: &Row<'_, N, FAST>, _load: u32, _: [u32; 2], _scale: f32) {}

    fn has_expired(&self) -> bool;
}

/// Makes those sums from the input, which it reads `M` packs at a time.
///
/// # Safety
/// As for [`Sums`], and each row begins with `send` and ends with `end_row`.
pub(super) trait Source<const N: usize, const M: usize, const FAST: bool>:
    Sums<N, FAST>
{
    /// One batch of this rank's input, from its pack `first` on.
    unsafe fn read(row: &Row<'_, N, FAST>, load: u32, first: u32) -> [Pack; M];

    /// With `FAST`, the one batch has been read `ahead`.
    unsafe fn send(&mut self, row: &Row<'_, N, FAST>, ahead: [Pack; M]);

    #[inline(always)]
    unsafe fn end_row(&mut self, _: &Row<'_, N, FAST>) {}

    /// Moves on to the next chunk. Every thread of the block calls this.
    unsafe fn next_round(&mut self);
}

/// No all-reduce. It holds what was read ahead.
pub(super) struct Local<const N: usize>([Pack; N]);

pub(super) struct OneShot<'a, const N: usize, const EXACT: bool> {
    pub lamport: Lamport<'a, N, EXACT>,
    own: Payload,
}

pub(super) struct TwoShot<'a, const N: usize, const EXACT: bool> {
    pub lamport: Lamport<'a, N, EXACT>,
    /// This rank's latest result.
    sum: Payload,
}

impl<'a, const N: usize, const FAST: bool> Row<'a, N, FAST> {
    #[inline(always)]
    pub fn new(
        at: Place<'a, N, FAST>,
        fusions: &'a Fusions,
        cursor: Cursor,
        (rank, world): (u32, u32),
    ) -> Self {
        let (chunks, number) = (at.rows.chunks, cursor.in_message());
        let first_column = cursor.in_chunk().wrapping_mul(at.rows.columns);
        let is_last = cursor.next(chunks).is_past_end(chunks);
        // As in `fresh_index`.
        Self { at, fusions, number, rank: opaque(rank), world, first_column, is_last }
    }

    /// A row whose sum comes from elsewhere.
    #[inline(always)]
    pub fn summed(at: Place<'a, N, FAST>, fusions: &'a Fusions, number: u64) -> Self {
        Self { at, fusions, number, rank: 0, world: 1, first_column: 0, is_last: false }
    }

    /// The first `count` of `M` packs of the input. `place` gives each one's row, and its index there.
    ///
    /// # Safety
    /// As for [`Source`].
    #[inline(always)]
    pub unsafe fn input<const M: usize>(
        &self,
        count: u32,
        place: impl Fn(u32) -> (u64, u32),
    ) -> [Pack; M] {
        let (Place { t, rows, .. }, experts) = (self.at, &self.fusions.experts);
        let mut packs = [Pack::ZERO; M];
        // SAFETY: the launch's conditions cover the input and the experts.
        unsafe {
            if experts.top_k == 0 {
                unroll!(k < M => {
                    let (row, index) = place(k as u32);
                    let window = rows.window(rows.input, row, index).only_if((k as u32) < count);
                    packs[k] = window.load_rolled::<FAST>(t, 0);
                });
                return packs;
            }
            // One copy of the code serves all packs.
            for turn in rolled(0, count.min(M as u32)) {
                let (token, index) = place(turn);
                // As many rows are in flight as the registers allow.
                let pack = match (FAST, M) {
                    (true, 1) => experts.finalize::<8, true>(t, rows, token, index),
                    (true, _) => experts.finalize::<4, true>(t, rows, token, index),
                    (false, _) => experts.finalize::<2, false>(t, rows, token, index),
                };
                unroll!(k < M => { packs[k] = if turn == k as u32 { pack } else { packs[k] } });
            }
        }
        packs
    }

    /// Points `lamport` at the column of `load`, and returns that column.
    #[inline(always)]
    pub fn attend<const M: usize>(&self, lamport: &mut Lamport<'_, M, FAST>, load: u32) -> u32 {
        lamport.has_column = self.at.has_column(load);
        self.first_column + self.at.column(load)
    }

    /// The rank that many places after this one. `distance` is below twice the world size.
    #[inline(always)]
    pub fn rank_after(&self, distance: u32) -> u32 {
        let number = self.rank + distance;
        if FAST { number % self.world.max(1) } else { number.min(number.wrapping_sub(self.world)) }
    }

    /// The first shot of two: sends each pack that `read` gives to its owner. With `FAST`, it keeps
    /// and returns this rank's own.
    ///
    /// # Safety
    /// As for [`Source`].
    #[inline(always)]
    pub unsafe fn scatter<const M: usize>(
        &self,
        lamport: &mut Lamport<'_, M, FAST>,
        read: impl Fn(u32, u32) -> [Pack; M],
    ) -> Payload {
        let mut own = Pack::ZERO;
        for load in 0..self.at.loads() {
            let column = self.attend(lamport, load);
            // SAFETY: the launch's conditions cover the slots, and `fold` takes this rank's own.
            unsafe {
                for first in lamport.ranks.batches() {
                    lamport.scatter(column, first, read(load, first), &mut own);
                }
                if !FAST {
                    lamport.send((0, 0), lamport.slot(column, self.rank), Payload::new(own));
                }
            }
        }
        Payload::new(own)
    }

    /// Sums what all ranks sent in the column of `load`, with `own` for the rank that is `skipped`.
    ///
    /// # Safety
    /// As for [`Source`].
    #[inline(always)]
    pub unsafe fn fold<const M: usize>(
        &self,
        lamport: &mut Lamport<'_, M, FAST>,
        load: u32,
        (own, skipped): (Payload, u32),
    ) -> Pack {
        let (column, dtype) = (self.attend(lamport, load), self.at.rows.dtype);
        // SAFETY: the launch's conditions cover the slots.
        let sum = unsafe { lamport.take_and_fold(column, own, skipped, dtype, ReduceOp::Sum) };
        if self.is_last && load + 1 == self.at.loads() {
            lamport.admit_next_launch();
        }
        sum
    }

    /// The rank that [`scatter`](Self::scatter) sends nothing to.
    #[inline(always)]
    pub fn skipped_by_scatter(&self) -> u32 {
        if FAST { self.rank } else { NOBODY }
    }
}

impl<const N: usize> Local<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([Pack::ZERO; N])
    }
}

impl<const N: usize, const FAST: bool> Source<N, N, FAST> for Local<N> {
    #[inline(always)]
    unsafe fn read(row: &Row<'_, N, FAST>, load: u32, _: u32) -> [Pack; N] {
        let index = row.at.fresh_index(load);
        // SAFETY: the caller has the same duties.
        unsafe { row.input(N as u32, |k| (row.number, index + k * SLOT_STRIDE)) }
    }

    #[inline(always)]
    unsafe fn send(&mut self, _: &Row<'_, N, FAST>, ahead: [Pack; N]) {
        self.0 = ahead;
    }

    #[inline(always)]
    unsafe fn next_round(&mut self) {}
}

impl<const N: usize, const FAST: bool> Sums<N, FAST> for Local<N> {
    #[inline(always)]
    unsafe fn take(&mut self, row: &Row<'_, N, FAST>, load: u32, first: u32) -> [Pack; N] {
        // SAFETY: the caller has the same duties.
        if FAST { self.0 } else { unsafe { Self::read(row, load, first) } }
    }

    #[inline(always)]
    fn has_expired(&self) -> bool {
        false
    }
}

impl<'a, const N: usize, const EXACT: bool> OneShot<'a, N, EXACT> {
    #[inline(always)]
    pub fn new(lamport: Lamport<'a, N, EXACT>) -> Self {
        Self { lamport, own: Payload::NONE }
    }
}

impl<const N: usize, const EXACT: bool> Source<1, 1, EXACT> for OneShot<'_, N, EXACT> {
    #[inline(always)]
    unsafe fn read(row: &Row<'_, 1, EXACT>, load: u32, _: u32) -> [Pack; 1] {
        // SAFETY: the caller has the same duties.
        unsafe { row.input(1, |_| (row.number, row.at.fresh_index(load))) }
    }

    #[inline(always)]
    unsafe fn send(&mut self, row: &Row<'_, 1, EXACT>, ahead: [Pack; 1]) {
        for load in 0..row.at.loads() {
            let column = row.attend(&mut self.lamport, load);
            // SAFETY: the launch's conditions cover the input and the slot.
            unsafe {
                let [pack] = if EXACT { ahead } else { Self::read(row, load, 0) };
                self.own = Payload::new(pack);
                self.lamport.broadcast(self.lamport.slot(column, row.rank), self.own, !EXACT);
            }
        }
    }

    through_lamport!(next_round);
}

impl<const N: usize, const EXACT: bool> Sums<1, EXACT> for OneShot<'_, N, EXACT> {
    #[inline(always)]
    unsafe fn take(&mut self, row: &Row<'_, 1, EXACT>, load: u32, _: u32) -> [Pack; 1] {
        let own = (self.own, self.lamport.skipped_rank(!EXACT));
        // SAFETY: the caller has the same duties.
        [unsafe { row.fold(&mut self.lamport, load, own) }]
    }

    through_lamport!(has_expired);
}

impl<'a, const N: usize, const EXACT: bool> TwoShot<'a, N, EXACT> {
    #[inline(always)]
    pub fn new(lamport: Lamport<'a, N, EXACT>) -> Self {
        Self { lamport, sum: Payload::NONE }
    }
}

impl<const N: usize, const EXACT: bool> Source<N, N, EXACT> for TwoShot<'_, N, EXACT> {
    /// The packs are those of the owners from `first` places after this rank on.
    #[inline(always)]
    unsafe fn read(row: &Row<'_, N, EXACT>, load: u32, first: u32) -> [Pack; N] {
        let index = row.at.fresh_index(load);
        let place = |k| (row.number, index + row.rank_after(first + k) * SLOT_STRIDE);
        // SAFETY: the caller has the same duties.
        unsafe { row.input(row.world - first, place) }
    }

    #[inline(always)]
    unsafe fn send(&mut self, row: &Row<'_, N, EXACT>, ahead: [Pack; N]) {
        let lamport = &mut self.lamport;
        // SAFETY: the caller has the same duties, and `take` takes the results.
        unsafe {
            let own = row.scatter(
                lamport,
                #[inline(always)]
                |load, first| if EXACT { ahead } else { Self::read(row, load, first) },
            );
            for load in 0..row.at.loads() {
                self.sum = Payload::new(row.fold(lamport, load, (own, row.skipped_by_scatter())));
                let column = row.attend(lamport, load);
                let slot = lamport.second_half() + lamport.slot(column, row.rank);
                lamport.broadcast(slot, self.sum, !EXACT);
            }
        }
    }

    through_lamport!(next_round);
}

impl<const N: usize, const EXACT: bool> Sums<N, EXACT> for TwoShot<'_, N, EXACT> {
    #[inline(always)]
    unsafe fn take(&mut self, row: &Row<'_, N, EXACT>, load: u32, first: u32) -> [Pack; N] {
        let column = row.attend(&mut self.lamport, load);
        // SAFETY: the launch's conditions cover the slots.
        unsafe { self.lamport.gather(column, first, self.sum, self.lamport.skipped_rank(!EXACT)) }
    }

    through_lamport!(has_expired);
}
