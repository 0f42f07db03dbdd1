//! The sharded residual: a two-shot whose owners have whole rows, and normalise them between the
//! shots.
//!
//! A cluster takes a *stripe*, which is one row of each owner, and a column is the same pack of each
//! of those rows. An owner that has run out of rows takes part with an empty one, so every column
//! hears from every rank.
//!
//! The results travel in the second half of the buffer: the output if the call keeps it, and then
//! the codes if it has any. Codes take half the room, so of eight neighbouring columns, four carry
//! the codes of all, one a scale where that changes, and the others nothing.

use super::source::{Row, RowNumbers, Source, Sums};
use crate::Pack;
use crate::arch::target::opaque;
use crate::norm::source::through_lamport;
use crate::protocol::lamport::{Lamport, Payload, SENTINEL, SLOT_STRIDE};
use crate::unroll::{rolled, unroll};

/// Of eight neighbouring columns, the one that carries their scale. Those before it have the codes.
const SCALE_LANE: u32 = SLOT_STRIDE / 2;

/// Rank `c` of `W` owns the rows from `⌊c·R/W⌋` to the next such, where `R` is `each·W + extra`.
///
/// A launch is sound if both residuals hold just this rank's rows, the chunks count stripes, and a
/// chunk fits half a Lamport buffer, or a quarter if the call has both output and codes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Shards {
    pub each: u64,
    pub extra: u32,
}

pub(super) struct Exchange<'a, const N: usize, const EXACT: bool> {
    pub lamport: Lamport<'a, N, EXACT>,
    own: Payload,
}

impl<const FAST: bool> Row<'_, 1, FAST> {
    /// The stripe's row of `owner`, or one past the last.
    #[inline(always)]
    fn of_owner(&self, owner: u32) -> u64 {
        // Hoisted out of the stripes, the owners' bounds would spill.
        let (Shards { each, extra }, owner) = (self.fusions.shards, opaque(owner));
        let first =
            |rank: u32| u64::from(rank) * each + u64::from(rank * extra / self.world.max(1));
        let row = first(owner) + self.number;
        if row < first(owner + 1) { row } else { self.at.rows.count }
    }
}

impl<'a, const N: usize, const EXACT: bool> Exchange<'a, N, EXACT> {
    #[inline(always)]
    pub fn new(lamport: Lamport<'a, N, EXACT>) -> Self {
        Self { lamport, own: Payload::NONE }
    }

    /// Points the buffer at the output or the codes of a column, and returns the slot of rank 0.
    #[inline(always)]
    fn attend_result(&mut self, row: &Row<'_, 1, EXACT>, load: u32, is_codes: bool) -> u32 {
        let (rows, mut column) = (row.at.rows, row.attend(&mut self.lamport, load));
        if is_codes {
            let (index, lane) = (row.at.fresh_index(load), column % SLOT_STRIDE);
            let has_scale = row.fusions.codes.has_scale_at(rows, index - lane);
            self.lamport.has_column &= (lane < SCALE_LANE) | ((lane == SCALE_LANE) & has_scale);
            column += row.fusions.keeps_output.min(1) * rows.chunks.each * rows.columns;
        }
        self.lamport.second_half() + self.lamport.slot(column, 0)
    }
}

impl<const N: usize, const EXACT: bool> Source<1, N, EXACT> for Exchange<'_, N, EXACT> {
    /// The packs are those of the owners from `first` places after this rank on.
    #[inline(always)]
    unsafe fn read(row: &Row<'_, 1, EXACT>, load: u32, first: u32) -> [Pack; N] {
        let place = |k| (row.of_owner(row.rank_after(first + k)), row.at.fresh_index(load));
        // SAFETY: the caller has the same duties.
        unsafe { row.input(row.world - first, place) }
    }

    #[inline(always)]
    unsafe fn send(&mut self, row: &Row<'_, 1, EXACT>, ahead: [Pack; N]) {
        // SAFETY: the caller has the same duties.
        self.own = unsafe {
            row.scatter(
                &mut self.lamport,
                #[inline(always)]
                |load, first| if EXACT { ahead } else { Self::read(row, load, first) },
            )
        };
    }

    /// Takes the other owners' results, and stores them.
    #[inline(always)]
    unsafe fn end_row(&mut self, row: &Row<'_, 1, EXACT>) {
        let (t, rows, codes) = (row.at.t, row.at.rows, &row.fusions.codes);
        let skipped = self.lamport.skipped_rank(false);
        // Result 0 is the output, and result 1 the codes.
        for result in rolled((row.fusions.keeps_output == 0).into(), 1 + u32::from(codes.exist())) {
            for load in 0..row.at.loads() {
                let (slot, index) =
                    (self.attend_result(row, load, result == 1), row.at.fresh_index(load));
                let lane = index % SLOT_STRIDE;
                for first in self.lamport.ranks.batches() {
                    // SAFETY: the launch's conditions cover the slots and the outputs. Of the input,
                    // an output can overwrite only this thread's packs of the stripe, which are sent.
                    unsafe {
                        let packs = self.lamport.take_batch(slot, first, Payload::NONE, skipped);
                        unroll!(k < N => {
                            let owner = first + k as u32;
                            if self.lamport.ranks.includes(owner, row.rank) & self.lamport.takes_part() {
                                let (number, Pack([a, b, c, d])) = (row.of_owner(owner), packs[k]);
                                if result == 0 {
                                    rows.window(rows.output, number, index).store_rolled::<EXACT>(t, 0, packs[k]);
                                } else if lane == SCALE_LANE {
                                    codes.store_scale(t, rows, number, index - lane, f32::from_bits(a));
                                } else {
                                    codes.store::<EXACT>(t, rows, number, index + lane, [a, b]);
                                    codes.store::<EXACT>(t, rows, number, index + lane + 1, [c, d]);
                                }
                            }
                        });
                    }
                }
            }
        }
    }

    through_lamport!(next_round);
}

impl<const N: usize, const EXACT: bool> Sums<1, EXACT> for Exchange<'_, N, EXACT> {
    #[inline(always)]
    fn rows_of(row: &Row<'_, 1, EXACT>) -> RowNumbers {
        let output = row.of_owner(row.rank);
        RowNumbers {
            residual: if output < row.at.rows.count { row.number } else { output },
            output,
        }
    }

    #[inline(always)]
    unsafe fn take(&mut self, row: &Row<'_, 1, EXACT>, load: u32, _: u32) -> [Pack; 1] {
        // SAFETY: the caller has the same duties.
        [unsafe { row.fold(&mut self.lamport, load, (self.own, row.skipped_by_scatter())) }]
    }

    #[inline(always)]
    unsafe fn share_output(&mut self, row: &Row<'_, 1, EXACT>, load: u32, [pack]: [Pack; 1]) {
        let slot = self.attend_result(row, load, false) + row.rank * SLOT_STRIDE;
        // SAFETY: the launch's conditions cover the slot, and `end_row` takes it.
        unsafe { self.lamport.broadcast(slot, Payload::new(pack), false) }
    }

    #[inline(always)]
    unsafe fn share_codes(
        &mut self,
        row: &Row<'_, 1, EXACT>,
        load: u32,
        codes: [u32; 2],
        scale: f32,
    ) {
        let (t, lane) = (row.at.t, row.at.t.lane() % SLOT_STRIDE);
        // A lane that has given up has spoilt the row's sum, so the peers must not get the whole row.
        // It marks its codes, with a word that four codes never make, and nobody sends those.
        let codes = if self.lamport.has_expired() { [SENTINEL; 2] } else { codes };
        let (from, mut words) = (t.lane() - lane + 2 * lane % SLOT_STRIDE, [0; 4]);
        // SAFETY: the caller brings the warp. The launch's conditions cover the slot, and `end_row`
        // takes it.
        unsafe {
            unroll!(i < 4 => { words[i] = t.shuffle(u32::MAX, codes[i % 2], from + i as u32 / 2) });
            let slot = self.attend_result(row, load, true) + row.rank * SLOT_STRIDE;
            self.lamport.has_column &= (words[0] != SENTINEL) & (words[2] != SENTINEL);
            words[0] = if lane == SCALE_LANE { scale.to_bits() } else { words[0] };
            self.lamport.broadcast(slot, Payload::new(Pack(words)), false);
        }
    }

    through_lamport!(has_expired);
}
