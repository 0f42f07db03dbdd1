//! What an optimizer's step reads.

use std::fmt;
use std::sync::Arc;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::optimize::{Factor, Operands};
use rankfold_kernels::local::train::tiles::Tiles;

use super::call::{Access, Call, Place};
use super::list::TensorList;
use super::{BucketPlan, Scalar};
use crate::runtime::expect_len;
use crate::{Buffer, Element, Error, Result, View};

/// The gradients for one step of an optimizer, of any element type.
///
/// It converts from a bucket that is laid out as the parameters' plan says, which fuses the
/// unpacking into the step, and from a `&BucketPlan` of tensors as long as the parameters.
///
/// A step is skipped, with or without a factor, while its queue has a collective's failure to
/// report.
#[derive(Clone, Copy)]
#[must_use]
pub struct Gradients<'a> {
    place: Place<'a>,
    dtype: FloatType,
    factor: Scalar<'a>,
    copy: Option<&'a Arc<TensorList>>,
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

    /// Checks them against the parameters. Returns the call, its operands and the factor.
    pub(super) fn begin(
        self,
        parameters: &'a Arc<TensorList>,
    ) -> Result<(Call<'a>, Operands, Factor)> {
        let mut call = Call::on(&parameters.queue);
        call.add("parameters", Place::List(parameters), Access::Write)?;
        let mut add = |name, place, access| {
            call.add(name, place, access)?;
            match place {
                Place::List(list) => match parameters.difference(list.lens()) {
                    Some((actual, expected)) => Err(Error::invalid(
                        name,
                        format!("a list with {actual}"),
                        format!("one with {expected}"),
                    )),
                    None => Ok(list.tiles()),
                },
                Place::Buffer(bucket) => {
                    expect_len(name, bucket.bytes / self.dtype.bytes(), parameters.bucket_len)?;
                    Ok(self.without_table(bucket.address))
                }
            }
        };
        let gradients = add("gradients", self.place, Access::Read)?;
        let copy = self.copy.map(|list| add("unpacked_into", Place::List(list), Access::Write));
        let copy = copy.unwrap_or(Ok(self.without_table(0)))?;
        let given = self.factor.add_to(&mut call, "factor")?;
        let factor = Factor { given, statuses: Global::new(parameters.queue.watched_statuses()?) };
        Ok((call, Operands { parameters: parameters.tiles(), gradients, copy }, factor))
    }

    fn new<T: Element>(place: Place<'a>) -> Self {
        Self { place, dtype: T::DTYPE, factor: 1.0.into(), copy: None }
    }

    fn without_table(self, start: u64) -> Tiles {
        Tiles { table: Global::new(0), start, len: 0, count: 0, dtype: self.dtype }
    }
}

impl<'a, T: Element> From<View<'a, T>> for Gradients<'a> {
    fn from(bucket: View<'a, T>) -> Self {
        Self::new::<T>(Place::Buffer(bucket.region))
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Gradients<'a> {
    fn from(bucket: &'a Buffer<T>) -> Self {
        View::from(bucket).into()
    }
}

impl<'a, T: Element> From<&'a BucketPlan<T>> for Gradients<'a> {
    fn from(tensors: &'a BucketPlan<T>) -> Self {
        Self::new::<T>(Place::List(&tensors.list))
    }
}

impl fmt::Debug for Gradients<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients").field("factor", &self.factor).finish_non_exhaustive()
    }
}
