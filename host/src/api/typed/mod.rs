//! The collectives on typed buffers. Each erases its types and submits one call.

mod collectives;
mod norm;

pub use norm::RmsNorm;
