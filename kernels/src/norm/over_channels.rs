//! The norm as the last step of the [two-shot over channels](crate::collective::raw_two_shot).
//!
//! It is the same on the wire, so a rank whose buffers do not suit it runs the two in turn.

use super::Rows;
use super::epilogue::Epilogue;
use super::place::Place;
use crate::collective::raw_two_shot::{self, Steps};
use crate::protocol::channel::{Program, Step};
use crate::protocol::lamport::SLOT_STRIDE;
use crate::protocol::launch;
use crate::unroll::{strided, unroll};
use crate::{Kernel, Pack, Thread};

/// The packs of a row that each thread takes.
pub const WIDTH: usize = 4;

/// A launch is sound if both parts are, for a sum of whole spans among `N` ranks. The rows are
/// staged, with one load of [`WIDTH`] packs and no cluster, and the chunks of all owners together
/// are `step_rows` whole rows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub exchange: raw_two_shot::Args,
    pub rows: Rows,
    pub step_rows: u32,
    /// `⌈2⁴⁰ / chunk⌉`. The chunks of all owners together have fewer than 2²⁰ packs.
    pub chunk_reciprocal: u64,
}

/// A lane folds `U` packs of each of `N` ranks at a time.
pub struct OverChannels<const N: usize, const U: usize>;

struct Fused<'a, const N: usize, const U: usize> {
    args: &'a Args,
    at: Place<'a, WIDTH, true>,
    epilogue: Epilogue<'a, WIDTH, true>,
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
                    let at = Place { t, rows, width: WIDTH as u32 };
                    t.wait_for_previous_launch();
                    let mut fused = Fused::<N, U> { args, at, epilogue: Epilogue::new(at) };
                    let has_failed = schedule.run(t, comm, &mut fused);
                    t.wait_for_copies();
                    has_failed
                },
            )
        }
    }
}

impl<const N: usize, const U: usize> Program for Fused<'_, N, U> {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        let Args { ref exchange, ref rows, step_rows, .. } = *self.args;
        let first_row = step.chunk_number(2).wrapping_mul(step_rows.into());
        let left = step.chunk(2).map_or(0, |_| rows.count.saturating_sub(first_row));
        let count = left.min(step_rows.into()) as u32;
        // SAFETY: the conditions of `Args` cover the rows and the slots, and the whole block takes
        // every row. In place, a row is written two steps after it was read.
        unsafe {
            if count > 0 {
                self.epilogue.fetch_residual(first_row);
            }
            for row in strided(1 + t.index(), count, t.block_size()) {
                let start = rows.window(rows.residual, first_row + u64::from(row), 0).start;
                t.prefetch(start, rows.row_bytes / Pack::BYTES as u32);
            }
            Steps::<N, U, true, true>(exchange).scatter_and_reduce::<8>(t, step);
            let mut sums = self.sums(step, 0, count);
            for row in 0..count {
                let in_message = first_row + u64::from(row);
                self.epilogue.absorb(in_message, 0, 0, sums, true);
                sums = self.sums(step, row + 1, count);
                if row + 1 < count {
                    self.epilogue.fetch_residual(in_message + 1);
                }
                self.epilogue.finish(in_message, true);
            }
        }
    }
}

impl<const N: usize, const U: usize> Fused<'_, N, U> {
    /// This thread's packs of one of the step's `count` rows.
    ///
    /// # Safety
    /// The launch meets the conditions of `Args`.
    #[inline(always)]
    unsafe fn sums(&self, step: Step<'_>, row: u32, count: u32) -> [Pack; WIDTH] {
        let Args { ref exchange, ref rows, chunk_reciprocal, .. } = *self.args;
        let (row_packs, mut sums) = (rows.row_bytes / Pack::BYTES as u32, [Pack::ZERO; WIDTH]);
        unroll!(k < WIDTH => {
            let in_row = self.at.first_pack(0) + k as u32 * SLOT_STRIDE;
            if (row < count) & (in_row < row_packs) {
                let in_step = row * row_packs + in_row;
                let owner = ((u64::from(in_step) * chunk_reciprocal) >> 40) as u32;
                let place = in_step - owner * exchange.schedule.chunk;
                // SAFETY: the owner is a rank, and has folded this pack.
                unsafe {
                    let slot = Steps::<N, U, true, true>(exchange).result(step, owner);
                    sums[k] = self.at.t.load(slot.at(place.into()));
                }
            }
        });
        sums
    }
}
