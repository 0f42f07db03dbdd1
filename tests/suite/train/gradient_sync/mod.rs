//! Averaging the ranks' gradients with `GradientSync`.

mod averages;
mod failed_steps;
mod failures;
mod feedback;
mod model;
pub mod rig;
mod state;
mod whole_step;
