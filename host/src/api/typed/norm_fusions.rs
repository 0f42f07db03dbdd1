//! The norm's fusions: their setters, and the loading of their kernels.

use std::ops::Range;

use crate::collective::norm::fusions::{self, Experts, FirstNorm, Fp8};
use crate::{Communicator, Element, F8E4M3, Fp8Scaling, Queue, Result, RmsNorm, View, ViewMut};

/// The [fusions](RmsNorm#fusions). All ranks must set the same, with the same numbers. Only the experts'
/// rows, weights and scale, and the shared expert, are each rank's own.
impl<'a, T: Element> RmsNorm<'a, T> {
    /// [`new`](Self::new) with `f32` weights, whatever the data's type.
    pub fn with_f32_weight(hidden: usize, weight: impl Into<View<'a, f32>>, epsilon: f32) -> Self {
        let mut norm = Self::new(hidden, weight.into().cast::<T>(), epsilon);
        norm.fusions.has_f32_weight = true;
        norm
    }

    /// Also gives the output as E4M3 `codes`, with the `scales` that `scaling` works out.
    ///
    /// With `y` the output, already rounded to `T`, a code is `y / scale` rounded to nearest even.
    /// `codes` is as long as the output, and [`Fp8Scaling::scales_len`] gives the scales' length. A
    /// row of zeros gets a finite scale and zero codes, and a row of NaN gets NaN in both.
    ///
    /// ```
    /// use rankfold::{Device, F8E4M3, Fp8Scaling, Queue, RmsNorm};
    ///
    /// let queue = Queue::new(&Device::auto()?)?;
    /// let (mut x, mut residual) = (queue.upload(&[3.0f32, -1.0])?, queue.upload(&[1.0, -3.0])?);
    /// let weight = queue.upload(&[448.0, 2.0])?;
    /// let (mut codes, mut scales) = (queue.zeros(2)?, queue.zeros(1)?);
    /// let norm = RmsNorm::new(2, &weight, 1e-12).fp8(&mut codes, &mut scales, Fp8Scaling::PerToken);
    /// queue.rms_norm(&mut x, &mut residual, &norm)?;
    /// assert_eq!(scales.to_vec()?, [1.0]);
    /// assert_eq!(codes.to_vec()?, [F8E4M3(0x7E), F8E4M3(0xC0)]); // 448 and -2
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn fp8(
        self,
        codes: impl Into<ViewMut<'a, F8E4M3>>,
        scales: impl Into<ViewMut<'a, f32>>,
        scaling: Fp8Scaling,
    ) -> Self {
        self.with_codes(codes.into(), scales.into().0, Some(scaling))
    }

    /// The same with one `scale`, which is read when the call runs. A code is `y · (1 / scale)`, and
    /// saturates at ±448.
    pub fn fp8_static(
        self,
        codes: impl Into<ViewMut<'a, F8E4M3>>,
        scale: impl Into<View<'a, f32>>,
    ) -> Self {
        self.with_codes(codes.into(), scale.into(), None)
    }

    /// Saves the stores of the output beside its FP8 codes. The call still takes that buffer, which may
    /// be the input, and leaves unspecified values in it.
    pub fn fp8_only(mut self) -> Self {
        self.fusions.is_fp8_only = true;
        self
    }

    /// Normalises the input with these parameters before it is added to the residual, as Gemma does.
    /// That comes after the bias, and is rounded to `T`.
    pub fn norm_then_add(
        self,
        weight: impl Into<View<'a, T>>,
        epsilon: f32,
        weight_offset: f32,
    ) -> Self {
        self.with_first_norm(weight.into().cast(), false, (epsilon, weight_offset))
    }

    /// The same with `f32` weights.
    pub fn norm_then_add_f32(
        self,
        weight: impl Into<View<'a, f32>>,
        epsilon: f32,
        weight_offset: f32,
    ) -> Self {
        self.with_first_norm(weight.into().cast(), true, (epsilon, weight_offset))
    }

    /// MoE finalize: the call's input is the rows that this rank's experts gave, and a token's values are
    /// a weighted sum of `top_k` of those. Pass `(&rows, &mut output)`, which must lie apart.
    ///
    /// `map` and `weights` have `top_k` entries for each row of the output. In `f32`, from 0 and in
    /// order, each entry adds the row at its index times its weight, or nothing if the index is -1.
    /// The [scale](Self::expert_scale) and the [shared expert](Self::shared_expert) follow, and then
    /// one rounding to `T`.
    ///
    /// Any other index that names no row reads nothing and makes its token NaN on every rank. This
    /// queue's next wait then gives [`Error::BadExpertIndex`](crate::Error::BadExpertIndex).
    pub fn experts(
        self,
        top_k: usize,
        map: impl Into<View<'a, i32>>,
        weights: impl Into<View<'a, T>>,
    ) -> Self {
        self.with_experts(top_k, map.into(), weights.into().cast(), false)
    }

    /// The same with `f32` weights.
    pub fn experts_f32(
        self,
        top_k: usize,
        map: impl Into<View<'a, i32>>,
        weights: impl Into<View<'a, f32>>,
    ) -> Self {
        self.with_experts(top_k, map.into(), weights.into().cast(), true)
    }

    /// Multiplies the sum of the [experts](Self::experts) by a finite number.
    pub fn expert_scale(mut self, scale: f32) -> Self {
        self.fusions.expert_scale = Some(scale);
        self
    }

    /// Adds `rows`, which is as long as the output, to the scaled sum of the [experts](Self::experts).
    pub fn shared_expert(mut self, rows: impl Into<View<'a, T>>) -> Self {
        self.fusions.shared_expert = Some(rows.into().cast());
        self
    }

    /// For sequence parallelism: each rank holds the residual of [its own
    /// rows](Communicator::residual_rows) only, and normalises just those. All ranks still get all of the
    /// output, with the same bits. With [`fp8_only`](Self::fp8_only), the codes travel in its place.
    ///
    /// The reduction must be a plain sum by `Auto` or two-shot. With no all-reduce, this changes
    /// nothing.
    pub fn sharded_residual(mut self) -> Self {
        self.fusions.is_sharded = true;
        self
    }

    fn with_codes(
        mut self,
        codes: ViewMut<'a, F8E4M3>,
        scales: View<'a, f32>,
        scaling: Option<Fp8Scaling>,
    ) -> Self {
        self.fusions.fp8 = Some(Fp8 { codes: codes.0.cast(), scales: scales.cast(), scaling });
        self
    }

    fn with_first_norm(
        mut self,
        weight: View<'a, u8>,
        has_f32_weight: bool,
        (epsilon, weight_offset): (f32, f32),
    ) -> Self {
        self.fusions.first_norm =
            Some(FirstNorm { weight, has_f32_weight, epsilon, weight_offset });
        self
    }

    fn with_experts(
        mut self,
        top_k: usize,
        map: View<'a, i32>,
        weights: View<'a, u8>,
        has_f32_weights: bool,
    ) -> Self {
        self.fusions.experts = Some(Experts { top_k, map: map.cast(), weights, has_f32_weights });
        self
    }
}

impl Queue {
    /// Loads the kernels of the norm's [fusions](RmsNorm#fusions) on this queue's GPU now, so that their
    /// first use need not. Loading can wait for every kernel there, so call it at set-up, for each rank.
    ///
    /// Without it, a first use gives [`Error::FusionsNotLoaded`](crate::Error::FusionsNotLoaded) during a
    /// capture, or if an earlier call waits for a rank of this process that does not catch up in 3 s.
    pub fn load_fusions(&self) -> Result<()> {
        fusions::load(self)
    }
}

impl Communicator {
    /// Of that many `rows`, those whose [sharded residual](RmsNorm::sharded_residual) this rank holds:
    /// from `⌊rank · rows / W⌋` up to the next rank's. It may be empty.
    pub fn residual_rows(&self, rows: usize) -> Range<usize> {
        fusions::own_rows(rows, (self.rank(), self.world_size()))
    }
}
