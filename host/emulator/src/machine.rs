//! The host's side of an emulated machine: what a driver would offer.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::fault::{Fault, Violation};
use crate::memory::{Home, Sharing};
use crate::outside::Outside;
use crate::queue::{Command, Queue, QueueId};
use crate::scheduler::Scheduler;
use crate::state::State;
use crate::transit::split;

/// Between two looks at memory that other processes write.
const OUTSIDE_NAP: Duration = Duration::from_millis(1);

/// Some emulated GPUs. Any number of host threads may use them; whichever waits runs the kernels.
pub struct Machine {
    inner: Mutex<Inner>,
    /// Signals new work and finished work.
    changed: Condvar,
}

struct Inner {
    scheduler: Scheduler,
    /// Set while nothing can run.
    stall: Option<Stall>,
    looked_outside: Instant,
}

#[derive(Clone, Copy)]
struct Stall {
    began: Instant,
    /// How much of it the emulated clock has been given.
    credited: Duration,
}

impl Machine {
    /// An idle machine with no queues.
    pub fn new(config: Config) -> Self {
        let inner = Inner {
            scheduler: Scheduler::new(config),
            stall: None,
            looked_outside: Instant::now(),
        };
        Self { inner: Mutex::new(inner), changed: Condvar::new() }
    }

    /// Adds a queue to a GPU.
    pub fn create_queue(&self, gpu: usize) -> QueueId {
        self.with(|state| {
            state.queues.push(Queue::new(gpu));
            state.queues.len() - 1
        })
    }

    /// Lets kernels on `gpu` touch the memory of `peer`, unless it has too many other peers.
    pub fn enable_peer_access(&self, gpu: usize, peer: usize) -> bool {
        self.with(|state| {
            let granted = &mut state.memory.peer_access;
            let others = granted.iter().filter(|&&(from, to)| from == gpu && to != peer);
            let has_room = others.count() < state.config.max_peers;
            if has_room {
                granted.insert((gpu, peer));
            }
            has_room
        })
    }

    /// Allocates on the queue's GPU, if there is room.
    pub fn allocate(&self, queue: QueueId, bytes: u64, sharing: Sharing) -> Option<u64> {
        self.with(|state| {
            state.memory.allocate(Home { queue, gpu: state.queues[queue].gpu, sharing }, bytes)
        })
    }

    /// Maps memory that other processes use too. It is freed like any other.
    pub fn import(&self, queue: QueueId, memory: Outside) -> u64 {
        self.with(|state| {
            let home = Home { queue, gpu: state.queues[queue].gpu, sharing: Sharing::Host };
            state.memory.import(home, memory)
        })
    }

    /// Lets threads that poll a word see what the host has [written](Self::access) to it.
    pub fn wake(&self, address: u64) {
        self.with(|state| state.wake_watchers(split(address).0));
        self.changed.notify_all();
    }

    /// Lets all GPUs reach these allocations, and returns an address whose stores land in each.
    pub fn map_multicast(&self, members: Vec<u64>) -> u64 {
        self.with(|state| state.memory.map_multicast(members))
    }

    /// The GPU that holds an address.
    pub fn gpu_of(&self, address: u64) -> Option<usize> {
        self.with(|state| state.memory.home(address).map(|home| home.gpu))
    }

    /// Reads or writes memory from the host, at once.
    pub fn access<R>(
        &self,
        address: u64,
        len: usize,
        action: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R, Fault> {
        self.with(|state| {
            let seed = state.config.seed;
            state.memory.access(address, len, action).map_err(|Violation(kind, detail)| Fault {
                kind,
                seed,
                detail,
            })
        })
    }

    /// Appends to a queue. Nothing runs until some thread [waits](Self::synchronize).
    pub fn enqueue(&self, queue: QueueId, commands: impl IntoIterator<Item = Command>) {
        self.with(|state| {
            for command in commands {
                if let Command::Launch(launch) = &command {
                    let largest = state.largest_grids.entry(launch.name).or_default();
                    *largest = launch.grid.max(*largest);
                }
                state.queues[queue].commands.push_back(command);
            }
            state.advance_queue(queue);
        });
        self.changed.notify_all();
    }

    /// Whether a queue can finish all its work without a wait. Runs all queues to find out.
    pub fn is_idle(&self, queue: QueueId) -> bool {
        let mut inner = self.lock();
        while inner.outcome(queue).is_none() && inner.scheduler.step() {
            inner.stall = None;
        }
        self.changed.notify_all();
        inner.outcome(queue) == Some(Ok(()))
    }

    /// Runs all queues as far as they get by now, as a GPU would have while the host only polled.
    pub fn catch_up(&self) {
        let mut inner = self.lock();
        inner.look_outside();
        while inner.scheduler.state.borrow().fault.is_none() && inner.scheduler.step() {
            inner.stall = None;
        }
        self.changed.notify_all();
    }

    /// The bytes that kernels have loaded from or stored to the memory of another queue.
    pub fn peer_bytes(&self) -> u64 {
        self.with(|state| state.peer_bytes)
    }

    /// Each kernel that was enqueued since the last such call, with its largest grid.
    pub fn take_grids(&self) -> Vec<(&'static str, u32)> {
        self.with(|state| state.largest_grids.drain().collect())
    }

    /// Runs all queues until this one is idle.
    ///
    /// While nothing can run, another host thread may yet enqueue what is missing, so this waits
    /// for that in real time, and only such time passes on the emulated clock.
    pub fn synchronize(&self, queue: QueueId) -> Result<(), Fault> {
        let mut inner = self.lock();
        loop {
            if let Some(outcome) = inner.outcome(queue) {
                self.changed.notify_all();
                return outcome;
            }
            if inner.scheduler.step() {
                inner.stall = None;
                continue;
            }
            if inner.stall.is_none() {
                // What ran until now may have finished the queue of another waiting thread.
                self.changed.notify_all();
            }
            if inner.may_hear_from_outside() {
                let woken = self.changed.wait_timeout(inner, OUTSIDE_NAP);
                inner = woken.unwrap_or_else(PoisonError::into_inner).0;
                inner.look_outside();
            } else if let Some(pause) = inner.sit_out_stall() {
                let woken = self.changed.wait_timeout(inner, pause);
                inner = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        action(&mut self.lock().scheduler.state.borrow_mut())
    }
}

impl Inner {
    /// How a wait for the queue ends, if it ends now.
    fn outcome(&self, queue: QueueId) -> Option<Result<(), Fault>> {
        let state = self.scheduler.state.borrow();
        state.fault.clone().map(Err).or_else(|| state.queues[queue].is_idle().then_some(Ok(())))
    }

    fn may_hear_from_outside(&self) -> bool {
        self.scheduler.state.borrow().memory.imports > 0 && self.scheduler.next_deadline().is_some()
    }

    /// Nothing announces another process's stores, so every polling thread looks again. The time
    /// that this takes counts too, unless the last look is long ago.
    fn look_outside(&mut self) {
        let passed = std::mem::replace(&mut self.looked_outside, Instant::now()).elapsed();
        self.scheduler.advance_clock(passed.min(50 * OUTSIDE_NAP).as_nanos() as u64);
        self.scheduler.wake_all_pollers();
    }

    /// Passes stalled time to the emulated clock. Returns how long to sleep, unless that woke a
    /// thread or showed a deadlock.
    fn sit_out_stall(&mut self) -> Option<Duration> {
        let (now_ns, patience) = {
            let state = self.scheduler.state.borrow();
            (state.clock_ns, state.config.patience)
        };
        // Only polling threads can be helped from outside.
        let Some(deadline_ns) = self.scheduler.next_deadline() else {
            self.scheduler.report_deadlock();
            return None;
        };
        let stall =
            self.stall.get_or_insert(Stall { began: Instant::now(), credited: Duration::ZERO });
        let stalled = stall.began.elapsed();
        let to_deadline = Duration::from_nanos(deadline_ns - now_ns);
        let passed = (stalled - stall.credited).min(to_deadline);
        stall.credited += passed;

        // A long wait for a deadline is a peer's absence. It is the kernel's own fault if there is
        // no deadline, or if blocks find no room meanwhile.
        let is_suspect = deadline_ns == u64::MAX || self.scheduler.has_unscheduled_blocks();
        if is_suspect && stalled >= patience {
            self.scheduler.report_deadlock();
            return None;
        }
        self.scheduler.advance_clock(passed.as_nanos() as u64);
        let left = to_deadline - passed;
        (!left.is_zero()).then(|| if is_suspect { left.min(patience - stalled) } else { left })
    }
}
