//! The operations on one GPU.

mod building_blocks;
mod codecs;
mod reductions;
mod steps;
