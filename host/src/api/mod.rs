//! What users call: wrappers that turn their arguments into a call and submit it, and the
//! operations on one GPU.

#[cfg(feature = "c-interface")]
#[doc(hidden)]
pub mod c_interface;
pub(crate) mod coder;
#[cfg(feature = "cudarc")]
pub mod cudarc;
#[cfg(feature = "cuda")]
pub(crate) mod cust;
#[cfg(any(feature = "cudarc", feature = "c-interface"))]
mod environment;
#[cfg(any(test, feature = "cudarc", feature = "c-interface"))]
#[cfg_attr(
    not(all(any(test, feature = "cudarc"), feature = "c-interface")),
    expect(dead_code, reason = "each of its users needs only some")
)]
mod grouped;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal;
pub mod raw;
pub(crate) mod steps;
pub(crate) mod typed;
