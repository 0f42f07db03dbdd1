//! Peer barriers: ranks tell each other where their buffers are, and later that they are done with
//! them.
//!
//! Each [channel](super::channel) has a *header* from every rank: eight 64-bit words, each
//! half data and half the barrier's number. So a word is its own flag.
//! The last word is the *done flag*. Barriers are counted apart from the channel's steps,
//! and every one writes every word, so an old word always has the number before.
//!
//! # Why the buffers are safe to use in between
//!
//! A rank sends its header after its previous launch has ended and a releasing fence, so its input
//! is complete and its output is idle. Its launch ends only once every peer has set its done flag on
//! every channel, which follows a block barrier and another such fence. The peers acquire both.
//!
//! A peer's next header cannot overwrite this one early: it comes after this rank's done flag.
//!
//! # Why a rank that gives up misleads nobody
//!
//! Its launch ends early, and its next one may change an input that a stalled peer has yet to read.
//! So it first *revokes* its done flag, and fences. The peer looks at that word after its own loads
//! and that second fence, and gives up too. If it has stored to other ranks, it looks before it sets
//! any flag. A rank
//! that gives up before it has set its flag revokes it too, so that a peer which comes later takes
//! the header for absent, and leaves the buffers alone.
//!
//! That can overwrite the done flag of the barrier before, which a slow peer has yet to see. A rank
//! begins a barrier only after the one before has closed well, so the next number stands for done.
//!
//! A header whose terms differ also counts as absent. The launch's [signature](super::signature)
//! differs then too, and its comparison ends the wait.
//!
//! # Late stores
//!
//! A peer that is still storing to this rank's output would overwrite the poison of a failed call.
//! So a block that gives up waits [`STORES_NS`] more for the peers' flags. A peer that is stalled
//! for longer, or that saw the header just before it was revoked, can still store. So the host
//! keeps reporting the failure until no peer can run.

use super::channel::{FLAG_PACKS, Schedule};
use super::device_comm::{DeviceComm, MAX_WORLD, STATE_WORDS};
use super::wait::{self, FAILED};
use crate::unroll::strided;
use crate::{Global, Pack, Shared, Thread};

/// The size of a header.
pub const HEADER_PACKS: u32 = 4;

/// The shared memory that a peer barrier takes, from offset 0.
pub const SHARED_BYTES: u32 = 24 * MAX_WORLD as u32 + 128;

/// How long a block that has given up waits for peers that may be storing to its output.
pub const STORES_NS: u64 = 50_000_000;

/// The words of a header: the input's address, the output's, the terms, a digest of the call's
/// signature, and the done flag.
const TERMS: u32 = 4;
const DIGEST: u32 = 6;
const DONE_FLAG: u32 = 7;

/// What a done flag says.
const DONE: u32 = 0;
const REVOKED: u32 = 1;

/// For each rank, the first four words of its header.
const ADDRESSES: Shared<u32> = Shared::new(0);
/// For each rank, the address of its workspace.
const WORKSPACES: Shared<u64> = Shared::new(16 * MAX_WORLD as u32);
/// Non-zero once the block has given up.
const EXPIRED: Shared<u32> = Shared::new(24 * MAX_WORLD as u32);
/// Non-zero if a peer had revoked its done flag before this block set its own.
const ABANDONED: Shared<u32> = EXPIRED.at(1);

/// What a rank tells its peers.
#[derive(Clone, Copy)]
pub struct Header {
    pub input: Global<Pack>,
    pub output: Global<Pack>,
    /// For each of the two, 0 or a table of what to add to it to get each rank's address of it.
    pub offsets: [Global<u64>; 2],
    /// All that the ranks must agree on before they touch each other's buffers.
    pub terms: u64,
}

/// One block's peer barrier on one channel.
pub struct PeerBarrier<'a> {
    t: Thread<'a>,
    comm: &'a DeviceComm,
    count: Global<u32>,
    number: u32,
    /// Where the headers lie in a workspace.
    headers_packs: u32,
}

impl<'a> PeerBarrier<'a> {
    /// Swaps headers with every peer. If that fails, the rank has given up and the block must end.
    ///
    /// # Safety
    /// The whole block makes this call, after the previous launch has ended and any earlier peer
    /// barrier has closed well. Its first channel has the block's number. `comm` describes a live
    /// communicator, `schedule` has its peer barriers' counts and this channel, and the launch has
    /// whole warps and [`SHARED_BYTES`].
    #[inline(always)]
    pub unsafe fn open(
        t: Thread<'a>,
        comm: &'a DeviceComm,
        schedule: &Schedule,
        channel: u32,
        Header { input, output, offsets, terms }: Header,
    ) -> Option<Self> {
        let digest = comm.call.digest;
        let word_of_header = move |word: u32, offset: u64| {
            let addresses = if word < 2 { input } else { output }.address().wrapping_add(offset);
            let half = (if word < TERMS { addresses } else { terms } >> (word % 2 * 32)) as u32;
            if word == DIGEST { digest } else { half }
        };
        let (count, is_first) = (schedule.counts.at(channel.into()), channel == t.block());
        let headers_packs = schedule.flags_of(channel) + FLAG_PACKS;
        // SAFETY: the caller vouches for the memory, and every area has a header from every rank.
        unsafe {
            let this = Self { t, comm, count, number: t.load(count), headers_packs };
            let state: u32 = t.load_relaxed(comm.state_word(t.block() % STATE_WORDS));
            let has_sent = state & FAILED == 0;
            let mut is_well = has_sent;
            // A block that goes on to another peer barrier has left both words clear.
            if (t.index() < 2) & is_first {
                t.store_shared(EXPIRED.at(t.index()), 0);
            }
            let items = || strided(t.index(), 8 * comm.world, t.block_size());
            if t.index() < 8 * comm.world {
                t.fence_release();
            }
            for (peer, word) in items().map(|item| (item / 8, item % 8)) {
                let workspace = t.load(comm.workspaces.at(peer.into()));
                if is_well & (word < DONE_FLAG) & (peer != comm.rank) {
                    let place = this.word(Global::new(workspace), comm.rank, word);
                    let table = if word < 2 { offsets[0] } else { offsets[1] };
                    let offset = if table.is_null() { 0 } else { t.load(table.at(peer.into())) };
                    t.store_relaxed(place, this.stamp(word_of_header(word, offset)));
                }
                if (word == 0) & is_first {
                    t.store_shared(WORKSPACES.at(peer), workspace);
                }
            }
            t.barrier();
            for (peer, word) in items().map(|item| (item / 8, item % 8)) {
                let mut value = word_of_header(word, 0);
                if is_well & (peer != comm.rank) {
                    let accepts = |stamped| match word {
                        DONE_FLAG => stamped != this.stamp(REVOKED),
                        TERMS.. => stamped == this.stamp(value),
                        _ => this.is_current(stamped),
                    };
                    match this.wait_for(peer, word, accepts) {
                        Some(theirs) => value = theirs as u32,
                        None => is_well = false,
                    }
                }
                if word < TERMS {
                    t.store_shared(ADDRESSES.at(TERMS * peer + word), value);
                }
            }
            if !is_well {
                t.store_shared(EXPIRED, 1);
            }
            // Lanes leave a poll one by one, and would run all that follows one by one.
            t.warp_barrier();
            t.barrier();
            let is_open = t.load_shared(EXPIRED) == 0;
            // Where this thread sent nothing, the header is incomplete and needs no revoking.
            if has_sent & !is_open {
                for (peer, word) in items().map(|item| (item / 8, item % 8)) {
                    if (word == 0) & (peer != comm.rank) {
                        t.store_relaxed(this.word_at(peer, DONE_FLAG), this.stamp(REVOKED));
                        t.fence();
                    }
                }
            }
            is_open.then_some(this)
        }
    }

    /// # Safety
    /// `rank` is below the world size.
    #[inline(always)]
    pub unsafe fn input(&self, rank: u32) -> Global<Pack> {
        // SAFETY: opening filled the entry of every rank.
        Global::new(unsafe { self.t.load_shared(Shared::new(16 * rank)) })
    }

    /// # Safety
    /// As for [`input`](Self::input).
    #[inline(always)]
    pub unsafe fn output(&self, rank: u32) -> Global<Pack> {
        // SAFETY: opening filled the entry of every rank.
        Global::new(unsafe { self.t.load_shared(Shared::new(16 * rank + 8)) })
    }

    /// Waits until every peer is done with this rank's buffers. If that fails, the rank has given
    /// up and the block must end.
    ///
    /// # Safety
    /// The whole block makes this call, with the same argument.
    #[inline(always)]
    pub unsafe fn close(self, has_stored_to_peers: bool) -> Option<()> {
        let Self { t, comm, .. } = self;
        let peers = || strided(t.index(), comm.world, t.block_size()).filter(|&p| p != comm.rank);
        // SAFETY: as in `open`.
        unsafe {
            t.barrier();
            if t.index() < comm.world {
                // With the store below, pairs with the peer's acquiring load in `wait_for`.
                t.fence_release();
            }
            if has_stored_to_peers {
                for peer in peers() {
                    if t.load_relaxed(self.word(comm.own, peer, DONE_FLAG)) == self.stamp(REVOKED) {
                        wait::give_up(t, comm, peer);
                        t.store_shared(ABANDONED, 1);
                    }
                }
                t.barrier();
            }
            let word = if t.load_shared(ABANDONED) == 0 { DONE } else { REVOKED };
            peers()
                .for_each(|peer| t.store_relaxed(self.word_at(peer, DONE_FLAG), self.stamp(word)));
            if t.index() == 0 {
                t.store(self.count, self.number.wrapping_add(1));
            }
            for peer in peers() {
                if self
                    .wait_for(peer, DONE_FLAG, |flag| self.is_flag_set(flag))
                    .is_none_or(|flag| flag == self.stamp(REVOKED))
                {
                    wait::give_up(t, comm, peer);
                    t.store_shared(EXPIRED, 1);
                }
            }
            t.warp_barrier();
            t.barrier();
            if (t.load_shared(EXPIRED) == 0) & (word == DONE) {
                return Some(());
            }
            for peer in peers() {
                t.store_relaxed(self.word_at(peer, DONE_FLAG), self.stamp(REVOKED));
                t.fence();
            }
            let deadline = t.clock_ns() + if has_stored_to_peers { STORES_NS } else { 0 };
            for peer in peers() {
                let flag = self.word(comm.own, peer, DONE_FLAG);
                while !self.is_flag_set(t.load_acquire(flag)) && t.clock_ns() < deadline {
                    t.idle(deadline);
                }
            }
            None
        }
    }

    #[inline(always)]
    fn stamp(&self, data: u32) -> u64 {
        u64::from(self.number) << 32 | u64::from(data)
    }

    #[inline(always)]
    fn is_current(&self, stamped: u64) -> bool {
        (stamped >> 32) as u32 == self.number
    }

    /// Whether a done flag is of this barrier or the next.
    #[inline(always)]
    fn is_flag_set(&self, stamped: u64) -> bool {
        ((stamped >> 32) as u32).wrapping_sub(self.number) < 2
    }

    /// A word of this rank's header in the workspace of `peer`.
    #[inline(always)]
    unsafe fn word_at(&self, peer: u32, word: u32) -> Global<u64> {
        // SAFETY: opening filled the entry of every rank.
        let workspace = unsafe { self.t.load_shared(WORKSPACES.at(peer)) };
        self.word(Global::new(workspace), self.comm.rank, word)
    }

    #[inline(always)]
    fn word(&self, workspace: Global<Pack>, sender: u32, word: u32) -> Global<u64> {
        workspace.at((self.headers_packs + sender * HEADER_PACKS).into()).cast().at(word.into())
    }

    #[inline(always)]
    unsafe fn wait_for(&self, peer: u32, word: u32, accepts: impl Fn(u64) -> bool) -> Option<u64> {
        let (place, mut stamped) = (self.word(self.comm.own, peer, word), 0);
        // SAFETY: the channel has a header from every rank, and the communicator is live.
        let has_arrived = unsafe {
            wait::until(self.t, self.comm, || {
                stamped = self.t.load_acquire(place);
                (!accepts(stamped)).then_some(peer)
            })
        };
        has_arrived.then_some(stamped)
    }
}
