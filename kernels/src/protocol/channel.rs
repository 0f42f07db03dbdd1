//! Channels: blocks of all ranks that move in step, and say with flags that data has arrived.
//!
//! A rank has an area for each channel, with a flag and a [header](super::peer_barrier) for each
//! sender and two inboxes. One block on each rank serves the channel, in *steps*. In step `n` it
//! stores to its peers' inboxes `n % 2`, and loads from its own inbox `(n - 1) % 2`. Then it raises
//! its flag at every peer to `n`, and waits for theirs. Unlike the [Lamport
//! buffers](super::lamport), an inbox carries any bits and needs no clear. The two share no memory
//! and no state, so their calls may alternate freely.
//!
//! # Why a load sees its data, and no store comes too early
//!
//! A block barrier and a releasing store order all of a block's accesses in step `n` before its
//! flag `n`. An acquiring load and another barrier order that flag before the peer's step `n + 1`.
//! So the peer loads what was stored in step `n`, and overwrites inbox `(n + 1) % 2` only after
//! this rank's loads from it, which were in step `n`. As every rank waits for every other, that
//! holds in whichever area the data lies, so a rank may also store to its own inbox for its peers
//! to load.
//!
//! A call's last step only loads, and raises no flag. The channel's next call begins with a step of
//! the same number that only stores, and waits for the previous launch first. The two together are
//! one ordinary step.
//!
//! A peer is never two steps ahead, so a rank that waits for flag `n` finds `n - 1`, `n` or
//! `n + 1`, whatever was there before. The count may wrap.
//!
//! # Why no wait lasts for ever
//!
//! Blocks take their channels in rising order. So the lowest unfinished channel has a running block
//! on every rank, whatever each rank's grid is, as long as all blocks are resident.

use super::device_comm::{DeviceComm, MAX_WORLD, STATE_WORDS};
use super::wait::{Deadline, FAILED};
use crate::unroll::strided;
use crate::{Global, Pack, Shared, Thread};

/// The most channels that a communicator has.
pub const MAX_CHANNELS: u32 = 256;

/// The part of an area that holds its flags. In a fresh one, all their bits are set.
pub const FLAG_PACKS: u32 = MAX_WORLD as u32 / 4;

/// The shared memory that a channel takes, from offset 0.
pub const SHARED_BYTES: u32 = 8 * MAX_WORLD as u32 + 128;

/// Each rank's area for the block's channel.
const AREAS: Shared<u64> = Shared::new(0);
/// Non-zero once the block has given up.
const EXPIRED: Shared<u32> = Shared::new(8 * MAX_WORLD as u32);

/// How one call uses the channels. All but `counts` is the same on every rank.
///
/// The work is a row of *units*. At each step every channel takes up the next `chunk` of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Schedule {
    /// For each channel, the number of its next step or peer barrier, in this rank's device memory.
    /// They start at 0.
    pub counts: Global<u32>,
    /// More than `(channels - 1) * chunk`.
    pub units: u64,
    /// Where the first area lies in a workspace.
    pub start_packs: u32,
    /// The size of an area's flags and headers, which its inboxes follow.
    pub header_packs: u32,
    /// The size of each inbox.
    pub inbox_packs: u32,
    pub channels: u32,
    pub chunk: u32,
}

/// What a collective does in one step.
pub trait Program {
    /// The number of steps after the one that takes a chunk up until the one that finishes it. At
    /// least 1.
    fn depth(&self) -> u32;

    /// # Safety
    /// Every thread of the block makes this call, and the launch meets its kernel's conditions.
    unsafe fn step(&self, t: Thread<'_>, step: Step<'_>);
}

/// One step of one channel.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    t: Thread<'a>,
    schedule: &'a Schedule,
    own: Global<Pack>,
    number: u32,
    /// The first unit of the chunk that this step takes up, which may be past the end.
    first: u64,
}

impl Step<'_> {
    /// The first unit of the chunk that was taken up `lag` steps ago, if there was one.
    #[inline(always)]
    pub fn chunk(self, lag: u32) -> Option<u64> {
        let first = self.first.wrapping_sub(u64::from(lag) * self.schedule.stride());
        (first < self.schedule.units).then_some(first)
    }

    /// What the peers stored in the step before. Do not use it in a call's first step.
    #[inline(always)]
    pub fn inbox(self) -> Global<Pack> {
        self.own.at(self.inbox_offset(!self.number))
    }

    /// [`inbox`](Self::inbox) in the area of `rank`.
    ///
    /// # Safety
    /// `rank` is below the world size.
    #[inline(always)]
    pub unsafe fn inbox_of(self, rank: u32) -> Global<Pack> {
        // SAFETY: the caller has the same duty.
        unsafe { self.area(rank) }.at(self.inbox_offset(!self.number))
    }

    /// The inbox of `peer`, which may be this rank, that is read in the next step. Do not use it in
    /// a call's last step.
    ///
    /// # Safety
    /// `peer` is a rank.
    #[inline(always)]
    pub unsafe fn outbox(self, peer: u32) -> Global<Pack> {
        // SAFETY: the caller has the same duty.
        unsafe { self.area(peer) }.at(self.inbox_offset(self.number))
    }

    #[inline(always)]
    unsafe fn area(self, rank: u32) -> Global<Pack> {
        // SAFETY: opening the channel filled the entry of every rank.
        Global::new(unsafe { self.t.load_shared(AREAS.at(rank)) })
    }

    #[inline(always)]
    fn inbox_offset(self, number: u32) -> u64 {
        (self.schedule.header_packs + number % 2 * self.schedule.inbox_packs).into()
    }
}

impl Schedule {
    /// Takes `program` through every step of the block's channels. Returns whether the rank has
    /// given up.
    ///
    /// A block that gives up raises no more flags, so no peer takes what it stored for data.
    ///
    /// # Safety
    /// Every thread of the grid calls this once, before it touches global memory. `comm` describes
    /// a live communicator and `self` its channels, and the launch has whole warps and
    /// [`SHARED_BYTES`]. The program's steps are sound.
    #[inline(always)]
    pub unsafe fn run(&self, t: Thread<'_>, comm: &DeviceComm, program: &impl Program) -> bool {
        // The next launch may touch the Lamport phase at once, so it must not overtake the last.
        t.wait_for_previous_launch();
        if comm.admit_early != 0 {
            t.admit_next_launch();
        }
        let last = self.units + u64::from(program.depth() - 1) * self.stride();
        for channel in strided(t.block(), self.channels, t.grid_size()) {
            // SAFETY: the caller vouches for the memory, and the whole block takes every branch.
            unsafe {
                let mut step = self.open(t, comm, channel);
                loop {
                    // Lanes leave a poll one by one, and would run all that follows one by one.
                    t.warp_barrier();
                    t.barrier();
                    if t.load_shared(EXPIRED) != 0 {
                        return true;
                    }
                    let is_last = step.first >= last;
                    if is_last && channel + t.grid_size() >= self.channels {
                        // The peers have been heard from, so their blocks are resident.
                        t.admit_next_launch();
                    }
                    program.step(t, step);
                    t.barrier();
                    if is_last {
                        break;
                    }
                    exchange_flags(t, comm, step);
                    (step.number, step.first) =
                        (step.number.wrapping_add(1), step.first + self.stride());
                }
                if t.index() == 0 {
                    t.store(self.counts.at(channel.into()), step.number);
                }
            }
        }
        false
    }

    /// Where a channel's area lies in a workspace.
    #[inline(always)]
    pub fn area_packs(&self, channel: u32) -> u32 {
        self.start_packs + channel * (self.header_packs + 2 * self.inbox_packs)
    }

    /// The channel's first step, which may begin after a barrier.
    #[inline(always)]
    unsafe fn open<'a>(&'a self, t: Thread<'a>, comm: &DeviceComm, channel: u32) -> Step<'a> {
        let offset = u64::from(self.area_packs(channel));
        // SAFETY: the channel exists, and the tables have an entry for every rank.
        unsafe {
            let number = t.load(self.counts.at(channel.into()));
            for rank in strided(t.index(), comm.world, t.block_size()) {
                let workspace = Global::<Pack>::new(t.load(comm.workspaces.at(rank.into())));
                t.store_shared(AREAS.at(rank), workspace.at(offset).address());
            }
            if t.index() == t.block_size() - 1 {
                let state: u32 = t.load_relaxed(comm.state_word(t.block() % STATE_WORDS));
                t.store_shared(EXPIRED, state & FAILED);
            }
            let first = u64::from(channel) * u64::from(self.chunk);
            Step { t, schedule: self, own: comm.own.at(offset), number, first }
        }
    }

    #[inline(always)]
    fn stride(&self) -> u64 {
        u64::from(self.channels) * u64::from(self.chunk)
    }
}

/// Raises this rank's flags and waits for the peers', between two barriers.
#[inline(always)]
unsafe fn exchange_flags(t: Thread<'_>, comm: &DeviceComm, step: Step<'_>) {
    let flag = |area: Global<Pack>, sender: u32| area.cast::<u32>().at(sender.into());
    // SAFETY: every area has a flag for every rank.
    unsafe {
        for peer in strided(t.index(), comm.world, t.block_size()) {
            if peer != comm.rank {
                // Pairs with the peer's acquiring load below.
                t.store_release(flag(step.area(peer), comm.rank), step.number);
            }
        }
        for peer in strided(t.index(), comm.world, t.block_size()) {
            let mut deadline = Deadline::default();
            while peer != comm.rank
                && t.load_acquire(flag(step.own, peer)) == step.number.wrapping_sub(1)
            {
                if deadline.has_expired(t, comm, || peer) {
                    t.store_shared(EXPIRED, 1);
                    break;
                }
            }
        }
    }
}
