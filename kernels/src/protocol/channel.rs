//! Channels: blocks of all ranks that move in step, and say with flags that data has arrived.
//!
//! For each channel a rank has a flag and a [header](super::peer_barrier) from each sender, and two
//! inboxes. One block on each rank serves the channel, in *steps*. In a step it stores to one inbox
//! of its peers, and loads from its own other one. Then it raises its flag at every peer to the
//! step's number, and waits for theirs. The next step swaps the inboxes. Unlike the [Lamport
//! buffers](super::lamport), an inbox carries any bits and needs no clear.
//!
//! # Why a load sees its data, and no store comes too early
//!
//! A block barrier and a releasing store order all of a block's accesses in step `n` before its
//! flag `n`. An acquiring load and another barrier order that flag before the peer's step `n + 1`.
//! So the peer loads what was stored in step `n`, and overwrites the other inbox only after this
//! rank's loads from it, which were in step `n`. As every rank waits for every other, that
//! holds in whichever workspace the data lies, so a rank may also store to its own inbox for its peers
//! to load.
//!
//! A call's last step only loads, and raises no flag. The next call begins with a step that only
//! stores, and waits for the previous launch first. The two together are one ordinary step.
//!
//! Each call divides the two *halves* of the inboxes' memory among its channels anew, so few channels
//! can have large chunks. That is safe because all its channels take the same number of steps, and
//! so end in the same half. The [phase](super::phase) names the half that the next call stores to
//! first. It stores to the other only after flags which show that the peers' last call has ended.
//!
//! A peer is never two steps ahead, so a rank that waits for flag `n` finds `n - 1`, `n` or
//! `n + 1`, whatever was there before. The count may wrap.
//!
//! # Why no wait lasts for ever
//!
//! Blocks take their channels in rising order. So the lowest unfinished channel has a running block
//! on every rank, whatever each rank's grid is, as long as all blocks are resident.

use super::device_comm::{DeviceComm, MAX_WORLD};
use super::phase::Phase;
use super::wait::{self, FAILED};
use crate::unroll::strided;
use crate::{Global, Pack, Shared, Thread};

/// The most channels that a communicator has.
pub const MAX_CHANNELS: u32 = 256;

/// What a channel's flags take, which its headers follow. In a fresh workspace, all their bits are set.
pub const FLAG_PACKS: u32 = MAX_WORLD as u32 / 4;

/// The shared memory that a channel takes, from offset 0.
pub const SHARED_BYTES: u32 = 8 * MAX_WORLD as u32 + 128;

/// A waiting thread acquires at its first polls only. Each time empties the L1 cache, which other
/// kernels on the multiprocessor use too.
pub(crate) const ACQUIRING_POLLS: u32 = 16;

/// Each rank's workspace.
const WORKSPACES: Shared<u64> = Shared::new(0);
/// The block's [`Phase`], in which [`FAILED`] is set once it has given up.
const STATE: Shared<u32> = Shared::new(8 * MAX_WORLD as u32);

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
    /// Where the first channel's flags lie in a workspace.
    pub flags_packs: u32,
    /// The size of one channel's flags and headers.
    pub header_packs: u32,
    /// Where the first half of the inboxes lies, and the size of each half.
    pub halves_packs: u32,
    pub half_packs: u32,
    /// The size of an inbox. Each half holds one for every channel.
    pub inbox_packs: u32,
    pub channels: u32,
    pub chunk: u32,
    /// The steps of each channel, but for the last. At least 1.
    pub exchanges: u32,
}

/// What a collective does in one step.
pub trait Program {
    /// # Safety
    /// Every thread of the block makes this call, and the launch meets its kernel's conditions.
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>);
}

/// One step of one channel.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    t: Thread<'a>,
    schedule: &'a Schedule,
    own: Global<Pack>,
    channel: u32,
    /// The steps before this one.
    taken: u32,
    /// Where the inbox that this step stores to lies, and the one that it loads from.
    outbox_packs: u32,
    inbox_packs: u32,
}

impl Step<'_> {
    /// The first unit of the chunk that was taken up `lag` steps ago, if there was one.
    #[inline(always)]
    pub fn chunk(self, lag: u32) -> Option<u64> {
        let first = self.chunk_number(lag).wrapping_mul(self.schedule.chunk.into());
        ((lag <= self.taken) & (first < self.schedule.units)).then_some(first)
    }

    /// The chunks of all channels before that one.
    #[inline(always)]
    pub fn chunk_number(self, lag: u32) -> u64 {
        let turn = u64::from(self.taken.wrapping_sub(lag));
        turn * u64::from(self.schedule.channels) + u64::from(self.channel)
    }

    /// What the peers stored in the step before. Do not use it in a call's first step.
    #[inline(always)]
    pub fn inbox(self) -> Global<Pack> {
        self.own.at(self.inbox_packs.into())
    }

    /// [`inbox`](Self::inbox) in the workspace of `rank`.
    ///
    /// # Safety
    /// `rank` is below the world size.
    #[inline(always)]
    pub unsafe fn inbox_of(self, rank: u32) -> Global<Pack> {
        // SAFETY: the caller has the same duty.
        unsafe { self.workspace(rank) }.at(self.inbox_packs.into())
    }

    /// The inbox of `peer`, which may be this rank, that is read in the next step. Do not use it in
    /// a call's last step.
    ///
    /// # Safety
    /// `peer` is a rank.
    #[inline(always)]
    pub unsafe fn outbox(self, peer: u32) -> Global<Pack> {
        // SAFETY: the caller has the same duty.
        unsafe { self.workspace(peer) }.at(self.outbox_packs.into())
    }

    #[inline(always)]
    unsafe fn workspace(self, rank: u32) -> Global<Pack> {
        // SAFETY: the first step came after the entry of every rank was filled.
        Global::new(unsafe { self.t.load_shared(WORKSPACES.at(rank)) })
    }
}

impl Schedule {
    /// Takes `program` through every step of the block's channels. Returns whether the rank has
    /// given up.
    ///
    /// A block that gives up raises no more flags, so no peer takes what it stored for data.
    ///
    /// # Safety
    /// Every thread of the grid calls this once, and touches no global memory before the previous
    /// launch has ended. `comm` describes a live communicator and `self` its channels. The launch
    /// has whole warps and [`SHARED_BYTES`], and flips the phase if its exchanges are odd. The
    /// program's steps are sound.
    #[inline(always)]
    pub unsafe fn run(&self, t: Thread<'_>, comm: &DeviceComm, program: &mut impl Program) -> bool {
        // SAFETY: the caller vouches for the memory, and the whole block takes every branch.
        unsafe {
            // The table never changes, so these loads need not wait.
            for rank in strided(t.index(), comm.world, t.block_size()) {
                t.store_shared(WORKSPACES.at(rank), t.load(comm.workspaces.at(rank.into())));
            }
            let phase = Phase::read(t, comm, self.units as u32 ^ self.exchanges);
            if comm.admit_early != 0 {
                t.admit_next_launch();
            }
            if t.index() == 0 {
                t.store_shared(STATE, phase.0);
            }
            for channel in strided(t.block(), self.channels, t.grid_size()) {
                let count = self.counts.at(channel.into());
                let (first_number, mut taken) = (t.load(count), 0);
                loop {
                    // Lanes leave a poll one by one, and would run all that follows one by one.
                    t.warp_barrier();
                    t.barrier();
                    let phase = Phase(t.load_shared(STATE));
                    if phase.has_failed() {
                        return true;
                    }
                    let is_last = taken == self.exchanges;
                    if is_last && channel + t.grid_size() >= self.channels {
                        // The peers have been heard from, so their blocks are resident.
                        t.admit_next_launch();
                    }
                    let step = self.step(t, comm, channel, taken, phase);
                    program.step(t, step);
                    t.barrier();
                    if is_last {
                        break;
                    }
                    exchange_flags(t, comm, step, first_number.wrapping_add(taken));
                    taken += 1;
                }
                if t.index() == 0 {
                    t.store(count, first_number.wrapping_add(taken));
                }
            }
        }
        false
    }

    /// Where a channel's flags lie in a workspace.
    #[inline(always)]
    pub fn flags_of(&self, channel: u32) -> u32 {
        self.flags_packs + channel * self.header_packs
    }

    #[inline(always)]
    fn step<'a>(
        &'a self,
        t: Thread<'a>,
        comm: &DeviceComm,
        channel: u32,
        taken: u32,
        phase: Phase,
    ) -> Step<'a> {
        let first = self.halves_packs + channel * self.inbox_packs;
        let second = first + self.half_packs;
        let (outbox_packs, inbox_packs) =
            if phase.is_second() ^ (taken % 2 == 1) { (second, first) } else { (first, second) };
        Step { t, schedule: self, own: comm.own, channel, taken, outbox_packs, inbox_packs }
    }
}

/// Raises this rank's flags to `number` and waits for the peers', between two barriers.
#[inline(always)]
unsafe fn exchange_flags(t: Thread<'_>, comm: &DeviceComm, step: Step<'_>, number: u32) {
    let flag = |workspace: Global<Pack>, sender: u32| {
        workspace.at(step.schedule.flags_of(step.channel).into()).cast::<u32>().at(sender.into())
    };
    let peers = || strided(t.index(), comm.world, t.block_size()).filter(|&peer| peer != comm.rank);
    // SAFETY: every channel has a flag for every rank.
    unsafe {
        for peer in peers() {
            // Pairs with the peer's acquiring load below.
            t.store_release(flag(step.workspace(peer), comm.rank), number);
        }
        for peer in peers() {
            let (flag, before, mut polls) = (flag(step.own, peer), number.wrapping_sub(1), 0);
            let has_arrived = wait::until(t, comm, || {
                polls = ACQUIRING_POLLS.min(polls + 1);
                let is_missing = (polls == ACQUIRING_POLLS && t.load_relaxed(flag) == before)
                    || t.load_acquire(flag) == before;
                is_missing.then_some(peer)
            });
            if !has_arrived {
                t.store_shared(STATE, FAILED);
            }
        }
    }
}
