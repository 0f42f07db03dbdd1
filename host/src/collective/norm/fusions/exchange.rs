//! The launches that both exchange and do a norm's fusions.

use rankfold_kernels::norm::fusions::{Args, Scaling, over_channels, planes, shared_bytes};
use rankfold_kernels::norm::over_channels::WIDTH;
use rankfold_kernels::protocol::chunks::Chunks;

use super::super::{OverChannels, chunk_rows, rows_in_chunk};
use super::arguments::Job;
use super::kernels::{Family, Kernels};
use crate::Result;
use crate::collective::kernels::Variant;
use crate::collective::{Launcher, Rank};
use crate::plan::norm::{self, Work};
use crate::plan::{Budget, Pattern};

/// A family of kernels that takes all rows of a call through the Lamport buffers.
pub(super) struct Exchange<'k> {
    family: &'k Family,
    /// For a call with a cluster for each row.
    small: Option<&'k Variant<Args>>,
    job: Job,
    /// The rows, or the stripes of a sharded residual.
    units: u64,
    /// The most of those in a chunk.
    limit: u32,
    width: u32,
}

impl<'k> Exchange<'k> {
    /// Every rank normalises every row. It fails if a row does not fit the workspace.
    pub fn replicated(
        rank: &Rank,
        kernels: &'k Kernels,
        job: Job,
        pattern: Pattern,
    ) -> Result<Self> {
        let family =
            if pattern == Pattern::TwoShot { &kernels.two_shot } else { &kernels.one_shot };
        let (limit, width) = (chunk_rows(rank, job.batch, pattern)?, rank.topology.width(pattern));
        let may_be_small = pattern == Pattern::OneShot
            && job.suits_fast
            && job.batch.suits_small()
            && job.fusions.are_only_codes()
            && rank.device_comm.multicast.is_null();
        let small = kernels.small.exact(rank.topology).filter(|_| may_be_small);
        Ok(Self { family, small, job, units: job.batch.row_count(), limit, width })
    }

    /// Each rank normalises its own rows. It fails if a row of each does not fit the workspace.
    pub fn sharded(rank: &Rank, kernels: &'k Kernels, job: Job) -> Result<Self> {
        let results =
            job.fusions.keeps_output + u32::from(job.fusions.codes.scaling != Scaling::None);
        let columns = results * norm::columns(job.batch.row_bytes(), 1);
        let limit = rows_in_chunk(rank, job.batch, Pattern::TwoShot, columns)?;
        let units = job.batch.row_count().div_ceil(rank.topology.world.into());
        Ok(Self { family: &kernels.sharded, small: None, job, units, limit, width: 1 })
    }

    /// Checks that there is a launch.
    pub fn check(&self, rank: &Rank) -> Result<()> {
        let Some((_, work)) = self.work(rank) else { return Ok(()) };
        let budget = |variant| budget(rank, variant);
        work.check(self.exact(rank).map(budget), budget(self.family.general()), false)
    }

    /// # Safety
    /// The job has passed its checks, and the kernels were loaded for the rank's queue.
    pub unsafe fn launch(&self, on: &Launcher<'_>) -> Result<()> {
        let Some((chunks, work)) = self.work(on.rank) else { return Ok(()) };
        let (exact, general) = (self.exact(on.rank), self.family.general());
        let budget = |variant| budget(on.rank, variant);
        let choose = |fast: Option<_>| work.choose(fast.map(budget), budget(general), false);
        let small = self.small.and_then(|small| {
            let (geometry, is_small) = choose(Some(small)).ok()?;
            let has_all_rows = u64::from(geometry.grid / geometry.cluster) == chunks.total;
            (is_small && has_all_rows).then_some((geometry, small))
        });
        let (geometry, variant) = match small {
            Some(small) => small,
            None => {
                let (geometry, is_exact) = choose(exact)?;
                (geometry, exact.filter(|_| is_exact).unwrap_or(general))
            }
        };
        let (rows, fusions) = (self.job.batch.rows(chunks, self.width, geometry), self.job.fusions);
        // SAFETY: the checked job and its geometry meet the conditions of `Args`.
        unsafe {
            on.launch(variant, geometry.shape(), chunks.count(), |comm| Args {
                comm,
                rows,
                fusions,
            })
        }
    }

    /// There is none for no rows.
    fn work(&self, rank: &Rank) -> Option<(Chunks, Work)> {
        let chunks = (self.units > 0).then(|| Chunks::new(self.units, self.limit, 1))?;
        let work = Work {
            rows: chunks.each,
            row_bytes: self.job.batch.row_bytes(),
            width: self.width,
            fan_in: rank.topology.world,
            least_slots: 1,
            waits: true,
            fusion_planes: Some(planes(&self.job.fusions)),
        };
        Some((chunks, work))
    }

    fn exact(&self, rank: &Rank) -> Option<&'k Variant<Args>> {
        self.family.exact(rank.topology).filter(|_| self.job.suits_fast)
    }
}

/// Launches the job over channels. Returns whether that has normalised the rows, as it does if the job suits
/// the fast kernels.
///
/// # Safety
/// The job has passed its checks and has no experts, and `planned` is for its rows.
pub(super) unsafe fn over_channels(
    on: &Launcher<'_>,
    kernels: &Kernels,
    Job { fusions, suits_fast, .. }: Job,
    planned: &OverChannels<'_>,
) -> Result<bool> {
    let variant = suits_fast.then_some(&kernels.over_channels);
    let bytes = |block, team| {
        shared_bytes(block * WIDTH as u32, (planes(&fusions) - 1) * team * WIDTH as u32)
    };
    // SAFETY: the checked job meets the conditions of the fusions, and the plan is for 8 ranks at most.
    unsafe { planned.launch_as(on, variant, bytes, |norm| over_channels::Args { norm, fusions }) }
}

/// The variants are the queue's, and know nothing of one group's limit.
fn budget(rank: &Rank, variant: &Variant<Args>) -> Budget {
    Budget { max_blocks: rank.topology.max_blocks, ..variant.budget }
}
