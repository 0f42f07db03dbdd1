//! Setting up a group: links, mappings, processes and machines.

pub(crate) mod links;
mod mapped;
mod multicast;
#[cfg(feature = "cuda")]
pub(crate) mod nodes;
pub(crate) mod processes;
mod split;
