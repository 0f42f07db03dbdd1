//! The *phase*: how a launch learns which of the two Lamport buffers is its own.
//!
//! The top bit of a state word names the buffer of the next round. A launch flips it if it has an
//! odd number of rounds, and only after every block has read it. Both take one instruction in each
//! block: each adds a share, and the shares sum to 2³¹ only once all are in.
//!
//! Accesses to one word queue up, so a rank has [several](STATE_WORDS) that always agree between
//! launches, and the blocks take turns among them.

use super::device_comm::{DeviceComm, STATE_WORDS};
use super::wait::FAILED;
use crate::{Shared, Thread};

/// The shared memory that a [`PhaseRead`] takes, from offset 0.
pub const SHARED_BYTES: u32 = 4 * STATE_WORDS + 16;

/// Each state word of a fresh workspace. Its top bit is set so that the very first call wraps
/// around.
pub const INITIAL_STATE: u32 = PHASE_BIT;

const PHASE_BIT: u32 = 1 << 31;
const SHARE: u32 = FAILED << 1;
const SHARED_STATE: Shared<u32> = Shared::new(0);
const SINK: Shared<u32> = Shared::new(4 * STATE_WORDS);

/// Two reads of the state word that are still in flight. Start other loads before finishing them.
pub struct PhaseRead {
    /// In the threads that added a share.
    before_share: u32,
    after_previous_launch: u32,
}

/// What a [`PhaseRead`] says.
pub struct Round {
    /// The same for the whole grid.
    pub second_buffer: bool,
    /// True in every thread if an earlier launch gave up.
    pub failed: bool,
}

impl PhaseRead {
    /// Begins a collective kernel, and waits for the previous launch. Nothing else may touch global
    /// memory before this.
    ///
    /// The share is added before that wait, where it costs nothing. It cannot overtake a share of
    /// the launch before, because a block admits the next launch only once its own is in. PTX
    /// would ask for a fence there; we rely on the addition having returned its value.
    ///
    /// `arguments` mixes in words from the kernel's other arguments. Reading them here brings them
    /// into the constant cache during the wait, which saves 50 ns a call on an H100.
    ///
    /// # Safety
    /// Every thread of the grid calls this once, and then [`finish`](Self::finish). `comm`
    /// describes a live communicator, and the launch has whole warps and [`SHARED_BYTES`].
    #[inline(always)]
    pub unsafe fn start(
        t: Thread<'_>,
        comm: &DeviceComm,
        odd_rounds: bool,
        arguments: u32,
    ) -> Self {
        let mut before_share = 0;
        // SAFETY: the caller vouches for the state word and the shared memory.
        unsafe {
            let (word, blocks) = (t.block() % STATE_WORDS, t.grid_size());
            // Thread 0 serves the block's own word. Its neighbours serve those that have no block.
            let served = word + t.index();
            if t.index() == 0 || (t.block() == 0 && (blocks..STATE_WORDS).contains(&served)) {
                let others = blocks.saturating_sub(served + 1) / STATE_WORDS;
                let share = if t.block() == word { PHASE_BIT - SHARE * others } else { SHARE };
                before_share =
                    t.fetch_add(comm.state_word(served), if odd_rounds { share } else { 0 });
            }
            if t.index() == 0 {
                let workspaces = comm.near[0].address() ^ comm.near[6].address();
                let arguments = arguments ^ comm.near[2].address() as u32;
                t.store_shared(SINK, arguments ^ comm.rank ^ workspaces as u32);
            }
            t.wait_for_previous_launch();
            Self { before_share, after_previous_launch: t.load_relaxed(comm.state_word(word)) }
        }
    }

    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    pub unsafe fn finish(self, t: Thread<'_>, comm: &DeviceComm) -> Round {
        // SAFETY: the caller brings the whole block and the shared memory.
        let state = unsafe {
            // Only thread 0's is read. Storing the others' makes the barrier wait for their shares.
            if t.index() < STATE_WORDS {
                t.store_shared(SHARED_STATE.at(t.index()), self.before_share);
            }
            t.barrier();
            t.load_shared(SHARED_STATE)
        };
        // Coming after the wait, this also keeps a queue to two resident launches.
        if comm.admit_early != 0 {
            t.admit_next_launch();
        }
        Round {
            second_buffer: state & PHASE_BIT != 0,
            failed: (state | self.after_previous_launch) & FAILED != 0,
        }
    }
}
