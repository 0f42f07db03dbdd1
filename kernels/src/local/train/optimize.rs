//! SGD and AdamW.
//!
//! A 16-bit parameter has an `f32` master copy, which keeps the updates that it would round away. The
//! copy counts only while it rounds to the parameter, so a value that the caller has written wins.

use super::fragment::{Fragment, Quad, for_elements};
use super::tiles::{Tile, Tiles, block_for};
use super::{Scalar, Skips, Statuses, begin};
use crate::arch::target::{fma, result_bits, sqrt, sqrt_f64};
use crate::float::FloatType;
use crate::unroll::strided;
use crate::{Global, Kernel, Pack, Shared, Thread};

/// The quads that a thread has in flight of each operand.
const BATCH: usize = 2;

/// The threads that share a tile, and those of [`Advance`].
pub const BLOCK: u32 = block_for(BATCH);

/// That of [`Advance`].
pub const SHARED_BYTES: u32 = 4;

/// A launch of one [`BLOCK`] with [`SHARED_BYTES`] is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdvanceArgs {
    /// The steps that were not skipped, and then those that each tensor has taken.
    pub steps: Global<u64>,
    /// A [row](settings_row) for each tensor.
    pub settings: Global<Pack>,
    /// For each tensor: the gradient's factor, the decay or the factor that it comes to, the length of
    /// the step, and the correction of the second moment.
    pub coefficients: Global<Pack>,
    /// Their product multiplies the gradients. NaN skips the step.
    pub factors: [Scalar; 2],
    pub rate: Scalar,
    pub statuses: Statuses,
    pub skips: Skips,
    /// Zeros for SGD.
    pub betas: [f64; 2],
    pub tensors: u32,
    /// Non-zero if the rate's address is that of one for each group.
    pub has_group_rates: u32,
    /// Non-zero for AdamW.
    pub decouples_decay: u32,
}

/// A launch is sound if it has a [`BLOCK`] for each tile of the parameters, the other lists have
/// the same lengths, and all that it names is live and disjoint.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub parameters: Tiles,
    /// A list, or a flat buffer.
    pub gradients: Tiles,
    /// A list that gets the gradients, if it has a table.
    pub copy: Tiles,
    pub owners: Global<u32>,
    pub coefficients: Global<Pack>,
    /// A flat buffer, unless all parameters are `f32`.
    pub master: Global<f32>,
    /// Flat buffers. SGD has only the first, as its momentum, or none.
    pub moments: [Global<f32>; 2],
    /// How much of each a step keeps.
    pub betas: [f32; 2],
    /// 1 minus each, which the host works out in `f64`.
    pub gains: [f32; 2],
    pub epsilon: f32,
    pub is_nesterov: u32,
}

/// Counts a step unless it is skipped, and works out what the elements of each tensor share.
pub struct Advance;

/// Without `HAS_STATE`, there is neither a master copy nor a momentum.
pub struct Sgd<const HAS_STATE: bool>;

pub struct AdamW<const HAS_MASTER: bool>;

/// What a tensor's group gives it.
pub const fn settings_row(decay: f64, rate_factor: f32, group: u32) -> [u32; 4] {
    [decay.to_bits() as u32, (decay.to_bits() >> 32) as u32, rate_factor.to_bits(), group]
}

impl Kernel for Advance {
    type Args = AdvanceArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &AdvanceArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `AdvanceArgs`, and the whole block comes to the barrier.
        unsafe {
            if t.index() == 0 {
                let is_void = args.statuses.have_failed(t) | args.skips.is_abandoned(t);
                let factor = if is_void {
                    f32::NAN
                } else {
                    args.factors[0].read(t) * args.factors[1].read(t)
                };
                t.store_shared(Shared::new(0), factor);
                t.store(args.steps, t.load(args.steps).saturating_add((!factor.is_nan()).into()));
            }
            t.barrier();
            let factor: f32 = t.load_shared(Shared::new(0));
            for tensor in strided(t.index(), args.tensors, BLOCK) {
                args.advance(t, tensor.into(), factor);
            }
        }
    }
}

impl AdvanceArgs {
    #[inline(always)]
    unsafe fn advance(&self, t: Thread<'_>, tensor: u64, factor: f32) {
        // SAFETY: the caller's launch meets the conditions, and has that tensor.
        unsafe {
            let Pack([low, high, rate_factor, group]) = t.load(self.settings.at(tensor));
            let decay = f64::from_bits(u64::from(low) | u64::from(high) << 32);
            let address =
                self.rate.address.at(if self.has_group_rates != 0 { group.into() } else { 0 });
            let rate = f64::from(Scalar { address, ..self.rate }.read(t))
                * f64::from(f32::from_bits(rate_factor));
            let factor = if self.skips.has(t, tensor) { f32::NAN } else { factor };
            let step = t.load(self.steps.at(1 + tensor)).saturating_add(1);
            let [first, second] = [power(self.betas[0], step), power(self.betas[1], step)];
            let bits = |value: f64| result_bits(value as f32);
            let coefficients = [
                result_bits(factor),
                bits(if self.decouples_decay != 0 { 1.0 - rate * decay } else { decay }),
                bits(rate / (1.0 - first)),
                bits(1.0 / sqrt_f64(1.0 - second)),
            ];
            t.store(self.coefficients.at(tensor), Pack(coefficients));
            if !factor.is_nan() {
                t.store(self.steps.at(1 + tensor), step);
            }
        }
    }
}

impl<const HAS_STATE: bool> Kernel for Sgd<HAS_STATE> {
    type Args = Args;
    const MAX_REGISTERS: u32 = if HAS_STATE { 64 } else { 40 };

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let has_momentum = HAS_STATE && !args.moments[0].is_null();
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let fetched = Fetched::<HAS_STATE>::new(t, args);
            let (place, mut momentum) =
                (fetched.tile.floats_in(args.moments[0]), [[0.0; 4]; BATCH]);
            if has_momentum {
                momentum = place.read(t);
            }
            let ([factor, decay, rate, _], mut values, gradients) = fetched.unpack(t, args);
            if factor.is_nan() {
                return;
            }
            for_elements!(k < BATCH, j => {
                let mut direction = fma(decay, values[k][j], gradients[k][j] * factor);
                if has_momentum {
                    momentum[k][j] = fma(args.betas[0], momentum[k][j], direction);
                    let ahead = fma(args.betas[0], momentum[k][j], direction);
                    direction = if args.is_nesterov != 0 { ahead } else { momentum[k][j] };
                }
                values[k][j] = fma(-rate, direction, values[k][j]);
            });
            if has_momentum {
                place.write(t, momentum);
            }
            fetched.write(t, args, values);
        }
    }
}

impl<const HAS_MASTER: bool> Kernel for AdamW<HAS_MASTER> {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let Args { betas, gains, epsilon, .. } = *args;
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let fetched = Fetched::<HAS_MASTER>::new(t, args);
            let moments = [0, 1].map(|i| fetched.tile.floats_in(args.moments[i]));
            let (mut first, mut second) =
                (moments[0].read::<BATCH>(t), moments[1].read::<BATCH>(t));
            let ([factor, shrink, stride, correction], mut values, gradients) =
                fetched.unpack(t, args);
            if factor.is_nan() {
                return;
            }
            for_elements!(k < BATCH, j => {
                let gradient = gradients[k][j] * factor;
                first[k][j] = fma(betas[0], first[k][j], gains[0] * gradient);
                second[k][j] = fma(betas[1], second[k][j], gains[1] * gradient * gradient);
                let direction = first[k][j] / fma(sqrt(second[k][j]), correction, epsilon);
                values[k][j] = fma(-stride, direction, values[k][j] * shrink);
            });
            moments[0].write(t, first);
            moments[1].write(t, second);
            fetched.write(t, args, values);
        }
    }
}

/// A block's parameters and gradients, whose loads may still be in flight. Unless it `MAY_HAVE_MASTER`,
/// the parameters are `f32`.
struct Fetched<const MAY_HAVE_MASTER: bool> {
    tile: Tile,
    source: Fragment,
    coefficients: Pack,
    values: [Pack; BATCH],
    master: [Quad; BATCH],
    gradients: [Pack; BATCH],
}

// The methods need a launch that meets the conditions of `Args`.
impl<const MAY_HAVE_MASTER: bool> Fetched<MAY_HAVE_MASTER> {
    #[inline(always)]
    unsafe fn new(t: Thread<'_>, args: &Args) -> Self {
        // SAFETY: the caller has the same duty.
        unsafe {
            let (mut tile, owner) =
                (args.parameters.get(t, t.block()), t.load(args.owners.at(t.block().into())));
            if !MAY_HAVE_MASTER {
                tile.own = tile.own.of_floats();
            }
            let source = args.gradients.beside(t, t.block(), tile);
            let coefficients = t.load(args.coefficients.at(owner.into()));
            let (values, gradients, mut master) =
                (tile.own.load(t), source.load(t), [[0.0; 4]; BATCH]);
            if tile.own.dtype != FloatType::F32 {
                master = tile.floats_in(args.master).read(t);
            }
            Self { tile, source, coefficients, values, master, gradients }
        }
    }

    /// Makes the copy, if there is one. Returns the coefficients, the parameters and their gradients.
    #[inline(always)]
    unsafe fn unpack(
        &self,
        t: Thread<'_>,
        args: &Args,
    ) -> ([f32; 4], [Quad; BATCH], [Quad; BATCH]) {
        if !args.copy.table.is_null() {
            // SAFETY: the caller has the same duty.
            unsafe {
                let copy = args.copy.get(t, t.block()).own;
                copy.store(t, self.source.convert(self.gradients, copy));
            }
        }
        let own = self.tile.own;
        let mut values = own.widen(self.values);
        if own.dtype != FloatType::F32 {
            let rounded = own.widen(own.narrow(self.master));
            for_elements!(k < BATCH, j => {
                if rounded[k][j].to_bits() == values[k][j].to_bits() {
                    values[k][j] = self.master[k][j];
                }
            });
        }
        let [a, b, c, d, ..] = FloatType::F32.widen(self.coefficients);
        ([a, b, c, d], values, self.source.widen(self.gradients))
    }

    #[inline(always)]
    unsafe fn write(&self, t: Thread<'_>, args: &Args, values: [Quad; BATCH]) {
        // SAFETY: the caller has the same duty.
        unsafe {
            if self.tile.own.dtype != FloatType::F32 {
                self.tile.floats_in(args.master).write(t, values);
            }
            self.tile.own.write(t, values);
        }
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
