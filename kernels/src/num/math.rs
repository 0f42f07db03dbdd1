//! The functions of `f32` that `core` lacks.
//!
//! They are made of correctly rounded operations alone, so every GPU and the emulator give the same bits, but
//! for a NaN's payload. Errors are in units of the exact result's last place (ulp), over all inputs. Subnormals
//! are kept, and NaN gives NaN.

use crate::arch::target;

/// ln 2 in two parts, of which the first has an exact product with any exponent.
const LN_2: [f32; 2] = [0.693_145_75, 1.428_606_8e-6];

/// `a * b + c`, rounded once.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    target::fma(a, b, c)
}

/// The square root, correctly rounded. It is NaN below -0.
#[inline(always)]
pub fn sqrt(x: f32) -> f32 {
    target::sqrt(x)
}

/// `1 / sqrt(x)`, within 1.5 ulp.
#[inline(always)]
pub fn rsqrt(x: f32) -> f32 {
    1.0 / sqrt(x)
}

/// eˣ, within 1 ulp. -∞ gives 0.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this leaves a small value's nearest integer in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;
    // Beyond these the result is 0 or infinite.
    let x = target::min(target::max(x, -105.0), 89.0);
    // eˣ = 2ⁿ eʳ with |r| ≤ ln 2 / 2, where Taylor's series to r⁷ is off by less than 2⁻²⁷.
    let shifted = fma(x, core::f32::consts::LOG2_E, ROUNDER);
    let (n, whole) = (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, shifted - ROUNDER);
    let r = fma(-whole, LN_2[1], fma(-whole, LN_2[0], x));
    let series = polynomial(
        r,
        [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0],
    );
    // 2ⁿ itself may lie outside the normal range.
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    series * power(n >> 1) * power(n.wrapping_sub(n >> 1))
}

/// The natural logarithm, within 1 ulp. Zeros give -∞, and values below them NaN.
#[inline(always)]
pub fn log(x: f32) -> f32 {
    const LEAST: u32 = core::f32::consts::FRAC_1_SQRT_2.to_bits();
    let (normal, raised) = if x < f32::MIN_POSITIVE { (x * (1 << 23) as f32, 23) } else { (x, 0) };
    // x = 2ⁿ (1 + f), with 1 + f between √½ and √2.
    let n = normal.to_bits().wrapping_sub(LEAST) as i32 >> 23;
    let (f, n) = (
        f32::from_bits(normal.to_bits().wrapping_sub((n as u32) << 23)) - 1.0,
        (n - raised) as f32,
    );
    // log(1 + f) = 2 atanh s = 2s + s·rest, and 2s = f − f²/2 + s·f²/2.
    let (s, half_square) = (f / (2.0 + f), 0.5 * f * f);
    let rest = s * s * polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let finite = fma(n, LN_2[0], f + (fma(s, half_square + rest, n * LN_2[1]) - half_square));
    match x {
        0.0 => f32::NEG_INFINITY,
        f32::INFINITY => x,
        _ if x > 0.0 => finite,
        _ => f32::NAN,
    }
}

/// The hyperbolic tangent, within 2 ulp. Signed zeros are kept.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (size, square) = (x.abs(), x * x);
    // Taylor's series, where the other form would cancel.
    let terms = [
        -1.0 / 3.0,
        2.0 / 15.0,
        -17.0 / 315.0,
        62.0 / 2835.0,
        -1382.0 / 155_925.0,
        3.592_128e-3,
        -1.455_834_4e-3,
        5.900_274e-4,
    ];
    let near = fma(size * square, polynomial(square, terms), size);
    (if size < 0.55 { near } else { 1.0 - 2.0 / (exp(2.0 * size) + 1.0) }).copysign(x)
}

/// By Horner's rule, from the constant term on.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    let mut sum = terms[N - 1];
    crate::unroll::unroll!(k < N - 1 => { sum = fma(sum, x, terms[N - 2 - k]) });
    sum
}
