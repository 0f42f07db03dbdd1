//! The collectives on typed buffers. Each erases its types and submits one call.

mod all_to_all;
mod collectives;
mod norm;
mod norm_fusions;
mod premultiplied;
mod send_recv;

pub use norm::RmsNorm;
pub use send_recv::Group;
