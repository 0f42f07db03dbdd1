//! A run of training: each rank's tensors and optimizer, its steps, and its checkpoints.

use std::time::Duration;

use rankfold::train::{
    AdamW, AnyTensor, BucketPlan, Elementwise, GradientSync, Gradients, Mixed, ParameterGroup,
    ShardedOptimizer, Update,
};
use rankfold::{Buffer, Communicator, Device, Queue, Result, bf16};

use super::model::{self, CONTEXT, SHAPES, Tensors};

/// The samples of a step, on all ranks together. Each is a micro-batch.
const BATCH: usize = 8;
const LEARNING_RATE: f32 = 3e-3;
const MAX_NORM: f32 = 1.0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// For the matrices and their gradients. The norms' gains are always `f32`.
    pub is_bf16: bool,
    pub is_sharded: bool,
}

/// One thread drives all ranks.
pub struct Run {
    replicas: Vec<Replica>,
    step: u64,
}

#[derive(PartialEq)]
pub struct Checkpoint {
    pub step: u64,
    pub weights: Tensors,
    /// Each shard of the optimizer's state, or the whole.
    pub states: Vec<Vec<u8>>,
}

struct Replica {
    comm: Communicator,
    weights: Vec<Tensor>,
    gradients: Vec<Tensor>,
    optimizer: Optimizer,
}

enum Tensor {
    F32(Buffer<f32>),
    Bf16(Buffer<bf16>),
}

enum Optimizer {
    Whole(Box<Whole>),
    Sharded(Box<ShardedOptimizer>),
}

struct Whole {
    gradients: BucketPlan<Mixed>,
    sync: GradientSync,
    adamw: AdamW,
    ops: Elementwise,
    squares: Buffer<f64>,
    norm: Buffer<f32>,
    factor: Buffer<f32>,
}

impl Run {
    /// With a rank on each of `devices`, whose number divides the batch.
    pub fn new(devices: &[Device], settings: Settings) -> Result<Self> {
        let group =
            Communicator::builder().timeout(Duration::from_secs(30)).for_devices(devices)?;
        Ok(Self {
            replicas: group
                .into_iter()
                .map(|comm| Replica::new(comm, settings))
                .collect::<Result<_>>()?,
            step: 0,
        })
    }

    /// The checkpoint may be of any number of ranks, sharded or not.
    pub fn resume(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        for Replica { weights, optimizer, .. } in &mut self.replicas {
            write(weights, &checkpoint.weights)?;
            match optimizer {
                Optimizer::Whole(whole) => whole.adamw.restore_all(&checkpoint.states)?,
                Optimizer::Sharded(sharded) => sharded.restore_all(&checkpoint.states)?,
            }
        }
        self.step = checkpoint.step;
        Ok(())
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let mut states = Vec::new();
        for Replica { optimizer, comm, .. } in &self.replicas {
            match optimizer {
                Optimizer::Whole(whole) if comm.rank() == 0 => states.push(whole.adamw.save()?),
                Optimizer::Whole(_) => {}
                Optimizer::Sharded(sharded) => states.push(sharded.save()?),
            }
        }
        Ok(Checkpoint { step: self.step, weights: read(&self.replicas[0].weights)?, states })
    }

    /// Takes steps on samples of `text`, which follow from each step's number.
    pub fn train(&mut self, text: &[usize], steps: u64) -> Result<()> {
        for _ in 0..steps {
            self.step += 1;
            let (samples, each) = (samples(text, self.step, BATCH), BATCH / self.replicas.len());
            // Those wait for the device, which no rank may do while a peer waits for it.
            self.replicas
                .iter_mut()
                .zip(samples.chunks(each))
                .try_for_each(|(replica, own)| replica.backward(own))?;
            self.replicas.iter_mut().try_for_each(Replica::step)?;
        }
        Ok(())
    }

    /// On the same 64 samples of `text` each time.
    pub fn loss(&self, text: &[usize]) -> Result<f32> {
        let weights = read(&self.replicas[0].weights)?;
        Ok(samples(text, 0, 64)
            .iter()
            .map(|sample| model::loss_and_gradients(&weights, sample).0)
            .sum::<f32>()
            / 64.0)
    }
}

impl Replica {
    fn new(comm: Communicator, Settings { is_bf16, is_sharded }: Settings) -> Result<Self> {
        let queue = comm.queue();
        let (mut weights, parameters) = tensors(queue, is_bf16)?;
        let (gradients, plan) = tensors(queue, is_bf16)?;
        write(&mut weights, &model::first_weights())?;
        let gains = ParameterGroup::new((0..SHAPES.len()).filter(|&tensor| SHAPES[tensor].0 == 1));
        let adamw = AdamW::builder().weight_decay(0.1).group(gains.weight_decay(0.0));
        // The default size suits a real model.
        let sync = GradientSync::builder().accumulation(true).bucket_bytes(32 << 10);
        let optimizer = match is_sharded {
            true => Optimizer::Sharded(Box::new(sync.build_sharded(
                &comm,
                &parameters,
                &plan,
                adamw,
            )?)),
            false => Optimizer::Whole(Box::new(Whole {
                sync: sync.build(&comm, &plan)?,
                adamw: adamw.build(&parameters)?,
                gradients: plan,
                ops: Elementwise::new(queue)?,
                squares: queue.zeros(1)?,
                norm: queue.zeros(1)?,
                factor: queue.zeros(1)?,
            })),
        };
        Ok(Self { comm, weights, gradients, optimizer })
    }

    /// Accumulates the gradients of all samples but the last, and leaves those in the tensors.
    fn backward(&mut self, samples: &[&[usize]]) -> Result<()> {
        let weights = read(&self.weights)?;
        for (number, sample) in (1..).zip(samples) {
            let (_, mut gradients) = model::loss_and_gradients(&weights, sample);
            gradients.iter_mut().flatten().for_each(|value| *value /= samples.len() as f32);
            write(&mut self.gradients, &gradients)?;
            match &mut self.optimizer {
                _ if number == samples.len() => {}
                Optimizer::Whole(whole) => whole.sync.accumulate()?,
                Optimizer::Sharded(sharded) => sharded.accumulate()?,
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        match &mut self.optimizer {
            Optimizer::Sharded(sharded) => sharded.step(&mut self.comm, LEARNING_RATE, MAX_NORM),
            Optimizer::Whole(whole) => {
                let Whole { gradients, sync, adamw, ops, squares, norm, factor } = &mut **whole;
                sync.finish(&mut self.comm)?;
                gradients.sum_squares(&mut *squares, Update::Overwrite)?;
                ops.clip_factor(&*squares, MAX_NORM, norm, &mut *factor)?;
                adamw.step(Gradients::from(&*gradients).clipped(&*factor), LEARNING_RATE)
            }
        }
    }
}

fn samples(text: &[usize], seed: u64, count: usize) -> Vec<&[usize]> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| &text[rng.usize(..text.len() - CONTEXT)..][..=CONTEXT]).collect()
}

fn tensors(queue: &Queue, is_bf16: bool) -> Result<(Vec<Tensor>, BucketPlan<Mixed>)> {
    let zeros = |&(rows, columns): &(usize, usize)| match is_bf16 && rows > 1 {
        true => queue.zeros(rows * columns).map(Tensor::Bf16),
        false => queue.zeros(rows * columns).map(Tensor::F32),
    };
    let mut tensors = SHAPES.iter().map(zeros).collect::<Result<Vec<_>>>()?;
    let plan = BucketPlan::mixed(
        queue,
        tensors.iter_mut().map(|tensor| match tensor {
            Tensor::F32(buffer) => AnyTensor::from(buffer),
            Tensor::Bf16(buffer) => AnyTensor::from(buffer),
        }),
    )?;
    Ok((tensors, plan))
}

fn read(tensors: &[Tensor]) -> Result<Tensors> {
    let values = |tensor: &Tensor| match tensor {
        Tensor::F32(buffer) => buffer.to_vec(),
        Tensor::Bf16(buffer) => Ok(buffer.to_vec()?.into_iter().map(bf16::to_f32).collect()),
    };
    tensors.iter().map(values).collect()
}

fn write(tensors: &mut [Tensor], values: &[Vec<f32>]) -> Result<()> {
    tensors.iter_mut().zip(values).try_for_each(|(tensor, values)| match tensor {
        Tensor::F32(buffer) => buffer.write(values),
        Tensor::Bf16(buffer) => {
            buffer.write(&Vec::from_iter(values.iter().copied().map(bf16::from_f32)))
        }
    })
}
