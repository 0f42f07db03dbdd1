//! Residual add and RMSNorm: fused into the all-reduce, split from it, and alone.

use std::cell::Cell;

use crate::collective::norm::fusions::{self, Arguments, Fusions, WithFusions};
use crate::collective::norm::{self, AllReduceRmsNorm, Epilogue};
use crate::collective::{Call, Collective};
use crate::{Communicator, Element, InOut, Queue, Reduction, Result, View};

/// The parameters of a residual add and RMSNorm over rows of `hidden` values.
///
/// With `x` the input (after the all-reduce, if there is one) and each step rounded to `T` where
/// shown, a row gives:
///
/// ```text
/// residual' = T(x + residual)            with a bias, x is T(x + bias)
/// output    = T(residual' · ρ · weight)  ρ = 1 / sqrt(mean(residual'²) + epsilon)
/// ```
///
/// A row's bits depend on its values alone: not on the batch, the algorithm, the rank or the GPU. A
/// row of zeros gives zeros, and one whose sum of squares is not finite gives NaN throughout.
///
/// # Fusions
/// The norm can also take [MoE finalize](Self::experts) as its input, [normalise before it
/// adds](Self::norm_then_add), [shard its residual](Self::sharded_residual), have [`f32`
/// weights](Self::with_f32_weight), and give [FP8 codes](Self::fp8). These combine freely, in every call
/// that takes a norm. Their first use loads their kernels, unless [`Queue::load_fusions`] has.
///
/// Otherwise the weights have the type of the data:
///
/// ```compile_fail
/// # use rankfold::{Device, Queue, RmsNorm, bf16};
/// # let queue = Queue::new(&Device::emulator()).unwrap();
/// let weight = queue.zeros::<f32>(8).unwrap();
/// let norm = RmsNorm::<bf16>::new(8, &weight, 1e-5);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm<'a, T> {
    hidden: usize,
    weight: View<'a, T>,
    bias: Option<View<'a, T>>,
    epsilon: f32,
    weight_offset: f32,
    /// Each view has the type that its setter took.
    pub(super) fusions: Fusions<View<'a, u8>>,
}

impl<'a, T: Element> RmsNorm<'a, T> {
    /// `hidden` is from 1 to 131,072, `weight` has that many values, and `epsilon` is a positive
    /// normal number. The call that uses the parameters checks that.
    pub fn new(hidden: usize, weight: impl Into<View<'a, T>>, epsilon: f32) -> Self {
        Self {
            hidden,
            weight: weight.into(),
            bias: None,
            epsilon,
            weight_offset: -0.0,
            fusions: Fusions::NONE,
        }
    }

    /// Adds `hidden` values to each row of the input first.
    pub fn bias(self, bias: impl Into<View<'a, T>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds a finite number to each weight, in `f32`. Gemma uses 1.
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }

    fn epilogue(&self, residual: InOut<'a, T>) -> Epilogue<'a> {
        let (Self { hidden, epsilon, weight_offset, .. }, (old, new)) = (*self, residual.views());
        Epilogue {
            residual: old.region,
            new_residual: new.region,
            weight: self.weight.region,
            bias: self.bias.map(|bias| bias.region),
            hidden,
            epsilon,
            weight_offset,
        }
    }

    /// Absent if the plain kernels serve it.
    #[inline]
    fn with_fusions(&self, epilogue: Epilogue<'a>) -> Option<Arguments<'a>> {
        let fusions = || self.fusions.map(|view| view.region);
        (!self.fusions.are_absent(T::DATA_TYPE)).then(|| Arguments { epilogue, fusions: fusions() })
    }

    /// Submits an all-reduce with this norm, which is split if there is work `between` its halves.
    #[inline]
    fn submit(
        &self,
        comm: &Communicator,
        (values, residual): (InOut<'a, T>, InOut<'a, T>),
        reduction: Reduction,
        between: Option<&dyn Fn()>,
    ) -> Result<()> {
        let ((input, output), epilogue) = (values.views(), self.epilogue(residual));
        let submit = |kind: &dyn Collective| {
            comm.submit(&Call { between, ..Call::typed(kind, input, output) })
        };
        match self.with_fusions(epilogue) {
            Some(arguments) => submit(&WithFusions { reduction, arguments }),
            None => submit(&AllReduceRmsNorm { reduction, epilogue }),
        }
    }
}

impl Communicator {
    /// All-reduces `values`, adds the sum to `residual`, and replaces `values` by the RMSNorm of
    /// that: the step that a tensor-parallel transformer takes twice in every layer.
    ///
    /// Both hold any number of rows. Given the same residual and parameters, all ranks get the same
    /// bits, and they are those of [`all_reduce`](Self::all_reduce) and then
    /// [`Queue::rms_norm`](crate::Queue::rms_norm).
    ///
    /// A sum by one-shot or two-shot takes one kernel. Any other reduction takes those two, and so
    /// may a large message with `Auto`.
    ///
    /// In one kernel, a row must fit the workspace, for which a little over eight times its size is
    /// enough. One-shot takes more, and gives way to two-shot where that is too much.
    ///
    /// ```
    /// use rankfold::{Communicator, Device, Op, RmsNorm};
    ///
    /// let device = Device::auto()?;
    /// let mut outputs = Vec::new();
    /// for mut comm in Communicator::for_devices(&[device.clone(), device])? {
    ///     let queue = comm.queue().clone();
    ///     let (x, mut residual) = (queue.upload(&[1.5f32, -0.5])?, queue.upload(&[1.0, -3.0])?);
    ///     let (weight, mut y) = (queue.upload(&[1.0, 0.5])?, queue.zeros(2)?);
    ///     let norm = RmsNorm::new(2, &weight, 1e-12);
    ///     // From `x` into `y`, with the residual in place.
    ///     comm.all_reduce_rms_norm((&x, &mut y), &mut residual, &norm, Op::Sum)?;
    ///     outputs.push(y);
    /// }
    /// assert_eq!(outputs[0].to_vec()?, [1.0, -0.5]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn all_reduce_rms_norm<'a, T: Element>(
        &mut self,
        values: impl Into<InOut<'a, T>>,
        residual: impl Into<InOut<'a, T>>,
        norm: &RmsNorm<'a, T>,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        norm.submit(self, (values.into(), residual.into()), reduction.into(), None)
    }

    /// [`all_reduce_rms_norm`](Self::all_reduce_rms_norm) as two kernels, with work of your own
    /// between them that overlaps the results' way back.
    ///
    /// The first kernel is a two-shot that ends without waiting for the results. Then `between`
    /// runs, and may enqueue any kernel on this rank's queue, but no collective and no
    /// graph. The second kernel polls
    /// for the results while it prefetches the residual and the weights. It is enqueued even if
    /// `between` panics, so no exchange is left half done.
    ///
    /// Of a message larger than the workspace, only the last rows are split in this way. Every rank
    /// must use this form, and `reduction` must not ask for one-shot. Where the reduction and the
    /// norm are two kernels anyway, `between` runs between those. So it does with any
    /// [fusion](RmsNorm#fusions), except that it runs after all of a sharded call.
    pub fn all_reduce_rms_norm_split<'a, T: Element, R>(
        &mut self,
        values: impl Into<InOut<'a, T>>,
        residual: impl Into<InOut<'a, T>>,
        norm: &RmsNorm<'a, T>,
        reduction: impl Into<Reduction>,
        between: impl FnOnce() -> R,
    ) -> Result<R> {
        let (between, result) = (Cell::new(Some(between)), Cell::new(None));
        let between = || result.set(between.take().map(|between| between()));
        norm.submit(self, (values.into(), residual.into()), reduction.into(), Some(&between))?;
        Ok(result.into_inner().expect("a call that succeeds has run it"))
    }
}

impl Queue {
    /// Adds `values` to `residual`, and replaces them by the RMSNorm of that sum.
    ///
    /// After an [`all_reduce`](crate::Communicator::all_reduce), this gives the bits of
    /// [`all_reduce_rms_norm`](crate::Communicator::all_reduce_rms_norm). Its first use on a device
    /// loads its kernels, unless a communicator has.
    ///
    /// ```
    /// use rankfold::{Device, Queue, RmsNorm};
    ///
    /// let queue = Queue::new(&Device::auto()?)?;
    /// let (mut x, mut residual) = (queue.upload(&[3.0f32, -1.0])?, queue.upload(&[1.0, -3.0])?);
    /// let weight = queue.upload(&[1.0, 0.5])?;
    /// queue.rms_norm(&mut x, &mut residual, &RmsNorm::new(2, &weight, 1e-12))?;
    /// assert_eq!(residual.to_vec()?, [4.0, -4.0]);
    /// assert_eq!(x.to_vec()?, [1.0, -0.5]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn rms_norm<'a, T: Element>(
        &self,
        values: impl Into<InOut<'a, T>>,
        residual: impl Into<InOut<'a, T>>,
        norm: &RmsNorm<'a, T>,
    ) -> Result<()> {
        let ((input, output), epilogue) = (values.into().views(), norm.epilogue(residual.into()));
        match norm.with_fusions(epilogue) {
            Some(all) => fusions::run_alone(self, (input.region, output.region), T::DTYPE, &all),
            None => norm::run_alone(self, input.region, output.region, T::DTYPE, epilogue),
        }
    }
}
