//! Queues, and the launches on them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indexmap::IndexMap;
use rankfold_kernels::Thread;
use rustc_hash::FxBuildHasher;

use crate::threads::ThreadId;
use crate::transit::Parcel;

/// A queue's number, in order of creation.
pub type QueueId = usize;

/// One kernel launch.
#[derive(Clone)]
pub struct Launch {
    /// The kernel's name, for reports.
    pub name: &'static str,
    /// The number of blocks, at least 1.
    pub grid: u32,
    /// The threads in each block, from 1 to 1024.
    pub block: u32,
    /// The blocks in each cluster, which divide the grid.
    pub cluster: u32,
    /// The shared memory of each block.
    pub shared_bytes: u32,
    /// Whether it may start once the previous launch admits it, before that one has ended.
    pub dependent: bool,
    /// What each thread runs.
    pub body: Arc<dyn Fn(Thread<'_>) + Send + Sync>,
}

/// What a queue does, in order.
#[derive(Clone)]
pub enum Command {
    /// Runs a kernel.
    Launch(Launch),
    /// Frees the allocation that starts at this address.
    Free(u64),
    /// Sets an event.
    Record(Arc<AtomicBool>),
    /// Goes on once an event is set.
    Await(Arc<AtomicBool>),
}

/// A launch that has begun.
pub(crate) struct Running {
    /// Counts the launches of the queue.
    pub number: u64,
    pub launch: Launch,
    pub started_blocks: u32,
    /// Blocks that have not ended, or still have stores on their way.
    pub open_blocks: u32,
    /// Blocks that have neither ended nor admitted the next launch.
    pub withholding: u32,
    /// Threads that wait for the previous launch.
    pub waiting: Vec<ThreadId>,
}

pub(crate) struct Queue {
    pub gpu: usize,
    pub commands: VecDeque<Command>,
    /// Oldest first. Launches end in order.
    pub running: VecDeque<Running>,
    /// By line, the [stores](crate::stragglers) that have outlasted their blocks, with their launch.
    pub stragglers: IndexMap<u64, (u64, Parcel), FxBuildHasher>,
    launches: u64,
}

impl Queue {
    pub fn new(gpu: usize) -> Self {
        let (commands, running, stragglers) = Default::default();
        Self { gpu, commands, running, stragglers, launches: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.commands.is_empty() && self.running.is_empty()
    }

    pub fn launch(&mut self, number: u64) -> &mut Running {
        let oldest = self.running[0].number;
        &mut self.running[(number - oldest) as usize]
    }

    /// Whether a later launch has yet to end, with no other command before it.
    pub fn has_launch_after(&self, number: u64) -> bool {
        matches!(self.commands.front(), Some(Command::Launch(_)))
            || self.running.iter().any(|later| later.number > number && later.open_blocks > 0)
    }

    /// The launch that has blocks yet to start. Only the newest can.
    pub fn starting(&self) -> Option<&Running> {
        self.running.back().filter(|running| running.started_blocks < running.launch.grid)
    }

    /// Retires and begins what it can. Returns the threads whose previous launch has ended, and
    /// whether it set an event.
    pub fn advance(&mut self, mut free: impl FnMut(u64)) -> (Vec<ThreadId>, bool) {
        let mut has_recorded = false;
        while self.running.pop_front_if(|running| running.open_blocks == 0).is_some() {}
        let released = self.running.front_mut().map(|oldest| std::mem::take(&mut oldest.waiting));
        loop {
            let previous = self.running.back();
            let may_begin = |command: &mut Command| match (previous, command) {
                (None, Command::Await(event)) => event.load(Relaxed),
                (None, _) => true,
                (Some(previous), Command::Launch(next)) => {
                    next.dependent && previous.withholding == 0
                }
                (Some(_), _) => false,
            };
            match self.commands.pop_front_if(may_begin) {
                Some(Command::Free(address)) => free(address),
                Some(Command::Launch(launch)) => self.begin(launch),
                Some(Command::Record(event)) => has_recorded |= !event.swap(true, Relaxed),
                Some(Command::Await(_)) => {}
                None => return (released.unwrap_or_default(), has_recorded),
            }
        }
    }

    fn begin(&mut self, launch: Launch) {
        self.running.push_back(Running {
            number: self.launches,
            started_blocks: 0,
            open_blocks: launch.grid,
            withholding: launch.grid,
            waiting: Vec::new(),
            launch,
        });
        self.launches += 1;
    }
}
