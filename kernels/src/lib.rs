//! The device side of rankfold: building blocks for GPU kernels, and the kernels made of them.
//!
//! A kernel is a [`Kernel`] impl and a row in [`entries!`]. It reaches the machine only through a
//! [`Thread`], so the same source compiles to PTX and runs on the emulator. [`warp`], [`block`]
//! and [`cluster`] hold the reductions, and [`op`] their operators.
//!
//! A [`Slice`] is a buffer with its bounds, of any number or [`Float`]. [`math`] has the functions that `core`
//! lacks, [`tiles`] the codecs, and [`all_reduce`] sums values over all ranks from within a kernel.
#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(abi_ptx, asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx),
    expect(internal_features, reason = "barriers and shuffles must be LLVM intrinsics"),
    allow(unused_features, reason = "`abi_ptx` is used only with the feature `entries`")
)]

// The benchmark's kernel is the example's source, which names this crate as its users do.
extern crate self as rankfold_kernels;

pub mod all_reduce;
mod arch;
pub mod block;
pub mod cluster;
mod kernel;
mod memory;
mod num;
mod slice;
pub mod tiles;
mod unroll;
pub mod warp;

pub use arch::Thread;
pub use kernel::{Entry, EntryInfo, Kernel, SyncCounts};
pub use memory::{Bits, Global, Pack, Shared};
pub use num::element::{Bf16, F8E4M3, F8E5M2, F16, Float, Summable};
pub use num::{math, op};
pub use slice::{Slice, SliceMut};

// What follows is shared with `rankfold` and `rankfold-emulator` of exactly this version. It is
// not part of the public API.
#[doc(hidden)]
#[cfg(any(feature = "entries", not(target_arch = "nvptx64")))]
pub mod catalog;
#[doc(hidden)]
pub mod codec;
#[doc(hidden)]
pub mod collective;
#[doc(hidden)]
pub mod family;
#[doc(hidden)]
pub mod local;
#[doc(hidden)]
pub mod norm;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod span;
#[doc(hidden)]
#[cfg(not(target_arch = "nvptx64"))]
pub use arch::emulated;
#[doc(hidden)]
pub use num::{float, number, reduce_op};
