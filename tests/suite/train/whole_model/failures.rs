//! Steps that are abandoned, refused, or broken off by a rank that stays away.

use std::time::Duration;

use rankfold::train::{AdamW, BucketPlan, Compression, GradientSync, LossScaler};
use rankfold::{Communicator, Error, Queue};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::on_both;

use super::model::{Case, Model};
use super::rig::{Engine, Rig};
use crate::bootstrap::processes::rig::assert_error;
use crate::failures::bad_input::assert_refused;
use crate::train::gradient_sync::rig::{Group, Queues};

fn with_sgd(is_sharded: bool) -> Case {
    Case { is_adamw: false, ..Case::small(is_sharded) }
}

fn impatient_pair(backend: Backend) -> Group {
    Group::with(
        builder().timeout(Duration::from_millis(backend.sized(5, 200))),
        backend,
        2,
        Queues::Separate,
    )
}

/// Two micro-batches, after a step that has given every tensor some state.
fn begin_second_step(rig: &mut Rig, case: &Case) -> Model {
    let (mut model, world) = (Model::new(case), rig.ranks.len());
    rig.step(&case.draw_plain(0, world), 0);
    model.step(&case.draw_plain(0, world));
    rig.load(&Vec::from_iter(
        case.draw_plain(1, world).into_iter().map(|batches| [batches.clone(), batches].concat()),
    ));
    model
}

#[track_caller]
fn assert_next_step_is_right(rig: &mut Rig, case: &Case, mut model: Model) {
    let batches = case.draw_plain(2, rig.ranks.len());
    rig.step(&batches, 0);
    model.step(&batches);
    assert_eq!(rig.read(), (model.weights(), model.scale), "{case:?}");
}

on_both! {
    /// Each entry has the tensors that a rank says are ready, and whether it then abandons.
    fn any_ranks_may_abandon_a_step_and_none_changes(backend) {
        const ALL: &[usize] = &[3, 2, 1, 0];
        let usual = [[(&[][..], true), (ALL, false), (&[3], false)], [(&ALL[..3], true), (&[], true), (&[0], true)], [(ALL, true); 3]];
        let only_sharded = [(ALL, true), (ALL, false), (&[], true)];
        for (is_sharded, ends) in usual.into_iter().flat_map(|ends| [(false, ends), (true, ends)]).chain([(true, only_sharded)]) {
            let case = with_sgd(is_sharded);
            let mut rig = Rig::new(Group::new(backend, 3, Queues::Separate), &case);
            let model = begin_second_step(&mut rig, &case);
            let before = rig.snapshot();
            for ((rank, comm), (ready, abandons)) in rig.ranks.iter_mut().zip(&mut rig.group.comms).zip(ends) {
                rank.ready(comm, ready);
                if abandons { rank.abandon(comm) } else { rank.finish(comm) }.unwrap();
            }
            assert!(rig.snapshot() == before, "{case:?} with {ends:?}");
            assert_next_step_is_right(&mut rig, &case, model);
        }
    }

    fn a_rank_that_abandons_alone_after_its_last_bucket_is_a_mismatch(backend) {
        let mut rig = Rig::new(Group::new(backend, 2, Queues::Same), &with_sgd(false));
        rig.load(&with_sgd(false).draw_plain(0, 2));
        let ([first, second], [own, peers]) = (&mut rig.ranks[..], &mut rig.group.comms[..]) else { unreachable!() };
        first.ready(own, &[3, 2, 1, 0]);
        first.abandon(own).unwrap();
        second.finish(peers).unwrap();
        assert!(matches!(second.finish(peers), Ok(()) | Err(Error::Mismatch { .. })));
        rig.group.queues.iter().for_each(|queue| _ = assert_error!(queue.synchronize(), Error::Mismatch { .. }));
    }

    /// Rank 1 sends every bucket and stays away from the check for overflows.
    fn no_shard_steps_before_all_ranks_have_checked_theirs(backend) {
        let case = with_sgd(true);
        let mut rig = Rig::new(impatient_pair(backend), &case);
        let model = begin_second_step(&mut rig, &case);
        let before = rig.snapshot();
        rig.ranks[1].ready(&mut rig.group.comms[1], &[3, 2, 1, 0]);
        rig.ranks[0].finish(&mut rig.group.comms[0]).unwrap();
        assert_error!(rig.group.queues[0].synchronize(), Error::Timeout { rank: 0, peer: 1, .. });
        Communicator::reset_all(&mut rig.group.comms).unwrap();
        assert!(rig.snapshot() == before);
        assert_next_step_is_right(&mut rig, &case, model);
    }

    fn a_gather_that_fails_leaves_the_weights_and_can_be_repeated(backend) {
        let case = with_sgd(true);
        let mut rig = Rig::new(impatient_pair(backend), &case);
        let gather = |rig: &mut Rig, rank: usize| match &mut rig.ranks[rank].engine {
            Engine::Sharded(sharded) => sharded.gather(&mut rig.group.comms[rank]).unwrap(),
            _ => unreachable!(),
        };
        for (rank, value) in rig.ranks.iter_mut().zip([1.0, 2.0]) {
            rank.weights.iter_mut().for_each(|tensor| tensor.set(&vec![value; tensor.get().len()]));
        }
        gather(&mut rig, 0);
        assert_error!(rig.group.queues[0].synchronize(), Error::Timeout { .. });
        Communicator::reset_all(&mut rig.group.comms).unwrap();
        assert_eq!(rig.ranks[0].read(), [1.0; 120]);
        (0..2).for_each(|rank| gather(&mut rig, rank));
        // The 136 places of the layout are padded to 144, in three buckets with a part of 24 for each rank.
        let places = (0..70).chain(72..81).chain(88..129);
        assert_eq!(rig.read().0, Vec::from_iter(places.map(|place| [1.0, 2.0][place / 24 % 2])));
    }

    fn bad_settings_and_calls_are_refused(backend) {
        let comm = &mut backend.group(1)[0];
        let (queue, usual) = (comm.queue().clone(), GradientSync::builder);
        let plan = |queue: &Queue, len| BucketPlan::new(queue, [&mut queue.zeros::<f32>(len).unwrap()]).unwrap();
        let (weights, gradients, other) = (plan(&queue, 4), plan(&queue, 4), Queue::new(queue.device()).unwrap());
        for (settings, gradients, cause) in [
            (usual(), &plan(&queue, 5), "5 elements in tensor 0"),
            (usual(), &weights, "`parameters` and `gradients` overlap"),
            (usual(), &plan(&other, 4), "`parameters` belongs to another"),
            (usual().compression(Compression::OneBit), &gradients, "`compression` is 1-bit"),
            (usual().loss_scaler(&LossScaler::builder().build(&other).unwrap()), &gradients, "`loss_scaler` belongs to another"),
        ] {
            assert_refused(settings.build_sharded(comm, &weights, gradients, AdamW::builder()), cause);
        }
        assert_refused(usual().build(comm, &gradients).unwrap().accumulate(), "`accumulation` is off");
        let mut sharded = usual().accumulation(true).build_sharded(comm, &weights, &gradients, AdamW::builder()).unwrap();
        assert_refused(sharded.unused(1), "must be below 1");
        sharded.ready(comm, 0).unwrap();
        assert_refused(sharded.unused(0), "not yet ready");
        assert_refused(sharded.accumulate(), "only in the last micro-batch");
        assert_refused(sharded.gather(comm), "under way");
        assert_refused(sharded.step(comm, -1.0, 1.0), "`learning_rate` is -1");
        assert_refused(sharded.step(comm, 0.1, -1.0), "`max_norm` is -1");
        sharded.step(comm, 0.1, 1.0).unwrap();
        assert_eq!(sharded.steps().unwrap(), 1);
    }

    fn shards_with_different_settings_are_a_mismatch(backend) {
        let mut comms = backend.group(2);
        let build = |(comm, decay): (&Communicator, f64)| {
            let [weights, gradients] = [(); 2].map(|()| BucketPlan::new(comm.queue(), [&mut comm.queue().zeros::<f32>(4).unwrap()]).unwrap());
            GradientSync::builder().build_sharded(comm, &weights, &gradients, AdamW::builder().weight_decay(decay)).unwrap()
        };
        let mut shards = Vec::from_iter(comms.iter().zip([0.1, 0.2]).map(build));
        for (shard, comm) in shards.iter_mut().zip(&mut comms) {
            assert!(matches!(shard.step(comm, 0.1, 1.0), Ok(()) | Err(Error::Mismatch { .. })));
        }
        comms.iter().for_each(|comm| _ = assert_error!(comm.queue().synchronize(), Error::Mismatch { .. }));
    }
}
