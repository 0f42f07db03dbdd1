//! A capture that is under way on a stream, whoever began it, and what its graph owns.

use std::ffi::c_void;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Weak};
use std::{mem, ptr, slice, thread};

use super::bindings::{
    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, CU_GRAPH_NODE_TYPE_KERNEL, CU_GRAPH_USER_OBJECT_MOVE,
    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE,
    CU_STREAM_CAPTURE_STATUS_ACTIVE, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, CUDA_SUCCESS, CUgraph,
    CUgraphEdgeData, CUgraphNode, CUkernelNodeAttrValue, CUstream, EdgeEntryPoints,
};
use super::driver::call;
use super::gpu::CudaGpu;
use crate::Result;
use crate::backend::KeepAlive;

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

/// Absent before CUDA 12.3.
static EDGES: LazyLock<Option<EdgeEntryPoints>> = LazyLock::new(|| {
    // SAFETY: the library is loaded already, and the bindings were generated from its header.
    unsafe { EdgeEntryPoints::new("libcuda.so.1") }.ok()
});

pub(super) struct Capture {
    pub stream: CUstream,
    pub id: u64,
    pub graph: CUgraph,
    /// The nodes that the stream's next work would follow.
    pub latest: Vec<CUgraphNode>,
}

// The methods need the GPU's context to be current.
impl Capture {
    #[inline]
    pub fn of(gpu: &CudaGpu, stream: CUstream) -> Result<Option<Self>> {
        let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
        let (mut nodes, mut count) = (ptr::null(), 0);
        // SAFETY: the pointers are to locals, and the nodes are copied before the next call.
        unsafe {
            call!(
                gpu.driver,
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
                Self { stream, id, graph, latest: latest.to_vec() }
            }))
        }
    }

    /// Whether the latest node is a kernel that is neither a collective nor a dependent launch. The driver
    /// does not say which kernels let the next one start early, but nearly all that do are one of those.
    pub fn ends_in_ordinary_kernel(&self, gpu: &CudaGpu) -> bool {
        let (&[node], Some(edges), driver) = (&self.latest[..], &*EDGES, gpu.driver) else {
            return false;
        };
        let (mut kind, mut attribute) = (0, CUkernelNodeAttrValue::default());
        let (mut before, mut edge, mut count) = (ptr::null_mut(), CUgraphEdgeData::default(), 1);
        // SAFETY: the node is the capture's, and the pointers are to locals, with room for one edge.
        unsafe {
            let domain = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
            driver.cuGraphNodeGetType(node, &raw mut kind) == CUDA_SUCCESS
                && kind == CU_GRAPH_NODE_TYPE_KERNEL
                && driver.cuGraphKernelNodeGetAttribute(node, domain, &raw mut attribute)
                    == CUDA_SUCCESS
                && attribute.memSyncDomain != CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE
                && edges.cuGraphNodeGetDependencies_v2(
                    node,
                    &raw mut before,
                    &raw mut edge,
                    &raw mut count,
                ) == CUDA_SUCCESS
                && u32::from(edge.type_) != CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        }
    }

    /// Has the graph hold `kept`. The result lives until the graph and its instances are destroyed, and their
    /// launches have ended.
    pub fn own(&self, gpu: &CudaGpu, kept: Option<KeepAlive>) -> Result<Weak<Option<KeepAlive>>> {
        LazyLock::force(&RELEASED);
        let (driver, mut object, owned) = (gpu.driver, ptr::null_mut(), Owned::new(kept));
        let (weak, data) = (Arc::downgrade(&owned), Arc::into_raw(owned).cast_mut().cast());
        // SAFETY: the handles are valid. The object owns `data`, and the graph then owns the object.
        unsafe {
            let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
            call!(driver, cuUserObjectCreate(&raw mut object, data, Some(release), 1, flags))
                .inspect_err(|_| release(data))?;
            call!(
                driver,
                cuGraphRetainUserObject(self.graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)
            )
            .inspect_err(|_| _ = driver.cuUserObjectRelease(object, 1))?;
        }
        Ok(weak)
    }
}

/// # Safety
/// `data` is an [`Owned`] as a raw pointer, which this takes over.
unsafe extern "C" fn release(data: *mut c_void) {
    // SAFETY: the caller has the same duty.
    if let Err(unsent) = RELEASED.send(unsafe { Owned::from_raw(data.cast()) }) {
        mem::forget(unsent);
    }
}
