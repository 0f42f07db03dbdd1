//! What the ranks are given, and plain loops that say what SGD with a loss scaler makes of it.

use rankfold::{Op, Wire};
use rankfold_tests::data::{Float, Type, normal};
use rankfold_tests::reference::train::Sgd;
use rankfold_tests::reference::{all_reduce, convert};
use rankfold_tests::with_type;

pub const RATE: f32 = 0.125;
pub const RULE: Sgd = Sgd { decay: 0.25, momentum: 0.5, is_nesterov: true };
pub const FIRST_SCALE: f32 = 4.0;
pub const GROWTH_INTERVAL: u64 = 2;

/// What all ranks agree on.
#[derive(Clone, Debug)]
pub struct Case {
    /// Each one's length, and the types of its weights and of its gradients.
    pub tensors: Vec<(usize, Type, Type)>,
    pub bucket_bytes: usize,
    pub wire: Option<Wire>,
    /// Or else SGD with [`RULE`].
    pub is_adamw: bool,
    pub is_sharded: bool,
}

/// One rank's micro-batches in a step. Each has a gradient for some tensors.
pub type Batches = Vec<Vec<Option<Vec<f32>>>>;

pub struct Model {
    case: Case,
    masters: Vec<Vec<f32>>,
    buffers: Vec<Vec<f32>>,
    pub scale: f32,
    streak: u64,
}

impl Case {
    /// Of several buckets, with both types that a model usually has.
    pub fn small(is_sharded: bool) -> Self {
        let tensors = [(70, Type::Bf16), (9, Type::F32), (0, Type::Bf16), (41, Type::Bf16)];
        let tensors = tensors.map(|(len, dtype)| (len, dtype, dtype)).into();
        Self { tensors, bucket_bytes: 160, wire: None, is_adamw: true, is_sharded }
    }

    pub fn first_weights(&self) -> Vec<Vec<f32>> {
        let rng = &mut fastrand::Rng::with_seed(7);
        self.tensors.iter().map(|&(len, dtype, _)| rounded(dtype, &normal(rng, len, 1.0))).collect()
    }

    /// One to three micro-batches for each rank. Some tensors are unused in some, or in all.
    pub fn draw(&self, rng: &mut fastrand::Rng, world: usize) -> Vec<Batches> {
        let chances =
            Vec::from_iter(self.tensors.iter().map(|_| [0.0, 0.4, 1.0, 1.0][rng.usize(..4)]));
        let batch = |rng: &mut fastrand::Rng| {
            let gradient = |(&(len, _, dtype), &chance)| {
                (rng.f32() < chance).then(|| rounded(dtype, &normal(rng, len, 3.0)))
            };
            self.tensors.iter().zip(&chances).map(gradient).collect()
        };
        (0..world).map(|_| (0..rng.usize(1..=3)).map(|_| batch(rng)).collect()).collect()
    }

    /// One micro-batch with every gradient for each rank.
    pub fn draw_plain(&self, seed: u64, world: usize) -> Vec<Batches> {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut batch = || {
            self.tensors
                .iter()
                .map(|&(len, _, dtype)| Some(rounded(dtype, &normal(rng, len, 3.0))))
                .collect()
        };
        (0..world).map(|_| vec![batch()]).collect()
    }

    fn travels_as(&self) -> Type {
        match (self.wire, self.tensors.first()) {
            (Some(Wire::F16), _) => Type::F16,
            (Some(_), _) => Type::Bf16,
            (None, Some(first)) if self.tensors.iter().all(|tensor| tensor.2 == first.2) => first.2,
            _ => Type::F32,
        }
    }
}

impl Model {
    pub fn new(case: &Case) -> Self {
        let buffers = case.tensors.iter().map(|tensor| vec![0.0; tensor.0]).collect();
        Self {
            case: case.clone(),
            masters: case.first_weights(),
            buffers,
            scale: FIRST_SCALE,
            streak: 0,
        }
    }

    /// Back to back.
    pub fn weights(&self) -> Vec<f32> {
        self.masters
            .iter()
            .zip(&self.case.tensors)
            .flat_map(|(master, tensor)| rounded(tensor.1, master))
            .collect()
    }

    pub fn step(&mut self, ranks: &[Batches]) {
        let averages =
            Vec::from_iter((0..self.masters.len()).map(|tensor| self.average(ranks, tensor)));
        if averages.iter().flatten().flatten().any(|value| !value.is_finite()) {
            (self.scale, self.streak) = (self.scale / 2.0, 0);
            return;
        }
        for (tensor, average) in averages.iter().enumerate() {
            if let Some(average) = average {
                RULE.step(
                    &mut self.masters[tensor],
                    &mut self.buffers[tensor],
                    average,
                    1.0 / self.scale,
                    RATE,
                );
            }
        }
        self.streak += 1;
        if self.streak == GROWTH_INTERVAL {
            (self.scale, self.streak) = (self.scale * 2.0, 0);
        }
    }

    /// None if no rank has used the tensor.
    fn average(&self, ranks: &[Batches], tensor: usize) -> Option<Vec<f32>> {
        ranks.iter().flatten().find(|batch| batch[tensor].is_some())?;
        let (len, _, dtype) = self.case.tensors[tensor];
        let sum = |batches: &Batches| {
            let gradients =
                batches.iter().map(|batch| batch[tensor].clone().unwrap_or(vec![0.0; len]));
            gradients
                .reduce(|sums, next| sums.iter().zip(next).map(|(a, b)| a + b).collect())
                .unwrap()
        };
        let average = with_type!(self.case.travels_as(), T => {
            convert(&all_reduce::<T>(Op::Average.into(), &Vec::from_iter(ranks.iter().map(|batches| convert(&sum(batches))))))
        });
        Some(rounded(dtype, &average))
    }
}

fn rounded(dtype: Type, values: &[f32]) -> Vec<f32> {
    with_type!(dtype, T => values.iter().map(|&value| T::narrow(value).widen()).collect())
}
