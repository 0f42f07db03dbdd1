//! What the library with NCCL's C interface needs beyond the public API. It changes without notice.
#![expect(missing_debug_implementations, reason = "it is not public API")]

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use super::environment::{MULTI_NODE, parse, switch};
use super::grouped::{self, On, Origin, SharedRank};
use super::raw::{self, DataType, Message};
use crate::backend::{CallOrder, Imported};
use crate::collective::{Broadcast, Call};
use crate::runtime::{Allocation, Region};
use crate::{Communicator, CommunicatorBuilder, Device, Error, Id, Job, Link, Queue, Result};

/// A rank each of whose calls names its stream by a handle.
pub struct Rank {
    shared: Arc<SharedRank>,
    /// It has a stream of its own for the set-up, and is redirected during each call.
    queue: Queue,
    broadcasts: Arc<RootBroadcasts>,
}

/// The latest run of broadcasts in place from this rank, which give it no result.
struct RootBroadcasts {
    /// Stands behind the calls before those.
    start: Box<dyn CallOrder>,
    /// The rank's count of calls after the last, or 0.
    end: AtomicU64,
}

/// Device memory that belongs to no stream.
pub struct Memory(Box<dyn Imported>);

impl Rank {
    /// It is yet to be [given](Self::resolve) a communicator on its [queue](Self::queue).
    pub fn new(device: &Device) -> Result<Self> {
        let queue = Queue::over(device, Arc::clone(device.gpu()).create_redirectable_stream()?);
        let start = queue.stream().call_order()?.expect("it counts as lent");
        let broadcasts = Arc::new(RootBroadcasts { start, end: 0.into() });
        Ok(Self { shared: SharedRank::pending(Origin::CInterface), queue, broadcasts })
    }

    /// Only for making its communicator.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn resolve(&self, outcome: Result<Communicator>) {
        self.shared.resolve(outcome);
    }

    pub fn rank_and_world(&self) -> Result<(usize, usize)> {
        Ok(self.shared.joined()?.rank_and_world)
    }

    /// Makes a collective, now or at the end of this thread's group.
    ///
    /// # Safety
    /// `stream` is a stream of the rank's GPU until then.
    #[inline]
    pub unsafe fn call(
        &self,
        stream: usize,
        call: impl FnOnce(&mut Communicator) -> Result<()> + 'static,
    ) -> Result<()> {
        self.shared.call(On::Stream(stream), call)
    }

    /// # Safety
    /// As for [`call`](Self::call) and [`raw::group`].
    pub unsafe fn message(&self, stream: usize, message: Message) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe { self.shared.message(On::Stream(stream), message) }
    }

    /// [`raw::broadcast`], except that a failure leaves the root's buffer alone if it works in place.
    ///
    /// # Safety
    /// As for [`call`](Self::call), and as there.
    pub unsafe fn broadcast(
        &self,
        stream: usize,
        (input, output): (u64, u64),
        len: usize,
        data_type: DataType,
        root: usize,
    ) -> Result<()> {
        let broadcasts = Arc::clone(&self.broadcasts);
        // SAFETY: the caller has the same duties.
        self.shared.call(On::Stream(stream), move |comm| unsafe {
            if comm.rank() != root || input != output || comm.queue().stream().is_capturing() {
                return raw::broadcast(comm, input, output, len, data_type, root);
            }
            let calls = |comm: &Communicator| comm.rank.member.workspace().activity.lock().calls;
            if calls(comm) != broadcasts.end.load(Relaxed) {
                // An empty group puts the stream behind the earlier calls.
                raw::group(comm, &[])?;
                broadcasts.start.end(comm.queue().stream(), &|| Arc::new(()))?;
            }
            let buffer = Region::foreign(comm.queue(), "output", output, len, data_type)?;
            comm.submit(&Call {
                keeps_output: true,
                ..Call::new(&Broadcast { root }, buffer, buffer, data_type)
            })?;
            broadcasts.end.store(calls(comm), Relaxed);
            Ok(())
        })
    }

    /// Whether every call that has yet to end is such a broadcast. A call that fails does not end before
    /// its trap or an abort, so no result of this rank's is missing then.
    pub fn only_broadcasts_remain(&self) -> bool {
        self.shared.joined().is_ok_and(|joined| {
            let is_last = joined.activity.lock().calls == self.broadcasts.end.load(Relaxed);
            is_last
                && !joined.activity.order.iter().any(|order| order.has_graphs())
                && self.broadcasts.start.is_idle()
        })
    }

    /// Waits for all ranks. The new rank is on the queue of `part`.
    pub fn split(
        &self,
        colour: Option<u32>,
        key: i32,
        settings: &CommunicatorBuilder,
        part: &Self,
    ) -> Result<Option<Communicator>> {
        self.shared.call_now(On::Queue(&self.queue), |comm| {
            comm.split_with(colour, key, settings, &part.queue)
        })
    }

    /// The failure of its join or of a call. It takes no lock and calls no driver.
    pub fn check(&self) -> Result<()> {
        self.shared.joined()?.status.check()
    }

    /// Whether its calls have ended. It never waits, and fails if the CUDA context has.
    pub fn is_idle(&self) -> Result<bool> {
        let order = self.shared.joined().ok().and_then(|joined| joined.activity.order.as_ref());
        order.map_or(Ok(true), |order| order.query())
    }

    /// See [`crate::AbortHandle::abort`].
    pub fn abort(&self) {
        self.shared.joined().iter().for_each(|joined| joined.status.abort());
    }
}

impl Memory {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let queue = Queue::new(device)?;
        // It refuses sizes that cannot be rounded up.
        Allocation::exported_bytes::<u8>(&queue, bytes)?;
        let bytes = bytes.next_multiple_of(256);
        let (file, _) = queue.stream().export(Link::Peer, bytes)?;
        queue.stream().import(Link::Peer, file.as_fd(), bytes).map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0.address()
    }
}

/// As [`CommunicatorBuilder::max_blocks`], if each rank has a GPU of its own.
pub fn with_max_blocks_apart(builder: CommunicatorBuilder, blocks: usize) -> CommunicatorBuilder {
    builder.max_blocks_apart(blocks)
}

/// Opens this thread's outermost group.
pub fn start_group() {
    grouped::start(None);
}

/// Makes its calls.
pub fn end_group() -> Result<()> {
    grouped::end(None)
}

/// Forgets them.
pub fn discard_group() {
    grouped::discard();
}

/// The ordinal of the GPU that CUDA's runtime would use on this thread.
#[cfg(feature = "cuda")]
pub fn current_ordinal() -> Result<usize> {
    crate::backend::cuda::current_ordinal()
}

/// What names the queue's stream in a call.
pub fn stream_handle(queue: &Queue) -> usize {
    queue.stream().raw_handle()
}

pub fn launcher_spans_machines() -> bool {
    Job::spans_machines(&|name| std::env::var(name).ok())
}

/// Checks an id for a rank on `device`, and says whether it is for several machines.
pub fn is_for_machines(id: &Id, device: &Device) -> Result<bool> {
    Ok(id.network_id(device.is_emulated())?.is_some())
}

pub fn no_nccl(reason: String) -> Error {
    Error::NoNccl { reason }
}

pub const fn bytes_of(data_type: DataType) -> usize {
    data_type.bytes()
}
