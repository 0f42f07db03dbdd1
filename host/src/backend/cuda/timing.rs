//! What the benchmark needs from the driver: events, copies, and a launch with nothing around it.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankfold_kernels::Entry;
use rankfold_kernels::local::timing::Empty;

use super::bindings::{CU_EVENT_DEFAULT, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CUevent_st, CUstream};
use super::driver::{Handle, call};
use super::gpu::CudaGpu;
use super::stream::CudaStream;
use crate::Result;
use crate::backend::{Gpu, Stream, ptx};

/// A point in a stream's work, which the GPU stamps with the time.
pub(crate) struct Event {
    gpu: Arc<CudaGpu>,
    handle: Handle<CUevent_st>,
}

impl Event {
    pub fn new(stream: &dyn Stream) -> Result<Self> {
        let gpu = &CudaStream::of(stream)?.gpu;
        let (mut handle, _bound) = (ptr::null_mut(), gpu.bind());
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuEventCreate(&raw mut handle, CU_EVENT_DEFAULT))? };
        Ok(Self { gpu: Arc::clone(gpu), handle: Handle(handle) })
    }

    pub fn record(&self, stream: &dyn Stream) -> Result<()> {
        let (stream, _bound) = (CudaStream::of(stream)?, self.gpu.bind());
        // SAFETY: both handles are valid.
        unsafe { call!(self.gpu.driver, cuEventRecord(self.handle.0, stream.handle())) }
    }

    /// The stream must have passed both events.
    pub fn microseconds_since(&self, start: &Self) -> Result<f64> {
        let (mut ms, driver, _bound) = (0.0, self.gpu.driver, self.gpu.bind());
        // SAFETY: both handles are valid, and the pointer is to a local.
        unsafe { call!(driver, cuEventElapsedTime(&raw mut ms, start.handle.0, self.handle.0))? };
        Ok(1e3 * f64::from(ms))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _bound = self.gpu.bind();
        // SAFETY: we made the event.
        unsafe { self.gpu.driver.cuEventDestroy_v2(self.handle.0) };
    }
}

/// The host's time for `count` calls of `cuLaunchKernel` on an empty kernel, with the context
/// already current.
pub(crate) fn time_bare_launches(stream: &dyn Stream, count: u32) -> Result<Duration> {
    let (gpu, stream) = CudaStream::of(stream).map(|stream| (&stream.gpu, stream.handle()))?;
    let empty = gpu.load(ptx::embedded(Empty::INFO.module), &Empty::INFO)?.into();
    let (mut argument, _bound) = (0u32, gpu.bind());
    let mut arguments = [(&raw mut argument).cast()];
    let (args, no_extra) = (arguments.as_mut_ptr(), ptr::null_mut());
    let start = Instant::now();
    for _ in 0..count {
        // SAFETY: the kernel takes one `u32` and does nothing.
        unsafe {
            call!(gpu.driver, cuLaunchKernel(empty, 1, 1, 1, 32, 1, 1, 0, stream, args, no_extra))?
        };
    }
    Ok(start.elapsed())
}

/// Enqueues a copy between device memory and pinned host memory.
///
/// # Safety
/// Both ranges are live and disjoint whenever it runs.
pub(crate) unsafe fn enqueue_copy(on: &dyn Stream, from: u64, to: u64, bytes: usize) -> Result<()> {
    let (gpu, stream) = CudaStream::of(on).map(|on| (&on.gpu, on.handle()))?;
    let _bound = gpu.bind();
    // SAFETY: the caller vouches for the ranges.
    unsafe { call!(gpu.driver, cuMemcpyAsync(to, from, bytes, stream)) }
}

/// The memory that the stream's GPU has left.
pub(crate) fn free_bytes(stream: &dyn Stream) -> Result<usize> {
    let gpu = &CudaStream::of(stream)?.gpu;
    let (mut free, mut total, _bound) = (0, 0, gpu.bind());
    // SAFETY: the pointers are to locals.
    unsafe { call!(gpu.driver, cuMemGetInfo_v2(&raw mut free, &raw mut total))? };
    Ok(free)
}

/// The memory that rankfold has allocated on the stream's GPU.
pub(crate) fn used_bytes(stream: &dyn Stream) -> Result<u64> {
    let gpu = &CudaStream::of(stream)?.gpu;
    let (attribute, _bound) = (CU_MEMPOOL_ATTR_USED_MEM_CURRENT, gpu.bind());
    let of_pool = |pool: &Handle<_>| {
        let mut used = 0u64;
        // SAFETY: the pool is valid, and this attribute is a `u64`.
        unsafe {
            call!(gpu.driver, cuMemPoolGetAttribute(pool.0, attribute, (&raw mut used).cast()))?
        };
        Ok(used)
    };
    [&gpu.private_pool, &gpu.peers_pool].into_iter().map(of_pool).sum()
}

/// Runs another library's `calls` with the stream's context current and its handle.
pub(crate) fn with_handle<R>(stream: &dyn Stream, calls: impl FnOnce(CUstream) -> R) -> Result<R> {
    let stream = CudaStream::of(stream)?;
    let _bound = stream.gpu.bind();
    Ok(calls(stream.handle()))
}
