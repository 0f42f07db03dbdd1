//! A sharded residual in several launches: a plain reduction, the norm of the rank's own rows, and a
//! gather of each result.

use std::ops::Range;

use rankfold_kernels::norm::fusions::GROUP_LEN;

use super::kernels::Kernels;
use super::{Arguments, Fp8, Fp8Scaling, Fusions, own_rows};
use crate::collective::operands::Operands;
use crate::collective::{AllReduce, Launcher, all_gather, by_network, reduce_scatter};
use crate::plan::Plan;
use crate::runtime::Region;
use crate::{Reduction, Result};

/// A call whose input needs no MoE finalize any more.
pub(super) struct Shards<'a> {
    pub arguments: Arguments<'a>,
    pub operands: Operands<'a>,
}

impl<'a> Shards<'a> {
    /// # Safety
    /// Planning has checked the call, and gave `plan` for its `reduction`. On one machine, each rank's
    /// results are an equal part of their tensors.
    pub unsafe fn launch(
        &self,
        on: &Launcher<'_>,
        kernels: &Kernels,
        (reduction, plan): (Reduction, Plan),
    ) -> Result<()> {
        let (Self { arguments, operands }, rank) = (self, on.rank);
        let (rows, state) = (self.rows(), rank.device_comm.state);
        let rows_of = |owner| own_rows(rows, (owner, rank.world_size()));
        let own = rows_of(rank.number());
        let sums = self.part(operands.output, &own);
        let own_fp8 = arguments.fusions.fp8.map(|fp8| self.codes_of(fp8, &own));
        let part =
            Arguments { fusions: Fusions { fp8: own_fp8, ..arguments.fusions }, ..*arguments };
        let mut job =
            part.job(Operands { input: sums, output: sums, ..*operands }, 1, kernels.status);
        let whole = arguments.job(*operands, 1, kernels.status);
        job.fusions.codes.group_stride = whole.fusions.codes.group_stride;

        // SAFETY: each launch is on this rank's part of a checked tensor, or on the whole of one.
        unsafe {
            match rank.inter_node() {
                None => {
                    let parts = Operands { output: sums, ..*operands };
                    reduce_scatter::within_node(on, parts, sums.bytes as u64)?;
                    kernels.normalise(&on.queue, job, state)?;
                    for result in self.results() {
                        all_gather::within_node(on, self.part(result, &own), result)?;
                    }
                }
                Some(nodes) => {
                    AllReduce(reduction).enqueue(on, *operands, plan)?;
                    kernels.normalise(&on.queue, job, state)?;
                    let part_of = |result, owner| self.part(result, &rows_of(owner));
                    by_network::gather_in_place(on, nodes, &self.results(), part_of)?;
                }
            }
            // Across machines, every call ends with that launch.
            match own_fp8.filter(|_| rank.inter_node().is_none()) {
                Some(_) => kernels.poison_if_failed(&on.queue, whole, state),
                None => Ok(()),
            }
        }
    }

    fn rows(&self) -> usize {
        self.operands.output.bytes / self.operands.dtype.bytes() / self.arguments.epilogue.hidden
    }

    /// What all ranks get. Each is row-major, so column-major scales give one for each group.
    fn results(&self) -> Vec<Region<'a>> {
        let Fusions { fp8, is_fp8_only, .. } = self.arguments.fusions;
        let mut results = Vec::from_iter((!is_fp8_only).then_some(self.operands.output));
        let Some(Fp8 { codes, scales, scaling }) = fp8 else { return results };
        results.push(codes);
        match scaling {
            None => {}
            Some(Fp8Scaling::PerGroup { column_major: true, .. }) => {
                let groups = self.arguments.epilogue.hidden / GROUP_LEN as usize;
                let (stride, bytes) = (scales.bytes / groups, self.rows() * size_of::<f32>());
                results.extend((0..groups).map(|group| scales.part(group * stride, bytes)));
            }
            Some(_) => results.push(scales),
        }
        results
    }

    /// The FP8 output of those `rows`. Column-major scales keep the stride of the whole.
    fn codes_of(&self, fp8: Fp8<Region<'a>>, rows: &Range<usize>) -> Fp8<Region<'a>> {
        let Fp8 { codes, scales, scaling } = fp8;
        let scales = match scaling {
            None => scales,
            Some(Fp8Scaling::PerGroup { column_major: true, .. }) => {
                let before = rows.start * size_of::<f32>();
                scales.part(before, scales.bytes - before)
            }
            Some(_) => self.part(scales, rows),
        };
        Fp8 { codes: self.part(codes, rows), scales, scaling }
    }

    /// Those `rows` of a row-major tensor.
    fn part(&self, tensor: Region<'a>, rows: &Range<usize>) -> Region<'a> {
        let row_bytes = tensor.bytes / self.rows().max(1);
        tensor.part(rows.start * row_bytes, rows.len() * row_bytes)
    }
}
