//! Sync, norm, clip and AdamW together: in graphs, and with gradients that are not finite.

use rankfold::train::{AdamW, BucketPlan, Elementwise, Gradients, Update};
use rankfold::{Buffer, Communicator, Op, Queue, Result, Schedule, bf16};
use rankfold_tests::data::{Float, Type};
use rankfold_tests::reference::{assert_all_ranks, train};
use rankfold_tests::{on_both, with_type};

use super::model::{Case, WAYS, forms};
use super::rig::{Group, Queues, Rank, Rig};

const LIMIT: f32 = 0.5;
const RATE: f32 = 0.01;

/// What one rank has besides its gradients. The weights start as ones.
struct Learner {
    weights: Vec<Buffer<f32>>,
    adamw: AdamW,
    ops: Elementwise,
    squares: Buffer<f64>,
    norm: Buffer<f32>,
    factor: Buffer<f32>,
}

/// All ranks, and the same training in `f64`.
struct Training<T> {
    rig: Rig<T>,
    learners: Vec<Learner>,
    weights: Vec<f64>,
    adamw: train::AdamW,
}

impl Learner {
    fn new(queue: &Queue, lens: &[usize]) -> Result<Self> {
        let weights = lens.iter().map(|&len| queue.upload(&vec![1.0; len]));
        let mut weights = weights.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            adamw: AdamW::builder().build(&BucketPlan::new(queue, &mut weights)?)?,
            ops: Elementwise::new(queue)?,
            squares: queue.zeros(1)?,
            norm: queue.zeros(1)?,
            factor: queue.zeros(1)?,
            weights,
        })
    }

    fn enqueue<T: Float>(&mut self, rank: &mut Rank<T>, comm: &mut Communicator) -> Result<()> {
        (1..rank.tensors.len()).rev().try_for_each(|tensor| rank.sync.ready(comm, tensor))?;
        rank.sync.finish(comm)?;
        rank.plan.sum_squares(&mut self.squares, Update::Overwrite)?;
        self.ops.clip_factor(&self.squares, LIMIT, &mut self.norm, &mut self.factor)?;
        self.adamw.step(Gradients::from(&rank.plan).clipped(&self.factor), RATE)
    }

    fn weights(&self) -> Vec<f32> {
        self.weights.iter().flat_map(|tensor| tensor.to_vec().unwrap()).collect()
    }
}

impl<T: Float> Training<T> {
    fn new(group: &Group, case: &Case) -> Self {
        let learner = |queue| Learner::new(queue, &case.lens).unwrap();
        Self {
            rig: Rig::new(group, case, 0),
            learners: group.queues.iter().map(learner).collect(),
            weights: vec![1.0; case.len()],
            adamw: train::AdamW::new(case.len()),
        }
    }

    fn enqueue(&mut self, comm: &mut Communicator) -> Result<()> {
        self.learners[comm.rank()].enqueue(&mut self.rig.ranks[comm.rank()], comm)
    }

    /// Takes a plain step on the gradients that are loaded, and returns its norm.
    #[track_caller]
    fn step(&mut self, group: &mut Group) -> f32 {
        group.comms.iter_mut().for_each(|comm| self.enqueue(comm).unwrap());
        self.check()
    }

    /// Holds the step that was enqueued to the reference, and returns its norm.
    #[track_caller]
    fn check(&mut self) -> f32 {
        self.rig.check();
        let what = format!("{:?} in {:?}", self.rig.model.case, T::TYPE);
        let all = |read: fn(&Learner) -> Vec<f32>| {
            let mut each: Vec<_> = self.learners.iter().map(read).collect();
            assert_all_ranks(&each, &each[0], &what);
            each.remove(0)
        };
        let (norm, factor) = train::clip_factor(train::sum_squares(&self.rig.expected), LIMIT);
        let got = all(|each| [&each.norm, &each.factor].map(|one| one.to_vec().unwrap()[0]).into());
        // The norm is within one ulp, and the division rounds once on each side.
        let is_near = |got: f32, exact: f32| (got - exact).abs() <= 2.0 * f32::EPSILON * exact;
        let is_right = match norm.is_finite() {
            true => is_near(got[0], norm) && is_near(got[1], factor),
            false => !got[0].is_finite() && got[1].is_nan(),
        };
        assert!(is_right, "{what}: the norm and factor are {got:?}, not {norm} and {factor}");

        let gradients: Vec<_> = self.rig.expected.iter().map(|value| value.widen()).collect();
        self.adamw.step(&mut self.weights, &gradients, factor, RATE);
        // A step rounds a weight near 1 three times. Its stride is about the rate at most, and in
        // these few steps has under 100 roundings behind it.
        let bound = self.adamw.steps as f64 * f32::ROUNDOFF * (4.0 + 100.0 * f64::from(RATE));
        for (i, (got, exact)) in all(Learner::weights).into_iter().zip(&self.weights).enumerate() {
            assert!(
                (f64::from(got) - exact).abs() <= bound,
                "{what}: weight {i} is {got}, not {exact}"
            );
        }
        assert!(self.learners.iter().all(|each| each.adamw.steps().unwrap() == self.adamw.steps));
        got[0]
    }

    /// Each rank's weights and optimizer state.
    fn snapshot(&self) -> Vec<(Vec<f32>, Vec<u8>)> {
        self.learners.iter().map(|each| (each.weights(), each.adamw.save().unwrap())).collect()
    }
}

on_both! {
    fn a_captured_step_replays_among_plain_steps_and_collectives(backend) {
        for (seed, form) in (0..).zip(WAYS) {
            let schedule = [Schedule::Random, Schedule::Starve(0), Schedule::ReversedBlocks];
            let backend = backend.scheduled(5 * seed, schedule[seed as usize % 3]);
            let world = backend.sized(2, 3);
            let mut group = Group::new(backend, world, Queues::Separate);
            let mut training = Training::<bf16>::new(&group, &Case::small(form));
            let zeros = |comm: &Communicator| comm.queue().zeros::<f32>(9).unwrap();
            let mut others: Vec<_> = group.comms.iter().map(zeros).collect();
            let capture = |(queue, comm): (&Queue, _)| queue.capture(|| training.enqueue(comm)).unwrap();
            let graphs: Vec<_> = group.queues.iter().zip(&mut group.comms).map(capture).collect();

            // Each bit is a rank that answers the others' replays with plain calls.
            for (round, plain) in [0, 0b001, 0b111, 0].into_iter().enumerate() {
                training.rig.refresh();
                others.iter_mut().for_each(|other| other.write(&[round as f32 + 1.0; 9]).unwrap());
                for (rank, comm) in group.comms.iter_mut().enumerate() {
                    comm.all_reduce_in_place(&mut others[rank], Op::Sum).unwrap();
                    if plain >> rank & 1 == 1 { training.enqueue(comm) } else { graphs[rank].replay() }.unwrap();
                    comm.all_reduce_in_place(&mut others[rank], Op::Sum).unwrap();
                }
                training.check();
                for other in &others {
                    assert_eq!(other.to_vec().unwrap(), [((round + 1) * world * world) as f32; 9]);
                }
            }
        }
    }

    fn a_gradient_that_is_not_finite_makes_every_rank_skip_one_step(backend) {
        let mut group = Group::new(backend, backend.sized(2, 3), Queues::Separate);
        for (number, form) in forms().into_iter().enumerate() {
            // Top-k keeps 11 of these values.
            let case = Case { bucket_len: 200, ..Case::small(form) };
            let faults = [(f32::NAN, 107..108), (f32::INFINITY, 20..90), (f32::NEG_INFINITY, 0..1), (f32::NAN, 0..108)];
            let few = if WAYS.contains(&form) { 0..2 } else { number % 4..number % 4 + 1 };
            with_type!(Type::ALL[number % 3], T => {
                let mut training = Training::<T>::new(&group, &case);
                training.rig.refresh();
                assert!(training.step(&mut group).is_finite());
                let before = training.snapshot();
                for (fault, places) in faults[backend.sized(few, 0..4)].iter().cloned() {
                    let mut gradients = training.rig.draw();
                    gradients[number % group.comms.len()][places].fill(T::narrow(fault));
                    training.rig.load(&gradients);
                    assert!(!training.step(&mut group).is_finite(), "{form:?} hid {fault}");
                    assert!(training.snapshot() == before, "{form:?} did not skip {fault}");
                    for rank in training.rig.ranks.iter().filter(|_| form.1) {
                        assert!(rank.residual().iter().all(|&value| value == 0.0), "{form:?}");
                    }
                }
                training.rig.refresh();
                assert!(training.step(&mut group).is_finite(), "{form:?} did not recover");
                assert_eq!(training.adamw.steps, 2);
            });
        }
    }
}
