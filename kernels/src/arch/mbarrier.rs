//! `st.async` and `mbarrier`: stores within a cluster that their receiver counts, from sm_90 on.
//!
//! A block waits for these without a [cluster barrier](Thread::cluster_barrier), whose fence waits
//! for all of a thread's earlier stores and takes 0.5 µs on an H100.

use super::Thread;
use crate::Shared;

/// Counts the bytes that are stored to its block, in *phases*. A phase ends once it is
/// [expected](Thread::mbarrier_expect) and just so many bytes have come, in whichever order.
#[repr(C, align(8))]
pub(crate) struct Mbarrier([u32; 2]);

impl Thread<'_> {
    /// Starts an mbarrier's first phase, which is even.
    ///
    /// Only a block's thread 0 may call this. PTX lets several lanes open an mbarrier each, but
    /// `compute-sanitizer`'s synccheck then overflows its table of them and fails the launch.
    ///
    /// # Safety
    /// As for [`store_shared`](Self::store_shared), in a cluster of several blocks. It is
    /// [published](Self::publish_mbarriers) before any use, and nothing else touches that place.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn mbarrier_init(self, mbarrier: Shared<Mbarrier>) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.mbarrier_init(mbarrier.offset_bytes()) }
    }

    /// A cluster barrier that orders only the opening of mbarriers, and so needs no such fence.
    ///
    /// # Safety
    /// Every thread of a cluster of several blocks reaches this same call.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn publish_mbarriers(self) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.publish_mbarriers() }
    }

    /// Stores to the shared memory of `block`, and has that block's `mbarrier` count it.
    ///
    /// # Safety
    /// `block` is in this cluster, and `to` in its memory. The mbarrier is open and in the phase
    /// that this store belongs to, and the block waits for that phase before it reads `to` or ends.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn st_async(
        self,
        block: u32,
        to: Shared<f32>,
        value: f32,
        mbarrier: Shared<Mbarrier>,
    ) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe {
            self.0.st_async(block, to.offset_bytes(), value.to_bits(), mbarrier.offset_bytes())
        }
    }

    /// Says how many bytes the current phase has in all.
    ///
    /// # Safety
    /// The mbarrier is open, one thread makes this call in each phase, and `bytes` is below 2²⁰.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn mbarrier_expect(self, mbarrier: Shared<Mbarrier>, bytes: u32) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.mbarrier_expect(mbarrier.offset_bytes(), bytes) }
    }

    /// Waits for the end of a phase, after which this thread may read what was stored in it.
    /// `parity` is 0 for an even phase, and otherwise 1.
    ///
    /// # Safety
    /// The mbarrier is open, that phase has begun, and the next cannot end before this call does.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn mbarrier_wait(self, mbarrier: Shared<Mbarrier>, parity: u32) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.mbarrier_wait(mbarrier.offset_bytes(), parity) }
    }
}
