//! Where the summed packs of a row come from.
//!
//! A thread sends all its columns of a row before it waits for any, so that several loads cost one
//! trip between the GPUs.

use super::place::Place;
use crate::Pack;
use crate::arch::target::opaque;
use crate::protocol::chunks::Cursor;
use crate::protocol::lamport::{Lamport, Payload, SLOT_STRIDE};
use crate::protocol::two_shot::load_batch;
use crate::reduce_op::ReduceOp;

/// One thread's part of one row of the input.
pub(super) struct Input<'a, const N: usize, const FAST: bool> {
    at: Place<'a, N, FAST>,
    row: u64,
    /// Where the row starts in a Lamport buffer.
    first_column: u32,
    is_last_row: bool,
    /// The pack of a column that a batch of loads counts from.
    origin: u32,
    /// With `FAST`, the first load, which is under way from the moment that this is made.
    ahead: [Pack; N],
}

/// Gives a column's packs `N` at a time.
///
/// # Safety
/// Its methods need a launch that meets the conditions of its kernel's arguments. For each row,
/// every thread calls `send`, and then `take` for each batch of each load.
pub(super) trait Source<const N: usize, const FAST: bool> {
    const READS_INPUT: bool = true;
    unsafe fn send(&mut self, input: &Input<'_, N, FAST>);
    unsafe fn take(&mut self, input: &Input<'_, N, FAST>, load: u32, first: u32) -> [Pack; N];
    /// Moves on to the next chunk. Every thread of the block calls this.
    unsafe fn next_round(&mut self);
    fn has_expired(&self) -> bool;
}

pub(super) struct Local;

pub(super) struct OneShot<'a, const N: usize, const EXACT: bool> {
    lamport: Lamport<'a, N, EXACT>,
}

/// Without `SENDS`, an earlier launch has done that part.
pub(super) struct TwoShot<'a, const N: usize, const EXACT: bool, const SENDS: bool> {
    lamport: Lamport<'a, N, EXACT>,
    /// This rank's latest result.
    sum: Payload,
}

/// The methods that a source leaves to its field `lamport`.
macro_rules! through_lamport {
    () => {
        through_lamport!(next_round);
        through_lamport!(has_expired);
    };
    (next_round) => {
        #[inline(always)]
        unsafe fn next_round(&mut self) {
            // SAFETY: the caller brings the whole block.
            unsafe { self.lamport.next_round() }
        }
    };
    (has_expired) => {
        #[inline(always)]
        fn has_expired(&self) -> bool {
            self.lamport.has_expired()
        }
    };
}

pub(super) use through_lamport;

impl<'a, const N: usize, const FAST: bool> Input<'a, N, FAST> {
    /// # Safety
    /// As for [`Source`].
    #[inline(always)]
    pub unsafe fn new(
        at: Place<'a, N, FAST>,
        cursor: Cursor,
        is_read: bool,
        origin: Option<u32>,
    ) -> Self {
        let (row, chunks) = (cursor.in_message(), at.rows.chunks);
        // Hoisted out of the rows, each pack's offset would take a register.
        let origin = origin.map_or(0, opaque);
        let mut ahead = [Pack::ZERO; N];
        if FAST && is_read {
            let column = at.window(at.rows.input, row, 0);
            // SAFETY: the launch's conditions cover the input.
            ahead = unsafe { load_batch::<N, FAST>(at.t, column, (origin, 0), at.width) };
        }
        let first_column = cursor.in_chunk().wrapping_mul(at.rows.columns);
        let is_last_row = cursor.next(chunks).is_past_end(chunks);
        Self { at, row, first_column, is_last_row, origin, ahead }
    }

    #[inline(always)]
    unsafe fn batch(&self, load: u32, first: u32) -> [Pack; N] {
        let at = self.at;
        if FAST && load == 0 {
            return self.ahead;
        }
        // SAFETY: the launch's conditions cover the input.
        unsafe {
            load_batch::<N, FAST>(
                at.t,
                at.window(at.rows.input, self.row, load),
                (self.origin, first),
                at.width,
            )
        }
    }

    /// Points `lamport` at the column of `load`, and returns that column.
    #[inline(always)]
    fn attend<const M: usize>(&self, lamport: &mut Lamport<'_, M, FAST>, load: u32) -> u32 {
        lamport.has_column = self.at.has_column(load);
        self.first_column + self.at.column(load)
    }

    #[inline(always)]
    fn is_last(&self, load: u32) -> bool {
        self.is_last_row && load + 1 == self.at.loads()
    }
}

impl<const N: usize, const FAST: bool> Source<N, FAST> for Local {
    #[inline(always)]
    unsafe fn send(&mut self, _: &Input<'_, N, FAST>) {}

    #[inline(always)]
    unsafe fn take(&mut self, input: &Input<'_, N, FAST>, load: u32, first: u32) -> [Pack; N] {
        // SAFETY: the caller has the same duties.
        unsafe { input.batch(load, first) }
    }

    #[inline(always)]
    unsafe fn next_round(&mut self) {}

    #[inline(always)]
    fn has_expired(&self) -> bool {
        false
    }
}

impl<'a, const N: usize, const EXACT: bool> OneShot<'a, N, EXACT> {
    #[inline(always)]
    pub fn new(lamport: Lamport<'a, N, EXACT>) -> Self {
        Self { lamport }
    }
}

impl<const N: usize, const EXACT: bool> Source<1, EXACT> for OneShot<'_, N, EXACT> {
    #[inline(always)]
    unsafe fn send(&mut self, input: &Input<'_, 1, EXACT>) {
        let lamport = &mut self.lamport;
        for load in 0..input.at.loads() {
            let column = input.attend(lamport, load);
            let slot = lamport.slot(column, lamport.ranks.0.rank);
            // SAFETY: the launch's conditions cover the input and the slot.
            unsafe { lamport.broadcast(slot, Payload::new(input.batch(load, 0)[0]), false) };
        }
    }

    #[inline(always)]
    unsafe fn take(&mut self, input: &Input<'_, 1, EXACT>, load: u32, _: u32) -> [Pack; 1] {
        // SAFETY: the launch's conditions cover the input and the slots.
        unsafe {
            let own = Payload::new(input.batch(load, 0)[0]);
            let column = input.attend(&mut self.lamport, load);
            let sum = self.lamport.take_and_fold(
                column,
                own,
                self.lamport.skipped_rank(false),
                input.at.rows.dtype,
                ReduceOp::Sum,
            );
            if input.is_last(load) {
                self.lamport.admit_next_launch();
            }
            [sum]
        }
    }

    through_lamport!();
}

impl<'a, const N: usize, const EXACT: bool, const SENDS: bool> TwoShot<'a, N, EXACT, SENDS> {
    #[inline(always)]
    pub fn new(lamport: Lamport<'a, N, EXACT>) -> Self {
        Self { lamport, sum: Payload::NONE }
    }

    /// A rank's own result comes through its Lamport buffers like the others', unless it can be
    /// kept.
    #[inline(always)]
    fn sends_to_self(input: &Input<'_, N, EXACT>) -> bool {
        !(SENDS && input.at.is_single())
    }
}

impl<const N: usize, const EXACT: bool, const SENDS: bool> Source<N, EXACT>
    for TwoShot<'_, N, EXACT, SENDS>
{
    const READS_INPUT: bool = SENDS;

    #[inline(always)]
    unsafe fn send(&mut self, input: &Input<'_, N, EXACT>) {
        if !SENDS {
            return;
        }
        let (at, mut own) = (input.at, Pack::ZERO);
        // SAFETY: the launch's conditions cover the input and the slots.
        unsafe {
            for load in 0..at.loads() {
                let column = input.attend(&mut self.lamport, load);
                for first in at.batches() {
                    self.lamport.scatter(column, first, input.batch(load, first), &mut own);
                }
            }
            for load in 0..at.loads() {
                let column = input.attend(&mut self.lamport, load);
                if at.loads() > 1 {
                    let offset = self.lamport.ranks.0.rank * SLOT_STRIDE;
                    own = at.window(at.rows.input, input.row, load).load::<EXACT>(at.t, offset);
                }
                self.sum = self.lamport.reduce(
                    column,
                    own,
                    Self::sends_to_self(input),
                    at.rows.dtype,
                    ReduceOp::Sum,
                );
                if input.is_last(load) {
                    self.lamport.admit_next_launch();
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn take(&mut self, input: &Input<'_, N, EXACT>, load: u32, first: u32) -> [Pack; N] {
        let column = input.attend(&mut self.lamport, load);
        // SAFETY: the launch's conditions cover the slots.
        unsafe {
            self.lamport.gather(
                column,
                first,
                self.sum,
                self.lamport.skipped_rank(Self::sends_to_self(input)),
            )
        }
    }

    through_lamport!();
}
