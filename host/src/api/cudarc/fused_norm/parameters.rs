//! The norm's parameters, in cudarc's buffers.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::super::stream::{Lent, Stream};
use crate::collective::norm::fusions::{Experts, FirstNorm, Fp8, Fusions};
use crate::{Fp8Scaling, Result};

/// The parameters of [`crate::RmsNorm`], in cudarc's buffers. A row is as long as the weight. The
/// tensors of its fusions may be longer than a call needs.
#[derive(Clone, Copy)]
#[must_use]
pub struct RmsNorm<'a, T> {
    pub(super) weight: Input<'a, T>,
    pub(super) bias: Option<&'a (dyn DevicePtr<T> + Sync)>,
    pub(super) epsilon: f32,
    pub(super) weight_offset: Option<f32>,
    /// What the call writes is absent here.
    pub(super) fusions: Fusions<Option<Input<'a, T>>>,
}

/// An [`RmsNorm`] for one call, with the buffers of any FP8 output.
#[must_use]
pub struct Fp8RmsNorm<'a, T> {
    pub(super) base: RmsNorm<'a, T>,
    pub(super) codes: Option<Box<dyn Output + 'a>>,
    pub(super) scales: Option<Box<dyn Output + 'a>>,
}

/// A buffer that a call reads.
pub(super) enum Input<'a, T> {
    Data(&'a (dyn DevicePtr<T> + Sync)),
    F32(&'a (dyn DevicePtr<f32> + Sync)),
    I32(&'a (dyn DevicePtr<i32> + Sync)),
}

/// A buffer that a call writes.
pub(super) trait Output {
    fn lend<'s>(
        &'s mut self,
        stream: &'s Stream,
        name: &'static str,
        len: usize,
    ) -> Result<Lent<'s>>;
}

impl<'a, T> RmsNorm<'a, T> {
    /// See [`crate::RmsNorm::new`].
    pub fn new(weight: &'a (impl DevicePtr<T> + Sync), epsilon: f32) -> Self {
        Self::over(Input::Data(weight), epsilon)
    }

    /// See [`crate::RmsNorm::with_f32_weight`].
    pub fn with_f32_weight(weight: &'a (impl DevicePtr<f32> + Sync), epsilon: f32) -> Self {
        Self::over(Input::F32(weight), epsilon)
    }

    /// See [`crate::RmsNorm::bias`].
    pub fn bias(self, bias: &'a (impl DevicePtr<T> + Sync)) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// See [`crate::RmsNorm::weight_offset`].
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset: Some(weight_offset), ..self }
    }

    /// See [`crate::RmsNorm::fp8`]. `C` is any `Pod` of one byte. Set it last, and pass the result to the
    /// call.
    pub fn fp8<C: Pod>(
        self,
        codes: &'a mut impl DevicePtrMut<C>,
        scales: &'a mut impl DevicePtrMut<f32>,
        scaling: Fp8Scaling,
    ) -> Fp8RmsNorm<'a, T> {
        let norm =
            self.with_codes(codes, Fp8 { codes: None, scales: None, scaling: Some(scaling) });
        Fp8RmsNorm { scales: Some(Box::new((scales, PhantomData::<f32>))), ..norm }
    }

    /// The same for [`crate::RmsNorm::fp8_static`].
    pub fn fp8_static<C: Pod>(
        self,
        codes: &'a mut impl DevicePtrMut<C>,
        scale: &'a (impl DevicePtr<f32> + Sync),
    ) -> Fp8RmsNorm<'a, T> {
        self.with_codes(codes, Fp8 { codes: None, scales: Some(Input::F32(scale)), scaling: None })
    }

    /// See [`crate::RmsNorm::fp8_only`].
    pub fn fp8_only(mut self) -> Self {
        self.fusions.is_fp8_only = true;
        self
    }

    /// See [`crate::RmsNorm::norm_then_add`].
    pub fn norm_then_add(
        self,
        weight: &'a (impl DevicePtr<T> + Sync),
        epsilon: f32,
        weight_offset: f32,
    ) -> Self {
        self.with_first_norm(Input::Data(weight), epsilon, weight_offset)
    }

    /// See [`crate::RmsNorm::norm_then_add_f32`].
    pub fn norm_then_add_f32(
        self,
        weight: &'a (impl DevicePtr<f32> + Sync),
        epsilon: f32,
        weight_offset: f32,
    ) -> Self {
        self.with_first_norm(Input::F32(weight), epsilon, weight_offset)
    }

    /// See [`crate::RmsNorm::experts`]. [`Comm::check_expert_indices`](super::Comm::check_expert_indices)
    /// reports a bad index.
    pub fn experts(
        self,
        top_k: usize,
        map: &'a (impl DevicePtr<i32> + Sync),
        weights: &'a (impl DevicePtr<T> + Sync),
    ) -> Self {
        self.with_experts(top_k, Input::I32(map), Input::Data(weights))
    }

    /// The same with `f32` weights.
    pub fn experts_f32(
        self,
        top_k: usize,
        map: &'a (impl DevicePtr<i32> + Sync),
        weights: &'a (impl DevicePtr<f32> + Sync),
    ) -> Self {
        self.with_experts(top_k, Input::I32(map), Input::F32(weights))
    }

    /// See [`crate::RmsNorm::expert_scale`].
    pub fn expert_scale(mut self, scale: f32) -> Self {
        self.fusions.expert_scale = Some(scale);
        self
    }

    /// See [`crate::RmsNorm::shared_expert`].
    pub fn shared_expert(mut self, rows: &'a (impl DevicePtr<T> + Sync)) -> Self {
        self.fusions.shared_expert = Some(Some(Input::Data(rows)));
        self
    }

    /// See [`crate::RmsNorm::sharded_residual`].
    pub fn sharded_residual(mut self) -> Self {
        self.fusions.is_sharded = true;
        self
    }

    fn over(weight: Input<'a, T>, epsilon: f32) -> Self {
        let fusions = Fusions { has_f32_weight: weight.is_f32(), ..Fusions::NONE };
        Self { weight, bias: None, epsilon, weight_offset: None, fusions }
    }

    fn with_codes<C: Pod>(
        mut self,
        codes: &'a mut impl DevicePtrMut<C>,
        fp8: Fp8<Option<Input<'a, T>>>,
    ) -> Fp8RmsNorm<'a, T> {
        const { assert!(size_of::<C>() == 1, "a code is one byte") };
        self.fusions.fp8 = Some(fp8);
        Fp8RmsNorm { base: self, codes: Some(Box::new((codes, PhantomData::<C>))), scales: None }
    }

    fn with_first_norm(mut self, weight: Input<'a, T>, epsilon: f32, weight_offset: f32) -> Self {
        let (has_f32_weight, weight) = (weight.is_f32(), Some(weight));
        self.fusions.first_norm =
            Some(FirstNorm { weight, has_f32_weight, epsilon, weight_offset });
        self
    }

    fn with_experts(mut self, top_k: usize, map: Input<'a, T>, weights: Input<'a, T>) -> Self {
        let (has_f32_weights, map, weights) = (weights.is_f32(), Some(map), Some(weights));
        self.fusions.experts = Some(Experts { top_k, map, weights, has_f32_weights });
        self
    }
}

impl<'a, T> From<&RmsNorm<'a, T>> for Fp8RmsNorm<'a, T> {
    #[inline]
    fn from(&RmsNorm { weight, bias, epsilon, weight_offset, fusions }: &RmsNorm<'a, T>) -> Self {
        Self {
            base: RmsNorm { weight, bias, epsilon, weight_offset, fusions },
            codes: None,
            scales: None,
        }
    }
}

impl<'a, T> Input<'a, T> {
    pub fn len(self) -> usize {
        match self {
            Self::Data(buffer) => buffer.len(),
            Self::F32(buffer) => buffer.len(),
            Self::I32(buffer) => buffer.len(),
        }
    }

    #[inline]
    pub fn lend(self, stream: &'a Stream, name: &'static str, len: usize) -> Result<Lent<'a>> {
        match self {
            Self::Data(buffer) => stream.read(name, buffer, len),
            Self::F32(buffer) => stream.read(name, buffer, len),
            Self::I32(buffer) => stream.read(name, buffer, len),
        }
    }

    fn is_f32(self) -> bool {
        matches!(self, Self::F32(_))
    }
}

impl<T> Clone for Input<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Input<'_, T> {}

impl<E, B: DevicePtrMut<E>> Output for (&mut B, PhantomData<E>) {
    fn lend<'s>(
        &'s mut self,
        stream: &'s Stream,
        name: &'static str,
        len: usize,
    ) -> Result<Lent<'s>> {
        stream.write(name, self.0, len)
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

impl<T> fmt::Debug for Fp8RmsNorm<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fp8RmsNorm").field("base", &self.base).finish_non_exhaustive()
    }
}
