//! A thread that gives NCCL the deadline that it lacks, and ends it once its work is done.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rankfold_kernels::Global;
use rankfold_kernels::protocol::wait::{BROKEN, POINT_TO_POINT, STALLED};

use super::Scope;
use crate::backend::network::{NcclFailure, NetworkComm, Step};
use crate::backend::{HostWords, KeepAlive, Stream};
use crate::runtime::{Activity, Status, Timeouts};
use crate::transport::Workspace;
use crate::{Error, Result, lock};

const PERIOD: Duration = Duration::from_millis(2);

/// How long a caller waits for NCCL to end. The thread goes on after that.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);

/// How long a step of all ranks goes on once one has left. If that rank has finished the step, so has
/// this one by then.
const LOSS_GRACE: Duration = Duration::from_secs(1);

/// NCCL may find a connection broken a moment before this rank hears the cause: that a rank of its machine
/// has left, or that the calls differ.
const CAUSE_DELAY: Duration = Duration::from_millis(500);

/// How long NCCL lives on after a mismatch. A step ends here before its last message has left, and the other
/// machines need that to find the mismatch too.
const MISMATCH_GRACE: Duration = Duration::from_millis(500);

/// A rank's communicators. Dropping them aborts them.
#[derive(Default)]
pub(crate) struct Comms {
    /// Absent if the world is the only rail.
    pub rail: Option<Box<dyn NetworkComm>>,
    /// Both are absent if ranks share a GPU.
    pub world: Option<Box<dyn NetworkComm>>,
    pub envelopes: Option<Box<dyn NetworkComm>>,
}

pub(super) struct Watchdog {
    watched: Arc<Watched>,
    /// Closes when the thread has ended.
    ended: Mutex<Receiver<()>>,
}

struct Watched {
    /// Empty once they have been aborted, which is only after the status has failed. An enqueue holds
    /// them while it waits for a peer to connect.
    comms: Mutex<Comms>,
    has_rail: bool,
    activity: Arc<Activity>,
    status: Arc<Status>,
    /// For each scope. It is odd while a step runs on the device.
    counts: Box<dyn HostWords>,
    timeouts: Mutex<Timeouts>,
    is_dropped: AtomicBool,
    is_aborted: AtomicBool,
    _memory: KeepAlive,
}

impl Comms {
    fn of(&mut self, scope: Scope) -> Option<&mut Box<dyn NetworkComm>> {
        match scope {
            Scope::Rail => self.rail.as_mut().or(self.world.as_mut()),
            Scope::World => self.world.as_mut(),
            Scope::Envelopes => self.envelopes.as_mut(),
        }
    }

    fn take_each(&mut self) -> impl Iterator<Item = Box<dyn NetworkComm>> + use<> {
        [self.envelopes.take(), self.rail.take(), self.world.take()].into_iter().flatten()
    }
}

impl Drop for Comms {
    /// Each abort may wait for the launches of the others, so all run at once.
    fn drop(&mut self) {
        thread::scope(|scope| {
            for comm in self.take_each() {
                drop(
                    thread::Builder::new()
                        .name("rankfold-abort".into())
                        .spawn_scoped(scope, || comm.abort()),
                );
            }
        });
    }
}

impl Watchdog {
    /// It keeps `memory` until the rank has been idle after the drop.
    pub fn start(
        comms: Comms,
        workspace: &Workspace,
        memory: KeepAlive,
        timeouts: Timeouts,
    ) -> Result<Self> {
        let watched = Arc::new(Watched {
            has_rail: comms.rail.is_some(),
            comms: Mutex::new(comms),
            activity: Arc::clone(&workspace.activity),
            status: Arc::clone(&workspace.status),
            counts: workspace.queue().stream().host_words()?,
            timeouts: Mutex::new(timeouts),
            is_dropped: false.into(),
            is_aborted: false.into(),
            _memory: memory,
        });
        let ((running, ended), theirs) = (mpsc::channel(), Arc::clone(&watched));
        let watch = move || {
            theirs.watch();
            drop((theirs, running));
        };
        let spawned = thread::Builder::new().name("rankfold-watchdog".into()).spawn(watch);
        spawned
            .map_err(|error| Error::Driver { call: "pthread_create", cause: error.to_string() })?;
        Ok(Self { watched, ended: Mutex::new(ended) })
    }

    /// The word to count in, which lives like the memory. That of `Envelopes` counts the sends and
    /// receives, which have a deadline of their own.
    pub fn count_word(&self, scope: Scope) -> Global<u32> {
        Global::new(self.watched.counts.address()).at(scope as u64)
    }

    pub fn timeouts(&self) -> Timeouts {
        *lock(&self.watched.timeouts)
    }

    pub fn set_timeouts(&self, timeouts: Timeouts) {
        *lock(&self.watched.timeouts) = timeouts;
    }

    /// Enqueues a group of steps for each of some different scopes. NCCL may wait for up to `timeout` in
    /// this, to connect. All groups connect at once, since a peer may need one before it comes to another.
    ///
    /// # Safety
    /// The steps' memory is live whenever they run, and the streams are the rank's.
    pub unsafe fn enqueue(
        &self,
        groups: &[(Scope, &dyn Stream, &[Step])],
        timeout: Duration,
    ) -> Result<()> {
        let Watched { comms, status, .. } = &*self.watched;
        let (mut comms, start) = (lock(comms), Instant::now());
        status.check()?;
        let gives_up = || status.has_failed() || start.elapsed() > timeout;
        let groups = || groups.iter().filter(|(.., steps)| !steps.is_empty());
        let begun = groups().try_for_each(|&(scope, stream, steps)| {
            // SAFETY: the caller vouches for the memory. Each is finished below, or else aborted.
            comms.of(scope).map_or(Ok(()), |comm| unsafe { comm.begin_enqueue(stream, steps) })
        });
        let finish = |&(scope, stream, _): &(Scope, &dyn Stream, _)| {
            comms.of(scope).map_or(Ok(()), |comm| comm.finish_enqueue(stream, &gives_up))
        };
        if let Err(failure) = begun.and_then(|()| groups().try_for_each(finish)) {
            status.fail(cause(failure, timeout != self.timeouts().collective));
            drop(comms);
            // A thread of NCCL's could still launch, behind a free of the caller's. An abort begins
            // by ending that thread, but returns only once no graph holds a step.
            let deadline = Instant::now() + SHUTDOWN_WAIT;
            while !self.watched.is_aborted.load(Relaxed) && Instant::now() < deadline {
                thread::sleep(PERIOD);
            }
        }
        status.check()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.watched.is_dropped.store(true, Relaxed);
        // Either way, there is nothing more to do here.
        let _ = lock(&self.ended).recv_timeout(SHUTDOWN_WAIT);
    }
}

impl Watched {
    fn watch(&self) {
        let mut steps =
            [Scope::Rail, Scope::World, Scope::Envelopes].map(|scope| (scope, 0, Instant::now()));
        let mut loss = None;
        let mut is_last = false;
        while !is_last {
            is_last = self.is_dropped.load(Relaxed) && self.activity.is_idle();
            thread::sleep(PERIOD);
            loss = loss.or_else(|| Some((self.status.loss()?, Instant::now())));
            for (scope, count, since) in &mut steps {
                let now = self.counts.get(*scope as usize);
                if now != *count {
                    (*count, *since) = (now, Instant::now());
                }
                if now % 2 == 1
                    && let Some(cause) = self.cause_to_end(*scope, *since, loss)
                {
                    self.status.fail(cause);
                }
            }
            if self.status.has_failed() && !self.is_aborted.load(Relaxed) {
                if self.status.is_mismatch() {
                    thread::sleep(MISMATCH_GRACE);
                }
                let broken = std::mem::take(&mut *lock(&self.comms));
                drop(broken);
                self.is_aborted.store(true, Relaxed);
            }
        }
        let deadline = Instant::now() + lock(&self.timeouts).collective;
        for comm in lock(&self.comms).take_each() {
            comm.close(&|| self.status.has_failed() || Instant::now() > deadline);
        }
    }

    /// Why a step that has run `since` then cannot go on, given when a rank of this machine left.
    ///
    /// Only then does an error of NCCL's count: a peer that has finished and gone may break a connection
    /// that no step needs.
    fn cause_to_end(
        &self,
        scope: Scope,
        since: Instant,
        loss: Option<(u32, Instant)>,
    ) -> Option<u32> {
        let Timeouts { collective, point_to_point } = *lock(&self.timeouts);
        // An enqueue that holds them sees its own errors, and must not hold up a deadline.
        let mut comms = self.comms.try_lock().ok();
        let is_message = scope == Scope::Envelopes;
        let is_of_all = scope == Scope::World || (scope == Scope::Rail && !self.has_rail);
        let mut broken = |scope| comms.as_mut()?.of(scope)?.async_error();
        let failure = match scope {
            Scope::Rail => broken(scope),
            _ => broken(Scope::World).or(broken(Scope::Envelopes)),
        };
        drop(comms);
        let loss = loss.or_else(|| {
            failure?;
            let start = Instant::now();
            let has_cause = || self.status.has_failed() || self.status.loss().is_some();
            while !has_cause() && start.elapsed() < CAUSE_DELAY {
                thread::sleep(PERIOD);
            }
            Some((self.status.loss()?, Instant::now()))
        });
        let is_late = since.elapsed() > if is_message { point_to_point } else { collective };
        let failure = failure.or(is_late.then_some(NcclFailure::GaveUp));
        match loss {
            Some((cause, left))
                if is_of_all && (failure.is_some() || left.max(since).elapsed() > LOSS_GRACE) =>
            {
                Some(cause)
            }
            _ => failure.map(|failure| cause(failure, is_message)),
        }
    }
}

fn cause(failure: NcclFailure, is_message: bool) -> u32 {
    match failure {
        NcclFailure::GaveUp => STALLED + if is_message { POINT_TO_POINT } else { 0 },
        NcclFailure::Code(code) => BROKEN + u32::from(code as u8),
    }
}
