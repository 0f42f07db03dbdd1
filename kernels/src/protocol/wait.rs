//! The one bounded wait, and what happens when it expires.

use super::device_comm::{DeviceComm, STATE_WORDS};
use super::notice::NO_NOTICE;
use crate::Thread;
use crate::arch::target::{POLLS_PER_CLOCK_READ, no_unroll};
use crate::unroll::rolled;

/// The lowest bit of each of a rank's state words: a wait has expired, and only a reset clears it.
///
/// The other bits hold the [phase](super::phase).
pub const FAILED: u32 = 1;

/// A *cause* of giving up is the rank that was waited for, or one of the following. To this one is
/// added a rank that made another call, and 256 times the position where the signatures differ.
pub const MISMATCH: u32 = 1 << 16;
/// This is added to the rank that a send or a receive waited for.
pub const POINT_TO_POINT: u32 = 1 << 8;
/// The host asked for it.
pub const ABORTED: u32 = 2 << 16;
/// To this is added a rank on another machine that gave up.
pub const ELSEWHERE: u32 = 3 << 16;
/// To this is added a rank on another machine that made another call.
pub const MISMATCH_ELSEWHERE: u32 = 4 << 16;
/// The library between the machines took too long. [`POINT_TO_POINT`] may be added.
pub const STALLED: u32 = 5 << 16;
/// To this is added that library's error code.
pub const BROKEN: u32 = 6 << 16;
/// To this is added a rank that has left the group.
pub const LOST: u32 = 7 << 16;
/// The same, with the rank's number among those of all machines.
pub const LOST_IN_WORLD: u32 = 8 << 16;

/// In the word after the status, the host puts 1 + the first peer that has left the group.
///
/// That is no failure yet: the peer may have finished the collective that this rank is still in. But
/// then it had every rank's signature, so all have begun that call, and its waits are short.
pub const LOST_WORD: usize = 1;
/// How long a wait goes on once a peer has left.
const LOST_GRACE_NS: u64 = 1_000_000_000;

/// How long a wait goes on after a [notice](super::notice). What its sender stored earlier lands well
/// within that.
const NOTICE_GRACE_NS: u64 = 10_000_000;

/// Whom a wait depends on, which is asked only once it has turned out to be long. Its unsafe methods
/// need a live communicator.
pub(crate) trait Awaited {
    /// The polls that take as long as [`POLLS_PER_CLOCK_READ`] loads in a row. At least 1.
    #[inline(always)]
    fn polls_per_clock_read(&self) -> u32 {
        POLLS_PER_CLOCK_READ
    }

    /// 1 + one of those that has left the group, or 0.
    #[inline(always)]
    unsafe fn lost(&self, t: Thread<'_>, comm: &DeviceComm) -> u32 {
        // SAFETY: the status words live as long as the communicator.
        unsafe { t.load_relaxed(comm.status.at(LOST_WORD as u64)) }
    }

    /// The [notice](super::notice) of one of those.
    #[inline(always)]
    unsafe fn notice(&self, _: Thread<'_>, _: &DeviceComm) -> u32 {
        NO_NOTICE
    }
}

/// Those of a collective's data.
struct EveryRank;

impl Awaited for EveryRank {}

/// The deadline of one wait. It is set when the wait turns out to be long, so that a short wait
/// never reads the clock or the host's memory.
#[derive(Default)]
struct Deadline(u64);

/// Repeats `poll` until it gives nothing, and returns whether it did. Otherwise it gives a rank that
/// owes data, and in the end the rank gives up. The thread must then send nothing more: what it
/// holds is not data.
///
/// # Safety
/// `comm` describes a live communicator.
#[inline(always)]
#[track_caller]
pub unsafe fn until(t: Thread<'_>, comm: &DeviceComm, poll: impl FnMut() -> Option<u32>) -> bool {
    // SAFETY: the caller has the same duty.
    unsafe { for_ranks(t, comm, &EveryRank, poll) }
}

/// [`until`], for a wait that depends on the `awaited`.
///
/// # Safety
/// As there.
#[inline(always)]
#[track_caller]
pub(crate) unsafe fn for_ranks(
    t: Thread<'_>,
    comm: &DeviceComm,
    awaited: &impl Awaited,
    mut poll: impl FnMut() -> Option<u32>,
) -> bool {
    let mut deadline = Deadline::default();
    loop {
        let mut polls = awaited.polls_per_clock_read();
        let missing = loop {
            no_unroll();
            let Some(missing) = poll() else { return true };
            polls -= 1;
            if polls == 0 {
                break missing;
            }
        };
        // SAFETY: the caller has the same duty.
        if unsafe { deadline.has_expired(t, comm, awaited, missing) } {
            return false;
        }
    }
}

impl Deadline {
    #[inline(always)]
    #[track_caller]
    unsafe fn has_expired(
        &mut self,
        t: Thread<'_>,
        comm: &DeviceComm,
        awaited: &impl Awaited,
        missing: u32,
    ) -> bool {
        core::hint::cold_path();
        // SAFETY: the state and status words live as long as the communicator.
        unsafe {
            // Each is loaded twice, because the tightest kernels have no register to keep it in.
            let (lost, notice) = (|| awaited.lost(t, comm), || awaited.notice(t, comm));
            let patience = if lost() != 0 { LOST_GRACE_NS } else { comm.timeout_ns };
            let patience = if notice() != NO_NOTICE { NOTICE_GRACE_NS } else { patience };
            let now = t.clock_ns();
            let is_sooner = (self.0 == 0) | (now + patience < self.0);
            self.0 = if is_sooner { now + patience } else { self.0 };
            // One expiry ends all of the rank's waits, or each would take a timeout of its own.
            if t.load_relaxed(comm.state_word(t.block() % STATE_WORDS)) & FAILED != 0 {
                return true;
            }
            // The host ends a wait by giving the cause itself.
            let status = t.load_relaxed(comm.status);
            if (status != 0) | (now >= self.0) {
                let mut cause = status.wrapping_sub(1);
                if status == 0 {
                    cause = lost().checked_sub(1).map_or(missing, |peer| LOST + peer);
                    cause = Some(notice()).filter(|&told| told != NO_NOTICE).unwrap_or(cause);
                }
                give_up(t, comm, cause);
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
            // This wipes out the phase, which no block uses once it has seen the bit.
            for word in rolled(1, STATE_WORDS) {
                t.store_relaxed(comm.state_word(word), FAILED);
            }
        }
    }
}
