//! How a workspace is divided: a control block, the Lamport buffers, the channels' flags and
//! inboxes, the FIFOs, and the slots for signatures and notices.

use rankfold_kernels::Pack;
use rankfold_kernels::protocol::channel::{FLAG_PACKS, MAX_CHANNELS};
use rankfold_kernels::protocol::device_comm::{MAX_WORLD, STATE_STRIDE_BYTES, STATE_WORDS};
use rankfold_kernels::protocol::fifo::{Fifos, MAX_FIFOS, MAX_PER_PEER};
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::protocol::notice::NOTICES_PACKS;
use rankfold_kernels::protocol::peer_barrier::HEADER_PACKS;
use rankfold_kernels::protocol::signature::SLOTS_PACKS;

/// The control block is private to its rank: the table of workspaces, the state words, the
/// channels' counts of steps and of peer barriers, and the FIFOs' counts.
pub(crate) const STATE_OFFSET: usize = MAX_WORLD * size_of::<u64>();
pub(crate) const COUNTS_OFFSET: usize = STATE_OFFSET + (STATE_WORDS * STATE_STRIDE_BYTES) as usize;
pub(crate) const CONTROL_BYTES: usize = COUNTS_OFFSET + 2 * 4 * (MAX_CHANNELS + MAX_FIFOS) as usize;

const SIGNATURES_BYTES: usize =
    (MAX_WORLD * SLOTS_PACKS as usize + NOTICES_PACKS as usize) * Pack::BYTES as usize;

/// Slots are numbered in 32 bits.
pub(crate) const MAX_BYTES: usize = 16 << 30;

/// The widest encoded tile, of which one channel has room for two from each peer.
const TILE_PACKS: u32 = 256;

const SMALLEST_FIFO_PACKS: u32 = Fifos::packs_of_one(SLOT_STRIDE);
/// A pair of ranks gets another FIFO for each that many packs.
const USUAL_FIFO_PACKS: u32 = 7 << 10;

/// The parts that peers store to. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// The size of each of the two Lamport buffers. Each half of one starts on 512 bytes.
    pub buffer_packs: u32,
    pub channels: u32,
    /// The size of one channel's flags and headers.
    pub header_packs: u32,
    /// The size of each half of the inboxes' memory.
    pub half_packs: u32,
    pub fifos: Fifos,
    /// Where the slots for signatures start.
    pub signatures_packs: u32,
}

impl Layout {
    /// The smallest workspace for `world` ranks. It holds one channel, and one warp's columns of a
    /// two-shot.
    pub fn min_bytes(world: usize) -> usize {
        (world << 15).max(256 << 10)
    }

    /// What a group takes unless it is told.
    pub fn default_bytes(world: usize) -> usize {
        if world <= 2 { 32 << 20 } else { 64 << 20 }
    }

    /// A workspace for `world` ranks whose Lamport buffers have `buffer_bytes` or more.
    pub fn bytes_for_buffers_of(buffer_bytes: usize, world: usize) -> usize {
        let fifos = (world - 1) * SMALLEST_FIFO_PACKS as usize * Pack::BYTES as usize;
        4 * buffer_bytes.next_multiple_of(1024)
            + (CONTROL_BYTES + SIGNATURES_BYTES + 2 * fifos).next_multiple_of(4096)
    }

    /// Divides `bytes`, from [`min_bytes`](Self::min_bytes) to [`MAX_BYTES`]. One half is for the FIFOs
    /// and the channels, which get what the smallest ones would take of their part.
    pub fn new(bytes: usize, world: usize) -> Self {
        let (packs, peers) = (
            ((bytes - CONTROL_BYTES - SIGNATURES_BYTES) as u64 / Pack::BYTES) as u32,
            world as u32 - 1,
        );
        let header_packs = (FLAG_PACKS + HEADER_PACKS * world as u32).next_multiple_of(16);
        let inboxes_packs = 4 * peers * TILE_PACKS;
        let smallest_channel = header_packs + inboxes_packs;

        let for_fifos =
            (packs / 8 * peers.min(2)).min((packs / 2).saturating_sub(smallest_channel));
        // A lone rank only copies, in chunks of the usual size.
        let each = for_fifos
            .checked_div(peers)
            .unwrap_or(MAX_PER_PEER * USUAL_FIFO_PACKS)
            .max(SMALLEST_FIFO_PACKS);
        let per_peer =
            (each / USUAL_FIFO_PACKS).clamp(1, MAX_PER_PEER.min(MAX_FIFOS / peers.max(1)));
        let slot_packs = Fifos::slot_packs_within(each / per_peer).min(1 << 20);
        let fifos_packs = peers * per_peer * Fifos::packs_of_one(slot_packs);

        // A lone rank sends nothing over them.
        let most =
            if world == 1 { packs / 32 } else { (packs / 2 - fifos_packs).max(smallest_channel) };
        let share = most - most % smallest_channel;
        let headers = (share / 16).min(share - inboxes_packs);
        let channels = (headers / header_packs).clamp(1, MAX_CHANNELS);
        let half_packs = (share - channels * header_packs) / 16 * 8;
        let buffer_packs = (packs - share - fifos_packs) / 128 * 64;
        let start_packs = 2 * buffer_packs + channels * header_packs + 2 * half_packs;
        let (fifos, signatures_packs) =
            (Fifos { start_packs, per_peer, slot_packs }, start_packs + fifos_packs);
        Self { buffer_packs, channels, header_packs, half_packs, fifos, signatures_packs }
    }

    pub fn flags_start_packs(self) -> u32 {
        2 * self.buffer_packs
    }

    pub fn halves_start_packs(self) -> u32 {
        self.flags_start_packs() + self.channels * self.header_packs
    }

    pub fn bytes(self) -> usize {
        self.signatures_packs as usize * Pack::BYTES as usize + SIGNATURES_BYTES
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A world, a workspace's size, and its layout.
    pub fn layouts() -> impl Strategy<Value = (u32, usize, Layout)> {
        let extra = (0..=34u32).prop_flat_map(|bits| 0..1usize << bits);
        (1..=MAX_WORLD, extra).prop_map(|(world, extra)| {
            let bytes = (Layout::min_bytes(world) + extra).min(MAX_BYTES);
            (world as u32, bytes, Layout::new(bytes, world))
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn every_workspace_holds_every_protocol((world, bytes, layout) in layouts()) {
            prop_assert!(CONTROL_BYTES + layout.bytes() <= bytes);
            prop_assert!((1..=MAX_CHANNELS).contains(&layout.channels));
            prop_assert!(layout.half_packs >= (2 * (world - 1) * TILE_PACKS).max(8 * (2 * world - 1)));
            let Fifos { start_packs, per_peer, slot_packs } = layout.fifos;
            prop_assert!(per_peer >= 1 && per_peer * (world - 1) <= MAX_FIFOS);
            prop_assert!(slot_packs >= 8 && (slot_packs | start_packs) % 8 == 0);
            prop_assert_eq!(start_packs, layout.halves_start_packs() + 2 * layout.half_packs);
            prop_assert!(layout.buffer_packs >= 2 * 32 * world && layout.buffer_packs % 64 == 0);
        }

        #[test]
        fn the_size_that_an_error_names_is_enough(world in 1..=MAX_WORLD, buffer in 1..1usize << 28) {
            let bytes = Layout::bytes_for_buffers_of(buffer, world).max(Layout::min_bytes(world));
            prop_assert!(16 * Layout::new(bytes, world).buffer_packs as usize >= buffer);
        }
    }
}
