//! Ranks with weights, gradients, a scaler and an optimizer each, driven by one thread.

use rankfold::train::{
    AdamW, AnyTensor, BucketPlan, Compression, GradientSync, LossScaler, Mixed, Sgd,
    ShardedOptimizer,
};
use rankfold::{Communicator, Queue, Result};
use rankfold_tests::data::{Float, Type};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::reference::{assert_same_bytes, convert};
use rankfold_tests::with_type;

use super::model::{Batches, Case, FIRST_SCALE, GROWTH_INTERVAL, RATE, RULE};
use crate::train::gradient_sync::rig::Group;

/// A guarded tensor of any type, with its values as `f32`.
pub trait Tensor {
    fn set(&mut self, values: &[f32]);
    fn get(&self) -> Vec<f32>;
    fn any(&mut self) -> AnyTensor<'_>;
}

pub enum Engine {
    AdamW(GradientSync, AdamW),
    Sgd(GradientSync, Sgd),
    Sharded(Box<ShardedOptimizer>),
}

/// Evaluates `$body` with `$part` as whichever part of an engine has the exchange, or the optimizer's state.
macro_rules! with_part {
    (exchange $part:ident of $engine:expr => $body:expr) => {
        match $engine {
            Engine::AdamW($part, _) | Engine::Sgd($part, _) => $body,
            Engine::Sharded($part) => $body,
        }
    };
    (state $part:ident of $engine:expr => $body:expr) => {
        match $engine {
            Engine::AdamW(_, $part) => $body,
            Engine::Sgd(_, $part) => $body,
            Engine::Sharded($part) => $body,
        }
    };
}

pub(super) use with_part;

pub struct Rank {
    pub weights: Vec<Box<dyn Tensor>>,
    gradients: Vec<Box<dyn Tensor>>,
    plan: BucketPlan<Mixed>,
    pub scaler: LossScaler,
    pub engine: Engine,
    pub max_norm: f32,
}

pub struct Rig {
    pub ranks: Vec<Rank>,
    pub group: Group,
}

impl<T: Float> Tensor for Guarded<T> {
    fn set(&mut self, values: &[f32]) {
        self.write(&convert(values));
    }

    fn get(&self) -> Vec<f32> {
        convert(&self.read())
    }

    fn any(&mut self) -> AnyTensor<'_> {
        self.view_mut().into()
    }
}

impl Rank {
    fn new(comm: &Communicator, queue: &Queue, case: &Case) -> Self {
        let tensors = |dtype: fn(&(usize, Type, Type)) -> Type| {
            let tensor = |(number, tensor): (usize, &(usize, Type, Type))| -> Box<dyn Tensor> {
                with_type!(dtype(tensor), T => Box::new(Guarded::<T>::at(queue, tensor.0, (number + comm.rank()) % 3)))
            };
            let mut tensors = Vec::from_iter(case.tensors.iter().enumerate().map(tensor));
            let plan =
                BucketPlan::mixed(queue, tensors.iter_mut().map(|tensor| tensor.any())).unwrap();
            (tensors, plan)
        };
        let ((mut weights, parameters), (gradients, plan)) =
            (tensors(|each| each.1), tensors(|each| each.2));
        weights
            .iter_mut()
            .zip(case.first_weights())
            .for_each(|(tensor, values)| tensor.set(&values));
        let scaler = LossScaler::builder()
            .initial_scale(FIRST_SCALE)
            .growth_interval(GROWTH_INTERVAL)
            .build(queue)
            .unwrap();
        let settings = GradientSync::builder()
            .bucket_bytes(case.bucket_bytes)
            .accumulation(true)
            .loss_scaler(&scaler);
        let settings =
            settings.compression(case.wire.map_or(Compression::None, Compression::Narrow));
        let sgd = Sgd::builder()
            .weight_decay(RULE.decay.into())
            .momentum(RULE.momentum.into())
            .nesterov(RULE.is_nesterov);
        let sync = || settings.build(comm, &plan).unwrap();
        let engine = match (case.is_sharded, case.is_adamw) {
            (true, true) => Engine::Sharded(
                settings.build_sharded(comm, &parameters, &plan, AdamW::builder()).unwrap().into(),
            ),
            (true, false) => Engine::Sharded(
                settings.build_sharded(comm, &parameters, &plan, sgd).unwrap().into(),
            ),
            (false, true) => Engine::AdamW(sync(), AdamW::builder().build(&parameters).unwrap()),
            (false, false) => Engine::Sgd(sync(), sgd.build(&parameters).unwrap()),
        };
        Self { weights, gradients, plan, scaler, engine, max_norm: f32::INFINITY }
    }

    /// The memory of a tensor that is unused holds NaN.
    pub fn write(&mut self, batch: &[Option<Vec<f32>>]) {
        for (tensor, values) in self.gradients.iter_mut().zip(batch) {
            tensor.set(&values.clone().unwrap_or_else(|| vec![f32::NAN; tensor.get().len()]));
        }
    }

    /// Accumulates all but the last, and leaves that in the gradients. It returns the tensors that the last has used.
    pub fn load(&mut self, batches: &Batches) -> Vec<usize> {
        for (number, batch) in batches.iter().enumerate() {
            self.write(batch);
            for tensor in (0..batch.len()).filter(|&tensor| batch[tensor].is_none()) {
                with_part!(exchange sync of &mut self.engine => sync.unused(tensor)).unwrap();
            }
            if number + 1 < batches.len() {
                self.accumulate().unwrap();
            }
        }
        (0..self.gradients.len())
            .filter(|&tensor| batches[batches.len() - 1][tensor].is_some())
            .collect()
    }

    pub fn accumulate(&mut self) -> Result<()> {
        with_part!(exchange sync of &mut self.engine => sync.accumulate())
    }

    pub fn ready(&mut self, comm: &mut Communicator, tensors: &[usize]) {
        for &tensor in tensors {
            with_part!(exchange sync of &mut self.engine => sync.ready(comm, tensor)).unwrap();
        }
    }

    pub fn abandon(&mut self, comm: &mut Communicator) -> Result<()> {
        with_part!(exchange sync of &mut self.engine => sync.abandon(comm))
    }

    pub fn finish(&mut self, comm: &mut Communicator) -> Result<()> {
        let Self { plan, scaler, max_norm, .. } = self;
        match &mut self.engine {
            Engine::AdamW(sync, adamw) => {
                sync.finish(comm).and_then(|()| adamw.step(scaler.unscale(plan, *max_norm)?, RATE))
            }
            Engine::Sgd(sync, sgd) => {
                sync.finish(comm).and_then(|()| sgd.step(scaler.unscale(plan, *max_norm)?, RATE))
            }
            Engine::Sharded(sharded) => sharded.step(comm, RATE, *max_norm),
        }?;
        scaler.update()
    }

    pub fn save(&self) -> Vec<u8> {
        with_part!(state optimizer of &self.engine => optimizer.save()).unwrap()
    }

    /// Back to back.
    pub fn read(&self) -> Vec<f32> {
        self.weights.iter().flat_map(|tensor| tensor.get()).collect()
    }
}

impl Rig {
    pub fn new(group: Group, case: &Case) -> Self {
        let ranks = group
            .comms
            .iter()
            .zip(&group.queues)
            .map(|(comm, queue)| Rank::new(comm, queue, case))
            .collect();
        Self { ranks, group }
    }

    /// Each rank says that some of its tensors are ready, in an order that follows from the `seed`.
    pub fn step(&mut self, batches: &[Batches], seed: u64) {
        let (mut rng, mut used) = (fastrand::Rng::with_seed(seed), self.load(batches));
        for ((rank, comm), used) in self.ranks.iter_mut().zip(&mut self.group.comms).zip(&mut used)
        {
            rng.shuffle(used);
            rank.ready(comm, &used[..rng.usize(..=used.len())]);
            rank.finish(comm).unwrap();
        }
    }

    pub fn load(&mut self, batches: &[Batches]) -> Vec<Vec<usize>> {
        self.ranks.iter_mut().zip(batches).map(|(rank, batches)| rank.load(batches)).collect()
    }

    /// The weights and the scale, which have the same bits on every rank.
    #[track_caller]
    pub fn read(&self) -> (Vec<f32>, f32) {
        let all = Vec::from_iter(
            self.ranks.iter().map(|rank| (rank.read(), rank.scaler.scale().to_vec().unwrap()[0])),
        );
        for (weights, scale) in &all {
            assert_same_bytes(weights, &all[0].0, "the ranks' weights");
            assert_eq!(*scale, all[0].1);
        }
        all[0].clone()
    }

    /// All that a step can change, of each rank.
    pub fn snapshot(&self) -> Vec<(Vec<f32>, Vec<u8>, Vec<u8>)> {
        self.ranks
            .iter()
            .map(|rank| (rank.read(), rank.save(), rank.scaler.save().unwrap()))
            .collect()
    }
}
