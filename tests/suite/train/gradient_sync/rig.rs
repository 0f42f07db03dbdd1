//! Ranks with gradients and a synchronisation each, held to the model.

use rankfold::train::{BucketPlan, GradientSync};
use rankfold::{Communicator, CommunicatorBuilder, Queue};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::data::{Float, normal};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::reference::{assert_all_ranks, assert_same};

use super::model::{Case, Model};
use crate::train::bench::saved_array;

/// Whether a communicator runs on the gradients' queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queues {
    Same,
    Separate,
}

pub const QUEUES: [Queues; 2] = [Queues::Same, Queues::Separate];

/// The communicators, and the queue of each rank's gradients.
pub struct Group {
    pub comms: Vec<Communicator>,
    pub queues: Vec<Queue>,
}

/// One rank's gradients, most of them misaligned.
pub struct Rank<T> {
    pub tensors: Vec<Guarded<T>>,
    pub plan: BucketPlan<T>,
    pub sync: GradientSync,
}

pub struct Rig<T> {
    pub ranks: Vec<Rank<T>>,
    pub model: Model,
    /// The average of the gradients that were last loaded.
    pub expected: Vec<T>,
    rng: fastrand::Rng,
}

impl Group {
    pub fn new(backend: Backend, world: usize, queues: Queues) -> Self {
        Self::with(builder(), backend, world, queues)
    }

    pub fn with(builder: CommunicatorBuilder, backend: Backend, world: usize, how: Queues) -> Self {
        // The seeds of the largest emulated GPUs. On the smallest, one block of a codec takes all
        // the room, and so cannot start beside a rank that waits for it.
        let backend = match backend {
            Backend::Emulator(seed, schedule) => {
                Backend::Emulator(seed - seed % 12 + seed % 4, schedule)
            }
            _ => backend,
        };
        let comms = builder.for_devices(&backend.devices(world)).unwrap();
        let queue = |comm: &Communicator| match how {
            Queues::Same => comm.queue().clone(),
            Queues::Separate => Queue::new(comm.queue().device()).unwrap(),
        };
        Self { queues: comms.iter().map(queue).collect(), comms }
    }
}

impl<T: Float> Rank<T> {
    fn new(comm: &Communicator, queue: &Queue, case: &Case) -> Self {
        let tensor = |(number, &len)| Guarded::at(queue, len, (3 * number + comm.rank()) % 4);
        let mut tensors: Vec<_> = case.lens.iter().enumerate().map(tensor).collect();
        let plan = BucketPlan::new(queue, tensors.iter_mut().map(Guarded::view_mut)).unwrap();
        let settings = GradientSync::builder().compression(case.form.0).error_feedback(case.form.1);
        let sync = settings.bucket_bytes(case.bucket_len * size_of::<T>()).build(comm, &plan);
        Self { tensors, plan, sync: sync.unwrap() }
    }

    /// Waits, and gives the tensors back to back.
    pub fn read(&self) -> Vec<T> {
        self.tensors.iter().flat_map(Guarded::read).collect()
    }

    pub fn residual(&self) -> Vec<f32> {
        saved_array(&self.sync.save().unwrap(), "residual").unwrap()
    }
}

impl<T: Float> Rig<T> {
    /// No collective may be pending.
    pub fn new(group: &Group, case: &Case, seed: u64) -> Self {
        let ranks = group.comms.iter().zip(&group.queues);
        let ranks: Vec<_> = ranks.map(|(comm, queue)| Rank::new(comm, queue, case)).collect();
        assert_eq!(ranks[0].sync.buckets().collect::<Vec<_>>(), case.buckets(), "{case:?}");
        let model = Model::new(case, ranks.len());
        Self { ranks, model, expected: Vec::new(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Gradients for each rank, with a magnitude for each tensor, and some zeros.
    pub fn draw(&mut self) -> Vec<Vec<T>> {
        let mut tensor = |&len: &usize| {
            let deviation = [0.01, 1.0, 30.0][self.rng.usize(..3)];
            let mut values = normal(&mut self.rng, len, deviation);
            values.iter_mut().skip(3).step_by(11).for_each(|value| *value = T::narrow(0.0));
            values
        };
        let lens = &self.model.case.lens;
        self.ranks.iter().map(|_| lens.iter().flat_map(&mut tensor).collect()).collect()
    }

    /// Writes each rank's gradients, and takes the model one step on.
    pub fn load(&mut self, gradients: &[Vec<T>]) {
        for (rank, all) in self.ranks.iter_mut().zip(gradients) {
            for (number, tensor) in rank.tensors.iter_mut().enumerate() {
                tensor.write(&all[self.model.case.place(number..number + 1)]);
            }
        }
        self.expected = self.model.step(gradients);
    }

    pub fn refresh(&mut self) {
        let gradients = self.draw();
        self.load(&gradients);
    }

    pub fn finish(&mut self, group: &mut Group) {
        for (rank, comm) in self.ranks.iter_mut().zip(&mut group.comms) {
            rank.sync.finish(comm).unwrap();
        }
    }

    /// Waits, and asserts that the averages and the residuals have the model's bits.
    #[track_caller]
    pub fn check(&self) {
        let what = format!("{:?} in {:?}", self.model.case, T::TYPE);
        let averages: Vec<_> = self.ranks.iter().map(Rank::read).collect();
        assert_all_ranks(&averages, &self.expected, &what);
        if self.model.case.form.1 {
            for (number, rank) in self.ranks.iter().enumerate() {
                let what = format!("{what}, the residual of rank {number}");
                assert_same(&rank.residual(), &self.model.residuals[number], &what);
            }
        }
    }

    /// One checked step on new gradients.
    #[track_caller]
    pub fn step(&mut self, group: &mut Group) {
        self.refresh();
        self.finish(group);
        self.check();
    }
}
