//! What SGD and AdamW share: their state for a model or a shard of it, and their two launches.

use std::sync::Arc;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::optimize::{self, AdvanceArgs, Args, BLOCK, SHARED_BYTES};

use super::gradients::Operands;
use super::groups::{ParameterGroup, settings_rows};
use super::list::TensorList;
use super::state::{self, Extent, Format};
use super::{Gradients, Scalar};
use crate::{Buffer, Error, Function, Result, Shape};

const ADAMW: Format =
    Format { kind: "adamw", arrays: &["first_moment", "second_moment", "master"], needed: 2 };
const SGD: Format = Format { kind: "sgd", arrays: &["momentum", "master"], needed: 0 };

/// The settings of either optimizer. It converts from an [`AdamWBuilder`](super::AdamWBuilder) and an
/// [`SgdBuilder`](super::SgdBuilder).
#[derive(Clone, Debug)]
pub struct OptimizerSettings {
    pub(super) rule: Rule,
    pub(super) decay: f64,
    pub(super) groups: Vec<ParameterGroup>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    Sgd { momentum: f64, is_nesterov: bool },
    AdamW { betas: [f64; 2], epsilon: f64 },
}

pub(super) struct Optimizer {
    pub parameters: Arc<TensorList>,
    extent: Extent,
    rule: Rule,
    /// With that of the tensors in none.
    groups: usize,
    /// These and the master copy are laid out as a bucket.
    moments: [Option<Buffer<f32>>; 2],
    master: Option<Buffer<f32>>,
    /// For the whole model, and then for each of its tensors.
    steps: Buffer<u64>,
    settings: Buffer<[u32; 4]>,
    coefficients: Buffer<[f32; 4]>,
    advance: Function<AdvanceArgs>,
    kernel: Function<Args>,
}

impl Optimizer {
    /// For the whole of a model.
    pub fn new(settings: &OptimizerSettings, parameters: &Arc<TensorList>) -> Result<Self> {
        Self::of_extent(settings, Arc::clone(parameters), Extent::whole(parameters))
    }

    /// `extent` describes the `parameters`, and has a length for each of their numbers.
    pub fn of_extent(
        settings: &OptimizerSettings,
        parameters: Arc<TensorList>,
        extent: Extent,
    ) -> Result<Self> {
        let (rule, tensors) = (settings.rule, extent.lens.len());
        rule.check()?;
        let rows = settings_rows(&settings.groups, settings.decay, tensors)?;
        let (queue, device) = (&parameters.queue, parameters.queue.device());
        queue.watched_statuses()?;
        let has_master = parameters.tensors.iter().any(|tensor| tensor.dtype != FloatType::F32);
        let (moments, kernel) = match rule {
            Rule::AdamW { .. } if has_master => {
                (2, device.load_embedded::<optimize::AdamW<true>>()?)
            }
            Rule::AdamW { .. } => (2, device.load_embedded::<optimize::AdamW<false>>()?),
            Rule::Sgd { momentum: 0.0, .. } if !has_master => {
                (0, device.load_embedded::<optimize::Sgd<false>>()?)
            }
            Rule::Sgd { momentum, .. } => {
                (usize::from(momentum > 0.0), device.load_embedded::<optimize::Sgd<true>>()?)
            }
        };
        let array =
            |is_needed: bool| is_needed.then(|| queue.zeros(parameters.bucket_len)).transpose();
        Ok(Self {
            extent,
            rule,
            groups: 1 + settings.groups.len(),
            moments: [array(moments > 0)?, array(moments > 1)?],
            master: array(has_master)?,
            steps: queue.zeros(1 + tensors)?,
            settings: queue.upload(&rows)?,
            coefficients: queue.zeros(tensors)?,
            advance: device.load_embedded::<optimize::Advance>()?,
            kernel,
            parameters,
        })
    }

    /// Checks a step's operands, and launches nothing.
    pub fn check(&self, gradients: Gradients<'_>, rate: Scalar<'_>) -> Result<()> {
        rate.add_as_rate(&mut gradients.begin(&self.parameters)?.0, self.groups).map(drop)
    }

    pub fn step(&mut self, gradients: Gradients<'_>, rate: Scalar<'_>) -> Result<()> {
        let (mut call, Operands { gradients, copy, factors, skips }) =
            gradients.begin(&self.parameters)?;
        let (rate, has_group_rates) = rate.add_as_rate(&mut call, self.groups)?;
        let (betas, corrected, epsilon, is_nesterov) = match self.rule {
            Rule::Sgd { momentum, is_nesterov } => ([momentum, 0.0], [0.0; 2], 0.0, is_nesterov),
            Rule::AdamW { betas, epsilon } => (betas, betas, epsilon as f32, false),
        };
        let advance = AdvanceArgs {
            steps: call.scratch(&self.steps),
            settings: call.scratch(&self.settings),
            coefficients: call.scratch(&self.coefficients),
            factors,
            rate,
            statuses: call.statuses()?,
            skips,
            betas: corrected,
            tensors: self.extent.lens.len() as u32,
            has_group_rates: has_group_rates.into(),
            decouples_decay: matches!(self.rule, Rule::AdamW { .. }).into(),
        };
        let mut array = |array: &Option<_>| {
            array.as_ref().map_or(Global::new(0), |array| call.scratch::<f32, _>(array))
        };
        let args = Args {
            parameters: self.parameters.tiles(),
            gradients,
            copy,
            owners: self.parameters.owners_from(0),
            coefficients: advance.coefficients,
            master: array(&self.master),
            moments: self.moments.each_ref().map(array),
            betas: betas.map(|beta| beta as f32),
            gains: betas.map(|beta| (1.0 - beta) as f32),
            epsilon,
            is_nesterov: is_nesterov.into(),
        };
        // SAFETY: the call holds all of it, the lengths agree, and the kernel is the one for this state.
        unsafe {
            call.launch(&self.advance, Shape::new(1, BLOCK).shared_bytes(SHARED_BYTES), &advance)?;
            call.launch(&self.kernel, Shape::new(args.parameters.count, BLOCK), &args)
        }
    }

    pub fn steps(&self) -> Result<u64> {
        Ok(self.steps.slice(..1)?.to_vec()?[0])
    }

    /// The device memory of the moments and the master copy.
    pub fn state_bytes(&self) -> usize {
        self.moments.iter().chain([&self.master]).flatten().map(|array| 4 * array.len()).sum()
    }

    pub fn save(&self) -> Result<Vec<u8>> {
        let ([first, second], master) =
            (self.moments.each_ref().map(Option::as_ref), self.master.as_ref());
        match self.rule {
            Rule::Sgd { .. } => SGD.save(&self.extent, &self.steps.to_vec()?, &[first, master]),
            Rule::AdamW { .. } => {
                ADAMW.save(&self.extent, &self.steps.to_vec()?, &[first, second, master])
            }
        }
    }

    /// Takes this rank's own file, or those of all ranks of any world.
    pub fn restore(&mut self, saved: &[&[u8]]) -> Result<()> {
        let ([first, second], master) = (&mut self.moments, &mut self.master);
        let (format, arrays) = match self.rule {
            Rule::Sgd { .. } => (SGD, vec![first, master]),
            Rule::AdamW { .. } => (ADAMW, vec![first, second, master]),
        };
        let files = format.parse_all(saved, &self.extent.lens, self.steps.len())?;
        state::expect_shards(&files, &self.extent)?;
        for (number, array) in arrays.into_iter().enumerate() {
            if let Some(array) = array {
                array.write(&self.extent.gather(&files, number))?;
            }
        }
        self.steps.write(&files[0].steps)
    }
}

impl Rule {
    fn check(self) -> Result<()> {
        let below_one = |argument, value: f64| match (0.0..1.0).contains(&value) {
            true => Ok(()),
            false => Err(Error::invalid(argument, value, "from 0 to below 1")),
        };
        match self {
            Self::Sgd { momentum: 0.0, is_nesterov: true } => {
                Err(Error::invalid("momentum", 0, "above 0 for Nesterov's form"))
            }
            Self::Sgd { momentum, .. } => below_one("momentum", momentum),
            // With 0, a gradient of 0 would give NaN.
            Self::AdamW { epsilon, .. }
                if !(f32::from_bits(1)..=f32::MAX).contains(&(epsilon as f32)) =>
            {
                Err(Error::invalid(
                    "epsilon",
                    format!("{epsilon:e}"),
                    "finite and above 0 as an f32",
                ))
            }
            Self::AdamW { betas, .. } => {
                betas.into_iter().try_for_each(|beta| below_one("betas", beta))
            }
        }
    }
}

/// The methods of a public optimizer that show its state. Its field `optimizer` has that.
macro_rules! state_methods {
    () => {
        /// Waits for the queue, then gives the number of steps that were not skipped.
        pub fn steps(&self) -> crate::Result<u64> {
            self.optimizer.steps()
        }

        /// The device memory of this rank's moments and master weights.
        pub fn state_bytes(&self) -> usize {
            self.optimizer.state_bytes()
        }

        /// Waits for the queue, then gives this rank's moments, master weights and counts of steps as a
        /// safetensors file. The parameters and the settings are not part of it.
        pub fn save(&self) -> crate::Result<Vec<u8>> {
            self.optimizer.save()
        }

        /// Waits for the queue, then takes on what [`save`](Self::save) gave for tensors of the same
        /// lengths, whatever their types and offsets were. The file has the whole state, or else is this
        /// same shard. [`Error::BadState`](crate::Error::BadState) changes nothing.
        pub fn restore(&mut self, saved: &[u8]) -> crate::Result<()> {
            self.optimizer.restore(&[saved])
        }

        /// [`restore`](Self::restore) from the shards of all ranks of any world, in any order.
        pub fn restore_all(&mut self, saved: &[impl AsRef<[u8]>]) -> crate::Result<()> {
            self.optimizer.restore(&Vec::from_iter(saved.iter().map(AsRef::as_ref)))
        }
    };
}

pub(super) use state_methods;
