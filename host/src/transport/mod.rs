//! The memory that ranks exchange data through, and the way to other machines.

mod group;
mod inter_node;
pub(crate) mod layout;
mod link;
mod mapping;
mod registry;
mod workspace;

pub(crate) use group::{Group, Member};
pub(crate) use inter_node::{
    Comms, InterNode, NetworkAllGather, Position, SCRATCH_BYTES, Scope, Transfer, typed_step,
};
pub(crate) use layout::Layout;
pub(crate) use link::enable_peer_access;
pub use mapping::Mapping;
pub(crate) use workspace::{Addresses, Place, Workspace};
