//! The operations of `rankfold::train` that run on one queue.

mod bad_input;
mod bench;
mod buckets;
mod elementwise;
mod gradient_sync;
mod graphs;
mod int8;
mod large;
mod master_weights;
mod one_bit;
mod optimizers;
mod reducer;
mod reproducible;
mod saved_state;
mod scaler;
mod selector;
mod whole_model;
