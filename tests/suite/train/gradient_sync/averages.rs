//! The averages and the residuals, bit for bit, and when the buckets travel.

use proptest::prelude::*;
use proptest::sample::select;
use rankfold::train::Compression;
use rankfold::{Schedule, bf16};
use rankfold_tests::data::Type;
use rankfold_tests::kernels::Staller;
use rankfold_tests::property::{check, schedules};
use rankfold_tests::{on_both, with_type};

use super::model::{Case, ONE_BIT, PLAIN, WAYS, forms};
use super::rig::{Group, QUEUES, Queues, Rig};

fn cases(max_len: usize) -> impl Strategy<Value = Case> {
    let top_k = prop_oneof![Just(1.0), Just(1e-9), 0.001..1.0];
    let form = prop_oneof![
        9 => select(forms()),
        1 => top_k.prop_map(|share| (Compression::TopK(share), true)),
    ];
    let len = prop_oneof![Just(0), 1..40usize, 2047..2050usize, 0..max_len];
    let bucket_len = prop_oneof![0..100usize, 0..2 * max_len, Just(1 << 24)];
    (form, proptest::collection::vec(len, 1..6), bucket_len)
        .prop_map(|(form, lens, bucket_len)| Case { form, lens, bucket_len })
}

on_both! {
    fn every_form_matches_the_model_in_every_type(backend) {
        let mut groups = QUEUES.map(|queues| Group::new(backend, 2, queues));
        for (number, form) in forms().into_iter().enumerate() {
            for dtype in Type::ALL {
                let group = &mut groups[(number / 2 + dtype as usize) % 2];
                let lens = backend.sized(vec![70, 0, 33], vec![70_001, 2049, 0, 33, 6000]);
                let case = Case { form, lens, bucket_len: 10_000 };
                with_type!(dtype, T => {
                    let mut rig = Rig::<T>::new(group, &case, number as u64);
                    (0..3).for_each(|_| rig.step(group));
                });
            }
        }
    }

    fn every_way_works_in_every_world(backend) {
        for world in [1, 3, 4, 9] {
            let backend = backend.scheduled(world as u64, Schedule::Starve(world - 1));
            let mut group = Group::new(backend, world, QUEUES[world % 2]);
            for form in WAYS {
                let mut rig = Rig::<f32>::new(&group, &Case { bucket_len: 200, ..Case::small(form) }, 0);
                (0..2).for_each(|_| rig.step(&mut group));
            }
        }
    }

    /// Each rank says that some or all of its tensors are ready, in an order of its own.
    fn any_tensors_buckets_and_orders_match_the_model(backend) {
        let worlds = (1..=4usize).prop_flat_map(|world| (Just(world), schedules(world)));
        let cases = cases(backend.sized(3000, 40_000));
        let strategy = (worlds, cases, select(&Type::ALL[..]), select(&QUEUES[..]));
        check(backend.sized(16, 40), strategy, |((world, (seed, schedule)), case, dtype, queues)| {
            let mut group = Group::new(backend.scheduled(seed, schedule), world, queues);
            let mut rng = fastrand::Rng::with_seed(seed);
            with_type!(dtype, T => {
                let mut rig = Rig::<T>::new(&group, &case, seed);
                for _ in 0..2 {
                    rig.refresh();
                    let tensors = 0..case.lens.len();
                    let mut calls: Vec<_> =
                        tensors.flat_map(|tensor| (0..world).map(move |rank| (rank, tensor))).collect();
                    rng.shuffle(&mut calls);
                    calls.truncate(rng.usize(..=2 * calls.len()));
                    for (rank, tensor) in calls {
                        rig.ranks[rank].sync.ready(&mut group.comms[rank], tensor).unwrap();
                    }
                    rig.finish(&mut group);
                    rig.check();
                }
            });
        });
    }

    fn a_bucket_may_be_larger_than_the_workspace(backend) {
        let builder = rankfold_tests::backend::builder().workspace_bytes(256 << 10);
        let mut group = Group::with(builder, backend, 2, Queues::Separate);
        for form in backend.sized(vec![PLAIN], WAYS.to_vec()) {
            let case = Case { form, lens: vec![5, backend.sized(66_000, 600_001)], bucket_len: 1 << 24 };
            Rig::<f32>::new(&group, &case, 0).step(&mut group);
        }
    }

    fn no_tensors_or_only_empty_ones_make_an_empty_message(backend) {
        let mut group = Group::new(backend, 2, Queues::Separate);
        for (form, lens) in WAYS.into_iter().flat_map(|form| [(form, vec![]), (form, vec![0, 0])]) {
            let mut rig = Rig::<bf16>::new(&group, &Case { form, lens, bucket_len: 0 }, 0);
            rig.step(&mut group);
            assert_eq!(rig.ranks[0].sync.message_bytes(), 0);
        }
    }

    fn ready_alone_lets_the_other_rank_finish(backend) {
        for queues in QUEUES {
            let mut group = Group::new(backend, 2, queues);
            for form in [PLAIN, ONE_BIT] {
                let mut rig = Rig::<f32>::new(&group, &Case::small(form), 0);
                rig.refresh();
                for tensor in [2, 0, 3, 1] {
                    rig.ranks[0].sync.ready(&mut group.comms[0], tensor).unwrap();
                }
                if queues == Queues::Separate {
                    // The exchange waits for the other rank, and does not hold this queue up.
                    group.queues[0].synchronize().unwrap();
                }
                rig.ranks[1].sync.finish(&mut group.comms[1]).unwrap();
                assert_eq!(rig.ranks[1].read(), rig.expected);
                rig.ranks[0].sync.finish(&mut group.comms[0]).unwrap();
                rig.check();
            }
        }
    }

    /// The second step averages the first one's averages.
    fn steps_follow_each_other_with_no_wait_though_a_queue_is_late(backend) {
        let mut group = Group::new(backend, 2, Queues::Separate);
        for staller in [&group.queues[0], group.comms[0].queue()].map(Staller::new) {
            for form in [WAYS[2], ONE_BIT] {
                let mut rig = Rig::<f32>::new(&group, &Case::small(form), 0);
                rig.refresh();
                for _ in 0..2 {
                    staller.stall(std::time::Duration::from_millis(5));
                    rig.finish(&mut group);
                }
                rig.expected = rig.model.step(&vec![rig.expected.clone(); 2]);
                rig.check();
            }
        }
    }
}
