//! What an optimizer's step reads.

use std::fmt;
use std::sync::Arc;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::tiles::Tiles;
use rankfold_kernels::local::train::{self, Skips};

use super::call::{Access, Call, Place};
use super::list::TensorList;
use super::{BucketPlan, Scalar};
use crate::runtime::expect_len;
use crate::{Buffer, Element, Result, View};

/// The gradients for one step of an optimizer, of any element type.
///
/// It converts from a bucket that is laid out as the parameters' plan says, which fuses the
/// unpacking into the step, and from a `&BucketPlan` of tensors as long as the parameters.
///
/// A step is skipped, with or without a factor, while its queue has a collective's failure to
/// report. From the plan that a [`GradientSync`](super::GradientSync) was built for, it also leaves out the
/// tensors that no rank used in the latest exchange, or all if a rank abandoned that.
#[derive(Clone, Copy)]
#[must_use]
pub struct Gradients<'a> {
    place: Place<'a>,
    dtype: FloatType,
    factor: Scalar<'a>,
    /// A loss scaler's.
    second_factor: Scalar<'a>,
    skips: Option<&'a Buffer<u32>>,
    copy: Option<&'a Arc<TensorList>>,
}

/// Gradients that have passed their checks, as a launch takes them.
pub(super) struct Operands {
    pub gradients: Tiles,
    pub copy: Tiles,
    pub factors: [train::Scalar; 2],
    pub skips: Skips,
}

impl<'a> Gradients<'a> {
    /// Multiplies them by `factor`, such as a [clip factor](super::Elementwise::clip_factor), on
    /// their way into the step. If that is NaN, the step is skipped and changes no parameter or
    /// state.
    pub fn clipped(self, factor: impl Into<Scalar<'a>>) -> Self {
        Self { factor: factor.into(), ..self }
    }

    /// Also copies them, without the factor, into `tensors` as long as the parameters. That is
    /// never skipped.
    pub fn unpacked_into<T>(self, tensors: &'a mut BucketPlan<T>) -> Self {
        Self { copy: Some(&tensors.list), ..self }
    }

    /// `skips` has a word for each [number](super::list::Tensor::number) of the parameters' model, and one more.
    pub(super) fn of_list(list: &'a Arc<TensorList>, skips: &'a Buffer<u32>) -> Self {
        Self { skips: Some(skips), ..Self::new(Place::List(list), FloatType::F32) }
    }

    pub(super) fn unscaled_by(self, factor: &'a Buffer<f32>) -> Self {
        Self { second_factor: factor.into(), ..self }
    }

    /// Checks them against the parameters.
    pub(super) fn begin(self, parameters: &'a Arc<TensorList>) -> Result<(Call<'a>, Operands)> {
        let mut call = Call::on(&parameters.queue);
        call.add("parameters", Place::List(parameters), Access::Write)?;
        let mut add = |name, place, access| {
            call.add(name, place, access)?;
            match place {
                Place::List(list) => parameters.expect_alike(name, list).map(|()| list.tiles()),
                Place::Buffer(bucket) => {
                    expect_len(name, bucket.bytes / self.dtype.bytes(), parameters.bucket_len)?;
                    Ok(self.without_table(bucket.address))
                }
            }
        };
        let gradients = add("gradients", self.place, Access::Read)?;
        let copy = self.copy.map(|list| add("unpacked_into", Place::List(list), Access::Write));
        let copy = copy.unwrap_or(Ok(self.without_table(0)))?;
        let factors = [
            self.factor.add_to(&mut call, "factor")?,
            self.second_factor.add_to(&mut call, "factor")?,
        ];
        let skips = self.skips.map_or(Skips::NONE, |words| call.skips(words));
        Ok((call, Operands { gradients, copy, factors, skips }))
    }

    fn new(place: Place<'a>, dtype: FloatType) -> Self {
        Self {
            place,
            dtype,
            factor: 1.0.into(),
            second_factor: 1.0.into(),
            skips: None,
            copy: None,
        }
    }

    fn without_table(self, start: u64) -> Tiles {
        Tiles { table: Global::new(0), start, len: 0, count: 0, dtype: self.dtype }
    }
}

impl<'a, T: Element> From<View<'a, T>> for Gradients<'a> {
    fn from(bucket: View<'a, T>) -> Self {
        Self::new(Place::Buffer(bucket.region), T::DTYPE)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Gradients<'a> {
    fn from(bucket: &'a Buffer<T>) -> Self {
        View::from(bucket).into()
    }
}

impl<'a, T> From<&'a BucketPlan<T>> for Gradients<'a> {
    fn from(tensors: &'a BucketPlan<T>) -> Self {
        Self::of_list(&tensors.list, &tensors.skips)
    }
}

impl fmt::Debug for Gradients<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients").field("factor", &self.factor).finish_non_exhaustive()
    }
}
