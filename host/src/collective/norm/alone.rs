//! Residual add and RMSNorm on one GPU, with no all-reduce.

use std::sync::Arc;

use rankfold_kernels::float::FloatType;
use rankfold_kernels::norm::{self, ALONE_WIDTH, AloneArgs};
use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::{Global, warp};

use super::epilogue::{Batch, Epilogue};
use super::fusions;
use crate::collective::kernels::Variant;
use crate::plan::norm::{Geometry, Work};
use crate::plan::{Budget, shared_gpu};
use crate::runtime::{LockedQueue, Region};
use crate::{Device, Function, Queue, Result};

/// The kernels as one queue launches them.
pub(super) struct Alone {
    staged: Variant<AloneArgs>,
    unstaged: Variant<AloneArgs>,
    dependent: bool,
}

/// Checks and enqueues a norm.
pub(crate) fn run_alone(
    queue: &Queue,
    input: Region<'_>,
    output: Region<'_>,
    dtype: FloatType,
    epilogue: Epilogue<'_>,
) -> Result<()> {
    epilogue.check(queue, input, output, dtype)?;
    if input.bytes == 0 {
        return Ok(());
    }
    let (kernels, mut queue) = (Alone::of(queue)?, queue.lock()?);
    let regions = || [input, output].into_iter().chain(epilogue.regions());
    queue.keep_alive_in_any_graph(|| regions().filter_map(Region::keep_alive))?;
    // SAFETY: the arguments have passed their checks.
    unsafe { kernels.launch(&queue, epilogue.batch(input, output, dtype), Global::new(0)) }
}

/// Loads the kernels for a rank on `queue`. With several ranks, the most careful settings hold.
pub(crate) fn load_alone(queue: &Queue, ranks_per_gpu: usize, dependent: bool) -> Result<()> {
    let earlier = settings_of(queue);
    let (earlier_ranks, was_dependent) = earlier.unwrap_or((1, true));
    let settings = (ranks_per_gpu.max(earlier_ranks), dependent && was_dependent);
    if earlier != Some(settings) {
        let loaded = Alone::load(queue.device(), settings.0, settings.1)?;
        *queue.local_norm_slot() = Some(loaded);
        fusions::follow_settings(queue)?;
    }
    Ok(())
}

/// The ranks on the queue's GPU, and whether launches may be dependent, once kernels are loaded for it.
pub(super) fn settings_of(queue: &Queue) -> Option<(usize, bool)> {
    Alone::loaded(queue).map(|alone| (alone.staged.budget.ranks_per_gpu as usize, alone.dependent))
}

/// A norm kernel that waits for no peer, and so may take twice a collective's budget.
pub(super) fn variant<A>(
    device: &Device,
    function: Function<A>,
    ranks_per_gpu: usize,
) -> Result<Variant<A>> {
    let mut variant =
        Variant::new(device, function, ranks_per_gpu, norm::shared_bytes(warp::SIZE, 0))?;
    variant.budget.gpu.multiprocessors *= 2;
    Ok(variant)
}

/// What `choose` makes of the work, with small blocks if it can. Another group's waiting calls may
/// leave only a quarter of a multiprocessor, until the collective behind this launch has run.
pub(super) fn prefer_small_blocks<T>(work: Work, choose: impl Fn(Work) -> Result<T>) -> Result<T> {
    choose(Work { least_slots: 4, ..work }).or_else(|_| choose(work))
}

/// Blocks that start early wait behind the call before, and could keep a peer that it waits for from
/// becoming resident. So only a launch within a collective's budget may start early.
pub(super) fn may_start_early(budget: Budget, geometry: Geometry) -> bool {
    geometry.grid <= budget.max_grid(geometry.block, geometry.shared_bytes) / 2
        && !shared_gpu::is_wide(budget, 2 * geometry.grid)
}

impl Alone {
    /// Loads them, unless that has been done.
    pub fn of(queue: &Queue) -> Result<Arc<Self>> {
        if let Some(loaded) = Self::loaded(queue) {
            return Ok(loaded);
        }
        let loaded = Self::load(queue.device(), 1, true)?;
        queue.local_norm_slot().get_or_insert(loaded.clone());
        Ok(loaded)
    }

    pub fn check(&self, batch: Batch) -> Result<()> {
        let Some((_, work)) = work(batch) else { return Ok(()) };
        work.check(self.staged_budget(batch), self.unstaged.budget, false)
    }

    /// # Safety
    /// The batch has passed its checks for `queue`, which these kernels were loaded for. `state` is
    /// what [`AloneArgs`] says.
    pub unsafe fn launch(
        &self,
        queue: &LockedQueue<'_>,
        batch: Batch,
        state: Global<u32>,
    ) -> Result<()> {
        let Some((chunks, work)) = work(batch) else { return Ok(()) };
        let choose =
            |work: Work| work.choose(self.staged_budget(batch), self.unstaged.budget, false);
        let (geometry, is_staged) = prefer_small_blocks(work, choose)?;
        let Variant { function, budget } = if is_staged { &self.staged } else { &self.unstaged };
        let shape =
            geometry.shape().dependent(self.dependent && may_start_early(*budget, geometry));
        let rows = batch.rows(chunks, work.width, geometry);
        // SAFETY: the checked batch and its geometry meet the conditions of `Rows`.
        unsafe { queue.launch(function, shape, &AloneArgs { rows, state }) }
    }

    fn loaded(queue: &Queue) -> Option<Arc<Self>> {
        queue.local_norm_slot().clone()?.downcast().ok()
    }

    fn load(device: &Device, ranks_per_gpu: usize, dependent: bool) -> Result<Arc<Self>> {
        let variant = |function| variant(device, function, ranks_per_gpu);
        let staged = variant(device.load_embedded::<norm::Alone<true>>()?)?;
        let unstaged = variant(device.load_embedded::<norm::Alone<false>>()?)?;
        Ok(Arc::new(Self { staged, unstaged, dependent }))
    }

    fn staged_budget(&self, batch: Batch) -> Option<Budget> {
        batch.is_whole.then_some(self.staged.budget)
    }
}

/// There is none for no rows.
pub(super) fn work(batch: Batch) -> Option<(Chunks, Work)> {
    let chunks = (batch.row_count() > 0).then(|| Chunks::new(batch.row_count(), 1 << 30, 1))?;
    let (rows, row_bytes) = (chunks.each, batch.row_bytes());
    Some((
        chunks,
        Work {
            rows,
            row_bytes,
            width: ALONE_WIDTH,
            fan_in: ALONE_WIDTH,
            least_slots: 1,
            waits: false,
            fusion_planes: None,
        },
    ))
}
