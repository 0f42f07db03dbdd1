//! Device memory that rankfold owns.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use rankfold_kernels::Global;
use rankfold_kernels::protocol::device_comm::MAX_WORLD;

use super::Activity;
use crate::backend::{Imported, KeepAlive, Sharing};
use crate::{Error, Queue, Result, View, ViewMut};

/// `T`s in device memory, aligned to 16 bytes at least.
///
/// A buffer belongs to the queue that made it, and every use of it is enqueued there. So is its
/// free: it may be dropped while work on it is pending, and dropping never waits.
///
/// ```
/// use rankfold::{Device, Queue};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let mut buffer = queue.zeros::<u32>(4)?;
/// buffer.slice_mut(1..3)?.write(&[5, 6])?;
/// assert_eq!(buffer.to_vec()?, [0, 5, 6, 0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Buffer<T> {
    pub(crate) allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl Queue {
    /// Makes a buffer of `len` zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::zeros(self, len, None)
    }

    /// Waits for this queue, then makes a buffer that holds `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = Buffer::uninitialized(self, values.len(), None)?;
        buffer.write(values)?;
        Ok(buffer)
    }
}

impl<T: Pod> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The queue that it belongs to.
    pub fn queue(&self) -> &Queue {
        &self.allocation.queue
    }

    /// The device address of the first element, for kernels of your own on the same queue.
    pub fn address(&self) -> u64 {
        self.allocation.address
    }

    /// A range of the elements, for reading.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).slice(range)
    }

    /// A range of the elements, for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        ViewMut::from(self).slice(range)
    }

    /// Waits for the queue, then copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        View::from(self).to_vec()
    }

    /// Waits for the queue, then replaces the elements with as many `values`.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        ViewMut::from(self).write(values)
    }

    /// [`write`](Self::write) for a buffer that several of our own objects hold, all on its queue.
    pub(crate) fn write_shared(&self, values: &[T]) -> Result<()> {
        View::from(self).write(values)
    }

    pub(crate) fn zeros(queue: &Queue, len: usize, registry: Option<u64>) -> Result<Self> {
        let buffer = Self::uninitialized(queue, len, registry)?;
        buffer.allocation.fill(0)?;
        Ok(buffer)
    }

    /// Takes over `mapping`, which has the [`exported_bytes`](Allocation::exported_bytes) for `len`
    /// elements, and waits for the queue. `addresses` says where each rank has mapped it.
    pub(crate) fn exported(
        queue: &Queue,
        len: usize,
        registry: u64,
        mapping: Box<dyn Imported>,
        addresses: &[u64],
    ) -> Result<Self> {
        let (address, bytes) = (mapping.address(), len * size_of::<T>());
        let (queue, registry, mapping) = (queue.clone(), Some(registry), Some(mapping));
        let allocation =
            Allocation { queue, address, bytes, registry, is_unused: false, mapping, lender: None };
        let offsets = Vec::from_iter(addresses.iter().map(|theirs| theirs.wrapping_sub(address)));
        let (table, offsets) =
            (allocation.peer_offsets().address(), bytemuck::cast_slice(&offsets));
        // SAFETY: the table lies in the mapping, which nothing uses yet.
        allocation.queue.copy(offsets.len(), |to| unsafe { to.write(table, offsets) })?;
        allocation.fill(0)?;
        Ok(Self { allocation: Arc::new(allocation), len, element: PhantomData })
    }

    /// # Safety
    /// `len` elements at `address` stay allocated while `lender` lives, and the queue's work on them is in order with all other.
    #[cfg(feature = "cudarc")]
    pub(crate) unsafe fn lent(queue: &Queue, address: u64, len: usize, lender: KeepAlive) -> Self {
        let (queue, bytes, lender) = (queue.clone(), len * size_of::<T>(), Some(lender));
        let allocation = Allocation {
            queue,
            address,
            bytes,
            registry: None,
            is_unused: false,
            mapping: None,
            lender,
        };
        Self { allocation: Arc::new(allocation), len, element: PhantomData }
    }

    fn uninitialized(queue: &Queue, len: usize, registry: Option<u64>) -> Result<Self> {
        let sharing = if registry.is_some() { Sharing::Peers } else { Sharing::Private };
        let bytes = len as u128 * size_of::<T>() as u128;
        let mut allocation = Allocation::new(queue, bytes, sharing)?;
        allocation.registry = registry;
        Ok(Self { allocation: Arc::new(allocation), len, element: PhantomData })
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("queue", &self.allocation.queue)
            .finish_non_exhaustive()
    }
}

/// Untyped memory, freed in the order of its queue.
pub(crate) struct Allocation {
    pub queue: Queue,
    /// 0 if there are no bytes and no mapping.
    pub address: u64,
    bytes: usize,
    /// The number of the rank's registry that it is in, if any.
    pub registry: Option<u64>,
    /// Set by an owner who knows that all work on it has ended.
    pub is_unused: bool,
    /// Present if it is not from a pool, but has been exported to other processes.
    mapping: Option<Box<dyn Imported>>,
    /// Present if it is the caller's, and frees it when dropped.
    lender: Option<KeepAlive>,
}

impl Allocation {
    pub fn new(queue: &Queue, bytes: u128, sharing: Sharing) -> Result<Self> {
        let no_room = || no_room(queue, bytes);
        let size = isize::try_from(bytes).map_err(|_| no_room())?.unsigned_abs();
        queue.device().retired().sweep();
        let _no_new_capture = queue.state();
        queue.refuse_during_capture("allocate")?;
        let address = match size {
            0 => 0,
            _ => queue.stream().allocate(size, sharing)?.ok_or_else(no_room)?,
        };
        Ok(Self {
            queue: queue.clone(),
            address,
            bytes: size,
            registry: None,
            is_unused: false,
            mapping: None,
            lender: None,
        })
    }

    /// What to export for `len` elements of `T`: those, and then the [table](Self::peer_offsets).
    pub fn exported_bytes<T>(queue: &Queue, len: usize) -> Result<usize> {
        let bytes = len as u128 * size_of::<T>() as u128;
        let all = isize::try_from(bytes.next_multiple_of(8) + 8 * MAX_WORLD as u128);
        all.map(isize::unsigned_abs).map_err(|_| no_room(queue, bytes))
    }

    /// A table of what to add to an address in it to get each rank's, or 0 if all ranks have the same.
    pub fn peer_offsets(&self) -> Global<u64> {
        Global::new(
            self.mapping
                .as_ref()
                .map_or(0, |_| self.address + self.bytes.next_multiple_of(8) as u64),
        )
    }

    /// Sets every byte, before any later work on the queue. No pending work may use the memory.
    pub fn fill(&self, value: u8) -> Result<()> {
        let _no_new_capture = self.queue.state();
        self.queue.refuse_during_capture("allocate")?;
        if self.bytes == 0 {
            return Ok(());
        }
        // SAFETY: this is the whole of a live allocation.
        unsafe { self.queue.stream().fill(self.address, self.bytes, value) }
    }
}

fn no_room(queue: &Queue, bytes: u128) -> Error {
    Error::OutOfMemory { device: queue.device().to_string(), request: format!("{bytes} bytes") }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(owner) =
            self.mapping.take().map(|mapping| Arc::new(mapping) as KeepAlive).or(self.lender.take())
        {
            self.queue.device().retired().keep(&Activity::of_queue(&self.queue), owner);
        } else if self.bytes > 0 {
            let _no_new_capture = self.queue.state();
            // SAFETY: every use was enqueued on this queue. A graph or a group that could make
            // further use of it keeps it alive.
            unsafe {
                match self.is_unused {
                    true => self.queue.stream().free_unused(self.address),
                    false => self.queue.stream().free(self.address),
                }
            }
        }
    }
}
