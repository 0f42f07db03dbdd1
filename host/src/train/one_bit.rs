//! The one-bit codec, for the one tensor of a [`Quantizer`] or for each of a plan.

use rankfold_kernels::Global;
use rankfold_kernels::local::train::one_bit::{
    Args, Classify, Decode, KeepError, Levels, PARTIALS_PER_RUN,
};
use rankfold_kernels::local::train::reduce::{FINISH_BLOCK, Form, Mean, SHARED_BYTES};
use rankfold_kernels::local::train::sources::Sources;
use rankfold_kernels::local::train::tiles::BLOCK;

use super::call::{Access, Call};
use super::stages::{Job, Stages};
use super::{BucketPlan, Quantizer};
use crate::{Buffer, Device, Function, Queue, Result, Shape, View, ViewMut};

pub(super) struct OneBitKernels {
    mean: Stages,
    classify: Function<Args>,
    levels: Function<Args>,
    keep_error: Function<Args>,
    decode: Function<Args>,
}

/// The codec with levels for each tensor, for plans of `f32` whose offsets are multiples of 32.
pub(super) struct OneBitEach {
    kernels: OneBitKernels,
    means: Buffer<f32>,
    partials: Buffer<u64>,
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
        let mut call = Call::on(&self.queue);
        let tiles = call.tiles("values", values.into(), self.max_len, Access::Read)?;
        let len = tiles.len as usize;
        let residual = call.optional_output("residual", residual, len)?;
        let (means, partials) =
            (call.output("mean", mean.into(), 1)?, call.scratch(&self.partials));
        let job = Job::new(tiles, partials, means, Form::PLAIN);
        let args = args(&mut call, job, len, (bits.into().0, levels.into().0), Access::Write)?;
        // SAFETY: the call holds all of it, and the scratch serves any length that it let pass.
        unsafe { self.one_bit.encode(&call, job, Args { residual, means, partials, ..args }) }
    }

    /// Decodes what [`encode_one_bit`](Self::encode_one_bit) gave.
    pub fn decode_one_bit<'b, 'l, 'v>(
        &self,
        bits: impl Into<View<'b, u32>>,
        levels: impl Into<View<'l, f32>>,
        values: impl Into<ViewMut<'v, f32>>,
    ) -> Result<()> {
        let mut call = Call::on(&self.queue);
        let tiles = call.tiles("values", values.into().0, self.max_len, Access::Write)?;
        let job = Job::new(tiles, Global::new(0), Global::<f32>::new(0), Form::PLAIN);
        let args =
            args(&mut call, job, tiles.len as usize, (bits.into(), levels.into()), Access::Read)?;
        // SAFETY: the call holds all of it.
        unsafe { call.launch(&self.one_bit.decode, Shape::new(tiles.count, BLOCK), &args) }
    }
}

impl OneBitEach {
    pub fn new(queue: &Queue, plans: &[BucketPlan<f32>]) -> Result<Self> {
        let most =
            |count: fn(&BucketPlan<f32>) -> usize| plans.iter().map(count).max().unwrap_or(0);
        Ok(Self {
            kernels: OneBitKernels::load(queue.device())?,
            means: queue.zeros(most(BucketPlan::count))?,
            partials: queue
                .zeros(PARTIALS_PER_RUN * most(|plan| plan.list.tiles().count as usize))?,
        })
    }

    /// # Safety
    /// This was made for the plan.
    pub unsafe fn encode(
        &self,
        plan: &BucketPlan<f32>,
        (bits, levels): (ViewMut<'_, u32>, ViewMut<'_, f32>),
        residual: Option<ViewMut<'_, f32>>,
    ) -> Result<()> {
        let mut call = plan.call(Access::Read)?;
        let residual = call.optional_output("residual", residual, plan.bucket_len())?;
        let (means, partials) = (call.scratch(&self.means), call.scratch(&self.partials));
        let job = plan.job_for_each(&mut call, partials, means, Form::PLAIN);
        let args = args(&mut call, job, plan.bucket_len(), (bits.0, levels.0), Access::Write)?;
        let owners = plan.list.owners_from(0);
        // SAFETY: the call holds all of it, and the scratch serves the plan.
        unsafe {
            self.kernels.encode(&call, job, Args { owners, residual, means, partials, ..args })
        }
    }

    /// # Safety
    /// The buffer that holds the bits and the levels also holds the other sources.
    pub unsafe fn average(
        &self,
        plan: &BucketPlan<f32>,
        message: (View<'_, u32>, View<'_, f32>),
        sources: Sources,
    ) -> Result<()> {
        let mut call = plan.call(Access::Write)?;
        let job = plan.job_for_each(&mut call, Global::new(0), Global::<f32>::new(0), Form::PLAIN);
        let args = args(&mut call, job, plan.bucket_len(), message, Access::Read)?;
        let args = Args { owners: plan.list.owners_from(0), sources, ..args };
        // SAFETY: the call holds all of it.
        unsafe {
            call.launch(&self.kernels.decode, Shape::new(args.runs.tiles.count, BLOCK), &args)
        }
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

    /// # Safety
    /// The call is on the device and holds all memory, in the sizes that the kernels need. `job` finds the means.
    unsafe fn encode(&self, call: &Call<'_>, job: Job, args: Args) -> Result<()> {
        let shape = |grid, block| Shape::new(grid, block).shared_bytes(SHARED_BYTES);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            self.mean.run(call, job.adding(args.residual))?;
            call.launch(&self.classify, shape(args.segments.count, BLOCK), &args)?;
            call.launch(&self.levels, shape(job.division().2, FINISH_BLOCK), &args)?;
            let grid = if args.residual.is_null() { 0 } else { args.runs.tiles.count };
            call.launch(&self.keep_error, Shape::new(grid, BLOCK), &args)
        }
    }
}

/// The arguments that encoding and decoding share, for tiles whose places end at `len`.
fn args<'a>(
    call: &mut Call<'a>,
    job: Job,
    len: usize,
    (bits, levels): (View<'a, u32>, View<'a, f32>),
    access: Access,
) -> Result<Args> {
    let (runs, segments, tensors) = job.division();
    Ok(Args {
        runs,
        owners: Global::new(0),
        segments,
        residual: Global::new(0),
        bits: call.sized("bits", bits, len.div_ceil(32), access)?,
        levels: call.sized("levels", levels, 2 * tensors as usize, access)?,
        means: Global::new(0),
        partials: Global::new(0),
        sources: Sources::ONE,
    })
}
