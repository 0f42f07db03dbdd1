//! Whole steps on models of mixed types, with the optimizer sharded or not.

mod checkpoints;
mod failures;
mod model;
mod rig;
mod steps;
