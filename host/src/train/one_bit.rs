//! The one-bit codec of a [`Quantizer`].

use rankfold_kernels::Global;
use rankfold_kernels::local::train::one_bit::{Args, Classify, Decode, KeepError, Levels};
use rankfold_kernels::local::train::reduce::{FINISH_BLOCK, Form, Mean, SHARED_BYTES};
use rankfold_kernels::local::train::sources::Sources;
use rankfold_kernels::local::train::tiles::{BLOCK, Tiles};

use super::Quantizer;
use super::call::{Access, Call};
use super::stages::{Job, MAX_RUNS, Stages, runs};
use crate::{Device, Function, Result, Shape, View, ViewMut};

pub(super) struct OneBitKernels {
    mean: Stages,
    classify: Function<Args>,
    levels: Function<Args>,
    keep_error: Function<Args>,
    decode: Function<Args>,
}

impl Quantizer {
    /// Encodes `values`, plus the `residual` if there is one, in one bit each: 1 for those that
    /// reach their `mean`. Element `i` is bit `i % 32` of word `i / 32`, and spare bits are 0.
    ///
    /// The two `levels` are the mean of the ones and of the zeros, and are what those decode to.
    /// The residual, which starts as zeros, is replaced by what that loses.
    ///
    /// A sum that is NaN, or 2^126 or more in magnitude, gives NaN levels and leaves all of the
    /// residual as it was.
    pub fn encode_one_bit<'v, 'b, 'l, 'm>(
        &mut self,
        values: impl Into<View<'v, f32>>,
        residual: Option<ViewMut<'_, f32>>,
        bits: impl Into<ViewMut<'b, u32>>,
        levels: impl Into<ViewMut<'l, f32>>,
        mean: impl Into<ViewMut<'m, f32>>,
    ) -> Result<()> {
        let (kernels, mut call) = (&self.one_bit, Call::on(&self.queue));
        let tiles = call.tiles("values", values.into(), self.max_len, Access::Read)?;
        let has_residual = residual.is_some();
        let args = Args {
            residual: call.optional_output("residual", residual, tiles.len as usize)?,
            mean: call.output("mean", mean.into(), 1)?,
            partials: call.scratch(&self.partials),
            ..args(&mut call, tiles, bits.into().0, levels.into().0, Access::Write)?
        };
        let job = Job::new(tiles, args.partials, args.mean, Form::PLAIN).adding(args.residual);
        let shape = |grid, block| Shape::new(grid, block).shared_bytes(SHARED_BYTES);
        // SAFETY: the call holds all of it, and the scratch serves any length that it let pass.
        unsafe {
            kernels.mean.run(&call, job)?;
            call.launch(&kernels.classify, shape(args.run_count, BLOCK), &args)?;
            call.launch(&kernels.levels, shape(1, FINISH_BLOCK), &args)?;
            let grid = if has_residual { tiles.count } else { 0 };
            call.launch(&kernels.keep_error, Shape::new(grid, BLOCK), &args)
        }
    }

    /// Decodes what [`encode_one_bit`](Self::encode_one_bit) gave.
    pub fn decode_one_bit<'b, 'l, 'v>(
        &self,
        bits: impl Into<View<'b, u32>>,
        levels: impl Into<View<'l, f32>>,
        values: impl Into<ViewMut<'v, f32>>,
    ) -> Result<()> {
        // SAFETY: there is no other source.
        unsafe { self.average_one_bit(bits.into(), levels.into(), values.into(), Sources::ONE) }
    }

    /// # Safety
    /// The buffer that holds the bits and the levels also holds the other sources.
    pub(super) unsafe fn average_one_bit(
        &self,
        bits: View<'_, u32>,
        levels: View<'_, f32>,
        values: ViewMut<'_, f32>,
        sources: Sources,
    ) -> Result<()> {
        let mut call = Call::on(&self.queue);
        let tiles = call.tiles("values", values.0, self.max_len, Access::Write)?;
        let args = Args { sources, ..args(&mut call, tiles, bits, levels, Access::Read)? };
        // SAFETY: the call holds all of it.
        unsafe { call.launch(&self.one_bit.decode, Shape::new(tiles.count, BLOCK), &args) }
    }
}

impl OneBitKernels {
    pub fn load(device: &Device) -> Result<Self> {
        Ok(Self {
            mean: Stages::load::<Mean>(device)?,
            classify: device.load_embedded::<Classify>()?,
            levels: device.load_embedded::<Levels>()?,
            keep_error: device.load_embedded::<KeepError>()?,
            decode: device.load_embedded::<Decode>()?,
        })
    }
}

/// The arguments that encoding and decoding share.
fn args<'a>(
    call: &mut Call<'a>,
    tiles: Tiles,
    bits: View<'a, u32>,
    levels: View<'a, f32>,
    access: Access,
) -> Result<Args> {
    let (runs, run_count) = runs(tiles, MAX_RUNS);
    Ok(Args {
        runs,
        residual: Global::new(0),
        bits: call.sized("bits", bits, tiles.len.div_ceil(32) as usize, access)?,
        levels: call.sized("levels", levels, 2, access)?,
        mean: Global::new(0),
        partials: Global::new(0),
        sources: Sources::ONE,
        run_count,
    })
}
