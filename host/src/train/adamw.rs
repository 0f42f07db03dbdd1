//! AdamW, and its settings.

use super::optimizer::{Optimizer, OptimizerSettings, Rule, state_methods};
use super::{BucketPlan, Gradients, ParameterGroup, Scalar, debug_with_queue};
use crate::Result;

/// AdamW as PyTorch defines it, with decoupled decay and bias correction, in two launches for all
/// parameters. It keeps their memory alive.
///
/// Its moments are `f32`, and 16-bit parameters have [master weights](super#16-bit-weights). Its counts of
/// steps lie on the device, so a graph's replays count. See the [module](super) for an example.
pub struct AdamW {
    optimizer: Optimizer,
}

/// The settings of an [`AdamW`]. The defaults are PyTorch's.
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamWBuilder {
    betas: [f64; 2],
    epsilon: f64,
    decay: f64,
    groups: Vec<ParameterGroup>,
}

impl Default for AdamWBuilder {
    fn default() -> Self {
        Self { betas: [0.9, 0.999], epsilon: 1e-8, decay: 0.01, groups: Vec::new() }
    }
}

impl AdamWBuilder {
    /// Each from 0 to below 1. By default 0.9 and 0.999.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Above 0 as an `f32`, and finite. By default 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Finite, and 0 or more. By default 0.01.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { decay, ..self }
    }

    /// Adds a group of tensors with settings of their own.
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Makes the optimizer for the tensors of `parameters`, with moments of zero.
    pub fn build<T>(&self, parameters: &BucketPlan<T>) -> Result<AdamW> {
        Ok(AdamW { optimizer: Optimizer::new(&self.clone().into(), &parameters.list)? })
    }
}

impl From<AdamWBuilder> for OptimizerSettings {
    fn from(AdamWBuilder { betas, epsilon, decay, groups }: AdamWBuilder) -> Self {
        Self { rule: Rule::AdamW { betas, epsilon }, decay, groups }
    }
}

impl AdamW {
    /// The default settings.
    pub fn builder() -> AdamWBuilder {
        AdamWBuilder::default()
    }

    /// Updates the parameters, the moments and the counts of steps.
    pub fn step<'a>(
        &mut self,
        gradients: impl Into<Gradients<'a>>,
        learning_rate: impl Into<Scalar<'a>>,
    ) -> Result<()> {
        self.optimizer.step(gradients.into(), learning_rate.into())
    }

    state_methods!();
}

debug_with_queue!(AdamW, optimizer.parameters.queue);
