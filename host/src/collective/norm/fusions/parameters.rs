//! What a norm's builder has beside the plain parameters, and the one table of those tensors.

use std::convert::Infallible;
use std::ops::Range;

use rankfold_kernels::norm::fusions::GROUP_LEN;

use super::super::epilogue::{check_hidden, check_whole_rows};
use crate::runtime::DataType;
use crate::{Error, Result};

/// Which values of an [FP8 output](crate::RmsNorm::fp8) share a scale. `A` is their largest magnitude.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Scaling {
    /// Each row has the scale `max(A/448, 1/(448·512))`.
    PerToken,
    /// Each 128 values of a row have the scale `max(A, 1e-10)·(1/448)`. A row must be whole groups.
    PerGroup {
        /// Whether the scales are [groups, rows], with the rows padded to a multiple of 4, as
        /// cuBLASLt and DeepGEMM take them. Otherwise they are [rows, groups]. A call that succeeds
        /// leaves the padding as it was.
        column_major: bool,
        /// Whether each scale is raised to the next power of two.
        power_of_two: bool,
    },
}

/// `B` is how a layer holds a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fusions<B> {
    pub has_f32_weight: bool,
    pub first_norm: Option<FirstNorm<B>>,
    pub fp8: Option<Fp8<B>>,
    pub is_fp8_only: bool,
    pub experts: Option<Experts<B>>,
    pub expert_scale: Option<f32>,
    pub shared_expert: Option<B>,
    pub is_sharded: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FirstNorm<B> {
    pub weight: B,
    pub has_f32_weight: bool,
    pub epsilon: f32,
    pub weight_offset: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8<B> {
    pub codes: B,
    pub scales: B,
    /// Absent for a static scale.
    pub scaling: Option<Fp8Scaling>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts<B> {
    pub top_k: usize,
    pub map: B,
    pub weights: B,
    pub has_f32_weights: bool,
}

/// The rows of a call's output.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub rows: usize,
    pub hidden: usize,
    pub data_type: DataType,
}

/// What a call needs of one tensor.
#[derive(Clone, Copy)]
pub(crate) struct Tensor {
    pub name: &'static str,
    pub len: usize,
    pub data_type: DataType,
    pub is_written: bool,
}

/// Which of the fusions' tensors one is.
#[derive(Clone, Copy)]
enum Role {
    FirstWeight { is_f32: bool },
    Codes,
    Scales(Option<Fp8Scaling>),
    Map { top_k: usize },
    Weights { top_k: usize, are_f32: bool },
    SharedExpert,
}

impl Fp8Scaling {
    /// The length of the scales for that many `rows` of `hidden` values.
    pub fn scales_len(self, rows: usize, hidden: usize) -> usize {
        match self {
            Self::PerToken => rows,
            Self::PerGroup { column_major, .. } => {
                let rows = if column_major { rows.div_ceil(4).saturating_mul(4) } else { rows };
                rows.saturating_mul(hidden / GROUP_LEN as usize)
            }
        }
    }
}

impl Extent {
    /// That of the tensor `name`, which has `len` values.
    pub fn new(name: &'static str, len: usize, hidden: usize, data_type: DataType) -> Result<Self> {
        check_hidden(hidden)?;
        check_whole_rows(name, len, hidden)?;
        Ok(Self { rows: len / hidden, hidden, data_type })
    }

    pub fn len(self) -> usize {
        self.rows * self.hidden
    }
}

impl<B> Fusions<B> {
    pub const NONE: Self = Self {
        has_f32_weight: false,
        first_norm: None,
        fp8: None,
        is_fp8_only: false,
        experts: None,
        expert_scale: None,
        shared_expert: None,
        is_sharded: false,
    };

    /// Whether the plain kernels serve data of this type.
    #[inline]
    pub fn are_absent(&self, data_type: DataType) -> bool {
        let Self { first_norm, fp8, experts, expert_scale, shared_expert, .. } = self;
        (first_norm.is_none() && fp8.is_none() && experts.is_none())
            && (expert_scale.is_none() && shared_expert.is_none())
            && !(self.is_fp8_only || self.is_sharded)
            && self.weight_type(data_type) == data_type
    }

    pub fn weight_type(&self, data_type: DataType) -> DataType {
        f32_or(self.has_f32_weight, data_type)
    }

    /// The length of the residual of that rank, of that many.
    pub fn residual_len(&self, extent: Extent, place: (usize, usize)) -> usize {
        if self.is_sharded {
            own_rows(extent.rows, place).len() * extent.hidden
        } else {
            extent.len()
        }
    }

    /// The same, with each tensor held in another way.
    pub fn map<C>(self, convert: impl Fn(B) -> C) -> Fusions<C> {
        let Ok(mapped) = self.visit(|_, held| Ok::<_, Infallible>(convert(held)));
        mapped
    }

    /// Checks the shapes, and then passes each tensor through `convert`.
    pub fn try_map<C>(
        self,
        extent: Extent,
        mut convert: impl FnMut(Tensor, B) -> Result<C>,
    ) -> Result<Fusions<C>> {
        self.check_shapes(extent)?;
        self.visit(|role, held| convert(role.tensor(extent), held))
    }

    fn visit<C, E>(
        self,
        mut convert: impl FnMut(Role, B) -> Result<C, E>,
    ) -> Result<Fusions<C>, E> {
        let first_norm = self.first_norm.map(|norm| {
            let FirstNorm { weight, has_f32_weight, epsilon, weight_offset } = norm;
            let weight = convert(Role::FirstWeight { is_f32: has_f32_weight }, weight)?;
            Ok(FirstNorm { weight, has_f32_weight, epsilon, weight_offset })
        });
        let fp8 = self.fp8.map(|Fp8 { codes, scales, scaling }| {
            let codes = convert(Role::Codes, codes)?;
            Ok(Fp8 { codes, scales: convert(Role::Scales(scaling), scales)?, scaling })
        });
        let experts = self.experts.map(|Experts { top_k, map, weights, has_f32_weights }| {
            let map = convert(Role::Map { top_k }, map)?;
            let weights = convert(Role::Weights { top_k, are_f32: has_f32_weights }, weights)?;
            Ok(Experts { top_k, map, weights, has_f32_weights })
        });
        let shared_expert = self.shared_expert.map(|shared| convert(Role::SharedExpert, shared));
        Ok(Fusions {
            has_f32_weight: self.has_f32_weight,
            first_norm: first_norm.transpose()?,
            fp8: fp8.transpose()?,
            is_fp8_only: self.is_fp8_only,
            experts: experts.transpose()?,
            expert_scale: self.expert_scale,
            shared_expert: shared_expert.transpose()?,
            is_sharded: self.is_sharded,
        })
    }

    fn check_shapes(&self, Extent { rows, hidden, .. }: Extent) -> Result<()> {
        let scaling = self.fp8.as_ref().and_then(|fp8| fp8.scaling);
        if matches!(scaling, Some(Fp8Scaling::PerGroup { .. }))
            && !hidden.is_multiple_of(GROUP_LEN as usize)
        {
            let expected = format!("a multiple of {GROUP_LEN} for a scale for each group");
            return Err(Error::invalid("hidden", hidden, expected));
        }
        let most = i32::MAX as usize / rows.max(1);
        match self.experts {
            Some(Experts { top_k, .. }) if !(1..=most).contains(&top_k) => {
                Err(Error::invalid("top_k", top_k, format!("from 1 to {most}")))
            }
            _ => Ok(()),
        }
    }
}

impl Role {
    fn tensor(self, extent @ Extent { rows, hidden, data_type }: Extent) -> Tensor {
        let (name, len, data_type) = match self {
            Self::FirstWeight { is_f32 } => {
                ("first norm's weight", hidden, f32_or(is_f32, data_type))
            }
            Self::Codes => ("codes", extent.len(), DataType::F8E4M3),
            Self::Scales(None) => ("scale", 1, DataType::F32),
            Self::Scales(Some(scaling)) => {
                ("scales", scaling.scales_len(rows, hidden), DataType::F32)
            }
            Self::Map { top_k } => ("expert map", rows * top_k, DataType::I32),
            Self::Weights { top_k, are_f32 } => {
                ("expert weights", rows * top_k, f32_or(are_f32, data_type))
            }
            Self::SharedExpert => ("shared expert", extent.len(), data_type),
        };
        Tensor {
            name,
            len,
            data_type,
            is_written: matches!(self, Self::Codes | Self::Scales(Some(_))),
        }
    }
}

/// The rows whose sharded residual that rank holds, of that many.
pub(crate) fn own_rows(rows: usize, (rank, world): (usize, usize)) -> Range<usize> {
    let first = |rank: usize| rank * (rows / world) + rank * (rows % world) / world;
    first(rank)..first(rank + 1)
}

fn f32_or(is_f32: bool, data_type: DataType) -> DataType {
    if is_f32 { DataType::F32 } else { data_type }
}
