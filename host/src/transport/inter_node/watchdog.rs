//! A thread that gives NCCL the deadline that it lacks, and ends it once its work is done.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rankfold_kernels::protocol::wait::{BROKEN, STALLED};

use crate::backend::HostWords;
use crate::backend::network::{NcclFailure, Rail, Step};
use crate::runtime::Status;
use crate::{Error, Queue, Result, lock};

const PERIOD: Duration = Duration::from_millis(2);

/// How long a caller waits for NCCL to end. The thread goes on after that.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Watchdog {
    watched: Arc<Watched>,
    /// Closes when the thread has ended.
    ended: Mutex<Receiver<()>>,
}

struct Watched {
    /// Absent once it has been aborted, which is only after the status has failed.
    rail: Mutex<Option<Box<dyn Rail>>>,
    queue: Queue,
    status: Arc<Status>,
    /// Odd while a step runs on the device.
    count: Box<dyn HostWords>,
    timeout: Mutex<Duration>,
    is_dropped: AtomicBool,
    is_aborted: AtomicBool,
}

impl Watchdog {
    pub fn start(
        rail: Box<dyn Rail>,
        queue: &Queue,
        status: Arc<Status>,
        timeout: Duration,
    ) -> Result<Self> {
        let watched = Arc::new(Watched {
            rail: Mutex::new(Some(rail)),
            queue: queue.clone(),
            status,
            count: queue.stream().host_words()?,
            timeout: Mutex::new(timeout),
            is_dropped: false.into(),
            is_aborted: false.into(),
        });
        let ((running, ended), theirs) = (mpsc::channel(), Arc::clone(&watched));
        let watch = move || {
            theirs.watch();
            drop(running);
        };
        let spawned = thread::Builder::new().name("rankfold-watchdog".into()).spawn(watch);
        spawned
            .map_err(|error| Error::Driver { call: "pthread_create", cause: error.to_string() })?;
        Ok(Self { watched, ended: Mutex::new(ended) })
    }

    /// The word to count in. It lives until the queue has been idle after the drop.
    pub fn count_address(&self) -> u64 {
        self.watched.count.address()
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.watched.timeout) = timeout;
    }

    /// # Safety
    /// The steps' memory is live whenever they run.
    pub unsafe fn enqueue(&self, steps: &[Step]) -> Result<()> {
        let Watched { rail, status, timeout, .. } = &*self.watched;
        let (mut rail, deadline) = (lock(rail), Instant::now() + *lock(timeout));
        let gives_up = || status.has_failed() || Instant::now() > deadline;
        // SAFETY: the caller vouches for the memory, and a failure would be in the status.
        let enqueue = |rail: &mut Box<dyn Rail>| unsafe { rail.enqueue(steps, &gives_up) };
        if let Some(Err(failure)) = rail.as_mut().filter(|_| !status.has_failed()).map(enqueue) {
            status.fail(cause(failure));
            drop(rail);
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
        let (mut count, mut since) = (0, Instant::now());
        while !(self.is_dropped.load(Relaxed) && self.queue.is_idle()) {
            thread::sleep(PERIOD);
            let now = self.count.get(0);
            if now != count || now.is_multiple_of(2) {
                (count, since) = (now, Instant::now());
            } else if since.elapsed() > *lock(&self.timeout) {
                self.status.fail(STALLED);
            }
            let mut rail = lock(&self.rail);
            // A peer that has finished and gone may break a connection that no step needs.
            if let Some(failure) =
                rail.as_ref().and_then(|rail| rail.async_error()).filter(|_| now % 2 == 1)
            {
                self.status.fail(cause(failure));
            }
            let broken = rail.take_if(|_| self.status.has_failed());
            drop(rail);
            if let Some(rail) = broken {
                rail.abort();
                self.is_aborted.store(true, Relaxed);
            }
        }
        let deadline = Instant::now() + *lock(&self.timeout);
        if let Some(rail) = lock(&self.rail).take() {
            rail.close(&|| self.status.has_failed() || Instant::now() > deadline);
        }
    }
}

fn cause(failure: NcclFailure) -> u32 {
    match failure {
        NcclFailure::GaveUp => STALLED,
        NcclFailure::Code(code) => BROKEN + u32::from(code as u8),
    }
}
