//! The all-to-all of equal parts over [channels](crate::protocol::channel). With one receiver it is
//! the gather, and with one sender the scatter.
//!
//! A unit is one pack of each part. A chunk is sent in one step and written out in the next, so the
//! call can work in place. An inbox has a slot for each distance from sender to receiver.

use super::raw_two_shot::SEGMENT;
use crate::protocol::channel::{Program, Schedule, Step};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::lamport::NOBODY;
use crate::protocol::launch;
use crate::protocol::segment::{Shares, arrived, relay, segments};
use crate::{Global, Kernel, Pack, Thread};

/// A launch is sound if it meets the conditions of [`Schedule::run`], with a depth of 1 and a slot
/// for each peer. A sender's input has a part for each receiver, and a receiver's output one for each
/// sender. Those are live, and any two are the same or disjoint. Addresses and sizes may be odd.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub schedule: Schedule,
    pub input: Shares,
    pub output: Shares,
    /// Each is [`NOBODY`] if all ranks are such.
    pub only_sender: u32,
    pub only_receiver: u32,
    /// Non-zero if data waits in its sender's inbox.
    pub pulls: u32,
}

pub struct RawAllToAll;

impl Kernel for RawAllToAll {
    type Args = Args;
    const MAX_REGISTERS: u32 = 96;

    launch::run_fn!(false, |t, args| args.schedule.run(t, &args.comm, &mut &*args));
}

impl Program for &Args {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        let Args { ref comm, input, output, only_sender, only_receiver, pulls, .. } = **self;
        let (chunk, ranks) = (self.schedule.chunk, Ranks::<1, false>(comm));
        let is_among = |only: u32, rank: u32| (only == NOBODY) | (only == rank);
        // A chunk for each rank from this one on, and then one from each peer.
        for (number, start) in segments::<SEGMENT>(t, 2 * comm.world - 1, chunk) {
            let sends = number < comm.world;
            let distance = if sends { number } else { number + 1 - comm.world };
            let (sender, receiver) = match sends {
                true => (comm.rank, ranks.after(distance)),
                false => (ranks.after(comm.world - distance), comm.rank),
            };
            let is_wanted = is_among(only_sender, sender) & is_among(only_receiver, receiver);
            let Some(first) = step.chunk(u32::from(!sends)).filter(|_| is_wanted) else { continue };
            let area = if pulls != 0 { sender } else { receiver };
            let slot = |inbox: Global<Pack>| inbox.at(((distance - 1) * chunk).into());
            let output = output.chunk(sender, first, chunk).only_if(receiver == comm.rank);
            // SAFETY: the conditions of `Args` cover the buffers and the slots.
            unsafe {
                let from = match sends {
                    true => input.chunk(receiver, first, chunk),
                    false => arrived(slot(step.inbox_of(area)), output),
                };
                let to = (receiver != comm.rank).then(|| slot(step.outbox(area)));
                relay::<SEGMENT, false>(t, start, from, output, to.into_iter());
            }
        }
    }
}
