//! The norm with its fusions: MoE finalize as the input, a first norm before the residual, `f32`
//! weights, FP8 output, and a sharded residual.
//!
//! Each is a run-time branch that the whole grid takes alike, so one kernel for each algorithm serves
//! every combination. Only a decoding step with FP8 output has [one of its own](Small). A `FAST` or
//! `EXACT` kernel takes `bf16` rows of whole packs, in a staged launch with one load. The general one
//! takes all the rest, and is the same on the wire.

mod codes;
mod epilogue;
mod experts;
pub mod over_channels;
mod sharded;
mod small;
mod source;
mod staging;

use super::place::Place;
use super::{Rows, row_sum};
use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::chunks::Cursor;
use crate::protocol::device_comm::{DeviceComm, Ranks};
use crate::protocol::lamport::Lamport;
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::protocol::wait::FAILED;
use crate::{Global, Kernel, Pack, Thread};
pub use codes::{Codes, GROUP_LEN, Scaling};
use epilogue::Epilogue;
pub use experts::{BAD_INDEX, Experts, Finalize};
pub use sharded::Shards;
pub use small::Small;
use source::{Row, Source};
pub use staging::{planes, shared_bytes};

/// What a call has beside its [`Rows`].
///
/// A launch is sound if it meets the conditions of the rows and of each part, and no output overlaps
/// anything that is named here. A staged launch has shared memory for its [`planes`]. Of the others,
/// only one [over channels](over_channels) may stage.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fusions {
    pub experts: Experts,
    pub codes: Codes,
    /// The norm before the residual is added. Its weight is 0 if there is none.
    pub first_norm: Norm,
    /// Only [`Sharded`] reads them.
    pub shards: Shards,
    /// Non-zero if the rows' weight is `f32`, and their type is not.
    pub has_wide_weight: u32,
    /// If 0, the rows' output is only scratch.
    pub keeps_output: u32,
}

impl Fusions {
    /// Whether [`Small`] has all of them.
    pub fn are_only_codes(&self) -> bool {
        self.experts.top_k == 0 && self.first_norm.weight.is_null() && self.has_wide_weight == 0
    }
}

/// One norm's parameters, as in [`Rows`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Norm {
    pub weight: Global<Pack>,
    pub has_wide_weight: u32,
    pub epsilon: f32,
    pub weight_offset: f32,
}

/// As [`super::Args`], and the conditions of `fusions` hold too.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub rows: Rows,
    pub fusions: Fusions,
}

/// As [`super::AloneArgs`], and the conditions of `fusions` hold too.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AloneArgs {
    pub rows: Rows,
    pub fusions: Fusions,
    pub state: Global<u32>,
}

/// No all-reduce. A column is `N` packs.
pub struct Alone<const N: usize, const FAST: bool>;

/// Fused into one-shot.
pub struct OneShot<const N: usize, const EXACT: bool>;

/// Fused into two-shot.
pub struct TwoShot<const N: usize, const EXACT: bool>;

/// Between the two shots, each rank normalises only its own rows: see [`Shards`].
pub struct Sharded<const N: usize, const EXACT: bool>;

impl<const N: usize, const FAST: bool> Kernel for Alone<N, FAST> {
    type Args = AloneArgs;
    const MAX_REGISTERS: u32 = if FAST { 80 } else { 96 };

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, &AloneArgs { ref rows, ref fusions, state }: &AloneArgs) {
        let (rows, wait) = (&specialised::<FAST>(rows), || t.wait_for_previous_launch());
        // SAFETY: the launch meets the conditions of `AloneArgs`, and every thread makes these calls.
        unsafe {
            if !state.is_null() {
                wait();
                if t.load_relaxed(state) & FAILED != 0 {
                    // The all-reduce knew of the other outputs, and has poisoned them.
                    if (t.block() == 0) & (t.warp() == 0) {
                        fusions.codes.poison(t);
                    }
                    return;
                }
            }
            let at = Place::<N, FAST>::new(t, rows, N as u32);
            normalise(at, fusions, (0, 1), wait, |(), _| source::Local::new());
        }
    }
}

macro_rules! collective {
    ($kernel:ident, $registers:expr, $batch:expr, |$world:pat_param| $width:expr, $source:ty) => {
        impl<const N: usize, const EXACT: bool> Kernel for $kernel<N, EXACT> {
            type Args = Args;
            const MAX_REGISTERS: u32 = registers(N, EXACT, $registers);

            #[inline(always)]
            unsafe fn run(t: Thread<'_>, Args { comm, rows, fusions }: &Args) {
                let (rows, world) = (&specialised::<EXACT>(rows), Ranks::<N, EXACT>(comm).world());
                let $world = world;
                // SAFETY: the launch meets the conditions of `Args`, and every thread makes these
                // calls.
                unsafe {
                    launch::run_or::<EXACT>(
                        t,
                        comm,
                        #[inline(always)]
                        |t| {
                            normalise(
                                Place::<{ $batch }, EXACT>::new(t, rows, $width),
                                fusions,
                                (comm.rank, world),
                                #[inline(always)]
                                || Phase::read(t, comm, rows.needed()),
                                #[inline(always)]
                                |phase, earlier: Option<$source>| {
                                    let mut lamport = match earlier {
                                        Some(earlier) => earlier.lamport,
                                        None => Lamport::open(t, comm, phase),
                                    };
                                    // Carried around the loop, this reference would send the arguments to local memory.
                                    lamport.ranks = Ranks(comm);
                                    <$source>::new(lamport)
                                },
                            )
                        },
                        #[inline(always)]
                        || fusions.codes.poison_call(t, comm),
                    );
                }
            }
        }
    };
}

collective!(OneShot, [80; 3], 1, |_| 1, source::OneShot<'_, N, EXACT>);
collective!(TwoShot, [96, 96, 128], N, |world| world, source::TwoShot<'_, N, EXACT>);
collective!(Sharded, [96, 96, 128], 1, |_| 1, sharded::Exchange<'_, N, EXACT>);

/// The rows, with what a `FAST` kernel is promised as constants.
#[inline(always)]
fn specialised<const FAST: bool>(rows: &Rows) -> Rows {
    if FAST { Rows { dtype: FloatType::Bf16, loads: 1, ..*rows } } else { *rows }
}

/// Takes each of the cluster's rows from the source that `open` gives. `wait` waits for the previous
/// launch. Returns whether the rank has given up.
///
/// # Safety
/// The launch meets the conditions of `Rows` and `Fusions`. Every thread calls this.
#[inline(always)]
unsafe fn normalise<const N: usize, const M: usize, const FAST: bool, S, T: Copy>(
    at: Place<'_, N, FAST>,
    fusions: &Fusions,
    (rank, world): (u32, u32),
    wait: impl FnOnce() -> T,
    open: impl Fn(T, Option<S>) -> S,
) -> bool
where
    S: Source<N, M, FAST>,
{
    let (chunks, mut cursor) = (at.rows.chunks, Cursor::by_cluster(at.t));
    let row_at = |cursor| Row::new(at, fusions, cursor, (rank, world));
    // SAFETY: all threads of a cluster take the same rows and the same steps in each.
    unsafe {
        row_sum::init_mbarriers(at.t);
        at.prefetch(at.rows.residual, S::rows_of(&row_at(cursor)).residual);
        let waited = wait();
        let mut epilogue = Epilogue::new(at, fusions);
        let (mut opened, mut starts_chunk) = (None::<S>, false);
        loop {
            let row = row_at(cursor);
            epilogue.fetch_residual(S::rows_of(&row).residual);
            // The loads are in flight while the phase is read or the round changes.
            let ahead = if FAST { S::read(&row, 0, 0) } else { [Pack::ZERO; M] };
            let mut source = open(waited, opened);
            if starts_chunk {
                source.next_round();
            }
            source.send(&row, ahead);
            epilogue.run(&mut source, &row);
            source.end_row(&row);

            let next = cursor.next(chunks);
            if next.is_past_end(chunks) {
                return source.has_expired();
            }
            (opened, starts_chunk, cursor) = (Some(source), next.starts_chunk(cursor), next);
        }
    }
}
