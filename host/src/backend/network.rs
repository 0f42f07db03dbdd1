//! What groups on several machines need from the library that carries data between those.

use std::path::Path;

use rankfold_kernels::reduce_op::ReduceOp;

use super::{KeepAlive, Stream};
use crate::Result;

/// `ncclUniqueId`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// One of NCCL's collectives. The fields are its arguments.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "nccl"), expect(dead_code, reason = "only NCCL reads them"))]
pub(crate) struct Step {
    pub kind: StepKind,
    pub input: u64,
    pub output: u64,
    pub len: usize,
    /// An `ncclDataType_t`.
    pub data_type: i32,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "nccl"), expect(dead_code, reason = "only NCCL reads them"))]
pub(crate) enum StepKind {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    Broadcast { root: usize },
}

/// Why a call of NCCL's did not succeed.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "nccl"), expect(dead_code, reason = "only NCCL makes them"))]
pub(crate) enum NcclFailure {
    GaveUp,
    Code(i32),
}

/// NCCL, loaded.
pub(crate) trait Network {
    /// This starts listening on the network, until the id's ranks have all come.
    fn unique_id(&self) -> Result<UniqueId>;
    /// Waits for the other ranks, until `gives_up`. `owner` keeps `stream` alive.
    fn connect(
        &self,
        stream: &dyn Stream,
        owner: KeepAlive,
        id: UniqueId,
        rank_and_world: (usize, usize),
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn Rail>>;
}

/// One rank of an NCCL communicator, on one stream. It is leaked unless it is closed or aborted.
pub(crate) trait Rail: Send {
    /// Enqueues the steps as one group, unless it `gives_up` first.
    ///
    /// # Safety
    /// Their memory is live whenever they run, and no call has failed.
    unsafe fn enqueue(
        &mut self,
        steps: &[Step],
        gives_up: &dyn Fn() -> bool,
    ) -> Result<(), NcclFailure>;
    /// An error that NCCL's own threads have met.
    fn async_error(&self) -> Option<NcclFailure>;
    /// Lets what is still on its way arrive, unless it `gives_up` first. No launch is pending.
    fn close(self: Box<Self>, gives_up: &dyn Fn() -> bool);
    /// Ends its pending launches at once. It returns only when no graph holds any.
    fn abort(self: Box<Self>);
}

/// Whether this build can load NCCL at all.
pub(crate) fn check_built_in() -> Result<()> {
    if cfg!(feature = "nccl") { Ok(()) } else { Err(not_built_in()) }
}

/// Loads NCCL, and checks that it can run on `stream`.
pub(crate) fn load(path: Option<&Path>, stream: &dyn Stream) -> Result<Box<dyn Network>> {
    #[cfg(feature = "nccl")]
    return Ok(Box::new(super::cuda::nccl::Nccl::load_for_rails(path, stream)?));
    #[cfg(not(feature = "nccl"))]
    {
        let _ = (path, stream);
        Err(not_built_in())
    }
}

fn not_built_in() -> crate::Error {
    crate::Error::NoNccl { reason: "this build of rankfold lacks its feature `nccl`".into() }
}
