//! The all-reduce with residual add and RMSNorm, on bare addresses.

use super::{DataType, submit};
use crate::collective::norm::fusions::{
    Arguments, Experts, Extent, FirstNorm, Fp8, Fusions, Tensor, WithFusions,
};
use crate::collective::norm::{AllReduceRmsNorm, Epilogue};
use crate::runtime::Region;
use crate::{Communicator, Fp8Scaling, Reduction, Result};

/// The parameters of [`crate::RmsNorm`], with addresses for its tensors.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm {
    hidden: usize,
    weight: u64,
    bias: Option<u64>,
    epsilon: f32,
    weight_offset: f32,
    pub(in crate::api) fusions: Fusions<u64>,
    /// The rows of the input, if it has experts.
    pub(in crate::api) expert_rows: usize,
}

/// [`Communicator::all_reduce_rms_norm`] of `len` elements, which are whole rows.
///
/// Each pair is an input and its output, and is in place if the two are equal.
///
/// # Safety
/// See the [module](super#safety). The norm's tensors have the types and the lengths that
/// [`crate::RmsNorm`] needs for an output of `len` elements of `data_type`. So has a sharded residual,
/// and the input of [experts](RmsNorm::experts) has their rows.
pub unsafe fn all_reduce_rms_norm(
    comm: &mut Communicator,
    (input, output): (u64, u64),
    (residual, new_residual): (u64, u64),
    len: usize,
    data_type: DataType,
    norm: &RmsNorm,
    reduction: impl Into<Reduction>,
) -> Result<()> {
    let RmsNorm { hidden, weight, bias, epsilon, weight_offset, ref fusions, expert_rows } = *norm;
    let reduction = reduction.into();
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let region = |name, address, len, data_type| {
            Region::foreign(comm.queue(), name, address, len, data_type)
        };
        let epilogue = |residual_len| -> Result<_> {
            Ok(Epilogue {
                weight: region("weight", weight, hidden, fusions.weight_type(data_type))?,
                bias: bias.map(|bias| region("bias", bias, hidden, data_type)).transpose()?,
                residual: region("residual", residual, residual_len, data_type)?,
                new_residual: region("new residual", new_residual, residual_len, data_type)?,
                hidden,
                epsilon,
                weight_offset,
            })
        };
        if fusions.are_absent(data_type) {
            let kind = AllReduceRmsNorm { reduction, epilogue: epilogue(len)? };
            return submit(comm, &kind, (input, len), (output, len), data_type);
        }
        let extent = Extent::new("output", len, hidden, data_type)?;
        let arguments = Arguments {
            epilogue: epilogue(fusions.residual_len(extent, (comm.rank(), comm.world_size())))?,
            fusions: fusions.try_map(extent, |Tensor { name, len, data_type, .. }, address| {
                region(name, address, len, data_type)
            })?,
        };
        let input_len = fusions.experts.map_or(len, |_| expert_rows.saturating_mul(hidden));
        submit(
            comm,
            &WithFusions { reduction, arguments },
            (input, input_len),
            (output, len),
            data_type,
        )
    }
}

impl RmsNorm {
    /// See [`crate::RmsNorm::new`].
    pub fn new(hidden: usize, weight: u64, epsilon: f32) -> Self {
        let (bias, weight_offset, fusions) = (None, -0.0, Fusions::NONE);
        Self { hidden, weight, bias, epsilon, weight_offset, fusions, expert_rows: 0 }
    }

    /// See [`crate::RmsNorm::with_f32_weight`].
    pub fn with_f32_weight(hidden: usize, weight: u64, epsilon: f32) -> Self {
        let fusions = Fusions { has_f32_weight: true, ..Fusions::NONE };
        Self { fusions, ..Self::new(hidden, weight, epsilon) }
    }

    /// See [`crate::RmsNorm::bias`].
    pub fn bias(self, bias: u64) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// See [`crate::RmsNorm::weight_offset`].
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }

    /// See [`crate::RmsNorm::fp8`].
    pub fn fp8(mut self, codes: u64, scales: u64, scaling: Fp8Scaling) -> Self {
        self.fusions.fp8 = Some(Fp8 { codes, scales, scaling: Some(scaling) });
        self
    }

    /// See [`crate::RmsNorm::fp8_static`].
    pub fn fp8_static(mut self, codes: u64, scale: u64) -> Self {
        self.fusions.fp8 = Some(Fp8 { codes, scales: scale, scaling: None });
        self
    }

    /// See [`crate::RmsNorm::fp8_only`].
    pub fn fp8_only(mut self) -> Self {
        self.fusions.is_fp8_only = true;
        self
    }

    /// See [`crate::RmsNorm::norm_then_add`].
    pub fn norm_then_add(mut self, weight: u64, epsilon: f32, weight_offset: f32) -> Self {
        self.fusions.first_norm =
            Some(FirstNorm { weight, has_f32_weight: false, epsilon, weight_offset });
        self
    }

    /// See [`crate::RmsNorm::norm_then_add_f32`].
    pub fn norm_then_add_f32(mut self, weight: u64, epsilon: f32, weight_offset: f32) -> Self {
        self.fusions.first_norm =
            Some(FirstNorm { weight, has_f32_weight: true, epsilon, weight_offset });
        self
    }

    /// See [`crate::RmsNorm::experts`]. The call's input has that many `rows`.
    pub fn experts(mut self, rows: usize, top_k: usize, map: u64, weights: u64) -> Self {
        self.fusions.experts = Some(Experts { top_k, map, weights, has_f32_weights: false });
        Self { expert_rows: rows, ..self }
    }

    /// See [`crate::RmsNorm::experts_f32`]. The call's input has that many `rows`.
    pub fn experts_f32(mut self, rows: usize, top_k: usize, map: u64, weights: u64) -> Self {
        self.fusions.experts = Some(Experts { top_k, map, weights, has_f32_weights: true });
        Self { expert_rows: rows, ..self }
    }

    /// See [`crate::RmsNorm::expert_scale`].
    pub fn expert_scale(mut self, scale: f32) -> Self {
        self.fusions.expert_scale = Some(scale);
        self
    }

    /// See [`crate::RmsNorm::shared_expert`].
    pub fn shared_expert(mut self, rows: u64) -> Self {
        self.fusions.shared_expert = Some(rows);
        self
    }

    /// See [`crate::RmsNorm::sharded_residual`].
    pub fn sharded_residual(mut self) -> Self {
        self.fusions.is_sharded = true;
        self
    }
}
