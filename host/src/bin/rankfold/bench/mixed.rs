//! Training GPT-2 small's tensors in 16 bits: the time of a step, and the memory for each parameter.

use anyhow::Result;
use rankfold::internal::timing::used_bytes;
use rankfold::train::{AdamW, BucketPlan, GradientSync, LossScaler};
use rankfold::{Buffer, Communicator, Queue, bf16};

use super::gpt2::{LEN, PERIOD, RATE, case, lens};
use super::report::Report;
use super::single::{Bench, count_wrong, normal};

const SCALE: f32 = 1024.0;

/// Unscaling, the check for overflows, clipping and AdamW, from `bf16` gradients to `bf16` weights.
pub(super) fn measure_step(bench: &mut Bench<'_>) -> Result<()> {
    let (period, queue) = (
        Vec::from_iter(normal(PERIOD).into_iter().map(|value| bf16::from_f32(0.002 * value))),
        bench.queue.clone(),
    );
    let values = || period.iter().map(|value| value.to_f32()).cycle().take(LEN);
    let ((mut weights, mut parameters), (_, mut gradients)) = (zeros(&queue)?, zeros(&queue)?);
    let start = queue.upload(&period.repeat(LEN.div_ceil(PERIOD))[..LEN])?;
    parameters.unpack(&start)?;
    gradients.unpack(&start)?;
    gradients.scale(SCALE)?;
    let mut scaler = LossScaler::builder().initial_scale(SCALE).build(&queue)?;
    let mut adamw = AdamW::builder().build(&parameters)?;

    let norm = values().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
    // In the first step, the corrected moments are the gradient and its square.
    let stepped = |x: f32| x * (1.0 - RATE * 0.01) - RATE * x / (x.abs() + 1e-8 * norm);
    // One rounding to `bf16`, which is far less than the step for these small weights.
    let is_right = |weight: bf16, x| {
        (weight.to_f32() - stepped(x)).abs() <= stepped(x).abs() / 256.0 + 1e-5 * RATE
    };
    let step = |_: &mut _, _| {
        adamw.step(scaler.unscale(&mut gradients, 1.0)?, RATE)?;
        scaler.update()
    };
    // The gradient is read twice, the master and both moments are read and written, and the weight is written.
    bench.measure(case("mixed_step", 30), &mut weights, step, |weights| {
        let mut started = values();
        weights.iter().map(|tensor| Ok(count_wrong(tensor.to_vec()?, &mut started, is_right))).sum()
    })
}

/// What rank 0 allocates for AdamW and the exchange, beside its `bf16` weights and gradients.
pub(super) fn measure_memory(comm: &Communicator, report: &mut Report) -> Result<()> {
    let (queue, settings) = (comm.queue(), GradientSync::builder());
    let ((_, parameters), (_, gradients)) = (zeros(queue)?, zeros(queue)?);
    let before = used_bytes(queue)?;
    let mut figure = |name: &str| {
        report.host_figure(name, (used_bytes(queue)? - before) as f64 / LEN as f64, "B")
    };
    let whole = (AdamW::builder().build(&parameters)?, settings.build(comm, &gradients)?);
    figure("bytes_per_parameter")?;
    drop(whole);
    let _sharded = settings.build_sharded(comm, &parameters, &gradients, AdamW::builder())?;
    figure(&format!("bytes_per_parameter_sharded_{}", comm.world_size()))
}

fn zeros(queue: &Queue) -> rankfold::Result<(Vec<Buffer<bf16>>, BucketPlan<bf16>)> {
    let mut buffers = lens().map(|len| queue.zeros(len)).collect::<Result<Vec<_>, _>>()?;
    BucketPlan::new(queue, &mut buffers).map(|plan| (buffers, plan))
}
