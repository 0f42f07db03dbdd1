//! The CUDA back end. Every driver call is in this folder.

#[rustfmt::skip]
mod bindings;
mod call_order;
mod driver;
mod exported;
mod gpu;
mod host_word;
mod module;
mod multicast;
#[cfg(any(feature = "cli", feature = "nccl"))]
pub mod nccl;
pub(crate) mod partition;
mod per_thread;
pub(super) mod pinned;
mod stream;
#[cfg(feature = "cli")]
pub(crate) mod timing;

#[cfg(feature = "c-interface")]
pub(crate) use gpu::current_ordinal;
pub(crate) use gpu::{count, open};
pub(crate) use stream::adopt;
