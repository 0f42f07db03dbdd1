//! The launches with fusions that wait for no peer.

use rankfold_kernels::float::FloatType;
use rankfold_kernels::norm::Rows;
use rankfold_kernels::norm::fusions::{AloneArgs, planes};
use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::reduce_op::ReduceOp;
use rankfold_kernels::{Global, Pack, norm, warp};

use super::super::alone;
use super::Arguments;
use super::arguments::Job;
use super::kernels::{FAST_WIDTH, GENERAL_WIDTH, Kernels};
use crate::collective::operands::Operands;
use crate::plan::norm::Work;
use crate::runtime::{LockedQueue, Region};
use crate::{Queue, Result, Shape};

/// A block of MoE finalize, which fits the quarter of a multiprocessor that waiting calls leave.
const FINALIZE_BLOCK: u32 = 128;

/// Checks and enqueues a norm with fusions, and no all-reduce.
pub(crate) fn run_alone(
    queue: &Queue,
    (input, output): (Region<'_>, Region<'_>),
    dtype: FloatType,
    arguments: &Arguments<'_>,
) -> Result<()> {
    let operands = Operands { input, output, dtype, op: ReduceOp::Sum, root: None };
    arguments.check(queue, operands, (0, 1))?;
    let (kernels, mut queue) = (Kernels::of(queue)?, queue.lock()?);
    let regions = || [input, output].into_iter().chain(arguments.regions());
    queue.keep_alive_in_any_graph(|| regions().filter_map(Region::keep_alive))?;
    // SAFETY: the arguments have passed their checks.
    unsafe { kernels.normalise(&queue, arguments.job(operands, 1, kernels.status), Global::new(0)) }
}

/// Each launch needs a job that has passed its checks for `queue`, which these kernels were loaded for.
/// `state` is what [`AloneArgs`] says.
impl Kernels {
    /// Checks that [`normalise`](Self::normalise) has a launch.
    pub(super) fn check_alone(&self, job: Job) -> Result<()> {
        let Some((_, work)) = alone::work(job.batch) else { return Ok(()) };
        with_width(work, GENERAL_WIDTH).check(None, self.general_alone.budget, false)
    }

    pub(super) unsafe fn normalise(
        &self,
        queue: &LockedQueue<'_>,
        job: Job,
        state: Global<u32>,
    ) -> Result<()> {
        let Some((chunks, work)) = alone::work(job.batch) else { return Ok(()) };
        let (fast, general) = (&self.fast_alone, &self.general_alone);
        let choose = |work: Work| {
            let staged =
                Work { fusion_planes: Some(planes(&job.fusions)), ..with_width(work, FAST_WIDTH) };
            match job.suits_fast.then(|| staged.choose(Some(fast.budget), general.budget, false)) {
                Some(Ok((geometry, true))) => Ok((geometry, fast, FAST_WIDTH)),
                _ => with_width(work, GENERAL_WIDTH)
                    .choose(None, general.budget, false)
                    .map(|(geometry, _)| (geometry, general, GENERAL_WIDTH)),
            }
        };
        let (geometry, variant, width) = alone::prefer_small_blocks(work, choose)?;
        let shape = geometry
            .shape()
            .dependent(self.dependent && alone::may_start_early(variant.budget, geometry));
        let args = AloneArgs {
            rows: job.batch.rows(chunks, width, geometry),
            fusions: job.fusions,
            state,
        };
        // SAFETY: the checked job and its geometry meet the conditions of `AloneArgs`.
        unsafe { queue.launch(&variant.function, shape, &args) }
    }

    /// Sums the experts' rows into the output.
    pub(super) unsafe fn finalize(&self, queue: &LockedQueue<'_>, job: Job) -> Result<()> {
        let args =
            AloneArgs { rows: job.batch.bare_rows(), fusions: job.fusions, state: Global::new(0) };
        let kernel = if job.suits_fast { &self.fast_finalize } else { &self.general_finalize };
        let for_row = args.rows.row_bytes.div_ceil(Pack::BYTES as u32 * FINALIZE_BLOCK);
        match args.rows.count.min(1 << 16) as u32 * for_row {
            0 => Ok(()),
            // SAFETY: the checked job meets the kernel's conditions.
            grid => unsafe { queue.launch(kernel, Shape::new(grid, FINALIZE_BLOCK), &args) },
        }
    }

    /// Poisons the codes and the scales if the rank has failed, as the plain collectives cannot. That
    /// is all that a norm of no rows does.
    pub(super) unsafe fn poison_if_failed(
        &self,
        queue: &LockedQueue<'_>,
        job: Job,
        state: Global<u32>,
    ) -> Result<()> {
        let (chunks, covered_packs) = (Chunks { total: 1, each: 1 }, warp::SIZE * GENERAL_WIDTH);
        let rows = Rows { count: 0, chunks, loads: 1, covered_packs, ..job.batch.bare_rows() };
        let shape = Shape::new(1, warp::SIZE).shared_bytes(norm::shared_bytes(covered_packs, 0));
        // SAFETY: every window of the rows is empty, and the job's codes and scales are live.
        unsafe {
            queue.launch(
                &self.general_alone.function,
                shape,
                &AloneArgs { rows, fusions: job.fusions, state },
            )
        }
    }
}

fn with_width(work: Work, width: u32) -> Work {
    Work { width, fan_in: width, ..work }
}
