//! The two FP8 types to and from `f32`, without the instructions that sm_80 lacks.

/// One of the two layouts.
#[derive(Clone, Copy)]
pub(super) struct Fp8 {
    /// The bits of an `f32`'s mantissa that it lacks.
    dropped_bits: u32,
    /// What an `f32`'s exponent bias has more.
    extra_bias: u32,
    /// The code of the largest finite value.
    largest: u32,
    /// That of infinity, or one that no magnitude has.
    infinity: u32,
}

const NAN: u32 = 0x7F;

impl Fp8 {
    pub const E4M3: Self =
        Self { dropped_bits: 20, extra_bias: 120, largest: 0x7E, infinity: 0x80 };
    pub const E5M2: Self =
        Self { dropped_bits: 21, extra_bias: 112, largest: 0x7B, infinity: 0x7C };

    /// Converts the lowest byte of `code` exactly.
    #[inline(always)]
    pub fn widen(self, code: u32) -> f32 {
        let magnitude = code & 0x7F;
        // A subnormal code makes a subnormal `f32`, so one product serves both kinds.
        let finite = f32::from_bits(magnitude << self.dropped_bits) * power(127 + self.extra_bias);
        let special = if magnitude == self.infinity { f32::INFINITY } else { f32::NAN };
        let value = if magnitude > self.largest { special } else { finite };
        f32::from_bits(value.to_bits() | (code & 0x80) << 24)
    }

    /// Rounds to nearest with ties to even. Anything larger than the largest finite value becomes
    /// that, infinity too. Subnormals and signed zeros are kept, and a NaN stays one.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let bits = value.abs().to_bits();
        // Adding a power of two whose last place is the code's does the rounding.
        let exponent = (bits >> 23).min(self.extra_bias + 32).max(self.extra_bias + 1);
        let anchor = power(exponent + self.dropped_bits);
        let places = (value.abs() + anchor).to_bits() - anchor.to_bits();
        let code = ((exponent - self.extra_bias - 1) << (23 - self.dropped_bits)) + places;
        if value.is_nan() { NAN } else { code.min(self.largest) | value.to_bits() >> 31 << 7 }
    }
}

#[inline(always)]
fn power(biased_exponent: u32) -> f32 {
    f32::from_bits(biased_exponent << 23)
}
