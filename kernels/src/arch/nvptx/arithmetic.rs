//! The instructions that compute a value from registers alone.

use core::arch::asm;

/// Evaluates an instruction that only computes: its first operand is the result.
macro_rules! compute {
    ($template:literal $(, $operand:expr)*) => {{
        let result;
        // SAFETY: the instruction reads and writes nothing but its operands.
        unsafe { asm!($template, out(reg32) result, $(in(reg32) $operand,)* options(pure, nomem)) };
        result
    }};
}
pub(super) use compute;

#[inline(always)]
pub fn result_bits(value: f32) -> u32 {
    value.to_bits()
}

#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    compute!("fma.rn.f32 {}, {}, {}, {};", a, b, c)
}

#[inline(always)]
pub fn sqrt(value: f32) -> f32 {
    compute!("sqrt.rn.f32 {}, {};", value)
}

#[inline(always)]
pub fn sqrt_f64(value: f64) -> f64 {
    let root;
    // SAFETY: the instruction reads and writes nothing but its operands.
    unsafe { asm!("sqrt.rn.f64 {}, {};", out(reg64) root, in(reg64) value, options(pure, nomem)) };
    root
}

#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    compute!("min.NaN.f32 {}, {}, {};", a, b)
}

#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    compute!("max.NaN.f32 {}, {}, {};", a, b)
}

// `half` converts with long integer sequences; `cvt` is one instruction.

#[inline(always)]
pub fn widen_f16_pair(word: u32) -> [f32; 2] {
    [
        compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, l; }}", word),
        compute!("{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, h; }}", word),
    ]
}

#[inline(always)]
pub fn narrow_f16_pair(low: f32, high: f32) -> u32 {
    compute!("cvt.rn.f16x2.f32 {}, {}, {};", high, low)
}

#[inline(always)]
pub fn narrow_bf16_pair(low: f32, high: f32) -> u32 {
    compute!("cvt.rn.bf16x2.f32 {}, {}, {};", high, low)
}

#[inline(always)]
pub fn add_f16_pair(a: u32, b: u32) -> u32 {
    compute!("add.rn.f16x2 {}, {}, {};", a, b)
}

/// sm_80 has no `add` for this type, so `a` is multiplied by 1.
#[inline(always)]
pub fn add_bf16_pair(a: u32, b: u32) -> u32 {
    compute!("fma.rn.bf16x2 {}, {}, {}, {};", a, 0x3F80_3F80u32, b)
}

/// Four E4M3 codes, the first in the lowest byte, if the target has an instruction for that.
#[inline(always)]
pub fn narrow_e4m3_quad([a, b, c, d]: [f32; 4]) -> Option<u32> {
    if !super::IS_HOPPER {
        return None;
    }
    Some(compute!(
        "{{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, {2}, {1}; cvt.rn.satfinite.e4m3x2.f32 h, {4}, {3}; mov.b32 {0}, {{l, h}}; }}",
        a,
        b,
        c,
        d
    ))
}

/// The same value, but not one that LLVM can move computations on out of a loop.
#[inline(always)]
pub fn opaque(mut value: u32) -> u32 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(reg32) value) };
    value
}
