//! The size and manner of a launch.

/// The size and manner of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Shape {
    pub(crate) grid: u32,
    pub(crate) block: u32,
    pub(crate) cluster: u32,
    pub(crate) shared_bytes: u32,
    pub(crate) dependent: bool,
    pub(crate) remote: bool,
    pub(crate) urgent: bool,
}

impl Shape {
    /// The shared memory that a block can have on every GPU.
    pub(crate) const MAX_SHARED_BYTES: u32 = 48 << 10;

    /// `grid` blocks of `block` threads, from 1 to 1024.
    pub const fn new(grid: u32, block: u32) -> Self {
        let (dependent, remote, urgent) = (false, false, false);
        Self { grid, block, cluster: 1, shared_bytes: 0, dependent, remote, urgent }
    }

    /// Groups the blocks into clusters of this many, from 1 to 8, which must divide the grid. More
    /// than 1 needs [a GPU that has clusters](crate::Device::has_clusters).
    pub const fn cluster(self, cluster: u32) -> Self {
        Self { cluster, ..self }
    }

    /// Gives each block this much shared memory, up to 48 KiB.
    pub const fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Asks for programmatic dependent launch, where the GPU has it. The kernel may then start
    /// before the previous one has ended, and must call `Thread::wait_for_previous_launch`.
    pub const fn dependent(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Puts the launch into the remote memory synchronisation domain, from sm_90 on. Other kernels'
    /// fences then do not wait for its stores to peers.
    pub(crate) const fn remote(self) -> Self {
        Self { remote: true, ..self }
    }

    /// Gives the launch the highest priority, so that its blocks start before those that other streams
    /// have pending.
    pub(crate) const fn urgent(self, urgent: bool) -> Self {
        Self { urgent, ..self }
    }
}
