//! Borrowed ranges of device memory, ours or the caller's.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use rankfold_kernels::Global;
use rankfold_kernels::span::Span;

use super::{Allocation, DataType};
use crate::backend::KeepAlive;
use crate::{Buffer, Error, Queue, Result};

/// Elements in device memory that an operation reads. A `&Buffer` converts into one.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub(crate) region: Region<'a>,
    len: usize,
    element: PhantomData<&'a [T]>,
}

/// Elements in device memory that an operation writes. A `&mut Buffer` converts into one.
pub struct ViewMut<'a, T>(pub(crate) View<'a, T>, PhantomData<&'a mut [T]>);

impl<'a, T: Pod> View<'a, T> {
    /// Views `len` elements of the caller's own memory at a device address, for use on `queue`.
    ///
    /// Fails if the address is misaligned or not on the queue's device.
    ///
    /// # Safety
    /// Until all work enqueued on the view has ended, the memory stays allocated and no other
    /// stream writes to it. That includes the work of a graph or a plan that was made from the
    /// view.
    pub unsafe fn from_raw_parts(queue: &'a Queue, address: u64, len: usize) -> Result<Self> {
        let view = Self::anywhere(queue, address, len)?;
        if view.region.bytes > 0 {
            check_device(queue, address)?;
        }
        Ok(view)
    }

    fn anywhere(queue: &'a Queue, address: u64, len: usize) -> Result<Self> {
        let bytes = bytes_of(len, size_of::<T>())?;
        if bytes > 0 && !address.is_multiple_of(align_of::<T>() as u64) {
            let expected = format!("aligned to {} bytes", align_of::<T>());
            return Err(Error::invalid("address", format!("{address:#x}"), expected));
        }
        let region = Region { queue, owner: None, address, bytes };
        Ok(Self { region, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Narrows the view to a range of its elements.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let within = format!("a rising range within 0..{}", self.len);
            return Err(Error::invalid("range", format!("{start}..{end}"), within));
        }
        let len = (end - start) as usize;
        let address = self.region.address + (start as usize * size_of::<T>()) as u64;
        let region = Region { address, bytes: len * size_of::<T>(), ..self.region };
        Ok(Self { region, len, ..self })
    }

    /// The same memory as another type, for which it is aligned.
    pub(crate) fn cast<U>(self) -> View<'a, U> {
        View { region: self.region, len: self.region.bytes / size_of::<U>(), element: PhantomData }
    }

    /// Waits for the queue, then copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let Region { queue, address, bytes, .. } = self.region;
        let mut values = vec![T::zeroed(); self.len];
        // SAFETY: a view's memory is live.
        queue.copy(bytes, |from| unsafe {
            from.read(address, bytemuck::cast_slice_mut(&mut values))
        })?;
        Ok(values)
    }

    pub(super) fn write(self, values: &[T]) -> Result<()> {
        expect_len("values", values.len(), self.len())?;
        let Region { queue, address, bytes, .. } = self.region;
        // SAFETY: a view's memory is live, and the lengths agree.
        queue.copy(bytes, |to| unsafe { to.write(address, bytemuck::cast_slice(values)) })
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// As [`View::from_raw_parts`], for writing.
    ///
    /// # Safety
    /// As there, and no other stream reads the memory either.
    pub unsafe fn from_raw_parts(queue: &'a Queue, address: u64, len: usize) -> Result<Self> {
        // SAFETY: the caller's duties include those of a read-only view.
        Ok(Self(unsafe { View::from_raw_parts(queue, address, len)? }, PhantomData))
    }

    /// As [`from_raw_parts`](Self::from_raw_parts), for pinned host memory or memory of another
    /// GPU.
    ///
    /// # Safety
    /// As there, and the queue's GPU can read and write the memory. Others may watch a flag that
    /// [`Steps::copy_and_signal`](crate::Steps::copy_and_signal) sets, and then read what it
    /// covers.
    pub unsafe fn from_remote_parts(queue: &'a Queue, address: u64, len: usize) -> Result<Self> {
        Ok(Self(View::anywhere(queue, address, len)?, PhantomData))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Narrows the view to a range of its elements.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.slice(range)?, PhantomData))
    }

    /// Divides the view into the elements before `middle` and the rest.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..middle)?, PhantomData), self.slice(middle..)?))
    }

    /// See [`View::cast`].
    pub(crate) fn cast<U>(self) -> ViewMut<'a, U> {
        ViewMut(self.0.cast(), PhantomData)
    }

    /// Waits for the queue, then replaces the elements with as many `values`.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        self.0.write(values)
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for View<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        let region = Region {
            queue: buffer.queue(),
            owner: Some(&buffer.allocation),
            address: buffer.address(),
            bytes: buffer.len() * size_of::<T>(),
        };
        Self { region, len: buffer.len(), element: PhantomData }
    }
}

impl<'a, T: Pod> From<&'a ViewMut<'_, T>> for View<'a, T> {
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.0
    }
}

impl<'a, T: Pod> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(View::from(&*buffer), PhantomData)
    }
}

impl<'a, T: Pod> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        Self(view.0, PhantomData)
    }
}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} elements at {:#x})", self.len, self.region.address)
    }
}

impl<T> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ViewMut").field(&self.0).finish()
    }
}

/// A view without its type.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub queue: &'a Queue,
    /// Absent for the caller's own memory.
    owner: Option<&'a Arc<Allocation>>,
    pub address: u64,
    pub bytes: usize,
}

impl<'a> Region<'a> {
    pub fn empty(queue: &'a Queue) -> Self {
        Self { queue, owner: None, address: 0, bytes: 0 }
    }

    /// `len` elements of the caller's at an address. The driver is not asked about it.
    ///
    /// # Safety
    /// As for [`ViewMut::from_remote_parts`], or [`View::from_raw_parts`] if it is only read.
    #[inline]
    pub unsafe fn foreign(
        queue: &'a Queue,
        argument: &'static str,
        address: u64,
        len: usize,
        data_type: DataType,
    ) -> Result<Self> {
        let size = data_type.bytes();
        // A region has under 2^63 bytes, so its end cannot wrap.
        let is_possible = (1..1 << 63).contains(&address) && address.is_multiple_of(size as u64);
        if len > 0 && !is_possible {
            let expected = format!("a device address aligned to {size} bytes");
            return Err(Error::invalid(argument, format!("{address:#x}"), expected));
        }
        let address = if len > 0 { address } else { 0 };
        Ok(Self { queue, owner: None, address, bytes: bytes_of(len, size)? })
    }

    /// See [`Allocation::registry`].
    pub fn registry(self) -> Option<u64> {
        self.owner?.registry
    }

    /// See [`Allocation::peer_offsets`].
    pub fn peer_offsets(self) -> Global<u64> {
        self.owner.map_or(Global::new(0), |owner| owner.peer_offsets())
    }

    pub fn span(self) -> Span {
        Span { start: Global::new(self.address), bytes: self.bytes as u64 }
    }

    /// What a graph must keep in order to use the region again.
    pub fn keep_alive(self) -> Option<KeepAlive> {
        self.owner.map(|owner| Arc::clone(owner) as KeepAlive)
    }

    /// Its `bytes` from `offset` on.
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self { address: self.address + offset as u64, bytes, ..self }
    }

    pub fn is(self, other: Self) -> bool {
        (self.address, self.bytes, self.queue) == (other.address, other.bytes, other.queue)
    }

    pub fn overlaps(self, other: Self) -> bool {
        let end = |region: Self| region.address + region.bytes as u64;
        self.address.max(other.address) < end(self).min(end(other))
    }

    pub fn overlaps_in_part(self, other: Self) -> bool {
        self.overlaps(other) && (self.address, self.bytes) != (other.address, other.bytes)
    }
}

pub(crate) fn expect_len(argument: &'static str, actual: usize, expected: usize) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::Length { argument, expected, actual }) }
}

fn bytes_of(len: usize, size: usize) -> Result<usize> {
    let bytes = len.checked_mul(size).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| Error::invalid("len", len, "a size that memory can hold"))
}

fn check_device(queue: &Queue, address: u64) -> Result<()> {
    let device = queue.device();
    match device.gpu().locate(address) {
        Some(ordinal) if ordinal == device.info().ordinal => Ok(()),
        Some(ordinal) => Err(Error::WrongDevice {
            argument: "address",
            expected: device.to_string(),
            actual: format!("GPU {ordinal}"),
        }),
        None => Err(Error::invalid("address", format!("{address:#x}"), "in device memory")),
    }
}
