//! A CUDA stream, and the graphs captured on it.

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::bindings::{
    CU_EVENT_DISABLE_TIMING, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, CU_LAUNCH_ATTRIBUTE_PRIORITY,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE,
    CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_NON_BLOCKING, CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY, CUgraphExec_st, CUlaunchAttribute,
    CUlaunchConfig, CUstream, CUstream_st,
};
use super::call_order::OrderOfCalls;
use super::capture::Capture;
use super::driver::{Handle, call};
use super::gpu::CudaGpu;
use super::host_word::PinnedWords;
use super::per_thread::{self, OrderEvent};
use super::pinned::PinnedBlock;
use super::{exported, multicast};
use crate::backend::{
    CallOrder, Creation, Gpu, HostMemory, HostWords, Imported, KeepAlive, KernelCall, Multicast,
    Recording, Sharing, Stream,
};
use crate::{Error, Link, Result, Shape, lock};

/// `handle` is valid for as long as this lives, which is what most calls here rest on.
pub(super) struct CudaStream {
    pub gpu: Arc<CudaGpu>,
    handle: Handle<CUstream_st>,
    is_lent: bool,
    /// Present if it can be redirected: where its work goes now.
    current: Option<AtomicPtr<CUstream_st>>,
    /// What keeps a lent handle valid, unless the caller has promised to.
    owner: Option<KeepAlive>,
    /// Frees that came during a capture, where they would have become part of the graph.
    deferred: Mutex<Vec<u64>>,
    /// Present for the per-thread default stream.
    order_event: Option<OrderEvent>,
}

/// A caller's stream, which must be of the GPU's primary context. `context` is the one that the
/// caller means, which a default stream's handle does not tell.
///
/// # Safety
/// `stream` is a `CUstream` for as long as `owner` lives or, without one, as the result does.
pub(crate) unsafe fn adopt(
    gpu: &Arc<dyn Gpu>,
    stream: *mut c_void,
    context: Option<*mut c_void>,
    owner: Option<KeepAlive>,
) -> Result<Box<dyn Stream>> {
    let elsewhere = |actual: &str| Error::WrongDevice {
        argument: "stream",
        expected: gpu.info().name.clone(),
        actual: actual.into(),
    };
    let any: Arc<dyn Any + Send + Sync> = gpu.clone();
    let gpu = any.downcast::<CudaGpu>().map_err(|_| elsewhere("a real GPU"))?;
    let (handle, mut found, _bound): (CUstream, _, _) =
        (stream.cast(), ptr::null_mut(), gpu.bind());
    // SAFETY: the caller vouches for the handle, and the pointer is to a local.
    unsafe { call!(gpu.driver, cuStreamGetCtx(handle, &raw mut found))? };
    if found != gpu.context() || context.is_some_and(|meant| meant != found.cast()) {
        return Err(elsewhere("another device or context"));
    }
    let order_event = (handle == per_thread::HANDLE).then(|| OrderEvent::new(&gpu)).transpose()?;
    let (handle, deferred) = (Handle(handle), Mutex::default());
    Ok(Box::new(CudaStream {
        gpu,
        handle,
        is_lent: true,
        current: None,
        owner,
        deferred,
        order_event,
    }))
}

impl CudaStream {
    /// Refuses a stream of the emulator.
    pub fn of(stream: &dyn Stream) -> Result<&Self> {
        let stream = (stream as &dyn Any).downcast_ref();
        stream.ok_or_else(|| Error::invalid("device", "an emulated GPU", "a real GPU"))
    }

    /// `cust` would drop the flag that keeps a stream apart from the default one.
    pub fn create(gpu: Arc<CudaGpu>) -> Result<Self> {
        let _bound = gpu.bind();
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuStreamCreate(&raw mut handle, CU_STREAM_NON_BLOCKING))? };
        Ok(Self::owning(gpu, handle))
    }

    /// `handle` is a new stream on `gpu`, which this destroys.
    pub fn owning(gpu: Arc<CudaGpu>, handle: CUstream) -> Self {
        let (handle, deferred) = (Handle(handle), Mutex::default());
        Self {
            gpu,
            handle,
            is_lent: false,
            current: None,
            owner: None,
            deferred,
            order_event: None,
        }
    }

    /// A new stream that can be [redirected](Stream::redirect).
    pub fn redirectable(gpu: Arc<CudaGpu>) -> Result<Self> {
        let mut stream = Self::create(gpu)?;
        stream.current = Some(stream.handle.0.into());
        Ok(stream)
    }

    #[inline]
    pub fn handle(&self) -> CUstream {
        self.current.as_ref().map_or(self.handle.0, |current| current.load(Relaxed))
    }

    /// Whether its handle can be that of another stream at the next call, even if it has the same value.
    #[inline]
    pub fn can_be_redirected(&self) -> bool {
        self.current.is_some()
    }

    /// Runs `enqueue` with the context current. All work goes on the stream through this, which
    /// gives it one order whichever thread it comes from.
    #[inline]
    pub fn in_order<R>(&self, enqueue: impl FnOnce() -> Result<R>) -> Result<R> {
        let _bound = self.gpu.bind();
        // Captured work does not run now, and a graph can have no part in the order event.
        match self.order_event.as_ref().filter(|_| !self.is_capturing()) {
            Some(order_event) => order_event.in_order(enqueue),
            None => enqueue(),
        }
    }

    fn free_deferred(&self) {
        let mut deferred = lock(&self.deferred);
        if !deferred.is_empty() && !self.is_capturing() {
            for address in deferred.drain(..) {
                // SAFETY: the caller of `free` vouched for the address. A failure only leaks it.
                let free =
                    || unsafe { call!(self.gpu.driver, cuMemFreeAsync(address, self.handle())) };
                let _ = self.gpu.beside_any_capture(|| self.in_order(free));
            }
        }
    }
}

impl Stream for CudaStream {
    fn allocate(&self, bytes: usize, sharing: Sharing) -> Result<Option<u64>> {
        let pool =
            if sharing == Sharing::Peers { &self.gpu.peers_pool } else { &self.gpu.private_pool };
        let (driver, mut address, pool) = (self.gpu.driver, 0, pool.0);
        // SAFETY: the handles are valid, and the pointer is to a local.
        let allocate = || unsafe {
            Ok(driver.cuMemAllocFromPoolAsync(&raw mut address, bytes, pool, self.handle()))
        };
        match self.in_order(allocate)? {
            CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            code => driver.check("cuMemAllocFromPoolAsync", code).map(|()| Some(address)),
        }
    }

    unsafe fn free(&self, address: u64) {
        lock(&self.deferred).push(address);
        self.free_deferred();
    }

    unsafe fn free_unused(&self, address: u64) {
        let spare = || self.gpu.spare_stream.get_or_init(|| Self::create(Arc::clone(&self.gpu)));
        let stream = self.is_lent.then(spare).and_then(|spare| spare.as_ref().ok());
        // SAFETY: no work uses the memory, so any stream can free it.
        unsafe { stream.unwrap_or(self).free(address) }
    }

    fn host_words(&self) -> Result<Box<dyn HostWords>> {
        Ok(Box::new(PinnedWords::new(&self.gpu)?))
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn HostMemory>> {
        Ok(Box::new(PinnedBlock::new(&self.gpu, bytes)?))
    }

    fn export(&self, link: Link, bytes: usize) -> Result<(OwnedFd, Creation)> {
        exported::export(&self.gpu, link, bytes)
    }

    fn import(&self, link: Link, file: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Imported>> {
        exported::import(&self.gpu, link, file, bytes)
    }

    fn multicast_granularity(&self, gpus: usize, bytes: usize) -> Result<usize> {
        multicast::granularity(&self.gpu, gpus, bytes)
    }

    fn create_multicast(&self, gpus: usize, bytes: usize) -> Result<(OwnedFd, Creation)> {
        multicast::create(&self.gpu, gpus, bytes)
    }

    fn join_multicast(
        &self,
        file: BorrowedFd<'_>,
        gpus: usize,
        bytes: usize,
    ) -> Result<Box<dyn Multicast>> {
        multicast::join(&self.gpu, file, gpus, bytes)
    }

    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.in_order(|| unsafe {
            call!(self.gpu.driver, cuMemsetD8Async(address, value, bytes, self.handle()))
        })
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for the range, and the copy ends before `bytes` is returned.
        let copied = self.in_order(|| unsafe {
            call!(self.gpu.driver, cuMemcpyHtoDAsync_v2(address, from, len, self.handle()))
        });
        copied.and(self.synchronize())
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the caller vouches for the range, and the copy ends before `bytes` is returned.
        let copied = self.in_order(|| unsafe {
            call!(self.gpu.driver, cuMemcpyDtoHAsync_v2(to, address, len, self.handle()))
        });
        copied.and(self.synchronize())
    }

    unsafe fn launch(&self, call: &dyn KernelCall, shape: Shape) -> Result<()> {
        let (symbol, args) = call.for_driver();
        let (mut attributes, mut count) = ([CUlaunchAttribute::default(); 4], 0);
        if shape.dependent && self.gpu.has_dependent_launch() {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count].value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        if shape.remote && self.gpu.has_sync_domains() {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
            attributes[count].value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
            count += 1;
        }
        if shape.urgent {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PRIORITY;
            attributes[count].value.priority = self.gpu.highest_priority;
            count += 1;
        }
        if shape.cluster > 1 {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[count].value.clusterDim.x = shape.cluster;
            attributes[count].value.clusterDim.y = 1;
            attributes[count].value.clusterDim.z = 1;
            count += 1;
        }
        let config = CUlaunchConfig {
            gridDimX: shape.grid,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: shape.block,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes,
            hStream: self.handle(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        };
        let (function, mut args) = (symbol.into(), args.cast_mut());
        // SAFETY: the kernel has one parameter, which the driver copies from `args` before it
        // returns. The caller vouches for the rest.
        self.in_order(|| unsafe {
            call!(self.gpu.driver, cuLaunchKernelEx(&config, function, &mut args, ptr::null_mut()))
        })
    }

    fn follow(&self, leader: &dyn Stream) -> Result<()> {
        let leader: &Self = (leader as &dyn Any).downcast_ref().expect("it is on the same GPU");
        let (driver, mut event, _bound) = (self.gpu.driver, ptr::null_mut(), self.gpu.bind());
        // SAFETY: the handles are valid. The driver keeps an event for as long as a wait needs it.
        unsafe {
            call!(driver, cuEventCreate(&raw mut event, CU_EVENT_DISABLE_TIMING))?;
            let followed = leader
                .in_order(|| call!(driver, cuEventRecord(event, leader.handle())))
                .and_then(|()| {
                    self.in_order(|| call!(driver, cuStreamWaitEvent(self.handle(), event, 0)))
                });
            driver.cuEventDestroy_v2(event);
            followed
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.free_deferred();
        let _bound = self.gpu.bind();
        self.order_event.as_ref().map_or(Ok(()), OrderEvent::wait)?;
        // SAFETY: the handle is valid.
        unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.handle())) }
    }

    fn is_idle(&self) -> bool {
        self.gpu.beside_any_capture(|| match &self.order_event {
            Some(order_event) => order_event.is_idle(),
            // SAFETY: the handle is valid.
            None => unsafe { self.gpu.driver.cuStreamQuery(self.handle()) == 0 },
        })
    }

    fn is_lent(&self) -> bool {
        self.is_lent || self.can_be_redirected()
    }

    unsafe fn redirect(&self, handle: Option<usize>) {
        let current = self.current.as_ref().expect("it was made for that");
        current.store(handle.map_or(self.handle.0, ptr::with_exposed_provenance_mut), Relaxed);
    }

    fn raw_handle(&self) -> usize {
        self.handle.0.expose_provenance()
    }

    /// A graph may be destroyed after a stream that has no owner, so it must not own a group there.
    fn call_order(&self) -> Result<Option<Box<dyn CallOrder>>> {
        let order = || OrderOfCalls::new(&self.gpu, self.owner.is_some() || !self.is_lent);
        self.is_lent().then(|| Ok(Box::new(order()?) as _)).transpose()
    }

    fn is_per_thread(&self) -> bool {
        self.handle() == per_thread::HANDLE
    }

    fn is_capturing(&self) -> bool {
        let (mut status, _bound) = (0, self.gpu.bind());
        // SAFETY: the handle is valid, and the pointer is to a local.
        unsafe { self.gpu.driver.cuStreamIsCapturing(self.handle(), &raw mut status) };
        status != 0
    }

    fn capture_id(&self) -> Option<u64> {
        let _bound = self.gpu.bind();
        Some(Capture::of(&self.gpu, self.handle()).ok()??.id)
    }

    fn follows_ordinary_kernel(&self) -> bool {
        let _bound = self.gpu.bind();
        let capture = Capture::of(&self.gpu, self.handle());
        capture.is_ok_and(|found| found.is_some_and(|it| it.ends_in_ordinary_kernel(&self.gpu)))
    }

    fn keep_in_capture(&self, kept: &mut dyn FnMut() -> KeepAlive) -> Result<()> {
        let _bound = self.gpu.bind();
        Capture::of(&self.gpu, self.handle())?
            .map_or(Ok(()), |capture| capture.own(&self.gpu, Some(kept())).map(drop))
    }

    fn begin_capture(&self) -> Result<()> {
        if self.is_per_thread() {
            // What other threads enqueue meanwhile would run, or begin a second capture.
            let actual = "over the per-thread default stream";
            return Err(Error::invalid("queue", actual, "over another for `Queue::capture`"));
        }
        let _bound = self.gpu.bind();
        // In the stricter modes, what other ranks' threads do would spoil the capture.
        let mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the handle is valid.
        unsafe { call!(self.gpu.driver, cuStreamBeginCapture_v2(self.handle(), mode)) }
    }

    fn end_capture(&self) -> Result<Box<dyn Recording>> {
        let (driver, _bound) = (self.gpu.driver, self.gpu.bind());
        let (mut graph, mut exec) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each handle comes from the call before, and `graph` is destroyed once.
        unsafe {
            call!(driver, cuStreamEndCapture(self.handle(), &raw mut graph))?;
            let flags = CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.into();
            let made = call!(driver, cuGraphInstantiateWithFlags(&raw mut exec, graph, flags));
            driver.cuGraphDestroy(graph);
            made?;
            let recording = CudaGraph {
                gpu: Arc::clone(&self.gpu),
                stream: Handle(self.handle()),
                exec: Handle(exec),
            };
            call!(driver, cuGraphUpload(exec, self.handle()))?;
            Ok(Box::new(recording))
        }
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        self.free_deferred();
        if !self.is_lent {
            let _bound = self.gpu.bind();
            // SAFETY: we made the stream. The driver lets its pending work finish.
            unsafe { self.gpu.driver.cuStreamDestroy_v2(self.handle.0) };
        }
    }
}

struct CudaGraph {
    gpu: Arc<CudaGpu>,
    stream: Handle<CUstream_st>,
    exec: Handle<CUgraphExec_st>,
}

impl Recording for CudaGraph {
    unsafe fn replay(&self) -> Result<()> {
        let _bound = self.gpu.bind();
        // SAFETY: the caller vouches for the stream and the launches. A recording is not `Sync`,
        // so no other thread is using the graph.
        unsafe { call!(self.gpu.driver, cuGraphLaunch(self.exec.0, self.stream.0)) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        let _bound = self.gpu.bind();
        // SAFETY: we made the graph. The driver lets a pending replay finish.
        unsafe { self.gpu.driver.cuGraphExecDestroy(self.exec.0) };
    }
}
