//! Reductions over a whole GPU: each block reduces a run of tiles, and a second launch combines
//! those partial results.
//!
//! The order of every operation follows from the tiles and the length of a run alone.

use core::hint::assert_unchecked;
use core::marker::PhantomData;

use super::fragment::{Quad, for_elements};
use super::is_wild;
use super::tiles::{BATCH, BLOCK, Runs, Tile};
use crate::arch::target::{max, min};
use crate::op::{self, Operator};
use crate::unroll::{strided, unroll};
use crate::{Bits, Global, Kernel, Pack, Shared, Thread, block, warp};

/// The shared memory of every launch here.
pub const SHARED_BYTES: u32 = 8 * block::SCRATCH_LEN;

/// The threads that combine partial results.
pub const FINISH_BLOCK: u32 = 256;

/// A launch is sound if it has a [`BLOCK`] and a partial result for each run, [`SHARED_BYTES`], and
/// live tiles and addend.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub runs: Runs,
    pub partials: Global<u64>,
    /// 0, or for [`Mean`] a flat buffer that is added to the values first.
    pub addend: Global<f32>,
}

/// A launch is sound if it has a [`FINISH_BLOCK`] for each result and [`SHARED_BYTES`], and all
/// that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FinishArgs {
    pub partials: Global<u64>,
    pub segments: Segments,
    pub results: u64,
    pub form: Form,
}

/// Which partial results, and how many elements, go into each result of a launch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segments {
    /// For each result, and then for the end: the partials and the elements before it. If 0, there is
    /// one result, of `count` partials and `len` elements.
    pub table: Global<[u64; 2]>,
    pub len: u64,
    pub count: u32,
}

impl Segments {
    /// The first partial of this block's result, their number, and that of its elements.
    ///
    /// # Safety
    /// The table, if there is one, is live and has this block's result.
    #[inline(always)]
    pub(super) unsafe fn of_block(&self, t: Thread<'_>) -> (u64, u32, u64) {
        if self.table.is_null() {
            return (0, self.count, self.len);
        }
        let row = self.table.at(t.block().into()).cast::<u64>();
        // SAFETY: the caller has the same duty.
        let word = |at| unsafe { t.load(row.at(at)) };
        let first = word(0);
        (first, (word(2) - first) as u32, word(3) - word(1))
    }
}

/// What is made of a combined value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Form(u32);

impl Form {
    pub const PLAIN: Self = Self(0);
    /// Of [`Squares`]: added to the result that is there.
    pub const ADDED: Self = Self(1);
    /// The others are of a [`Range`].
    pub const MIN: Self = Self(2);
    pub const MAX: Self = Self(3);
    pub const MAGNITUDE: Self = Self(4);
    /// The largest magnitude, or NaN if a value is wild.
    pub const SYMMETRIC: Self = Self(5);
    /// The step and the lowest value of the affine codec, in the same way.
    pub const AFFINE: Self = Self(6);
}

pub trait Statistic: 'static {
    /// Of 8 bytes at most.
    type Value: Bits;
    /// Changes nothing that it is combined with.
    const START: Self::Value;
    const OPERATOR: Self::Operator;
    const HAS_ADDEND: bool = false;
    type Operator: Operator<Self::Value>;

    fn of(element: f32) -> Self::Value;

    /// Stores this block's result, which is of `len` elements.
    ///
    /// # Safety
    /// The launch meets the conditions of `FinishArgs`.
    unsafe fn store(t: Thread<'_>, args: &FinishArgs, value: Self::Value, len: u64);
}

/// In `f32`.
pub struct Sum;
/// In `f32`.
pub struct Product;
/// The least and the greatest value, as the low and the high word.
#[derive(Clone, Copy)]
pub struct Range;
/// In `f64`.
pub struct Squares;
/// Summed in `f64` and stored as `f32`. NaN if a value is wild, and 0 if there is none.
pub struct Mean;

pub struct Partial<S>(PhantomData<S>);
pub struct Finish<S>(PhantomData<S>);

impl<S: Statistic> Kernel for Partial<S> {
    type Args = Args;
    const MAX_REGISTERS: u32 = if S::HAS_ADDEND { 64 } else { 40 };

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let (tiles, mut total) = (&args.runs.tiles, S::START);
        // SAFETY: the launch meets the conditions of `Args`, and the whole block comes to the end.
        unsafe {
            if tiles.table.is_null() {
                // A short sum is mostly latency, and this part of it can pass during the launch
                // before. The cache is coherent, so what that launch still writes is not missed.
                let first = tiles.get(t, t.block() * args.runs.each).own;
                let bytes = first.len * 16 / first.dtype.per_pack() as u32;
                if (t.index() == 0) & first.start.is_multiple_of(Pack::BYTES) & (bytes >= 16) {
                    t.prefetch(Global::new(first.start), bytes / 16);
                }
            }
            t.wait_for_previous_launch();
            for index in args.runs.of_block(t) {
                let tile = tiles.get(t, index);
                let quads = if S::HAS_ADDEND {
                    read_sum(t, tile, args.addend)
                } else {
                    tile.own.streamed().read(t)
                };
                let mut of_tile = S::START;
                let own = tile.own.unshared();
                for_elements!(k < BATCH, j => {
                    if own.has::<BATCH>(t, k, j) {
                        of_tile = S::OPERATOR.apply(of_tile, S::of(quads[k][j]));
                    }
                });
                total = S::OPERATOR.apply(total, of_tile);
            }
            // Any sooner, and the prefetches of a sum that follows would hold up these loads.
            t.admit_next_launch();
            store_partial(t, args.partials, total, S::OPERATOR);
        }
    }
}

impl<S: Statistic> Kernel for Finish<S> {
    type Args = FinishArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &FinishArgs) {
        // The partial launch has waited for all before it, so the next one overtakes only these
        // two.
        t.admit_next_launch();
        t.wait_for_previous_launch();
        // SAFETY: the launch meets the conditions of `FinishArgs`.
        unsafe {
            let (first, count, len) = args.segments.of_block(t);
            let value = combine(t, args.partials.at(first), count, S::START, S::OPERATOR);
            if t.index() == 0 {
                S::store(t, args, value, len);
            }
        }
    }
}

/// A tile of `f32`, plus its part of `addend` unless that is 0.
///
/// # Safety
/// Both are live, and the block is a [`BLOCK`].
#[inline(always)]
pub(super) unsafe fn read_sum(t: Thread<'_>, tile: Tile, addend: Global<f32>) -> [Quad; BATCH] {
    // SAFETY: the caller has the same duties.
    unsafe {
        let mut quads = tile.own.of_floats().read(t);
        if !addend.is_null() {
            let others = tile.floats_in(addend).read::<BATCH>(t);
            for_elements!(k < BATCH, j => { quads[k][j] += others[k][j] });
        }
        quads
    }
}

/// Reduces the block's values into its place among `partials`.
///
/// # Safety
/// All threads of a [`BLOCK`] make this call, the place is live, and the launch has
/// [`SHARED_BYTES`].
#[inline(always)]
pub(super) unsafe fn store_partial<T: Bits>(
    t: Thread<'_>,
    partials: Global<u64>,
    value: T,
    operator: impl Operator<T>,
) {
    // SAFETY: the caller has the same duties.
    unsafe {
        let total = reduce_block(t, BLOCK, value, operator);
        if t.index() == 0 {
            t.store(partials.at(t.block().into()).cast(), total);
        }
    }
}

/// Combines `count` partial results. Thread 0 gets the result.
///
/// # Safety
/// They are live, all threads of a [`FINISH_BLOCK`] make this call, and it has [`SHARED_BYTES`].
#[inline(always)]
pub(super) unsafe fn combine<T: Bits>(
    t: Thread<'_>,
    partials: Global<u64>,
    count: u32,
    start: T,
    operator: impl Operator<T>,
) -> T {
    let mut total = start;
    for first in strided(t.index(), count, 16 * FINISH_BLOCK) {
        let mut values = [[start; 8]; 2];
        unroll!(half < 2 => { unroll!(k < 8 => {
            let ahead = (8 * half + k) as u32 * FINISH_BLOCK;
            if ahead < count - first {
                // SAFETY: the caller vouches for that many.
                values[half][k] = unsafe { t.load(partials.at(first.into()).at(ahead.into()).cast()) };
            }
        }) });
        unroll!(k < 8 => { total = operator.apply(total, operator.apply(values[0][k], values[1][k])) });
    }
    // SAFETY: the caller brings the block and the scratch.
    unsafe { reduce_block(t, FINISH_BLOCK, total, operator) }
}

/// [`block::reduce`] in a block of `size`, which as a constant removes the care for a short warp.
#[inline(always)]
unsafe fn reduce_block<T: Bits>(
    t: Thread<'_>,
    size: u32,
    value: T,
    operator: impl Operator<T>,
) -> T {
    // SAFETY: the caller brings a block of that size, and the scratch.
    unsafe {
        assert_unchecked(t.block_size() == size);
        assert_unchecked(t.index() < size);
        assert_unchecked(t.lane() < warp::SIZE);
        block::reduce(t, value, operator, Shared::new(0))
    }
}

impl FinishArgs {
    #[inline(always)]
    fn result<T>(&self, t: Thread<'_>) -> Global<T> {
        Global::new(self.results).at(t.block().into())
    }
}

impl Statistic for Sum {
    type Value = f32;
    type Operator = op::Sum;
    const START: f32 = -0.0;
    const OPERATOR: op::Sum = op::Sum;

    #[inline(always)]
    fn of(element: f32) -> f32 {
        element
    }

    #[inline(always)]
    unsafe fn store(t: Thread<'_>, args: &FinishArgs, sum: f32, len: u64) {
        // SAFETY: the result is live.
        unsafe { t.store(args.result(t), if len == 0 { 0.0 } else { sum }) }
    }
}

impl Statistic for Product {
    type Value = f32;
    type Operator = op::Product;
    const START: f32 = 1.0;
    const OPERATOR: op::Product = op::Product;

    #[inline(always)]
    fn of(element: f32) -> f32 {
        element
    }

    #[inline(always)]
    unsafe fn store(t: Thread<'_>, args: &FinishArgs, product: f32, _: u64) {
        // SAFETY: the result is live.
        unsafe { t.store(args.result(t), product) }
    }
}

impl Range {
    #[inline(always)]
    const fn join(low: f32, high: f32) -> u64 {
        low.to_bits() as u64 | (high.to_bits() as u64) << 32
    }

    #[inline(always)]
    fn split(range: u64) -> (f32, f32) {
        (f32::from_bits(range as u32), f32::from_bits((range >> 32) as u32))
    }
}

impl Operator<u64> for Range {
    #[inline(always)]
    fn apply(self, a: u64, b: u64) -> u64 {
        let (a, b) = (Self::split(a), Self::split(b));
        Self::join(min(a.0, b.0), max(a.1, b.1))
    }
}

impl Statistic for Range {
    type Value = u64;
    type Operator = Self;
    const START: u64 = Self::join(f32::INFINITY, f32::NEG_INFINITY);
    const OPERATOR: Self = Self;

    #[inline(always)]
    fn of(element: f32) -> u64 {
        Self::join(element, element)
    }

    #[inline(always)]
    unsafe fn store(t: Thread<'_>, args: &FinishArgs, range: u64, len: u64) {
        let is_end = (args.form == Form::MIN) | (args.form == Form::MAX);
        let (low, high) = if (len == 0) & !is_end { (0.0, 0.0) } else { Self::split(range) };
        let magnitude = max(low.abs(), high.abs());
        let tame = |value| if is_wild(magnitude) { f32::NAN } else { value };
        let result = args.result::<f32>(t);
        // SAFETY: the result is live, and the affine form's is two values.
        unsafe {
            if args.form == Form::AFFINE {
                t.store(result, tame(max((high - low) / 255.0, f32::MIN_POSITIVE)));
                t.store(result.at(1), tame(low));
            } else if is_end {
                t.store(result, if args.form == Form::MIN { low } else { high });
            } else {
                t.store(
                    result,
                    if args.form == Form::SYMMETRIC { tame(magnitude) } else { magnitude },
                );
            }
        }
    }
}

impl Statistic for Squares {
    type Value = f64;
    type Operator = op::Sum;
    const START: f64 = 0.0;
    const OPERATOR: op::Sum = op::Sum;

    #[inline(always)]
    fn of(element: f32) -> f64 {
        f64::from(element) * f64::from(element)
    }

    #[inline(always)]
    unsafe fn store(t: Thread<'_>, args: &FinishArgs, squares: f64, _: u64) {
        // SAFETY: the result is live.
        unsafe {
            let before = if args.form == Form::ADDED { t.load(args.result(t)) } else { 0.0 };
            t.store(args.result(t), before + squares);
        }
    }
}

impl Statistic for Mean {
    type Value = f64;
    type Operator = op::Sum;
    const START: f64 = -0.0;
    const OPERATOR: op::Sum = op::Sum;
    const HAS_ADDEND: bool = true;

    #[inline(always)]
    fn of(element: f32) -> f64 {
        f64::from(if is_wild(element) { f32::NAN } else { element })
    }

    #[inline(always)]
    unsafe fn store(t: Thread<'_>, args: &FinishArgs, sum: f64, len: u64) {
        let mean = if len == 0 { 0.0 } else { (sum / len as f64) as f32 };
        // SAFETY: the result is live.
        unsafe { t.store(args.result(t), mean) }
    }
}
