//! From a row's values to their E4M3 codes and scales.

use super::fp8::Fp8;
use crate::arch::target::{fma, max, min, narrow_e4m3_quad};
use crate::float::Values;
use crate::unroll::unroll;

/// The largest finite E4M3 value.
const LARGEST: f32 = 448.0;

/// The scale of a token whose largest magnitude is `peak`. NaN gives NaN.
#[inline(always)]
pub fn token_scale(peak: f32) -> f32 {
    max(peak / LARGEST, 1.0 / (LARGEST * 512.0))
}

/// The same for a group, perhaps raised to the next power of two.
#[inline(always)]
pub fn group_scale(peak: f32, is_power_of_two: bool) -> f32 {
    const MANTISSA: u32 = (1 << 23) - 1;
    let scale = max(peak, 1e-10) * (1.0 / LARGEST);
    let raised = f32::from_bits(scale.to_bits().wrapping_add(MANTISSA) & !MANTISSA);
    if is_power_of_two & scale.is_finite() { raised } else { scale }
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub fn peak(values: Values) -> f32 {
    let mut peak = values[0].abs();
    unroll!(i < 7 => { peak = max(peak, values[i + 1].abs()) });
    peak
}

/// `value / scale`, for one of the scales above and a `value` within its peak. `reciprocal` is
/// `1 / scale`.
///
/// A division branches to a slow path, so a thread's divisions would run one after another. Here the
/// first correction leaves an error of under one unit in the last place, and then, by Markstein's
/// theorem, the second gives the correctly rounded quotient. A remainder underflows only for
/// quotients below 2⁻⁵⁰, whose codes are zeros. Signed zeros are kept.
#[inline(always)]
pub fn divide(value: f32, scale: f32, reciprocal: f32) -> f32 {
    // An infinite scale would make the remainder of a finite value NaN.
    let (scale, mut quotient) = (min(scale, f32::MAX), value * reciprocal);
    unroll!(_step < 2 => { quotient = fma(-fma(quotient, scale, -value), reciprocal, quotient) });
    quotient
}

/// Eight codes, the first in the lowest byte. They round to nearest with ties to even, and saturate
/// at ±448. Signed zeros are kept, and a NaN gives `0x7F`.
#[inline(always)]
pub fn codes([a, b, c, d, e, f, g, h]: Values) -> [u32; 2] {
    [quad([a, b, c, d]), quad([e, f, g, h])]
}

#[inline(always)]
fn quad(values: [f32; 4]) -> u32 {
    if let Some(codes) = narrow_e4m3_quad(values) {
        return codes;
    }
    let mut codes = 0;
    unroll!(i < 4 => { codes |= Fp8::E4M3.narrow(values[i]) << (8 * i) });
    codes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_divides(value: f32, scale: f32) {
        let (found, exact) = (divide(value, scale, 1.0 / scale), value / scale);
        assert_eq!(codes([found; 8]), codes([exact; 8]), "{value:e} / {scale:e}");
        if exact.abs() > 1e-15 {
            assert_eq!(found.to_bits(), exact.to_bits(), "{value:e} / {scale:e}");
        }
    }

    #[test]
    fn the_quotient_is_that_of_a_division() {
        let mut state = 1u64;
        let mut bits = move || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as u32
        };
        for _ in 0..300_000 {
            let peak = f32::from_bits(bits() % f32::INFINITY.to_bits());
            let near = f32::from_bits(peak.to_bits().saturating_sub(bits() >> 3));
            let any = f32::from_bits(bits() % (peak.to_bits() + 1));
            for scale in [token_scale(peak), group_scale(peak, false), group_scale(peak, true)] {
                for value in [peak, near, -near, any, -any, 0.0, -0.0] {
                    assert_divides(value, scale);
                }
            }
        }
        for value in [0.0, -0.0, 1.0, -3e38, f32::INFINITY, f32::NAN] {
            assert_divides(value, f32::INFINITY);
            assert_divides(value, f32::NAN);
        }
    }
}
