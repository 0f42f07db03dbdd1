//! Buffers that a rank's peers use directly, and how long they must live for that.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::Workspace;
use crate::runtime::{Allocation, Region};
use crate::{Buffer, Result, lock};

/// One rank's registered buffers.
///
/// A call that succeeds has seen every peer's done flag. One that gives up leaves its buffers'
/// addresses with peers that may come late, so until a reset nothing here may be freed.
pub(super) struct Registry {
    /// Marks the buffers.
    number: u64,
    allocations: Mutex<Vec<Arc<Allocation>>>,
}

impl Registry {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { number: NEXT.fetch_add(1, Relaxed), allocations: Mutex::default() }
    }
}

impl Workspace {
    /// A registered buffer, or an ordinary one if the peers cannot map this rank's memory.
    pub fn registered_zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let Some(Registry { number, allocations }) = &self.registry else {
            return self.queue().zeros(len);
        };
        let mut allocations = lock(allocations);
        // A buffer that nobody holds gets no new calls, so this order of checks leaves no gap.
        let unused: Vec<_> =
            allocations.extract_if(.., |held| Arc::strong_count(held) == 1).collect();
        if unused.is_empty() || !self.queue().is_idle() || self.status.has_failed() {
            allocations.extend(unused);
        } else {
            drop(unused);
        }
        let buffer = Buffer::zeros(self.queue(), len, Some(*number))?;
        allocations.push(Arc::clone(&buffer.allocation));
        Ok(buffer)
    }

    #[inline]
    pub fn has_registered(&self, region: Region<'_>) -> bool {
        self.registry.as_ref().is_some_and(|registry| region.registry() == Some(registry.number))
    }
}
