//! The *phase*: which of the two Lamport buffers, or of a channel's two inboxes, a launch uses
//! first.
//!
//! It is the top bit of a state word, which every data warp reads once the previous launch has
//! ended. A launch flips it if it has an odd number of rounds, and only after all have read it: each
//! warp adds a share as it [exits](super::launch), and the shares sum to 2³¹ only once all are in.
//!
//! Accesses to one word queue up, so a rank has [several](STATE_WORDS) that always agree between
//! launches, and the blocks take turns among them.
//!
//! Both protocols share the bit. Each needs its own launches to alternate only when they follow
//! each other directly. A launch of the other in between has heard from every peer, which shows that
//! the peers' earlier launches have ended.

use super::device_comm::{DeviceComm, STATE_WORDS};
use super::wait::FAILED;
use crate::arch::target::compute_now;
use crate::{Thread, warp};

/// Each state word of a fresh workspace. Its top bit is set so that the very first call wraps
/// around.
pub const INITIAL_STATE: u32 = PHASE_BIT;

/// What a data warp adds.
pub(super) const SHARE: u32 = FAILED << 1;

const PHASE_BIT: u32 = 1 << 31;

/// A state word as the launch found it.
#[derive(Clone, Copy)]
pub struct Phase(pub(super) u32);

impl Phase {
    /// Waits for the previous launch, before which nothing may touch global memory. Start other
    /// loads before using the result.
    ///
    /// `needed` mixes what the kernel needs right after the wait. Working that out before it also
    /// brings the arguments into the constant cache, where each miss takes 50 ns on an H100.
    ///
    /// # Safety
    /// `comm` describes a live communicator, and the thread's warp has not exited.
    #[inline(always)]
    pub unsafe fn read(t: Thread<'_>, comm: &DeviceComm, needed: u32) -> Self {
        let word = comm.state_word(t.block() % STATE_WORDS);
        let workspaces = comm.near[1].address() ^ comm.own.address() ^ word.address();
        compute_now(needed ^ workspaces as u32 ^ comm.buffer_packs, word.address());
        t.wait_for_previous_launch();
        // SAFETY: the caller vouches for the word.
        Self(unsafe { t.load_relaxed(word) })
    }

    /// The same for the whole grid, unless the rank has failed.
    #[inline(always)]
    pub fn is_second(self) -> bool {
        self.0 & PHASE_BIT != 0
    }

    /// True in every thread if an earlier launch gave up.
    #[inline(always)]
    pub fn has_failed(self) -> bool {
        self.0 & FAILED != 0
    }

    /// The same phase, failed too if this launch `has_failed`.
    #[inline(always)]
    #[must_use]
    pub fn or_failed(self, has_failed: bool) -> Self {
        Self(self.0 | if has_failed { FAILED } else { 0 })
    }
}

/// Adds to each state word what the data warps' shares lack, if the launch flips the phase.
///
/// # Safety
/// The signature warp makes this call, after the previous launch has ended. `comm` describes a live
/// communicator and this launch.
#[inline(always)]
pub(super) unsafe fn complete_shares(t: Thread<'_>, comm: &DeviceComm) {
    let word = t.lane();
    if (word < STATE_WORDS) & (comm.flips_phase != 0) {
        let blocks = (comm.data_blocks + STATE_WORDS - 1 - word) / STATE_WORDS;
        let warps = blocks * (t.block_size() / warp::SIZE);
        // SAFETY: the caller vouches for the word.
        unsafe { t.add(comm.state_word(word), PHASE_BIT - SHARE * warps) };
    }
}
