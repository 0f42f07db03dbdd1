//! What becomes of a row's summed packs: bias, residual, and the norm.
//!
//! The new residual is needed again after the row's sum of squares. It stays in registers if it
//! fits, or else in shared memory where the old one was staged, or else it is read back.

use super::place::Place;
use super::row_sum::RowSum;
use crate::arch::target::{fma, opaque, sqrt};
use crate::float::{FloatType, with_dtype};
use crate::protocol::lamport::{SLOT_STRIDE, first_slot};
use crate::unroll::unroll;
use crate::{Global, Pack, Shared};

/// The shared memory of a block that stages `staged_packs` of each row.
pub const fn shared_bytes(covered_packs: u32, staged_packs: u32) -> u32 {
    RowSum::end_bytes(covered_packs) + 2 * staged_packs * Pack::BYTES as u32
}

/// Runs `$body` for each pack of a batch that exists. In a `FAST` kernel the element type is
/// settled once for all of them, so that their work can interleave.
macro_rules! for_batch {
    ($at:ident, $first:ident, |$k:ident, $pack:ident, $dtype:ident| $body:block) => {
        if FAST {
            with_dtype!($at.rows.dtype, |$dtype| unroll!($k < N => {
                let $pack = $k as u32;
                $body
            }));
        } else {
            let $dtype = $at.rows.dtype;
            unroll!($k < N => {
                let $pack = $first + $k as u32;
                if $pack < $at.width $body
            });
        }
    };
}

/// One thread's part.
///
/// # Safety
/// Its methods need a launch that meets the conditions of [`Rows`](super::Rows). For each row,
/// every thread of the cluster calls `fetch_residual`, `absorb` for each batch of each load, and
/// `finish`.
pub(super) struct Epilogue<'a, const N: usize, const FAST: bool> {
    at: Place<'a, N, FAST>,
    sum: RowSum,
    /// The new residual of the latest batch.
    latest: [Pack; N],
}

impl<'a, const N: usize, const FAST: bool> Epilogue<'a, N, FAST> {
    #[inline(always)]
    pub unsafe fn new(at: Place<'a, N, FAST>) -> Self {
        let this = Self { at, sum: RowSum::new(at), latest: [Pack::ZERO; N] };
        // SAFETY: the launch's conditions cover the weights.
        unsafe { this.stage(at.rows.weight, 0, Kind::Weight) };
        this
    }

    /// Starts to fetch a row's residual, which then arrives during the exchange. If a row stays in
    /// registers, this may come as soon as the row before it is absorbed.
    #[inline(always)]
    pub unsafe fn fetch_residual(&self, row: u64) {
        // SAFETY: the launch's conditions cover the residual.
        unsafe { self.stage(self.at.rows.residual, row, Kind::Residual) }
    }

    /// Makes the new residual of one batch, and adds its squares to the row's sum. Nothing is
    /// written unless `is_data`.
    #[inline(always)]
    pub unsafe fn absorb(
        &mut self,
        row: u64,
        load: u32,
        first: u32,
        mut sums: [Pack; N],
        is_data: bool,
    ) {
        let at @ Place { t, rows, .. } = self.at;
        let old = at.window(rows.residual, row, load);
        let new = at.window(rows.new_residual, row, load).only_if(is_data);
        let mut squares = [0.0; N];
        // SAFETY: the launch's conditions cover the windows and the slots, which are this thread's.
        unsafe {
            if rows.bias.address() != 0 {
                // Computed ahead of the rows, this address would spill.
                let bias = at.window(rows.bias, opaque(0u32).into(), load);
                unroll!(k < N => {
                    let bias = bias.load::<FAST>(t, (first + k as u32) * SLOT_STRIDE);
                    sums[k] = add(rows.dtype, sums[k], bias).0;
                });
            }
            t.wait_for_copies();
            for_batch!(at, first, |k, pack, dtype| {
                let (slot, offset) = (self.slot(Kind::Residual, load, pack), pack * SLOT_STRIDE);
                let residual =
                    if at.is_staged() { t.load_shared(slot) } else { old.load::<false>(t, offset) };
                (sums[k], squares[k]) = add(dtype, sums[k], residual);
                if at.is_staged() {
                    new.store::<true>(t, offset, sums[k]);
                    if !at.is_single() {
                        t.store_shared(slot, sums[k]);
                    }
                } else {
                    new.store::<false>(t, offset, sums[k]);
                }
            });
            unroll!(k < N => {
                let pack = first + k as u32;
                // Nothing was staged past the end of the row.
                squares[k] = if old.reaches(pack * SLOT_STRIDE) { squares[k] } else { 0.0 };
            });
            self.sum.add::<N, false>(
                t,
                at.first_pack(load) + first * SLOT_STRIDE,
                at.width - first,
                squares,
            );
        }
        self.latest = sums;
    }

    /// Waits for the row's sum, and writes this thread's outputs if `is_data`.
    #[inline(always)]
    pub unsafe fn finish(&mut self, row: u64, is_data: bool) {
        let at @ Place { t, rows, .. } = self.at;
        // SAFETY: the caller brings the cluster.
        let squares = unsafe { self.sum.total::<false, false>(t) };
        let scale = scale_of(squares, rows.hidden, rows.epsilon);
        for load in 0..at.loads() {
            let output = at.window(rows.output, row, load).only_if(is_data);
            let new = at.window(rows.new_residual, row, load).only_if(is_data);
            for first in at.batches() {
                for_batch!(at, first, |k, pack, dtype| {
                    let (slot, offset) = (|kind| self.slot(kind, load, pack), pack * SLOT_STRIDE);
                    // SAFETY: as in `absorb`.
                    unsafe {
                        let (value, weight) = if at.is_single() {
                            (self.latest[k], t.load_shared(slot(Kind::Weight)))
                        } else if at.is_staged() {
                            (t.load_shared(slot(Kind::Residual)), t.load_shared(slot(Kind::Weight)))
                        } else {
                            (
                                new.load::<false>(t, offset),
                                at.window(rows.weight, 0, load).load::<false>(t, offset),
                            )
                        };
                        output.store::<FAST>(
                            t,
                            offset,
                            weigh(dtype, value, scale, weight, rows.weight_offset),
                        );
                    }
                });
            }
        }
    }

    /// Starts to copy this thread's packs of a row into their slots, if the launch is staged.
    #[inline(always)]
    unsafe fn stage(&self, buffer: Global<Pack>, row: u64, kind: Kind) {
        let at = self.at;
        for load in 0..if at.is_staged() { at.loads() } else { 0 } {
            let column = at.window(buffer, row, load);
            for first in at.batches() {
                unroll!(k < N => {
                    let pack = first + k as u32;
                    if (pack < at.width) & column.reaches(pack * SLOT_STRIDE) {
                        let from = column.start.at((pack * SLOT_STRIDE).into());
                        let to = self.slot(kind, load, pack);
                        // SAFETY: a staged row is whole packs, and the slot is this thread's.
                        unsafe {
                            match kind {
                                Kind::Residual => at.t.copy_async(to, from),
                                // All blocks read the same few lines, and would queue up at L2.
                                Kind::Weight => at.t.copy_async_cached(to, from),
                            }
                        }
                    }
                });
            }
        }
    }

    /// Where a pack is staged. No other thread touches it. The layout is that of a row twice as
    /// wide, so that a column's slots are at constant offsets and free of bank conflicts.
    #[inline(always)]
    fn slot(&self, kind: Kind, load: u32, pack: u32) -> Shared<Pack> {
        let Place { t, rows, width, .. } = self.at;
        let first = first_slot((load * t.block_size() + t.index()).into(), 2 * width) as u32;
        Shared::new(RowSum::end_bytes(rows.covered_packs))
            .at(first)
            .at((2 * pack + kind as u32) * SLOT_STRIDE)
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Residual,
    Weight,
}

/// `a + b`, rounded to the element type, and the sum of that result's squares.
#[inline(always)]
pub(super) fn add(dtype: FloatType, a: Pack, b: Pack) -> (Pack, f32) {
    with_dtype!(dtype, |dtype| {
        let rounded = dtype.add_packs(a, b);
        (rounded, sum_of_squares(dtype, rounded))
    })
}

#[inline(always)]
pub(super) fn sum_of_squares(dtype: FloatType, pack: Pack) -> f32 {
    let (values, mut squares) = (dtype.widen(pack), 0.0);
    unroll!(i < 8 => {
        if i < dtype.per_pack() {
            squares = fma(values[i], values[i], squares);
        }
    });
    squares
}

/// The same pack. LLVM would keep its widened values from one use to the next, in twice the registers.
#[inline(always)]
pub(super) fn opaque_pack(Pack([a, b, c, d]): Pack) -> Pack {
    Pack([opaque(a), opaque(b), opaque(c), opaque(d)])
}

/// The reciprocal of a row's root mean square, or NaN if its sum of `squares` is not finite.
#[inline(always)]
pub(super) fn scale_of(squares: f32, hidden: f32, epsilon: f32) -> f32 {
    let scale = 1.0 / sqrt(squares / hidden + epsilon);
    if squares.is_finite() { scale } else { f32::NAN }
}

/// `(value · scale) · (weight + offset)`, with each operation rounded to `f32`.
#[inline(always)]
pub(super) fn weigh(dtype: FloatType, value: Pack, scale: f32, weight: Pack, offset: f32) -> Pack {
    with_dtype!(dtype, |dtype| {
        let (mut values, weights) = (dtype.widen(value), dtype.widen(weight));
        unroll!(i < 8 => { values[i] = values[i] * scale * (weights[i] + offset) });
        dtype.narrow(values)
    })
}
