//! Micro-batches, unused tensors and overflows, bit for bit, in plain calls and in graphs.

use proptest::prelude::*;
use proptest::sample::select;
use rankfold::Wire;
use rankfold_tests::data::Type;
use rankfold_tests::on_both;
use rankfold_tests::property::{check, schedules};
use rankfold_tests::reference::assert_same;

use super::model::{Case, Model};
use super::rig::{Engine, Rig, with_part};
use crate::train::bench::types;
use crate::train::gradient_sync::rig::{Group, QUEUES, Queues};

fn cases(max_len: usize) -> impl Strategy<Value = Case> {
    let len = prop_oneof![1 => Just(0), 4 => 1..100usize, 1 => 2047..2050usize, 1 => 0..max_len];
    let tensors = proptest::collection::vec((len, types(), types()), 0..5);
    let wires = select(&[None, None, None, Some(Wire::F16), Some(Wire::Bf16)][..]);
    (tensors, proptest::option::of(types()), 1..4usize, wires).prop_map(
        |(mut tensors, only, buckets, wire)| {
            tensors
                .iter_mut()
                .for_each(|tensor| *tensor = only.map_or(*tensor, |only| (tensor.0, only, only)));
            let bytes: usize = tensors
                .iter()
                .map(|&(len, _, dtype): &(usize, Type, Type)| len * dtype.bytes())
                .sum();
            Case {
                tensors,
                bucket_bytes: bytes / buckets,
                wire,
                is_adamw: false,
                is_sharded: false,
            }
        },
    )
}

on_both! {
    fn sgd_matches_the_model_sharded_or_not(backend) {
        let worlds = (1..=4usize).prop_flat_map(|world| (Just(world), schedules(world)));
        let strategy = (worlds, cases(backend.sized(3000, 60_000)), any::<bool>(), select(&QUEUES[..]));
        check(backend.sized(20, 60), strategy, |((world, (seed, schedule)), case, is_sharded, queues)| {
            let (case, rng) = (Case { is_sharded, ..case }, &mut fastrand::Rng::with_seed(seed));
            let (mut rig, mut model) = (Rig::new(Group::new(backend.scheduled(seed, schedule), world, queues), &case), Model::new(&case));
            for step in 0..4 {
                let mut batches = case.draw(rng, world);
                if step == 1 {
                    let values = batches[rng.usize(..world)].iter_mut().flatten().flatten().flatten();
                    values.last().into_iter().for_each(|value| *value = f32::INFINITY);
                }
                rig.step(&batches, seed + step);
                model.step(&batches);
                let (weights, scale) = rig.read();
                assert_same(&weights, &model.weights(), &format!("the weights after step {step}"));
                assert_eq!(scale, model.scale);
            }
        });
    }

    fn sharded_adamw_has_the_bits_of_the_whole_and_a_part_of_its_state(backend) {
        for world in [2, 3] {
            let case = |is_sharded| Case { tensors: vec![(2500, Type::Bf16, Type::Bf16), (70, Type::Bf16, Type::Bf16)], bucket_bytes: 3000, ..Case::small(is_sharded) };
            let outcomes = [false, true].map(|is_sharded| {
                let (mut rig, rng) = (Rig::new(Group::new(backend, world, Queues::Separate), &case(is_sharded)), &mut fastrand::Rng::with_seed(3));
                (0..4).for_each(|step| rig.step(&case(is_sharded).draw(rng, world), step));
                (rig.read(), with_part!(state optimizer of &rig.ranks[0].engine => optimizer.state_bytes()))
            });
            let [(whole, all_bytes), (sharded, own_bytes)] = outcomes;
            assert!(whole == sharded && whole.0 != case(true).first_weights().concat());
            // Each tensor is padded to 8 elements, and all of them to 8 for each rank.
            assert_eq!((all_bytes, own_bytes), (12 * 2570, 12 * 2576usize.next_multiple_of(8 * world) / world));
        }
    }

    fn a_sharded_step_clips_by_the_norm_of_all_shards(backend) {
        let [(whole, norm), (sharded, own_norm)] = [false, true].map(|is_sharded| {
            let case = Case { is_adamw: false, tensors: vec![(70, Type::F32, Type::F32), (41, Type::F32, Type::F32)], ..Case::small(is_sharded) };
            let mut rig = Rig::new(Group::new(backend, 3, Queues::Same), &case);
            rig.ranks.iter_mut().for_each(|rank| rank.max_norm = 0.5);
            rig.step(&case.draw_plain(0, 3), 0);
            let norm = if let Engine::Sharded(sharded) = &rig.ranks[2].engine { sharded.norm() } else { rig.ranks[2].scaler.norm() };
            (rig.read().0, norm.to_vec().unwrap()[0])
        });
        // The order of the sum can change the norm's last bit, and so a weight's.
        assert!(norm > 2.0 && (norm - own_norm).abs() <= f32::EPSILON * norm);
        assert!(whole.iter().zip(sharded).all(|(a, b)| (a - b).abs() <= 4.0 * f32::EPSILON));
    }

    fn graphs_of_a_micro_batch_and_of_the_step_replay_in_any_number(backend) {
        for (is_sharded, queues) in [(false, Queues::Separate), (true, Queues::Separate), (true, Queues::Same)] {
            let case = Case { is_adamw: false, ..Case::small(is_sharded) };
            let (mut rig, mut model) = (Rig::new(Group::new(backend, 2, queues), &case), Model::new(&case));
            let mut graphs = Vec::new();
            for ((rank, comm), queue) in rig.ranks.iter_mut().zip(&mut rig.group.comms).zip(&rig.group.queues) {
                graphs.push((queue.capture(|| rank.accumulate()).unwrap(), queue.capture(|| rank.finish(comm)).unwrap()));
            }
            for (step, count) in [(0, 3), (1, 1), (2, 2)] {
                let drawn = Vec::from_iter((0..count).map(|batch| case.draw_plain(10 * step + batch, 2)));
                let batches = [0, 1].map(|rank| Vec::from_iter(drawn.iter().map(|all| all[rank][0].clone())));
                for ((rank, batches), (accumulate, _)) in rig.ranks.iter_mut().zip(&batches).zip(&graphs) {
                    for (number, batch) in (1..).zip(batches) {
                        rank.write(batch);
                        if number < count {
                            accumulate.replay().unwrap();
                        }
                    }
                }
                graphs.iter().for_each(|(_, finish)| finish.replay().unwrap());
                model.step(&batches);
                assert_eq!(rig.read(), (model.weights(), model.scale), "{case:?}");
            }
        }
    }
}
