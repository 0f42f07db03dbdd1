//! MoE finalize: a token's input is the weighted sum of its experts' rows.

use super::{AloneArgs, specialised};
use crate::norm::Rows;
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Thread};

/// The status word gets this, plus the place in the map of an index that is out of range.
pub const BAD_INDEX: u32 = 1 << 31;

/// The index that stands for no row.
const SKIP: u32 = -1i32 as u32;

/// A launch is sound, whatever the indices are, if the input has `rows` rows and overlaps no output,
/// the map and the weights have `top_k` entries for each token and under 2³¹ in all, `shared` has a
/// row for each, and the status word is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Experts {
    /// Of `i32`.
    pub map: Global<u32>,
    pub weights: Global<u8>,
    /// The shared expert's output, or 0.
    pub shared: Global<Pack>,
    pub status: Global<u32>,
    /// Below 2³¹.
    pub rows: u32,
    /// 0 if the input is not the experts' rows.
    pub top_k: u32,
    /// If 0, the weights have the rows' type, which has 16 bits.
    pub has_f32_weights: u32,
    pub scale: f32,
}

/// Only finalizes, into the rows' output, ahead of an all-reduce. A thread takes one pack of a
/// row, and the grid is a multiple of the blocks that a row takes. It needs no other geometry.
pub struct Finalize<const FAST: bool>;

impl<const FAST: bool> Kernel for Finalize<FAST> {
    type Args = AloneArgs;
    const MAX_REGISTERS: u32 = if FAST { 64 } else { 80 };

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, AloneArgs { rows, fusions, .. }: &AloneArgs) {
        let (rows, experts) = (&specialised::<FAST>(rows), &fusions.experts);
        let pieces = rows.row_bytes.div_ceil(Pack::BYTES as u32 * t.block_size()).max(1);
        t.wait_for_previous_launch();
        // The map has fewer than 2³¹ entries.
        for token in strided(t.block() / pieces, rows.count as u32, t.grid_size() / pieces) {
            let (token, index) = (token.into(), t.block() % pieces * t.block_size() + t.index());
            // SAFETY: the launch meets the conditions of `Experts`, and the pack is this thread's.
            unsafe {
                let pack = match FAST {
                    true => experts.finalize::<8, true>(t, rows, token, index),
                    false => experts.finalize::<2, false>(t, rows, token, index),
                };
                let output = rows.window(rows.output, token, index).kept_if(true);
                output.store_rolled::<FAST>(t, 0, pack);
            }
        }
    }
}

impl Experts {
    /// Pack `index` of a token's input, with `U` rows in flight at a time. Each product and each sum
    /// rounds to `f32`, from +0 on. An index out of range is reported, and makes the pack NaN.
    ///
    /// # Safety
    /// The launch meets the conditions of `Experts`, and the rows are whole packs if `WHOLE`.
    #[inline(always)]
    pub(super) unsafe fn finalize<const U: usize, const WHOLE: bool>(
        &self,
        t: Thread<'_>,
        rows: &Rows,
        token: u64,
        index: u32,
    ) -> Pack {
        let (dtype, inputs) = (rows.dtype, Rows { count: self.rows.into(), ..*rows });
        let shared = rows.window(self.shared, token, index);
        let top_k = if shared.reaches(0) { self.top_k } else { 0 };
        let (start, mut sums, mut report) = ((token as u32).wrapping_mul(top_k), [0.0; 8], 0);
        // SAFETY: the entries are the token's, and a window of a row out of range is empty.
        unsafe {
            let shared = shared.only_if(!self.shared.is_null()).load_rolled::<WHOLE>(t, 0);
            for first in strided(0, top_k, U as u32) {
                // Loading the last entry again takes no branch, which would part the loads.
                let entry = |k: usize| start + (first + k as u32).min(top_k - 1);
                let (mut indices, mut weights, mut packs) = ([SKIP; U], [0u32; U], [Pack::ZERO; U]);
                unroll!(k < U => { indices[k] = t.load(self.map.at(entry(k).into())) });
                if self.has_f32_weights != 0 {
                    unroll!(k < U => { weights[k] = t.load(self.weights.cast().at(entry(k).into())) });
                } else {
                    let halves = self.weights.cast::<u16>();
                    unroll!(k < U => { weights[k] = t.load(halves.at(entry(k).into())).into() });
                }
                let mut factors = [0.0; U];
                unroll!(k < U => {
                    indices[k] = if first + (k as u32) < top_k { indices[k] } else { SKIP };
                    let row = inputs.window(rows.input, indices[k].into(), index);
                    packs[k] = row.load_rolled::<WHOLE>(t, 0);
                    let half = dtype.widen(Pack([weights[k], 0, 0, 0]))[0];
                    let weight = if self.has_f32_weights != 0 { f32::from_bits(weights[k]) } else { half };
                    // A skipped entry's weight may be anything. The sums are never -0, so adding +0
                    // changes none.
                    factors[k] = if indices[k] < self.rows { weight } else { 0.0 };
                    if (indices[k] >= self.rows) & (indices[k] != SKIP) {
                        report = BAD_INDEX + entry(k);
                    }
                });
                unroll!(k < U => {
                    let values = dtype.widen(packs[k]);
                    unroll!(i < 8 => { sums[i] += values[i] * factors[k] });
                });
            }
            if (report != 0) & (index == 0) {
                t.store_relaxed(self.status, report);
            }
            let scale = if report == 0 { self.scale } else { f32::NAN };
            unroll!(i < 8 => { sums[i] *= scale });
            if !self.shared.is_null() {
                dtype.accumulate(&mut sums, shared);
            }
        }
        dtype.narrow(sums)
    }
}
