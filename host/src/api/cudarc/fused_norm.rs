//! The all-reduce with residual add and RMSNorm, on cudarc's buffers.

use std::fmt;

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::{Comm, NcclError, NcclStatus, NcclType};
use crate::runtime::expect_len;
use crate::{Reduction, raw};

/// The parameters of [`crate::RmsNorm`], in cudarc's buffers. A row is as long as the weight.
#[derive(Clone, Copy)]
#[must_use]
pub struct RmsNorm<'a, T> {
    weight: &'a (dyn DevicePtr<T> + Sync),
    bias: Option<&'a (dyn DevicePtr<T> + Sync)>,
    epsilon: f32,
    weight_offset: Option<f32>,
}

impl<'a, T> RmsNorm<'a, T> {
    /// See [`crate::RmsNorm::new`].
    pub fn new(weight: &'a (impl DevicePtr<T> + Sync), epsilon: f32) -> Self {
        Self { weight, bias: None, epsilon, weight_offset: None }
    }

    /// See [`crate::RmsNorm::bias`].
    pub fn bias(self, bias: &'a (impl DevicePtr<T> + Sync)) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// See [`crate::RmsNorm::weight_offset`].
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset: Some(weight_offset), ..self }
    }
}

impl Comm {
    /// [`Communicator::all_reduce_rms_norm`](crate::Communicator::all_reduce_rms_norm): all-reduces
    /// `sendbuff`, writes that plus `residual` to `new_residual`, and the RMSNorm of this to
    /// `recvbuff`. `reduction` may be a `&ReduceOp`.
    pub fn all_reduce_rms_norm<T: NcclType>(
        &self,
        sendbuff: &impl DevicePtr<T>,
        recvbuff: &mut impl DevicePtrMut<T>,
        residual: &impl DevicePtr<T>,
        new_residual: &mut impl DevicePtrMut<T>,
        norm: &RmsNorm<'_, T>,
        reduction: impl Into<Reduction>,
    ) -> Result<NcclStatus, NcclError> {
        let len = sendbuff.len();
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        let (old, _read) = self.stream.read("residual", residual, len)?;
        let (new, _written) = self.stream.write("new_residual", new_residual, len)?;
        // SAFETY: all four are lent for `len` elements.
        unsafe { self.reduce_and_norm((input, output), (old, new), len, norm, reduction.into()) }
    }

    /// [`all_reduce_rms_norm`](Self::all_reduce_rms_norm) with each result written over its input.
    pub fn all_reduce_rms_norm_in_place<T: NcclType>(
        &self,
        buff: &mut impl DevicePtrMut<T>,
        residual: &mut impl DevicePtrMut<T>,
        norm: &RmsNorm<'_, T>,
        reduction: impl Into<Reduction>,
    ) -> Result<NcclStatus, NcclError> {
        let len = buff.len();
        let (values, _written) = self.stream.write("buff", buff, len)?;
        let (residual, _written) = self.stream.write("residual", residual, len)?;
        // SAFETY: both are lent for `len` elements.
        unsafe {
            self.reduce_and_norm(
                (values, values),
                (residual, residual),
                len,
                norm,
                reduction.into(),
            )
        }
    }

    /// # Safety
    /// The four addresses are lent for `len` elements, and the second of each pair for writing.
    unsafe fn reduce_and_norm<T: NcclType>(
        &self,
        values: (u64, u64),
        residual: (u64, u64),
        len: usize,
        norm: &RmsNorm<'_, T>,
        reduction: Reduction,
    ) -> Result<NcclStatus, NcclError> {
        let RmsNorm { weight, bias, epsilon, weight_offset } = *norm;
        let hidden = weight.len();
        bias.map_or(Ok(()), |bias| expect_len("bias", bias.len(), hidden))?;
        let (weight, _read) = self.stream.read("weight", weight, hidden)?;
        let bias = bias.map(|bias| self.stream.read("bias", bias, hidden)).transpose()?;
        let norm = raw::RmsNorm::new(hidden, weight, epsilon);
        let norm = bias.as_ref().map_or(norm, |&(bias, _)| norm.bias(bias));
        let norm = weight_offset.map_or(norm, |offset| norm.weight_offset(offset));
        // SAFETY: the weight and the bias are lent for a row, and the caller vouches for the rest.
        self.enqueue(move |comm| unsafe {
            raw::all_reduce_rms_norm(comm, values, residual, len, T::DATA_TYPE, &norm, reduction)
        })
    }
}

impl<T> fmt::Debug for RmsNorm<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RmsNorm")
            .field("hidden", &self.weight.len())
            .field("epsilon", &self.epsilon)
            .finish_non_exhaustive()
    }
}
