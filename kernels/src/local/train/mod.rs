//! The kernels of data-parallel training.
//!
//! None of them waits for another block or GPU, so their grids may be of any size. Each works on
//! [tiles](tiles::Tiles), and may be a dependent launch.

pub mod exchange;
pub mod expand;
pub mod feedback;
mod fragment;
pub mod int8;
pub mod map;
pub mod one_bit;
pub mod optimize;
pub mod reduce;
pub mod scaler;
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

/// A list in host memory, of the communicators whose calls come before a launch. A node holds the
/// address of a status word or 0, and that of the next node or 0.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Statuses(pub Global<u64>);

impl Statuses {
    /// Whether one of them has failed, so that the gradients are no result. That can change at any
    /// time, so one thread settles it for all.
    ///
    /// # Safety
    /// The nodes and the words that they name are live.
    #[inline(always)]
    unsafe fn have_failed(self, t: Thread<'_>) -> bool {
        let (mut have_failed, mut node) = (false, self.0);
        while !node.is_null() {
            // SAFETY: the caller has the same duty.
            unsafe {
                let status = Global::<u32>::new(t.load_relaxed(node));
                node = Global::new(t.load_relaxed(node.at(1)));
                have_failed |= !status.is_null() && t.load_relaxed(status) != 0;
            }
        }
        have_failed
    }
}

/// What an optimizer leaves out after an exchange: a word for each tensor that is not 0 if no rank
/// used it, and then one that is not 0 if a rank abandoned the step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Skips {
    /// 0 if nothing is left out.
    pub words: Global<u32>,
    pub tensors: u32,
}

impl Skips {
    pub const NONE: Self = Self { words: Global::new(0), tensors: 0 };

    /// # Safety
    /// The words are live, and `index` is at most the number of tensors.
    #[inline(always)]
    unsafe fn has(self, t: Thread<'_>, index: u64) -> bool {
        // SAFETY: the caller has the same duties.
        !self.words.is_null() && unsafe { t.load(self.words.at(index)) } != 0
    }

    #[inline(always)]
    unsafe fn is_abandoned(self, t: Thread<'_>) -> bool {
        // SAFETY: the caller vouches for the words.
        unsafe { self.has(t, self.tensors.into()) }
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
