//! What becomes of a row's summed packs: bias, first norm, residual, norm, and FP8 codes.
//!
//! A reduction over the row parts each step from the next. Across it, a thread keeps its packs in
//! registers if they are a single batch. Otherwise it reads them back from the new residual or from
//! the output, which serves as scratch.

use super::codes::Scaling;
use super::source::{Row, RowNumbers, Sums};
use super::staging::Staged;
use super::{Fusions, Norm};
use crate::Pack;
use crate::arch::target::max;
use crate::float::{FloatType, with_dtype};
use crate::norm::epilogue::{add, opaque_pack, scale_of, sum_of_squares};
use crate::norm::place::Place;
use crate::norm::row_sum::{RowSum, exchange};
use crate::num::quantize;
use crate::protocol::lamport::SLOT_STRIDE;
use crate::span::Window;
use crate::unroll::{rolled, unroll};

/// One thread's part.
///
/// # Safety
/// Its methods need a launch that meets the conditions of [`Rows`](crate::norm::Rows) and
/// [`Fusions`]. For each row, every thread of the cluster calls `run`, after `fetch_residual` unless
/// the source has the residual.
pub(super) struct Epilogue<'a, const N: usize, const FAST: bool> {
    at: Place<'a, N, FAST>,
    fusions: &'a Fusions,
    sum: RowSum,
}

/// Up to `N` of a thread's packs, a cache line apart.
#[derive(Clone, Copy)]
struct Batch {
    /// Where the first lies in the row.
    index: u32,
    /// What is left of the column, which may be more than `N`.
    count: u32,
}

impl<'a, const N: usize, const FAST: bool> Epilogue<'a, N, FAST> {
    #[inline(always)]
    pub unsafe fn new(at: Place<'a, N, FAST>, fusions: &'a Fusions) -> Self {
        // SAFETY: the launch's conditions cover the weights.
        unsafe {
            at.fetch_weights(Staged::last(at.rows, fusions));
            at.fetch_weights(Staged::first(fusions));
        }
        Self { at, fusions, sum: RowSum::new(at) }
    }

    /// Starts to fetch a row's residual, which then arrives during the exchange.
    #[inline(always)]
    pub unsafe fn fetch_residual(&self, row: u64) {
        // SAFETY: the launch's conditions cover the residual.
        unsafe { self.at.fetch_residual(row) }
    }

    /// Takes a row from the source, and writes all its results. A thread that has given up writes none.
    #[inline(always)]
    pub unsafe fn run<S: Sums<N, FAST>>(&mut self, source: &mut S, row: &Row<'_, N, FAST>) {
        let (codes, mut packs) = (&self.fusions.codes, [Pack::ZERO; N]);
        // SAFETY: the caller has the same duties.
        unsafe {
            // It arrives during the exchange.
            let is_static = codes.scaling == Scaling::Static;
            let static_scale = if is_static { self.at.t.load(codes.static_scale) } else { 1.0 };
            let scale = self.add_residual(source, row, &mut packs);
            self.write_output(source, row, &mut packs, scale);
            if codes.exist() {
                self.write_codes(source, row, packs, static_scale);
            }
        }
    }

    /// Makes the new residual, and returns the reciprocal of its root mean square.
    #[inline(always)]
    unsafe fn add_residual<S: Sums<N, FAST>>(
        &mut self,
        source: &mut S,
        row: &Row<'_, N, FAST>,
        packs: &mut [Pack; N],
    ) -> f32 {
        let (has_first_norm, mut scale) = (!self.fusions.first_norm.weight.is_null(), None);
        // SAFETY: the caller has the same duties.
        unsafe {
            if FAST {
                *packs = source.take(row, 0, 0);
                self.add_bias(self.batch(0, 0), packs);
                self.at.t.wait_for_copies();
                if has_first_norm {
                    scale = Some(self.pass(source, row, packs, (false, None)));
                }
                return self.pass(source, row, packs, (true, scale));
            }
            // A second copy of the source and the ragged accesses would double a general kernel.
            for pass in rolled((!has_first_norm).into(), 2) {
                scale = Some(self.pass(source, row, packs, (pass == 1, scale)));
            }
        }
        scale.unwrap_or(f32::NAN)
    }

    /// One pass over the row, which returns the reciprocal of its result's root mean square. The
    /// result is the sum, or with `first_scale` its first norm, and the residual if it `adds_residual`.
    #[inline(always)]
    unsafe fn pass<S: Sums<N, FAST>>(
        &mut self,
        source: &mut S,
        row: &Row<'_, N, FAST>,
        packs: &mut [Pack; N],
        (adds_residual, first_scale): (bool, Option<f32>),
    ) -> f32 {
        let (at @ Place { t, rows, .. }, first_norm) = (self.at, Staged::first(self.fusions));
        let RowNumbers { residual, output } = S::rows_of(row);
        // SAFETY: the launch's conditions cover the windows, whose packs are this thread's.
        let squares = unsafe {
            for load in 0..at.loads() {
                for first in at.batches() {
                    let batch = self.batch(load, first);
                    let scratch = rows.window(rows.output, output, batch.index);
                    if let Some(scale) = first_scale {
                        self.read_back(scratch, batch, packs);
                        self.weigh(first_norm, batch, packs, scale);
                    } else if !FAST {
                        *packs = source.take(row, load, first);
                        self.add_bias(batch, packs);
                    }
                    let mut to = scratch.only_if(!self.is_single());
                    if adds_residual {
                        unroll!(k < N => {
                            if batch.has(k) {
                                let old = source.residual(row, batch.index, k);
                                packs[k] = add(rows.dtype, packs[k], old).0;
                            }
                        });
                        source.read_next();
                        to = rows.window(rows.new_residual, residual, batch.index);
                    }
                    self.store(to.only_if(!source.has_expired()), batch, packs);
                    let squares = self.measure(batch, packs, sum_of_squares);
                    self.sum.add::<N, false>(t, batch.index, batch.count, squares);
                }
            }
            self.sum.total::<false, true>(t)
        };
        let epsilon = if adds_residual { rows.epsilon } else { first_norm.norm.epsilon };
        scale_of(squares, rows.hidden, epsilon)
    }

    /// Normalises the new residual, and starts the search for the result's peaks.
    #[inline(always)]
    unsafe fn write_output<S: Sums<N, FAST>>(
        &mut self,
        source: &mut S,
        row: &Row<'_, N, FAST>,
        packs: &mut [Pack; N],
        scale: f32,
    ) {
        let (at @ Place { t, rows, .. }, is_kept) = (self.at, self.fusions.keeps_output != 0);
        let RowNumbers { residual, output } = S::rows_of(row);
        let is_written = (is_kept | !self.is_single()) & !source.has_expired();
        for load in 0..at.loads() {
            for first in at.batches() {
                let batch = self.batch(load, first);
                // SAFETY: as in `add_residual`.
                unsafe {
                    let from = rows.window(rows.new_residual, residual, batch.index);
                    self.read_back(from, batch, packs);
                    self.weigh(Staged::last(rows, self.fusions), batch, packs, scale);
                    if is_kept {
                        source.share_output(row, load, *packs);
                    }
                    let to = rows.window(rows.output, output, batch.index).only_if(is_written);
                    self.store(to, batch, packs);
                    if self.has_peaks_in_table() {
                        let peaks = self.measure(batch, packs, peak);
                        self.sum.add::<N, true>(t, batch.index, batch.count, peaks);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn write_codes<S: Sums<N, FAST>>(
        &mut self,
        source: &mut S,
        row: &Row<'_, N, FAST>,
        mut packs: [Pack; N],
        static_scale: f32,
    ) {
        let (at @ Place { t, rows, .. }, codes) = (self.at, &self.fusions.codes);
        let output = if source.has_expired() { rows.count } else { S::rows_of(row).output };
        // SAFETY: as in `add_residual`. The caller brings the cluster.
        unsafe {
            let mut row_scale = static_scale;
            if self.has_peaks_in_table() {
                row_scale = quantize::token_scale(self.sum.total::<true, true>(t));
            }
            for load in 0..at.loads() {
                for first in at.batches() {
                    let batch = self.batch(load, first);
                    self.read_back(
                        rows.window(rows.output, output, batch.index),
                        batch,
                        &mut packs,
                    );
                    let (mut scales, mut reciprocals) = ([row_scale; N], [0.0; N]);
                    if codes.scaling == Scaling::Groups {
                        let peaks = self.peaks_of_groups(batch, &packs);
                        unroll!(k < N => {
                            scales[k] = quantize::group_scale(peaks[k], codes.is_power_of_two != 0);
                            reciprocals[k] = 1.0 / scales[k];
                        });
                    } else {
                        reciprocals = [1.0 / row_scale; N];
                    }
                    unroll!(k < N => {
                        let (mut values, index) = (rows.dtype.widen(packs[k]), batch.index_of(k));
                        if codes.scaling == Scaling::Static {
                            unroll!(i < 8 => { values[i] *= reciprocals[k] });
                        } else {
                            unroll!(i < 8 => { values[i] = quantize::divide(values[i], scales[k], reciprocals[k]) });
                        }
                        let words = quantize::codes(values);
                        source.share_codes(row, load, words, scales[k]);
                        if batch.has(k) {
                            codes.store::<FAST>(t, rows, output, index, words);
                            codes.store_scale(t, rows, output, index, scales[k]);
                        }
                    });
                }
            }
        }
    }

    /// For each pack, the peak of the values that share its scale.
    #[inline(always)]
    unsafe fn peaks_of_groups(&self, batch: Batch, packs: &[Pack; N]) -> [f32; N] {
        let Place { t, rows, .. } = self.at;
        let mut peaks = [0.0; N];
        // SAFETY: the caller brings the warp, and without `FAST` has just ended the reduction.
        unsafe {
            if !FAST {
                // The table has the peak of each cache line. A group is two, or four of `f32`.
                unroll!(k < N => {
                    let line = batch.index_of(k) / SLOT_STRIDE;
                    if batch.has(k) {
                        let [a, b, c, d] = self.sum.ended_quad(t, line / 4);
                        let (low, high) = (max(a, b), max(c, d));
                        let half = if line % 4 < 2 { low } else { high };
                        peaks[k] = if rows.dtype == FloatType::F32 { max(low, high) } else { half };
                    }
                });
                return peaks;
            }
            // A group's two lines lie in sixteen lanes if a column is one pack, and else in eight.
            const { assert!(!FAST || N == 1 || N.is_multiple_of(2)) };
            peaks = self.measure(batch, packs, peak);
            unroll!(k < N => {
                if k.is_multiple_of(2) {
                    peaks[k] = max(peaks[k], peaks[(k + 1) % N]);
                    unroll!(step < if N == 1 { 4 } else { 3 } => {
                        peaks[k] = max(peaks[k], exchange(t, peaks[k], 1 << step));
                    });
                    peaks[(k + 1) % N] = peaks[k];
                }
            });
        }
        peaks
    }

    #[inline(always)]
    unsafe fn add_bias(&self, batch: Batch, packs: &mut [Pack; N]) {
        let Place { t, rows, .. } = self.at;
        if !rows.bias.is_null() {
            let bias = rows.window(rows.bias, 0, batch.index).kept_if(true);
            unroll!(k < N => {
                // SAFETY: the launch's conditions cover the bias.
                let bias = unsafe { bias.load_rolled::<FAST>(t, k as u32 * SLOT_STRIDE) };
                packs[k] = add(rows.dtype, packs[k], bias).0;
            });
        }
    }

    /// `(value · scale) · (weight + offset)`, with each operation rounded to `f32`.
    #[inline(always)]
    unsafe fn weigh(&self, staged: Staged, batch: Batch, packs: &mut [Pack; N], scale: f32) {
        let (Norm { has_wide_weight, weight_offset, .. }, dtype) =
            (staged.norm, self.at.rows.dtype);
        unroll!(k < N => {
            // SAFETY: the launch's conditions cover the weights.
            let weights = unsafe { self.at.weights(staged, has_wide_weight != 0, batch.index, k) };
            let mut values = dtype.widen(packs[k]);
            unroll!(i < 8 => { values[i] = values[i] * scale * (weights[i] + weight_offset) });
            packs[k] = dtype.narrow(values);
        });
    }

    /// `of` each pack, or 0 for one past the end of the row, which may hold anything.
    #[inline(always)]
    fn measure(
        &self,
        batch: Batch,
        packs: &[Pack; N],
        of: impl Fn(FloatType, Pack) -> f32,
    ) -> [f32; N] {
        let (rows, mut results) = (self.at.rows, [0.0; N]);
        unroll!(k < N => {
            let pack = opaque_pack(packs[k]);
            let result = with_dtype!(rows.dtype, |dtype| of(dtype, pack));
            let exists = batch.index_of(k) * (Pack::BYTES as u32) < rows.row_bytes;
            results[k] = if exists { result } else { 0.0 };
        });
        results
    }

    #[inline(always)]
    unsafe fn store(&self, to: Window, batch: Batch, packs: &[Pack; N]) {
        unroll!(k < N => {
            // SAFETY: the caller vouches for the window.
            unsafe { to.only_if(batch.has(k)).store_rolled::<FAST>(self.at.t, k as u32 * SLOT_STRIDE, packs[k]) };
        });
    }

    /// Loads what [`store`](Self::store) has put there, unless it is still in `packs`.
    #[inline(always)]
    unsafe fn read_back(&self, from: Window, batch: Batch, packs: &mut [Pack; N]) {
        if !self.is_single() {
            unroll!(k < N => {
                // SAFETY: the caller vouches for the window.
                packs[k] = unsafe { from.only_if(batch.has(k)).load_rolled::<false>(self.at.t, k as u32 * SLOT_STRIDE) };
            });
        }
    }

    #[inline(always)]
    fn batch(&self, load: u32, first: u32) -> Batch {
        Batch {
            index: self.at.fresh_index(load) + first * SLOT_STRIDE,
            count: self.at.width - first,
        }
    }

    #[inline(always)]
    fn is_single(&self) -> bool {
        FAST || (self.at.loads() == 1) & (self.at.width <= N as u32)
    }

    /// Whether the peaks take a reduction over the row. A `FAST` kernel's groups lie within warps.
    #[inline(always)]
    fn has_peaks_in_table(&self) -> bool {
        let scaling = self.fusions.codes.scaling;
        (scaling == Scaling::Token) | (!FAST & (scaling == Scaling::Groups))
    }
}

impl Batch {
    #[inline(always)]
    fn has(self, k: usize) -> bool {
        (k as u32) < self.count
    }

    #[inline(always)]
    fn index_of(self, k: usize) -> u32 {
        self.index + k as u32 * SLOT_STRIDE
    }
}

#[inline(always)]
fn peak(dtype: FloatType, pack: Pack) -> f32 {
    quantize::peak(dtype.widen(pack))
}
