//! What users call: wrappers that turn their arguments into a call and submit it, and the
//! operations on one GPU.

pub(crate) mod coder;
#[cfg(feature = "cudarc")]
pub mod cudarc;
#[cfg(feature = "cuda")]
pub(crate) mod cust;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal;
pub mod raw;
pub(crate) mod steps;
pub(crate) mod typed;
