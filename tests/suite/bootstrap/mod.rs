//! Setting up a group: links, mappings, processes and machines.

pub(crate) mod links;
mod mapped;
mod multicast;
pub(crate) mod nodes;
pub(crate) mod processes;
mod split;
