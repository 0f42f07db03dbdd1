//! The one bounded wait, and what happens when it expires.

use super::device_comm::{DeviceComm, STATE_WORDS};
use crate::Thread;
use crate::arch::target::POLLS_PER_CLOCK_READ;

/// The lowest bit of each of a rank's state words: a wait has expired, and only a reset clears it.
///
/// The other bits count [rounds](super::phase).
pub const FAILED: u32 = 1;

/// A *cause* of giving up is the rank that was waited for, or one of the following. To this one is
/// added a rank that made another call than this one.
pub const MISMATCH: u32 = 1 << 16;
/// The host asked for it.
pub const ABORTED: u32 = 2 << 16;
/// To this is added a rank on another machine that gave up.
pub const ELSEWHERE: u32 = 3 << 16;
/// A rank on another machine made another call.
pub const MISMATCH_ELSEWHERE: u32 = 4 << 16;
/// The library between the machines took too long.
pub const STALLED: u32 = 5 << 16;
/// To this is added that library's error code.
pub const BROKEN: u32 = 6 << 16;

/// The deadline of one wait. It is set when the wait turns out to be long, so that a short wait
/// never reads the clock.
///
/// To save a register, its lowest bits count the polls since the last look at the clock.
#[derive(Default)]
pub struct Deadline(u64);

impl Deadline {
    /// Whether to give up, after a poll that found data missing. `missing` names a rank that owes
    /// it. A thread that gives up must send nothing more: what it holds is not data.
    ///
    /// # Safety
    /// `comm` describes a live communicator.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn has_expired(
        &mut self,
        t: Thread<'_>,
        comm: &DeviceComm,
        missing: impl FnOnce() -> u32,
    ) -> bool {
        const POLLS: u64 = POLLS_PER_CLOCK_READ as u64 - 1;
        #[cfg_attr(
            not(target_arch = "nvptx64"),
            expect(clippy::bad_bit_mask, reason = "the emulator reads the clock at every poll")
        )]
        if self.0 & POLLS != POLLS {
            self.0 += 1;
            return false;
        }
        core::hint::cold_path();
        let now = t.clock_ns();
        self.0 = if self.0 == POLLS { now + comm.timeout_ns } else { self.0 } & !POLLS;
        // SAFETY: the state and status words live as long as the communicator.
        unsafe {
            // One expiry ends all of the rank's waits, or each would take a timeout of its own.
            if t.load_relaxed(comm.state_word(t.block() % STATE_WORDS)) & FAILED != 0 {
                return true;
            }
            // The host ends a wait by giving the cause itself.
            let status = t.load_relaxed(comm.status);
            if (status != 0) | (now >= self.0) {
                give_up(t, comm, if status != 0 { status - 1 } else { missing() });
                return true;
            }
        }
        t.idle(self.0);
        false
    }
}

/// Marks the rank as failed. The first thread to do so tells the host the `cause`.
///
/// # Safety
/// `comm` describes a live communicator.
#[inline(always)]
pub unsafe fn give_up(t: Thread<'_>, comm: &DeviceComm, cause: u32) {
    // SAFETY: the state and status words live as long as the communicator.
    unsafe {
        if t.fetch_or(comm.state, FAILED) & FAILED == 0 {
            t.store_relaxed(comm.status, 1 + cause);
            // This wipes out the round, which no block uses once it has seen the bit.
            for word in 1..STATE_WORDS {
                t.store_relaxed(comm.state_word(word), FAILED);
            }
        }
    }
}
