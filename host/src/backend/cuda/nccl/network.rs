//! NCCL between machines. Its communicators do not block, so that every wait has our deadline.

use std::ffi::c_void;
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rankfold_kernels::reduce_op::ReduceOp;

use super::{Config, Nccl, failure};
use crate::backend::Stream;
use crate::backend::cuda::driver::Handle;
use crate::backend::cuda::gpu::CudaGpu;
use crate::backend::cuda::stream::CudaStream;
use crate::backend::network::{
    NcclFailure, Network, NetworkComm, Operator, Step, StepKind, UniqueId,
};
use crate::{Error, Result};

const IN_PROGRESS: i32 = 7;

/// `ncclScalarResidence_t`.
const ON_DEVICE: i32 = 0;
const ON_HOST: i32 = 1;

struct NcclComm {
    nccl: Nccl,
    comm: Handle<c_void>,
    gpu: Arc<CudaGpu>,
    /// The operators of the steps that are being enqueued.
    made: Vec<i32>,
}

impl Nccl {
    pub(crate) fn load_as_network(path: Option<&Path>) -> Result<Self> {
        // It overrides our setting, and a dead peer could then block a call for ever.
        const BLOCKING: &str = "NCCL_COMM_BLOCKING";
        if let Some(value) =
            std::env::var_os(BLOCKING).filter(|value| !value.is_empty() && value != "0")
        {
            return Err(Error::invalid(BLOCKING, value.display(), "0 or unset"));
        }
        // It gives every id one address, and a group has several communicators.
        const COMM_ID: &str = "NCCL_COMM_ID";
        if let Some(value) = std::env::var_os(COMM_ID) {
            return Err(Error::invalid(COMM_ID, value.display(), "unset"));
        }
        let nccl = Self::load(path)?;
        if nccl.is_rankfold {
            return Err(Error::NoNccl {
                reason: "the libnccl.so.2 that was found is rankfold's own".into(),
            });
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
        id: UniqueId,
        (rank, world): (usize, usize),
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn NetworkComm>> {
        let mut config = Config { blocking: 0, ..Config::default() };
        let gpu = &CudaStream::of(stream)?.gpu;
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
        let joining = Box::new(NcclComm {
            nccl: *self,
            comm: Handle(comm),
            gpu: Arc::clone(gpu),
            made: Vec::new(),
        });
        let Err(cause) = joining.settle(code, gives_up) else { return Ok(joining) };
        if !comm.is_null() {
            // It can take as long as NCCL's own attempts to connect.
            drop(std::thread::Builder::new().spawn(|| joining.abort()));
        }
        Err(match cause {
            NcclFailure::GaveUp => {
                failure("ncclCommInitRankConfig", "the other machines did not answer in time")
            }
            NcclFailure::Code(code) => self.error("ncclCommInitRankConfig", code),
        })
    }
}

impl NetworkComm for NcclComm {
    unsafe fn begin_enqueue(
        &mut self,
        stream: &dyn Stream,
        steps: &[Step],
    ) -> Result<(), NcclFailure> {
        let stream = CudaStream::of(stream).expect("it is of the same GPU").handle();
        let (nccl, comm, _bound, mut made) = (self.nccl, self.comm.0, self.gpu.bind(), Vec::new());
        // SAFETY: the communicator is live, and the caller vouches for the memory.
        unsafe {
            let mut codes = vec![(nccl.ncclGroupStart)()];
            codes.extend(steps.iter().map(
                |&Step { kind, input, output, len, data_type, .. }| {
                    let mut op = |operator| self.op_code(operator, data_type, &mut made);
                    match kind {
                        StepKind::AllReduce(operator) => (nccl.ncclAllReduce)(
                            input,
                            output,
                            len,
                            data_type,
                            op(operator),
                            comm,
                            stream,
                        ),
                        StepKind::ReduceScatter(operator) => (nccl.ncclReduceScatter)(
                            input,
                            output,
                            len,
                            data_type,
                            op(operator),
                            comm,
                            stream,
                        ),
                        StepKind::Reduce(operator, root) => (nccl.ncclReduce)(
                            input,
                            output,
                            len,
                            data_type,
                            op(operator),
                            root as i32,
                            comm,
                            stream,
                        ),
                        StepKind::AllGather => {
                            (nccl.ncclAllGather)(input, output, len, data_type, comm, stream)
                        }
                        StepKind::Broadcast(root) => (nccl.ncclBroadcast)(
                            input,
                            output,
                            len,
                            data_type,
                            root as i32,
                            comm,
                            stream,
                        ),
                        StepKind::Send(peer) => {
                            (nccl.ncclSend)(input, len, data_type, peer as i32, comm, stream)
                        }
                        StepKind::Recv(peer) => {
                            (nccl.ncclRecv)(output, len, data_type, peer as i32, comm, stream)
                        }
                    }
                },
            ));
            codes.push((nccl.ncclGroupEnd)());
            self.made = made;
            let code = codes.into_iter().find(|code| ![0, IN_PROGRESS].contains(code));
            code.map_or(Ok(()), |code| Err(NcclFailure::Code(code)))
        }
    }

    fn finish_enqueue(
        &mut self,
        _: &dyn Stream,
        gives_up: &dyn Fn() -> bool,
    ) -> Result<(), NcclFailure> {
        let _bound = self.gpu.bind();
        self.settle(IN_PROGRESS, gives_up)?;
        for op in self.made.drain(..) {
            // SAFETY: the communicator is live, and has launched the steps that use the operator.
            unsafe { (self.nccl.ncclRedOpDestroy)(op, self.comm.0) };
        }
        Ok(())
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

impl NcclComm {
    /// Its `ncclRedOp_t`. One that had to be made is added to `made`, and one that could not be is a
    /// code that NCCL refuses.
    fn op_code(&self, operator: Operator, data_type: i32, made: &mut Vec<i32>) -> i32 {
        let mut op = -1;
        let mut bits;
        let (factor, residence) = match operator {
            Operator::Plain(ReduceOp::Sum) => return 0,
            Operator::Plain(ReduceOp::Product) => return 1,
            Operator::Plain(ReduceOp::Max) => return 2,
            Operator::Plain(ReduceOp::Min) => return 3,
            Operator::Plain(ReduceOp::Average) => return 4,
            Operator::Factor(given) => {
                bits = given;
                ((&raw mut bits).cast(), ON_HOST)
            }
            Operator::FactorAt(address) => {
                (ptr::without_provenance_mut(address as usize), ON_DEVICE)
            }
        };
        // SAFETY: the communicator is live, and it copies a factor on the host before it returns.
        let code = unsafe {
            (self.nccl.ncclRedOpCreatePreMulSum)(
                &raw mut op,
                factor,
                data_type,
                residence,
                self.comm.0,
            )
        };
        if code == 0 { *made.push_mut(op) } else { -1 }
    }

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
