//! Refusals, ranks that do not come, and dropping with work pending.

use std::any::Any;
use std::fmt::Debug;
use std::time::Duration;

use rankfold::train::{BucketPlan, Compression, GradientSync};
use rankfold::{Codec, Communicator, Device, Error, Queue, Result};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::on_both;

use super::model::{Case, Model, ONE_BIT, PLAIN, TOP_K, WAYS};
use super::rig::{Group, QUEUES, Queues, Rank, Rig};
use crate::failures::timeouts::blame;

fn impatient_group(backend: Backend, world: usize, queues: Queues) -> Group {
    Group::with(builder().timeout(Duration::from_millis(200)), backend, world, queues)
}

/// The name of the argument that was refused.
#[track_caller]
fn refused<T: Debug>(outcome: Result<T>) -> &'static str {
    match outcome {
        Err(Error::Invalid { argument, .. }) => argument,
        other => panic!("expected a refusal, not {other:?}"),
    }
}

on_both! {
    fn bad_settings_are_refused(backend) {
        let comm = backend.group(1).remove(0);
        let plan_on = |queue: &Queue| BucketPlan::new(queue, [&mut queue.zeros::<f32>(4).unwrap()]).unwrap();
        let (plan, with) = (plan_on(comm.queue()), |form| GradientSync::builder().compression(form));
        for share in [0.0, -0.5, 1.000001, f64::INFINITY, f64::NAN] {
            assert_eq!(refused(with(Compression::TopK(share)).build(&comm, &plan)), "the share of top-k");
        }
        for (compression, only) in [PLAIN, (Compression::Tiles(Codec::Raw), false), ONE_BIT, TOP_K] {
            let settings = with(compression).error_feedback(!only);
            assert_eq!(refused(settings.build(&comm, &plan)), "error_feedback");
            // Unless told, it keeps a residual just where it must.
            assert_eq!(with(compression).build(&comm, &plan).unwrap().save().is_ok(), only);
        }
        let mut sync = with(Compression::Int8).build(&comm, &plan).unwrap();
        assert_eq!([refused(sync.save()), refused(sync.restore(&[]))], ["error_feedback"; 2]);
        sync.clear_residual().unwrap();

        let elsewhere = plan_on(&Queue::new(&Device::emulator()).unwrap());
        let outcome = GradientSync::builder().build(&comm, &elsewhere);
        assert!(matches!(outcome, Err(Error::WrongDevice { argument: "gradients", .. })), "{outcome:?}");
    }

    fn bad_calls_are_refused_and_the_step_goes_on(backend) {
        let mut group = Group::new(backend, 2, Queues::Separate);
        let mut stranger = builder().for_queues(&group.queues[..1]).unwrap().remove(0);
        let mut rig = Rig::<f32>::new(&group, &Case::small(ONE_BIT), 0);
        let saved = rig.ranks[0].sync.save().unwrap();
        rig.refresh();
        let (sync, [own, peers]) = (&mut rig.ranks[0].sync, &mut group.comms[..]) else { unreachable!() };
        // Before the first bucket is sent, and after.
        for tensor in [3, 2, 1] {
            sync.ready(own, tensor).unwrap();
            for other in [&mut stranger, &mut *peers] {
                assert_eq!([refused(sync.ready(other, 0)), refused(sync.finish(other))], ["comm"; 2]);
            }
            for bad in [tensor, 4, usize::MAX] {
                assert_eq!(refused(sync.ready(own, bad)), "tensor");
            }
            let outcomes = [sync.save().map(drop), sync.restore(&saved), sync.clear_residual()];
            assert_eq!(outcomes.map(refused), ["the step"; 3]);
        }
        rig.finish(&mut group);
        rig.check();
    }

    fn a_missing_rank_shows_at_the_gradients_wait_and_a_reset_recovers(backend) {
        for (form, queues) in [(PLAIN, Queues::Same), (WAYS[2], Queues::Separate), (TOP_K, Queues::Separate)] {
            let (mut group, case) = (impatient_group(backend, 3, queues), Case::small(form));
            let mut rig = Rig::<f32>::new(&group, &case, 0);
            rig.refresh();
            for rank in 0..2 {
                rig.ranks[rank].sync.finish(&mut group.comms[rank]).unwrap();
            }
            for rank in 0..2 {
                assert_eq!(blame(&group.queues[rank].synchronize()).0, rank);
                assert_eq!(blame(&rig.ranks[rank].sync.finish(&mut group.comms[rank])).0, rank);
            }
            Communicator::reset_all(&mut group.comms).unwrap();
            rig.ranks.iter_mut().for_each(|rank| rank.sync.clear_residual().unwrap());
            rig.model = Model::new(&case, 3);
            rig.step(&mut group);
        }
    }

    /// With the other rank away, a bucket that has been sent shows as a timeout.
    fn a_bucket_leaves_with_its_last_tensor_and_a_failed_call_ends_the_step(backend) {
        let mut group = impatient_group(backend, 2, Queues::Separate);
        let mut rig = Rig::<f32>::new(&group, &Case::small(PLAIN), 0);
        let (sync, comm) = (&mut rig.ranks[0].sync, &mut group.comms[0]);
        for tensor in [1, 3, 2] {
            comm.queue().synchronize().unwrap();
            sync.ready(comm, tensor).unwrap();
        }
        assert_eq!(blame(&comm.queue().synchronize()), (0, 1));
        assert_eq!(blame(&sync.ready(comm, 0)), (0, 1));
        Communicator::reset_all(&mut group.comms).unwrap();
        rig.step(&mut group);
    }

    /// The timeout shows at a wait in the backward pass, so no call of the sync has failed.
    fn a_reset_in_the_middle_of_a_step_ends_it(backend) {
        let mut group = impatient_group(backend, 2, Queues::Same);
        let mut rig = Rig::<f32>::new(&group, &Case::small(PLAIN), 0);
        for clears_residual in [false, true] {
            for tensor in [3, 2, 1] {
                rig.ranks[0].sync.ready(&mut group.comms[0], tensor).unwrap();
            }
            assert_eq!(blame(&group.queues[0].synchronize()), (0, 1));
            Communicator::reset_all(&mut group.comms).unwrap();
            if clears_residual {
                rig.ranks[0].sync.clear_residual().unwrap();
            }
            rig.step(&mut group);
        }
    }

    fn buckets_of_a_capture_that_failed_are_sent_again(backend) {
        for queues in QUEUES {
            let mut group = Group::new(backend, 2, queues);
            let mut rig = Rig::<f32>::new(&group, &Case::small(PLAIN), 0);
            for ((rank, comm), queue) in rig.ranks.iter_mut().zip(&mut group.comms).zip(&group.queues) {
                let failed = queue.capture(|| {
                    (0..4).try_for_each(|tensor| rank.sync.ready(comm, tensor))?;
                    queue.synchronize()
                });
                assert!(matches!(failed, Err(Error::Capturing { .. })));
            }
            rig.step(&mut group);
        }
    }

    fn a_capture_cannot_take_the_rest_of_a_step(backend) {
        let mut group = Group::new(backend, 1, Queues::Separate);
        let mut rig = Rig::<f32>::new(&group, &Case::small(PLAIN), 0);
        rig.refresh();
        let (sync, comm) = (&mut rig.ranks[0].sync, &mut group.comms[0]);
        sync.ready(comm, 3).unwrap();
        assert!(matches!(group.queues[0].capture(|| sync.finish(comm)), Err(Error::Capturing { .. })));
        rig.finish(&mut group);
        rig.check();
    }

    fn two_ranks_cannot_share_the_queue_of_their_gradients(backend) {
        let device = backend.device();
        let comms = builder().for_devices(&[device.clone(), device.clone()]).unwrap();
        let build = |rank: usize, queue: &Queue| {
            let plan = BucketPlan::new(queue, [&mut queue.zeros::<f32>(1).unwrap()]).unwrap();
            GradientSync::builder().build(&comms[rank], &plan).map_err(|error| error.to_string())
        };
        let shared = Queue::new(&device).unwrap();
        build(0, &shared).unwrap();
        for queue in [&shared, comms[0].queue()] {
            assert!(build(1, queue).unwrap_err().contains("on a queue that rank 0 uses"));
        }
    }

    /// Each rank drops all but one tensor before the next rank begins. Rank 0 never finishes.
    fn everything_may_be_dropped_with_work_pending(backend) {
        for (number, form) in WAYS.into_iter().enumerate() {
            let (group, case) = (Group::new(backend, 3, QUEUES[usize::from(number > 0)]), Case::small(form));
            let mut rig = Rig::<f32>::new(&group, &case, 0);
            rig.refresh();
            let mut kept = Vec::new();
            for (Rank { mut tensors, plan, mut sync }, mut comm) in rig.ranks.into_iter().zip(group.comms) {
                let rank = comm.rank();
                (0..4).for_each(|tensor| sync.ready(&mut comm, tensor).unwrap());
                if rank > 0 {
                    sync.finish(&mut comm).unwrap();
                    kept.push(tensors.remove(0));
                }
                let mut parts: [Box<dyn Any>; 4] = [Box::new(sync), Box::new(plan), Box::new(tensors), Box::new(comm)];
                parts.rotate_left((number + rank) % 4);
                drop(parts);
            }
            for tensor in kept {
                assert_eq!(tensor.read(), rig.expected[case.place(0..1)], "{form:?}");
            }
            group.queues.iter().for_each(|queue| queue.synchronize().unwrap());
        }
    }

    fn a_graph_outlives_its_sync_plan_and_communicator(backend) {
        for form in WAYS {
            let group = Group::new(backend, 2, Queues::Separate);
            let mut rig = Rig::<f32>::new(&group, &Case::small(form), 0);
            rig.refresh();
            let mut kept = Vec::new();
            for (mut rank, mut comm) in rig.ranks.into_iter().zip(group.comms) {
                let graph = group.queues[comm.rank()].capture(|| rank.sync.finish(&mut comm));
                kept.push((graph.unwrap(), rank.tensors.remove(0)));
            }
            let replay = |(graph, tensor): (rankfold::Graph, _)| graph.replay().map(|()| tensor).unwrap();
            for tensor in kept.into_iter().map(replay).collect::<Vec<_>>() {
                assert_eq!(tensor.read(), rig.expected[..70], "{form:?}");
            }
        }
    }
}
