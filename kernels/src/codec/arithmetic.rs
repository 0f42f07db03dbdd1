//! From values to scales and codes, and back.

use super::{Coded, Format, Width};
use crate::Pack;
use crate::arch::target;
use crate::float::{FloatType, Values};
use crate::unroll::unroll;

/// The scale of a group that cannot be encoded. It is NaN in both types.
const INVALID: u32 = 0x7FFF;

/// Adding this to a small number rounds it to an integer, which then stands in the sum's low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// A value as an integer that orders by magnitude, with NaN above all and the negative of two equal
/// magnitudes above the positive.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Peak(pub u32);

/// One group's scale.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    pub bits: u32,
    /// 0 if every code stands for zero.
    pub reciprocal: f32,
}

impl Peak {
    /// Of a vec8's even positions, and of its odd ones.
    #[inline(always)]
    pub fn of(values: Values) -> [Self; 2] {
        let mut peaks = [0; 2];
        unroll!(j < 8 => { peaks[j % 2] = values[j].to_bits().rotate_left(1).max(peaks[j % 2]) });
        [Self(peaks[0]), Self(peaks[1])]
    }
}

impl Format {
    /// The scale of a group whose largest element is `peak`.
    #[inline(always)]
    pub(super) fn scale(self, Peak(peak): Peak) -> Scale {
        let inverse_of_zero_code = f32::from_bits((128 - self.width.0) << 23);
        let wanted = f32::from_bits(peak >> 1) * inverse_of_zero_code;
        // Rounded up, so that no value falls below the lowest code.
        let (magnitude, infinity) = if self.dtype == FloatType::F16 {
            let nearest = target::narrow_f16_pair(wanted, 0.0);
            ((nearest + u32::from(self.widen_pair(nearest)[0] < wanted)).max(1), 0x7C00)
        } else {
            (((wanted.to_bits() + 0xFFFF) >> 16).max(0x0080), 0x7F80)
        };
        let (is_zero, is_invalid) = (peak < 2, magnitude >= infinity);
        let signed = magnitude | (!peak & 1) << 15;
        let reciprocal = 1.0 / self.widen_pair(signed)[0];
        match (is_zero, is_invalid) {
            (true, _) => Scale { bits: 0, reciprocal: 0.0 },
            (_, true) => Scale { bits: INVALID, reciprocal: 0.0 },
            _ => Scale { bits: signed, reciprocal },
        }
    }

    /// The codes of a vec8 in pairs, given the reciprocals of its run's scales.
    #[inline(always)]
    pub(super) fn quantize(self, values: Values, [even, odd]: [f32; 2]) -> [u32; 4] {
        let zero_code = self.zero_code();
        let code = |value: f32, reciprocal: f32| {
            // `min` also turns the NaN of an invalid group into 0.
            let highest = if reciprocal == 0.0 { 0.0 } else { zero_code - 1.0 };
            ((value * reciprocal).min(highest) + (ROUNDER + zero_code)).to_bits()
        };
        let mut pairs = [0; 4];
        unroll!(i < 4 => {
            let (low, high) = (code(values[2 * i], even), code(values[2 * i + 1], odd));
            pairs[i] = (high << 16).wrapping_add(low).wrapping_sub(ROUNDER.to_bits());
        });
        pairs
    }

    /// The values that a vec8 of any width stands for, exactly.
    #[inline(always)]
    pub fn decode(self, coded: Coded) -> Values {
        if self.width == Width::HALF {
            let half = if self.dtype == FloatType::F16 { FloatType::F16 } else { FloatType::Bf16 };
            return half.widen(Pack(coded.pairs));
        }
        self.dequantize(coded)
    }

    /// [`decode`](Self::decode) for a width that has scales.
    #[inline(always)]
    pub fn dequantize(self, Coded { pairs, scales }: Coded) -> Values {
        let (scales, mut values) = (self.widen_pair(scales), [0.0; 8]);
        unroll!(j < 8 => {
            let code = pairs[j / 2] >> (j % 2 * 16) & 0xFFFF;
            let steps = f32::from_bits(ROUNDER.to_bits() | code) - (ROUNDER + self.zero_code());
            values[j] = target::fma(steps, scales[j % 2], 0.0);
        });
        values
    }

    /// The code that stands for zero: half of all codes.
    #[inline(always)]
    fn zero_code(self) -> f32 {
        f32::from_bits((126 + self.width.0) << 23)
    }

    #[inline(always)]
    fn widen_pair(self, scales: u32) -> [f32; 2] {
        if self.dtype == FloatType::F16 {
            target::widen_f16_pair(scales)
        } else {
            [f32::from_bits(scales << 16), f32::from_bits(scales & 0xFFFF_0000)]
        }
    }
}
