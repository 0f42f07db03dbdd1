//! The reductions that take the general kernels: those of integers, `f64` and FP8, and every
//! pre-multiplied sum.

use rankfold_kernels::collective::{any_one_shot, any_two_shot};
use rankfold_kernels::float::FloatType;
use rankfold_kernels::number::NumberType;
use rankfold_kernels::protocol::channel::SHARED_BYTES;
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::reduce_op::ReduceOp;
use rankfold_kernels::{Global, Pack, catalog};

use super::operands::Operands;
use super::two_shot::TwoShot;
use super::{Call, Launcher, Rank, by_network};
use crate::backend::network::StepKind;
use crate::plan::channels::{self, Traffic};
use crate::plan::{Pattern, Plan, Protocol, lamport};
use crate::runtime::UntypedFactor;
use crate::{Algorithm, Error, Op, Reduction, Result};

const ONE_SHOT: Plan = Pattern::OneShot.by(Protocol::Lamport);

#[derive(Clone, Copy)]
pub(super) struct AnyReduction {
    number: NumberType,
    op: ReduceOp,
}

impl AnyReduction {
    /// Absent if the fast kernels take the call.
    #[inline]
    pub fn of(call: &Call<'_>, op: Op) -> Result<Option<Self>> {
        if call.factor.is_none() && call.element.as_float().is_some() {
            return Ok(None);
        }
        Ok(Some(Self { number: call.element.listed()?.number(), op: op.on_device() }))
    }

    /// That of the table's largest all-reduces, if it goes over channels.
    pub fn protocol(rank: &Rank) -> Protocol {
        match rank.rules.all_reduce.at(u64::MAX).protocol {
            Protocol::Pull => Protocol::Pull,
            _ => Protocol::Push,
        }
    }

    pub fn check(self, rank: &Rank, call: &Call<'_>) -> Result<()> {
        rank.expect_world("for a pre-multiplied sum, or to reduce any type but f32, f16 and bf16")?;
        let Some(factor) = call.factor.and_then(UntypedFactor::region) else { return Ok(()) };
        rank.queue().expect_same("factor", factor.queue)?;
        if factor.overlaps(call.output) {
            return Err(Error::Overlap { first: "factor", second: "output" });
        }
        Ok(())
    }

    /// That of an all-reduce or a reduce. A factor travels only over channels.
    pub fn plan(self, rank: &Rank, call: &Call<'_>, reduction: Reduction) -> Result<Plan> {
        self.check(rank, call)?;
        let (bytes, max_blocks) = (call.input.bytes as u64, call.topology(rank).max_blocks);
        let listed = |bytes| rank.rules.all_reduce.within(bytes, max_blocks);
        // These have no two-shot through the Lamport buffers, so their one-shot takes its first sizes.
        let is_small = listed(bytes).protocol == Protocol::Lamport && listed(bytes / 2) == ONE_SHOT;
        Ok(match reduction.general_algorithm(|| format!("{} data", call.element))? {
            Algorithm::OneShot if call.factor.is_none() => ONE_SHOT,
            Algorithm::Auto if call.factor.is_none() && is_small => ONE_SHOT,
            Algorithm::Pull => Pattern::TwoShot.by(Protocol::Pull),
            _ => Pattern::TwoShot.by(Self::protocol(rank)),
        })
    }

    /// With a `root`, the group is on one machine, and the other ranks' output is empty.
    ///
    /// # Safety
    /// The call has passed its checks, and `plan` is its own.
    pub unsafe fn all_reduce(
        self,
        on: &Launcher<'_>,
        call: &Call<'_>,
        plan: Plan,
        root: Option<u32>,
    ) -> Result<()> {
        let (Self { number, op }, input, output) = (self, call.input.span(), call.output.span());
        if input.bytes == 0 {
            return Ok(());
        }
        if let Some(nodes) = on.rank.inter_node() {
            // SAFETY: the caller has the same duties.
            return unsafe { by_network::reduce(on, nodes, call, op, StepKind::AllReduce) };
        }
        if plan != ONE_SHOT {
            let traffic = TwoShot::traffic_of_all_reduce(on, call.input.bytes);
            let cut = |traffic| {
                TwoShot::all_reduce(
                    on,
                    Operands { root, ..self.operands(call) },
                    plan.protocol,
                    traffic,
                )
            };
            // SAFETY: the caller has the same duties.
            return unsafe { self.over_channels(on, call, traffic, cut) };
        }
        let variant = on.rank.kernels.get::<catalog::AnyOneShot>().general();
        let chunks = on.topology.escaped_chunks(input.bytes.div_ceil(Pack::BYTES));
        let args = |comm| any_one_shot::Args { comm, input, output, chunks, number, op };
        // SAFETY: the checks and the chunks are the conditions of `Args`.
        unsafe {
            on.launch(
                variant,
                lamport::shape(on.budget(variant), chunks.each),
                chunks.count(),
                args,
            )
        }
    }

    /// # Safety
    /// As for [`all_reduce`](Self::all_reduce).
    pub unsafe fn reduce_scatter(
        self,
        on: &Launcher<'_>,
        call: &Call<'_>,
        plan: Plan,
    ) -> Result<()> {
        let bytes = call.output.bytes;
        if bytes == 0 {
            return Ok(());
        }
        if let Some(nodes) = on.rank.inter_node() {
            // SAFETY: the caller has the same duties.
            return unsafe {
                by_network::reduce(on, nodes, call, self.op, StepKind::ReduceScatter)
            };
        }
        let cut = |traffic| {
            TwoShot::reduce_scatter(on, self.operands(call), plan.protocol, traffic, bytes as u64)
        };
        // SAFETY: the caller has the same duties.
        unsafe { self.over_channels(on, call, TwoShot::traffic_of_reduce_scatter(on, bytes), cut) }
    }

    /// `cut` gets `traffic` with slots for any factors.
    unsafe fn over_channels<'c>(
        self,
        on: &Launcher<'_>,
        call: &Call<'c>,
        traffic: Traffic,
        cut: impl FnOnce(Traffic) -> TwoShot<'c>,
    ) -> Result<()> {
        // The smallest chunk holds two factors in each of its packs.
        let factor_slots = call.factor.map_or(0, |_| on.topology.world.div_ceil(2 * SLOT_STRIDE));
        let two_shot = cut(Traffic { slots: traffic.slots + factor_slots, ..traffic });
        let (factor_address, factor_bits) = match call.factor {
            Some(UntypedFactor::Device(region)) => (region.address, 0),
            Some(UntypedFactor::Bits(bits)) => (0, bits),
            None => (0, 0),
        };
        let variant = on.rank.kernels.get::<catalog::AnyTwoShot>().general();
        let shape =
            channels::shape(on.budget(variant), two_shot.schedule.channels, two_shot.block, |_| {
                SHARED_BYTES
            });
        let args = |comm| any_two_shot::Args {
            exchange: two_shot.args(comm),
            number: self.number,
            factor_address: Global::new(factor_address),
            factor_bits,
            factor_slot: call.factor.map_or(0, |_| traffic.slots),
        };
        // SAFETY: the checks and the traffic are the conditions of `Args`.
        unsafe { on.launch(variant, shape, two_shot.schedule.exchanges.into(), args) }
    }

    /// The kernel takes its `number` in the place of the type here.
    fn operands<'c>(self, call: &Call<'c>) -> Operands<'c> {
        Operands {
            input: call.input,
            output: call.output,
            dtype: FloatType::F32,
            op: self.op,
            root: None,
        }
    }
}
