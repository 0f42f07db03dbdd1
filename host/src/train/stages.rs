//! The two launches of a reduction.

use rankfold_kernels::local::train::reduce::{
    Args, FINISH_BLOCK, Finish, FinishArgs, Form, Partial, SHARED_BYTES, Segments,
};
use rankfold_kernels::local::train::tiles::{BLOCK, Runs, Tiles};
use rankfold_kernels::{Entry, Global};

use super::call::{Call, tile_count};
use crate::{Device, Function, Result, Shape};

/// The most blocks of a reduction's first launch. In `rankfold bench` on an H100, fewer leave a
/// longer tail, and more a longer second launch.
pub(super) const MAX_RUNS: u32 = 8192;

/// The kernels of one statistic.
pub(super) struct Stages {
    partial: Function<Args>,
    finish: Function<FinishArgs>,
}

/// One reduction.
#[derive(Clone, Copy)]
pub(super) struct Job {
    tiles: Tiles,
    partials: Global<u64>,
    results: u64,
    form: Form,
    addend: Global<f32>,
    /// The table of [`Segments`], and the number of tensors.
    table: Option<(Global<[u64; 2]>, u32)>,
}

impl Stages {
    pub fn load<S>(device: &Device) -> Result<Self>
    where
        Partial<S>: Entry<Args = Args>,
        Finish<S>: Entry<Args = FinishArgs>,
    {
        Ok(Self {
            partial: device.load_embedded::<Partial<S>>()?,
            finish: device.load_embedded::<Finish<S>>()?,
        })
    }

    /// # Safety
    /// All of the job's memory is the call's and is large enough, and the kernels are its device's.
    pub unsafe fn run(&self, call: &Call<'_>, job: Job) -> Result<()> {
        let (Job { partials, results, form, addend, .. }, (runs, segments, grid)) =
            (job, job.division());
        let (finish, count) = (FinishArgs { partials, segments, results, form }, segments.count);
        let shape = |grid, block| Shape::new(grid, block).shared_bytes(SHARED_BYTES);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            call.launch(&self.partial, shape(count, BLOCK), &Args { runs, partials, addend })?;
            call.launch(&self.finish, shape(grid, FINISH_BLOCK), &finish)
        }
    }
}

impl Job {
    /// One result, with a partial result for each of the [`runs`].
    pub fn new<T>(tiles: Tiles, partials: Global<u64>, result: Global<T>, form: Form) -> Self {
        Self {
            tiles,
            partials,
            results: result.address(),
            form,
            addend: Global::new(0),
            table: None,
        }
    }

    /// A result for each tensor, with a partial result for each tile.
    pub fn for_each(self, table: Global<[u64; 2]>, tensors: usize) -> Self {
        Self { table: Some((table, tensors as u32)), ..self }
    }

    /// Its runs, which of those go into each result, and the number of results.
    pub fn division(self) -> (Runs, Segments, u32) {
        let (tiles, (table, results)) = (self.tiles, self.table.unwrap_or((Global::new(0), 1)));
        let (runs, count) = runs(tiles, if self.table.is_some() { u32::MAX } else { MAX_RUNS });
        (runs, Segments { table, len: tiles.len, count }, results)
    }

    pub fn adding(self, addend: Global<f32>) -> Self {
        Self { addend, ..self }
    }
}

/// Deals the tiles out, and returns the number of runs. This fixes the order of a sum, so it must
/// not depend on the device.
pub(super) fn runs(tiles: Tiles, most: u32) -> (Runs, u32) {
    let each = tiles.count.div_ceil(most).max(1);
    (Runs { tiles, each }, tiles.count.div_ceil(each))
}

/// The most runs of a buffer of up to `max_len`.
pub(super) fn max_runs(max_len: usize) -> usize {
    tile_count(max_len).min(MAX_RUNS) as usize
}
