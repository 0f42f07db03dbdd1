//! The sum over channels with the norm in its last step.

use rankfold_kernels::norm::over_channels::{Args, WIDTH, shared_bytes};
use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::reduce_op::ReduceOp;
use rankfold_kernels::{Pack, catalog};

use super::epilogue::Batch;
use crate::collective::Launcher;
use crate::collective::kernels::Variant;
use crate::collective::operands::Operands;
use crate::collective::two_shot::TwoShot;
use crate::plan::channels::Traffic;
use crate::plan::norm::{Geometry, chunk_granule};
use crate::plan::{Pattern, Plan, Protocol, channels, shared_gpu};
use crate::{Result, Shape};

/// A two-shot in which every step ends whole rows.
pub(super) struct OverChannels<'a> {
    two_shot: TwoShot<'a>,
    batch: Batch,
    team: Geometry,
}

impl<'a> OverChannels<'a> {
    /// There is one if the call suits it, which is so on every rank or on none.
    pub fn plan(
        on: &Launcher<'_>,
        operands: Operands<'a>,
        batch: Batch,
        plan: Plan,
    ) -> Option<Self> {
        let is_plain_sum = matches!(plan.protocol, Protocol::Push | Protocol::Pull)
            && plan.pattern == Pattern::TwoShot
            && operands.op == ReduceOp::Sum
            && on.rank.inter_node().is_none();
        let has_kernel = on.rank.kernels.get::<catalog::NormOverChannels>().exact.is_some();
        if !is_plain_sum || !has_kernel || batch.row_count() == 0 {
            return None;
        }
        let team = Geometry::of_team(batch.row_bytes(), WIDTH as u32)?;
        let granule = chunk_granule(batch.row_bytes(), on.topology.world)?;
        let plain = TwoShot::traffic_of_all_reduce(on, operands.input.bytes);
        // Over NVLink, the norm's own accesses need the paths of more multiprocessors.
        let suits_large_blocks =
            on.topology.is_pcie || shared_gpu::prefers_large_blocks(on.topology);
        let traffic = Traffic { granule, suits_large_blocks, ..plain };
        on.topology.holds(traffic.slots, granule).then(|| Self {
            two_shot: TwoShot::all_reduce(on, operands, plan.protocol, traffic),
            batch,
            team,
        })
    }

    /// Launches it with the norm, or without if this rank's buffers or budget rule that out. Returns
    /// whether the rows are normalised.
    ///
    /// # Safety
    /// The batch has passed its checks.
    pub unsafe fn launch(&self, on: &Launcher<'_>) -> Result<bool> {
        let exact = on.rank.kernels.get::<catalog::NormOverChannels>().exact.as_ref();
        let variant = exact.filter(|_| self.batch.is_whole);
        // SAFETY: the checked batch meets the conditions of `Args`.
        unsafe { self.launch_as(on, variant, |block, _| shared_bytes(block), |args| args) }
    }

    /// The same with a kernel whose arguments are `more`. `shared_bytes` gets the threads of a block and
    /// of a team.
    ///
    /// # Safety
    /// The batch has passed its checks. If there is a variant, the rest of its conditions hold.
    pub unsafe fn launch_as<A: Copy + Send + Sync + 'static>(
        &self,
        on: &Launcher<'_>,
        variant: Option<&Variant<A>>,
        shared_bytes: impl Fn(u32, u32) -> u32,
        more: impl FnOnce(Args) -> A,
    ) -> Result<bool> {
        let (Self { two_shot, team, .. }, schedule) = (self, self.two_shot.schedule);
        let shared_bytes = |block| shared_bytes(block, team.block);
        let fused = variant.and_then(|variant| {
            let mut blocks =
                (1..=(two_shot.block / team.block).max(1)).map(|teams| teams * team.block);
            let block = blocks.rfind(|&block| {
                let bytes = shared_bytes(block);
                bytes <= Shape::MAX_SHARED_BYTES && on.budget(variant).max_grid(block, bytes) > 0
            })?;
            Some((
                variant,
                channels::shape(on.budget(variant), schedule.channels, block, shared_bytes),
            ))
        });
        // SAFETY: the caller vouches for the regions, and the plan for the rest.
        unsafe {
            let Some((variant, shape)) = fused else { return two_shot.launch(on).map(|()| false) };
            on.launch(variant, shape, schedule.exchanges.into(), |comm| more(self.args(comm)))?;
        }
        Ok(true)
    }

    fn args(&self, comm: DeviceComm) -> Args {
        let chunk = self.two_shot.schedule.chunk;
        Args {
            exchange: self.two_shot.args(comm),
            rows: self.batch.rows(Chunks { total: 0, each: 0 }, WIDTH as u32, self.team),
            step_rows: comm.world * chunk * Pack::BYTES as u32 / self.batch.row_bytes(),
            chunk_reciprocal: (1u64 << 40).div_ceil(chunk.into()),
        }
    }
}
