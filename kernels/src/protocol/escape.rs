//! Sending any bits through the [Lamport buffers](super::lamport), as a copy must.
//!
//! A [`Payload`] has [`ESCAPE`] in the place of the sentinel. If a pack holds either word, the
//! sender also stores its words' lowest bits, to the same slot of the buffer's second half. The
//! receiver takes that slot only if it finds an `ESCAPE`.

use super::lamport::{ESCAPE, Lamport, Payload};
use crate::Pack;
use crate::span::Window;
use crate::unroll::unroll;

/// Whether a pack, as it is sent or as it arrives, has a second slot.
#[inline(always)]
pub fn is_escaped(Pack([a, b, c, d]): Pack) -> bool {
    a.max(b).max(c).max(d) >= ESCAPE
}

#[inline(always)]
fn lowest_bits(Pack([a, b, c, d]): Pack) -> Payload {
    Payload::new(Pack([a & 1, b & 1, c & 1, d & 1]))
}

impl<const N: usize, const EXACT: bool> Lamport<'_, N, EXACT> {
    /// [`broadcast`](Self::broadcast) for any bits.
    ///
    /// # Safety
    /// As there, with `slot` in the buffer's first half.
    #[inline(always)]
    pub unsafe fn broadcast_bits(&self, slot: u32, pack: Pack) {
        // SAFETY: the caller vouches for both slots.
        unsafe {
            self.broadcast(slot, Payload::new(pack), false);
            if is_escaped(pack) {
                self.broadcast(self.second_half() + slot, lowest_bits(pack), false);
            }
        }
    }

    /// [`send`](Self::send) for any bits.
    ///
    /// # Safety
    /// As there, with `slot` in the buffer's first half.
    #[inline(always)]
    pub unsafe fn send_bits(&self, distance: (u32, usize), slot: u32, pack: Pack) {
        // SAFETY: the caller vouches for both slots.
        unsafe {
            self.send(distance, slot, Payload::new(pack));
            if is_escaped(pack) {
                self.send(distance, self.second_half() + slot, lowest_bits(pack));
            }
        }
    }

    /// [`take_batch`](Self::take_batch) for any bits, in `column`.
    ///
    /// # Safety
    /// As there, with the column in the buffer's first half.
    #[inline(always)]
    pub unsafe fn take_bits(
        &mut self,
        column: u32,
        first: u32,
        own: Pack,
        except: u32,
    ) -> [Pack; N] {
        // SAFETY: the caller vouches for the column, whose second slots are this thread's too.
        unsafe {
            let mut packs = self.take_batch(self.slot(column, 0), first, Payload::NONE, except);
            let mut escaped = 0u32;
            unroll!(k < N => {
                escaped |= u32::from(is_escaped(packs[k])) << k;
                if first + k as u32 == except {
                    packs[k] = own;
                }
            });
            while escaped != 0 {
                core::hint::cold_path();
                let place = escaped.trailing_zeros();
                let slot = self.second_half() + self.slot(column, first + place);
                let bits = self.take_one(slot, first + place);
                unroll!(k < N => {
                    if place == k as u32 {
                        unroll!(i < 4 => { packs[k].0[i] |= bits.0[i] });
                    }
                });
                escaped &= escaped - 1;
            }
            packs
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
