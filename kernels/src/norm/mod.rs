//! Residual add and RMSNorm: alone, fused into the all-reduce, and split from it.
//!
//! One cluster, which may be a single block, takes a whole row. A `source` says where the row's
//! summed packs come from, and the `epilogue` what becomes of them. As in the plain all-reduce, the
//! variants of one algorithm are the same on the wire, and an `EXACT` one serves `N` ranks only. It
//! also needs a [staged](Rows::staged) launch, and may need [one load](takes_one_load).
//!
//! The kernels here have no option but the bias. All others are in [`fusions`].

mod epilogue;
pub mod fusions;
pub mod over_channels;
mod place;
mod row_sum;
pub mod small;
mod source;

use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::lamport::{Lamport, first_slot};
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::protocol::two_shot::load_batch;
use crate::protocol::wait::FAILED;
use crate::reduce_op::ReduceOp;
use crate::span::Window;
use crate::{Global, Kernel, Pack, Thread};
use epilogue::Epilogue;
pub use epilogue::shared_bytes;
use place::Place;
pub use place::takes_one_load;
use source::{Input, Source};

/// The packs in a column of [`Alone`].
pub const ALONE_WIDTH: u32 = 4;

const ONE_SHOT_REGISTERS: [u32; 3] = [48, 56, 72];
const TWO_SHOT_REGISTERS: [u32; 3] = [48, 72, 96];

/// The buffers and the geometry of one call.
///
/// A launch is sound if each buffer holds `count` rows, or one for `weight` and `bias`; an output
/// overlaps nothing but an input that it equals; the blocks are whole warps; a cluster's threads
/// cover a row's columns in `loads` steps, and exactly `covered_packs`; every cluster has a row;
/// and the launch has [`shared_bytes`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rows {
    pub input: Global<Pack>,
    pub output: Global<Pack>,
    pub residual: Global<Pack>,
    pub new_residual: Global<Pack>,
    pub weight: Global<Pack>,
    /// 0 if there is none.
    pub bias: Global<Pack>,
    pub count: u64,
    pub chunks: Chunks,
    pub row_bytes: u32,
    /// The columns of a row: a multiple of the slot stride, so the last may hold padding.
    pub columns: u32,
    /// The columns of a row that each thread takes.
    pub loads: u32,
    /// A cluster's threads, times `loads`, times the packs in a column. It may exceed a row's.
    pub covered_packs: u32,
    /// Non-zero if residual and weights are prefetched into shared memory, which needs every buffer
    /// and row to be whole packs.
    pub staged: u32,
    /// The elements of a row.
    pub hidden: f32,
    pub epsilon: f32,
    /// -0 if there is none, because adding that changes no weight.
    pub weight_offset: f32,
    pub dtype: FloatType,
}

/// A launch is sound if `rows` is, `comm` describes a live communicator, and a chunk fits the
/// Lamport buffer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub rows: Rows,
}

/// A launch is sound if `rows` is, and the state word is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AloneArgs {
    pub rows: Rows,
    /// 0, or a state word of the communicator whose all-reduce came before. If that has failed, it
    /// has poisoned the outputs, and they stay so.
    pub state: Global<u32>,
}

/// No all-reduce: the input is the sum.
pub struct Alone<const STAGED: bool>;

/// Fused into one-shot.
pub struct OneShot<const N: usize, const EXACT: bool>;

/// Fused into two-shot.
pub struct TwoShot<const N: usize, const EXACT: bool>;

/// The first half of the split form: a two-shot of one chunk that leaves its results in the Lamport
/// buffers, and its round open. Its grid is that of a plain all-reduce over all the rows' columns.
pub struct Exchange<const N: usize, const EXACT: bool>;

/// The second half, which must be the rank's next collective kernel.
///
/// The two are one round. Each clears the slots that it takes, and only this one flips the
/// phase, so both use the same buffer.
pub struct Finish<const N: usize, const EXACT: bool>;

impl<const STAGED: bool> Kernel for Alone<STAGED> {
    type Args = AloneArgs;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, &AloneArgs { ref rows, state }: &AloneArgs) {
        let (wait, open) = (|| t.wait_for_previous_launch(), |()| source::Local);
        // SAFETY: the launch meets the conditions of `Rows`, and every thread makes these calls.
        unsafe {
            if !state.is_null() {
                wait();
                if t.load_relaxed(state) & FAILED != 0 {
                    return;
                }
            }
            if STAGED {
                let at = Place::<{ ALONE_WIDTH as usize }, true>::new(t, rows, ALONE_WIDTH);
                normalise::<_, _, false, _, _>(at, None, wait, open);
            } else {
                let at = Place::<2, false>::new(t, rows, ALONE_WIDTH);
                normalise::<_, _, false, _, _>(at, None, wait, open);
            }
        }
    }
}

macro_rules! collective {
    ($kernel:ident, $registers:expr, $batch:expr, |$ranks:pat_param| $width:expr, $source:expr) => {
        impl<const N: usize, const EXACT: bool> Kernel for $kernel<N, EXACT> {
            type Args = Args;
            const MAX_REGISTERS: u32 = registers(N, EXACT, $registers);

            #[inline(always)]
            unsafe fn run(t: Thread<'_>, args: &Args) {
                let Args { comm, rows } = args;
                let $ranks = Ranks::<N, EXACT>(comm);
                // SAFETY: the launch meets the conditions of `Args`, and every thread makes these
                // calls.
                unsafe {
                    launch::run::<EXACT>(
                        t,
                        comm,
                        #[inline(always)]
                        |t| {
                            normalise::<_, _, false, _, _>(
                                Place::<{ $batch }, EXACT>::new(t, rows, $width),
                                // A column of one pack has no other to count from.
                                ($batch > 1).then_some(comm.rank),
                                #[inline(always)]
                                || Phase::read(t, comm, rows.needed()),
                                #[inline(always)]
                                |phase| $source(Lamport::<N, EXACT>::open(t, comm, phase)),
                            )
                        },
                    );
                }
            }
        }
    };
}

collective!(OneShot, ONE_SHOT_REGISTERS, 1, |_| 1, source::OneShot::new);
collective!(
    TwoShot,
    TWO_SHOT_REGISTERS,
    N,
    |ranks| ranks.world(),
    source::TwoShot::<N, EXACT, true>::new
);
collective!(
    Finish,
    [48, 64, 96],
    N,
    |ranks| ranks.world(),
    source::TwoShot::<N, EXACT, false>::new
);

impl<const N: usize, const EXACT: bool> Kernel for Exchange<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    launch::run_fn!(EXACT, |t, args| Self::data(t, args));
}

impl<const N: usize, const EXACT: bool> Exchange<N, EXACT> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let rows = &args.rows;
        let (mut start, columns) = (t.block() * t.block_size(), rows.chunks.each * rows.columns);
        // SAFETY: the launch meets the conditions of `Args`, and each column is one thread's.
        unsafe {
            let mut lamport =
                Lamport::<N, EXACT>::open(t, &args.comm, Phase::read(t, &args.comm, rows.needed()));
            let world = lamport.ranks.world();
            while start < columns {
                let column = start + t.index();
                lamport.has_column = column < columns;
                let row = column / rows.columns.max(1);
                let first_pack = first_slot((column - row * rows.columns).into(), world) as u32;
                let (input, mut own) =
                    (rows.window(rows.input, row.into(), first_pack), Pack::ZERO);
                for first in lamport.ranks.batches() {
                    lamport.scatter(
                        column,
                        first,
                        load_batch::<N, EXACT>(t, input, (args.comm.rank, first), world),
                        &mut own,
                    );
                }
                lamport.reduce(column, own, true, rows.dtype, ReduceOp::Sum);
                start += t.grid_size() * t.block_size();
            }
            lamport.has_expired()
        }
    }
}

impl Rows {
    /// See [`Phase::read`].
    #[inline(always)]
    fn needed(&self) -> u32 {
        self.residual.address() as u32 ^ self.row_bytes ^ self.dtype as u32
    }

    /// One row of a buffer, from pack `index` on. Past the last row, it is empty.
    #[inline(always)]
    fn window(&self, buffer: Global<Pack>, row: u64, index: u32) -> Window {
        // One offset serves every buffer, which takes fewer registers than an address in each. The
        // mask changes no offset, and keeps LLVM from taking the sum apart again.
        let in_row = index * Pack::BYTES as u32;
        let offset = (row * u64::from(self.row_bytes) + u64::from(in_row)) & (u64::MAX >> 1);
        let start = buffer.cast::<u8>().at(offset);
        Window::new(start.cast(), self.row_bytes as i32 - in_row as i32).only_if(row < self.count)
    }
}

/// Takes each of the cluster's rows from the source that `open` gives. It gets a column's packs from
/// pack `origin` on. `wait` waits for the previous launch. Returns whether the rank has given up.
///
/// # Safety
/// The launch meets the conditions of `Rows`, and is staged if `FAST`. With `ONE_ROW`, no cluster
/// has a second. Every thread calls this.
#[inline(always)]
unsafe fn normalise<
    const N: usize,
    const FAST: bool,
    const ONE_ROW: bool,
    S: Source<N, FAST>,
    T,
>(
    at: Place<'_, N, FAST>,
    origin: Option<u32>,
    wait: impl FnOnce() -> T,
    open: impl FnOnce(T) -> S,
) -> bool {
    let chunks = at.rows.chunks;
    let mut row = Cursor::by_cluster(at.t);
    // SAFETY: all threads of a cluster take the same rows and the same steps in each.
    unsafe {
        row_sum::init_mbarriers(at.t);
        // This also has the addresses worked out during the wait, which saves 0.1 µs on an H100.
        if S::READS_INPUT {
            at.prefetch(at.rows.input, row.in_message());
        }
        at.prefetch(at.rows.residual, row.in_message());
        let waited = wait();
        // The loads are in flight while the phase is read or the round changes.
        let mut input = Input::new(at, row, S::READS_INPUT, origin);
        let mut epilogue = Epilogue::new(at);
        epilogue.fetch_residual(row.in_message());
        let mut source = open(waited);
        loop {
            source.send(&input);
            for load in 0..at.loads() {
                for first in at.batches() {
                    let sums = source.take(&input, load, first);
                    epilogue.absorb(row.in_message(), load, first, sums, !source.has_expired());
                }
            }
            epilogue.finish(row.in_message(), !source.has_expired());

            let next = row.next(chunks);
            if ONE_ROW || next.is_past_end(chunks) {
                return source.has_expired();
            }
            input = Input::new(at, next, S::READS_INPUT, origin);
            epilogue.fetch_residual(next.in_message());
            if next.starts_chunk(row) {
                source.next_round();
            }
            row = next;
        }
    }
}
