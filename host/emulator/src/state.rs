//! Everything that the scheduler and the threads share, and the changes that both make to it.

use rankfold_kernels::emulated::Site;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::config::Config;
use crate::fault::{Fault, FaultKind, Violation};
use crate::memory::Memory;
use crate::queue::Queue;
use crate::stale::Stale;
use crate::threads::{Block, BlockId, Cluster, ThreadId, ThreadRecord, Wait};
use crate::transit::{Pace, Parcel, Transit};

pub(crate) struct State {
    pub config: Config,
    pub rng: fastrand::Rng,
    pub memory: Memory,
    pub transit: Transit,
    pub stale: Stale,
    pub queues: Vec<Queue>,
    pub clusters: Slab<Cluster>,
    pub blocks: Slab<Block>,
    pub threads: Slab<ThreadRecord>,
    /// The threads that can run, by [`Pace`].
    pub runnable: [Vec<ThreadId>; 3],
    /// Who polled each line. A stale entry causes only a needless wake-up.
    pub watchers: FxHashMap<u64, Vec<ThreadId>>,
    /// Whether fences, and stores to a rank's own workspace, take as long as they can. That exposes
    /// a peer's store that overtakes them.
    pub lingers: bool,
    pub clock_ns: u64,
    /// Bytes loaded from or stored to the memory of another queue.
    pub peer_bytes: u64,
    /// By kernel, the most blocks that a launch has had.
    pub largest_grids: FxHashMap<&'static str, u32>,
    pub fault: Option<Fault>,
}

impl State {
    pub fn new(config: Config) -> Self {
        let mut rng = fastrand::Rng::with_seed(config.seed);
        Self {
            lingers: rng.u8(..3) == 0,
            rng,
            memory: Memory::new(config.gpus, config.memory_bytes),
            transit: Transit::default(),
            stale: Stale::default(),
            queues: Vec::new(),
            clusters: Slab::new(),
            blocks: Slab::new(),
            threads: Slab::new(),
            runnable: Default::default(),
            watchers: FxHashMap::default(),
            clock_ns: 0,
            peer_bytes: 0,
            largest_grids: FxHashMap::default(),
            fault: None,
            config,
        }
    }

    pub fn make_runnable(&mut self, id: ThreadId) {
        let thread = &mut self.threads[id];
        thread.wait = None;
        let pace = if thread.starved { Pace::Late } else { Pace::Usual };
        self.runnable[pace as usize].push(id);
    }

    /// The pace of a thread's fences, and of its stores to its own workspace.
    pub fn lingering_pace(&self, id: ThreadId) -> Pace {
        match (self.lingers, self.threads[id].starved) {
            (false, _) => Pace::Usual,
            (true, false) => Pace::Late,
            (true, true) => Pace::Last,
        }
    }

    /// Lets threads that have met go on, each seeing what any of them has seen.
    pub fn dismiss(&mut self, met: &[(ThreadId, u32)]) {
        let view = met.iter().fold(0, |view, &(id, _)| self.threads[id].view.max(view));
        for &(id, _) in met {
            self.threads[id].view = view;
            self.make_runnable(id);
        }
    }

    pub fn wake_watchers(&mut self, line: u64) {
        if self.watchers.is_empty() {
            return;
        }
        for id in self.watchers.remove(&line).unwrap_or_default() {
            let wait = self.threads.get(id).and_then(|thread| thread.wait);
            if let Some((Wait::Poll { .. }, _)) = wait {
                self.make_runnable(id);
            }
        }
    }

    pub fn advance_queue(&mut self, queue: usize) {
        let (released, has_recorded) =
            self.queues[queue].advance(|address| self.memory.free(address));
        released.into_iter().for_each(|id| self.make_runnable(id));
        if has_recorded {
            (0..self.queues.len()).for_each(|other| self.advance_queue(other));
        }
    }

    pub fn admit_next_launch(&mut self, block: BlockId) {
        if !std::mem::replace(&mut self.blocks[block].admitted_next, true) {
            let Block { queue, launch, .. } = self.blocks[block];
            let running = self.queues[queue].launch(launch);
            running.withholding -= 1;
            if running.withholding == 0 {
                self.advance_queue(queue);
            }
        }
    }

    /// Delivers part of some store, if there is one of this pace.
    pub fn deliver_any(&mut self, pace: Pace) -> bool {
        if !self.transit.has(pace) {
            return false;
        }
        let (parcel, sender) = self.transit.take_any(pace, &mut self.rng);
        self.deliver(&parcel);
        if let Some(block) = sender {
            self.blocks[block].lines_in_transit -= 1;
            self.close_if_done(block);
        }
        true
    }

    /// Delivers all that a live block has on its way to `line`.
    pub fn deliver_line(&mut self, block: BlockId, line: u64) {
        if let Some(parcel) = self.transit.take(block, line) {
            self.deliver(&parcel);
            self.blocks[block].lines_in_transit -= 1;
        }
    }

    pub fn close_if_done(&mut self, id: BlockId) {
        if self.blocks[id].live_threads == 0 && self.blocks[id].lines_in_transit == 0 {
            let Block { queue, launch, .. } = self.blocks.remove(id);
            self.queues[queue].launch(launch).open_blocks -= 1;
            if !self.queues[queue].has_launch_after(launch) {
                self.deliver_stragglers(queue, u64::MAX);
            }
            if self.blocks.is_empty() {
                self.stale.clear();
            }
            self.advance_queue(queue);
        }
    }

    /// Keeps the first fault only: later ones may follow from it.
    pub fn fail(&mut self, kind: FaultKind, detail: String) {
        self.fault.get_or_insert(Fault { kind, seed: self.config.seed, detail });
    }

    pub fn fail_at(&mut self, id: ThreadId, site: Site, Violation(kind, what): Violation) {
        let detail = format!("{} at {site}: {what}", self.describe(id));
        self.fail(kind, detail);
    }

    pub fn describe(&mut self, id: ThreadId) -> String {
        let ThreadRecord { block, index: thread, .. } = self.threads[id];
        let Block { queue, launch, index: block, .. } = self.blocks[block];
        let name = self.queues[queue].launch(launch).launch.name;
        format!("{name} on queue {queue}, block {block}, thread {thread}")
    }

    pub fn deliver(&mut self, parcel: &Parcel) {
        match self.memory.access(parcel.line, parcel.end(), |line| parcel.land(line)) {
            Ok(old) => self.stale.record(old),
            Err(Violation(kind, what)) => self.fail(kind, format!("a late store arrived: {what}")),
        }
        self.wake_watchers(parcel.line);
    }
}
