//! What the `rankfold` command needs beyond the public API. It changes without notice.
#![expect(missing_debug_implementations, reason = "it is not public API")]

use bytemuck::Pod;
use rankfold_kernels::Entry;

use crate::backend;
pub use crate::plan::Plan;
pub use crate::plan::tuning::rules;
use crate::{Communicator, Device, Function, Queue, Result, Tuning, View, ViewMut};

/// A word of host memory that kernels can reach. It must outlive them.
pub struct HostWord(Box<dyn backend::HostWords>);

impl HostWord {
    pub fn new(queue: &Queue) -> Result<Self> {
        queue.stream().host_words().map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }

    pub fn get(&self) -> u32 {
        self.0.get(0)
    }

    pub fn set(&self, value: u32) {
        self.0.set(0, value);
    }
}

pub fn ordinal(device: &Device) -> usize {
    device.info().ordinal
}

pub fn multiprocessors(device: &Device) -> u32 {
    device.info().resources.multiprocessors
}

pub fn hardware_queues(device: &Device) -> usize {
    device.info().hardware_queues
}

pub fn is_over_pcie(comm: &Communicator) -> bool {
    comm.rank.topology.is_pcie
}

pub fn has_peer_access(from: &Device, to: &Device) -> Result<bool> {
    from.gpu().can_reach(&**to.gpu())
}

/// The same bytes as elements, for which they must be aligned.
pub fn cast<'a, T>(bytes: View<'a, impl Pod>) -> View<'a, T> {
    assert!(bytes.region.address.is_multiple_of(align_of::<T>() as u64));
    bytes.cast()
}

/// As [`cast`].
pub fn cast_mut<'a, T>(bytes: ViewMut<'a, impl Pod>) -> ViewMut<'a, T> {
    cast::<T>(bytes.0);
    bytes.cast()
}

/// Loads one of rankfold's own kernels.
pub fn load<K: Entry>(device: &Device) -> Result<Function<K::Args>> {
    device.load_embedded::<K>()
}

/// The address of pinned host memory that is never given back.
pub fn leak_host_memory(queue: &Queue, bytes: usize) -> Result<u64> {
    Ok(Box::leak(queue.stream().host_memory(bytes)?).address())
}

/// The part of the tuning table that the rank follows. All ranks need the same.
pub fn rules_of(comm: &mut Communicator) -> &mut rules::Rules {
    &mut comm.rank.rules
}

pub fn tuning_of(groups: Vec<rules::Rules>) -> Tuning {
    Tuning { groups }
}

/// The driver's clocks, copies and counters.
#[cfg(feature = "cuda")]
pub mod timing {
    use std::ffi::c_void;
    use std::time::Duration;

    pub use crate::backend::cuda::nccl;
    use crate::backend::cuda::timing;
    use crate::{Queue, Result};

    /// A point in a queue's work, which the GPU stamps with the time.
    pub struct Event(timing::Event, Queue);

    impl Event {
        pub fn new(queue: &Queue) -> Result<Self> {
            Ok(Self(timing::Event::new(queue.stream())?, queue.clone()))
        }

        pub fn record(&self) -> Result<()> {
            self.0.record(self.1.stream())
        }

        pub fn microseconds_since(&self, start: &Self) -> Result<f64> {
            self.0.microseconds_since(&start.0)
        }
    }

    pub fn time_bare_launches(queue: &Queue, count: u32) -> Result<Duration> {
        timing::time_bare_launches(queue.stream(), count)
    }

    /// # Safety
    /// Both ranges are live and disjoint whenever it runs.
    pub unsafe fn enqueue_copy(queue: &Queue, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe { timing::enqueue_copy(queue.stream(), from, to, bytes) }
    }

    /// Runs another library's `calls` with the queue's context current and its `CUstream`.
    pub fn with_stream<R>(queue: &Queue, calls: impl FnOnce(*mut c_void) -> R) -> Result<R> {
        timing::with_handle(queue.stream(), |stream| calls(stream.cast()))
    }

    pub fn free_bytes(queue: &Queue) -> Result<usize> {
        timing::free_bytes(queue.stream())
    }

    /// Waits for the queue first.
    pub fn used_bytes(queue: &Queue) -> Result<u64> {
        queue.synchronize()?;
        timing::used_bytes(queue.stream())
    }
}
