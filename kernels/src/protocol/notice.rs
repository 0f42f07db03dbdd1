//! A *notice*, by which a rank whose receive has failed tells the ranks that could not see that.
//!
//! The ranks of a collective all find a difference, or a lost peer, for themselves. A message
//! involves only two, and its sender may have moved on. So the failed launch stores a cause to a word
//! in every workspace. A rank looks there only while it waits for that very rank, whose next signature
//! or message will never come, and then gives up for that cause.

use super::device_comm::{DeviceComm, MAX_WORLD};
use super::signature::{Field, SLOTS_PACKS};
use super::wait::{Awaited, LOST, MISMATCH};
use crate::unroll::strided;
use crate::{Global, Pack, Thread, warp};

/// As in a fresh workspace.
pub const NO_NOTICE: u32 = u32::MAX;

/// A word from each rank. They follow the slots for signatures.
pub const NOTICES_PACKS: u32 = MAX_WORLD as u32 / 4;

/// The one peer that a wait depends on.
pub(crate) struct Peer(pub u32);

impl Awaited for Peer {
    #[inline(always)]
    unsafe fn notice(&self, t: Thread<'_>, comm: &DeviceComm) -> u32 {
        // SAFETY: a workspace has a word for every rank.
        unsafe { t.load_relaxed(word(comm, comm.own, self.0)) }
    }
}

/// Tells all ranks why this one has given up, if that is a difference or a lost peer.
///
/// # Safety
/// One whole warp makes this call, after the launch's other warps have ended. `comm` describes a live
/// communicator.
#[inline(always)]
pub(crate) unsafe fn post(t: Thread<'_>, comm: &DeviceComm) {
    // SAFETY: the table has an entry for every rank, and each workspace a word.
    unsafe {
        let cause = t.load_relaxed(comm.status).wrapping_sub(1);
        let kind = cause - cause % MISMATCH;
        if (kind == MISMATCH) | (kind == LOST) {
            // What it was told itself goes on as it is.
            let is_known = (kind == LOST) | (cause >= Field::MESSAGE.differs_at(0));
            let told = if is_known { cause } else { Field::MESSAGE.differs_at(comm.rank) };
            for rank in strided(t.lane(), comm.world, warp::SIZE) {
                let workspace = Global::new(t.load(comm.workspaces.at(rank.into())));
                t.store_relaxed(word(comm, workspace, comm.rank), told);
            }
        }
    }
}

#[inline(always)]
fn word(comm: &DeviceComm, workspace: Global<Pack>, sender: u32) -> Global<u32> {
    let start = comm.call.slots_packs + MAX_WORLD as u32 * SLOTS_PACKS;
    workspace.at(start.into()).cast().at(sender.into())
}
