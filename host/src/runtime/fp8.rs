//! The two FP8 types, as bit patterns.

use bytemuck::{Pod, Zeroable};

macro_rules! fp8 {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// It holds the bits and has no arithmetic. `bytemuck` casts another crate's FP8 slices to it.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        // SAFETY: it is a `u8`.
        unsafe impl Zeroable for $name {}
        // SAFETY: it is a `u8`.
        unsafe impl Pod for $name {}
    )*};
}

fp8! {
    /// FP8 with four bits of exponent and no infinity, up to 448: PyTorch's `float8_e4m3fn`.
    F8E4M3;
    /// FP8 with five bits of exponent, up to 57,344: PyTorch's `float8_e5m2`.
    F8E5M2;
}
