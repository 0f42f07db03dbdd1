//! The device side of rankfold: building blocks for GPU kernels, and the kernels made of them.
//!
//! A kernel is a [`Kernel`] impl and a row in [`entries!`]. It reaches the machine only through a
//! [`Thread`], so the same source compiles to PTX and runs on the emulator. [`warp`], [`block`]
//! and [`cluster`] hold the reductions, and [`op`] their operators.
#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(abi_ptx, asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx),
    expect(internal_features, reason = "barriers and shuffles must be LLVM intrinsics"),
    allow(unused_features, reason = "`abi_ptx` is used only with the feature `entries`")
)]

mod arch;
pub mod block;
pub mod cluster;
mod kernel;
mod memory;
mod num;
mod unroll;
pub mod warp;

pub use arch::Thread;
#[doc(hidden)]
pub use kernel::SyncCounts;
pub use kernel::{Entry, EntryInfo, Kernel};
pub use memory::{Bits, Global, Pack, Shared};
pub use num::op;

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
