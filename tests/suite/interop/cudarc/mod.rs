//! The layer that takes the place of `cudarc::nccl`. It needs a real GPU.

mod against_nccl;
mod calls;
mod example;
mod failures;
mod fp8_gemm;
mod fusions;
mod graphs;
mod groups;
mod programs;
mod streams;
mod training;

use std::fmt::Debug;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DeviceRepr};
use rankfold::cudarc::{Comm, NcclError};
use rankfold_tests::backend::builder;

/// GPU 0, without cudarc's tracking, so that only the stream and the `Comm` order work.
fn untracked_context() -> Arc<CudaContext> {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: the tests wait before a buffer changes streams, or leave that to the `Comm`.
    unsafe { context.disable_event_tracking() };
    context
}

fn pair(context: &Arc<CudaContext>) -> Vec<Comm> {
    Comm::for_streams(
        &builder(),
        vec![context.new_stream().unwrap(), context.new_stream().unwrap()],
    )
    .unwrap()
}

/// Waits for the copy. Tests upload before any collective is pending, which could hold up the
/// driver.
fn upload<T: DeviceRepr>(stream: &Arc<CudaStream>, values: &[T]) -> CudaSlice<T> {
    let buffer = stream.clone_htod(values).unwrap();
    stream.synchronize().unwrap();
    buffer
}

fn capture(stream: &Arc<CudaStream>, enqueue: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    enqueue();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    graph.upload().unwrap();
    graph
}

fn download<T: DeviceRepr>(comm: &Comm, buffer: &CudaSlice<T>) -> Vec<T> {
    comm.synchronize().unwrap();
    let values = comm.stream().clone_dtoh(buffer).unwrap();
    comm.synchronize().unwrap();
    values
}

fn assert_refused<T: Debug>(outcome: Result<T, NcclError>, cause: &str) {
    crate::failures::bad_input::assert_refused(outcome.map_err(|error| error.0), cause);
}
