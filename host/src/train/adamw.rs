//! AdamW, and its state.

use std::sync::Arc;

use rankfold_kernels::local::train::optimize::{self, AdamWArgs, AdvanceArgs, BLOCK};

use super::list::TensorList;
use super::scalar::check_finite_from_zero;
use super::state::Format;
use super::{BucketPlan, Gradients, Scalar, debug_with_queue};
use crate::{Buffer, Error, Function, Result, Shape};

const FORMAT: Format<2> = Format { kind: "adamw", arrays: ["first_moment", "second_moment"] };

/// AdamW as PyTorch defines it, with decoupled decay and bias correction, in two launches for all
/// parameters. It keeps their memory alive.
///
/// Its moments are `f32`, and its count of steps lies on the device, so a graph's replays count.
/// See the [module](super) for an example.
pub struct AdamW {
    parameters: Arc<TensorList>,
    settings: AdamWBuilder,
    /// Laid out as a bucket.
    moments: [Buffer<f32>; 2],
    steps: Buffer<u64>,
    coefficients: Buffer<f32>,
    advance: Function<AdvanceArgs>,
    kernel: Function<AdamWArgs>,
}

/// The settings of an [`AdamW`]. The defaults are PyTorch's.
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamWBuilder {
    betas: [f64; 2],
    epsilon: f64,
    decay: f64,
}

impl Default for AdamWBuilder {
    fn default() -> Self {
        Self { betas: [0.9, 0.999], epsilon: 1e-8, decay: 0.01 }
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

    /// Makes the optimizer for the tensors of `parameters`, with moments of zero.
    pub fn build<T>(&self, parameters: &BucketPlan<T>) -> Result<AdamW> {
        if let Some(beta) = self.betas.iter().find(|beta| !(0.0..1.0).contains(*beta)) {
            return Err(Error::invalid("betas", beta, "from 0 to below 1"));
        }
        // With 0, a gradient of 0 would give NaN.
        if !(f32::from_bits(1)..=f32::MAX).contains(&(self.epsilon as f32)) {
            return Err(Error::invalid(
                "epsilon",
                format!("{:e}", self.epsilon),
                "finite and above 0 as an f32",
            ));
        }
        check_finite_from_zero("weight_decay", self.decay)?;
        let parameters = Arc::clone(&parameters.list);
        let (queue, len) = (&parameters.queue, parameters.bucket_len);
        queue.watched_statuses()?;
        Ok(AdamW {
            settings: self.clone(),
            moments: [queue.zeros(len)?, queue.zeros(len)?],
            steps: queue.zeros(1)?,
            coefficients: queue.zeros(4)?,
            advance: queue.device().load_embedded::<optimize::Advance>()?,
            kernel: queue.device().load_embedded::<optimize::AdamW>()?,
            parameters,
        })
    }
}

impl AdamW {
    /// The default settings.
    pub fn builder() -> AdamWBuilder {
        AdamWBuilder::default()
    }

    /// Updates the parameters, the moments and the count of steps.
    pub fn step<'a>(
        &mut self,
        gradients: impl Into<Gradients<'a>>,
        learning_rate: impl Into<Scalar<'a>>,
    ) -> Result<()> {
        let AdamWBuilder { betas, epsilon, decay } = self.settings;
        let (mut call, operands, factor) = gradients.into().begin(&self.parameters)?;
        let rate = learning_rate.into().add_as_rate(&mut call)?;
        let (steps, coefficients) = (call.scratch(&self.steps), call.scratch(&self.coefficients));
        let advance = AdvanceArgs { steps, coefficients, factor, rate, betas, decay };
        let args = AdamWArgs {
            operands,
            moments: self.moments.each_ref().map(|moment| call.scratch(moment)),
            coefficients,
            betas: betas.map(|beta| beta as f32),
            gains: betas.map(|beta| (1.0 - beta) as f32),
            epsilon: epsilon as f32,
        };
        // SAFETY: the call holds all of it, and the lengths agree.
        unsafe {
            call.launch(&self.advance, Shape::new(1, 1), &advance)?;
            call.launch(&self.kernel, Shape::new(operands.parameters.count, BLOCK), &args)
        }
    }

    /// Waits for the queue, then gives the number of steps that were not skipped.
    pub fn steps(&self) -> Result<u64> {
        Ok(self.steps.to_vec()?[0])
    }

    /// Waits for the queue, then gives the moments and the count of steps as a safetensors file.
    /// The parameters and the settings are not part of it.
    pub fn save(&self) -> Result<Vec<u8>> {
        FORMAT.save(&self.parameters, self.steps()?, self.moments.each_ref())
    }

    /// Waits for the queue, then takes on what [`save`](Self::save) gave for tensors of the same
    /// lengths, whatever their type and offsets were. [`Error::BadState`] changes nothing.
    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        let steps = FORMAT.restore(saved, &self.parameters, self.moments.each_mut())?;
        self.steps.write(&[steps])
    }
}

debug_with_queue!(AdamW, parameters.queue);
