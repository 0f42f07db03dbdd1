//! Encoding on the GPU, where the lanes of a run agree on its scales.

use super::arithmetic::{Peak, Scale};
use super::{Coded, Format, RUN_VEC8S, Width};
use crate::Thread;
use crate::float::{FloatType, Values};
use crate::unroll::unroll;

impl Format {
    /// Encodes this thread's vec8, in any width.
    ///
    /// # Safety
    /// All 32 lanes make this call, with consecutive vec8s from the start of a run.
    #[inline(always)]
    pub unsafe fn encode(self, t: Thread<'_>, values: Values) -> Coded {
        if self.width == Width::HALF {
            let half = if self.dtype == FloatType::F16 { FloatType::F16 } else { FloatType::Bf16 };
            return Coded { pairs: half.narrow(values).0, scales: 0 };
        }
        // Even lanes work out the even group's scale, and odd lanes the other.
        let [even, odd] = Peak::of(values);
        // SAFETY: the caller brings the whole warp.
        unsafe {
            let mut peak = trade(t, even, odd, 1);
            peak = trade(t, peak, peak, 2);
            let mine = self.scale(trade(t, peak, peak, 4));
            let theirs = Scale {
                bits: t.shuffle_xor(u32::MAX, mine.bits, 1),
                reciprocal: f32::from_bits(t.shuffle_xor(u32::MAX, mine.reciprocal.to_bits(), 1)),
            };
            let [even, odd] = if t.index() & 1 == 0 { [mine, theirs] } else { [theirs, mine] };
            let pairs = self.quantize(values, [even.reciprocal, odd.reciprocal]);
            Coded { pairs, scales: even.bits | odd.bits << 16 }
        }
    }

    /// Encodes a vec8 from each of four runs, in a width that has scales. The runs have as many
    /// groups as lanes, so each lane works out one scale.
    ///
    /// Returns the codes, and in lane `2k + g` of a run the scale of group `g` of the `k`-th.
    ///
    /// # Safety
    /// As for [`encode`](Self::encode), for each of the four.
    #[inline(always)]
    pub unsafe fn encode_four(self, t: Thread<'_>, vec8s: [Values; 4]) -> ([[u32; 4]; 4], u16) {
        let (mut peaks, mut codes) = ([Peak::default(); 8], [[0; 4]; 4]);
        unroll!(k < 4 => { [peaks[2 * k], peaks[2 * k + 1]] = Peak::of(vec8s[k]) });
        // SAFETY: the caller brings the whole warp.
        unsafe {
            unroll!(i < 4 => { peaks[i] = trade(t, peaks[i], peaks[i + 4], 4) });
            unroll!(i < 2 => { peaks[i] = trade(t, peaks[i], peaks[i + 2], 2) });
            let scale = self.scale(trade(t, peaks[0], peaks[1], 1));
            let (first_lane, mut reciprocals) = (t.lane() & !(RUN_VEC8S - 1), [0.0; 8]);
            unroll!(i < 8 => {
                let bits = t.shuffle(u32::MAX, scale.reciprocal.to_bits(), first_lane + i as u32);
                reciprocals[i] = f32::from_bits(bits);
            });
            unroll!(k < 4 => {
                codes[k] = self.quantize(vec8s[k], [reciprocals[2 * k], reciprocals[2 * k + 1]]);
            });
            (codes, scale.bits as u16)
        }
    }
}

/// Of two lanes that differ in `flip`, the lower gets the larger `low` and the other the larger
/// `high`.
#[inline(always)]
unsafe fn trade(t: Thread<'_>, low: Peak, high: Peak, flip: u32) -> Peak {
    let (kept, given) = if t.index() & flip == 0 { (low, high) } else { (high, low) };
    // SAFETY: the callers bring the whole warp.
    kept.max(Peak(unsafe { t.shuffle_xor(u32::MAX, given.0, flip) }))
}
