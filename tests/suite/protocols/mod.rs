//! The hazards of the protocols: slot reuse, giving up, graphs, lifetimes and residency.

mod giving_up;
#[cfg(feature = "cuda")]
mod gpu_late_ranks;
mod graphs;
mod lifetimes;
mod residency;
mod slot_reuse;
