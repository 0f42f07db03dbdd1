//! Runs rankfold's kernels on the CPU: their own source, one coroutine for each GPU thread.
//!
//! Use it through `rankfold::Emulator`. Only what `rankfold` re-exports is public API; the rest
//! serves `rankfold` of exactly this version.
//!
//! A launch only enqueues. The scheduler runs when the host waits, across all queues, and makes
//! every choice from one seed.

mod config;
mod fault;
mod machine;
mod mbarrier;
mod memory;
mod outside;
mod polls;
mod processor;
mod queue;
mod scheduler;
mod stacks;
mod stale;
mod state;
mod stragglers;
mod threads;
mod transit;

pub use config::Schedule;
pub use fault::{Fault, FaultKind};

#[doc(hidden)]
pub use config::Config;
#[doc(hidden)]
pub use machine::Machine;
#[doc(hidden)]
pub use memory::Sharing;
#[doc(hidden)]
pub use queue::{Command, Launch, QueueId};
