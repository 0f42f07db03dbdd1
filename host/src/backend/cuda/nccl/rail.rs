//! NCCL between machines. Its communicators do not block, so that every wait has our deadline.

use std::ffi::c_void;
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rankfold_kernels::reduce_op::ReduceOp;

use super::{Config, Nccl, failure};
use crate::backend::cuda::bindings::CUstream_st;
use crate::backend::cuda::driver::Handle;
use crate::backend::cuda::gpu::CudaGpu;
use crate::backend::cuda::stream::CudaStream;
use crate::backend::network::{NcclFailure, Network, Rail, Step, StepKind, UniqueId};
use crate::backend::{KeepAlive, Stream};
use crate::{Error, Result};

const IN_PROGRESS: i32 = 7;

struct NcclRail {
    nccl: Nccl,
    comm: Handle<c_void>,
    gpu: Arc<CudaGpu>,
    stream: Handle<CUstream_st>,
    _stream_owner: KeepAlive,
}

impl Nccl {
    pub(crate) fn load_for_rails(path: Option<&Path>, stream: &dyn Stream) -> Result<Self> {
        // It overrides our setting, and a dead peer could then block a call for ever.
        const BLOCKING: &str = "NCCL_COMM_BLOCKING";
        if let Some(value) =
            std::env::var_os(BLOCKING).filter(|value| !value.is_empty() && value != "0")
        {
            return Err(Error::invalid(BLOCKING, value.display(), "0 or unset"));
        }
        let nccl = Self::load(path)?;
        CudaStream::of(stream)?;
        // NCCL launches from threads of its own.
        if stream.is_per_thread() {
            let expected = "another, on several machines";
            return Err(Error::invalid("stream", "the per-thread default", expected));
        }
        Ok(nccl)
    }
}

impl Network for Nccl {
    fn unique_id(&self) -> Result<UniqueId> {
        self.new_id()
    }

    fn connect(
        &self,
        stream: &dyn Stream,
        owner: KeepAlive,
        id: UniqueId,
        (rank, world): (usize, usize),
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn Rail>> {
        let mut config = Config { blocking: 0, ..Config::default() };
        let CudaStream { gpu, handle: stream, .. } = CudaStream::of(stream)?;
        let (mut comm, _bound) = (ptr::null_mut(), gpu.bind());
        // SAFETY: the pointers are to locals, which it reads or writes before it returns.
        let code = unsafe {
            (self.ncclCommInitRankConfig)(
                &raw mut comm,
                world as i32,
                id,
                rank as i32,
                &raw mut config,
            )
        };
        let rail = Box::new(NcclRail {
            nccl: *self,
            comm: Handle(comm),
            gpu: Arc::clone(gpu),
            stream: Handle(stream.0),
            _stream_owner: owner,
        });
        let Err(cause) = rail.settle(code, gives_up) else { return Ok(rail) };
        if !comm.is_null() {
            // It can take as long as NCCL's own attempts to connect.
            drop(std::thread::Builder::new().spawn(|| rail.abort()));
        }
        Err(match cause {
            NcclFailure::GaveUp => {
                failure("ncclCommInitRankConfig", "the other machines did not answer in time")
            }
            NcclFailure::Code(code) => self.error("ncclCommInitRankConfig", code),
        })
    }
}

impl Rail for NcclRail {
    unsafe fn enqueue(
        &mut self,
        steps: &[Step],
        gives_up: &dyn Fn() -> bool,
    ) -> Result<(), NcclFailure> {
        let (nccl, comm, stream, _bound) = (self.nccl, self.comm.0, self.stream.0, self.gpu.bind());
        // SAFETY: the communicator is live, and the caller vouches for the memory.
        let code = unsafe {
            let mut codes = vec![(nccl.ncclGroupStart)()];
            codes.extend(steps.iter().map(|&Step { kind, input, output, len, data_type }| {
                let (call, op_or_root) = match kind {
                    StepKind::AllReduce(op) => (nccl.ncclAllReduce, op_code(op)),
                    StepKind::ReduceScatter(op) => (nccl.ncclReduceScatter, op_code(op)),
                    StepKind::Broadcast { root } => (nccl.ncclBroadcast, root as i32),
                };
                call(input, output, len, data_type, op_or_root, comm, stream)
            }));
            codes.push((nccl.ncclGroupEnd)());
            codes.into_iter().find(|code| ![0, IN_PROGRESS].contains(code))
        };
        self.settle(code.unwrap_or(IN_PROGRESS), gives_up)
    }

    fn async_error(&self) -> Option<NcclFailure> {
        Some(self.state()).filter(|code| ![0, IN_PROGRESS].contains(code)).map(NcclFailure::Code)
    }

    fn close(self: Box<Self>, gives_up: &dyn Fn() -> bool) {
        let _bound = self.gpu.bind();
        // SAFETY: the communicator is live, and is not used after its end.
        unsafe {
            if self.settle((self.nccl.ncclCommFinalize)(self.comm.0), gives_up).is_ok() {
                (self.nccl.ncclCommDestroy)(self.comm.0);
            } else {
                self.abort();
            }
        }
    }

    fn abort(self: Box<Self>) {
        let _bound = self.gpu.bind();
        // SAFETY: the communicator is live, and is not used again.
        unsafe { (self.nccl.ncclCommAbort)(self.comm.0) };
    }
}

impl NcclRail {
    /// Waits for the call that returned `code`.
    fn settle(&self, mut code: i32, gives_up: impl Fn() -> bool) -> Result<(), NcclFailure> {
        let mut pause = Duration::ZERO;
        while code == IN_PROGRESS {
            if gives_up() {
                return Err(NcclFailure::GaveUp);
            }
            // A launch takes microseconds, and making a connection a second.
            match pause {
                short if short < Duration::from_micros(500) => std::thread::yield_now(),
                long => std::thread::sleep(long),
            }
            (code, pause) =
                (self.state(), (pause + Duration::from_micros(1)).min(Duration::from_millis(1)));
        }
        if code == 0 { Ok(()) } else { Err(NcclFailure::Code(code)) }
    }

    fn state(&self) -> i32 {
        let mut state = 0;
        // SAFETY: the communicator is live, and the pointer is to a local.
        match unsafe { (self.nccl.ncclCommGetAsyncError)(self.comm.0, &raw mut state) } {
            0 => state,
            code => code,
        }
    }
}

fn op_code(op: ReduceOp) -> i32 {
    match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Average => 4,
    }
}
