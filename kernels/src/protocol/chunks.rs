//! Cutting a message into chunks that fit a Lamport buffer, and a walk through them.

use crate::Thread;

/// A message as equal chunks of *units*: columns in a plain all-reduce, and rows in a fused one.
///
/// A *column* is one thread's step of work, with one slot of a Lamport buffer for each rank. The
/// last chunk may reach past the message. Its spare units are exchanged all the same, because reuse
/// of the Lamport buffers [rests on that](super::lamport).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Chunks {
    /// The units of all chunks together.
    pub total: u64,
    /// The units of one chunk.
    pub each: u32,
}

impl Chunks {
    /// Cuts `units`, at least 1, into the fewest chunks of at most `limit`. If there are several,
    /// each is a multiple of `granule`, as `limit` must be.
    pub fn new(units: u64, limit: u32, granule: u32) -> Self {
        let count = units.div_ceil(limit.into());
        let each =
            if count == 1 { units } else { units.div_ceil(count).next_multiple_of(granule.into()) };
        Self { total: count * each, each: each as u32 }
    }

    /// The number of chunks.
    pub fn count(self) -> u64 {
        self.total / u64::from(self.each)
    }
}

/// One thread's place in the message. It visits the same units of every chunk, in rising order.
///
/// All threads of a block take the same number of steps, so that all reach the barriers between
/// chunks.
#[derive(Clone, Copy)]
pub struct Cursor {
    /// The block's first unit within the chunk.
    start: u32,
    /// The same within the whole message.
    start_in_message: u64,
    first: u32,
    stride: u32,
    offset: u32,
}

impl Cursor {
    /// Gives each thread units of its own. The launch must have no block without any.
    #[inline(always)]
    pub fn by_thread(t: Thread<'_>) -> Self {
        Self::new(t.block() * t.block_size(), t.grid_size() * t.block_size(), t.index())
    }

    /// Gives each cluster units of its own. The launch must have no cluster without any.
    #[inline(always)]
    pub fn by_cluster(t: Thread<'_>) -> Self {
        Self::new(t.cluster(), t.cluster_count(), 0)
    }

    /// The step after this one, which may be [past the end](Self::is_past_end).
    #[inline(always)]
    #[must_use]
    pub fn next(self, chunks: Chunks) -> Self {
        let (start, step) = if self.start + self.stride < chunks.each {
            (self.start + self.stride, self.stride)
        } else {
            (self.first, chunks.each - self.start + self.first)
        };
        Self { start, start_in_message: self.start_in_message + u64::from(step), ..self }
    }

    /// The same for the whole block.
    #[inline(always)]
    pub fn is_past_end(self, chunks: Chunks) -> bool {
        self.start_in_message >= chunks.total
    }

    /// Whether this step, which follows `previous`, lies in a new chunk. The same for the whole
    /// block.
    #[inline(always)]
    pub fn starts_chunk(self, previous: Self) -> bool {
        self.start <= previous.start
    }

    /// Whether this thread has work at this step.
    #[inline(always)]
    pub fn has_unit(self, chunks: Chunks) -> bool {
        self.in_chunk() < chunks.each
    }

    /// The thread's unit within the chunk.
    #[inline(always)]
    pub fn in_chunk(self) -> u32 {
        self.start + self.offset
    }

    /// The thread's unit within the whole message.
    #[inline(always)]
    pub fn in_message(self) -> u64 {
        self.start_in_message + u64::from(self.offset)
    }

    #[inline(always)]
    fn new(first: u32, stride: u32, offset: u32) -> Self {
        Self { start: first, start_in_message: first.into(), first, stride, offset }
    }
}
