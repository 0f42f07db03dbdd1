//! Sending any bits through the [Lamport buffers](super::lamport), as a copy must.
//!
//! A [`Payload`] has [`ESCAPE`] in the place of the sentinel. If a pack holds either word, the
//! sender also stores its words' lowest bits, to the same slot of the buffer's second half. The
//! receiver takes that slot only if it finds an `ESCAPE`.

use super::lamport::{ESCAPE, Lamport, Payload};
use crate::Pack;
use crate::span::Window;

/// Whether a pack, as it is sent or as it arrives, has a second slot.
#[inline(always)]
pub fn is_escaped(Pack([a, b, c, d]): Pack) -> bool {
    a.max(b).max(c).max(d) >= ESCAPE
}

impl<const N: usize, const EXACT: bool> Lamport<'_, N, EXACT> {
    /// [`broadcast`](Self::broadcast) for any bits.
    ///
    /// # Safety
    /// As there, with `slot` in the buffer's first half.
    #[inline(always)]
    pub unsafe fn broadcast_bits(&self, slot: u32, pack @ Pack([a, b, c, d]): Pack) {
        // SAFETY: the caller vouches for both slots.
        unsafe {
            self.broadcast(slot, Payload::new(pack), false);
            if is_escaped(pack) {
                let bits = Payload::new(Pack([a & 1, b & 1, c & 1, d & 1]));
                self.broadcast(self.second_half() + slot, bits, false);
            }
        }
    }

    /// Takes the second slot of an escaped pack from `sender`, which this thread has stored at the
    /// start of `output`, and corrects it there.
    ///
    /// # Safety
    /// The window's span is live, and `slot` is where the pack arrived.
    #[inline(always)]
    pub unsafe fn unescape(&mut self, slot: u32, sender: u32, output: Window) {
        // SAFETY: the caller vouches for both.
        unsafe {
            let Pack([a, b, c, d]) = self.take_one(self.second_half() + slot, sender);
            let output = output.only_if(self.takes_part());
            let Pack([w, x, y, z]) = output.load_any(self.t, 0);
            output.store_any(self.t, 0, Pack([w | a, x | b, y | c, z | d]));
        }
    }
}
