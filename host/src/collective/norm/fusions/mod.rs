//! The norm with its fusions: MoE finalize, a first norm, `f32` weights, FP8 output and a sharded
//! residual.
//!
//! A sum through the Lamport buffers takes one kernel. So does one [over channels](OverChannels), but for
//! MoE finalize, which then goes first and leaves its sums in the output. Any other reduction is a plain
//! all-reduce, with the norm alone after it. A sharded call that is large, or on several machines, takes
//! [several launches](shards) too.

mod arguments;
mod exchange;
mod kernels;
mod local;
mod parameters;
mod shards;

pub(crate) use arguments::Arguments;
use exchange::Exchange;
use kernels::Kernels;
pub(super) use kernels::follow_settings;
pub(crate) use kernels::{load, load_if_linked};
pub(crate) use local::run_alone;
pub use parameters::Fp8Scaling;
pub(crate) use parameters::{Experts, Extent, FirstNorm, Fp8, Fusions, Tensor, own_rows};
use shards::Shards;

use super::{AllReduceRmsNorm, OverChannels, chunk_rows};
use crate::collective::operands::Operands;
use crate::collective::{AllReduce, Call, Collective, Launcher, Rank, Signature};
use crate::plan::{AllReduceRequest, Pattern, Plan, Protocol, Registered, shared_gpu};
use crate::runtime::{DataType, Region};
use crate::{Algorithm, Error, Op, Reduction, Result};

pub(crate) struct WithFusions<'a> {
    pub reduction: Reduction,
    pub arguments: Arguments<'a>,
}

impl Collective for WithFusions<'_> {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        let operands = self.operands(call)?;
        self.arguments.check(rank.queue(), operands, (rank.number(), rank.world_size()))?;
        let kernels = Kernels::of(rank.queue())?;
        let job = self.arguments.job(operands, rank.topology.world, kernels.status);
        let request = self.plain().request(rank, call, self.summands(operands), job.batch)?;
        if self.arguments.fusions.is_sharded {
            let plan = self.plan_sharded(rank, request, job.batch.row_count())?;
            match self.plain().is_fused(rank, plan) {
                true => Exchange::sharded(rank, &kernels, job)?.check(rank)?,
                false => kernels.check_alone(job)?,
            }
            return Ok(plan);
        }
        if let Some(rest) = self.as_plain(rank, call) {
            return self.plain().plan(rank, &rest);
        }
        let only_codes = job.fusions.are_only_codes();
        let mut plan = request.plan(&rank.rules, &rank.rules.all_reduce_rms_norm)?;
        if self.reduction.algorithm == Algorithm::Auto
            && plan == Pattern::TwoShot.by(Protocol::Lamport)
            && (data_type(call) == DataType::Bf16 && call.between.is_none())
            && shared_gpu::prefers_channels_with_fusions(rank.topology, only_codes)
        {
            plan.protocol = Protocol::Pull;
        }
        if !self.is_fused(rank, call, plan) {
            return kernels.check_alone(job).map(|()| plan);
        }
        let is_one_shot = plan.pattern == Pattern::OneShot
            && (self.reduction.algorithm == Algorithm::OneShot
                || shared_gpu::suits_one_shot_with_fusions(
                    rank.topology,
                    request.bytes,
                    only_codes,
                ))
            && chunk_rows(rank, job.batch, Pattern::OneShot).is_ok();
        let pattern = if is_one_shot { Pattern::OneShot } else { Pattern::TwoShot };
        Exchange::replicated(rank, &kernels, job, pattern)?.check(rank)?;
        Ok(pattern.by(Protocol::Lamport))
    }

    fn signature(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        // The ranks may have different numbers of experts' rows.
        let input = if self.arguments.fusions.experts.is_some() { call.output } else { call.input };
        let plain = self.plain().signature(rank, &Call { input, ..*call }, plan);
        Signature { details: self.arguments.add_to(plain.details, data_type(call)), ..plain }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        let (rank, operands, kernels) =
            (on.rank, self.operands(call)?, Kernels::of(on.rank.queue())?);
        let job = self.arguments.job(operands, rank.topology.world, kernels.status);
        let is_sharded = self.arguments.fusions.is_sharded;
        // SAFETY: planning has checked the buffers, and the caller vouches for the second half.
        unsafe {
            if is_sharded && self.plain().is_fused(rank, plan) {
                return Exchange::sharded(rank, &kernels, job)?.launch(on);
            }
            let is_fused = self.is_fused(rank, call, plan);
            if is_fused && !self.finalizes_first(rank, call) {
                return Exchange::replicated(rank, &kernels, job, plan.pattern)?.launch(on);
            }
            if self.arguments.fusions.experts.is_some() {
                kernels.finalize(&on.queue, job)?;
            }
            let (arguments, operands) = (self.arguments.without_experts(), self.summands(operands));
            if is_sharded {
                return Shards { arguments, operands }.launch(on, &kernels, (self.reduction, plan));
            }
            if let Some(rest) = self.as_plain(rank, call) {
                return self.plain().launch(on, &rest, plan);
            }
            let job = arguments.job(operands, 1, kernels.status);
            if is_fused {
                return Exchange::replicated(rank, &kernels, job, plan.pattern)?.launch(on);
            }
            let is_split = call.between.is_some();
            let is_normalised = match OverChannels::plan(on, operands, job.batch, plan)
                .filter(|_| !is_split)
            {
                Some(fused) => exchange::over_channels(on, &kernels, job, &fused)?,
                None => AllReduce(self.reduction).enqueue(on, operands, plan).map(|()| false)?,
            };
            if is_split || is_normalised { Ok(()) } else { self.finish(on, call, plan) }
        }
    }

    /// The first half of a sharded call has done all of it.
    unsafe fn finish(&self, on: &Launcher<'_>, call: &Call<'_>, _: Plan) -> Result<()> {
        if self.arguments.fusions.is_sharded {
            return Ok(());
        }
        let (operands, kernels) = (self.operands(call)?, Kernels::of(on.rank.queue())?);
        let in_place = Operands { input: operands.output, ..operands };
        let job = self.arguments.without_experts().job(in_place, 1, kernels.status);
        // SAFETY: planning has checked the buffers, and the all-reduce has just been enqueued.
        unsafe { kernels.normalise(&on.queue, job, on.rank.device_comm.state) }
    }

    unsafe fn poison_other_results(&self, on: &Launcher<'_>, call: &Call<'_>) -> Result<()> {
        if self.arguments.fusions.fp8.is_none() {
            return Ok(());
        }
        let kernels = Kernels::of(on.rank.queue())?;
        let job = self.arguments.job(self.operands(call)?, 1, kernels.status);
        // SAFETY: planning has checked the codes and the scales.
        unsafe { kernels.poison_if_failed(&on.queue, job, on.rank.device_comm.state) }
    }

    fn second_output(&self) -> Option<Region<'_>> {
        Some(self.arguments.epilogue.new_residual)
    }

    fn other_regions(&self) -> Vec<Region<'_>> {
        self.arguments.regions()
    }
}

impl WithFusions<'_> {
    fn plain(&self) -> AllReduceRmsNorm<'_> {
        AllReduceRmsNorm { reduction: self.reduction, epilogue: self.arguments.epilogue }
    }

    fn operands<'c>(&self, call: &Call<'c>) -> Result<Operands<'c>> {
        Operands::reducing(call, self.reduction.op)
    }

    /// What a plain collective takes. MoE finalize has then left its sums in the output.
    fn summands<'c>(&self, operands: Operands<'c>) -> Operands<'c> {
        match self.arguments.fusions.experts {
            Some(_) => Operands { input: operands.output, ..operands },
            None => operands,
        }
    }

    fn is_fused(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> bool {
        self.plain().is_fused(rank, plan) && call.between.is_none()
    }

    /// Whether MoE finalize is a launch of its own even before a sum through the Lamport buffers.
    fn finalizes_first(&self, rank: &Rank, call: &Call<'_>) -> bool {
        self.arguments.fusions.experts.is_some()
            && !shared_gpu::suits_fused_finalize(rank.topology, call.output.bytes as u64)
    }

    /// What is left after that launch, if it is a plain norm's call. Those kernels are quicker.
    fn as_plain<'c>(&self, rank: &Rank, call: &Call<'c>) -> Option<Call<'c>> {
        let is_plain = self.finalizes_first(rank, call)
            && self.arguments.without_experts().fusions.are_absent(data_type(call))
            && call.between.is_none();
        is_plain.then_some(Call { input: call.output, ..*call })
    }

    /// On one machine, it goes over the channels if the table says so, and each rank's results are an equal part of
    /// their tensors.
    fn plan_sharded(&self, rank: &Rank, request: AllReduceRequest, rows: u64) -> Result<Plan> {
        rank.expect_world("for a sharded residual")?;
        if ![Algorithm::Auto, Algorithm::TwoShot]
            .map(|each| Op::Sum.using(each))
            .contains(&self.reduction)
        {
            let expected =
                "a sum by auto or two-shot, with no codec or wire type, for a sharded residual";
            let actual = format!("the {} by {}", self.reduction.op, self.reduction.algorithm);
            return Err(Error::invalid("reduction", actual, expected));
        }
        let request = AllReduceRequest { registered: Registered::Neither, ..request };
        let listed = request.plan(&rank.rules, &rank.rules.all_reduce_rms_norm)?;
        if rank.inter_node().is_some() {
            return Ok(listed);
        }
        let scaling = self.arguments.fusions.fp8.and_then(|fp8| fp8.scaling);
        let has_equal_parts = rows.is_multiple_of(rank.topology.world.into())
            && !matches!(scaling, Some(Fp8Scaling::PerGroup { column_major: true, .. }));
        Ok(Pattern::TwoShot.by(if has_equal_parts { listed.protocol } else { Protocol::Lamport }))
    }
}

/// Planning refuses a call whose data are not floats.
fn data_type(call: &Call<'_>) -> DataType {
    call.element.as_float().map_or(DataType::F32, DataType::from)
}
