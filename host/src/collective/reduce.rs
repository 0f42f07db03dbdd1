//! The reduce, which is an all-reduce whose results only the root keeps.

use super::any_reduction::AnyReduction;
use super::operands::Operands;
use super::{Call, Collective, Kind, Launcher, Rank, Signature, all_reduce, by_network};
use crate::backend::network::StepKind;
use crate::plan::Plan;
use crate::{Op, Result};

/// On the other ranks, the call's output is empty.
pub(crate) struct Reduce {
    pub op: Op,
    pub root: usize,
}

impl Collective for Reduce {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        rank.check_rank("root", self.root)?;
        rank.expect_world("for a reduce")?;
        match rank.number() == self.root {
            true => call.check_pair(rank)?,
            false => rank.queue().expect_same("input", call.input.queue)?,
        }
        match AnyReduction::of(call, self.op)? {
            Some(any) => any.plan(rank, call, self.op.into()),
            None => Ok(rank
                .rules
                .all_reduce
                .within(call.input.bytes as u64, call.topology(rank).max_blocks)),
        }
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        let len = call.element.len_of(call.input.bytes);
        Signature {
            len,
            op: Some(self.op),
            root: Some(self.root),
            ..Signature::new(Kind::Reduce, call, plan)
        }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        let root = Some(self.root as u32);
        // SAFETY: planning has checked the regions and the root.
        unsafe {
            if let Some(nodes) = on.rank.inter_node() {
                let kind = |operator| StepKind::Reduce(operator, self.root);
                return by_network::reduce(on, nodes, call, self.op.on_device(), kind);
            }
            match AnyReduction::of(call, self.op)? {
                Some(any) => any.all_reduce(on, call, plan, root),
                None => all_reduce::within_node(
                    on,
                    Operands { root, ..Operands::reducing(call, self.op)? },
                    plan,
                ),
            }
        }
    }
}
