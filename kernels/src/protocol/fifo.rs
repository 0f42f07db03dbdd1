//! FIFOs: how one rank sends to another, while the rest are idle or busy.
//!
//! Each ordered pair of ranks has several FIFOs in the receiver's workspace, and they share no word
//! with the collectives. A message is cut into chunks, which take the FIFOs in turn from the first on.
//! A FIFO is a ring of eight slots. A chunk takes one, or else one half of the ring.
//!
//! Both ranks count the slots that they have passed, on the device. The sender stores a chunk and
//! its *header*, and then raises the FIFO's *tail* to its count. The receiver loads both, and raises
//! the *head*, in the sender's workspace, whenever its count reaches a multiple of four.
//!
//! # Why a load sees its data, and no store comes too early
//!
//! A block barrier and a releasing store order all of a block's accesses to a chunk before the flag.
//! An acquiring load and another barrier order that flag before the other rank's accesses. So a
//! receiver that has seen a tail beyond its count finds the chunk. A sender fills slots up to `end` only
//! once the head has reached `end - 8`, so the last loads from those slots, and from the header's place,
//! are done. Counts are never more than eight apart, and may wrap.
//!
//! # Why a sender never waits for a receiver that has caught up
//!
//! A chunk ends at most eight slots after the last multiple of four up to the sender's count. A
//! receiver with the same count has raised the head to that multiple.
//!
//! # Why no difference goes unseen
//!
//! Every message has a chunk in the first FIFO, even an empty one. Its header has the message's size
//! and type, and its place depends only on the count, which is the same on both ranks until a message
//! differs. So the launch with the first receive that differs finds that. It loads no more than its own
//! message holds, and its outputs are poisoned.

use super::device_comm::DeviceComm;
use super::lamport::SLOT_STRIDE;
use crate::{Global, Pack};

/// The FIFOs from all of a rank's peers together, at most.
pub const MAX_FIFOS: u32 = 256;
pub const MAX_PER_PEER: u32 = 32;

const SLOTS: u32 = 8;
const HALF: u32 = SLOTS / 2;

/// A cache line for the two flags, and one for the headers.
const HEADERS_START: u32 = SLOT_STRIDE;
const SLOTS_START: u32 = HEADERS_START + SLOTS;

/// A short message is spread over more FIFOs only while each gets a chunk this large.
const MIN_CHUNK_PACKS: u32 = 512;

/// The FIFOs in a workspace, which are the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Fifos {
    pub start_packs: u32,
    /// From 1 to [`MAX_PER_PEER`].
    pub per_peer: u32,
    /// Whole cache lines.
    pub slot_packs: u32,
}

/// One rank's end of a FIFO.
#[derive(Clone, Copy)]
pub struct End {
    /// The FIFO's memory, and that of the one in the other direction, which holds its head.
    ring: Global<Pack>,
    back: Global<Pack>,
    slot_packs: u32,
    /// The slots that this end has passed.
    count: u32,
    /// The slots that the next chunk takes.
    slots: u32,
}

impl Fifos {
    /// What each FIFO takes with slots of that size.
    #[inline(always)]
    pub const fn packs_of_one(slot_packs: u32) -> u32 {
        SLOTS_START + SLOTS * slot_packs
    }

    /// The largest slots with which one FIFO fits `packs`, which holds the smallest.
    pub const fn slot_packs_within(packs: u32) -> u32 {
        (packs - SLOTS_START) / SLOTS / SLOT_STRIDE * SLOT_STRIDE
    }

    /// The size of all but the last chunk of a message.
    #[inline(always)]
    pub fn chunk_packs(self, message_bytes: u64) -> u32 {
        let packs = message_bytes.div_ceil(Pack::BYTES).min(1 << 31) as u32;
        let even = packs.div_ceil(self.per_peer.max(1)).next_multiple_of(SLOT_STRIDE);
        even.max(MIN_CHUNK_PACKS).min(HALF * self.slot_packs)
    }

    /// The FIFOs that a message uses.
    pub fn used_by(self, message_bytes: u64) -> u32 {
        let chunk_bytes = u64::from(self.chunk_packs(message_bytes)) * Pack::BYTES;
        message_bytes.div_ceil(chunk_bytes).clamp(1, self.per_peer.into()) as u32
    }

    /// This rank's end of FIFO `number` to or from `peer`, whose workspace is `theirs`. Its next chunk
    /// has `bytes`.
    #[inline(always)]
    pub fn end(
        self,
        comm: &DeviceComm,
        (peer, theirs): (u32, Global<Pack>),
        (number, sends): (u32, bool),
        count: u32,
        bytes: u32,
    ) -> End {
        let of_peer = |workspace: Global<Pack>, peer_index: u32| {
            let before =
                (peer_index * self.per_peer + number) * Self::packs_of_one(self.slot_packs);
            workspace.at((self.start_packs + before).into())
        };
        let (inward, outward) =
            (of_peer(comm.own, comm.index_of(peer)), of_peer(theirs, comm.own_index_at(peer)));
        let (ring, back) = if sends { (outward, inward) } else { (inward, outward) };
        let slots = if bytes <= self.slot_packs * Pack::BYTES as u32 { 1 } else { HALF };
        End { ring, back, slot_packs: self.slot_packs, count, slots }
    }
}

impl End {
    /// Where the next chunk lies.
    #[inline(always)]
    pub fn chunk(self) -> Global<Pack> {
        let slot = self.next_count().wrapping_sub(self.slots) % SLOTS;
        self.ring.at((SLOTS_START + slot * self.slot_packs).into())
    }

    #[inline(always)]
    pub fn header(self) -> Global<u64> {
        self.ring.at((HEADERS_START + self.count % SLOTS).into()).cast()
    }

    /// The count once the next chunk is done.
    #[inline(always)]
    pub fn next_count(self) -> u32 {
        self.count.wrapping_add(2 * self.slots - 1) & self.slots.wrapping_neg()
    }

    /// The flag that this end waits on. A flag holds one less than a count, as in a fresh workspace.
    #[inline(always)]
    pub fn awaited_flag(self, sends: bool) -> Global<u32> {
        if sends { self.head() } else { self.tail() }
    }

    /// Whether that flag lets the next chunk move.
    #[inline(always)]
    pub fn is_ready(self, sends: bool, flag: u32) -> bool {
        let theirs = flag.wrapping_add(1);
        if sends { self.next_count().wrapping_sub(theirs) <= SLOTS } else { theirs != self.count }
    }

    /// The flag to raise once the next chunk is done, if any, and its value.
    #[inline(always)]
    pub fn raised_flag(self, sends: bool) -> Option<(Global<u32>, u32)> {
        let (flag, count) = (if sends { self.tail() } else { self.head() }, self.next_count());
        (sends | count.is_multiple_of(HALF)).then_some((flag, count.wrapping_sub(1)))
    }

    #[inline(always)]
    fn tail(self) -> Global<u32> {
        self.ring.cast()
    }

    #[inline(always)]
    fn head(self) -> Global<u32> {
        self.back.at(1).cast()
    }
}
