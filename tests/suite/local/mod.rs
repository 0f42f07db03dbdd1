//! The operations on one GPU.

mod codecs;
mod reductions;
mod steps;
