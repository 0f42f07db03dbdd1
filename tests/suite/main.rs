//! The suite. Tests whose names hold `gpu` need one, and are built only with the feature `cuda`.

mod abort;
mod all_reduce;
mod bad_input;
mod checking;
mod codecs;
mod collective_failures;
mod collectives;
#[cfg(feature = "cuda")]
mod cudarc;
mod emulator_checks;
mod emulator_ordering;
mod examples;
mod giving_up;
#[cfg(feature = "cuda")]
mod gpu_only;
#[cfg(feature = "cuda")]
mod gpu_shared_memory;
mod gradient_sync;
mod graphs;
mod lifetimes;
mod links;
mod mapped;
#[cfg(feature = "cuda")]
mod nodes;
mod norm;
mod operators;
mod processes;
mod pull;
mod quantized;
mod raw;
mod reductions;
mod registered;
mod ring_and_tree;
mod sequences;
mod slot_reuse;
mod steps;
mod timeouts;
mod train;
mod tuning;
