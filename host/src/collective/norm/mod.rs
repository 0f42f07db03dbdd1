//! The all-reduce with residual add and RMSNorm.
//!
//! A sum on one machine is *fused*, through the Lamport buffers or [over channels](over_channels):
//! one kernel does both. Any other reduction is a plain all-reduce, followed by the norm alone. A norm
//! with more options than a bias is in [`fusions`].

mod alone;
mod epilogue;
pub(crate) mod fusions;
mod over_channels;

use rankfold_kernels::norm::{Args, Rows};
use rankfold_kernels::protocol::chunks::Chunks;
use rankfold_kernels::{catalog, warp};

use alone::Alone;
pub(crate) use alone::{load_alone, run_alone};
use epilogue::Batch;
pub(crate) use epilogue::Epilogue;
use over_channels::OverChannels;

use super::kernels::{Variant, Variants};
use super::operands::Operands;
use super::{AllReduce, Call, Collective, Kind, Launcher, Rank, Signature};
use crate::plan::norm::{self, Geometry, Work};
use crate::plan::{AllReduceRequest, Pattern, Plan, Protocol, lamport, shared_gpu};
use crate::runtime::Region;
use crate::transport::Layout;
use crate::{Algorithm, Error, Op, Reduction, Result, Shape};

pub(crate) struct AllReduceRmsNorm<'a> {
    pub reduction: Reduction,
    pub epilogue: Epilogue<'a>,
}

/// A fused kernel family at work on some rows.
struct Fused<'r> {
    variants: &'r Variants<Args>,
    /// For a call with a cluster for each row.
    small: Option<&'r Variant<Args>>,
    batch: Batch,
    pattern: Pattern,
    /// False for the finishing kernel, whose exchange has heard from every rank.
    waits: bool,
}

impl Collective for AllReduceRmsNorm<'_> {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        let operands @ Operands { input, output, dtype, .. } = self.operands(call)?;
        self.epilogue.check(rank.queue(), input, output, dtype)?;
        let (batch, is_split) = (self.batch(operands), call.between.is_some());
        let request = self.request(rank, call, operands, batch)?;
        let plan = request.plan(&rank.rules, &rank.rules.all_reduce_rms_norm)?;
        if !self.is_fused(rank, plan) {
            return Alone::of(rank.queue())?.check(batch.in_place()).map(|()| plan);
        }
        let is_one_shot = plan.pattern == Pattern::OneShot
            && !is_split
            && chunk_rows(rank, batch, Pattern::OneShot).is_ok();
        let pattern = if is_one_shot { Pattern::OneShot } else { Pattern::TwoShot };
        if is_split {
            let (front, back) = split(rank, batch)?;
            front.check(rank).and_then(|()| back.check(rank))?;
        } else {
            Fused::whole(rank, batch, pattern).check(rank)?;
        }
        Ok(pattern.by(Protocol::Lamport))
    }

    fn signature(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        let plain = AllReduce(self.reduction).signature(rank, call, plan);
        let is_split = call.between.is_some();
        let kind = if is_split { Kind::SplitAllReduceRmsNorm } else { Kind::AllReduceRmsNorm };
        Signature { kind, details: self.epilogue.add_to(plain.details), ..plain }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        let (operands, is_split) = (self.operands(call)?, call.between.is_some());
        let (rank, batch) = (on.rank, self.batch(operands));
        // SAFETY: planning has checked the buffers, and the caller vouches for the second half.
        unsafe {
            if !self.is_fused(rank, plan) {
                let fused = OverChannels::plan(on, operands, batch, plan);
                let is_normalised = match fused.filter(|_| !is_split) {
                    Some(fused) => fused.launch(on)?,
                    None => {
                        AllReduce(self.reduction).enqueue(on, operands, plan).map(|()| false)?
                    }
                };
                return if is_split || is_normalised {
                    Ok(())
                } else {
                    self.finish(on, call, plan)
                };
            }
            let whole = Fused::whole(rank, batch, plan.pattern);
            if !is_split && !whole.is_quicker_split(rank)? {
                return whole.launch(on);
            }
            let (front, back) = split(rank, batch)?;
            front.launch(on)?;
            let Some((_, _, rows)) = back.choose(rank)? else { return Ok(()) };
            let exchange = rank.kernels.get::<catalog::NormExchange>().pick(batch.is_whole);
            let shape = lamport::shape(exchange.budget, rows.chunks.each * rows.columns);
            // The finishing kernel ends the round.
            on.launch(exchange, shape, 0, |comm| Args { comm, rows })?;
            if is_split { Ok(()) } else { back.launch(on) }
        }
    }

    unsafe fn finish(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        let batch = self.batch(self.operands(call)?);
        // SAFETY: planning has checked the buffers, and the first half has just been enqueued.
        unsafe {
            match self.is_fused(on.rank, plan) {
                true => split(on.rank, batch)?.1.launch(on),
                false => Alone::of(on.rank.queue())?.launch(
                    &on.queue,
                    batch.in_place(),
                    on.rank.device_comm.state,
                ),
            }
        }
    }

    fn second_output(&self) -> Option<Region<'_>> {
        Some(self.epilogue.new_residual)
    }

    fn other_regions(&self) -> Vec<Region<'_>> {
        self.epilogue.regions().into()
    }
}

impl AllReduceRmsNorm<'_> {
    fn operands<'c>(&self, call: &Call<'c>) -> Result<Operands<'c>> {
        Operands::reducing(call, self.reduction.op)
    }

    fn batch(&self, Operands { input, output, dtype, .. }: Operands<'_>) -> Batch {
        self.epilogue.batch(input, output, dtype)
    }

    /// What the plan depends on. It fails if the algorithm does not suit the call's form.
    fn request(
        &self,
        rank: &Rank,
        call: &Call<'_>,
        operands: Operands<'_>,
        batch: Batch,
    ) -> Result<AllReduceRequest> {
        if call.between.is_some() && self.reduction.algorithm == Algorithm::OneShot {
            let expected = "another in the split form, such as two-shot or auto";
            return Err(Error::invalid("algorithm", Algorithm::OneShot, expected));
        }
        // In a Lamport buffer, a short row is padded.
        let bytes = 16 * u64::from(norm::columns(batch.row_bytes(), 1)) * batch.row_count();
        Ok(AllReduceRequest {
            bytes,
            ..AllReduce(self.reduction).request(rank, call.topology(rank), operands)
        })
    }

    fn is_fused(&self, rank: &Rank, plan: Plan) -> bool {
        plan.protocol == Protocol::Lamport
            && self.reduction.op == Op::Sum
            && rank.inter_node().is_none()
    }
}

impl<'r> Fused<'r> {
    /// The kernel that both exchanges and normalises.
    fn whole(rank: &'r Rank, batch: Batch, pattern: Pattern) -> Self {
        let kernels = &rank.kernels;
        let (variants, small) = match pattern {
            Pattern::TwoShot => {
                (kernels.get::<catalog::NormTwoShot>(), kernels.get::<catalog::SmallNormTwoShot>())
            }
            _ => {
                (kernels.get::<catalog::NormOneShot>(), kernels.get::<catalog::SmallNormOneShot>())
            }
        };
        let may_be_small = batch.suits_small() && rank.device_comm.multicast.is_null();
        let small = small.exact.as_ref().filter(|_| may_be_small);
        Self { variants, small, batch, pattern, waits: true }
    }

    fn check(&self, rank: &Rank) -> Result<()> {
        let Some((_, work)) = self.work(rank)? else { return Ok(()) };
        let exact = self.exact().map(|exact| exact.budget);
        work.check(exact, self.variants.general().budget, self.batch.is_whole)
    }

    /// # Safety
    /// The batch has passed its checks. The finishing kernel follows its exchange.
    unsafe fn launch(&self, on: &Launcher<'_>) -> Result<()> {
        let Some((variant, shape, rows)) = self.choose(on.rank)? else { return Ok(()) };
        // SAFETY: the checked batch and its geometry meet the conditions of `Args`.
        unsafe { on.launch(variant, shape, rows.chunks.count(), |comm| Args { comm, rows }) }
    }

    /// The two forms are the same on the wire, so each rank picks its own. That needs rows of whole
    /// warps. A warp of the exchange sends no sum before it has all its columns, and a peer in the other
    /// form may send its next row only once it has the sums of this one.
    fn is_quicker_split(&self, rank: &Rank) -> Result<bool> {
        if self.pattern != Pattern::TwoShot || !shared_gpu::may_split(rank.placement) {
            return Ok(false);
        }
        let Some((variant, shape, Rows { chunks, columns, .. })) = self.choose(rank)? else {
            return Ok(false);
        };
        let turns = chunks.each.div_ceil(shape.grid / shape.cluster);
        Ok(chunks.count() == 1
            && columns.is_multiple_of(warp::SIZE)
            && shared_gpu::prefers_split(variant.budget, shape.grid, turns)
            && split(rank, self.batch)?.1.check(rank).is_ok())
    }

    /// There is nothing to launch for no rows.
    fn choose(&self, rank: &Rank) -> Result<Option<(&'r Variant<Args>, Shape, Rows)>> {
        let Some((chunks, work)) = self.work(rank)? else { return Ok(None) };
        let (exact, general) = (self.exact(), self.variants.general());
        let (geometry, is_exact) =
            work.choose(exact.map(|exact| exact.budget), general.budget, self.batch.is_whole)?;
        let Geometry { grid, block, cluster, loads, shared_bytes, .. } = geometry;
        let small = self.small.filter(|small| {
            (u64::from(grid / cluster), loads) == (chunks.total, 1)
                && grid / cluster <= small.budget.max_clusters(block, shared_bytes, cluster)
        });
        let variant = small.or(exact).filter(|_| is_exact).unwrap_or(general);
        Ok(Some((variant, geometry.shape(), self.batch.rows(chunks, work.width, geometry))))
    }

    fn work(&self, rank: &Rank) -> Result<Option<(Chunks, Work)>> {
        let (limit, row_bytes) =
            (chunk_rows(rank, self.batch, self.pattern)?, self.batch.row_bytes());
        let (width, fan_in) = (rank.topology.width(self.pattern), rank.topology.world);
        Ok((self.batch.row_count() > 0).then(|| {
            let chunks = Chunks::new(self.batch.row_count(), limit, 1);
            (
                chunks,
                Work {
                    rows: chunks.each,
                    row_bytes,
                    width,
                    fan_in,
                    least_slots: 1,
                    waits: self.waits,
                    fusion_planes: None,
                },
            )
        }))
    }

    fn exact(&self) -> Option<&'r Variant<Args>> {
        self.variants.exact.as_ref().filter(|_| self.batch.is_whole)
    }
}

/// Only a split call's last chunk is split. This gives the kernel for the rows before it, and the
/// one that finishes it.
fn split(rank: &Rank, batch: Batch) -> Result<(Fused<'_>, Fused<'_>)> {
    let (pattern, variants) = (Pattern::TwoShot, rank.kernels.get::<catalog::NormFinish>());
    let (front, batch) = batch.split_off_last(chunk_rows(rank, batch, pattern)?.into());
    Ok((
        Fused::whole(rank, front, pattern),
        Fused { variants, small: None, batch, pattern, waits: false },
    ))
}

/// The rows of the largest chunk. Like the plan, it is the same on every rank.
fn chunk_rows(rank: &Rank, batch: Batch, pattern: Pattern) -> Result<u32> {
    rows_in_chunk(
        rank,
        batch,
        pattern,
        norm::columns(batch.row_bytes(), rank.topology.width(pattern)),
    )
}

/// The same if each row takes that many `columns`.
fn rows_in_chunk(rank: &Rank, batch: Batch, pattern: Pattern, columns: u32) -> Result<u32> {
    let topology = rank.topology;
    if columns > topology.capacity(pattern) {
        let row_bytes = 16 * columns as usize * topology.world as usize;
        return Err(Error::WorkspaceTooSmall {
            row_bytes: batch.row_bytes() as usize,
            needed_bytes: Layout::bytes_for_buffers_of(2 * row_bytes, rank.topology.world as usize),
        });
    }
    Ok((topology.chunk_columns_with_norm(pattern) / columns).max(1))
}
