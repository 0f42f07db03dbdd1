//! A span as a row of eight elements at a time, whatever their type.

use super::Window;
use crate::float::{FloatType, Values};
use crate::{Pack, Thread};

impl Window {
    /// Loads the eight elements from `8 * vec8` on. What lies past the end reads as +0.
    ///
    /// # Safety
    /// The span is live. If `INSIDE`, it is aligned and holds them all.
    #[inline(always)]
    pub unsafe fn load_vec8<const INSIDE: bool>(
        self,
        t: Thread<'_>,
        dtype: FloatType,
        vec8: u32,
    ) -> Values {
        // SAFETY: the caller vouches for the span.
        unsafe {
            let first = self.load_pack::<INSIDE>(t, vec8 << u32::from(dtype == FloatType::F32));
            match dtype {
                FloatType::F32 => {
                    FloatType::join([first, self.load_pack::<INSIDE>(t, 2 * vec8 + 1)])
                }
                half => half.widen(first),
            }
        }
    }

    /// Rounds eight elements, and stores as many as lie in the span.
    ///
    /// # Safety
    /// As for [`load_vec8`](Self::load_vec8).
    #[inline(always)]
    pub unsafe fn store_vec8<const INSIDE: bool>(
        self,
        t: Thread<'_>,
        dtype: FloatType,
        vec8: u32,
        values: Values,
    ) {
        // SAFETY: the caller vouches for the span.
        unsafe {
            self.store_pack::<INSIDE>(
                t,
                vec8 << u32::from(dtype == FloatType::F32),
                dtype.narrow(values),
            );
            if dtype == FloatType::F32 {
                self.store_pack::<INSIDE>(t, 2 * vec8 + 1, FloatType::halve(values)[1]);
            }
        }
    }

    #[inline(always)]
    unsafe fn load_pack<const INSIDE: bool>(self, t: Thread<'_>, offset: u32) -> Pack {
        // SAFETY: the caller vouches for the span.
        unsafe {
            if INSIDE {
                t.load_streaming(self.start.at(offset.into()))
            } else {
                self.load::<false>(t, offset)
            }
        }
    }

    #[inline(always)]
    unsafe fn store_pack<const INSIDE: bool>(self, t: Thread<'_>, offset: u32, pack: Pack) {
        // SAFETY: the caller vouches for the span.
        unsafe {
            if INSIDE {
                t.store_streaming(self.start.at(offset.into()), pack);
            } else {
                self.store::<false>(t, offset, pack);
            }
        }
    }
}
