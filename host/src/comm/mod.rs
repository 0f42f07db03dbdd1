//! The communicator: one rank's handle to a group, from its set-up to each call.

mod abort;
mod builder;
mod connect;
mod create;
mod inter_node;
mod multicast;
mod probe;
mod split;
mod submit;
mod workspaces;

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use abort::AbortHandle;
pub use builder::CommunicatorBuilder;
use bytemuck::Pod;

use crate::backend::network;
use crate::collective::{Rank, norm};
use crate::log::log;
use crate::plan::{Placement, shared_gpu};
use crate::runtime::Status;
use crate::transport::Member;
use crate::{Buffer, Device, Error, Link, Queue, Result};

const RESET_PURPOSE: &str = "to be reset: drop it and join again";

/// One rank of a group, of 1 to 64 on each machine. It can be moved to a thread of its own.
///
/// Every rank makes the same collective calls in the same order, with the same lengths, types and
/// options. A call enqueues its work on the rank's [queue](Self::queue) and returns, without
/// allocating or waiting for a peer. So one thread can drive all ranks, as long as it keeps none
/// more than a few hundred calls ahead, which would fill the driver's launch queue.
///
/// Ranks whose calls differ all get [`Error::Mismatch`]. An empty call counts like any other.
///
/// Two groups with one rank on each GPU can have calls in flight at once. More groups, or groups
/// whose ranks share a GPU, can keep each other from becoming resident with large messages.
///
/// A rank that waits longer than the [timeout](CommunicatorBuilder::timeout) for another gives up.
/// A call that fails in either way fills its outputs with all-ones bytes, which is NaN in every
/// float type, and so does each call behind it. The queue's waits and the rank's later calls then
/// give the error until the group is [reset](Self::reset). On a stream of your own, the call also
/// [traps](CommunicatorBuilder::trap_on_failure).
///
/// Dropping can wait only in a group that was [joined](CommunicatorBuilder::join) or is over
/// [host memory](CommunicatorBuilder::link). The group's
/// memory is freed once every rank is dropped and each rank's queue has been seen idle, at that
/// drop or at a later wait or allocation on its device.
///
/// A group on [several machines](CommunicatorBuilder::join_through) has stricter rules.
pub struct Communicator {
    pub(crate) rank: Rank,
    open: Arc<Open>,
    settings: CommunicatorBuilder,
    /// One thread may then drive several ranks, so none can wait for another to register a buffer.
    has_joined_threads: bool,
    fallback: Option<Error>,
}

/// Lives while the rank can make calls through rankfold: by its communicator, or by a
/// [`Graph`](crate::Graph).
struct Open(Arc<Status>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Tells one communicator from all others, without keeping it alive.
pub(crate) struct Identity(Weak<Member>);

impl Identity {
    pub fn is(&self, comm: &Communicator) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&comm.rank.member)
    }

    /// How often it has been reset, if it is still there.
    pub fn resets(&self) -> Option<u64> {
        self.0.upgrade().map(|member| member.workspace().status.resets())
    }
}

impl Communicator {
    /// Makes a group with the default settings: see [`CommunicatorBuilder::for_devices`].
    pub fn for_devices(devices: &[Device]) -> Result<Vec<Self>> {
        Self::builder().for_devices(devices)
    }

    /// The default settings.
    pub fn builder() -> CommunicatorBuilder {
        CommunicatorBuilder::default()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank.number()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.rank.world_size()
    }

    /// The link that set-up chose, or [was told to take](CommunicatorBuilder::link).
    pub fn link(&self) -> Link {
        self.rank.topology.link
    }

    /// Whether small calls go by multicast, because that was
    /// [asked for](CommunicatorBuilder::multicast) and works, or a mapping has it.
    pub fn has_multicast(&self) -> bool {
        !self.rank.device_comm.multicast.is_null()
    }

    /// Why set-up fell back from peer memory to host memory, or else from multicast, if it did.
    pub fn fallback_cause(&self) -> Option<&Error> {
        self.fallback.as_ref()
    }

    /// The queue that this rank's next call runs on, and that their buffers must belong to.
    pub fn queue(&self) -> &Queue {
        self.rank.queue()
    }

    /// Moves this rank's later calls to another queue of its GPU. Each still runs after all earlier
    /// ones, whichever queues those were on. Ranks need not move together.
    ///
    /// A rank on a queue of rankfold's own moves only to others of that kind. There, its first call
    /// after a move also waits for whatever else the last queue holds by then.
    ///
    /// ```
    /// use rankfold::{Communicator, Device, Op, Queue};
    ///
    /// let mut comm = Communicator::for_devices(&[Device::auto()?])?.remove(0);
    /// let other = Queue::new(comm.queue().device())?;
    /// let mut values = other.upload(&[1.0f32])?;
    /// comm.set_queue(&other)?;
    /// comm.all_reduce_in_place(&mut values, Op::Sum)?;
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn set_queue(&mut self, queue: &Queue) -> Result<()> {
        if queue == self.queue() {
            return Ok(());
        }
        if self.rank.inter_node().is_some() {
            network::check_stream(queue.stream())?;
        }
        self.check_companion("queue", queue)?;
        if queue.stream().is_lent() && self.rank.member.workspace().activity.order.is_none() {
            let expected = "one of rankfold's own, as the rank was made on";
            return Err(Error::invalid("queue", "over a stream of yours", expected));
        }
        norm::load_alone(queue, self.rank.placement.ranks_per_gpu, self.settings.dependent_launch)?;
        self.report_to(queue)?;
        self.rank.queue = queue.clone();
        Ok(())
    }

    /// Makes a buffer of `len` zeros that all peers have mapped. An all-reduce can then read its
    /// input, and write its output, without going through the workspace: see
    /// [`Algorithm::Pull`](crate::Algorithm::Pull).
    ///
    /// In one call, the ranks must agree on which buffers are registered, on whether they work in
    /// place, and on whether their views start and end on 16 bytes. Where peers cannot map a
    /// buffer, which is over host memory, with multicast, over a [`Mapping`](crate::Mapping) and across
    /// machines, this gives an ordinary one. So it does if some ranks have joined as threads of one
    /// process.
    ///
    /// Ranks that have [joined](CommunicatorBuilder::join) as processes all make this call, each with any length. It
    /// waits for their queues and for each other, and fails on all of them if it does on one.
    ///
    /// The memory of a dropped buffer is freed when this is next called with an idle queue, or with
    /// the group. After a failure a late peer may still write to it. So the queue's waits and
    /// copies keep failing until the group is reset, or all its ranks are dropped and idle.
    ///
    /// ```
    /// use rankfold::{Algorithm, Communicator, Device, Op};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let (mut a, mut b) = (ranks[0].registered_zeros(1)?, ranks[1].registered_zeros(1)?);
    /// a.write(&[1.0f32])?;
    /// b.write(&[2.0f32])?;
    /// ranks[0].all_reduce_in_place(&mut a, Op::Sum.using(Algorithm::Pull))?;
    /// ranks[1].all_reduce_in_place(&mut b, Op::Sum.using(Algorithm::Pull))?;
    /// assert_eq!((a.to_vec()?, b.to_vec()?), (vec![3.0], vec![3.0]));
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn registered_zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        if self.has_joined_threads || self.rank.inter_node().is_some() {
            return self.queue().zeros(len);
        }
        let (member, timeout) = (&self.rank.member, self.settings.join_timeout);
        member.workspace().registered_zeros(
            self.queue(),
            len,
            self.rank(),
            (&*member.group.bootstrap, timeout),
        )
    }

    /// Makes the group usable again after a failure. Every rank calls this, each on its own thread.
    ///
    /// It also clears a failure that was never reported, so trust no result that no successful wait
    /// has covered.
    ///
    /// It waits for this rank's queue and then for the other ranks. Those may need a timeout to
    /// notice the failure, so it gives up on them only after two timeouts and a second. A rank
    /// over a [`Mapping`](crate::Mapping) waits in the caller's barrier instead. If a rank's
    /// process has died, this fails: drop the communicator and join again.
    pub fn reset(&mut self) -> Result<()> {
        self.reset_with(&[self.rank.member.index])
    }

    /// [`reset`](Self::reset) for one thread that holds every rank of a group that was made in one
    /// call.
    pub fn reset_all(ranks: &mut [Self]) -> Result<()> {
        if let Some(first) = ranks.first() {
            first.rank.expect_one_machine(RESET_PURPOSE)?;
        }
        Self::check_whole_group(&Vec::from_iter(&*ranks))?;
        ranks[0].reset_with(&Vec::from_iter(0..ranks.len()))
    }

    fn check_whole_group(ranks: &[&Self]) -> Result<()> {
        let first = ranks.first().ok_or(Error::WorldSize { world_size: 0 })?;
        let is_ours =
            |comm: &&&Self| Arc::ptr_eq(&comm.rank.member.group, &first.rank.member.group);
        let (ours, world) = (ranks.iter().filter(is_ours).count(), first.world_size());
        if (ours, ranks.len()) != (world, world) {
            let actual = format!("{ours} ranks of a group and {} others", ranks.len() - ours);
            return Err(Error::invalid("ranks", actual, format!("all {world} ranks of one group")));
        }
        Ok(())
    }

    /// Resets the workspaces with these indices in this rank's group.
    fn reset_with(&self, indices: &[usize]) -> Result<()> {
        self.rank.expect_one_machine(RESET_PURPOSE)?;
        let (rank, group) = (self.rank(), &self.rank.member.group);
        let reset = group.reset(indices, 2 * group.timeout + Duration::from_secs(1));
        match &reset {
            Ok(()) => log!(info, rank, "reset the group"),
            Err(error) => log!(error, rank, "a reset failed: {error}"),
        }
        reset
    }

    #[inline]
    pub(crate) fn status(&self) -> &Arc<Status> {
        &self.rank.member.workspace().status
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity(Arc::downgrade(&self.rank.member))
    }

    /// Checks that work on `queue` can wait for this rank's calls without holding up a peer's.
    pub(crate) fn check_companion(&self, argument: &'static str, queue: &Queue) -> Result<()> {
        if queue == self.queue() {
            return Ok(());
        }
        self.queue().device().expect_same(argument, queue.device())?;
        if let Some(peer) = self.rank.member.peer_that_uses(queue) {
            let actual = format!("on a queue that rank {peer} uses");
            return Err(Error::invalid(argument, actual, "on one of this rank's own"));
        }
        let Placement { ranks_per_gpu, ranks_in_process, .. } = self.rank.placement;
        shared_gpu::check_hardware_queues(
            queue.device().info(),
            ranks_per_gpu.max(ranks_in_process),
            2,
        )
    }

    /// Makes the waits of another queue report this rank's failures too.
    pub(crate) fn report_to(&self, queue: &Queue) -> Result<()> {
        self.rank.member.workspace().report_to(queue).inspect(|()| self.trap_if_lent(queue))
    }

    /// Only a trap reaches a caller who waits for the queue's stream without rankfold.
    fn trap_if_lent(&self, queue: &Queue) {
        if self.settings.trap_on_failure && queue.stream().is_lent() {
            let offset = self.rank.placement.trap_offset();
            self.status().trap_on_failure(self.settings.trap_delay.saturating_add(offset));
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("link", &self.link())
            .field("queue", self.queue())
            .finish_non_exhaustive()
    }
}
