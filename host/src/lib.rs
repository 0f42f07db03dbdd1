//! GPU collectives written entirely in Rust.
//!
//! ```
//! use rankfold::{Communicator, Device, Op};
//!
//! let device = Device::auto()?; // the first GPU, or else the emulator
//! let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
//! let mut a = ranks[0].queue().upload(&[1.0f32, 2.0])?;
//! let mut b = ranks[1].queue().upload(&[10.0f32, 20.0])?;
//! ranks[0].all_reduce_in_place(&mut a, Op::Sum)?; // enqueues and returns
//! ranks[1].all_reduce_in_place(&mut b, Op::Sum)?;
//! assert_eq!(a.to_vec()?, [11.0, 22.0]); // waits
//! assert_eq!(b.to_vec()?, [11.0, 22.0]);
//! # Ok::<(), rankfold::Error>(())
//! ```
//!
//! A [`Device`] is a GPU, real or [emulated](Emulator). A [`Queue`] runs work on it in order, and
//! each [`Buffer`] belongs to one queue. A [`Communicator`] is one rank of a group, with its queue.
//! [`train`] takes gradients from there to updated weights.
//!
//! Operations check their arguments, enqueue and return. A method that waits says so.
//!
//! Set-up, calls and failures are reported as [`tracing`] events. In a program that installs no
//! subscriber, `RANKFOLD_LOG=info` prints them.
//!
//! # Features
//! - `cuda`: real GPUs. Without it only the emulator is there, and nothing of CUDA is needed.
//! - `nccl`: groups on several machines, with NCCL between those. It is loaded at run time.
//! - `cli`: the `rankfold` command.
//! - `cudarc`: the module of that name, which takes the place of `cudarc::nccl`. Other frameworks
//!   have [`raw`].
#![warn(missing_debug_implementations)]

// The layers, from the bottom up. Each imports only those above it in this list, and
// `cargo xtask lint` checks that.
mod error;

mod log;

mod backend;

mod runtime;

mod bootstrap;

mod transport;

mod plan;

mod collective;

mod comm;

mod api;

pub mod train;

#[cfg(feature = "c-interface")]
#[doc(hidden)]
pub use api::c_interface;
pub use api::coder::Coder;
#[cfg(feature = "cudarc")]
pub use api::cudarc;
#[cfg(feature = "cuda")]
pub use api::cust::StoredAs;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use api::internal;
pub use api::launch::{KernelElement, Launch};
pub use api::raw;
pub use api::steps::Steps;
pub use api::typed::{Group, RmsNorm};
pub use backend::{Link, Ptx, Shape};
pub use bootstrap::{Id, Job};
pub use collective::norm::fusions::Fp8Scaling;
pub use comm::{AbortHandle, Communicator, CommunicatorBuilder};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use plan::{Algorithm, Codec, Op, Reduction, Tuning, Wire};
pub use rankfold_emulator::{Fault, FaultKind, Schedule};
pub use runtime::{
    Buffer, Device, Element, Emulator, EmulatorBuilder, F8E4M3, F8E5M2, Factor, Function, Graph,
    InOut, Number, Queue, View, ViewMut,
};
pub use transport::Mapping;

/// Locks a mutex whose contents stay consistent even if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The settings of the property tests.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(cases) }
}
