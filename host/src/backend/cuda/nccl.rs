//! NCCL, loaded at run time. Its communicators do not block, so that every wait has our deadline.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rankfold_kernels::reduce_op::ReduceOp;

use super::bindings::{CUstream, CUstream_st};
use super::driver::Handle;
use super::gpu::CudaGpu;
use super::stream::CudaStream;
use crate::backend::network::{NcclFailure, Network, Rail, Step, StepKind, UniqueId};
use crate::backend::{KeepAlive, Stream};
use crate::{Error, Result};

/// `ncclComm_t`.
type Comm = *mut c_void;

/// Older releases tie a call that does not block to its thread, or block in it all the same.
const OLDEST_VERSION: i32 = 22_700;
/// The release whose configuration is the one below.
const CONFIG_VERSION: i32 = 22_600;
const IN_PROGRESS: i32 = 7;

/// `ncclConfig_t`. Later versions go by its size.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: i32,
    blocking: i32,
    block_counts: [i32; 3],
    network: *const c_char,
    split_share: i32,
    traffic_class: i32,
}

macro_rules! entry_points {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        /// A library that is never unloaded, because it starts threads.
        #[derive(Clone, Copy)]
        #[expect(non_snake_case, reason = "NCCL's own names")]
        pub(crate) struct Nccl {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Nccl {
            fn resolve(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is the one in `nccl.h`.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name))? },)* })
            }
        }
    };
}

entry_points! {
    ncclGetVersion(*mut i32) -> i32;
    ncclGetErrorString(i32) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> i32;
    ncclCommInitRankConfig(*mut Comm, i32, UniqueId, i32, *mut Config) -> i32;
    ncclCommGetAsyncError(Comm, *mut i32) -> i32;
    ncclCommFinalize(Comm) -> i32;
    ncclCommDestroy(Comm) -> i32;
    ncclCommAbort(Comm) -> i32;
    ncclGroupStart() -> i32;
    ncclGroupEnd() -> i32;
    ncclAllReduce(u64, u64, usize, i32, i32, Comm, CUstream) -> i32;
    ncclReduceScatter(u64, u64, usize, i32, i32, Comm, CUstream) -> i32;
    ncclBroadcast(u64, u64, usize, i32, i32, Comm, CUstream) -> i32;
}

struct NcclRail {
    nccl: Nccl,
    comm: Handle<c_void>,
    gpu: Arc<CudaGpu>,
    stream: Handle<CUstream_st>,
    _stream_owner: KeepAlive,
}

impl Nccl {
    pub fn load(path: Option<&Path>, stream: &dyn Stream) -> Result<Self> {
        // It overrides our setting, and a dead peer could then block a call for ever.
        const BLOCKING: &str = "NCCL_COMM_BLOCKING";
        if let Some(value) =
            std::env::var_os(BLOCKING).filter(|value| !value.is_empty() && value != "0")
        {
            return Err(Error::invalid(BLOCKING, value.display(), "0 or unset"));
        }
        let path = path.unwrap_or(Path::new("libnccl.so.2"));
        let missing = |error: libloading::Error| {
            let detail =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::NoNccl { reason: format!("{} cannot be used: {detail}", path.display()) }
        };
        // SAFETY: the caller names NCCL, whose initialisers have no conditions.
        let library = unsafe { libloading::Library::new(path) }.map_err(missing)?;
        let (nccl, mut version) =
            (Self::resolve(Box::leak(Box::new(library))).map_err(missing)?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { (nccl.ncclGetVersion)(&raw mut version) };
        if version < OLDEST_VERSION {
            return Err(Error::NoNccl {
                reason: format!("{} is version {version}", path.display()),
            });
        }
        CudaStream::of(stream)?;
        // NCCL launches from threads of its own.
        if stream.is_per_thread() {
            let expected = "another, on several machines";
            return Err(Error::invalid("stream", "the per-thread default", expected));
        }
        Ok(nccl)
    }

    fn error(self, call: &'static str, failure: NcclFailure) -> Error {
        let cause = match failure {
            NcclFailure::GaveUp => "the other machines did not answer in time".into(),
            NcclFailure::Code(code) => {
                // SAFETY: it gives a static C string for any code.
                unsafe { CStr::from_ptr((self.ncclGetErrorString)(code)) }.to_string_lossy()
            }
        };
        Error::Driver { call, cause: format!("{cause} (NCCL_DEBUG=WARN says more)") }
    }
}

impl Network for Nccl {
    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a local.
        match unsafe { (self.ncclGetUniqueId)(&raw mut id) } {
            0 => Ok(id),
            code => Err(self.error("ncclGetUniqueId", NcclFailure::Code(code))),
        }
    }

    fn connect(
        &self,
        stream: &dyn Stream,
        owner: KeepAlive,
        id: UniqueId,
        (rank, world): (usize, usize),
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn Rail>> {
        const UNSET: i32 = i32::MIN;
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xCAFE_BEEF,
            version: CONFIG_VERSION,
            blocking: 0,
            block_counts: [UNSET; 3],
            network: ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
        };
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
        let Err(failure) = rail.settle(code, gives_up) else { return Ok(rail) };
        if !comm.is_null() {
            // It can take as long as NCCL's own attempts to connect.
            drop(std::thread::Builder::new().spawn(|| rail.abort()));
        }
        Err(self.error("ncclCommInitRankConfig", failure))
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
