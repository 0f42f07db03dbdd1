//! Reducing any element type, which is chosen at run time.
//!
//! Integers wrap, and their average is the wrapped sum over the count, toward zero. `f64` is folded
//! in `f64`, and the other floats in `f32` with one rounding at the end.

use super::fp8::Fp8;
use crate::Pack;
use crate::arch::target;
use crate::float::FloatType;
use crate::op::{Max, Min, Operator};
use crate::reduce_op::ReduceOp;
use crate::unroll::{rolled, unroll};

/// The type of a message's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct NumberType {
    bytes: u32,
    /// Non-zero for a float.
    is_float: u16,
    /// Non-zero for a signed integer, and for the float of its size with the longer exponent.
    is_second: u16,
}

/// One pack's elements as far as they are folded. Its halves take turns in rolled loops, which halves
/// the code and the registers.
#[derive(Clone, Copy, Default)]
pub struct Folded([Elements; 2]);

/// The elements of half a pack, in the type that they are folded in. An 8-bit integer stands at the top
/// of its word, where it wraps and compares as a 32-bit one does. A 64-bit value takes two words.
#[derive(Clone, Copy, Default)]
struct Elements([u32; 8]);

/// An average also sums `f64` values at this scale, in a spare place, which serves where the first
/// sum overflows.
const SPARE_SCALE: f64 = 1.0 / 128.0;

/// Runs `$body` for each element of a type of up to 32 bits, and perhaps for spare places.
macro_rules! each_element {
    ($number:expr, $i:ident => $body:expr) => {{
        unroll!($i < 2 => { $body });
        if $number.bytes < 4 {
            unroll!(later < 6 => { let $i = 2 + later; $body });
        }
    }};
}

impl NumberType {
    pub const U8: Self = Self::new(1, false, false);
    pub const I8: Self = Self::new(1, false, true);
    pub const U32: Self = Self::new(4, false, false);
    pub const I32: Self = Self::new(4, false, true);
    pub const U64: Self = Self::new(8, false, false);
    pub const I64: Self = Self::new(8, false, true);
    pub const E4M3: Self = Self::new(1, true, false);
    pub const E5M2: Self = Self::new(1, true, true);
    pub const F16: Self = Self::new(2, true, false);
    pub const BF16: Self = Self::new(2, true, true);
    pub const F32: Self = Self::new(4, true, false);
    pub const F64: Self = Self::new(8, true, false);

    pub const fn bytes(self) -> u32 {
        self.bytes
    }

    /// The same, where what follows from it must not be kept in registers around a loop.
    #[inline(always)]
    #[must_use]
    pub fn opaque(self) -> Self {
        let flags = target::opaque(u32::from(self.is_float) | u32::from(self.is_second) << 16);
        Self {
            bytes: target::opaque(self.bytes),
            is_float: flags as u16,
            is_second: (flags >> 16) as u16,
        }
    }

    /// The first element of `pack`, as [`take`](Self::take) wants a factor.
    #[inline(always)]
    pub fn factor(self, Pack([low, high, ..]): Pack) -> u64 {
        self.widen([low, high]).long(0)
    }

    /// Combines a pack, times any `factor`, into `folded`, or starts that if it is the first.
    #[inline(always)]
    pub fn take(
        self,
        op: ReduceOp,
        folded: &mut Folded,
        Pack(mut words): Pack,
        factor: Option<u64>,
        is_first: bool,
    ) {
        for _ in rolled(0, 2) {
            let (Folded([mut half, other]), mut values) =
                (*folded, self.widen([words[0], words[1]]));
            if let Some(factor) = factor {
                let mut factors = Elements([factor as u32; 8]);
                if self.bytes == 8 {
                    factors.set_long(0, factor);
                }
                self.multiply(&mut values, &factors);
            }
            if self == Self::F64 {
                values.set_double(1, values.double(0) * SPARE_SCALE);
            }
            if is_first {
                half = values;
            } else if (op == ReduceOp::Sum) | (op == ReduceOp::Average) {
                self.add(&mut half, &values);
            } else if op == ReduceOp::Product {
                self.multiply(&mut half, &values);
            } else {
                self.keep_extreme(&mut half, &values, op == ReduceOp::Min);
            }
            (*folded, words) = (Folded([other, half]), [words[2], words[3], 0, 0]);
        }
    }

    /// The result for `count` inputs, up to 64. An average of `f32` or `bf16` could overflow here, and
    /// so is left to [`ReduceOp`].
    #[inline(always)]
    pub fn finish(self, op: ReduceOp, Folded([mut half, other]): Folded, count: u32) -> Pack {
        let mut words = [0; 4];
        for _ in rolled(0, 2) {
            if op == ReduceOp::Average {
                self.divide(&mut half, count);
            }
            let [low, high] = self.narrow(half);
            (half, words) = (other, [words[2], words[3], low, high]);
        }
        Pack(words)
    }

    /// Converts exactly.
    #[inline(always)]
    fn widen(self, words @ [low, high]: [u32; 2]) -> Elements {
        let mut wide = Elements([low, high, 0, 0, 0, 0, 0, 0]);
        if self.bytes == 2 {
            let values = self.half().widen(Pack([low, high, 0, 0]));
            unroll!(i < 4 => { wide.0[i] = values[i].to_bits() });
        } else if (self.bytes == 1) & (self.is_float != 0) {
            unroll!(i < 8 => { wide.0[i] = self.fp8().widen(words[i / 4] >> (i % 4 * 8)).to_bits() });
        } else if self.bytes == 1 {
            unroll!(i < 8 => { wide.0[i] = words[i / 4] >> (i % 4 * 8) << 24 });
        }
        wide
    }

    #[inline(always)]
    fn narrow(self, wide: Elements) -> [u32; 2] {
        let mut words = [0; 2];
        if self.bytes >= 4 {
            words = [wide.0[0], wide.0[1]];
        } else if self.bytes == 2 {
            let mut values = [0.0; 8];
            unroll!(i < 4 => { values[i] = wide.float(i) });
            let Pack([low, high, ..]) = self.half().narrow(values);
            words = [low, high];
        } else if self.is_float != 0 {
            unroll!(i < 8 => { words[i / 4] |= self.fp8().narrow(wide.float(i)) << (i % 4 * 8) });
        } else {
            unroll!(i < 8 => { words[i / 4] |= wide.0[i] >> 24 << (i % 4 * 8) });
        }
        words
    }

    #[inline(always)]
    fn add(self, a: &mut Elements, b: &Elements) {
        match (self.bytes == 8, self.is_float != 0) {
            (true, true) => unroll!(i < 2 => { a.set_double(i, a.double(i) + b.double(i)) }),
            (true, false) => a.set_long(0, a.long(0).wrapping_add(b.long(0))),
            (false, true) => each_element!(self, i => a.0[i] = (a.float(i) + b.float(i)).to_bits()),
            (false, false) => each_element!(self, i => a.0[i] = a.0[i].wrapping_add(b.0[i])),
        }
    }

    #[inline(always)]
    fn multiply(self, a: &mut Elements, b: &Elements) {
        match (self.bytes == 8, self.is_float != 0) {
            (true, true) => a.set_double(0, a.double(0) * b.double(0)),
            (true, false) => a.set_long(0, a.long(0).wrapping_mul(b.long(0))),
            (false, true) => each_element!(self, i => a.0[i] = (a.float(i) * b.float(i)).to_bits()),
            (false, false) => {
                each_element!(self, i => a.0[i] = a.0[i].wrapping_mul(b.0[i] >> self.shift()));
            }
        }
    }

    #[inline(always)]
    fn keep_extreme(self, a: &mut Elements, b: &Elements, is_min: bool) {
        // With these bits flipped, the integer to keep is the smaller one, taken as unsigned.
        let flip = u64::from(self.is_second) << 63 ^ if is_min { 0 } else { u64::MAX };
        let (high, x, y) = ((flip >> 32) as u32, a.double(0), b.double(0));
        match (self.bytes == 8, self.is_float != 0) {
            (true, true) => a.set_double(0, if is_min { Min.apply(x, y) } else { Max.apply(x, y) }),
            (true, false) => a.set_long(0, (a.long(0) ^ flip).min(b.long(0) ^ flip) ^ flip),
            (false, true) => each_element!(self, i => {
                let (x, y) = (a.float(i), b.float(i));
                a.0[i] = if is_min { target::min(x, y) } else { target::max(x, y) }.to_bits();
            }),
            (false, false) => {
                each_element!(self, i => a.0[i] = (a.0[i] ^ high).min(b.0[i] ^ high) ^ high)
            }
        }
    }

    #[inline(always)]
    fn divide(self, sums: &mut Elements, count: u32) {
        let is_signed = self.is_second != 0;
        match (self.bytes == 8, self.is_float != 0) {
            (true, true) => {
                let overflowed = !sums.double(0).is_finite();
                let (sum, scale) =
                    if overflowed { (sums.double(1), SPARE_SCALE) } else { (sums.double(0), 1.0) };
                let mean = sum / (f64::from(count) * scale);
                // The sum's roundings could carry a mean of the largest values past them.
                sums.set_double(
                    0,
                    if sum.is_finite() { mean.clamp(f64::MIN, f64::MAX) } else { mean },
                );
            }
            (true, false) => {
                let is_negative = is_signed & (sums.long(0).cast_signed() < 0);
                let signed = |value: u64| if is_negative { value.wrapping_neg() } else { value };
                sums.set_long(0, signed(signed(sums.long(0)) / u64::from(count.max(1))));
            }
            (false, true) => {
                each_element!(self, i => sums.0[i] = (sums.float(i) / count as f32).to_bits())
            }
            (false, false) => each_element!(self, i => {
                let is_negative = is_signed & (sums.0[i].cast_signed() < 0);
                let signed = |value: u32| if is_negative { value.wrapping_neg() } else { value };
                sums.0[i] = signed(((signed(sums.0[i]) >> self.shift()) / count.max(1)) << self.shift());
            }),
        }
    }

    /// The bits below an integer in its word.
    #[inline(always)]
    fn shift(self) -> u32 {
        if self.bytes == 1 { 24 } else { 0 }
    }

    #[inline(always)]
    fn half(self) -> FloatType {
        if self.is_second != 0 { FloatType::Bf16 } else { FloatType::F16 }
    }

    #[inline(always)]
    fn fp8(self) -> Fp8 {
        if self.is_second != 0 { Fp8::E5M2 } else { Fp8::E4M3 }
    }

    const fn new(bytes: u32, is_float: bool, is_second: bool) -> Self {
        Self { bytes, is_float: is_float as u16, is_second: is_second as u16 }
    }
}

impl Elements {
    #[inline(always)]
    fn float(&self, i: usize) -> f32 {
        f32::from_bits(self.0[i])
    }

    #[inline(always)]
    fn long(&self, i: usize) -> u64 {
        u64::from(self.0[2 * i]) | u64::from(self.0[2 * i + 1]) << 32
    }

    #[inline(always)]
    fn set_long(&mut self, i: usize, value: u64) {
        (self.0[2 * i], self.0[2 * i + 1]) = (value as u32, (value >> 32) as u32);
    }

    #[inline(always)]
    fn double(&self, i: usize) -> f64 {
        f64::from_bits(self.long(i))
    }

    #[inline(always)]
    fn set_double(&mut self, i: usize, value: f64) {
        self.set_long(i, value.to_bits());
    }
}

/// Takes the first of `packs` and moves the rest up, so that a rolled loop keeps them in registers.
#[inline(always)]
pub fn take_first<const N: usize>(packs: &mut [Pack; N]) -> Pack {
    let first = packs[0];
    unroll!(k < N => { packs[k] = packs[(k + 1) % N] });
    first
}
