//! Spans whose address or size is odd, which move byte by byte.

use super::Window;
use crate::unroll::rolled;
use crate::{Global, Pack, Thread};

impl Window {
    /// [`load`](Self::load) from a span whose address and size may be odd.
    ///
    /// # Safety
    /// The span is live.
    #[inline(always)]
    pub unsafe fn load_any(self, t: Thread<'_>, offset: u32) -> Pack {
        let place = self.start.at(offset.into());
        // SAFETY: each access ends within the span, and is aligned.
        unsafe {
            if self.is_even(offset) {
                self.load::<false>(t, offset)
            } else {
                load_bytes(t, place.cast(), self.bytes_of(offset))
            }
        }
    }

    /// [`store`](Self::store) to a span whose address and size may be odd.
    ///
    /// # Safety
    /// The span is live.
    #[inline(always)]
    pub unsafe fn store_any(self, t: Thread<'_>, offset: u32, pack: Pack) {
        let place = self.start.at(offset.into());
        // SAFETY: each access ends within the span, and is aligned.
        unsafe {
            if self.is_even(offset) {
                self.store::<false>(t, offset, pack);
            } else {
                store_bytes(t, place.cast(), self.bytes_of(offset), pack);
            }
        }
    }

    /// Loads the first pack of a span that is whole if `WHOLE`, and may otherwise be odd.
    ///
    /// # Safety
    /// The span is live.
    #[inline(always)]
    pub unsafe fn load_bits<const WHOLE: bool>(self, t: Thread<'_>) -> Pack {
        // SAFETY: the caller has the same duty.
        unsafe { if WHOLE { self.load::<true>(t, 0) } else { self.load_any(t, 0) } }
    }

    /// The inverse of [`load_bits`](Self::load_bits).
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn store_bits<const WHOLE: bool>(self, t: Thread<'_>, pack: Pack) {
        // SAFETY: the caller has the same duty.
        unsafe { if WHOLE { self.store::<true>(t, 0, pack) } else { self.store_any(t, 0, pack) } }
    }

    /// Whether the span's part of the pack at `offset` has an even address and size.
    #[inline(always)]
    fn is_even(self, offset: u32) -> bool {
        (self.start.address() as u32 | self.bytes_of(offset)).is_multiple_of(2)
    }

    /// How much of the pack at `offset` the span holds.
    #[inline(always)]
    fn bytes_of(self, offset: u32) -> u32 {
        (self.bytes as u32).saturating_sub(offset * Pack::BYTES as u32).min(Pack::BYTES as u32)
    }
}

/// Loads up to 16 bytes one by one, into the low bytes of a pack.
///
/// # Safety
/// They are live.
#[inline(always)]
pub(crate) unsafe fn load_bytes(t: Thread<'_>, start: Global<u8>, count: u32) -> Pack {
    let mut bits = 0u128;
    for i in (0..count).rev() {
        // SAFETY: the caller vouches for the byte.
        bits = bits << 8 | u128::from(unsafe { t.load(start.at(i.into())) });
    }
    Pack([bits as u32, (bits >> 32) as u32, (bits >> 64) as u32, (bits >> 96) as u32])
}

/// The inverse of [`load_bytes`].
///
/// # Safety
/// As there.
#[inline(always)]
pub(crate) unsafe fn store_bytes(
    t: Thread<'_>,
    start: Global<u8>,
    count: u32,
    Pack([a, b, c, d]): Pack,
) {
    let mut bits = u128::from(a) | u128::from(b) << 32 | u128::from(c) << 64 | u128::from(d) << 96;
    for i in rolled(0, count) {
        // SAFETY: the caller vouches for the byte.
        unsafe { t.store(start.at(i.into()), bits as u8) };
        bits >>= 8;
    }
}
