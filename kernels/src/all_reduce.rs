//! An all-reduce within a kernel of your own, which saves the launch of a separate one.
//!
//! The host's `Launch::enqueue_with_all_reduce` gives an [`AllReduce`] to put into the kernel's arguments. The call is
//! the one-shot sum of `Communicator::all_reduce`, with its bits, its signature and its deadline. So a peer may
//! make that call in its place.
//!
//! ```
//! use rankfold_kernels::all_reduce::AllReduce;
//! use rankfold_kernels::{Bf16, Kernel, SliceMut, Thread};
//!
//! #[derive(Clone, Copy)]
//! #[repr(C)]
//! pub struct Args {
//!     all_reduce: AllReduce<Bf16>,
//!     output: SliceMut<Bf16>,
//! }
//!
//! /// Sums each rank's number. A launch has a thread for each eight values.
//! pub struct SumOfRanks;
//!
//! impl Kernel for SumOfRanks {
//!     type Args = Args;
//!
//!     #[inline(always)]
//!     unsafe fn run(t: Thread<'_>, args: &Args) {
//!         // SAFETY: every thread comes here, and each vec8 has one thread on every rank.
//!         unsafe {
//!             args.all_reduce.run(t, #[inline(always)] |t, exchange| {
//!                 let vec8 = t.block() * t.block_size() + t.index();
//!                 let sums = exchange.sum(Some(vec8), [args.all_reduce.rank() as f32; 8]);
//!                 args.output.set_eight(t, 8 * u64::from(vec8), sums);
//!             })
//!         }
//!     }
//! }
//! ```

use core::marker::PhantomData;

use crate::float::FloatType;
use crate::protocol::device_comm::{DeviceComm, NEAR};
use crate::protocol::lamport::{Lamport, Payload};
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::reduce_op::ReduceOp::Sum;
use crate::unroll::unroll;
use crate::{Pack, Summable, SyncCounts, Thread};

/// Those of [`AllReduce::run`].
pub const SYNC_COUNTS: SyncCounts = EXACT_SYNC_COUNTS.barriers(1);

/// The same for an [`ExactAllReduce`].
pub const EXACT_SYNC_COUNTS: SyncCounts = launch::SYNC_COUNTS;

/// One launch's handle to an all-reduce of values of `T`, among any number of ranks on one machine.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AllReduce<T, const N: usize = 4, const EXACT: bool = false> {
    comm: DeviceComm,
    /// The packs that the values take.
    columns: u32,
    element: PhantomData<T>,
}

/// The same among exactly `WORLD` ranks, up to 8, over peer memory. It has no loop over the ranks.
pub type ExactAllReduce<T, const WORLD: usize> = AllReduce<T, WORLD, true>;

/// A thread's way to the other ranks during [`AllReduce::run`].
pub struct Exchange<'a, T, const N: usize = 4, const EXACT: bool = false> {
    t: Thread<'a>,
    comm: &'a DeviceComm,
    columns: u32,
    /// Nothing looks at it before a sum or the exit, so its load overlaps the kernel's own.
    phase: Phase,
    element: PhantomData<T>,
}

/// The same for packs of a type that is known at run time, each of which is a column of one round.
pub(crate) struct Columns<'a, const N: usize, const EXACT: bool> {
    pub lamport: Lamport<'a, N, EXACT>,
    pub count: u32,
}

impl<T: Summable, const N: usize, const EXACT: bool> AllReduce<T, N, EXACT> {
    /// # Safety
    /// `comm` describes a live communicator and the launch that gets this, as an `EXACT` kernel needs if this is one.
    /// The columns fit a Lamport buffer.
    #[doc(hidden)]
    pub unsafe fn new(comm: DeviceComm, columns: u32) -> Self {
        const { assert!(1 <= N && N <= NEAR, "an all-reduce visits 1 to 8 ranks at a time") };
        Self { comm, columns, element: PhantomData }
    }

    /// This rank's number, from 0.
    #[inline(always)]
    pub fn rank(&self) -> u32 {
        self.comm.rank
    }

    /// The number of ranks.
    #[inline(always)]
    pub fn world_size(&self) -> u32 {
        self.comm.world
    }

    /// Runs the whole kernel. It waits for the previous launch, and then gives `body` a thread of the grid that
    /// you asked for. The launch has one more block, which compares the ranks' calls and does not run `body`. So take
    /// the grid's size from that thread, not from `t`.
    ///
    /// If the call fails, the sums are not data, and the buffers that the launch writes end as all-ones bytes.
    ///
    /// # Safety
    /// Every thread makes this call once, with the launch's own handle, and touches global memory only within it.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        t: Thread<'_>,
        body: impl FnOnce(Thread<'_>, &mut Exchange<'_, T, N, EXACT>),
    ) {
        // SAFETY: the host has made the handle for this launch, and the caller brings every thread.
        unsafe {
            launch::run::<EXACT>(
                t,
                &self.comm,
                #[inline(always)]
                |t| {
                    let Self { ref comm, columns, element } = *self;
                    let phase = Phase::read(t, comm, columns);
                    Lamport::<N, EXACT>::begin(t, comm);
                    let mut exchange = Exchange { t, comm, columns, phase, element };
                    body(t, &mut exchange);
                    exchange.phase.has_failed()
                },
            )
        }
    }
}

impl<T: Summable, const N: usize, const EXACT: bool> Exchange<'_, T, N, EXACT> {
    /// Contributes this rank's eight `values` from `8 * vec8` on, and waits for their sums over all ranks. The values
    /// are rounded to `T`, added in `f32` in the order of the ranks, and rounded again.
    ///
    /// A lane without a vec8, or with one past the call's length, sends nothing and gets unspecified values. So do
    /// the values past that length.
    ///
    /// # Safety
    /// All 32 lanes make this call. On every rank each vec8 comes to one such call, once. Every vec8 of a
    /// warp's call is above those of its earlier calls, and none waits at a barrier for a warp that is at a higher one.
    /// In any other order, the ranks can wait for each other until their deadline. A vec8 that comes twice can
    /// spoil a later call of the group.
    #[inline(always)]
    pub unsafe fn sum(&mut self, vec8: Option<u32>, values: [f32; 8]) -> [f32; 8] {
        let (each, mut packs) = (size_of::<T>() / 2, T::narrow_eight(values));
        let first = vec8.unwrap_or(u32::MAX).min(self.columns) * each as u32;
        let column = |k: usize| first + k as u32;
        let own = [Payload::new(packs[0]), Payload::new(packs[1])];
        // SAFETY: the caller brings the warp, and each column to one thread.
        unsafe {
            let lamport = Lamport::<N, EXACT>::in_phase(self.t, self.comm, self.phase);
            let mut columns = Columns { lamport, count: self.columns };
            unroll!(k < size_of::<T>() / 2 => { columns.send(column(k), own[k % 2]) });
            unroll!(k < size_of::<T>() / 2 => { packs[k % 2] = columns.take_sum(column(k), own[k % 2], T::DTYPE) });
            self.phase = self.phase.or_failed(columns.lamport.has_expired());
        }
        T::widen_eight(packs)
    }
}

// A column past the end is no thread's. Each other is one thread's on every rank, which sends in it and then takes it.
impl<const N: usize, const EXACT: bool> Columns<'_, N, EXACT> {
    #[inline(always)]
    pub unsafe fn send(&mut self, column: u32, own: Payload) {
        self.lamport.has_column = column < self.count;
        let slot = self.lamport.slot(column, self.lamport.ranks.0.rank);
        // SAFETY: the slot lies in the buffer, and the caller vouches for the peers.
        unsafe { self.lamport.broadcast(slot, own, false) }
    }

    /// # Safety
    /// The whole warp makes this call.
    #[inline(always)]
    pub unsafe fn take_sum(&mut self, column: u32, own: Payload, dtype: FloatType) -> Pack {
        self.lamport.has_column = column < self.count;
        // SAFETY: the column's slots lie in the buffer, and the caller vouches for the rest.
        unsafe {
            self.lamport.take_and_fold(column, own, self.lamport.skipped_rank(false), dtype, Sum)
        }
    }
}
