//! Accesses whose ragged edges take a loop, for kernels that have too many to unroll each.

use super::Window;
use crate::unroll::rolled;
use crate::{Pack, Thread};

impl Window {
    /// [`load`](Self::load) in a third of the code. A ragged or misaligned pack is slower.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn load_rolled<const WHOLE: bool>(self, t: Thread<'_>, offset: u32) -> Pack {
        // SAFETY: each access ends within the span, and is aligned.
        unsafe {
            if WHOLE || self.is_one_access::<false>(offset) {
                return self.load::<true>(t, offset);
            }
            let (place, count) = (self.start.at(offset.into()).cast::<u16>(), self.halves(offset));
            let mut pack = Pack::ZERO;
            for step in rolled(0, count) {
                let (half, Pack([a, b, c, d])) =
                    (t.load(place.at((count - 1 - step).into())), pack);
                pack = Pack([
                    a << 16 | u32::from(half),
                    b << 16 | a >> 16,
                    c << 16 | b >> 16,
                    d << 16 | c >> 16,
                ]);
            }
            pack
        }
    }

    /// The same for [`store`](Self::store).
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn store_rolled<const WHOLE: bool>(
        self,
        t: Thread<'_>,
        offset: u32,
        mut pack: Pack,
    ) {
        // SAFETY: each access ends within the span, and is aligned.
        unsafe {
            if WHOLE || self.is_one_access::<false>(offset) {
                return self.store::<true>(t, offset, pack);
            }
            let place = self.start.at(offset.into()).cast::<u16>();
            for step in rolled(0, self.halves(offset)) {
                let Pack([a, b, c, d]) = pack;
                t.store(place.at(step.into()), a as u16);
                pack = Pack([a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | d << 16, d >> 16]);
            }
        }
    }

    /// The 16-bit parts of the pack at `offset` that the span holds.
    #[inline(always)]
    fn halves(self, offset: u32) -> u32 {
        (self.bytes - (offset * Pack::BYTES as u32) as i32).clamp(0, Pack::BYTES as i32) as u32 / 2
    }
}
