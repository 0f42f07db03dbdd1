//! SGD and AdamW.

use super::fragment::{Fragment, Quad, for_elements};
use super::tiles::{Tile, Tiles, block_for};
use super::{Scalar, begin};
use crate::arch::target::{fma, result_bits, sqrt, sqrt_f64};
use crate::{Global, Kernel, Pack, Thread};

/// The quads that a thread has in flight of each operand.
const BATCH: usize = 2;

/// The threads that share a tile.
pub const BLOCK: u32 = block_for(BATCH);

/// A launch is sound if it has a [`BLOCK`] for each tile of the parameters, the other lists have
/// the same lengths, and all that it names is live and disjoint.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Operands {
    pub parameters: Tiles,
    /// A list, or a flat buffer.
    pub gradients: Tiles,
    /// A list that gets the gradients, if it has a table.
    pub copy: Tiles,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SgdArgs {
    pub operands: Operands,
    /// What [`ReadFactor`] gave.
    pub factor: Global<f32>,
    pub rate: Scalar,
    pub decay: f32,
}

/// The factor of a step's gradients. NaN skips the step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Factor {
    pub given: Scalar,
    /// A list in host memory, of the communicators whose calls come before the step. A node holds
    /// the address of a status word or 0, and that of the next node or 0.
    pub statuses: Global<u64>,
}

/// A launch of one thread is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FactorArgs {
    pub factor: Factor,
    pub output: Global<f32>,
}

/// A launch of one thread is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdvanceArgs {
    pub steps: Global<u64>,
    pub coefficients: Global<Pack>,
    pub factor: Factor,
    pub rate: Scalar,
    pub betas: [f64; 2],
    pub decay: f64,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdamWArgs {
    pub operands: Operands,
    /// Flat buffers.
    pub moments: [Global<f32>; 2],
    pub coefficients: Global<Pack>,
    pub betas: [f32; 2],
    /// 1 minus each, which the host works out in `f64`.
    pub gains: [f32; 2],
    pub epsilon: f32,
}

/// Settles once, for all blocks of the launch after it, whether a step of SGD is skipped.
pub struct ReadFactor;

pub struct Sgd;

/// Counts a step of AdamW unless it is skipped, and works out what all its elements share.
pub struct Advance;

pub struct AdamW;

impl Factor {
    /// NaN if one of the communicators has failed: the gradients are then no result.
    #[inline(always)]
    unsafe fn read(self, t: Thread<'_>) -> f32 {
        // SAFETY: the caller vouches for the scalar, the nodes and the words that they name.
        unsafe {
            let (mut factor, mut node) = (self.given.read(t), self.statuses);
            while !node.is_null() {
                let status = Global::<u32>::new(t.load_relaxed(node));
                node = Global::new(t.load_relaxed(node.at(1)));
                if !status.is_null() && t.load_relaxed(status) != 0 {
                    factor = f32::NAN;
                }
            }
            factor
        }
    }
}

impl Kernel for ReadFactor {
    type Args = FactorArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &FactorArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `FactorArgs`.
        unsafe { t.store(args.output, args.factor.read(t)) }
    }
}

impl Kernel for Sgd {
    type Args = SgdArgs;
    const MAX_REGISTERS: u32 = 40;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &SgdArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Operands`.
        unsafe {
            let (factor, rate) = (t.load(args.factor), args.rate.read(t));
            let fetched = args.operands.fetch(t);
            let (tile, mut values, gradients) = fetched.unpack(t, &args.operands);
            for_elements!(k < BATCH, j => {
                let value = values[k][j];
                values[k][j] = fma(-rate, fma(args.decay, value, gradients[k][j] * factor), value);
            });
            if !factor.is_nan() {
                tile.own.write(t, values);
            }
        }
    }
}

impl Kernel for Advance {
    type Args = AdvanceArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &AdvanceArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `AdvanceArgs`.
        unsafe {
            let (factor, rate) = (args.factor.read(t), f64::from(args.rate.read(t)));
            let step = t.load(args.steps).saturating_add(1);
            let [first, second] = [power(args.betas[0], step), power(args.betas[1], step)];
            let bits = |value: f64| result_bits(value as f32);
            let coefficients = [
                result_bits(factor),
                bits(1.0 - rate * args.decay),
                bits(rate / (1.0 - first)),
                bits(1.0 / sqrt_f64(1.0 - second)),
            ];
            t.store(args.coefficients, Pack(coefficients));
            if !factor.is_nan() {
                t.store(args.steps, step);
            }
        }
    }
}

impl Kernel for AdamW {
    type Args = AdamWArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &AdamWArgs) {
        begin(t);
        let AdamWArgs { betas, gains, epsilon, .. } = *args;
        // SAFETY: the launch meets the conditions of `Operands`.
        unsafe {
            let Pack([factor, shrink, stride, correction]) = t.load(args.coefficients);
            let float = f32::from_bits;
            let fetched = args.operands.fetch(t);
            let moments = [0, 1].map(|i| fetched.tile.floats_in(args.moments[i]));
            let (mut first, mut second) =
                (moments[0].read::<BATCH>(t), moments[1].read::<BATCH>(t));
            let (tile, mut values, gradients) = fetched.unpack(t, &args.operands);
            if float(factor).is_nan() {
                return;
            }
            for_elements!(k < BATCH, j => {
                let gradient = gradients[k][j] * float(factor);
                first[k][j] = fma(betas[0], first[k][j], gains[0] * gradient);
                second[k][j] = fma(betas[1], second[k][j], gains[1] * gradient * gradient);
                let direction = first[k][j] / fma(sqrt(second[k][j]), float(correction), epsilon);
                values[k][j] = fma(-float(stride), direction, values[k][j] * float(shrink));
            });
            moments[0].write(t, first);
            moments[1].write(t, second);
            tile.own.write(t, values);
        }
    }
}

/// A block's parameters and gradients, whose loads may still be in flight.
struct Fetched {
    tile: Tile,
    source: Fragment,
    values: [Pack; BATCH],
    gradients: [Pack; BATCH],
}

impl Operands {
    #[inline(always)]
    unsafe fn fetch(&self, t: Thread<'_>) -> Fetched {
        // SAFETY: the caller's launch meets the conditions.
        unsafe {
            let tile = self.parameters.get(t, t.block());
            let source = self.gradients.beside(t, t.block(), tile);
            Fetched { tile, source, values: tile.own.load(t), gradients: source.load(t) }
        }
    }
}

impl Fetched {
    /// Makes the copy, if there is one. Returns the tile, its parameters and their gradients.
    #[inline(always)]
    unsafe fn unpack(
        self,
        t: Thread<'_>,
        operands: &Operands,
    ) -> (Tile, [Quad; BATCH], [Quad; BATCH]) {
        let gradients = self.source.widen(self.gradients);
        if !operands.copy.table.is_null() {
            // SAFETY: the caller's launch meets the conditions of `Operands`.
            unsafe {
                let copy = operands.copy.get(t, t.block()).own;
                let is_same = copy.dtype == self.source.dtype;
                copy.store(t, if is_same { self.gradients } else { copy.narrow(gradients) });
            }
        }
        (self.tile, self.tile.own.widen(self.values), gradients)
    }
}

#[inline(always)]
fn power(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent > 0 {
        result *= if exponent % 2 == 1 { base } else { 1.0 };
        (base, exponent) = (base * base, exponent / 2);
    }
    result
}
