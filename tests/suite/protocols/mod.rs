//! The hazards of the protocols: slot reuse, giving up, graphs, lifetimes and residency.

mod giving_up;
#[cfg(feature = "cuda")]
mod gpu_shared_memory;
mod graphs;
mod lifetimes;
mod slot_reuse;
