//! The kernel that stands for the GEMM before a call, and writes the call's input.

use rankfold::internal::{load, multiprocessors};
use rankfold::{Function, Queue, Result, Shape};
use rankfold_kernels::Global;
use rankfold_kernels::local::timing;
use rankfold_kernels::span::Span;

pub(super) struct Producer {
    queue: Queue,
    function: Function<Span>,
    /// Eight for each multiprocessor that falls to this rank.
    max_blocks: u32,
}

impl Producer {
    /// For one of a group's `queues`.
    pub fn new(queue: &Queue, queues: &[Queue]) -> Result<Self> {
        let sharing = queues.iter().filter(|other| other.device() == queue.device()).count();
        Ok(Self {
            queue: queue.clone(),
            function: load::<timing::Producer>(queue.device())?,
            max_blocks: 8 * multiprocessors(queue.device()) / sharing as u32,
        })
    }

    /// Writes `len` values of 16 bits over themselves.
    ///
    /// # Safety
    /// They are whole packs, which are live whenever the kernel runs.
    pub unsafe fn enqueue(&self, address: u64, len: usize) -> Result<()> {
        let input = Span { start: Global::new(address), bytes: 2 * len as u64 };
        match (len.div_ceil(1024) as u32).min(self.max_blocks) {
            0 => Ok(()),
            // SAFETY: the caller vouches for the memory.
            grid => unsafe { self.queue.launch(&self.function, Shape::new(grid, 128), &input) },
        }
    }
}
