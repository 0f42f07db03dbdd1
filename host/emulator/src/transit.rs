//! Stores that have been issued and have not arrived.
//!
//! A block sees its own stores at once. Everyone else sees them word by word and in any order,
//! until a fence covers them or the launch ends, which only [some](crate::stragglers) outlast. A
//! word is 4 bytes, or 8 if it was stored as one.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::queue::QueueId;
use crate::threads::BlockId;

/// The unit in which stores are tracked. No aligned access crosses one.
pub(crate) const LINE_BYTES: u64 = 16;

/// Who made a store, and how.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    pub queue: QueueId,
    pub is_atomic: bool,
}

/// Some bytes of one line.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parcel {
    pub line: u64,
    /// That of the latest store.
    pub origin: Origin,
    bytes: [u8; LINE_BYTES as usize],
    /// One bit for each byte that is present.
    mask: u16,
    has_wide_words: bool,
}

impl Parcel {
    /// Lays the present bytes over `bytes`, which start at `offset` in the line.
    pub fn overlay(&self, offset: usize, bytes: &mut [u8]) {
        for (i, place) in (offset..).zip(bytes).filter(|(i, _)| self.mask >> i & 1 == 1) {
            *place = self.bytes[i];
        }
    }

    /// Stores into the start of a line. Returns the parcel with the bytes that it replaced.
    pub fn land(&self, line: &mut [u8]) -> Self {
        let mut old = *self;
        old.bytes[..line.len()].copy_from_slice(line);
        self.overlay(0, line);
        old
    }

    /// The offset just past the last present byte.
    pub fn end(&self) -> usize {
        16 - self.mask.leading_zeros() as usize
    }
}

/// How soon the scheduler delivers a store or runs a thread.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    Usual,
    /// Only once nothing usual is left: a starved queue's threads, and what the others linger over.
    Late,
    /// Only once nothing late is left: what a starved queue lingers over.
    Last,
}

/// By pace. All of a block's stores to one line have the same.
#[derive(Default)]
pub(crate) struct Transit([IndexMap<(BlockId, u64), Parcel, FxBuildHasher>; 3]);

impl Transit {
    pub fn has(&self, pace: Pace) -> bool {
        !self.0[pace as usize].is_empty()
    }

    /// Returns whether the block had nothing on its way to this line before.
    pub fn send(
        &mut self,
        block: BlockId,
        origin: Origin,
        address: u64,
        bytes: &[u8],
        pace: Pace,
    ) -> bool {
        let (line, offset) = split(address);
        let parcel = self.0[pace as usize]
            .entry((block, line))
            .or_insert(Parcel { line, ..Parcel::default() });
        let is_new = parcel.mask == 0;
        parcel.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        parcel.mask |= (((1u32 << bytes.len()) - 1) << offset) as u16;
        parcel.origin = origin;
        parcel.has_wide_words |= bytes.len() == 8;
        is_new
    }

    /// Lays the block's own stores over `bytes`, which were read at `address`.
    pub fn overlay(&self, block: BlockId, address: u64, bytes: &mut [u8]) {
        let (line, offset) = split(address);
        for parcel in self.0.iter().filter_map(|parcels| parcels.get(&(block, line))) {
            parcel.overlay(offset, bytes);
        }
    }

    pub fn take(&mut self, block: BlockId, line: u64) -> Option<Parcel> {
        self.0.iter_mut().find_map(|parcels| parcels.swap_remove(&(block, line)))
    }

    /// Takes some words of some line. Also returns its block, if nothing of that line is left.
    pub fn take_any(&mut self, pace: Pace, rng: &mut fastrand::Rng) -> (Parcel, Option<BlockId>) {
        let parcels = &mut self.0[pace as usize];
        let index = rng.usize(..parcels.len());
        let parcel = &mut parcels[index];
        let choice = rng.u32(..4);
        let word =
            if parcel.has_wide_words { 0xFF << (choice / 2 * 8) } else { 0xF << (4 * choice) };
        let word = parcel.mask & word;
        if word != 0 && word != parcel.mask && rng.bool() {
            parcel.mask &= !word;
            return (Parcel { mask: word, ..*parcel }, None);
        }
        let ((block, _), parcel) = parcels.swap_remove_index(index).expect("the index is in range");
        (parcel, Some(block))
    }
}

/// The lines that a block has stored to and no fence has covered. Some may have arrived.
///
/// A fence covers the stores of its own warp, and those that came before a barrier.
#[derive(Default)]
pub(crate) struct Unfenced {
    before_barrier: Vec<u64>,
    by_warp: Vec<Vec<u64>>,
}

impl Unfenced {
    pub fn add(&mut self, warp: usize, line: u64) {
        self.by_warp.resize_with(self.by_warp.len().max(warp + 1), Vec::new);
        self.by_warp[warp].push(line);
    }

    pub fn pass_barrier(&mut self) {
        self.by_warp.iter_mut().for_each(|lines| self.before_barrier.append(lines));
    }

    /// Takes the lines that a fence in `warp` covers.
    pub fn take(&mut self, warp: usize) -> Vec<u64> {
        let mut lines = std::mem::take(&mut self.before_barrier);
        lines.append(self.by_warp.get_mut(warp).unwrap_or(&mut Vec::new()));
        lines
    }
}

/// The line of an address, and the offset in it.
pub(crate) fn split(address: u64) -> (u64, usize) {
    (address - address % LINE_BYTES, (address % LINE_BYTES) as usize)
}
