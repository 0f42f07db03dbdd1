//! Where the memory that ranks share lies.

use std::fmt;

/// The way that data takes between ranks. It prints as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// Each workspace is in its rank's device memory, and the peers store to it over NVLink or
    /// PCIe.
    Peer,
    /// The workspaces are in pinned host memory, which every GPU can reach. Data crosses PCIe
    /// twice.
    Host,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
