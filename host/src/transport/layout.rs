//! How a workspace is divided: a control block, the Lamport buffers, the channels' flags and
//! inboxes, and the slots for signatures.

use rankfold_kernels::Pack;
use rankfold_kernels::protocol::channel::{FLAG_PACKS, MAX_CHANNELS};
use rankfold_kernels::protocol::device_comm::{MAX_WORLD, STATE_STRIDE_BYTES, STATE_WORDS};
use rankfold_kernels::protocol::peer_barrier::HEADER_PACKS;
use rankfold_kernels::protocol::signature::SLOTS_PACKS;

/// The control block is private to its rank: the table of workspaces, the state words, and the
/// channels' counts of steps and of peer barriers.
pub(crate) const STATE_OFFSET: usize = MAX_WORLD * size_of::<u64>();
pub(crate) const COUNTS_OFFSET: usize = STATE_OFFSET + (STATE_WORDS * STATE_STRIDE_BYTES) as usize;
pub(crate) const CONTROL_BYTES: usize = COUNTS_OFFSET + 2 * 4 * MAX_CHANNELS as usize;

const SIGNATURES_BYTES: usize = MAX_WORLD * (SLOTS_PACKS as u64 * Pack::BYTES) as usize;

/// Slots are numbered in 32 bits.
pub(crate) const MAX_BYTES: usize = 16 << 30;

/// The widest encoded tile, of which one channel has room for two from each peer.
const TILE_PACKS: u32 = 256;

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
}

impl Layout {
    /// The smallest workspace for `world` ranks. It holds one channel, and one warp's columns of a
    /// two-shot.
    pub fn min_bytes(world: usize) -> usize {
        (world << 15).max(256 << 10)
    }

    /// A workspace whose Lamport buffers have `buffer_bytes` or more.
    pub fn bytes_for_buffers_of(buffer_bytes: usize) -> usize {
        4 * buffer_bytes.next_multiple_of(1024)
            + (CONTROL_BYTES + SIGNATURES_BYTES).next_multiple_of(4096)
    }

    /// Divides `bytes`, from [`min_bytes`](Self::min_bytes) to [`MAX_BYTES`]. The channels get what
    /// the smallest ones would take of one half.
    pub fn new(bytes: usize, world: usize) -> Self {
        let packs = ((bytes - CONTROL_BYTES - SIGNATURES_BYTES) as u64 / Pack::BYTES) as u32;
        let header_packs = (FLAG_PACKS + HEADER_PACKS * world as u32).next_multiple_of(16);
        let inboxes_packs = 4 * (world as u32 - 1) * TILE_PACKS;
        // A lone rank sends nothing over them.
        let most = if world == 1 { packs / 32 } else { packs / 2 };
        let share = most - most % (header_packs + inboxes_packs);
        let headers = (share / 16).min(share - inboxes_packs);
        let channels = (headers / header_packs).clamp(1, MAX_CHANNELS);
        let half_packs = (share - channels * header_packs) / 16 * 8;
        Self { buffer_packs: (packs - share) / 128 * 64, channels, header_packs, half_packs }
    }

    pub fn flags_start_packs(self) -> u32 {
        2 * self.buffer_packs
    }

    pub fn halves_start_packs(self) -> u32 {
        self.flags_start_packs() + self.channels * self.header_packs
    }

    pub fn signatures_start_packs(self) -> u32 {
        self.halves_start_packs() + 2 * self.half_packs
    }

    pub fn bytes(self) -> usize {
        self.signatures_start_packs() as usize * Pack::BYTES as usize + SIGNATURES_BYTES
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
        fn every_workspace_holds_both_protocols((world, bytes, layout) in layouts()) {
            prop_assert!(CONTROL_BYTES + layout.bytes() <= bytes);
            prop_assert!((1..=MAX_CHANNELS).contains(&layout.channels));
            prop_assert!(layout.half_packs >= (2 * (world - 1) * TILE_PACKS).max(8 * (2 * world - 1)));
            prop_assert!(layout.buffer_packs >= 2 * 32 * world && layout.buffer_packs % 64 == 0);
        }

        #[test]
        fn the_size_that_an_error_names_is_enough(world in 1..=MAX_WORLD, buffer in 1..1usize << 28) {
            let bytes = Layout::bytes_for_buffers_of(buffer).max(Layout::min_bytes(world));
            prop_assert!(16 * Layout::new(bytes, world).buffer_packs as usize >= buffer);
        }
    }
}
