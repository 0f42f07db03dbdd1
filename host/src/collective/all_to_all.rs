//! The all-to-all of equal parts, and the gather and the scatter, which are one rank's share of it.

use rankfold_kernels::collective::{all_to_all, raw_all_to_all};
use rankfold_kernels::protocol::channel::SHARED_BYTES;
use rankfold_kernels::protocol::lamport::NOBODY;
use rankfold_kernels::protocol::segment::Shares;
use rankfold_kernels::span::Span;
use rankfold_kernels::{Global, Pack, catalog};

use super::all_gather::plan_of_part;
use super::{Call, Collective, Kind, Launcher, Rank, Signature, by_network};
use crate::plan::channels::{self, Traffic};
use crate::plan::{Pattern, Plan, Protocol, lamport};
use crate::runtime::Region;
use crate::{Error, Result};

/// A buffer that only the root uses is empty on the other ranks.
#[derive(Clone, Copy)]
pub(crate) enum AllToAll {
    Whole,
    Gather { root: usize },
    Scatter { root: usize },
}

impl Collective for AllToAll {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        let (input, output) = (("input", call.input), ("output", call.output));
        rank.expect_world("for an all-to-all, a gather or a scatter")?;
        let (root, part, whole) = match *self {
            Self::Gather { root } => (root, input, output),
            Self::Scatter { root } => (root, output, input),
            Self::Whole => {
                call.check_pair(rank)?;
                let (len, world) = (call.element.len_of(call.input.bytes), rank.world_size());
                if !len.is_multiple_of(world) {
                    return Err(Error::invalid(
                        "input",
                        format!("{len} values long"),
                        format!("equal parts for {world} ranks"),
                    ));
                }
                if rank.inter_node().is_some() {
                    // One in place takes other steps there, so the ranks must agree on that.
                    let is_in_place = len > 0 && call.input.is(call.output);
                    return Ok(Pattern::OneShot.by(if is_in_place {
                        Protocol::Push
                    } else {
                        Protocol::Pull
                    }));
                }
                return Ok(plan_of_part(rank, call.topology(rank), self.part_bytes(rank, call)));
            }
        };
        rank.check_rank("root", root)?;
        match rank.number() == root {
            true => call.check_part(rank, part, whole)?,
            false => rank.queue().expect_same(part.0, part.1.queue)?,
        }
        // A round of the Lamport buffers must hear from every rank.
        Ok(match plan_of_part(rank, call.topology(rank), part.1.bytes) {
            Plan { protocol: Protocol::Lamport, .. } => Pattern::OneShot.by(Protocol::Push),
            listed => listed,
        })
    }

    fn signature(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        let (kind, root) = match *self {
            Self::Whole => (Kind::AllToAll, None),
            Self::Gather { root } => (Kind::Gather, Some(root)),
            Self::Scatter { root } => (Kind::Scatter, Some(root)),
        };
        Signature {
            len: call.element.len_of(self.part_bytes(rank, call)),
            root,
            is_plan_shared: root.is_none() && rank.inter_node().is_some(),
            ..Signature::new(kind, call, plan)
        }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        let (Call { input, output, .. }, part_bytes) =
            (*call, self.part_bytes(on.rank, call) as u64);
        let (kernels, packs) = (&on.rank.kernels, part_bytes.div_ceil(Pack::BYTES));
        if packs == 0 {
            return Ok(());
        }
        if let Some(nodes) = on.rank.inter_node() {
            // SAFETY: planning has checked the regions and the root.
            return unsafe {
                by_network::exchange_parts(on, nodes, *self, call, part_bytes as usize)
            };
        }
        if plan.protocol == Protocol::Lamport {
            let is_whole =
                (input.address | output.address | part_bytes).is_multiple_of(Pack::BYTES);
            let (variant, chunks) = (
                kernels.get::<catalog::AllToAll>().pick(is_whole),
                on.topology.escaped_chunks(packs),
            );
            let (input, output) = (Global::new(input.address), Global::new(output.address));
            let args = |comm| all_to_all::Args { comm, input, output, part_bytes, chunks };
            // SAFETY: planning has checked the regions.
            return unsafe {
                on.launch(
                    variant,
                    lamport::shape(on.budget(variant), chunks.each),
                    chunks.count(),
                    args,
                )
            };
        }
        let (only_sender, only_receiver) = match *self {
            Self::Whole => (NOBODY, NOBODY),
            Self::Gather { root } => (NOBODY, root as u32),
            Self::Scatter { root } => (root as u32, NOBODY),
        };
        let shares = |region: Region<'_>, only: u32| Shares {
            span: Span { bytes: part_bytes.min(region.bytes as u64), ..region.span() },
            part_bytes: if only == NOBODY { part_bytes } else { 0 },
            dealt_to: 1,
        };
        let (input, output) = (shares(input, only_receiver), shares(output, only_sender));
        let (schedule, block) = on.schedule(Traffic::of_packs(packs, on.topology.world - 1, 1));
        let (variant, pulls) = (
            kernels.get::<catalog::RawAllToAll>().general(),
            (plan.protocol == Protocol::Pull).into(),
        );
        let shape = channels::shape(on.budget(variant), schedule.channels, block, |_| SHARED_BYTES);
        let args = |comm| raw_all_to_all::Args {
            comm,
            schedule,
            input,
            output,
            only_sender,
            only_receiver,
            pulls,
        };
        // SAFETY: planning has checked the regions and the root.
        unsafe { on.launch(variant, shape, schedule.exchanges.into(), args) }
    }
}

impl AllToAll {
    fn part_bytes(self, rank: &Rank, call: &Call<'_>) -> usize {
        match self {
            Self::Whole => call.input.bytes / rank.world_size(),
            Self::Gather { .. } => call.input.bytes,
            Self::Scatter { .. } => call.output.bytes,
        }
    }
}
