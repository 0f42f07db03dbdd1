//! The norm as the last step of the [two-shot over channels](crate::collective::raw_two_shot).
//!
//! It is the same on the wire, so a rank whose buffers do not suit it runs the two in turn. A block is
//! one or more *teams* of warps, which take a step's rows side by side. Each thread loads its
//! packs of the next row while the team adds up the squares of this one. A prefetch of the residual
//! would push the inboxes out of the L2 cache.

use super::Rows;
use super::epilogue::{add, opaque_pack, scale_of, weigh};
use super::place::Place;
use super::row_sum::RowSum;
use crate::collective::raw_two_shot::{self, SEGMENT, Steps};
use crate::float::with_dtype;
use crate::protocol::channel::{Program, Step};
use crate::protocol::lamport::SLOT_STRIDE;
use crate::protocol::launch;
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Thread};

/// The packs of a row that each thread takes.
pub const WIDTH: usize = 4;

/// A launch is sound if both parts are, for a sum of whole spans. A team stands for the rows' cluster
/// and has one load of [`WIDTH`] packs, but it stages nothing and may have no row. A block is whole teams
/// and has [`shared_bytes`], and the chunks of all owners together are `step_rows` whole rows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub exchange: raw_two_shot::Args,
    pub rows: Rows,
    pub step_rows: u32,
    /// `⌈2⁴⁰ / chunk⌉`. The chunks of all owners together have fewer than 2²⁰ packs.
    pub chunk_reciprocal: u64,
}

pub const fn shared_bytes(block: u32) -> u32 {
    RowSum::end_bytes(block * WIDTH as u32)
}

/// For exactly `N` ranks. A lane folds `U` packs of each at a time.
pub struct OverChannels<const N: usize, const U: usize>;

/// The rows whose sums have arrived by one step, as one thread takes them.
///
/// # Safety
/// Its methods need a launch that meets the conditions of [`Args`]. In place, a row is written in a
/// later step than any that reads it.
#[derive(Clone, Copy)]
pub(super) struct Arrived<'a, const N: usize, const U: usize, const EXACT: bool> {
    args: &'a Args,
    at: Place<'a, WIDTH, true>,
    step: Step<'a>,
    first: u64,
    count: u32,
}

/// One thread's packs of a row. Those past its end are zero.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    pub sums: [Pack; WIDTH],
    pub residual: [Pack; WIDTH],
}

struct Fused<'a, const N: usize, const U: usize> {
    args: &'a Args,
    at: Place<'a, WIDTH, true>,
    sum: RowSum,
}

impl<'a, const N: usize, const U: usize, const EXACT: bool> Arrived<'a, N, U, EXACT> {
    /// Does the step's work on its two later chunks. The whole block makes this call.
    #[inline(always)]
    pub unsafe fn after_exchange(
        args: &'a Args,
        at: Place<'a, WIDTH, true>,
        step: Step<'a>,
    ) -> Self {
        let (Place { t, rows, .. }, step_rows) = (at, args.step_rows);
        let first = step.chunk_number(2).wrapping_mul(step_rows.into());
        let left = step.chunk(2).map_or(0, |_| rows.count.saturating_sub(first));
        let count = left.min(step_rows.into()) as u32;
        // SAFETY: the conditions of `Args` cover the rows and the slots.
        unsafe {
            Steps::<N, U, EXACT, true>(&args.exchange).scatter_and_reduce::<SEGMENT>(t, step)
        };
        Self { args, at, step, first, count }
    }

    /// For each turn, which of the step's rows is this team's. All teams take the same turns, so the
    /// last may be past the end.
    #[inline(always)]
    pub fn turns(self) -> impl Iterator<Item = u32> {
        let (own, teams) = self.at.among_teams();
        strided(0, self.count, teams).map(move |first| first + own)
    }

    /// Its number in the message, or one past the last if it does not exist.
    #[inline(always)]
    pub fn number(self, row: u32) -> u64 {
        if row < self.count { self.first + u64::from(row) } else { self.at.rows.count }
    }

    #[inline(always)]
    pub unsafe fn load_first(self) -> Loaded {
        // SAFETY: the caller has the same duties.
        unsafe { self.load(self.at.among_teams().0) }
    }

    /// The team's row in the turn after that of `row`.
    #[inline(always)]
    pub unsafe fn load_after(self, row: u32) -> Loaded {
        // SAFETY: the caller has the same duties.
        unsafe { self.load(row + self.at.among_teams().1) }
    }

    #[inline(always)]
    unsafe fn load(self, row: u32) -> Loaded {
        let (at @ Place { t, rows, .. }, Args { exchange, chunk_reciprocal, .. }) =
            (self.at, self.args);
        let (row_packs, mut sums) = (rows.row_bytes / Pack::BYTES as u32, [Pack::ZERO; WIDTH]);
        let first_pack = at.fresh_index(0);
        // SAFETY: the conditions of `Args` cover the residual. An owner is a rank, and has folded the pack.
        unsafe {
            let residual = load_column(at, rows.residual, Some(self.number(row)));
            unroll!(k < WIDTH => {
                let in_row = first_pack + k as u32 * SLOT_STRIDE;
                if (row < self.count) & (in_row < row_packs) {
                    let in_step = row * row_packs + in_row;
                    let owner = ((u64::from(in_step) * chunk_reciprocal) >> 40) as u32;
                    let slot = Steps::<N, U, EXACT, true>(exchange).result(self.step, owner);
                    sums[k] = t.load(slot.at((in_step - owner * exchange.schedule.chunk).into()));
                }
            });
            Loaded { sums, residual }
        }
    }
}

impl<const N: usize, const U: usize> Kernel for OverChannels<N, U> {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let Args { exchange: raw_two_shot::Args { comm, schedule, .. }, rows, .. } = args;
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            launch::run::<true>(
                t,
                comm,
                #[inline(always)]
                |t| {
                    let at = Place::in_teams(t, rows);
                    schedule.run(t, comm, &mut Fused::<N, U> { args, at, sum: RowSum::new(at) })
                },
            )
        }
    }
}

impl<const N: usize, const U: usize> Program for Fused<'_, N, U> {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        let at @ Place { rows, .. } = self.at;
        let offset = |k: usize| k as u32 * SLOT_STRIDE;
        // SAFETY: the conditions of `Args` cover the rows, and the whole block takes every turn.
        unsafe {
            let arrived = Arrived::<N, U, true>::after_exchange(self.args, at, step);
            if arrived.count == 0 {
                return;
            }
            let (mut next, mut weights) =
                (arrived.load_first(), load_column(at, rows.weight, None));
            for row in arrived.turns() {
                let (Loaded { sums: mut packs, residual }, mut squares) = (next, [0.0; WIDTH]);
                if !rows.bias.is_null() {
                    let bias = load_column(at, rows.bias, None);
                    unroll!(k < WIDTH => { packs[k] = add(rows.dtype, packs[k], bias[k]).0 });
                }
                with_dtype!(rows.dtype, |dtype| unroll!(k < WIDTH => {
                    (packs[k], squares[k]) = add(dtype, packs[k], residual[k]);
                }));
                let new = rows.window(rows.new_residual, arrived.number(row), at.fresh_index(0));
                unroll!(k < WIDTH => { new.store::<true>(t, offset(k), packs[k]) });
                next = arrived.load_after(row);

                self.sum.add::<WIDTH, false>(t, at.fresh_index(0), WIDTH as u32, squares);
                let scale = scale_of(self.sum.total::<false, false>(t), rows.hidden, rows.epsilon);
                let output = rows.window(rows.output, arrived.number(row), at.fresh_index(0));
                with_dtype!(rows.dtype, |dtype| unroll!(k < WIDTH => {
                    (packs[k], weights[k]) = (opaque_pack(packs[k]), opaque_pack(weights[k]));
                    let normed = weigh(dtype, packs[k], scale, weights[k], rows.weight_offset);
                    output.store::<true>(t, offset(k), normed);
                }));
            }
        }
    }
}

/// This thread's packs of a `row` of one of the launch's buffers. One that has only one row stays in the
/// cache, because all blocks would queue up for its few lines.
#[inline(always)]
unsafe fn load_column(
    at: Place<'_, WIDTH, true>,
    buffer: Global<Pack>,
    row: Option<u64>,
) -> [Pack; WIDTH] {
    let column = at.rows.window(buffer, row.unwrap_or(0), at.fresh_index(0)).kept_if(row.is_none());
    let mut packs = [Pack::ZERO; WIDTH];
    // SAFETY: the caller vouches for the buffer.
    unroll!(k < WIDTH => { packs[k] = unsafe { column.load::<true>(at.t, k as u32 * SLOT_STRIDE) } });
    packs
}
