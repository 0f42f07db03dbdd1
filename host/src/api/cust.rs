//! Bringing in a caller's own streams, and a `cust` user's buffers.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use cust::memory::{DeviceCopy, DeviceSlice};
use half::{bf16, f16};

use crate::backend::{KeepAlive, cuda};
use crate::{Device, Queue, Result, View, ViewMut};

/// An element type that a `cust` buffer of `S` can hold.
///
/// `cust` does not know the types of `half` 2, so it holds those as `u16`.
pub trait StoredAs<S>: Pod + sealed::Sealed<S> {}

mod sealed {
    pub trait Sealed<S> {}
}

impl<T: Pod> sealed::Sealed<T> for T {}
impl sealed::Sealed<u16> for f16 {}
impl sealed::Sealed<u16> for bf16 {}
impl<S, T: Pod + sealed::Sealed<S>> StoredAs<S> for T {}

impl Queue {
    /// A queue over the caller's own stream, which must be of `device`'s primary context.
    ///
    /// The caller may go on using the stream. A collective that fails on it
    /// [traps](crate::CommunicatorBuilder::trap_on_failure).
    ///
    /// # Safety
    /// - This queue and its clones are the only ones over the stream.
    /// - Whatever else the caller enqueues during a [`capture`](Self::capture) is sound to replay
    ///   for as long as that graph lives. A `cust` callback is not.
    /// - A graph that the caller captures is launched only while the buffers and the objects of
    ///   [`train`](crate::train) that its calls use live. It keeps its communicators alive. On
    ///   another stream it keeps its order with their calls, but with no other use of its buffers.
    pub unsafe fn from_cust(device: &Device, stream: Arc<cust::stream::Stream>) -> Result<Self> {
        // SAFETY: `stream` owns the handle, and the caller has the other duties.
        unsafe { Self::adopt(device, stream.as_inner().cast(), None, Some(stream)) }
    }

    /// A queue over a `CUstream` or `cudaStream_t` of `device`'s primary context, which is the one
    /// that CUDA's runtime uses. The caller may go on using the stream.
    ///
    /// Null and 1 are the legacy default stream. 2 is the per-thread default stream, which is
    /// another stream on each thread: work goes on that of the calling thread, behind the queue's
    /// earlier work from any thread. Such a queue refuses [`capture`](Self::capture), but the
    /// caller can capture its calls.
    ///
    /// # Safety
    /// - The duties of [`from_cust`](Self::from_cust), except that queues which never
    ///   [`capture`](Self::capture) may share a stream.
    /// - The stream is not destroyed while the queue or anything made on it lives. A group lives on
    ///   after its drop unless all its ranks in this process were idle by then, so wait for them
    ///   first.
    /// - A graph that the caller captures does not keep its communicators alive, and is launched
    ///   only while they live.
    pub unsafe fn from_raw_stream(device: &Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller keeps the stream alive in place of an owner.
        unsafe { Self::adopt(device, stream, None, None) }
    }

    /// `context` is the one that the caller means, which a default stream's handle does not tell.
    ///
    /// # Safety
    /// As for [`from_raw_stream`](Self::from_raw_stream), but `owner` may keep the stream alive.
    pub(crate) unsafe fn adopt(
        device: &Device,
        stream: *mut c_void,
        context: Option<*mut c_void>,
        owner: Option<KeepAlive>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the handle's life.
        Ok(Self::over(device, unsafe { cuda::adopt(device.gpu(), stream, context, owner)? }))
    }
}

impl<'a, T: Pod> View<'a, T> {
    /// Views a `cust` buffer or slice, for use on `queue`.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts). The borrow ends before the work does, and
    /// a `DeviceSlice` can outlive its buffer.
    pub unsafe fn from_cust<S: DeviceCopy>(
        queue: &'a Queue,
        slice: &'a DeviceSlice<S>,
    ) -> Result<Self>
    where
        T: StoredAs<S>,
    {
        // SAFETY: the caller has the same duties, and `T` is as large as `S`.
        unsafe { Self::from_raw_parts(queue, slice.as_device_ptr().as_raw(), slice.len()) }
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// Views a `cust` buffer or slice, for writing on `queue`.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    pub unsafe fn from_cust<S: DeviceCopy>(
        queue: &'a Queue,
        slice: &'a mut DeviceSlice<S>,
    ) -> Result<Self>
    where
        T: StoredAs<S>,
    {
        // SAFETY: the caller has the same duties, and `T` is as large as `S`.
        unsafe { Self::from_raw_parts(queue, slice.as_device_ptr().as_raw(), slice.len()) }
    }
}
