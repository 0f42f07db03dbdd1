//! Ranks in processes of their own, each with its own emulator or CUDA context.

mod bits;
mod deaths;
mod faults;
mod registered;
pub mod rig;
mod traces;
