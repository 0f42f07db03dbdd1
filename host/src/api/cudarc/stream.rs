//! A cudarc stream as a queue, and cudarc's buffers as addresses for work on it.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, SyncOnDrop,
};

use crate::runtime::Activity;
use crate::{Device, Error, Queue, Result};

/// `CU_STREAM_PER_THREAD`. The handles below it are the legacy default stream.
const PER_THREAD: usize = 2;

#[derive(Clone)]
pub(super) struct Stream {
    pub theirs: Arc<CudaStream>,
    pub queue: Queue,
}

/// A buffer's address, with the guard that tells cudarc of the use. Drop that only once the work is
/// enqueued: it records the event that other streams, and the buffer's free, wait for.
pub(super) type Lent<'a> = (u64, SyncOnDrop<'a>);

pub(super) const NOTHING: Lent<'static> = (0, SyncOnDrop::Record(None));

impl Stream {
    pub fn new(theirs: Arc<CudaStream>) -> Result<Self> {
        let (handle, context) = (theirs.cu_stream().cast(), theirs.context());
        let device = Device::cuda(context.ordinal())?;
        let owner = Arc::clone(&theirs);
        // SAFETY: the queue holds the stream and never captures. A caller's graph owns the group
        // that it uses, and like all of cudarc's must not outlive its buffers.
        let queue =
            unsafe { Queue::adopt(&device, handle, Some(context.cu_ctx().cast()), Some(owner))? };
        queue.state().refuses_captures = true;
        Ok(Self { theirs, queue })
    }

    /// Lends `buffer` for reading its first `len` elements, after the writes that cudarc tracks.
    #[inline]
    pub fn read<'a, T>(
        &'a self,
        argument: &'static str,
        buffer: &'a (impl DevicePtr<T> + ?Sized),
        len: usize,
    ) -> Result<Lent<'a>> {
        self.check(argument, buffer, len)?;
        self.unless_failed(buffer.device_ptr(&self.theirs))
    }

    /// Lends `buffer` for writing its first `len` elements, after all uses that cudarc tracks.
    #[inline]
    pub fn write<'a, T>(
        &'a self,
        argument: &'static str,
        buffer: &'a mut impl DevicePtrMut<T>,
        len: usize,
    ) -> Result<Lent<'a>> {
        self.check(argument, buffer, len)?;
        self.unless_failed(buffer.device_ptr_mut(&self.theirs))
    }

    #[inline]
    fn check<T>(
        &self,
        argument: &'static str,
        buffer: &(impl DeviceSlice<T> + ?Sized),
        len: usize,
    ) -> Result<()> {
        let context = buffer.stream().context();
        if context.cu_ctx() != self.theirs.context().cu_ctx() {
            return Err(self.foreign(argument, context));
        }
        if !Arc::ptr_eq(context, self.context()) && !self.is_ordered_with(buffer.stream()) {
            let actual = "of another `CudaContext`, whose tracking does not see this stream";
            return Err(Error::invalid(
                argument,
                actual,
                "of the stream's own: make the `Comm` on the buffer's stream",
            ));
        }
        if buffer.len() < len {
            return Err(Error::Length { argument, expected: len, actual: buffer.len() });
        }
        Ok(())
    }

    /// cudarc only notes an error, and skips the wait that an earlier one finds.
    #[inline]
    fn unless_failed<'a>(&self, lent: Lent<'a>) -> Result<Lent<'a>> {
        self.context().check_err().map(|()| lent).map_err(failed)
    }

    /// Whether the driver or cudarc orders this stream with one of another `CudaContext`, or the
    /// caller has promised to.
    fn is_ordered_with(&self, other: &CudaStream) -> bool {
        let contexts = [self.context(), other.context()];
        (other.cu_stream() == self.theirs.cu_stream() && other.cu_stream().addr() != PER_THREAD)
            || (take_turns(other, &self.theirs)
                && !other.context().is_managing_stream_synchronization())
            || contexts.iter().all(|context| context.is_managing_stream_synchronization())
            || contexts.iter().any(|context| !context.is_event_tracking())
    }

    fn context(&self) -> &Arc<CudaContext> {
        self.theirs.context()
    }

    #[cold]
    fn foreign(&self, argument: &'static str, context: &CudaContext) -> Error {
        let actual = format!("another context, of GPU {}", context.ordinal());
        Error::WrongDevice { argument, expected: self.queue.device().to_string(), actual }
    }
}

impl Drop for Stream {
    /// Without its last stream, cudarc would stop tracking the buffers of pending work.
    fn drop(&mut self) {
        self.queue.device().retired().keep(&Activity::of_queue(&self.queue), Arc::new(()));
    }
}

/// Whether one thread's work on two streams of one GPU runs in turn, as it does on any two default streams.
pub(super) fn take_turns(a: &CudaStream, b: &CudaStream) -> bool {
    a.cu_stream().addr().max(PER_THREAD) == b.cu_stream().addr().max(PER_THREAD)
}

fn failed(error: DriverError) -> Error {
    // It has `Display` only with cudarc's feature `std`, which is the application's choice.
    Error::Driver { call: "a call of cudarc's", cause: format!("{error:?}") }
}
