//! Stochastic gradient descent.

use super::optimizer::{Optimizer, OptimizerSettings, Rule, state_methods};
use super::{BucketPlan, Gradients, ParameterGroup, Scalar, debug_with_queue};
use crate::Result;

/// SGD with weight decay and momentum, in two launches for all parameters. It keeps their memory alive, and
/// 16-bit ones have [master weights](super#16-bit-weights).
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
    optimizer: Optimizer,
}

/// The settings of an [`Sgd`]. By default it has neither decay nor momentum.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SgdBuilder {
    momentum: f64,
    is_nesterov: bool,
    decay: f64,
    groups: Vec<ParameterGroup>,
}

impl SgdBuilder {
    /// From 0 to below 1. Above 0, it takes an `f32` for each parameter.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether to take Nesterov's form, which needs a momentum.
    pub fn nesterov(self, is_nesterov: bool) -> Self {
        Self { is_nesterov, ..self }
    }

    /// Finite, and 0 or more.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { decay, ..self }
    }

    /// Adds a group of tensors with settings of their own.
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Makes the optimizer for the tensors of `parameters`.
    pub fn build<T>(&self, parameters: &BucketPlan<T>) -> Result<Sgd> {
        Ok(Sgd { optimizer: Optimizer::new(&self.clone().into(), &parameters.list)? })
    }
}

impl From<SgdBuilder> for OptimizerSettings {
    fn from(SgdBuilder { momentum, is_nesterov, decay, groups }: SgdBuilder) -> Self {
        Self { rule: Rule::Sgd { momentum, is_nesterov }, decay, groups }
    }
}

impl Sgd {
    /// Without momentum. `weight_decay` is finite, and 0 or more.
    pub fn new<T>(parameters: &BucketPlan<T>, weight_decay: f32) -> Result<Self> {
        Self::builder().weight_decay(weight_decay.into()).build(parameters)
    }

    /// The default settings.
    pub fn builder() -> SgdBuilder {
        SgdBuilder::default()
    }

    /// Replaces each parameter `p` by `fma(-learning_rate, d, p)`, computed in `f32`, where `d` is
    /// `fma(weight_decay, p, g)`.
    ///
    /// With a momentum `μ`, the buffer `b` becomes `fma(μ, b, d)` and takes the place of `d`. Nesterov's
    /// form takes `fma(μ, b, d)` of the new `b`.
    pub fn step<'a>(
        &mut self,
        gradients: impl Into<Gradients<'a>>,
        learning_rate: impl Into<Scalar<'a>>,
    ) -> Result<()> {
        self.optimizer.step(gradients.into(), learning_rate.into())
    }

    state_methods!();
}

debug_with_queue!(Sgd, optimizer.parameters.queue);
