//! The loss scaler, which keeps small `f16` gradients from rounding to zero.

use std::sync::Arc;

use rankfold_kernels::Global;
use rankfold_kernels::local::train;
use rankfold_kernels::local::train::scaler::{Unscale, UnscaleArgs, Update, UpdateArgs};

use super::call::Call;
use super::scalar::check_from_zero;
use super::state::{Extent, Format, Piece, bad_state};
use super::{BucketPlan, Gradients, debug_with_queue};
use crate::{Buffer, Error, Function, Queue, Result, Shape};

const FORMAT: Format = Format { kind: "scaler", arrays: &["scale"], needed: 1 };

/// PyTorch's `GradScaler`, on the device. Multiply the loss by its [`scale`](Self::scale) before the
/// backward pass. It halves that after a step whose gradients overflow, which the optimizer skips, and
/// doubles it after 2000 steps without one.
///
/// ```
/// use rankfold::train::{BucketPlan, LossScaler, Sgd};
/// use rankfold::{Device, Queue, f16};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let (mut weights, mut grads) = (queue.upload(&[f16::ONE])?, queue.upload(&[f16::from_f32(512.0)])?);
/// let mut gradients = BucketPlan::new(&queue, [&mut grads])?;
/// let mut sgd = Sgd::new(&BucketPlan::new(&queue, [&mut weights])?, 0.0)?;
/// let mut scaler = LossScaler::builder().initial_scale(1024.0).build(&queue)?;
///
/// sgd.step(scaler.unscale(&mut gradients, f32::INFINITY)?, 1.0)?;
/// scaler.update()?;
/// assert_eq!(weights.to_vec()?, [f16::from_f32(0.5)]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct LossScaler {
    queue: Queue,
    pub(super) scale: Arc<Scale>,
    settings: LossScalerBuilder,
    streak: Buffer<u64>,
    squares: Buffer<f64>,
    unscaler: Unscaler,
    update: Function<UpdateArgs>,
}

/// The settings of a [`LossScaler`]. The defaults are PyTorch's.
#[derive(Clone, Debug)]
#[must_use]
pub struct LossScalerBuilder {
    initial_scale: f32,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: u64,
}

/// What a scaler shares with the exchange of its gradients.
#[derive(Debug)]
pub(super) struct Scale {
    pub value: Buffer<f32>,
    /// What was found since the last update.
    outcome: Buffer<u32>,
}

/// From a sum of squares to the norm, and to the factor that unscales and clips.
pub(super) struct Unscaler {
    pub norm: Buffer<f32>,
    pub factor: Buffer<f32>,
    kernel: Function<UnscaleArgs>,
}

impl Default for LossScalerBuilder {
    fn default() -> Self {
        Self {
            initial_scale: 65536.0,
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
        }
    }
}

impl LossScalerBuilder {
    /// Finite, and 2^-126 or more. By default 65536.
    pub fn initial_scale(self, initial_scale: f32) -> Self {
        Self { initial_scale, ..self }
    }

    /// Finite, and 1 or more. By default 2.
    pub fn growth_factor(self, growth_factor: f64) -> Self {
        Self { growth_factor, ..self }
    }

    /// Above 0, and 1 at most. By default 0.5.
    pub fn backoff_factor(self, backoff_factor: f64) -> Self {
        Self { backoff_factor, ..self }
    }

    /// The steps without an overflow after which the scale grows: 1 or more. By default 2000.
    pub fn growth_interval(self, growth_interval: u64) -> Self {
        Self { growth_interval, ..self }
    }

    /// Makes the scaler, for gradients on `queue`.
    pub fn build(&self, queue: &Queue) -> Result<LossScaler> {
        let Self { initial_scale, growth_factor, backoff_factor, growth_interval } = *self;
        let refusals = [
            (
                !is_scale(initial_scale),
                "initial_scale",
                initial_scale.into(),
                "finite, and 2^-126 or more",
            ),
            (
                !(1.0..f64::INFINITY).contains(&growth_factor),
                "growth_factor",
                growth_factor,
                "finite, and 1 or more",
            ),
            (
                !(backoff_factor > 0.0 && backoff_factor <= 1.0),
                "backoff_factor",
                backoff_factor,
                "above 0, and 1 at most",
            ),
            (growth_interval == 0, "growth_interval", 0.0, "1 or more"),
        ];
        if let Some((_, argument, value, expected)) = refusals.into_iter().find(|refusal| refusal.0)
        {
            return Err(Error::invalid(argument, value, expected));
        }
        Ok(LossScaler {
            queue: queue.clone(),
            scale: Arc::new(Scale {
                value: queue.upload(&[initial_scale])?,
                outcome: queue.zeros(1)?,
            }),
            settings: self.clone(),
            streak: queue.zeros(1)?,
            squares: queue.zeros(1)?,
            unscaler: Unscaler::new(queue)?,
            update: queue.device().load_embedded::<Update>()?,
        })
    }
}

impl LossScaler {
    /// The default settings.
    pub fn builder() -> LossScalerBuilder {
        LossScalerBuilder::default()
    }

    /// Its one element is the scale.
    pub fn scale(&self) -> &Buffer<f32> {
        &self.scale.value
    }

    /// Its one element is the norm that [`unscale`](Self::unscale) last found, without the scale and
    /// before clipping.
    pub fn norm(&self) -> &Buffer<f32> {
        &self.unscaler.norm
    }

    /// Reads the gradients once, to find their norm and whether they have overflowed. An optimizer
    /// that takes the result divides them by the scale and clips them to `max_norm`, which may be
    /// infinite, or else skips its step. The tensors stay as they are.
    pub fn unscale<'a, T>(
        &'a mut self,
        gradients: &'a mut BucketPlan<T>,
        max_norm: f32,
    ) -> Result<Gradients<'a>> {
        check_from_zero("max_norm", max_norm)?;
        self.queue.expect_same("gradients", &gradients.list.queue)?;
        gradients.sum_squares(&mut self.squares, super::Update::Overwrite)?;
        self.unscaler.launch(&self.squares, Some(&self.scale), &gradients.skips, max_norm)?;
        Ok(Gradients::from(&*gradients).unscaled_by(&self.unscaler.factor))
    }

    /// Ends a step: changes the scale by what all calls of [`unscale`](Self::unscale), and all steps of a
    /// [`ShardedOptimizer`](super::ShardedOptimizer), have found since the last update. An exchange that
    /// failed or was abandoned does not count.
    pub fn update(&mut self) -> Result<()> {
        let LossScalerBuilder { growth_factor, backoff_factor, growth_interval, .. } =
            self.settings;
        let mut call = Call::on(&self.queue);
        let (scale, outcome) = (call.scratch(&self.scale.value), call.scratch(&self.scale.outcome));
        let streak = call.scratch(&self.streak);
        let args =
            UpdateArgs { scale, outcome, streak, growth_factor, backoff_factor, growth_interval };
        // SAFETY: the call holds all of it.
        unsafe { call.launch(&self.update, Shape::new(1, 1), &args) }
    }

    /// Waits for the queue, then gives the scale and the steps since it changed, as a safetensors file.
    /// It is the same on every rank.
    pub fn save(&self) -> Result<Vec<u8>> {
        FORMAT.save(&extent(), &self.streak.to_vec()?, &[Some(self.scale())])
    }

    /// Waits for the queue, then takes on what [`save`](Self::save) gave. [`Error::BadState`] changes
    /// nothing.
    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        let files = FORMAT.parse_all(&[saved], &[1], 1)?;
        let scale = extent().gather(&files, 0);
        if !is_scale(scale[0]) {
            return Err(bad_state(format!("its scale is {}", scale[0])));
        }
        self.scale.value.write_shared(&scale)?;
        self.scale.outcome.write_shared(&[0])?;
        self.streak.write(&files[0].steps)
    }
}

debug_with_queue!(LossScaler, queue);

impl Unscaler {
    pub fn new(queue: &Queue) -> Result<Self> {
        queue.watched_statuses()?;
        Ok(Self {
            norm: queue.zeros(1)?,
            factor: queue.zeros(1)?,
            kernel: queue.device().load_embedded::<Unscale>()?,
        })
    }

    /// `limit` is 0 or more. The scale and the skips are on this queue, and the queue of `squares` is
    /// this one or follows it afterwards.
    pub fn launch(
        &self,
        squares: &Buffer<f64>,
        scale: Option<&Scale>,
        skips: &Buffer<u32>,
        limit: f32,
    ) -> Result<()> {
        let mut call = Call::on(self.norm.queue());
        let args = UnscaleArgs {
            squares: call.scratch(squares),
            scale: Scale::as_scalar(scale, &mut call),
            outcome: scale.map_or(Global::new(0), |scale| call.scratch(&scale.outcome)),
            norm: call.scratch(&self.norm),
            factor: call.scratch(&self.factor),
            statuses: call.statuses()?,
            skips: call.skips(skips),
            limit: limit.abs(),
        };
        // SAFETY: the call holds all of it.
        unsafe { call.launch(&self.kernel, Shape::new(1, 1), &args) }
    }
}

impl Scale {
    /// 1 if there is none.
    pub fn as_scalar(scale: Option<&Self>, call: &mut Call<'_>) -> train::Scalar {
        let address = scale.map_or(Global::new(0), |scale| call.scratch(&scale.value));
        train::Scalar { address, ..train::Scalar::ONE }
    }
}

fn is_scale(value: f32) -> bool {
    (f32::MIN_POSITIVE..=f32::MAX).contains(&value)
}

/// As of a model with one element.
fn extent() -> Extent {
    Extent {
        lens: vec![1],
        rank: 0,
        world: 1,
        pieces: vec![Piece { start: 0, place: 0..1 }],
        array_len: 1,
    }
}
