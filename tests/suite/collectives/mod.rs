//! What each collective gives.

mod all_reduce;
mod all_to_all;
mod fusion_failures;
mod fusion_loading;
pub(crate) mod fusions;
pub(crate) mod gather_scatter;
mod in_kernel;
mod norm;
mod numbers;
mod operators;
mod pull;
mod quantized;
mod queues;
pub(crate) mod registered;
mod ring_and_tree;
pub(crate) mod send_recv;
mod sequences;
mod tuning;
