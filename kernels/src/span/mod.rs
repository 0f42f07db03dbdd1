//! A caller's buffer as a row of packs, whatever its length and alignment.

mod bytes;
mod rolled;
mod vec8;

use crate::unroll::unroll;
use crate::{Global, Pack, Thread};
pub(crate) use bytes::{load_bytes, store_bytes};

/// `bytes` of global memory. Both the address and the size are even, unless a kernel says
/// otherwise.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    pub start: Global<Pack>,
    pub bytes: u64,
}

/// The part of a span that lies near one pack, so that the packs after that one cost a constant
/// offset and a 32-bit comparison each.
///
/// Its methods take `WHOLE`, the promise that the span [is whole](Span::is_whole), which removes
/// the code for ragged edges. Whole packs are streamed, which keeps the Lamport buffers in the
/// cache and makes large messages a fifth faster on an H100.
#[derive(Clone, Copy)]
pub struct Window {
    pub start: Global<Pack>,
    /// From `start` to the span's end, or to far beyond any offset. 0 past the end.
    pub bytes: i32,
    /// Whether what is loaded or stored stays in the cache like any other data.
    pub is_kept: bool,
}

impl Span {
    /// Whether the span consists of whole, aligned packs.
    #[inline(always)]
    pub const fn is_whole(self) -> bool {
        (self.start.address() | self.bytes).is_multiple_of(Pack::BYTES)
    }

    /// The window that starts at pack `index`.
    #[inline(always)]
    pub fn window(self, index: u64) -> Window {
        let left = self.bytes.saturating_sub(index * Pack::BYTES);
        Window::new(self.start.at(index), left.min(i32::MAX as u64) as i32)
    }
}

impl Window {
    pub const EMPTY: Self = Self { start: Global::new(0), bytes: 0, is_kept: false };

    #[inline(always)]
    pub fn new(start: Global<Pack>, bytes: i32) -> Self {
        Self { start, bytes, is_kept: false }
    }

    /// The window that starts `packs` further on.
    #[inline(always)]
    #[must_use]
    pub fn skip(self, packs: u32) -> Self {
        let bytes = (self.bytes - (packs * Pack::BYTES as u32) as i32).max(0);
        Self { start: self.start.at(packs.into()), bytes, ..self }
    }

    /// This window, ending after `packs` at most.
    #[inline(always)]
    #[must_use]
    pub fn first(self, packs: u32) -> Self {
        Self { bytes: self.bytes.min((packs * Pack::BYTES as u32) as i32), ..self }
    }

    /// Whether it consists of whole, aligned packs.
    #[inline(always)]
    pub fn is_whole(self) -> bool {
        (self.start.address() as u32 | self.bytes as u32).is_multiple_of(Pack::BYTES as u32)
    }

    /// Whether the span holds any of the pack at `offset`.
    #[inline(always)]
    pub fn reaches(self, offset: u32) -> bool {
        self.reaches_byte(offset, 0)
    }

    /// Whether the span holds all of the first `packs` packs.
    #[inline(always)]
    pub fn holds(self, packs: u32) -> bool {
        self.reaches_byte(packs - 1, 15)
    }

    /// Loads the pack at `offset`. What lies past the end reads as zero.
    ///
    /// # Safety
    /// The span is live, and whole if `WHOLE`.
    #[inline(always)]
    pub unsafe fn load<const WHOLE: bool>(self, t: Thread<'_>, offset: u32) -> Pack {
        // SAFETY: each access ends within the span, and is aligned.
        unsafe {
            if self.is_one_access::<WHOLE>(offset) {
                let place = self.start.at(offset.into());
                if self.is_kept { t.load(place) } else { t.load_streaming(place) }
            } else {
                self.load_ragged::<WHOLE>(t, offset)
            }
        }
    }

    /// Stores as much of the pack at `offset` as lies in the span.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub unsafe fn store<const WHOLE: bool>(self, t: Thread<'_>, offset: u32, pack: Pack) {
        let place = self.start.at(offset.into());
        // SAFETY: each access ends within the span, and is aligned.
        unsafe {
            if self.is_one_access::<WHOLE>(offset) {
                if self.is_kept { t.store(place, pack) } else { t.store_streaming(place, pack) }
            } else if !WHOLE && self.reaches(offset) {
                unroll!(i < 8 => {
                    if self.reaches_byte(offset, 2 * i) {
                        t.store(place.cast().at(i as u64), (pack.0[i / 2] >> (i % 2 * 16)) as u16);
                    }
                });
            }
        }
    }

    /// This window, with accesses that are not streamed if `is_kept`.
    #[inline(always)]
    #[must_use]
    pub fn kept_if(self, is_kept: bool) -> Self {
        Self { is_kept, ..self }
    }

    /// This window if `condition` holds, and otherwise one that reaches nothing.
    #[inline(always)]
    #[must_use]
    pub fn only_if(self, condition: bool) -> Self {
        Self { bytes: if condition { self.bytes } else { 0 }, ..self }
    }

    #[inline(always)]
    unsafe fn load_ragged<const WHOLE: bool>(self, t: Thread<'_>, offset: u32) -> Pack {
        let (place, mut pack) = (self.start.at(offset.into()), Pack::ZERO);
        if !WHOLE && self.reaches(offset) {
            unroll!(i < 8 => {
                if self.reaches_byte(offset, 2 * i) {
                    // SAFETY: the access ends within the span, and is aligned.
                    let half: u16 = unsafe { t.load(place.cast().at(i as u64)) };
                    pack.0[i / 2] |= u32::from(half) << (i % 2 * 16);
                }
            });
        }
        pack
    }

    #[inline(always)]
    fn reaches_byte(self, offset: u32, byte: usize) -> bool {
        self.bytes > (offset * Pack::BYTES as u32 + byte as u32) as i32
    }

    #[inline(always)]
    fn is_one_access<const WHOLE: bool>(self, offset: u32) -> bool {
        self.reaches_byte(offset, 15) & (WHOLE | self.start.address().is_multiple_of(Pack::BYTES))
    }
}
