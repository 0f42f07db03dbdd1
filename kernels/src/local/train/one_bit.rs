//! The one-bit codec, from the point where the [mean](super::reduce::Mean) is known.

use super::begin;
use super::fragment::for_elements;
use super::reduce::{Segments, combine, read_sum, store_partial};
use super::sources::Sources;
use super::tiles::{BATCH, BLOCK, Runs, Tile, owner};
use crate::op::Sum;
use crate::unroll::unroll;
use crate::{Global, Kernel, Thread};

/// The partial results of each run: the sums of both classes, and the number of ones.
pub const PARTIALS_PER_RUN: usize = 3;

/// A launch is sound if the tiles are of `f32`, all that it names is live and disjoint, and it has the
/// shape that its kernel states. With several tensors, a run is one tile and each offset is a multiple
/// of 32.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub runs: Runs,
    /// 0 for one tensor.
    pub owners: Global<u32>,
    pub segments: Segments,
    /// May be 0.
    pub residual: Global<f32>,
    pub bits: Global<u32>,
    /// For each tensor that of the ones, then that of the zeros.
    pub levels: Global<f32>,
    pub means: Global<f32>,
    pub partials: Global<u64>,
    pub sources: Sources,
}

/// Writes the bits and the partial results. Its shape is that of a partial reduction.
pub struct Classify;

/// Writes the levels. Its shape is that of a finishing reduction.
pub struct Levels;

/// Replaces the residual, unless the mean is NaN. It has a [`BLOCK`] for each tile.
pub struct KeepError;

/// Writes the tiles, in the same shape.
pub struct Decode;

impl Kernel for Classify {
    type Args = Args;
    const MAX_REGISTERS: u32 = 80;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let (mut sums, mut ones) = ([-0.0f64; 2], 0u64);
        // SAFETY: the launch meets the conditions of `Args`, and the whole block takes every tile.
        unsafe {
            let mean = t.load(args.means.at(owner(t, args.owners, t.block())));
            for index in args.runs.of_block(t) {
                let tile = args.runs.tiles.get(t, index);
                let quads = read_sum(t, tile, args.residual);
                unroll!(k < BATCH => {
                    let mut nibble = 0u32;
                    unroll!(j < 4 => {
                        let (value, exists) = (quads[k][j], tile.own.has::<BATCH>(t, k, j));
                        let is_one = exists & (value >= mean);
                        sums[0] += f64::from(if is_one { value } else { -0.0 });
                        sums[1] += f64::from(if exists & !is_one { value } else { -0.0 });
                        nibble |= u32::from(is_one) << j;
                    });
                    ones += u64::from(nibble.count_ones());
                    let mut word = nibble << shift(t);
                    unroll!(step < 3 => { word |= t.shuffle_xor(u32::MAX, word, 1 << step) });
                    if (shift(t) == 0) & tile.own.has::<BATCH>(t, k, 0) {
                        t.store(word_of(t, args.bits, tile, k), word);
                    }
                });
            }
            store_partial(t, args.partials(0), sums[0], Sum);
            store_partial(t, args.partials(1), sums[1], Sum);
            store_partial(t, args.partials(2), ones, Sum);
        }
    }
}

impl Kernel for Levels {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let ((first, count, len), tensor) = (args.segments.of_block(t), u64::from(t.block()));
            let of_ones = combine(t, args.partials(0).at(first), count, -0.0f64, Sum);
            let of_zeros = combine(t, args.partials(1).at(first), count, -0.0f64, Sum);
            let ones = combine(t, args.partials(2).at(first), count, 0u64, Sum);
            if t.index() == 0 {
                let (mean, levels) = (t.load(args.means.at(tensor)), args.levels.at(2 * tensor));
                let level = |sum: f64, members: u64| {
                    if (members == 0) | mean.is_nan() {
                        mean
                    } else {
                        (sum / members as f64) as f32
                    }
                };
                t.store(levels, level(of_ones, ones));
                t.store(levels.at(1), level(of_zeros, len - ones));
            }
        }
    }
}

impl Kernel for KeepError {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let tile = args.runs.tiles.get(t, t.block());
            let tensor = owner(t, args.owners, t.block());
            let (mean, levels) = (t.load(args.means.at(tensor)), args.levels.at(2 * tensor));
            let (one, zero) = (t.load(levels), t.load(levels.at(1)));
            let mut quads = read_sum(t, tile, args.residual);
            for_elements!(k < BATCH, j => { quads[k][j] -= if quads[k][j] >= mean { one } else { zero } });
            if !mean.is_nan() {
                tile.floats_in(args.residual).write(t, quads);
            }
        }
    }
}

impl Kernel for Decode {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let tile = args.runs.tiles.get(t, t.block());
            let levels = args.levels.at(2 * owner(t, args.owners, t.block()));
            let average = args.sources.average(
                #[inline(always)]
                |source| {
                    let (bits, levels) =
                        (args.sources.of(args.bits, source), args.sources.of(levels, source));
                    let (mut words, mut quads) = ([0; BATCH], [[0.0; 4]; BATCH]);
                    unroll!(k < BATCH => {
                        if tile.own.has::<BATCH>(t, k, 0) {
                            words[k] = t.load(word_of(t, bits, tile, k));
                        }
                    });
                    let (one, zero) = (t.load(levels), t.load(levels.at(1)));
                    for_elements!(k < BATCH, j => {
                        quads[k][j] = if words[k] >> shift(t) >> j & 1 == 1 { one } else { zero };
                    });
                    quads
                },
            );
            tile.own.of_floats().write(t, average);
        }
    }
}

impl Args {
    #[inline(always)]
    fn partials(&self, kind: u32) -> Global<u64> {
        self.partials.at((kind * self.segments.count).into())
    }
}

/// The word that holds the bits of this thread's quad `k`.
#[inline(always)]
fn word_of(t: Thread<'_>, bits: Global<u32>, tile: Tile, k: usize) -> Global<u32> {
    bits.at(tile.offset / 32 + u64::from(t.index() / 8)).at(k as u64 * u64::from(BLOCK / 8))
}

/// Where they lie in it.
#[inline(always)]
fn shift(t: Thread<'_>) -> u32 {
    t.index() % 8 * 4
}
