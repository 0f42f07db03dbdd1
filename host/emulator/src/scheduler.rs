//! Choosing what happens next: a block starts, a store arrives, or a thread runs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use corosensei::{Coroutine, CoroutineResult};
use rankfold_kernels::emulated::{self, Position};
use rankfold_kernels::warp;

use crate::config::{Config, Schedule};
use crate::fault::FaultKind;
use crate::memory::POISON;
use crate::processor::Core;
use crate::queue::{Launch, QueueId};
use crate::stacks;
use crate::state::State;
use crate::threads::{Block, Cluster, ClusterId, ThreadId, ThreadRecord, Wait};
use crate::transit::Pace;

pub(crate) struct Scheduler {
    pub state: Rc<RefCell<State>>,
    /// By thread.
    coroutines: Vec<Option<Coroutine<(), (), ()>>>,
    /// The threads that each GPU still has room for.
    free_threads: Vec<u32>,
    /// Out of 256 steps, how many deliver a store though a thread could run.
    eagerness: u8,
}

// SAFETY: every clone of the `Rc` is in this struct or on the stack of one of its coroutines, so
// they all move together. A suspended coroutine holds nothing else that is tied to a host thread:
// whoever launches a kernel vouches for that, and `Core` uses no thread-local storage.
unsafe impl Send for Scheduler {}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        let free_threads = vec![config.resident_threads; config.gpus];
        let mut state = State::new(config);
        let eagerness = [0, 32, 128, 224][state.rng.usize(..4)];
        Self {
            state: Rc::new(RefCell::new(state)),
            coroutines: Vec::new(),
            free_threads,
            eagerness,
        }
    }

    /// Makes one thing happen. Returns false if nothing can.
    pub fn step(&mut self) -> bool {
        let mut state = self.state.borrow_mut();
        if state.rng.u8(..) < self.eagerness && state.deliver_any(Pace::Usual) {
            return true;
        }
        let starts_early = state.rng.u8(..32) == 0;
        drop(state);
        (starts_early && self.start_cluster(false))
            || self.run_thread(Pace::Usual)
            || self.start_cluster(false)
            || self.deliver(Pace::Usual)
            || self.run_thread(Pace::Late)
            || self.start_cluster(true)
            || self.deliver(Pace::Late)
            || self.run_thread(Pace::Last)
            || self.deliver(Pace::Last)
            || self.deliver_stragglers()
    }

    /// The earliest time at which a polling thread wants to run, if any thread polls.
    pub fn next_deadline(&self) -> Option<u64> {
        let state = self.state.borrow();
        state.threads.iter().filter_map(|(_, thread)| deadline(thread)).min()
    }

    pub fn advance_clock(&mut self, by_ns: u64) {
        let now = self.state.borrow().clock_ns + by_ns;
        self.state.borrow_mut().clock_ns = now;
        self.wake_pollers(now);
    }

    /// Runs every polling thread, whatever it watches.
    pub fn wake_all_pollers(&mut self) {
        self.state.borrow_mut().watchers.clear();
        self.wake_pollers(u64::MAX);
    }

    /// Runs the polling threads that want to by the time `now`.
    fn wake_pollers(&mut self, now: u64) {
        let mut state = self.state.borrow_mut();
        let is_due = |thread| deadline(thread).is_some_and(|until_ns| until_ns <= now);
        let due: Vec<_> = state.threads.iter().filter(|(_, t)| is_due(t)).map(|t| t.0).collect();
        due.into_iter().for_each(|id| state.make_runnable(id));
    }

    /// Whether a launch has blocks that found no room.
    pub fn has_unscheduled_blocks(&self) -> bool {
        self.state.borrow().queues.iter().any(|queue| queue.starting().is_some())
    }

    pub fn report_deadlock(&mut self) {
        let mut state = self.state.borrow_mut();
        let mut groups = BTreeMap::<_, (ThreadId, usize)>::new();
        for (id, thread) in &state.threads {
            let Some((wait, site)) = thread.wait else { continue };
            let verb = match wait {
                Wait::Barrier => "wait at a barrier",
                Wait::ClusterBarrier => "wait at a cluster barrier",
                Wait::Shuffle => "wait at a shuffle",
                Wait::PreviousLaunch => "wait for the previous launch",
                Wait::Poll { .. } => "poll",
            };
            groups.entry((site, verb)).or_insert((id, 0)).1 += 1;
        }
        let mut parts = Vec::new();
        for ((site, verb), (id, count)) in groups {
            parts.push(format!("{count} threads {verb} at {site} (first: {})", state.describe(id)));
        }
        for (number, queue) in state.queues.iter().enumerate() {
            parts.extend(queue.starting().map(|running| {
                let left = running.launch.grid - running.started_blocks;
                format!("{left} blocks of {} on queue {number} find no room", running.launch.name)
            }));
        }
        state.fail(FaultKind::Deadlock, format!("deadlock: {}", parts.join("; ")));
    }

    fn deliver(&self, pace: Pace) -> bool {
        self.state.borrow_mut().deliver_any(pace)
    }

    fn deliver_stragglers(&self) -> bool {
        let mut state = self.state.borrow_mut();
        (0..state.queues.len()).any(|queue| state.deliver_stragglers(queue, u64::MAX))
    }

    fn start_cluster(&mut self, starved: bool) -> bool {
        let mut state = self.state.borrow_mut();
        let count = state.queues.len();
        let first = state.rng.usize(..count);
        let chosen = (first..count).chain(0..first).find(|&number| {
            let queue = &state.queues[number];
            let fits = |launch: &Launch| {
                launch.cluster * launch.block.next_multiple_of(warp::SIZE)
                    <= self.free_threads[queue.gpu]
            };
            queue.starting().is_some_and(|running| fits(&running.launch))
                && starved == (state.config.schedule == Schedule::Starve(number))
        });
        drop(state);
        chosen.inspect(|&queue| self.spawn_cluster(queue, starved)).is_some()
    }

    fn spawn_cluster(&mut self, queue: QueueId, starved: bool) {
        let mut state = self.state.borrow_mut();
        let size = state.queues[queue].starting().expect("a launch is starting").launch.cluster;
        let blocks = vec![None; size as usize];
        let cluster = state.clusters.insert(Cluster { blocks, ..Cluster::default() });
        drop(state);
        (0..size).for_each(|_| self.spawn_block(queue, cluster, starved));
    }

    fn spawn_block(&mut self, queue: QueueId, cluster: ClusterId, starved: bool) {
        let state = &mut *self.state.borrow_mut();
        let gpu = state.queues[queue].gpu;
        let running = state.queues[queue].running.back_mut().expect("a launch is starting");
        let launch = running.launch.clone();
        let Ok(stacks) = stacks::take(launch.block as usize) else {
            let detail = "out of memory for more threads, of which Linux allows about 32,000";
            return state.fail(FaultKind::TooManyThreads, detail.into());
        };
        let index = match state.config.schedule {
            Schedule::ReversedBlocks => launch.grid - 1 - running.started_blocks,
            _ => running.started_blocks,
        };
        running.started_blocks += 1;
        self.free_threads[gpu] -= launch.block.next_multiple_of(warp::SIZE);
        let block = state.blocks.insert(Block {
            queue,
            launch: running.number,
            index,
            cluster,
            live_threads: launch.block,
            shared: vec![POISON; launch.shared_bytes as usize],
            ..Block::default()
        });

        state.clusters[cluster].blocks[(index % launch.cluster) as usize] = Some(block);

        for (thread, stack) in (0..).zip(stacks) {
            let view = state.stale.now();
            let record =
                ThreadRecord { block, index: thread, starved, view, ..ThreadRecord::default() };
            let id = state.threads.insert(record);
            state.make_runnable(id);
            let position = Position {
                index: thread,
                block_size: launch.block,
                block: index,
                grid_size: launch.grid,
                cluster_size: launch.cluster,
            };
            let (state, body) = (Rc::clone(&self.state), launch.body.clone());
            let coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
                let (polls, copies) = Default::default();
                let core =
                    Core { state: &state, yielder, id, block, queue, gpu, position, polls, copies };
                body(emulated::thread(&core));
            });
            self.coroutines.resize_with(self.coroutines.len().max(id + 1), || None);
            self.coroutines[id] = Some(coroutine);
        }
    }

    fn run_thread(&mut self, pace: Pace) -> bool {
        let id = {
            let State { runnable, rng, .. } = &mut *self.state.borrow_mut();
            let runnable = &mut runnable[pace as usize];
            if runnable.is_empty() {
                return false;
            }
            // Picking evenly keeps all threads abreast; favouring the newest lets one race ahead.
            let newest = runnable.len() - 1;
            runnable.swap_remove(if rng.bool() { newest } else { rng.usize(..=newest) })
        };
        let coroutine = self.coroutines[id].as_mut().expect("a runnable thread is alive");
        match catch_unwind(AssertUnwindSafe(|| coroutine.resume(()))) {
            Ok(CoroutineResult::Yield(())) => {}
            Ok(CoroutineResult::Return(())) => self.end_thread(id),
            Err(payload) => {
                let message = payload.downcast_ref::<String>().map(String::as_str);
                let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("");
                let mut state = self.state.borrow_mut();
                let detail = format!("{} panicked: {message}", state.describe(id));
                state.fail(FaultKind::Panic, detail);
            }
        }
        true
    }

    fn end_thread(&mut self, id: ThreadId) {
        stacks::give_back(self.coroutines[id].take().expect("it just ran").into_stack());
        let state = &mut *self.state.borrow_mut();
        let block_id = state.threads.remove(id).block;
        let block = &mut state.blocks[block_id];
        block.live_threads -= 1;
        if block.live_threads == 0 {
            let queue = &mut state.queues[block.queue];
            let threads = queue.launch(block.launch).launch.block;
            self.free_threads[queue.gpu] += threads.next_multiple_of(warp::SIZE);
            let members = &mut state.clusters[block.cluster].blocks;
            let place = block.index as usize % members.len();
            members[place] = None;
            if members.iter().all(Option::is_none) {
                state.clusters.remove(block.cluster);
            }
            state.leave_stragglers(block_id);
            state.admit_next_launch(block_id);
            state.close_if_done(block_id);
        }
    }
}

fn deadline(thread: &ThreadRecord) -> Option<u64> {
    match thread.wait {
        Some((Wait::Poll { until_ns }, _)) => Some(until_ns),
        _ => None,
    }
}
