//! A step whose exchange fails changes nothing, and ranks whose gradients differ are told so.

use std::time::Duration;

use rankfold::train::{AdamW, BucketPlan, Compression, GradientSync, Gradients, Sgd};
use rankfold::{Buffer, Codec, Communicator, Error, Queue, Result};
use rankfold_tests::backend::builder;
use rankfold_tests::kernels::Staller;
use rankfold_tests::on_both;

use super::model::{Case, WAYS};
use super::rig::{Group, QUEUES, Rig};
use crate::bootstrap::processes::rig::assert_error;

/// Two sets of weights, with an optimizer for each.
struct Optimizers {
    weights: [Vec<Buffer<f32>>; 2],
    adamw: AdamW,
    sgd: Sgd,
}

impl Optimizers {
    fn new(queue: &Queue, lens: &[usize]) -> Self {
        let ones =
            || Vec::from_iter(lens.iter().map(|&len| queue.upload(&vec![1.0; len]).unwrap()));
        let mut weights = [ones(), ones()];
        let [first, second] = weights.each_mut().map(|all| BucketPlan::new(queue, all).unwrap());
        Self {
            adamw: AdamW::builder().build(&first).unwrap(),
            sgd: Sgd::new(&second, 0.1).unwrap(),
            weights,
        }
    }

    fn step(&mut self, gradients: Gradients<'_>) -> Result<()> {
        self.adamw.step(gradients, 0.1).and(self.sgd.step(gradients, 0.1))
    }

    fn snapshot(&self) -> (Vec<Vec<f32>>, Vec<u8>) {
        let weights = self.weights.iter().flatten().map(|tensor| tensor.to_vec().unwrap());
        (weights.collect(), self.adamw.save().unwrap())
    }
}

on_both! {
    /// Rank 1 sends the first bucket and then stays away, so that bucket's exchange succeeds.
    fn a_step_that_fails_in_its_last_bucket_changes_no_weight_moment_count_or_residual(backend) {
        for (turn, form) in WAYS.into_iter().enumerate() {
            let settings = builder().timeout(Duration::from_millis(backend.sized(5, 200)));
            let (mut group, case) = (Group::with(settings, backend, 2, QUEUES[turn % 2]), Case::small(form));
            let (mut rig, queue) = (Rig::<f32>::new(&group, &case, 0), group.queues[0].clone());
            let mut optimizers = Optimizers::new(&queue, &case.lens);
            rig.step(&mut group);
            optimizers.step((&rig.ranks[0].plan).into()).unwrap();
            let (before, residuals) = (optimizers.snapshot(), rig.model.residuals.clone());

            rig.refresh();
            let [own, peer] = &mut rig.ranks[..] else { unreachable!() };
            (1..4).for_each(|tensor| peer.sync.ready(&mut group.comms[1], tensor).unwrap());
            let mut step = || {
                own.sync.finish(&mut group.comms[0])?;
                let gradients = Gradients::from(&own.plan);
                optimizers.step(if turn % 3 == 0 { gradients.clipped(0.5) } else { gradients })
            };
            if turn < 3 { step() } else { queue.capture(step).unwrap().replay() }.unwrap();
            assert_error!(queue.synchronize(), Error::Timeout { rank: 0, peer: 1, .. });

            Communicator::reset_all(&mut group.comms).unwrap();
            assert!(optimizers.snapshot() == before, "{form:?} changed the optimizers");
            assert!(own.read().iter().all(|gradient| gradient.is_nan()), "{form:?}");
            // The next step holds both ranks' residuals to those from before the failure.
            rig.model.residuals = residuals;
            rig.step(&mut group);
            optimizers.step((&rig.ranks[0].plan).into()).unwrap();
            assert_eq!(optimizers.adamw.steps().unwrap(), 2);
        }
    }

    /// The caller learns of the failure on the communicator's queue, before the step has run.
    fn a_reset_does_not_let_a_pending_step_use_the_poison(backend) {
        let settings = builder().timeout(Duration::from_millis(backend.sized(5, 100)));
        let (mut group, case) = (Group::with(settings, backend, 2, QUEUES[1]), Case::small(WAYS[0]));
        let (mut rig, queue) = (Rig::<f32>::new(&group, &case, 0), group.queues[0].clone());
        let (mut optimizers, staller) = (Optimizers::new(&queue, &case.lens), Staller::new(&queue));
        let before = optimizers.snapshot();
        rig.ranks[0].sync.finish(&mut group.comms[0]).unwrap();
        staller.stall(Duration::from_millis(100));
        optimizers.step((&rig.ranks[0].plan).into()).unwrap();
        assert_error!(group.comms[0].queue().synchronize(), Error::Timeout { .. });
        Communicator::reset_all(&mut group.comms).unwrap();
        assert!(optimizers.snapshot() == before);
    }

    fn an_optimizer_s_graph_follows_the_communicators_that_its_queue_has_at_each_replay(backend) {
        let queues: Vec<_> = backend.devices(2).iter().map(|device| Queue::new(device).unwrap()).collect();
        let (mut optimizers, gradients) = (Optimizers::new(&queues[0], &[3]), queues[0].upload(&[1.0f32; 3]).unwrap());
        let graph = queues[0].capture(|| optimizers.step((&gradients).into())).unwrap();
        for steps in 0..2 {
            let mut ranks = builder().timeout(Duration::from_millis(100)).for_queues(&queues).unwrap();
            let before = optimizers.snapshot();
            ranks[0].barrier().unwrap();
            graph.replay().unwrap();
            assert_error!(queues[0].synchronize(), Error::Timeout { .. });
            drop(ranks);
            assert!(optimizers.snapshot() == before);
            graph.replay().unwrap();
            assert_eq!(optimizers.adamw.steps().unwrap(), steps + 1);
        }
    }

    fn ranks_whose_gradients_or_settings_differ_get_a_mismatch(backend) {
        let mut ranks = backend.group(2);
        let usual = GradientSync::builder;
        let q8 = || usual().compression(Compression::Tiles(Codec::Q8));
        for sides in [
            [(&[2, 6][..], usual()), (&[6, 2], usual())],
            [(&[4, 4], usual()), (&[8], usual())],
            [(&[4, 4], usual()), (&[4, 4], usual().bucket_bytes(16))],
            [(&[8], usual()), (&[8], usual().compression(Compression::Int8))],
            [(&[8], q8()), (&[8], q8().error_feedback(true))],
            [(&[8], usual()), (&[0], usual())],
            [(&[], usual()), (&[0], usual())],
        ] {
            let build = |(comm, (lens, settings)): (&Communicator, &(&[usize], rankfold::train::GradientSyncBuilder))| {
                let mut tensors = Vec::from_iter(lens.iter().map(|&len| comm.queue().zeros::<f32>(len).unwrap()));
                settings.build(comm, &BucketPlan::new(comm.queue(), &mut tensors).unwrap()).unwrap()
            };
            let mut syncs: Vec<_> = ranks.iter().zip(&sides).map(build).collect();
            for (sync, comm) in syncs.iter_mut().zip(&mut ranks) {
                assert!(matches!(sync.finish(comm), Ok(()) | Err(Error::Mismatch { .. })));
            }
            for comm in &ranks {
                assert_error!(comm.queue().synchronize(), Error::Mismatch { .. });
            }
            Communicator::reset_all(&mut ranks).unwrap();
        }
    }
}
