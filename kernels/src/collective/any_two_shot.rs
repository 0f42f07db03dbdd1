//! The [two-shot over channels](super::raw_two_shot) for any [element type](crate::number), and the
//! pre-multiplied sum.
//!
//! A rank's factor travels beside each of its chunks, so that the owner multiplies
//! in the type that it folds in.

use super::raw_two_shot::{self, Steps};
use crate::arch::target::opaque;
use crate::number::{Folded, NumberType, take_first};
use crate::protocol::channel::{Program, Step};
use crate::protocol::launch;
use crate::protocol::segment::{Shares, arrived};
use crate::span::{Window, load_bytes};
use crate::unroll::{rolled, strided, unroll};
use crate::{Global, Kernel, Pack, Thread};

/// The packs that a lane copies at a time. The fold leaves no registers for more.
const SEGMENT: usize = 4;

/// A launch is sound if `exchange` meets its conditions, but for addresses and sizes, which may be
/// odd. With a factor, an inbox has 8 bytes for each rank from slot `factor_slot` on.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    /// `number` stands in for its `dtype`.
    pub exchange: raw_two_shot::Args,
    pub number: NumberType,
    /// The live address of this rank's factor, which no output overlaps, or 0.
    pub factor_address: Global<u8>,
    /// Otherwise its bits.
    pub factor_bits: u64,
    /// 0 if there is no factor.
    pub factor_slot: u32,
}

/// A lane has the packs of `N` ranks in flight.
pub struct AnyTwoShot<const N: usize>;

impl<const N: usize> Kernel for AnyTwoShot<N> {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let raw_two_shot::Args { comm, schedule, .. } = &args.exchange;
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            launch::run::<false>(
                t,
                comm,
                #[inline(always)]
                |t| schedule.run(t, comm, &mut AnySteps::<N>(args)),
            );
        }
    }
}

/// Its unsafe methods are for a sound launch.
struct AnySteps<'a, const N: usize>(&'a Args);

impl<const N: usize> Program for AnySteps<'_, N> {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        // SAFETY: the conditions of `Args` cover the spans and the inboxes.
        unsafe {
            if (self.0.factor_slot != 0) & step.chunk(0).is_some() {
                self.send_factor(t, step);
            }
            self.steps().scatter_and::<SEGMENT>(
                t,
                step,
                #[inline(always)]
                |first, start| self.reduce(t, step, first, start),
            );
            self.steps().write_out::<SEGMENT>(t, step);
        }
    }
}

impl<const N: usize> AnySteps<'_, N> {
    /// Stores it to every inbox, this rank's own too.
    #[inline(always)]
    unsafe fn send_factor(&self, t: Thread<'_>, step: Step<'_>) {
        let Args { ref exchange, number, factor_address, factor_bits, .. } = *self.0;
        for rank in strided(t.index(), exchange.comm.world, t.block_size()) {
            // SAFETY: the factor is live, and every inbox has a place for it.
            unsafe {
                let factor = match factor_address.is_null() {
                    true => Pack([factor_bits as u32, (factor_bits >> 32) as u32, 0, 0]),
                    false => load_bytes(t, factor_address, number.bytes()),
                };
                t.store(
                    self.factor_of(step.outbox(rank), exchange.comm.rank),
                    number.opaque().factor(factor),
                );
            }
        }
    }

    /// Folds a pack for each lane, from pack `start` of this rank's chunk on.
    #[inline(always)]
    unsafe fn reduce(&self, t: Thread<'_>, step: Step<'_>, first: u64, start: u32) {
        let (exchange, number, steps) = (&self.0.exchange, self.0.number.opaque(), self.steps());
        let (rank, world, place) = (exchange.comm.rank, exchange.comm.world, start + t.lane());
        let of_lane =
            |shares: &Shares| shares.chunk(rank, first, exchange.schedule.chunk).skip(place);
        let (own, mut folded) = (of_lane(&exchange.input), Folded::default());
        // SAFETY: only a pack that the input holds is touched, and it has its places.
        unsafe {
            let own_pack = own.load_any(t, 0);
            for first in rolled(0, world.div_ceil(N as u32)).map(|batch| batch * N as u32) {
                let mut packs = [Pack::ZERO; N];
                unroll!(k < N => {
                    let sender = first + k as u32;
                    if (sender != rank) & (sender < world) {
                        packs[k] = arrived(steps.input_of(step, sender).at(place.into()), own).load::<true>(t, 0);
                    }
                });
                for sender in rolled(first, world.min(first + N as u32)) {
                    let pack = take_first(&mut packs);
                    let factor = (self.0.factor_slot != 0)
                        .then(|| t.load(self.factor_of(step.inbox(), sender)));
                    number.take(
                        exchange.op,
                        &mut folded,
                        if sender == rank { own_pack } else { pack },
                        factor,
                        sender == 0,
                    );
                }
            }
            let result = number.finish(exchange.op, folded, opaque(world));
            steps.hand_on::<1, true>(t, step, (own, Window::EMPTY), place, [result]);
            of_lane(&exchange.output).store_any(t, 0, result);
        }
    }

    #[inline(always)]
    fn factor_of(&self, inbox: Global<Pack>, rank: u32) -> Global<u64> {
        self.steps().slot(inbox, self.0.factor_slot).cast().at(rank.into())
    }

    #[inline(always)]
    fn steps(&self) -> Steps<'_, N, 1, false, false> {
        Steps(&self.0.exchange)
    }
}
