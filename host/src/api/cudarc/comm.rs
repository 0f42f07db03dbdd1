//! Making a rank on a cudarc stream, sharing it among threads, and ending it.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use super::siblings::Siblings;
use super::stream::Stream;
use super::{Id, NcclError, NcclStatus};
use crate::api::grouped::{self, On, Origin, SharedRank};
use crate::{Communicator, CommunicatorBuilder, Error, Job, Queue, Result, lock};

/// A [`Communicator`] on a cudarc stream of a primary context. Threads can share it, and their
/// calls run in the order in which they are made, even on the per-thread default stream.
///
/// A call takes slices and views of the stream's context, and keeps to cudarc's event tracking. As
/// in NCCL, one buffer sets the length, and the other may be longer. A shorter one is refused.
///
/// A call that fails, because a peer stays away, dies or makes another call, fills its outputs with
/// NaN. It then prints the cause and traps, so that cudarc's own waits and copies fail. A program
/// that polls [`check`](Self::check) can [turn the trap off](CommunicatorBuilder::trap_on_failure).
///
/// cudarc tracks a whole allocation, and only its latest read. So ranks that share a GPU need
/// separate allocations for what they write. Like cudarc, this trusts a buffer's `DevicePtr`.
///
/// Dropping it lets pending calls finish.
///
/// # Graphs
/// Calls can be captured, and their graph launched on any stream: it keeps its order with this
/// rank's other calls. The graph holds the group's memory until it is destroyed.
///
/// As with all of cudarc's graphs, the buffers must outlive the graph. No other thread may begin
/// and end a capture of the stream during a call.
pub struct Comm {
    pub(super) stream: Stream,
    pub(super) shared: Arc<SharedRank>,
    siblings: Arc<Siblings>,
    rank: usize,
    world_size: usize,
}

impl Comm {
    /// Makes a group with one rank on each of `streams`, with the default settings.
    ///
    /// Ranks may share a GPU, if at most one of them is on a default stream.
    pub fn from_devices(streams: Vec<Arc<CudaStream>>) -> Result<Vec<Self>, NcclError> {
        Self::for_streams(&Communicator::builder(), streams)
    }

    /// Makes one rank with the default settings. The others make the same call, each in a process
    /// or thread of its own, on this machine unless the [id](Id::new) is for several. It waits for all of them, or leaves that to the end of
    /// an open [group](super::group_start), in which one thread can make several.
    pub fn from_rank(
        stream: Arc<CudaStream>,
        rank: usize,
        world_size: usize,
        id: Id,
    ) -> Result<Self, NcclError> {
        Self::join(&Communicator::builder(), stream, rank, world_size, id)
    }

    /// [`from_devices`](Self::from_devices) with the settings of `builder`.
    pub fn for_streams(
        builder: &CommunicatorBuilder,
        streams: Vec<Arc<CudaStream>>,
    ) -> Result<Vec<Self>, NcclError> {
        let streams = streams.into_iter().map(Stream::new).collect::<Result<Vec<_>>>()?;
        let siblings = Arc::<Siblings>::default();
        streams
            .iter()
            .enumerate()
            .try_for_each(|(rank, stream)| siblings.add(rank, &stream.theirs))?;
        let queues: Vec<_> = streams.iter().map(|stream| stream.queue.clone()).collect();
        let ranks = streams.into_iter().zip(builder.for_queues(&queues)?);
        Ok(ranks.map(|(stream, comm)| Self::new(stream, comm, Some(&siblings))).collect())
    }

    /// [`from_rank`](Self::from_rank) with the settings of `builder`.
    pub fn join(
        builder: &CommunicatorBuilder,
        stream: Arc<CudaStream>,
        rank: usize,
        world_size: usize,
        id: Id,
    ) -> Result<Self, NcclError> {
        let (stream, builder) = (Stream::new(stream)?, builder.clone());
        let (queue, siblings) = (stream.queue.clone(), Siblings::of_join(id.into()));
        siblings.add(rank, &stream.theirs)?;
        let shared = SharedRank::join(move || builder.join(&queue, rank, world_size, &id.into()))?;
        Ok(Self { stream, shared, siblings, rank, world_size })
    }

    /// [`CommunicatorBuilder::join_job`], for a process of `torchrun`, `mpirun` or `srun`.
    pub fn join_job(
        builder: &CommunicatorBuilder,
        stream: Arc<CudaStream>,
        job: &Job,
    ) -> Result<Self, NcclError> {
        Self::joined(stream, |queue| builder.join_job(queue, job))
    }

    /// [`CommunicatorBuilder::join_through`], for ranks that have a channel of their own.
    pub fn join_through<E: Display>(
        builder: &CommunicatorBuilder,
        stream: Arc<CudaStream>,
        rank: usize,
        world_size: usize,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>,
    ) -> Result<Self, NcclError> {
        Self::joined(stream, |queue| builder.join_through(queue, rank, world_size, all_gather))
    }

    /// The same rank, for calls on another `stream` of its context. The calls of both run in the order
    /// in which they are made. Keep it for as long as you use that stream.
    pub fn on(&self, stream: Arc<CudaStream>) -> Result<Self, NcclError> {
        let stream = Stream::new(stream)?;
        self.siblings.add(self.rank, &stream.theirs)?;
        // The streams of earlier handles are kept until they have been seen idle.
        stream.queue.device().retired().sweep();
        self.shared.call_now(On::Queue(&stream.queue), |_| Ok(()))?;
        Ok(Self { stream, ..self.handle() })
    }

    /// [`Communicator::split`], outside any group. The new rank is on the same stream.
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Self>, NcclError> {
        if grouped::is_open() {
            return Err(Error::invalid(
                "split",
                "in a group",
                "outside one; one thread splits several ranks with `split_all`",
            )
            .into());
        }
        let part =
            self.shared.call_now(On::Queue(&self.stream.queue), |comm| comm.split(colour, key))?;
        Ok(part.map(|comm| Self::new(self.stream.clone(), comm, None)))
    }

    /// [`Communicator::split_all`], for the ranks of one [`from_devices`](Self::from_devices).
    pub fn split_all(
        ranks: &[Self],
        choices: &[(Option<u32>, i32)],
    ) -> Result<Vec<Option<Self>>, NcclError> {
        let mut locked = Vec::new();
        for (place, comm) in ranks.iter().enumerate() {
            // That also gives all threads one order of locks.
            if comm.rank != place {
                return Err(Error::invalid(
                    "ranks",
                    format!("with rank {} in place {place}", comm.rank),
                    "in rank order",
                )
                .into());
            }
            locked.push_mut(lock(&comm.shared.joined()?.comm)).set_queue(&comm.stream.queue)?;
        }
        let parts =
            Communicator::split_each(&Vec::from_iter(locked.iter().map(|comm| &**comm)), choices)?;
        let (mut by_colour, mut made) = (HashMap::<_, Arc<Siblings>>::new(), Vec::new());
        for ((whole, part), (colour, _)) in ranks.iter().zip(parts).zip(choices) {
            let siblings = by_colour.entry(colour).or_default();
            part.iter().try_for_each(|part| siblings.add(part.rank(), &whole.stream.theirs))?;
            made.push(part.map(|part| Self::new(whole.stream.clone(), part, Some(siblings))));
        }
        Ok(made)
    }

    /// The stream that its calls run on.
    pub fn stream(&self) -> Arc<CudaStream> {
        Arc::clone(&self.stream.theirs)
    }

    /// That stream as a queue, for [training](crate::train::OnComm) and rankfold's other work on one GPU. It is not the
    /// per-thread default stream, whose threads would not keep one order. Capture it with cudarc, and keep all that
    /// the graph uses.
    pub fn queue(&self) -> Result<&Queue> {
        if self.stream.queue.stream().is_per_thread() {
            return Err(Error::invalid(
                "stream",
                "the per-thread default",
                "another, to serve as a queue",
            ));
        }
        Ok(&self.stream.queue)
    }

    /// The context of that stream.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.theirs.context()
    }

    /// The ordinal of its GPU.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Waits for the stream, and for this rank's calls from every thread and graph. Then it
    /// [checks](Self::check).
    pub fn synchronize(&self) -> Result<(), NcclError> {
        let drained = self.stream.queue.drain().and(self.shared.joined()?.activity.drain());
        // After a trap, the status says more than the driver does.
        self.check()?;
        Ok(drained?)
    }

    /// Fails if this rank has given up, as on a timeout. It never waits and calls no driver, so it
    /// speaks only for the calls that have ended.
    pub fn check(&self) -> Result<(), NcclError> {
        Ok(self.shared.joined()?.status.check()?)
    }

    /// See [`AbortHandle::abort`](crate::AbortHandle::abort). It works while another thread is in a call or a wait.
    pub fn abort(&self) {
        if let Ok(joined) = self.shared.joined() {
            joined.status.abort();
        }
    }

    /// Makes a collective call, while no other thread does.
    #[inline]
    pub(super) fn enqueue(
        &self,
        call: impl FnOnce(&mut Communicator) -> Result<()> + 'static,
    ) -> Result<NcclStatus, NcclError> {
        Ok(self.shared.call(On::Queue(&self.stream.queue), call).map(|()| NcclStatus::Success)?)
    }

    /// Makes `calls` at once, while no other thread does.
    pub(crate) fn with_communicator<T>(
        &self,
        calls: impl FnOnce(&mut Communicator) -> Result<T>,
    ) -> Result<T> {
        if grouped::is_open() {
            return Err(Error::invalid("the exchange", "in a group", "outside one"));
        }
        self.shared.call_now(On::Queue(self.queue()?), calls)
    }

    /// The same rank on the same stream.
    pub(crate) fn handle(&self) -> Self {
        let (stream, shared, siblings) =
            (self.stream.clone(), Arc::clone(&self.shared), Arc::clone(&self.siblings));
        Self { stream, shared, siblings, ..*self }
    }

    fn joined(
        stream: Arc<CudaStream>,
        join: impl FnOnce(&Queue) -> Result<Communicator>,
    ) -> Result<Self, NcclError> {
        let stream = Stream::new(stream)?;
        let comm = join(&stream.queue)?;
        Ok(Self::new(stream, comm, None))
    }

    fn new(stream: Stream, comm: Communicator, siblings: Option<&Arc<Siblings>>) -> Self {
        let (rank, world_size) = (comm.rank(), comm.world_size());
        Self {
            stream,
            shared: SharedRank::new(comm, siblings.map_or(Origin::Alone, |_| Origin::WithSiblings)),
            siblings: siblings.cloned().unwrap_or_default(),
            rank,
            world_size,
        }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank)
            .field("world_size", &self.world_size)
            .field("stream", &self.stream.theirs)
            .finish_non_exhaustive()
    }
}
