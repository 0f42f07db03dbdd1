//! One order for a rank's calls on a lent stream, where the caller can launch their graphs on any
//! other stream.
//!
//! An event stands behind the latest call. A graph waits for it before its first call and records
//! it after its last, in nodes that act at each launch. A plain call always records it, because
//! nothing can be recorded behind that call any more once a capture has begun. It waits for the
//! event only while a graph exists, or if the call before it was on another stream. A
//! stream that is redirected always waits: the caller may have destroyed its last one, and got the same
//! handle for a new one.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::{mem, ptr, slice, thread};

use super::bindings::{
    CU_EVENT_DISABLE_TIMING, CU_EVENT_WAIT_EXTERNAL, CU_GRAPH_USER_OBJECT_MOVE,
    CU_STREAM_CAPTURE_STATUS_ACTIVE, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CUevent_st, CUgraph,
    CUgraphNode, CUgraphNode_st, CUstream,
};
use super::driver::{Handle, call};
use super::gpu::CudaGpu;
use super::stream::CudaStream;
use crate::backend::{CallOrder, KeepAlive, Stream};
use crate::{Result, lock};

/// What a graph owns.
type Owned = Arc<Option<KeepAlive>>;

/// A user object's destructor must not call the driver, so a thread of ours does the dropping.
static RELEASED: LazyLock<Sender<Owned>> = LazyLock::new(|| {
    let (sender, released) = mpsc::channel();
    let dropper = thread::Builder::new().name("rankfold-graphs".into());
    // Without the thread, `release` leaks what it cannot send.
    let _ = dropper.spawn(move || released.into_iter().for_each(drop));
    sender
});

pub(super) struct OrderOfCalls {
    gpu: Arc<CudaGpu>,
    /// Whether its graphs keep the group alive.
    graphs_own: bool,
    event: Handle<CUevent_st>,
    /// Whether a plain call has begun that the event does not cover. That lasts if another thread
    /// begins a capture in the middle of it.
    is_behind: AtomicBool,
    graphs: Mutex<Vec<CapturedGraph>>,
}

struct CapturedGraph {
    capture_id: u64,
    /// That of its latest call.
    stream: usize,
    /// Lives until the graph and its instances are destroyed, and their launches have ended.
    owned: Weak<Option<KeepAlive>>,
    /// Null before its first call has ended.
    record_node: Handle<CUgraphNode_st>,
    record_after: Vec<Handle<CUgraphNode_st>>,
}

/// A capture that is under way on the stream.
struct Capture {
    stream: CUstream,
    id: u64,
    graph: CUgraph,
    /// The nodes that the stream's next work would follow.
    latest: Vec<CUgraphNode>,
}

impl OrderOfCalls {
    pub fn new(gpu: &Arc<CudaGpu>, graphs_own: bool) -> Result<Self> {
        let (mut event, _bound) = (ptr::null_mut(), gpu.bind());
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuEventCreate(&raw mut event, CU_EVENT_DISABLE_TIMING))? };
        let (gpu, event, graphs) = (Arc::clone(gpu), Handle(event), Mutex::default());
        Ok(Self { gpu, graphs_own, event, is_behind: false.into(), graphs })
    }

    #[inline]
    fn capture(&self, stream: CUstream) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
        let (mut nodes, mut count) = (ptr::null(), 0);
        // SAFETY: the pointers are to locals, and the nodes are copied before the next call.
        unsafe {
            call!(
                self.gpu.driver,
                cuStreamGetCaptureInfo_v2(
                    stream,
                    &raw mut status,
                    &raw mut id,
                    &raw mut graph,
                    &raw mut nodes,
                    &raw mut count
                )
            )?;
            Ok((status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then(|| {
                let latest = if count == 0 { &[] } else { slice::from_raw_parts(nodes, count) };
                Capture { stream, id, graph, latest: latest.to_vec() }
            }))
        }
    }

    /// The entry of a capture's graph. A new graph takes ownership, and waits for the event.
    fn entry<'g>(
        &self,
        graphs: &'g mut Vec<CapturedGraph>,
        capture: &Capture,
        group: &dyn Fn() -> KeepAlive,
    ) -> Result<&'g mut CapturedGraph> {
        if let Some(known) = graphs.iter().position(|graph| graph.capture_id == capture.id) {
            return Ok(&mut graphs[known]);
        }
        LazyLock::force(&RELEASED);
        let (driver, mut object) = (self.gpu.driver, ptr::null_mut());
        let owned: Owned = Arc::new(self.graphs_own.then(group));
        let (weak, data) = (Arc::downgrade(&owned), Arc::into_raw(owned).cast_mut().cast());
        // SAFETY: the handles are valid. The object owns `data`, and the graph then owns the
        // object.
        unsafe {
            let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
            call!(driver, cuUserObjectCreate(&raw mut object, data, Some(release), 1, flags))
                .inspect_err(|_| release(data))?;
            call!(
                driver,
                cuGraphRetainUserObject(capture.graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)
            )
            .inspect_err(|_| _ = driver.cuUserObjectRelease(object, 1))?;
            call!(driver, cuStreamWaitEvent(capture.stream, self.event.0, CU_EVENT_WAIT_EXTERNAL))?;
        }
        graphs.retain(CapturedGraph::is_alive);
        let (record_node, record_after) = (Handle(ptr::null_mut()), Vec::new());
        Ok(graphs.push_mut(CapturedGraph {
            capture_id: capture.id,
            stream: capture.stream.addr(),
            owned: weak,
            record_node,
            record_after,
        }))
    }

    /// Puts the stream's next work behind the graph's latest call, which another stream captured.
    fn follow_in_graph(&self, entry: &CapturedGraph, capture: &Capture) -> Result<()> {
        const ADD: u32 = 0;
        let earlier = entry.record_after.iter().map(|node| node.0);
        for mut node in earlier.filter(|node| !capture.latest.contains(node)) {
            // SAFETY: the node is of the graph that the stream is capturing.
            unsafe {
                call!(
                    self.gpu.driver,
                    cuStreamUpdateCaptureDependencies(capture.stream, &raw mut node, 1, ADD)
                )?
            };
        }
        Ok(())
    }

    /// Moves the graph's one record of the event behind its latest call. The stream's later work
    /// does not wait for that node, so a dependent launch still follows the call directly.
    fn move_record(
        &self,
        entry: &mut CapturedGraph,
        Capture { graph, latest, .. }: Capture,
    ) -> Result<()> {
        let (driver, node) = (self.gpu.driver, &mut entry.record_node.0);
        // SAFETY: a capture's graph may be changed, and none of its nodes can be removed meanwhile.
        unsafe {
            if node.is_null() {
                call!(
                    driver,
                    cuGraphAddEventRecordNode(node, graph, ptr::null(), 0, self.event.0)
                )?;
            }
            while let Some(Handle(earlier)) = entry.record_after.pop() {
                call!(driver, cuGraphRemoveDependencies(graph, &earlier, node, 1))?;
            }
            for latest in latest {
                call!(driver, cuGraphAddDependencies(graph, &latest, node, 1))?;
                entry.record_after.push(Handle(latest));
            }
        }
        Ok(())
    }
}

impl CallOrder for OrderOfCalls {
    fn begin(
        &self,
        stream: &dyn Stream,
        has_moved: bool,
        group: &dyn Fn() -> KeepAlive,
    ) -> Result<()> {
        let (stream, may_be_new) =
            CudaStream::of(stream).map(|each| (each.handle(), each.can_be_redirected()))?;
        let (mut graphs, _bound) = (lock(&self.graphs), self.gpu.bind());
        if let Some(capture) = self.capture(stream)? {
            let entry = self.entry(&mut graphs, &capture, group)?;
            let has_moved =
                has_moved | (mem::replace(&mut entry.stream, stream.addr()) != stream.addr());
            return if has_moved { self.follow_in_graph(entry, &capture) } else { Ok(()) };
        }
        if has_moved || may_be_new || !graphs.is_empty() {
            // SAFETY: both handles are valid.
            unsafe { call!(self.gpu.driver, cuStreamWaitEvent(stream, self.event.0, 0))? };
            graphs.retain(CapturedGraph::is_alive);
        }
        self.is_behind.store(true, Release);
        Ok(())
    }

    fn end(&self, stream: &dyn Stream, group: &dyn Fn() -> KeepAlive) -> Result<()> {
        let (stream, _bound) = (CudaStream::of(stream)?.handle(), self.gpu.bind());
        // Another thread may have begun a capture since `begin`.
        match self.capture(stream)? {
            Some(capture) => {
                let mut graphs = lock(&self.graphs);
                self.move_record(self.entry(&mut graphs, &capture, group)?, capture)
            }
            // SAFETY: both handles are valid.
            None => unsafe { call!(self.gpu.driver, cuEventRecord(self.event.0, stream)) }
                .inspect(|()| self.is_behind.store(false, Release)),
        }
    }

    fn wait(&self) -> Result<()> {
        let _bound = self.gpu.bind();
        // SAFETY: the event is valid.
        unsafe { call!(self.gpu.driver, cuEventSynchronize(self.event.0)) }
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the event is valid.
        let has_ended = || unsafe { self.gpu.driver.cuEventQuery(self.event.0) == 0 };
        !self.is_behind.load(Acquire) && self.gpu.beside_any_capture(has_ended)
    }

    #[cfg(feature = "c-interface")]
    fn query(&self) -> Result<bool> {
        // SAFETY: the event is valid.
        match self.gpu.beside_any_capture(|| unsafe { self.gpu.driver.cuEventQuery(self.event.0) })
        {
            super::bindings::CUDA_ERROR_NOT_READY => Ok(false),
            code => self.gpu.driver.check("cuEventQuery", code).map(|()| true),
        }
    }

    fn has_graphs(&self) -> bool {
        lock(&self.graphs).iter().any(CapturedGraph::is_alive)
    }
}

impl CapturedGraph {
    fn is_alive(&self) -> bool {
        self.owned.strong_count() > 0
    }
}

impl Drop for OrderOfCalls {
    fn drop(&mut self) {
        let _bound = self.gpu.bind();
        // SAFETY: we made the event, and no graph that names it is launched any more.
        unsafe { self.gpu.driver.cuEventDestroy_v2(self.event.0) };
    }
}

/// # Safety
/// `data` is an [`Owned`] as a raw pointer, which this takes over.
unsafe extern "C" fn release(data: *mut c_void) {
    // SAFETY: the caller has the same duty.
    if let Err(unsent) = RELEASED.send(unsafe { Owned::from_raw(data.cast()) }) {
        std::mem::forget(unsent);
    }
}
