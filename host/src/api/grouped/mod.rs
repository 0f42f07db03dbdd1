//! NCCL's groups, in which one thread gathers the joins and the calls of several ranks.
//!
//! At the outermost end, the joins run side by side, then the ranks' other calls are made in turns, and
//! then each rank's sends and receives as one launch. A collective is put off only if it must be: its
//! rank has not joined yet, or the thread could fill the driver's launch queue before it comes to the
//! peers. Through the C interface, every one is.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use crate::backend::network;
use crate::raw::{self, Message};
use crate::runtime::{Activity, Status};
use crate::{Communicator, Error, Queue, Result, lock};

/// The calls of a group that a rank may enqueue before its peers have made any. Each is a few of the
/// 1024 entries that the driver takes without waiting.
const CALLS_AHEAD: usize = 64;

type Call = Box<dyn FnOnce(&mut Communicator) -> Result<()>>;
type Join = Box<dyn FnOnce() -> Result<Communicator> + Send>;

/// A rank that threads share, and whose join may wait for the end of a group.
pub(super) struct SharedRank {
    joined: OnceLock<Result<Joined>>,
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Alone,
    /// One thread made it together with peers, and so may drive those too.
    WithSiblings,
    CInterface,
}

/// Where a call runs.
#[derive(Clone, PartialEq)]
pub(super) enum On<Q> {
    Queue(Q),
    /// The handle of a stream of the rank's GPU, to which its queue is redirected.
    Stream(usize),
}

/// Only `comm` has to be locked.
pub(super) struct Joined {
    pub comm: Mutex<Communicator>,
    pub rank_and_world: (usize, usize),
    pub activity: Arc<Activity>,
    pub status: Arc<Status>,
}

#[derive(Default)]
struct OpenGroup {
    /// One for each start that has not ended: the rank that it is for, or none if it is for all.
    levels: Vec<Option<Arc<SharedRank>>>,
    joins: Vec<(Arc<SharedRank>, Join)>,
    ranks: Vec<RankCalls>,
}

struct RankCalls {
    rank: Arc<SharedRank>,
    enqueued: usize,
    later: VecDeque<(On<Queue>, Call)>,
    messages: Vec<Message>,
    /// Those that the messages name.
    streams: Vec<On<Queue>>,
}

thread_local! {
    static GROUP: RefCell<OpenGroup> = RefCell::default();
}

/// Opens a group on this thread, or nests another in it. It is for all ranks, or `only` for one.
pub(super) fn start(only: Option<&Arc<SharedRank>>) {
    GROUP.with_borrow_mut(|group| group.levels.push(only.cloned()));
}

pub(super) fn is_open() -> bool {
    GROUP.with_borrow(|group| !group.levels.is_empty())
}

/// Ends a group that was started with the same argument. Unless another that is still open covers that
/// too, this does all that was put off, but for the messages of ranks whose own groups are open. It
/// gives the first error, and a rank's calls behind one that fails are not made.
pub(super) fn end(only: Option<&Arc<SharedRank>>) -> Result<()> {
    let mut group = GROUP.take();
    let is_this = |level: &Option<_>| level.as_ref().map(Arc::as_ptr) == only.map(Arc::as_ptr);
    let outcome = match group.levels.iter().rposition(is_this).map(|at| group.levels.remove(at)) {
        None => Err(Error::invalid(
            "group_end",
            "outside any group",
            "after a `group_start` of this thread",
        )),
        Some(_) if group.levels.iter().any(|level| level.is_none() || is_this(level)) => Ok(()),
        Some(_) => group.finish(),
    };
    GROUP.set(group);
    outcome
}

/// Ends this thread's group, and forgets all that was put off.
pub(super) fn discard() {
    GROUP.take();
}

impl On<&Queue> {
    fn owned(&self) -> On<Queue> {
        match *self {
            Self::Queue(queue) => On::Queue(queue.clone()),
            Self::Stream(handle) => On::Stream(handle),
        }
    }
}

impl On<Queue> {
    fn borrowed(&self) -> On<&Queue> {
        match self {
            Self::Queue(queue) => On::Queue(queue),
            Self::Stream(handle) => On::Stream(*handle),
        }
    }
}

impl OpenGroup {
    fn finish(&mut self) -> Result<()> {
        let mut outcome = join_together(std::mem::take(&mut self.joins));
        while self.ranks.iter().any(|calls| !calls.later.is_empty()) {
            for calls in &mut self.ranks {
                outcome = outcome.and(calls.make_next());
            }
        }
        let is_open = |calls: &RankCalls| {
            self.levels.iter().flatten().any(|rank| Arc::ptr_eq(rank, &calls.rank))
        };
        for calls in self.ranks.extract_if(.., |calls| !is_open(calls)) {
            outcome = outcome.and(calls.send_and_receive());
        }
        outcome
    }
}

impl SharedRank {
    pub fn new(comm: Communicator, origin: Origin) -> Arc<Self> {
        Arc::new(Self { joined: Ok(Joined::new(comm)).into(), origin })
    }

    /// One that is yet to be [given](Self::resolve) its communicator.
    pub fn pending(origin: Origin) -> Arc<Self> {
        Arc::new(Self { joined: OnceLock::new(), origin })
    }

    pub fn resolve(&self, outcome: Result<Communicator>) {
        _ = self.joined.set(outcome.map(Joined::new));
    }

    /// Joins now, or at the end of this thread's group.
    pub fn join(join: impl FnOnce() -> Result<Communicator> + Send + 'static) -> Result<Arc<Self>> {
        if !is_open() {
            return Ok(Self::new(join()?, Origin::Alone));
        }
        let rank = Self::pending(Origin::WithSiblings);
        GROUP.with_borrow_mut(|group| group.joins.push((Arc::clone(&rank), Box::new(join))));
        Ok(rank)
    }

    #[inline]
    pub fn joined(&self) -> Result<&Joined> {
        let joined = self
            .joined
            .get()
            .ok_or_else(|| Error::invalid("self", "yet to join", "used after its group's end"))?;
        joined.as_ref().map_err(Error::clone)
    }

    /// Makes a collective `call`, now or at the end of this thread's group.
    #[inline]
    pub fn call(
        self: &Arc<Self>,
        on: On<&Queue>,
        call: impl FnOnce(&mut Communicator) -> Result<()> + 'static,
    ) -> Result<()> {
        let must_wait = |calls: &mut RankCalls| {
            calls.enqueued += 1;
            let is_behind_another = !calls.later.is_empty() || self.joined.get().is_none();
            self.origin == Origin::CInterface || is_behind_another || calls.enqueued > CALLS_AHEAD
        };
        if self.origin != Origin::Alone && self.in_group(must_wait) == Some(true) {
            self.in_group(|calls| calls.later.push_back((on.owned(), Box::new(call))));
            return Ok(());
        }
        self.call_now(on, call)
    }

    /// Enqueues a send or a receive, now or with the others of this thread's group.
    ///
    /// # Safety
    /// As for [`raw::group`], from now on.
    pub unsafe fn message(self: &Arc<Self>, on: On<&Queue>, message: Message) -> Result<()> {
        let added = self.in_group(|calls| {
            if !calls.streams.iter().any(|known| known.borrowed() == on) {
                calls.streams.push(on.owned());
            }
            calls.messages.push(message);
        });
        // SAFETY: the caller has the same duties.
        added.map_or_else(|| self.call_now(on, |comm| unsafe { raw::group(comm, &[message]) }), Ok)
    }

    #[inline]
    pub fn call_now<T>(
        &self,
        on: On<&Queue>,
        call: impl FnOnce(&mut Communicator) -> Result<T>,
    ) -> Result<T> {
        struct Redirected(Queue);

        impl Drop for Redirected {
            fn drop(&mut self) {
                // SAFETY: it was redirected before, under the same lock.
                unsafe { self.0.stream().redirect(None) };
            }
        }

        let mut comm = lock(&self.joined()?.comm);
        match on {
            On::Queue(queue) => comm.set_queue(queue).and_then(|()| call(&mut comm)),
            On::Stream(handle) => {
                let queue = Redirected(comm.queue().clone());
                // SAFETY: only the C interface names streams, for ranks on queues that it made for that.
                // Its caller vouches for the handle, and the lock keeps other threads off the queue.
                unsafe { queue.0.stream().redirect(Some(handle)) };
                if comm.rank.inter_node().is_some() {
                    network::check_stream(queue.0.stream())?;
                }
                call(&mut comm)
            }
        }
    }

    /// Works on this rank's calls in this thread's group, if one is open.
    #[inline]
    fn in_group<T>(self: &Arc<Self>, work: impl FnOnce(&mut RankCalls) -> T) -> Option<T> {
        let in_group = |group: &RefCell<OpenGroup>| {
            let OpenGroup { levels, ranks, .. } = &mut *group.borrow_mut();
            levels.first()?;
            Some(work(match ranks.iter().position(|calls| Arc::ptr_eq(&calls.rank, self)) {
                Some(known) => &mut ranks[known],
                None => ranks.push_mut(RankCalls {
                    rank: Arc::clone(self),
                    enqueued: 0,
                    later: VecDeque::new(),
                    messages: Vec::new(),
                    streams: Vec::new(),
                }),
            }))
        };
        GROUP.try_with(in_group).ok().flatten()
    }
}

impl Joined {
    fn new(comm: Communicator) -> Self {
        let (activity, status) =
            (Arc::clone(&comm.rank.member.workspace().activity), Arc::clone(comm.status()));
        Self {
            rank_and_world: (comm.rank(), comm.world_size()),
            comm: Mutex::new(comm),
            activity,
            status,
        }
    }
}

impl RankCalls {
    fn make_next(&mut self) -> Result<()> {
        let Some((on, call)) = self.later.pop_front() else { return Ok(()) };
        (self.rank.call_now(on.borrowed(), call))
            .inspect_err(|_| (self.later, self.streams) = Default::default())
    }

    /// The messages run on the first stream. A rank's calls keep their order, so an empty one on each other
    /// stream puts them behind its work, and a second one puts its later work behind them.
    fn send_and_receive(self) -> Result<()> {
        let Some((first, others)) = self.streams.split_first() else { return Ok(()) };
        let group = if self.rank.origin == Origin::CInterface {
            raw::group_with_overlaps
        } else {
            raw::group
        };
        let make = |on: &On<Queue>, messages| {
            // SAFETY: the callers of `message` vouched for the memory.
            self.rank.call_now(on.borrowed(), |comm| unsafe { group(comm, messages) })
        };
        let order_others = || others.iter().try_for_each(|on| make(on, &[]));
        order_others().and_then(|()| make(first, &self.messages)).and_then(|()| order_others())
    }
}

/// Each join waits for its peers, so each gets a thread.
fn join_together(joins: Vec<(Arc<SharedRank>, Join)>) -> Result<()> {
    let ranks = Vec::from_iter(joins.iter().map(|(rank, _)| Arc::clone(rank)));
    thread::scope(|scope| {
        for (rank, (_, join)) in ranks.iter().zip(joins) {
            let thread = thread::Builder::new().name("rankfold-join".into());
            if let Err(error) = thread.spawn_scoped(scope, || rank.resolve(join())) {
                rank.resolve(Err(Error::Join { cause: format!("pthread_create failed: {error}") }));
            }
        }
    });
    ranks.iter().try_for_each(|rank| rank.joined().map(drop))
}
