//! What to launch for a call. Everything here is a pure function.
//!
//! A [`Plan`] must be the same on every rank, and so must the chunks and channels that go with it.
//! So they depend only on the call, the [`Topology`] and the tuning table. The grid is each rank's
//! own business, and depends on its [`Budget`].

mod budget;
pub(crate) mod channels;
mod codec;
pub(crate) mod fifos;
pub(crate) mod lamport;
pub(crate) mod norm;
mod reduction;
mod select;
pub(crate) mod shared_gpu;
pub(crate) mod tuning;

use std::fmt;

use rankfold_kernels::codec::Format;

pub(crate) use budget::Budget;
pub use codec::Codec;
pub use reduction::{Algorithm, Op, Reduction, Wire};
pub(crate) use select::{AllReduceRequest, Registered};
pub(crate) use shared_gpu::Placement;
pub use tuning::Tuning;

use crate::Link;
use crate::transport::Layout;

/// How a call moves its data: who sends to whom, and by which protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) pattern: Pattern,
    pub(crate) protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    /// Every rank sends straight to those that need its data.
    OneShot,
    /// Each share goes to its owner, and from there to all.
    TwoShot,
    Ring,
    Tree {
        group_size: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// Through the Lamport buffers, where data is its own flag.
    Lamport,
    /// Over channels, with the data waiting in its reader's workspace.
    Push,
    /// Over channels, with the data waiting in its writer's workspace.
    Pull,
    /// As `Push`, in encoded tiles.
    Coded(Format),
    /// Between registered buffers, inside a peer barrier. `staged` prefetches with `cp.async`.
    ZeroCopy { staged: bool },
}

/// What every rank of a machine's group knows alike.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Topology {
    pub world: u32,
    pub layout: Layout,
    /// The most ranks on any one GPU.
    pub max_ranks_per_gpu: u32,
    pub link: Link,
    /// Whether some ranks reach each other's memory over PCIe, and not NVLink.
    pub is_pcie: bool,
    /// The most data blocks of a launch.
    pub max_blocks: u32,
}

impl Pattern {
    pub const fn by(self, protocol: Protocol) -> Plan {
        Plan { pattern: self, protocol }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pattern {
            Pattern::OneShot => f.write_str("one-shot")?,
            Pattern::TwoShot => f.write_str("two-shot")?,
            Pattern::Ring => f.write_str("ring")?,
            Pattern::Tree { group_size } => write!(f, "tree in groups of {group_size}")?,
        }
        match self.protocol {
            Protocol::Lamport => f.write_str(" through Lamport buffers"),
            Protocol::Push => f.write_str(" pushed over channels"),
            Protocol::Pull => f.write_str(" pulled over channels"),
            Protocol::Coded(format) => {
                write!(f, " in tiles of {} bytes", format.width.tile_bytes())
            }
            Protocol::ZeroCopy { staged: false } => f.write_str(", zero-copy"),
            Protocol::ZeroCopy { staged: true } => f.write_str(", zero-copy and staged"),
        }
    }
}
