//! Decoding the messages of several ranks into their average.

use super::fragment::{Quad, for_elements};
use super::tiles::BATCH;
use crate::Global;

/// The encoded messages, of one rank each, whose average a decoder gives.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sources {
    pub stride_bytes: u64,
    /// At least 1.
    pub count: u32,
}

impl Sources {
    /// One message, decoded as it is.
    pub const ONE: Self = Self { stride_bytes: 0, count: 1 };

    /// What `first` is in the first source, in another.
    #[inline(always)]
    pub(super) fn of<T>(self, first: Global<T>, source: u32) -> Global<T> {
        first.cast::<u8>().at(self.stride_bytes * u64::from(source)).cast()
    }

    /// Sums what `decode` gives for each source, in their order, and divides by their number. One
    /// source's bits are kept. The sum is scaled down by a power of two, so that it cannot
    /// overflow.
    #[inline(always)]
    pub(super) fn average(self, decode: impl Fn(u32) -> [Quad; BATCH]) -> [Quad; BATCH] {
        let (mut sums, mut source) = ([[0.0; 4]; BATCH], 0);
        let scale = f32::from_bits((127 - 32 + self.count.wrapping_sub(1).leading_zeros()) << 23);
        while source < self.count {
            let mut quads = decode(source);
            if self.count > 1 {
                for_elements!(k < BATCH, j => { quads[k][j] *= scale });
            }
            for_elements!(k < BATCH, j => {
                sums[k][j] = if source == 0 { quads[k][j] } else { sums[k][j] + quads[k][j] };
            });
            source += 1;
        }
        if self.count > 1 {
            for_elements!(k < BATCH, j => { sums[k][j] /= self.count as f32 * scale });
        }
        sums
    }
}
