//! Stochastic gradient descent.

use std::sync::Arc;

use rankfold_kernels::local::train::optimize::{self, BLOCK, FactorArgs, SgdArgs};

use super::list::TensorList;
use super::scalar::check_finite_from_zero;
use super::{BucketPlan, Gradients, Scalar, debug_with_queue};
use crate::{Buffer, Function, Result, Shape};

/// SGD with weight decay, in two launches for all parameters. It keeps their memory alive.
///
/// ```
/// use rankfold::train::{BucketPlan, Sgd};
/// use rankfold::{Device, Queue};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let mut weights = [queue.upload(&[1.0f32])?, queue.upload(&[2.0, 3.0])?];
/// let mut sgd = Sgd::new(&BucketPlan::new(&queue, &mut weights)?, 0.0)?;
/// sgd.step(&queue.upload(&[2.0f32, 2.0, -2.0])?, 0.5)?;
/// assert_eq!(weights[1].to_vec()?, [1.0, 4.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Sgd {
    parameters: Arc<TensorList>,
    decay: f32,
    factor: Buffer<f32>,
    read_factor: Function<FactorArgs>,
    kernel: Function<SgdArgs>,
}

impl Sgd {
    /// `weight_decay` is finite, and 0 or more.
    pub fn new<T>(parameters: &BucketPlan<T>, weight_decay: f32) -> Result<Self> {
        check_finite_from_zero("weight_decay", weight_decay.into())?;
        let parameters = Arc::clone(&parameters.list);
        let queue = &parameters.queue;
        queue.watched_statuses()?;
        Ok(Self {
            decay: weight_decay,
            factor: queue.zeros(1)?,
            read_factor: queue.device().load_embedded::<optimize::ReadFactor>()?,
            kernel: queue.device().load_embedded::<optimize::Sgd>()?,
            parameters,
        })
    }

    /// Replaces each parameter `p` by `fma(-learning_rate, fma(weight_decay, p, g), p)`, computed
    /// in `f32`.
    pub fn step<'a>(
        &mut self,
        gradients: impl Into<Gradients<'a>>,
        learning_rate: impl Into<Scalar<'a>>,
    ) -> Result<()> {
        let (mut call, operands, factor) = gradients.into().begin(&self.parameters)?;
        let rate = learning_rate.into().add_as_rate(&mut call)?;
        let output = call.scratch(&self.factor);
        let args = SgdArgs { operands, factor: output, rate, decay: self.decay };
        // SAFETY: the call holds all of it but the list of statuses, which the queue does. The
        // lengths agree.
        unsafe {
            call.launch(&self.read_factor, Shape::new(1, 1), &FactorArgs { factor, output })?;
            call.launch(&self.kernel, Shape::new(operands.parameters.count, BLOCK), &args)
        }
    }
}

debug_with_queue!(Sgd, parameters.queue);
