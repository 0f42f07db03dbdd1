//! The checks on a call's two buffers, and what a launch is given once they have passed.

use rankfold_kernels::float::FloatType;
use rankfold_kernels::reduce_op::ReduceOp;

use super::{Call, Rank};
use crate::runtime::{Region, expect_len};
use crate::{Error, Op, Result};

/// The buffers of one launch, which may be parts of a call's.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub input: Region<'a>,
    pub output: Region<'a>,
    pub dtype: FloatType,
    pub op: ReduceOp,
    /// In a reduce, the one rank that has an output.
    pub root: Option<u32>,
}

impl<'a> Operands<'a> {
    /// Fails if the call's type has no fast kernels.
    #[inline]
    pub fn reducing(call: &Call<'a>, op: Op) -> Result<Self> {
        let Call { input, output, element, .. } = *call;
        Ok(Self { input, output, dtype: element.float()?, op: op.on_device(), root: None })
    }

    /// Whether the kernels for an exact world can serve it.
    pub fn is_whole_sum(self) -> bool {
        self.op == ReduceOp::Sum && self.input.span().is_whole() && self.output.span().is_whole()
    }
}

impl Call<'_> {
    /// Checks that both buffers are on the rank's queue, equally long, and the same or disjoint.
    #[inline]
    pub(super) fn check_pair(&self, rank: &Rank) -> Result<()> {
        let Self { input, output, element, .. } = *self;
        rank.queue().expect_same("input", input.queue)?;
        rank.queue().expect_same("output", output.queue)?;
        if output.bytes != input.bytes {
            expect_len("output", element.len_of(output.bytes), element.len_of(input.bytes))?;
        }
        if input.overlaps_in_part(output) {
            return Err(Error::Overlap { first: "input", second: "output" });
        }
        Ok(())
    }

    /// Checks that `whole` has a `part` for each rank, and that `part` is this rank's or lies
    /// apart.
    pub(super) fn check_part(
        &self,
        rank: &Rank,
        (first, part): (&'static str, Region<'_>),
        (second, whole): (&'static str, Region<'_>),
    ) -> Result<()> {
        rank.queue().expect_same(first, part.queue)?;
        rank.queue().expect_same(second, whole.queue)?;
        let len = |region: Region<'_>| self.element.len_of(region.bytes);
        expect_len(second, len(whole), len(part).saturating_mul(rank.world_size()))?;
        let own = whole.address + (rank.number() * part.bytes) as u64;
        if part.overlaps(whole) && part.address != own {
            return Err(Error::Overlap { first, second });
        }
        Ok(())
    }
}
