//! The fusions in the [norm over channels](crate::norm::over_channels). MoE finalize is a launch of its
//! own before it.

use super::epilogue::Epilogue;
use super::source::{Row, Sums};
use super::{Fusions, specialised};
use crate::norm::over_channels::{self, Arrived, Loaded, WIDTH};
use crate::norm::place::Place;
use crate::protocol::channel::{Program, Step};
use crate::protocol::launch;
use crate::{Kernel, Pack, Thread};

/// A launch is sound if `norm` and `fusions` meet their conditions, with `bf16` rows, no experts and at
/// most a warp of ranks. Only the weights are staged: one team's planes follow the tables of all.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub norm: over_channels::Args,
    pub fusions: Fusions,
}

/// A lane folds `U` packs of each of `N` ranks at a time, whatever the world is.
pub struct OverChannels<const N: usize, const U: usize>;

struct Fused<'a, const N: usize, const U: usize> {
    args: &'a Args,
    at: Place<'a, WIDTH, true>,
    epilogue: Epilogue<'a, WIDTH, true>,
}

/// The packs of a team's `row`, or of its next one once those have been used.
struct FromInbox<'a, const N: usize, const U: usize> {
    arrived: Arrived<'a, N, U, false>,
    row: u32,
    loaded: Loaded,
}

impl<const N: usize, const U: usize> Kernel for OverChannels<N, U> {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let (exchange, rows) = (&args.norm.exchange, &specialised::<true>(&args.norm.rows));
        // SAFETY: the launch meets the conditions of `Args`, and every thread makes these calls.
        unsafe {
            launch::run_or::<true>(
                t,
                &exchange.comm,
                #[inline(always)]
                |t| {
                    let at = Place::in_teams(t, rows);
                    t.wait_for_previous_launch();
                    let epilogue = Epilogue::new(at, &args.fusions);
                    let mut fused = Fused::<N, U> { args, at, epilogue };
                    let has_failed = exchange.schedule.run(t, &exchange.comm, &mut fused);
                    t.wait_for_copies();
                    has_failed
                },
                #[inline(always)]
                || args.fusions.codes.poison_call(t, &exchange.comm),
            );
        }
    }
}

impl<const N: usize, const U: usize> Program for Fused<'_, N, U> {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        // SAFETY: the conditions of `Args` cover the rows, and the whole block takes every turn.
        unsafe {
            let arrived = Arrived::<N, U, false>::after_exchange(&self.args.norm, self.at, step);
            // A first step has no rows, so its barrier shows the weights to the other teams.
            t.wait_for_copies();
            let mut sums = FromInbox { arrived, row: 0, loaded: arrived.load_first() };
            for row in arrived.turns() {
                sums.row = row;
                let row = Row::summed(self.at, &self.args.fusions, arrived.number(row));
                self.epilogue.run(&mut sums, &row);
            }
        }
    }
}

impl<const N: usize, const U: usize> Sums<WIDTH, true> for FromInbox<'_, N, U> {
    #[inline(always)]
    unsafe fn take(&mut self, _: &Row<'_, WIDTH, true>, _: u32, _: u32) -> [Pack; WIDTH] {
        self.loaded.sums
    }

    #[inline(always)]
    unsafe fn residual(&self, _: &Row<'_, WIDTH, true>, _: u32, k: usize) -> Pack {
        self.loaded.residual[k]
    }

    #[inline(always)]
    unsafe fn read_next(&mut self) {
        // SAFETY: the caller has the same duties.
        self.loaded = unsafe { self.arrived.load_after(self.row) };
    }

    /// A block that gives up takes no further step.
    #[inline(always)]
    fn has_expired(&self) -> bool {
        false
    }
}
