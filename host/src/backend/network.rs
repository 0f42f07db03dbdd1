//! What groups on several machines need from the library that carries data between those.

use std::path::Path;

use rankfold_kernels::number::NumberType;
use rankfold_kernels::reduce_op::ReduceOp;

use super::emulated_network::EmulatedNetwork;
use super::{Info, Stream};
use crate::Result;

/// `ncclUniqueId`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// One of NCCL's calls. The fields are its arguments.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub kind: StepKind,
    pub input: u64,
    pub output: u64,
    /// Of one part, if a buffer has several.
    pub len: usize,
    /// An `ncclDataType_t`, which is `number`.
    #[cfg_attr(not(feature = "nccl"), expect(dead_code, reason = "only NCCL reads it"))]
    pub data_type: i32,
    pub number: NumberType,
}

#[derive(Clone, Copy)]
pub(crate) enum StepKind {
    AllReduce(Operator),
    ReduceScatter(Operator),
    Reduce(Operator, usize),
    AllGather,
    Broadcast(usize),
    Send(usize),
    Recv(usize),
}

#[derive(Clone, Copy)]
pub(crate) enum Operator {
    Plain(ReduceOp),
    /// A pre-multiplied sum, with the bits of this rank's factor.
    Factor(u64),
    /// The same, with its device address.
    FactorAt(u64),
}

/// Why a call of NCCL's did not succeed.
#[derive(Clone, Copy)]
pub(crate) enum NcclFailure {
    GaveUp,
    Code(i32),
}

/// NCCL, loaded, or the emulator's stand-in.
pub(crate) trait Network {
    /// NCCL starts listening on the network, until the id's ranks have all come.
    fn unique_id(&self) -> Result<UniqueId>;
    /// Waits for the other ranks, until `gives_up`. The result is for the streams of that one's GPU.
    fn connect(
        &self,
        stream: &dyn Stream,
        id: UniqueId,
        rank_and_world: (usize, usize),
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn NetworkComm>>;
}

/// One rank of an NCCL communicator. It is leaked unless it is closed or aborted.
pub(crate) trait NetworkComm: Send {
    /// Begins to enqueue the steps as one group. That first connects to any peer that they are the first to
    /// use, which waits for the peer's own call.
    ///
    /// # Safety
    /// Their memory is live whenever they run, no call has failed, and the stream has passed
    /// [`check_stream`]. The next call is [`finish_enqueue`](Self::finish_enqueue) for the same stream, or
    /// an abort.
    unsafe fn begin_enqueue(
        &mut self,
        stream: &dyn Stream,
        steps: &[Step],
    ) -> Result<(), NcclFailure>;
    /// Waits until the steps are on the stream, unless it `gives_up` first.
    fn finish_enqueue(
        &mut self,
        stream: &dyn Stream,
        gives_up: &dyn Fn() -> bool,
    ) -> Result<(), NcclFailure>;
    /// An error that NCCL's own threads have met.
    fn async_error(&self) -> Option<NcclFailure>;
    /// Lets what is still on its way arrive, unless it `gives_up` first. No launch is pending.
    fn close(self: Box<Self>, gives_up: &dyn Fn() -> bool);
    /// Ends its pending launches at once. It returns only when no graph holds any, and may wait for the
    /// GPU's other kernels.
    fn abort(self: Box<Self>);
}

impl Step {
    /// One that copies `bytes`.
    pub fn of_bytes(kind: StepKind, input: u64, output: u64, bytes: usize) -> Self {
        Self { kind, input, output, len: bytes, data_type: 1, number: NumberType::U8 }
    }
}

/// The network for a GPU. Unless there is a `path`, the system's loader finds NCCL.
pub(crate) fn load(path: Option<&Path>, gpu: &Info) -> Result<Box<dyn Network>> {
    if gpu.machine != 0 { Ok(Box::new(EmulatedNetwork)) } else { load_nccl(path) }
}

pub(crate) fn load_nccl(path: Option<&Path>) -> Result<Box<dyn Network>> {
    #[cfg(feature = "nccl")]
    return Ok(Box::new(super::cuda::nccl::Nccl::load_as_network(path)?));
    #[cfg(not(feature = "nccl"))]
    {
        let _ = path;
        Err(crate::Error::NoNccl {
            reason: "this build of rankfold lacks its feature `nccl`".into(),
        })
    }
}

/// NCCL launches from threads of its own.
pub(crate) fn check_stream(stream: &dyn Stream) -> Result<()> {
    if stream.is_per_thread() {
        let expected = "another, on several machines";
        return Err(crate::Error::invalid("stream", "the per-thread default", expected));
    }
    Ok(())
}
