//! How a kernel tells the host that it gave up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rankfold_kernels::local::train::expand::{NOT_ASCENDING, OUT_OF_RANGE};
use rankfold_kernels::protocol::wait::{ABORTED, ELSEWHERE, MISMATCH, MISMATCH_ELSEWHERE, STALLED};

use crate::backend::HostWord;
use crate::log::log;
use crate::{Error, Result};

/// One rank's status word. The rank's workspace and its queue share it, so that a timeout is
/// reported even if the communicator is dropped first.
pub(crate) struct Status {
    word: Box<dyn HostWord>,
    /// Among the ranks of this machine, as a kernel names its peers.
    rank: usize,
    /// The number that this machine's first rank has in the whole world.
    first_rank: usize,
    timeout: Duration,
    reported: AtomicBool,
    closed: AtomicBool,
    released: AtomicBool,
    resets: AtomicU64,
}

impl Status {
    pub fn new(word: Box<dyn HostWord>, rank: usize, first_rank: usize, timeout: Duration) -> Self {
        Self {
            word,
            rank,
            timeout,
            reported: false.into(),
            closed: false.into(),
            released: false.into(),
            resets: 0.into(),
            first_rank,
        }
    }

    pub fn address(&self) -> u64 {
        self.word.address()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        let Some(cause) = self.word.get().checked_sub(1) else { return Ok(()) };
        Err(self.report(cause))
    }

    #[cold]
    fn report(&self, cause: u32) -> Error {
        let error = self.error(cause);
        if !self.reported.swap(true, Relaxed) {
            log!(error, "{error}");
        }
        error
    }

    fn error(&self, cause: u32) -> Error {
        let (first, number) = (self.first_rank, cause % MISMATCH);
        let (rank, peer, timeout) = (first + self.rank, first + number as usize, self.timeout);
        let cause = match cause - number {
            0 => return Error::Timeout { rank, peer, timeout },
            MISMATCH => return Error::Mismatch { rank, peer },
            ABORTED => return Error::Aborted { rank },
            ELSEWHERE => format!("rank {number} has given up"),
            MISMATCH_ELSEWHERE => "a rank there made a different call".into(),
            STALLED => format!("NCCL did not finish within {timeout:?}"),
            _ => format!("NCCL failed with its code {number}"),
        };
        Error::OtherMachine { rank, cause }
    }

    /// Gives the kernels a cause to give up for, unless there is one.
    pub fn fail(&self, cause: u32) {
        if !self.has_failed() && !self.released.load(Acquire) {
            self.word.set(1 + cause);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.word.get() != 0
    }

    pub fn clear(&self) {
        self.word.set(0);
        self.reported.store(false, Relaxed);
        self.resets.fetch_add(1, Relaxed);
    }

    /// How often it has been cleared.
    pub fn resets(&self) -> u64 {
        self.resets.load(Relaxed)
    }

    /// Notes that no more calls can be made.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    /// Notes that no kernel can write to it any more.
    pub fn release(&self) {
        self.released.store(true, Release);
    }

    /// Whether a queue has nothing more to learn from it.
    pub fn is_spent(&self) -> bool {
        let is_known = self.reported.load(Relaxed) || self.word.get() == 1 + ABORTED;
        let is_old_news = self.closed.load(Relaxed) && is_known;
        is_old_news || (self.released.load(Acquire) && self.word.get() == 0)
    }
}

/// The word in which a queue's expansions of sparse buffers report indices that they cannot use.
pub(crate) struct IndexStatus(pub Box<dyn HostWord>);

impl IndexStatus {
    /// Reports a fault once.
    pub fn take(&self) -> Result<()> {
        let cause = match self.0.get() {
            0 => return Ok(()),
            NOT_ASCENDING => "do not ascend strictly",
            OUT_OF_RANGE => "lie past the end of the output",
            _ => "are fewer than its count",
        };
        self.0.set(0);
        Err(Error::BadIndices { cause })
    }
}
