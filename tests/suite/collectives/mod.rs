//! What each collective gives.

mod all_reduce;
pub(crate) mod gather_scatter;
mod norm;
mod operators;
mod pull;
mod quantized;
pub(crate) mod registered;
mod ring_and_tree;
mod sequences;
mod tuning;
