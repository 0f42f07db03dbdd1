//! How a kernel tells the host that it gave up, and the host tells a kernel to.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rankfold_kernels::protocol::launch::{NO_TRAP, TRAP_WORD};
use rankfold_kernels::protocol::signature::Field;
use rankfold_kernels::protocol::wait::{
    ABORTED, ELSEWHERE, LOST, LOST_IN_WORLD, LOST_WORD, MISMATCH, MISMATCH_ELSEWHERE,
    POINT_TO_POINT, STALLED,
};

use super::trap;
use crate::backend::{HostWords, Stream};
use crate::log::log;
use crate::{Device, Error, Result, lock};

const CAUSE_WORD: usize = 0;
/// The count of resets, for kernels.
const RESETS_WORD: usize = 3;

/// How long a trap waits for its cause to be printed.
const PRINT_MS: u32 = 1000;

/// How long a rank waits for another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub collective: Duration,
    pub point_to_point: Duration,
}

/// What a failure does, if it traps.
#[derive(Clone, Copy)]
struct Trap {
    /// At least 1.
    delay_ms: u32,
    is_printed: bool,
}

/// One rank's status words. The rank's workspace and its queue share them, so that a failure is
/// reported even if the communicator is dropped first.
pub(crate) struct Status {
    words: Box<dyn HostWords>,
    /// The first two have a bit for each peer that has left.
    departed: Box<dyn HostWords>,
    /// Among the ranks of this machine, as a kernel names its peers.
    rank: usize,
    /// The number that this machine's first rank has in the whole world.
    first_rank: usize,
    pub timeouts: Timeouts,
    /// It is locked while the word for that changes.
    trap: Mutex<Option<Trap>>,
    /// The cause for the first rank of this machine that has left, or 0.
    loss: AtomicU32,
    /// The group's GPUs, once a call has let the peers write to this rank's buffers.
    writers: OnceLock<Vec<Device>>,
    /// Among ranks that have joined: whether a peer may still run kernels of the group.
    peers_remain: Mutex<Option<Box<dyn Fn() -> bool + Send>>>,
    reported: AtomicBool,
    closed: AtomicBool,
    released: AtomicBool,
    resets: AtomicU64,
}

impl Status {
    pub fn new(
        stream: &dyn Stream,
        rank: usize,
        first_rank: usize,
        timeouts: Timeouts,
    ) -> Result<Self> {
        Ok(Self {
            words: stream.host_words()?,
            departed: stream.host_words()?,
            rank,
            first_rank,
            timeouts,
            trap: Mutex::default(),
            loss: 0.into(),
            writers: OnceLock::new(),
            peers_remain: Mutex::default(),
            reported: false.into(),
            closed: false.into(),
            released: false.into(),
            resets: 0.into(),
        })
    }

    pub fn address(&self) -> u64 {
        self.words.address()
    }

    pub fn resets_address(&self) -> u64 {
        self.words.address() + 4 * RESETS_WORD as u64
    }

    pub fn departed_address(&self) -> u64 {
        self.departed.address()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        let Some(cause) = self.words.get(CAUSE_WORD).checked_sub(1) else { return Ok(()) };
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
        let (rank, peer, timeout) =
            (first + self.rank, first + number as usize % 256, self.timeouts.collective);
        let cause = match cause - number {
            0 if number >= POINT_TO_POINT => {
                return Error::Timeout { rank, peer, timeout: self.timeouts.point_to_point };
            }
            0 => return Error::Timeout { rank, peer, timeout },
            MISMATCH => {
                return Error::Mismatch {
                    rank,
                    peer,
                    difference: Some(Field::name_at(number >> 8)),
                };
            }
            MISMATCH_ELSEWHERE => {
                return Error::Mismatch { rank, peer: number as usize, difference: None };
            }
            ABORTED => return Error::Aborted { rank },
            LOST => return Error::RankLost { rank: peer },
            LOST_IN_WORLD => return Error::RankLost { rank: number as usize },
            ELSEWHERE => format!("rank {number} has given up"),
            STALLED if number == POINT_TO_POINT => {
                format!("NCCL did not finish within {:?}", self.timeouts.point_to_point)
            }
            STALLED => format!("NCCL did not finish within {timeout:?}"),
            _ => format!("NCCL failed with its code {number}"),
        };
        Error::OtherMachine { rank, cause }
    }

    /// Gives the kernels a cause to give up for, unless there is one.
    pub fn fail(&self, cause: u32) {
        if !self.has_failed() && !self.released.load(Acquire) {
            self.words.set(CAUSE_WORD, 1 + cause);
        }
    }

    /// The caller knows of this failure, so it needs no trap.
    pub fn abort(&self) {
        let _trap = lock(&self.trap);
        self.words.set(TRAP_WORD, NO_TRAP);
        self.fail(ABORTED);
    }

    /// Cuts short every wait of a collective from now on, and every other wait for `peer`, which was on
    /// this machine and has left. One thread makes all of these calls.
    pub fn lose(&self, peer: usize) {
        self.departed.set(peer / 32, self.departed.get(peer / 32) | 1 << (peer % 32));
        if self.words.get(LOST_WORD) == 0 {
            self.words.set(LOST_WORD, 1 + peer as u32);
        }
        self.note_loss(self.first_rank + peer);
    }

    /// Records that a rank of this machine has left, by its number in the whole world.
    pub fn note_loss(&self, rank: usize) {
        _ = self.loss.compare_exchange(0, LOST_IN_WORLD + rank as u32, Relaxed, Relaxed);
    }

    /// The cause for the first of those.
    pub fn loss(&self) -> Option<u32> {
        Some(self.loss.load(Relaxed)).filter(|&cause| cause != 0)
    }

    pub fn has_failed(&self) -> bool {
        self.words.get(CAUSE_WORD) != 0
    }

    /// Whether it has failed because some ranks' calls differ.
    pub fn is_mismatch(&self) -> bool {
        let kind = self.words.get(CAUSE_WORD).wrapping_sub(1) & !0xFFFF;
        kind == MISMATCH || kind == MISMATCH_ELSEWHERE
    }

    /// From now on, a launch that fails traps after `delay`, unless the rank is aborted first.
    pub fn trap_on_failure(self: &Arc<Self>, delay: Duration) {
        let mut trap = lock(&self.trap);
        if trap.is_none() {
            let delay_ms = delay.as_millis().clamp(1, u32::MAX.into()) as u32;
            *trap = Some(Trap { delay_ms, is_printed: false });
            self.words.set(TRAP_WORD, delay_ms.max(PRINT_MS));
            drop(trap);
            trap::watch(self);
        }
    }

    /// If a failure is about to trap, passes it to `print` with its delay, once.
    pub(super) fn announce_trap(&self, print: impl FnOnce(Error, Duration)) {
        if let Some(trap) = &mut *lock(&self.trap)
            && !trap.is_printed
            && self.words.get(TRAP_WORD) != NO_TRAP
            && let Err(error) = self.check()
        {
            print(error, Duration::from_millis(trap.delay_ms.into()));
            trap.is_printed = true;
            self.words.set(TRAP_WORD, trap.delay_ms);
        }
    }

    pub fn clear(&self) {
        let mut trap = lock(&self.trap);
        self.words.set(CAUSE_WORD, 0);
        *trap = trap.map(|trap| Trap { is_printed: false, ..trap });
        self.words.set(TRAP_WORD, trap.map_or(NO_TRAP, |trap| trap.delay_ms.max(PRINT_MS)));
        self.reported.store(false, Relaxed);
        self.words.set(RESETS_WORD, (self.resets.fetch_add(1, Relaxed) + 1) as u32);
    }

    /// How often it has been cleared.
    pub fn resets(&self) -> u64 {
        self.resets.load(Relaxed)
    }

    /// Records that ranks on `devices` write to this one's buffers. After a failure a late one can
    /// still do so, until the group is reset or gone.
    #[inline]
    pub fn expose_to(&self, devices: impl FnOnce() -> Vec<Device>) {
        self.writers.get_or_init(devices);
    }

    pub fn set_peers_remain(&self, test: Box<dyn Fn() -> bool + Send>) {
        *lock(&self.peers_remain) = Some(test);
    }

    /// Not empty while a peer may still write to the buffers of a call that failed. It has the GPUs of
    /// those in this process.
    pub(super) fn late_writers(&self) -> &[Device] {
        let may_run = || {
            !self.released.load(Acquire)
                || lock(&self.peers_remain).as_ref().is_some_and(|test| test())
        };
        self.writers.get().filter(|_| self.has_failed() && may_run()).map_or(&[], Vec::as_slice)
    }

    /// Records that no more calls can be made.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    /// Records that no kernel of the ranks of this set-up can run any more.
    pub fn release(&self) {
        if !self.has_failed() || self.writers.get().is_none() {
            lock(&self.peers_remain).take();
        }
        self.released.store(true, Release);
    }

    /// Whether the caller has heard of the failure by any way, or has brought it about.
    pub(super) fn is_known(&self) -> bool {
        self.reported.load(Relaxed) || self.words.get(CAUSE_WORD) == 1 + ABORTED
    }

    /// Whether a queue has nothing more to learn from it.
    pub(super) fn is_spent(&self, has_reported: bool) -> bool {
        (has_reported && self.closed.load(Relaxed) && self.late_writers().is_empty())
            || (self.released.load(Acquire) && !self.has_failed())
    }
}
