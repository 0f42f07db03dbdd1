//! Processes that pose as several machines. On the GPU, real NCCL runs between them over loopback.

mod collectives;
mod failures;
mod fusions;
mod joins;
mod messages;
pub mod rig;
