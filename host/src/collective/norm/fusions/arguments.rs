//! A norm with fusions, on its buffers: their checks, the signature, and the kernels' arguments.

use rankfold_kernels::norm::fusions::{self as device, Codes, GROUP_LEN, Norm, Scaling, Shards};
use rankfold_kernels::protocol::signature::{Field, Signature};
use rankfold_kernels::span::Span;
use rankfold_kernels::{Global, Pack};

use super::super::epilogue::{Batch, Epilogue, check_constants};
use super::{Extent, FirstNorm, Fp8, Fp8Scaling, Fusions, Tensor};
use crate::collective::operands::Operands;
use crate::runtime::{DataType, Region, expect_len};
use crate::{Error, Queue, Result};

#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    pub epilogue: Epilogue<'a>,
    pub fusions: Fusions<Region<'a>>,
}

/// Some rows of a call that has passed its checks.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub batch: Batch,
    pub fusions: device::Fusions,
    /// Whether its type and its buffers suit the fast kernels.
    pub suits_fast: bool,
}

impl<'a> Arguments<'a> {
    /// `place` is the rank, and the number of ranks.
    pub(super) fn check(
        &self,
        queue: &Queue,
        operands: Operands<'_>,
        place: (usize, usize),
    ) -> Result<()> {
        let (Self { epilogue, fusions }, Operands { input, output, dtype, .. }) = (self, operands);
        let (data_type, hidden) = (DataType::from(dtype), epilogue.hidden);
        let len_of = |region: Region<'_>| region.bytes / dtype.bytes();
        epilogue.check_parameters("input", len_of(input))?;
        self.check_options()?;
        let extent = match fusions.experts {
            Some(_) => Extent::new("output", len_of(output), hidden, data_type)?,
            None => Extent::new("input", len_of(input), hidden, data_type)?,
        };
        if fusions.experts.is_some() && len_of(input) / hidden > i32::MAX as usize {
            let rows = format!("{} rows long", len_of(input) / hidden);
            return Err(Error::invalid("input", rows, "under 2^31 rows of experts"));
        }

        let residual_len = fusions.residual_len(extent, place);
        let tensor = |name, len, is_written| Tensor { name, len, data_type, is_written };
        let weight =
            Tensor { data_type: fusions.weight_type(data_type), ..tensor("weight", hidden, false) };
        let mut tensors = vec![
            (tensor("input", len_of(input), false), input),
            (tensor("output", extent.len(), true), output),
            (tensor("residual", residual_len, false), epilogue.residual),
            (tensor("new residual", residual_len, true), epilogue.new_residual),
            (weight, epilogue.weight),
        ];
        tensors.extend(epilogue.bias.map(|bias| (tensor("bias", hidden, false), bias)));
        fusions.try_map(extent, |tensor, region| {
            tensors.push((tensor, region));
            Ok(())
        })?;
        for &(Tensor { name, len, data_type, .. }, region) in &tensors {
            queue.expect_same(name, region.queue)?;
            expect_len(name, region.bytes / data_type.bytes(), len)?;
        }
        // The experts' rows are read by whichever block has their token.
        check_overlaps(
            &tensors,
            if fusions.experts.is_some() { &[(2, 3)] } else { &[(0, 1), (2, 3)] },
        )
    }

    /// Adds the fusions that all ranks must share. Each has its own experts, with their rows, weights
    /// and scale, and may have a shared one.
    pub(super) fn add_to(&self, signature: Signature, data_type: DataType) -> Signature {
        let Fusions { first_norm, fp8, is_fp8_only, experts, is_sharded, .. } = self.fusions;
        let scaling = match fp8.map(|fp8| fp8.scaling) {
            None => 0,
            Some(None) => 1,
            Some(Some(Fp8Scaling::PerToken)) => 2,
            Some(Some(Fp8Scaling::PerGroup { column_major, power_of_two })) => {
                4 | u32::from(column_major) << 1 | u32::from(power_of_two)
            }
        };
        let flags = [
            self.fusions.weight_type(data_type) != data_type,
            first_norm.is_some(),
            first_norm.is_some_and(|norm| norm.has_f32_weight && data_type != DataType::F32),
            is_fp8_only,
            experts.is_some(),
            is_sharded,
        ];
        // An offset of 0 equals none.
        let [epsilon, offset] = first_norm
            .map_or([0; 2], |norm| [norm.epsilon, norm.weight_offset + 0.0].map(f32::to_bits));
        let top_k = experts.map_or(0, |experts| experts.top_k as u32);
        // The digest's high bits depend on all of its input, and the field has room for 22.
        let numbers = Signature([top_k, epsilon, offset, 0, 0, 0, 0, 0]).digest() >> 10;
        let word = flags
            .into_iter()
            .fold(numbers << 3 | scaling, |word, flag| word << 1 | u32::from(flag));
        signature.with(Field::CONTEXT, word)
    }

    /// All that the call uses beside its input and its output.
    pub(super) fn regions(&self) -> Vec<Region<'a>> {
        let Fusions { first_norm, fp8, experts, shared_expert, .. } = self.fusions;
        let pairs =
            [fp8.map(|fp8| [fp8.codes, fp8.scales]), experts.map(|each| [each.map, each.weights])];
        let singles = first_norm.map(|norm| norm.weight).into_iter().chain(shared_expert);
        self.epilogue
            .regions()
            .into_iter()
            .chain(singles)
            .chain(pairs.into_iter().flatten().flatten())
            .collect()
    }

    /// The same norm on an input that is already summed.
    pub(super) fn without_experts(self) -> Self {
        let (experts, expert_scale, shared_expert) = (None, None, None);
        Self { fusions: Fusions { experts, expert_scale, shared_expert, ..self.fusions }, ..self }
    }

    /// All rows, for a kernel that shards them among `world` ranks, if it shards any. The arguments
    /// have passed their [`check`](Self::check), and `status` takes the report of a bad index.
    pub(super) fn job(&self, operands: Operands<'_>, world: u32, status: Global<u32>) -> Job {
        let (Self { epilogue, fusions }, Operands { input, output, dtype, .. }) = (self, operands);
        let (batch, data_type) = (epilogue.batch(input, output, dtype), DataType::from(dtype));
        let is_wide = |is_f32: bool| u32::from(is_f32 && data_type != DataType::F32);
        let first_norm = fusions.first_norm.map_or(NO_NORM, |norm| {
            let FirstNorm { weight, has_f32_weight, epsilon, weight_offset } = norm;
            let (weight, has_wide_weight) = (weight.span().start, is_wide(has_f32_weight));
            Norm { weight, has_wide_weight, epsilon, weight_offset }
        });
        let experts = fusions.experts.map_or(NO_EXPERTS, |experts| device::Experts {
            map: Global::new(experts.map.address),
            weights: Global::new(experts.weights.address),
            shared: Global::new(fusions.shared_expert.map_or(0, |shared| shared.address)),
            status,
            rows: (input.bytes / batch.row_bytes() as usize) as u32,
            top_k: experts.top_k as u32,
            has_f32_weights: (experts.has_f32_weights || data_type == DataType::F32).into(),
            scale: fusions.expert_scale.unwrap_or(1.0),
        });
        let (rows, world) = (batch.row_count(), u64::from(world));
        let codes = fusions.fp8.map_or(NO_CODES, |fp8| codes(fp8, rows, epilogue.hidden));
        let starts = first_norm.weight.address()
            | experts.shared.address()
            | (2 * codes.codes.start.address());
        let is_whole =
            batch.is_whole && (starts | u64::from(batch.row_bytes())).is_multiple_of(Pack::BYTES);
        let fusions = device::Fusions {
            experts,
            codes,
            first_norm,
            shards: Shards { each: rows / world, extra: (rows % world) as u32 },
            has_wide_weight: is_wide(fusions.has_f32_weight),
            keeps_output: (!fusions.is_fp8_only).into(),
        };
        Job { batch, fusions, suits_fast: is_whole && data_type == DataType::Bf16 }
    }

    fn check_options(&self) -> Result<()> {
        let Fusions { first_norm, fp8, is_fp8_only, experts, expert_scale, shared_expert, .. } =
            self.fusions;
        if let Some(FirstNorm { epsilon, weight_offset, .. }) = first_norm {
            check_constants(
                ("first norm's epsilon", epsilon),
                ("first norm's weight_offset", weight_offset),
            )?;
        }
        for (name, lacks, needed) in [
            ("fp8_only", is_fp8_only && fp8.is_none(), "an FP8 output"),
            ("expert_scale", expert_scale.is_some() && experts.is_none(), "experts"),
            ("shared_expert", shared_expert.is_some() && experts.is_none(), "experts"),
        ] {
            if lacks {
                return Err(Error::invalid(name, "set", format!("unset without {needed}")));
            }
        }
        match expert_scale {
            Some(scale) if !scale.is_finite() => {
                Err(Error::invalid("expert_scale", scale, "finite"))
            }
            _ => Ok(()),
        }
    }
}

const NO_SPAN: Span = Span { start: Global::new(0), bytes: 0 };

const NO_NORM: Norm =
    Norm { weight: Global::new(0), has_wide_weight: 0, epsilon: 1.0, weight_offset: 0.0 };

const NO_EXPERTS: device::Experts = device::Experts {
    map: Global::new(0),
    weights: Global::new(0),
    shared: Global::new(0),
    status: Global::new(0),
    rows: 0,
    top_k: 0,
    has_f32_weights: 0,
    scale: 1.0,
};

const NO_CODES: Codes = Codes {
    codes: NO_SPAN,
    scales: NO_SPAN,
    static_scale: Global::new(0),
    row_stride: 0,
    group_stride: 0,
    scaling: Scaling::None,
    is_power_of_two: 0,
};

fn codes(Fp8 { codes, scales, scaling }: Fp8<Region<'_>>, rows: u64, hidden: usize) -> Codes {
    let base = Codes { codes: codes.span(), ..NO_CODES };
    match scaling {
        None => {
            Codes { static_scale: Global::new(scales.address), scaling: Scaling::Static, ..base }
        }
        Some(Fp8Scaling::PerToken) => {
            Codes { scales: scales.span(), row_stride: 1, scaling: Scaling::Token, ..base }
        }
        Some(Fp8Scaling::PerGroup { column_major, power_of_two }) => {
            let groups = hidden as u64 / u64::from(GROUP_LEN);
            let (row_stride, group_stride) =
                if column_major { (1, rows.next_multiple_of(4)) } else { (groups, 1) };
            let (scaling, is_power_of_two) = (Scaling::Groups, power_of_two.into());
            Codes {
                scales: scales.span(),
                row_stride,
                group_stride,
                scaling,
                is_power_of_two,
                ..base
            }
        }
    }
}

/// What is written must be clear of all else, except that each of the pairs `in_place` may be equal.
fn check_overlaps(tensors: &[(Tensor, Region<'_>)], in_place: &[(usize, usize)]) -> Result<()> {
    for (later, &(second, b)) in tensors.iter().enumerate() {
        for (earlier, &(first, a)) in tensors[..later].iter().enumerate() {
            let overlaps = match in_place.contains(&(earlier, later)) {
                true => a.overlaps_in_part(b),
                false => a.overlaps(b),
            };
            if overlaps && (first.is_written || second.is_written) {
                return Err(Error::Overlap { first: first.name, second: second.name });
            }
        }
    }
    Ok(())
}
