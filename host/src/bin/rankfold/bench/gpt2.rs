//! Timing the operations on lists of tensors, with the 148 of GPT-2 small.

use anyhow::Result;

use super::single::{Bench, Case, count_wrong, normal};
use rankfold::train::{AdamW, BucketPlan, Elementwise, Gradients, Sgd, Update};
use rankfold::{Buffer, Queue, f16};

const WIDTH: usize = 768;
/// Each tensor's length, over the width.
const EMBEDDINGS: [usize; 2] = [50_257, 1024];
const LAYER: [usize; 12] = [1, 1, 2304, 3, 768, 1, 1, 1, 3072, 4, 3072, 1];
pub(super) const LEN: usize = 124_439_808;

/// The tensors repeat this many values.
pub(super) const PERIOD: usize = (1 << 20) + 7;
pub(super) const RATE: f32 = 1e-4;

struct Tensors {
    buffers: Vec<Buffer<f32>>,
    plan: BucketPlan<f32>,
}

struct Model {
    parameters: Tensors,
    gradients: Tensors,
    /// All that the gradients start as. The parameters start as the same.
    start: Buffer<f32>,
    ops: Elementwise,
    squares: Buffer<f64>,
    norm: Buffer<f32>,
    factor: Buffer<f32>,
}

pub(super) fn measure(bench: &mut Bench<'_>) -> Result<()> {
    let (period, queue) = (normal(PERIOD), bench.queue.clone());
    let values = || period.iter().copied().cycle().take(LEN);
    let model = &mut Model {
        parameters: Tensors::new(bench, "parameters")?,
        gradients: Tensors::new(bench, "gradients")?,
        start: queue.upload(&period.repeat(LEN.div_ceil(PERIOD))[..LEN])?,
        ops: Elementwise::new(&queue)?,
        squares: queue.zeros(1)?,
        norm: queue.zeros(1)?,
        factor: queue.zeros(1)?,
    };
    bench.measure(
        case("unpack_f32", 8),
        model,
        |model, _| model.gradients.plan.unpack(&model.start),
        |model| model.gradients.count_wrong(&period, |y, x| y == x),
    )?;
    bench.measure(
        case("pack_f32", 8),
        &mut queue.zeros::<f32>(LEN)?,
        |bucket, _| model.gradients.plan.pack(bucket),
        |bucket| Ok(count_wrong(bucket.to_vec()?, values(), |y, x| y == x)),
    )?;
    bench.measure(
        case("pack_f32_to_f16", 6),
        &mut queue.zeros::<f16>(LEN)?,
        |bucket, _| model.gradients.plan.pack(bucket),
        |bucket| Ok(count_wrong(bucket.to_vec()?, values(), |y, x| y == f16::from_f32(x))),
    )?;

    let norm = values().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
    bench.measure(
        case("grad_norm", 4),
        model,
        |model, _| model.find_factor(),
        |model| Ok((!is_near(model.norm.to_vec()?[0], norm, 0.0)).into()),
    )?;
    // Scaling has no shortcut for a factor of 1, so every call writes the gradients.
    bench.measure(
        case("clip_grad_norm", 12),
        model,
        |model, _| {
            model.find_factor()?;
            model.gradients.plan.scale(&model.factor)
        },
        |model| model.gradients.count_wrong(&period, |y, x| is_near(y, x / norm, 0.0)),
    )?;

    model.restart()?;
    let mut sgd = Sgd::new(&model.parameters.plan, 0.0)?;
    bench.measure(
        case("sgd", 12),
        model,
        |model, _| sgd.step(&model.gradients.plan, RATE),
        |model| model.parameters.count_wrong(&period, |p, x| is_near(p, x - RATE * x, 0.0)),
    )?;
    for (op, bytes, factor) in [("adamw", 28, 1.0), ("clip_adamw", 32, 1.0 / norm)] {
        model.restart()?;
        let mut adamw = AdamW::builder().build(&model.parameters.plan)?;
        // In the first step, the corrected moments are the gradient and its square.
        let stepped = |x: f32| x * (1.0 - RATE * 0.01) - RATE * x / (x.abs() + 1e-8 / factor);
        bench.measure(
            case(op, bytes),
            model,
            |model, _| {
                if op == "adamw" {
                    return adamw.step(&model.gradients.plan, RATE);
                }
                model.find_factor()?;
                adamw.step(Gradients::from(&model.gradients.plan).clipped(&model.factor), RATE)
            },
            |model| model.parameters.count_wrong(&period, |p, x| is_near(p, stepped(x), RATE)),
        )?;
    }
    Ok(())
}

impl Tensors {
    fn new(bench: &mut Bench<'_>, name: &str) -> Result<Self> {
        let buffers = lens().map(|len| bench.queue.zeros(len));
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let plan = |queue: &Queue| BucketPlan::new(queue, &mut buffers);
        Ok(Self { plan: bench.with_scratch(&format!("plan_of_{name}"), LEN, plan)?, buffers })
    }

    /// `is_right` gets an element, and what it started as.
    fn count_wrong(&self, period: &[f32], is_right: impl Fn(f32, f32) -> bool) -> Result<usize> {
        let mut started = period.iter().copied().cycle();
        let of_tensor =
            |buffer: &Buffer<f32>| Ok(count_wrong(buffer.to_vec()?, &mut started, &is_right));
        self.buffers.iter().map(of_tensor).sum()
    }
}

impl Model {
    fn find_factor(&mut self) -> rankfold::Result<()> {
        self.gradients.plan.sum_squares(&mut self.squares, Update::Overwrite)?;
        self.ops.clip_factor(&self.squares, 1.0, &mut self.norm, &mut self.factor)
    }

    fn restart(&mut self) -> rankfold::Result<()> {
        self.parameters.plan.unpack(&self.start)?;
        self.gradients.plan.unpack(&self.start)
    }
}

/// Those of the tensors.
pub(super) fn lens() -> impl Iterator<Item = usize> {
    [&EMBEDDINGS[..], &LAYER.repeat(12), &[1, 1]].concat().into_iter().map(|rows| rows * WIDTH)
}

pub(super) fn case(op: &str, bytes_each: usize) -> Case<'_> {
    Case { op, len: LEN, bytes: bytes_each * LEN, calls: 8 }
}

/// Within a few roundings of `expected`, and of a `term` that went into it.
fn is_near(actual: f32, expected: f32, term: f32) -> bool {
    (actual - expected).abs() <= 4.0 * f32::EPSILON * (expected.abs() + 2.0 * term)
}
