//! Setting up a group: links, mappings, processes and machines.

mod links;
mod mapped;
#[cfg(feature = "cuda")]
pub(crate) mod nodes;
pub(crate) mod processes;
