//! What every collective launch does around its data: compare the call, and poison the outputs if
//! it fails.
//!
//! A launch has one cluster more than its *data blocks*. One warp of that, in the *signature
//! block*, [compares the signatures](super::signature) while the data moves, so the comparison adds
//! no latency. A difference ends the data blocks' waits as a timeout does.
//!
//! # Why the poison is the last word
//!
//! Some warps may have written their part of the outputs, rightly or not, when another gives up.
//! So each data warp adds a share to an exit count after its last store, and the signature warp
//! subtracts them all. The count is spread over several words, and between launches it sums to 0.
//!
//! The first warp that ends in failure waits for that sum. Its own share is in, so it sees 0 only
//! once every share is. That wait ends, because all other waits do once the rank has failed. A
//! fence before each share would lengthen every call. In its place the warp waits [`SETTLE_NS`]
//! more, and we rely on a store that has been issued having landed by then.
//!
//! The signature warp writes no output, so it subtracts while its signatures travel. If it fails only
//! after a data warp has poisoned the outputs, it poisons them again.

use super::device_comm::{DeviceComm, STATE_WORDS};
use super::phase::{self, SHARE};
use super::signature;
use crate::arch::target::no_unroll;
use crate::span::Span;
use crate::unroll::{rolled, unroll};
use crate::{Global, Pack, SyncCounts, Thread, warp};

/// The word after [`LOST_WORD`](super::wait::LOST_WORD) has the milliseconds after which a failed
/// launch traps, which fails every later wait in its CUDA context. The host may change it meanwhile.
pub const TRAP_WORD: usize = 2;
pub const NO_TRAP: u32 = 0;

/// A hundred times the latency of a store.
pub const SETTLE_NS: u64 = 100_000;

/// What [`run`] adds to a kernel: two votes in the exit of its data warps, and two in that of its signature warp.
pub const SYNC_COUNTS: SyncCounts = SyncCounts::NONE.votes(4);

/// Runs a whole kernel. `data` gets the data blocks as its grid, and returns whether this thread
/// knows that the rank has given up. With `EXACT`, the world is at most a warp.
///
/// # Safety
/// Every thread of the grid calls this once, before it touches global memory. `comm` describes a
/// live communicator and this launch, which has whole warps, and the call's outputs are live.
#[inline(always)]
pub unsafe fn run<const EXACT: bool>(
    t: Thread<'_>,
    comm: &DeviceComm,
    data: impl FnOnce(Thread<'_>) -> bool,
) {
    // SAFETY: the caller has the same duties.
    unsafe { run_or::<EXACT>(t, comm, data, || poison_all(t, comm.call.outputs)) }
}

/// [`run`] for a call with more outputs than `comm` names. After a failure, one warp calls `on_failure`,
/// which must poison them all.
///
/// # Safety
/// As there.
#[inline(always)]
pub unsafe fn run_or<const EXACT: bool>(
    t: Thread<'_>,
    comm: &DeviceComm,
    data: impl FnOnce(Thread<'_>) -> bool,
    on_failure: impl FnOnce(),
) {
    // SAFETY: the caller has the same duties, and each warp takes one branch as a whole.
    unsafe {
        // The branches do not join again, or `ptxas` would take the data's for divergent, and use
        // more registers in it.
        if t.block() >= comm.data_blocks {
            if (t.block() == comm.data_blocks) & (t.warp() == 0) {
                let add_shares = || {
                    phase::complete_shares(t, comm);
                    if t.index() == 0 {
                        let data_warps = comm.data_blocks * (t.block_size() / warp::SIZE);
                        t.add(comm.exit_word(0), (SHARE * data_warps).wrapping_neg());
                    }
                };
                let has_failed = match EXACT {
                    true => signature::exchange::<1>(t, comm, None, add_shares),
                    false => signature::exchange::<2>(t, comm, None, add_shares),
                };
                exit::<false>(t, comm, has_failed, on_failure);
            }
            return;
        }
        let has_failed = data(t.within(comm.data_blocks, comm.data_clusters));
        exit::<true>(t, comm, has_failed, on_failure);
    }
}

/// A collective's [`Kernel::run`](crate::Kernel::run), which is [`run`] with the arguments' `comm`.
/// `$data` may rest on the conditions of the kernel's launch.
macro_rules! run_fn {
    ($exact:tt, |$t:ident, $args:ident| $data:expr) => {
        #[inline(always)]
        unsafe fn run($t: $crate::Thread<'_>, $args: &Self::Args) {
            // SAFETY: the launch meets the conditions of the arguments.
            unsafe {
                $crate::protocol::launch::run::<$exact>(
                    $t,
                    &$args.comm,
                    #[inline(always)]
                    |$t| $data,
                )
            }
        }
    };
}

pub(crate) use run_fn;

/// Ends a warp. If any lane `has_failed`, `on_failure` poisons the outputs. A data warp adds its share
/// to the exit count and, if the launch flips the [phase], to that too.
///
/// # Safety
/// As for [`run`], and the whole warp makes this call. The launch's shares sum to 0.
#[inline(always)]
pub unsafe fn exit<const HAS_DATA: bool>(
    t: Thread<'_>,
    comm: &DeviceComm,
    has_failed: bool,
    on_failure: impl FnOnce(),
) {
    // SAFETY: the caller brings the warp, and vouches for the memory.
    unsafe {
        let mut is_first = false;
        if t.any(has_failed) {
            core::hint::cold_path();
            is_first = t.any(t.lane() == 0 && t.fetch_or(comm.election_word(), 1) == 0);
        }
        if HAS_DATA && t.lane() <= comm.flips_phase {
            let word = t.block() % STATE_WORDS;
            t.add(if t.lane() == 0 { comm.exit_word(word) } else { comm.state_word(word) }, SHARE);
        }
        if is_first {
            core::hint::cold_path();
            if t.lane() == 0 {
                wait_for_other_warps(t, comm);
            }
            t.warp_barrier();
            on_failure();
            if t.lane() == 0 {
                t.store_relaxed(comm.election_word(), 0);
                trap_if_asked(t, comm);
            }
        }
    }
}

#[inline(always)]
unsafe fn wait_for_other_warps(t: Thread<'_>, comm: &DeviceComm) {
    loop {
        let mut sum = 0u32;
        for word in rolled(0, STATE_WORDS) {
            // SAFETY: the communicator is live.
            sum = sum.wrapping_add(unsafe { t.load_relaxed(comm.exit_word(word)) });
        }
        if sum == 0 {
            break;
        }
        t.idle(u64::MAX);
    }
    let settled = t.clock_ns() + SETTLE_NS;
    while t.clock_ns() < settled {
        t.idle(settled);
    }
}

/// [`poison`] for several spans, with one copy of its code.
///
/// # Safety
/// As there.
#[inline(always)]
pub(crate) unsafe fn poison_all<const N: usize>(t: Thread<'_>, spans: [Span; N]) {
    for turn in rolled(0, N as u32) {
        // An index that is not a constant would put the spans in local memory.
        let Span { mut start, mut bytes } = spans[0];
        unroll!(k < N => {
            start = if turn == k as u32 { spans[k].start } else { start };
            bytes = if turn == k as u32 { spans[k].bytes } else { bytes };
        });
        // SAFETY: the caller has the same duties.
        unsafe { poison(t, Span { start, bytes }) };
    }
}

/// Sets every bit of a span whose address and size may be odd.
///
/// # Safety
/// The span is live, and one whole warp makes this call.
#[inline(always)]
pub(crate) unsafe fn poison(t: Thread<'_>, Span { start, bytes }: Span) {
    let (start, lane): (Global<u8>, _) = (start.cast(), u64::from(t.lane()));
    let head = (start.address().wrapping_neg() % Pack::BYTES).min(bytes);
    let tail = bytes - (bytes - head) % Pack::BYTES;
    // SAFETY: every store lies in the span, and the packs are aligned.
    unsafe {
        // Half of the warp takes the bytes before the packs, and half those after them.
        let (byte, end) =
            if lane < Pack::BYTES { (lane, head) } else { (tail + lane - Pack::BYTES, bytes) };
        if byte < end {
            t.store(start.at(byte), u8::MAX);
        }
        let mut at = head + lane * Pack::BYTES;
        while at < tail {
            no_unroll();
            t.store(start.at(at).cast(), Pack([u32::MAX; 4]));
            at += u64::from(warp::SIZE) * Pack::BYTES;
        }
    }
}

#[inline(always)]
unsafe fn trap_if_asked(t: Thread<'_>, comm: &DeviceComm) {
    let start = t.clock_ns();
    loop {
        // SAFETY: the communicator is live.
        let asked = unsafe { t.load_relaxed(comm.status.at(TRAP_WORD as u64)) };
        if asked == NO_TRAP {
            return;
        }
        let deadline = start + u64::from(asked) * 1_000_000;
        if t.clock_ns() >= deadline {
            return t.trap();
        }
        t.idle(deadline);
    }
}
