//! What a kernel knows about its communicator.

use super::signature::Signature;
use crate::span::Span;
use crate::{Global, Pack, Thread};

/// The largest number of ranks.
pub const MAX_WORLD: usize = 64;

/// The number of ranks whose workspaces are named in the arguments themselves.
pub const NEAR: usize = 8;

/// The number of a rank's [state words](super::phase).
pub const STATE_WORDS: u32 = 16;

/// The distance between them, which puts each on a cache line of its own. The other line in that
/// distance holds the words of a [launch's exit](super::launch) and the count of calls.
pub const STATE_STRIDE_BYTES: u32 = 256;

/// One rank's plain handle to the communicator's memory, which the host owns.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DeviceComm {
    /// It comes first, which keeps what the data blocks read together in the constant cache.
    pub call: CallInfo,
    /// The workspaces of this rank and of those [after](Ranks::after) it, which take no load.
    pub near: [Global<Pack>; NEAR],
    /// Every rank's workspace, in rank order: its two Lamport buffers, its
    /// [channels](super::channel), and the slots for [signatures](super::signature).
    pub workspaces: Global<u64>,
    /// This rank's workspace.
    pub own: Global<Pack>,
    /// An address whose stores land in every workspace, or 0.
    pub multicast: Global<Pack>,
    /// The first of this rank's state words, in device memory.
    pub state: Global<u32>,
    /// Four words of host memory. The first holds 0, or 1 + the cause that the rank [gave
    /// up](super::wait::give_up) for.
    pub status: Global<u32>,
    /// At least a millisecond, and small enough to add to the clock.
    pub timeout_ns: u64,
    /// The size of each of the two Lamport buffers.
    pub buffer_packs: u32,
    pub rank: u32,
    pub world: u32,
    /// Non-zero if the queue's next launch may become resident before this one has heard from
    /// its peers.
    pub admit_early: u16,
    /// Non-zero if the workspaces are in host memory. No `EXACT` kernel may then be launched.
    pub over_host: u16,
    /// What this launch has before its [signature block](super::launch). Working out either from
    /// the grid would take a register.
    pub data_blocks: u32,
    pub data_clusters: u32,
    /// 1 if this launch flips the [phase](super::phase), and otherwise 0.
    pub flips_phase: u32,
}

/// What a launch knows of the call that it belongs to.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CallInfo {
    pub signature: Signature,
    /// All that the call writes, in this launch or another. Addresses and sizes may be odd.
    pub outputs: [Span; 2],
    /// Where the slots for signatures start in a workspace.
    pub slots_packs: u32,
    /// 1 in the call's one launch that compares the signatures, and 0 in any other.
    pub compares: u32,
    /// Of the signature.
    pub digest: u32,
}

impl DeviceComm {
    #[inline(always)]
    pub fn exit_word(&self, index: u32) -> Global<u32> {
        self.state_word(index).at(32)
    }

    /// Non-zero while a warp of a failed launch has taken on poisoning the outputs.
    #[inline(always)]
    pub fn election_word(&self) -> Global<u32> {
        self.exit_word(0).at(8)
    }

    /// The number of signatures that the rank has sent. It may wrap.
    #[inline(always)]
    pub fn calls_word(&self) -> Global<u32> {
        self.exit_word(1).at(8)
    }

    #[inline(always)]
    pub fn state_word(&self, index: u32) -> Global<u32> {
        self.state.at((index * (STATE_STRIDE_BYTES / 4)).into())
    }

    /// A rank numbers its peers from 0, in rank order and without itself. This is the rank of one.
    #[inline(always)]
    pub fn peer_at(&self, peer_index: u32) -> u32 {
        peer_index + u32::from(peer_index >= self.rank)
    }

    /// The inverse of [`peer_at`](Self::peer_at).
    #[inline(always)]
    pub fn index_of(&self, peer: u32) -> u32 {
        peer - u32::from(peer > self.rank)
    }

    /// The index that `peer` has for this rank.
    #[inline(always)]
    pub fn own_index_at(&self, peer: u32) -> u32 {
        self.rank - u32::from(self.rank > peer)
    }
}

/// A [`DeviceComm`] whose ranks are visited `N` at a time, so that `N` accesses are in flight
/// together.
///
/// With `EXACT` the world is `N`: loops over ranks vanish and addresses come from the arguments.
#[derive(Clone, Copy)]
pub struct Ranks<'a, const N: usize, const EXACT: bool>(pub &'a DeviceComm);

impl<const N: usize, const EXACT: bool> Ranks<'_, N, EXACT> {
    #[inline(always)]
    pub fn world(self) -> u32 {
        if EXACT { N as u32 } else { self.0.world }
    }

    /// The first rank of each batch of `N`.
    #[inline(always)]
    pub fn batches(self) -> impl Iterator<Item = u32> {
        (0..self.world().div_ceil(N as u32)).map(|batch| batch * N as u32)
    }

    /// Whether `rank` exists and is not `except`.
    #[inline(always)]
    pub fn includes(self, rank: u32, except: u32) -> bool {
        (rank < self.world()) & (rank != except)
    }

    /// `number`, which is below twice the world size, modulo that.
    #[inline(always)]
    pub fn wrap(self, number: u32) -> u32 {
        if EXACT { number % N as u32 } else { number.min(number.wrapping_sub(self.0.world)) }
    }

    /// The rank that many places after this one. Sends go in this order, so that no rank gets those
    /// of all its peers at once.
    #[inline(always)]
    pub fn after(self, distance: u32) -> u32 {
        self.wrap(self.0.rank + distance)
    }

    /// The workspace of the rank `first + k` places after this one. `k` is a constant.
    ///
    /// # Safety
    /// That is below the world size, and the communicator is live.
    #[inline(always)]
    pub unsafe fn workspace(self, t: Thread<'_>, first: u32, k: usize) -> Global<Pack> {
        if EXACT || first == 0 {
            self.0.near[k % NEAR]
        } else {
            let entry = self.0.workspaces.at(self.after(first + k as u32).into());
            // SAFETY: the table has an entry for every rank.
            Global::new(unsafe { t.load(entry) })
        }
    }
}
