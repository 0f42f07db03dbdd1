//! The all-gather and the broadcast over [channels](crate::protocol::channel).
//!
//! Each *owner* has a chunk in every step, which all other ranks write out in the next. In an
//! all-gather every rank is an owner. A broadcast that is pulled has the root for its one owner. One
//! that is pushed has all ranks but the root, who deals the message out to them a step earlier, so
//! that no rank sends more than the message's size.

use super::raw_two_shot::SEGMENT;
use crate::protocol::channel::{Program, Schedule, Step};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::lamport::NOBODY;
use crate::protocol::launch;
use crate::protocol::segment::{Shares, arrived, relay, segments};
use crate::{Global, Kernel, Pack, Thread};

/// A launch is sound if it meets the conditions of [`Schedule::run`], the buffers are live, and an
/// inbox has a slot for each owner, or one slot if data is pulled. Addresses and sizes may be odd.
///
/// The output has each owner's chunks, and so has the input of a `dealer`. An owner's input is its
/// part of the output, or is disjoint. The depth is 2 with a dealer and several owners, or else 1.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub schedule: Schedule,
    pub input: Shares,
    pub output: Shares,
    /// The rank of owner 0. The others follow it, and wrap around.
    pub first_owner: u32,
    pub owners: u32,
    /// [`NOBODY`], or the rank that is no owner. Data is then not pulled.
    pub dealer: u32,
    /// Non-zero if data waits in its owner's inbox.
    pub pulls: u32,
    /// Non-zero unless this rank's input is already in place.
    pub copies_input: u32,
}

pub struct Spread;

impl Kernel for Spread {
    type Args = Args;
    const MAX_REGISTERS: u32 = 96;

    launch::run_fn!(false, |t, args| args.schedule.run(t, &args.comm, &mut &*args));
}

impl Program for &Args {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        let Args { ref comm, input, output, first_owner, owners, dealer, pulls, .. } = **self;
        let (chunk, ranks) = (self.schedule.chunk, Ranks::<1, false>(comm));
        // This rank's number as an owner, if it is below `owners`.
        let own = ranks.wrap(comm.rank + comm.world - first_owner);
        let (has_dealer, is_dealer, is_owner) =
            (dealer != NOBODY, dealer == comm.rank, own < owners);
        let count = |lag: u32, chunks: u32| if step.chunk(lag).is_some() { chunks } else { 0 };
        let last_lag = 1 + u32::from(has_dealer);
        // This step's chunks: from the input, then from the dealer, then from the other owners.
        let sent = count(0, if is_dealer { owners } else { u32::from(is_owner & !has_dealer) });
        let passed_on = sent + count(1, u32::from(is_owner & has_dealer));
        let all =
            passed_on + count(last_lag, if is_dealer { 0 } else { owners - u32::from(is_owner) });
        let wrap = move |owner: u32| owner.min(owner.wrapping_sub(owners));
        let rank_of = move |owner: u32| ranks.wrap(first_owner + owner);
        for (number, start) in segments::<SEGMENT>(t, all, chunk) {
            // The chunk goes to the owners that many `places` after its own.
            let (lag, owner, places) = if number >= passed_on {
                (last_lag, wrap(number - passed_on + if is_owner { own + 1 } else { 0 }), 0..0)
            } else if is_dealer | (pulls != 0) {
                (0, if is_dealer { number } else { own }, 0..1)
            } else {
                (u32::from(has_dealer), own, 1..owners)
            };
            let first = step.chunk_number(lag) * u64::from(chunk);
            let slot = move |inbox: Global<Pack>| {
                inbox.at(if pulls != 0 { 0 } else { (owner * chunk).into() })
            };
            let output = output.chunk(owner, first, chunk);
            // SAFETY: the conditions of `Args` cover the buffers and the slots.
            unsafe {
                let from = match lag {
                    0 => input.chunk(owner, first, chunk).kept_if(true),
                    _ if pulls != 0 => arrived(slot(step.inbox_of(rank_of(owner))), output),
                    _ => arrived(slot(step.inbox()), output),
                };
                let slots =
                    places.map(move |place| slot(step.outbox(rank_of(wrap(owner + place)))));
                let output = output.only_if((lag > 0) | (self.copies_input != 0));
                relay::<SEGMENT, false>(t, start, from, output, slots);
            }
        }
    }
}
