//! What users call: wrappers that turn their arguments into a call and submit it, and the
//! operations on one GPU.

pub(crate) mod coder;
#[cfg(feature = "cudarc")]
pub mod cudarc;
#[cfg(feature = "cuda")]
pub(crate) mod cust;
#[cfg(any(test, feature = "cudarc"))]
#[cfg_attr(not(feature = "cudarc"), expect(dead_code, reason = "its tests read only some"))]
mod grouped;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal;
pub mod raw;
pub(crate) mod steps;
pub(crate) mod typed;
