//! NCCL's groups, in which one thread gathers the joins and the calls of several ranks.
//!
//! At the outermost end, the joins run side by side, then the ranks' other calls are made in turns, and
//! then each rank's sends and receives as one launch. A collective is put off only if it must be: its
//! rank has not joined yet, or the thread could fill the driver's launch queue before it comes to the
//! peers.

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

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
    /// Whether one thread made it together with peers, and so may drive those too.
    has_siblings: bool,
}

/// Only `comm` has to be locked.
pub(super) struct Joined {
    pub comm: Mutex<Communicator>,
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
    later: VecDeque<(Queue, Call)>,
    messages: Option<(Queue, Vec<Message>)>,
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
        for RankCalls { rank, messages, .. } in self.ranks.extract_if(.., |calls| !is_open(calls)) {
            let Some((queue, messages)) = messages else { continue };
            // SAFETY: the callers of `message` vouched for the memory.
            let sent = rank.call_now(&queue, |comm| unsafe { raw::group(comm, &messages) });
            outcome = outcome.and(sent);
        }
        outcome
    }
}

impl SharedRank {
    pub fn new(comm: Communicator, has_siblings: bool) -> Arc<Self> {
        Arc::new(Self { joined: Ok(Joined::new(comm)).into(), has_siblings })
    }

    /// Joins now, or at the end of this thread's group.
    pub fn join(join: impl FnOnce() -> Result<Communicator> + Send + 'static) -> Result<Arc<Self>> {
        if !is_open() {
            return Ok(Self::new(join()?, false));
        }
        let rank = Arc::new(Self { joined: OnceLock::new(), has_siblings: true });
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

    /// Makes a collective `call` on `queue`, now or at the end of this thread's group.
    #[inline]
    pub fn call(
        self: &Arc<Self>,
        queue: &Queue,
        call: impl FnOnce(&mut Communicator) -> Result<()> + 'static,
    ) -> Result<()> {
        let must_wait = |calls: &mut RankCalls| {
            calls.enqueued += 1;
            !calls.later.is_empty() || self.joined.get().is_none() || calls.enqueued > CALLS_AHEAD
        };
        if self.has_siblings && self.in_group(must_wait) == Some(true) {
            self.in_group(|calls| calls.later.push_back((queue.clone(), Box::new(call))));
            return Ok(());
        }
        self.call_now(queue, call)
    }

    /// Enqueues a send or a receive on `queue`, now or with the others of this thread's group.
    ///
    /// # Safety
    /// As for [`raw::group`], from now on.
    pub unsafe fn message(self: &Arc<Self>, queue: &Queue, message: Message) -> Result<()> {
        let added = self.in_group(|calls| {
            let (first, messages) =
                calls.messages.get_or_insert_with(|| (queue.clone(), Vec::new()));
            if first != queue {
                return Err(Error::invalid(
                    "stream",
                    "another",
                    "that of the group's other sends and receives",
                ));
            }
            messages.push(message);
            Ok(())
        });
        // SAFETY: the caller has the same duties.
        added
            .unwrap_or_else(|| self.call_now(queue, |comm| unsafe { raw::group(comm, &[message]) }))
    }

    #[inline]
    pub fn call_now<T>(
        &self,
        queue: &Queue,
        call: impl FnOnce(&mut Communicator) -> Result<T>,
    ) -> Result<T> {
        let mut comm = lock(&self.joined()?.comm);
        comm.set_queue(queue)?;
        call(&mut comm)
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
                    messages: None,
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
        Self { comm: Mutex::new(comm), activity, status }
    }
}

impl RankCalls {
    fn make_next(&mut self) -> Result<()> {
        let Some((queue, call)) = self.later.pop_front() else { return Ok(()) };
        self.rank
            .call_now(&queue, call)
            .inspect_err(|_| (self.later, self.messages) = Default::default())
    }
}

/// Each join waits for its peers, so each gets a thread.
fn join_together(joins: Vec<(Arc<SharedRank>, Join)>) -> Result<()> {
    let ranks = Vec::from_iter(joins.iter().map(|(rank, _)| Arc::clone(rank)));
    thread::scope(|scope| {
        for (rank, (_, join)) in ranks.iter().zip(joins) {
            let thread = thread::Builder::new().name("rankfold-join".into());
            if let Err(error) =
                thread.spawn_scoped(scope, || _ = rank.joined.set(join().map(Joined::new)))
            {
                _ = rank
                    .joined
                    .set(Err(Error::Join { cause: format!("pthread_create failed: {error}") }));
            }
        }
    });
    ranks.iter().try_for_each(|rank| rank.joined().map(drop))
}
