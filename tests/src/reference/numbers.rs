//! Reductions of every element type, one element at a time.

use std::fmt::Debug;

use rankfold::{F8E4M3, F8E5M2, Number, Op, bf16, f16};

use crate::data::any_bits;

/// An element type, with arithmetic that owes nothing to the kernels.
pub trait Numeric: Number + Debug {
    /// One element of a result, from each rank's element and, in a pre-multiplied sum, its factor.
    fn reduce(op: Op, terms: &[(Self, Option<Self>)]) -> Self;
    /// A value that is neither large nor small.
    fn ordinary(rng: &mut fastrand::Rng) -> Self;
    /// Any NaN stands for any other.
    fn is_nan(self) -> bool {
        false
    }
}

/// An element type chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the type of that name")]
pub enum NumberType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F64,
    E4M3,
    E5M2,
    F32,
    F16,
    Bf16,
}

impl NumberType {
    /// All twelve. The first nine have only the general kernels.
    pub const ALL: [Self; 12] = {
        use NumberType::*;
        [I8, U8, I32, U32, I64, U64, F64, E4M3, E5M2, F32, F16, Bf16]
    };
}

/// Evaluates `$body` with `$T` naming the [`NumberType`].
#[macro_export]
macro_rules! with_number {
    ($type:expr, $T:ident => $body:expr) => {
        $crate::with_number!(@ $type, $T, $body,
            I8 i8, U8 u8, I32 i32, U32 u32, I64 i64, U64 u64, F64 f64, E4M3 rankfold::F8E4M3,
            E5M2 rankfold::F8E5M2, F32 f32, F16 rankfold::f16, Bf16 rankfold::bf16)
    };
    (@ $type:expr, $T:ident, $body:expr, $($name:ident $rust:ty),*) => {
        match $type {
            $($crate::reference::numbers::NumberType::$name => {
                type $T = $rust;
                $body
            })*
        }
    };
}

/// What an all-reduce gives. `factors` has one for each rank, or none.
pub fn all_reduce<T: Numeric>(op: Op, inputs: &[Vec<T>], factors: &[T]) -> Vec<T> {
    let terms = |i: usize| {
        Vec::from_iter(
            inputs.iter().enumerate().map(|(rank, input)| (input[i], factors.get(rank).copied())),
        )
    };
    (0..inputs[0].len()).map(|i| T::reduce(op, &terms(i))).collect()
}

/// Stretches of ordinary values and of arbitrary bits, in the same places on every rank.
pub fn values<T: Numeric>(rng: &mut fastrand::Rng, len: usize) -> Vec<T> {
    let mut values = any_bits(rng, len);
    values.chunks_mut(21).step_by(2).flatten().for_each(|value| *value = T::ordinary(rng));
    values
}

/// Asserts equal bits, except that any NaN stands for any other.
#[track_caller]
pub fn assert_same<T: Numeric>(actual: &[T], expected: &[T], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}: length");
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        let is_same = bytemuck::bytes_of(a) == bytemuck::bytes_of(e) || (a.is_nan() && e.is_nan());
        assert!(is_same, "{what}: element {i} is {a:?}, not {e:?}");
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Numeric for $integer {
            fn reduce(op: Op, terms: &[(Self, Option<Self>)]) -> Self {
                let values = terms.iter().map(|&(value, factor)| value.wrapping_mul(factor.unwrap_or(1)));
                match op {
                    Op::Sum => values.fold(0, Self::wrapping_add),
                    Op::Average => values.fold(0, Self::wrapping_add) / terms.len() as Self,
                    Op::Product => values.fold(1, Self::wrapping_mul),
                    Op::Min => values.min().unwrap(),
                    _ => values.max().unwrap(),
                }
            }

            fn ordinary(rng: &mut fastrand::Rng) -> Self {
                rng.i8(-9..=9) as Self
            }
        }
    )*};
}

integers!(i8, u8, i32, u32, i64, u64);

macro_rules! floats {
    ($($float:ty, in $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Numeric for $float {
            fn reduce(op: Op, terms: &[(Self, Option<Self>)]) -> Self {
                let (widen, count): (fn(Self) -> $wide, _) = ($widen, terms.len() as $wide);
                let values = || terms.iter().map(|&(value, factor)| widen(value) * factor.map_or(1.0, widen));
                let sum = |scale: $wide| values().fold(-0.0, |sum, value| sum + value * scale);
                $narrow(match op {
                    Op::Sum => sum(1.0),
                    Op::Average if sum(1.0).is_finite() => sum(1.0) / count,
                    Op::Average => sum(1.0 / 256.0) / count * 256.0,
                    Op::Product => values().product(),
                    _ if values().any(<$wide>::is_nan) => <$wide>::NAN,
                    Op::Min => values().min_by(<$wide>::total_cmp).unwrap(),
                    _ => values().max_by(<$wide>::total_cmp).unwrap(),
                })
            }

            fn ordinary(rng: &mut fastrand::Rng) -> Self {
                $narrow((rng.f64() * 6.0 - 3.0) as $wide)
            }

            fn is_nan(self) -> bool {
                let widen: fn(Self) -> $wide = $widen;
                widen(self).is_nan()
            }
        }
    )*};
}

floats! {
    f64, in f64, f64::from, f64::from;
    f32, in f32, f32::from, f32::from;
    f16, in f32, f16::to_f32, f16::from_f32;
    bf16, in f32, bf16::to_f32, bf16::from_f32;
    F8E4M3, in f32, |code| e4m3(code.0), |value| F8E4M3(nearest_code(value, e4m3));
    F8E5M2, in f32, |code| e5m2(code.0), |value| F8E5M2(nearest_code(value, e5m2));
}

/// The value of a code.
pub fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = match exponent {
        _ if code & 0x7F == 0x7F => f32::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The value of a code.
pub fn e5m2(code: u8) -> f32 {
    f16::from_bits(u16::from(code) << 8).to_f32()
}

/// The code of the finite value that is nearest, and of two the even one.
pub fn nearest_code(value: f32, value_of: fn(u8) -> f32) -> u8 {
    if value.is_nan() {
        return 0x7F;
    }
    let is_too_low = |&code: &u8| {
        let middle = (value_of(code) + value_of(code + 1)) / 2.0;
        middle.is_finite() && (value.abs() > middle || (value.abs() == middle && code % 2 == 1))
    };
    let code =
        std::array::from_fn::<_, 0x7F, _>(|code| code as u8).partition_point(is_too_low) as u8;
    if value.is_sign_negative() { code + 0x80 } else { code }
}
