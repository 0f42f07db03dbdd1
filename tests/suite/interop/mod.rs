//! The layers for other frameworks: raw addresses, `cust` and cudarc.

#[cfg(feature = "cuda")]
mod cudarc;
#[cfg(feature = "cuda")]
pub(crate) mod gpu_only;
mod raw;
