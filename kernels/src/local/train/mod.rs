//! The kernels of data-parallel training.
//!
//! None of them waits for another block or GPU, so their grids may be of any size. Each works on
//! [tiles](tiles::Tiles), and may be a dependent launch.

pub mod commit;
pub mod expand;
pub mod feedback;
mod fragment;
pub mod int8;
pub mod map;
pub mod one_bit;
pub mod optimize;
pub mod reduce;
mod scan;
pub mod select;
pub mod sources;
pub mod tiles;

use crate::{Global, Thread};

/// An `f32` that the host gives, or that lies on the device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scalar {
    /// 0 if `value` is meant.
    pub address: Global<f32>,
    pub value: f32,
}

impl Scalar {
    pub const ONE: Self = Self { address: Global::new(0), value: 1.0 };

    /// # Safety
    /// The address, if there is one, is live.
    #[inline(always)]
    unsafe fn read(self, t: Thread<'_>) -> f32 {
        // SAFETY: the caller has the same duty.
        if self.address.is_null() { self.value } else { unsafe { t.load(self.address) } }
    }
}

/// What a kernel does before it touches memory.
#[inline(always)]
fn begin(t: Thread<'_>) {
    t.wait_for_previous_launch();
    t.admit_next_launch();
}

/// Whether a value is NaN, or so large that a difference of two could overflow.
#[inline(always)]
fn is_wild(value: f32) -> bool {
    value.abs().to_bits() >= (127 + 126) << 23
}
