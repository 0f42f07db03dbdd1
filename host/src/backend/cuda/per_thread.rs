//! One order for the work on the per-thread default stream, which is another stream on each thread.

use std::ptr;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::bindings::{CU_EVENT_DISABLE_TIMING, CUevent_st, CUstream};
use super::driver::{Handle, call};
use super::gpu::CudaGpu;
use crate::{Result, lock};

/// `CU_STREAM_PER_THREAD`.
pub(super) const HANDLE: CUstream = ptr::without_provenance_mut(2);

/// An event behind a queue's latest work, on whichever thread's stream that is.
///
/// No thread can name another's stream, so the event is recorded after all work and not just when
/// the thread changes. Its methods need the GPU's context to be current.
pub(super) struct OrderEvent {
    gpu: Arc<CudaGpu>,
    event: Handle<CUevent_st>,
    /// The thread that enqueued last, or the failure that left work ahead of the event.
    last_thread: Mutex<Result<Option<ThreadId>>>,
}

impl OrderEvent {
    pub fn new(gpu: &Arc<CudaGpu>) -> Result<Self> {
        let (mut event, _bound) = (ptr::null_mut(), gpu.bind());
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuEventCreate(&raw mut event, CU_EVENT_DISABLE_TIMING))? };
        Ok(Self { gpu: Arc::clone(gpu), event: Handle(event), last_thread: Mutex::new(Ok(None)) })
    }

    /// Puts what `enqueue` enqueues on this thread's stream behind all earlier work.
    pub fn in_order<R>(&self, enqueue: impl FnOnce() -> Result<R>) -> Result<R> {
        let (driver, caller) = (self.gpu.driver, thread::current().id());
        let mut last_thread = lock(&self.last_thread);
        if last_thread.clone()?.is_some_and(|last| last != caller) {
            // SAFETY: both handles are valid.
            unsafe { call!(driver, cuStreamWaitEvent(HANDLE, self.event.0, 0))? };
        }
        let outcome = enqueue()?;
        // SAFETY: both handles are valid.
        let recorded = unsafe { call!(driver, cuEventRecord(self.event.0, HANDLE)) };
        *last_thread = recorded.map(|()| Some(caller));
        last_thread.clone().map(|_| outcome)
    }

    /// Waits for all work so far, without keeping other threads from enqueuing.
    pub fn wait(&self) -> Result<()> {
        lock(&self.last_thread).clone()?;
        // SAFETY: the event is valid.
        unsafe { call!(self.gpu.driver, cuEventSynchronize(self.event.0)) }
    }

    pub fn is_idle(&self) -> bool {
        // SAFETY: the event is valid.
        lock(&self.last_thread).is_ok()
            && unsafe { self.gpu.driver.cuEventQuery(self.event.0) == 0 }
    }
}

impl Drop for OrderEvent {
    fn drop(&mut self) {
        let _bound = self.gpu.bind();
        // SAFETY: we made the event. The driver keeps it for as long as a wait needs it.
        unsafe { self.gpu.driver.cuEventDestroy_v2(self.event.0) };
    }
}
