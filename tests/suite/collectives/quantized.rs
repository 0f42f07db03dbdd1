//! The all-reduce with a codec or a narrower wire: its results, its protocol and its refusals.

use std::time::Duration;

use rankfold::{
    Algorithm, Codec, Communicator, Emulator, Error, Link, Op, RmsNorm, Schedule, Wire, bf16, f16,
};
use rankfold_tests::backend::{Backend, builder, signature_bytes, smallest_workspace};
use rankfold_tests::data::{Float, Type, normal};
use rankfold_tests::method::{Method, OPS, wires};
use rankfold_tests::reference::accuracy::{assert_sum_bound, snr};
use rankfold_tests::reference::tiles::{self, CODECS, LOSSY, TILE, group_of};
use rankfold_tests::reference::{assert_all_ranks, convert};
use rankfold_tests::script::{self, Script, Step, reduce_once};
use rankfold_tests::{on_both, with_type};

use crate::failures::bad_input::assert_usable;
use crate::failures::timeouts::{assert_healthy, blame, call};

fn cramped_group(backend: Backend, world: usize) -> Vec<Communicator> {
    let settings = builder().workspace_bytes(smallest_workspace(world));
    settings.for_devices(&backend.devices(world)).unwrap()
}

fn impatient_group(backend: Backend, world: usize) -> Vec<Communicator> {
    let settings = builder().timeout(Duration::from_millis(100));
    let settings = settings.workspace_bytes(smallest_workspace(world));
    settings.for_devices(&backend.devices(world)).unwrap()
}

/// A step for each codec, with the types and the two operators taking turns.
fn with_each_codec(len: usize, turn: usize) -> [Step; 5] {
    std::array::from_fn(|i| {
        let op = [Op::Sum, Op::Average][(i + turn) % 2];
        Step::new(Type::ALL[(i + turn) % 3], len, Method { op, ..CODECS[i].into() })
    })
}

/// Checks inputs that repeat one value for each rank.
#[track_caller]
fn assert_gives<T: Float>(
    ranks: &mut [Communicator],
    method: impl Into<Method>,
    values: &[f32],
    expected: f32,
) {
    let method: Method = method.into();
    let inputs: Vec<_> = values.iter().map(|&value| vec![T::narrow(value); 70]).collect();
    let what = format!("{values:?} in {:?}, {method:?}", T::TYPE);
    assert_all_ranks(&reduce_once(ranks, &inputs, method), &[T::narrow(expected); 70], &what);
}

/// Asserts that the plain, fused and split calls are all invalid, in words that hold `names`.
#[track_caller]
fn assert_invalid<T: Float>(comm: &mut Communicator, method: Method, len: usize, names: &[&str]) {
    let [mut values, mut residual, weight] =
        [len, len, 8].map(|len| comm.queue().zeros::<T>(len).unwrap());
    let norm = RmsNorm::new(8, &weight, 1e-5);
    for outcome in [
        comm.all_reduce(&values, &mut residual, method),
        comm.all_reduce_in_place(&mut values, method),
        comm.all_reduce_rms_norm(&mut values, &mut residual, &norm, method),
        comm.all_reduce_rms_norm_split(&mut values, &mut residual, &norm, method, || ()),
    ] {
        let Err(error @ Error::Invalid { .. }) = outcome else { panic!("{method:?}: {outcome:?}") };
        let message = error.to_string();
        assert!(
            names.iter().all(|name| message.contains(name)),
            "{message:?} lacks one of {names:?}"
        );
    }
}

on_both! {
    fn every_codec_type_wire_and_operator_matches_the_reference(backend) {
        let mut steps = Vec::new();
        for (dtype, op) in Type::ALL.into_iter().flat_map(|dtype| [(dtype, Op::Sum), (dtype, Op::Average)]) {
            for &wire in wires(dtype) {
                let codecs = CODECS.map(Some).into_iter().chain([None]);
                steps.extend(codecs.map(|codec| Step::new(dtype, TILE + 900, Method { op, codec, wire, ..Method::SUM })));
            }
        }
        script::run(&mut backend.group(3), &steps, 1);
    }

    fn tiles_need_not_divide_evenly_in_any_world(backend) {
        for world in [1, 2, 3, 4, 5, 8] {
            let lens = [1, 0, 2047, 2049, (world + 1) * TILE];
            let steps: Vec<_> = (0..lens.len()).flat_map(|i| with_each_codec(lens[i], world + i)).collect();
            script::run(&mut backend.scheduled(world as u64, Schedule::Random).group(world), &steps, 2);
        }
    }

    fn the_largest_world_works_in_the_smallest_workspace(backend) {
        let world = backend.max_world();
        let steps = [
            Step::new(Type::F32, 2049, Codec::Raw),
            Step::new(Type::Bf16, backend.sized(3, world + 1) * TILE + 1, Codec::Q4),
            Step::new(Type::F16, 1, Method { op: Op::Average, ..Codec::Q8.into() }),
        ];
        script::run(&mut cramped_group(backend.scheduled(3, Schedule::Random), world), &steps, 3);
    }

    fn views_may_be_misaligned_or_in_place(backend) {
        let mut ranks = backend.group(3);
        for (turn, (in_place, misalignment)) in [(true, 0), (true, 1), (false, 2), (false, 3)].into_iter().enumerate() {
            let steps = with_each_codec(TILE + 77, turn).map(|step| {
                let wires = wires(step.dtype);
                let method = Method { wire: wires[turn % wires.len()], ..step.method };
                Step { in_place, misalignment, method, ..step }
            });
            script::run(&mut ranks, &steps, 4);
        }
    }

    /// Each block then takes several tiles, and each slot and flag is used several times in a call.
    fn a_message_may_be_larger_than_the_workspace(backend) {
        for (seed, world, schedule, codec) in [
            (1, 2, Schedule::Starve(0), Codec::Q3),
            (9, 2, Schedule::Random, Codec::Q8),
            (2, 3, Schedule::Starve(2), Codec::Raw),
            (6, 3, Schedule::ReversedBlocks, Codec::Q6),
        ] {
            let tiles = (256 << 10) / tiles::encoded_bytes::<f32>(codec, TILE) + 1;
            let steps = [tiles * TILE + 1, 5, 9 * TILE].map(|len| Step { in_place: true, late: Some(1), ..Step::new(Type::F32, len, codec) });
            script::run(&mut cramped_group(backend.scheduled(seed, schedule), world), &steps, seed);
        }
    }

    fn a_roomy_workspace_takes_many_tiles_for_each_block(backend) {
        let mut ranks = builder().workspace_bytes(32 << 20).for_devices(&backend.devices(2)).unwrap();
        let steps = [
            Step::new(Type::Bf16, backend.sized(530, 2100) * TILE - 1, Codec::Q4),
            Step::new(Type::F32, backend.sized(270, 530) * TILE, Codec::Raw),
        ];
        script::run(&mut ranks, &steps, 5);
    }

    fn a_small_call_leaves_nothing_behind_for_a_large_one(backend) {
        for late in 0..3 {
            let step = |i: usize| {
                let method = if i % 3 == late { Method::EXACT[i % 2] } else { CODECS[i % 5].into() };
                Step { late: Some(late), ..Step::new(Type::ALL[i % 3], [7 * TILE, 1, 9, 7 * TILE][i % 4], method) }
            };
            let mut ranks = cramped_group(backend.scheduled(late as u64, Schedule::Starve(late)), 3);
            script::run(&mut ranks, &(0..9).map(step).collect::<Vec<_>>(), 6);
        }
    }

    /// Far more calls than a short round number could tell apart.
    fn a_flag_is_never_taken_for_that_of_an_earlier_call(backend) {
        const CALLS: usize = 300;
        let mut ranks = backend.scheduled(1, Schedule::Starve(1)).group(2);
        let values = |factor: usize| (0..CALLS).map(|call| (factor * call) as f32).collect::<Vec<_>>();
        let mut buffers: Vec<_> = ranks.iter().map(|comm| comm.queue().upload(&values(comm.rank() + 1)).unwrap()).collect();
        for call in 0..CALLS {
            for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
                comm.all_reduce_in_place(buffer.slice_mut(call..=call).unwrap(), Op::Sum.encoded(Codec::Raw)).unwrap();
            }
        }
        let outputs: Vec<_> = buffers.iter().map(|buffer| buffer.to_vec().unwrap()).collect();
        assert_all_ranks(&outputs, &values(3), "a call for each element");
    }

    fn replays_give_fresh_sums_among_plain_calls(backend) {
        for calls in 1..=3 {
            let mut ranks = cramped_group(backend.scheduled(calls as u64, Schedule::Starve(calls - 1)), 3);
            let steps = [
                Step::new(Type::F16, 2049, Codec::Q4),
                Step::new(Type::F32, 10 * TILE, Codec::Raw),
                Step::new(Type::Bf16, 77, Algorithm::OneShot),
            ];
            let mut script = Script::new(&ranks, &steps[..calls], 7);
            let mut graphs: Vec<_> = ranks.iter_mut().map(|comm| Some(script.capture(comm))).collect();
            script.repeat(&mut ranks, &graphs);
            script.repeat(&mut ranks, &graphs);
            script::run(&mut ranks, &[Step::new(Type::F32, 5, Codec::Q8)], 8);
            graphs[1] = None;
            script.repeat(&mut ranks, &graphs);
        }
    }

    fn every_element_is_within_the_bound(backend) {
        let mut rng = fastrand::Rng::with_seed(9);
        for world in [2, 5] {
            let mut ranks = backend.group(world);
            for (dtype, codec) in Type::ALL.into_iter().flat_map(|dtype| LOSSY.map(|codec| (dtype, codec))) {
                with_type!(dtype, T => {
                    // Runs from f16's subnormals to near its overflow, unlike from rank to rank.
                    let mut run = |_| {
                        let deviation = 2.0f32.powi(rng.i32(-24..12));
                        normal::<T>(&mut rng, 64, deviation)
                    };
                    let inputs: Vec<Vec<_>> = (0..world).map(|_| (0..backend.sized(32, 128)).flat_map(&mut run).collect()).collect();
                    assert_sum_bound(codec, &inputs, &reduce_once(&mut ranks, &inputs, codec)[0]);
                });
            }
        }
    }

    fn normal_data_has_the_published_snr(backend) {
        let mut rng = fastrand::Rng::with_seed(10);
        let samples: Vec<Vec<f32>> = (0..8).map(|_| normal(&mut rng, backend.sized(1 << 15, 1 << 18), 1.0)).collect();
        for world in [2, 4, 8] {
            let mut ranks = backend.group(world);
            for (dtype, q8) in [(Type::F16, 42.5), (Type::Bf16, 42.2)] {
                with_type!(dtype, T => {
                    let inputs: Vec<Vec<T>> = samples[..world].iter().map(|input| convert(input)).collect();
                    for (codec, expected) in LOSSY.into_iter().zip([q8, 30.4, 18.3, 12.2]) {
                        let measured = snr(&inputs, &reduce_once(&mut ranks, &inputs, codec)[0]);
                        assert!((measured - expected).abs() <= 0.2, "{codec}, {dtype:?}, {world} ranks: {measured} dB");
                    }
                });
            }
        }
    }

    fn raw_is_exact_where_shortcuts_are_not(backend) {
        let (ranks, raw) = (&mut backend.group(3), Codec::Raw);
        assert_gives::<f16>(ranks, raw, &[60000.0, 60000.0, -60000.0], 60000.0);
        assert_gives::<f16>(ranks, raw, &[2048.0, 1.0, 1.0], 2050.0);
        assert_gives::<f32>(ranks, raw, &[1e8, -1e8, 1.0], 1.0);
        assert_gives::<f32>(ranks, raw, &[-1.5 * f32::MIN_POSITIVE, f32::MIN_POSITIVE, 0.0], -f32::MIN_POSITIVE / 2.0);
        for dtype in Type::ALL {
            with_type!(dtype, T => {
                assert_gives::<T>(ranks, raw, &[-0.0; 3], -0.0);
                let outputs = reduce_once(ranks, &vec![vec![T::with_bits(u32::MAX); 70]; 3], raw);
                assert_all_ranks(&outputs, &[T::narrow(f32::NAN); 70], "all bits set");
            });
        }
    }

    fn a_lossy_sum_is_kept_in_f32_until_it_is_encoded(backend) {
        let ranks = &mut backend.group(5);
        for codec in LOSSY {
            assert_gives::<f16>(ranks, codec, &[60000.0, 60000.0, -60000.0, 0.0, 0.0], 60000.0);
            assert_gives::<f16>(ranks, Method { op: Op::Average, ..codec.into() }, &[60000.0; 5], 60000.0);
            assert_gives::<f32>(ranks, codec, &[-0.0; 5], 0.0);
        }
        // The sum overflows either way. A quarter of it overflows the scale too, and an eighth does
        // not.
        assert_gives::<f16>(ranks, Codec::Q4, &[60000.0; 5], f32::INFINITY);
        assert_gives::<f16>(ranks, Codec::Q3, &[60000.0; 5], f32::NAN);
    }

    fn a_ranks_own_data_goes_through_the_codec_in_both_phases(backend) {
        let mut ranks = backend.group(2);
        // With a step of 1, 1.4 is sent as 1. The sum has a step of 2, so its 3 is sent as 4.
        let inputs = [[-8.0f32, 0.0, 1.4, 0.0, 1.0, 0.0], [-8.0, 0.0, 1.4, 0.0, 2.0, 0.0]].map(|part| part.repeat(TILE / 3));
        let expected = [-16.0, 0.0, 2.0, 0.0, 4.0, 0.0].repeat(TILE / 3);
        assert_all_ranks(&reduce_once(&mut ranks, &inputs, Codec::Q4), &expected, "two owners");
    }

    fn a_nan_on_one_rank_spoils_its_group_on_all(backend) {
        let mut ranks = backend.group(3);
        let mut inputs = vec![vec![1.0f32; 3 * TILE]; 3];
        let places = [TILE + 1, 2 * TILE + 126, 0];
        for (rank, spoiler) in [f32::NAN, f32::INFINITY, f32::NAN].into_iter().enumerate() {
            inputs[rank][places[rank]] = spoiler;
        }
        let value = |i| if places.map(group_of).contains(&group_of(i)) { f32::NAN } else { 3.0 };
        let expected: Vec<_> = (0..3 * TILE).map(value).collect();
        for codec in LOSSY {
            assert_all_ranks(&reduce_once(&mut ranks, &inputs, codec), &expected, &codec.to_string());
        }
    }

    fn a_wire_has_the_range_and_precision_of_its_type(backend) {
        let ranks = &mut backend.group(2);
        let [as_f16, as_bf16] = [Wire::F16, Wire::Bf16].map(|wire| Method { wire: Some(wire), ..Method::SUM });
        assert_gives::<f32>(ranks, as_f16, &[65519.0, 0.0], 65504.0);
        assert_gives::<f32>(ranks, as_f16, &[65520.0, -60000.0], f32::INFINITY);
        assert_gives::<f32>(ranks, as_f16, &[40000.0, 40000.0], f32::INFINITY);
        assert_gives::<f32>(ranks, as_f16, &[-1e-8, -1e-8], -0.0);
        assert_gives::<f32>(ranks, as_f16, &[2049.0, 1.0], 2048.0);
        assert_gives::<f32>(ranks, as_bf16, &[257.0, 1.0], 256.0);
        assert_gives::<f32>(ranks, Method { wire: as_f16.wire, ..Codec::Q8.into() }, &[1e5, 0.0], f32::NAN);
        // The sum is rounded to 257 in f16, and that tie goes down. Rounded once, it would be 258.
        assert_gives::<bf16>(ranks, as_f16, &[256.0, 1.0625], 256.0);
    }

    fn a_wire_of_the_elements_own_type_changes_nothing(backend) {
        let mut steps = Vec::new();
        for (dtype, wire) in [(Type::F16, Some(Wire::F16)), (Type::Bf16, Some(Wire::Bf16))] {
            let methods = [Op::Max.into(), Algorithm::OneShot.into(), Codec::Q6.into()];
            steps.extend(methods.map(|method: Method| Step::new(dtype, 300, Method { wire, ..method })));
        }
        script::run(&mut backend.group(2), &steps, 11);
    }

    fn an_absent_rank_is_named_and_a_reset_recovers(backend) {
        for (world, len, codec) in [(2, 4, Codec::Q8), (3, 40 * TILE, Codec::Raw), (5, 1, Codec::Q3)] {
            let mut ranks = impatient_group(backend, world);
            // The flags are then no longer as set-up left them.
            script::run(&mut ranks, &[Step::new(Type::F32, 5000, codec)], 12);
            for (rank, outcome) in call(&mut ranks, &vec![len; world - 1], codec).iter().enumerate() {
                assert_eq!(blame(outcome), (rank, world - 1), "{codec}");
            }
            Communicator::reset_all(&mut ranks).unwrap();
            assert_healthy(&mut ranks);
        }
    }

    fn later_calls_fail_at_once_and_no_partial_sum_is_sent(backend) {
        let mut ranks = impatient_group(backend, 2);
        let (queue, sum) = (ranks[0].queue().clone(), Op::Sum.encoded(Codec::Q4));
        let mut buffer = queue.upload(&[1.0f32; 2 * TILE]).unwrap();
        let graph = queue.capture(|| {
            ranks[0].all_reduce_in_place(&mut buffer, sum)?;
            ranks[0].all_reduce_in_place(&mut buffer, sum)?;
            ranks[0].all_reduce_in_place(&mut buffer, Op::Sum)
        });
        let graph = graph.unwrap();
        graph.replay().unwrap();
        assert_eq!(blame(&queue.synchronize()), (0, 1));
        assert_eq!(blame(&ranks[0].all_reduce_in_place(&mut buffer, sum)), (0, 1));
        assert_eq!(blame(&graph.replay()), (0, 1));

        // Rank 0 owns one of the tiles, and never had all of its terms.
        assert_eq!(blame(&call(&mut ranks[1..], &[2 * TILE], Codec::Q4)[0]), (1, 0));
        Communicator::reset_all(&mut ranks).unwrap();
        assert_healthy(&mut ranks);
    }

    fn a_loss_is_refused_by_name_unless_the_operator_adds(backend) {
        let mut ranks = backend.group(2);
        for (op, name) in OPS[2..].iter().copied().zip(["product", "min", "max"]) {
            for codec in LOSSY {
                assert_invalid::<f16>(&mut ranks[0], Method { op, ..codec.into() }, 8, &[name, &codec.to_string()]);
            }
            let narrowed = |wire| Method { wire: Some(wire), ..op.into() };
            assert_invalid::<f32>(&mut ranks[0], narrowed(Wire::Bf16), 8, &[name, "bf16"]);
            assert_invalid::<bf16>(&mut ranks[0], narrowed(Wire::F16), 8, &[name, "f16"]);
            assert_invalid::<f32>(&mut ranks[0], Method { codec: Some(Codec::Raw), ..narrowed(Wire::F16) }, 8, &[name, "f16"]);
        }
        assert_invalid::<f32>(&mut ranks[0], Method { op: Op::Max, ..Codec::Q8.into() }, 0, &["max", "q8"]);
        assert_usable(&mut ranks);
        assert_gives::<f32>(&mut ranks, Codec::Q4, &[1.0, 2.0], 3.0);
    }

    fn one_shot_and_a_wire_that_does_not_fit_are_refused(backend) {
        let mut ranks = backend.group(2);
        let one_shot = Method::from(Algorithm::OneShot);
        for codec in CODECS {
            assert_invalid::<bf16>(&mut ranks[0], Method { codec: Some(codec), ..one_shot }, 8, &[]);
        }
        assert_invalid::<f32>(&mut ranks[0], Method { wire: Some(Wire::F16), ..one_shot }, 8, &[]);
        assert_invalid::<f16>(&mut ranks[0], Method { wire: Some(Wire::Bf16), ..Method::SUM }, 8, &["bf16"]);
        assert_usable(&mut ranks);
        assert_gives::<f32>(&mut ranks, Codec::Q4, &[1.0, 2.0], 3.0);
    }
}

#[test]
fn options_chain_in_any_order() {
    let (op, algorithm, codec, wire) = (Op::Average, Algorithm::TwoShot, Codec::Q6, Wire::F16);
    let reduction = op.using(algorithm).encoded(codec).narrowed(wire);
    assert_eq!(op.encoded(codec).narrowed(wire).using(algorithm), reduction);
    assert_eq!(op.narrowed(wire).using(algorithm).encoded(codec), reduction);
}

#[test]
fn each_tile_crosses_to_its_owner_and_back_and_little_else_does() {
    const TILES: usize = 6;
    for (world, link) in [(1, Link::Peer), (2, Link::Host), (3, Link::Peer), (8, Link::Peer)] {
        let emulator = Emulator::builder().gpus(world).resident_threads(512).build();
        let mut ranks = builder().link(link).for_devices(emulator.devices()).unwrap();
        let inputs = vec![vec![1.0f32; TILES * TILE]; world];
        let plain = CODECS.map(|codec| (codec.into(), tiles::encoded_bytes::<f32>(codec, TILE)));
        let narrowed = (Method { wire: Some(Wire::Bf16), ..Method::SUM }, 2 * TILE);
        for (method, tile_bytes) in plain.into_iter().chain([narrowed]) {
            let before = emulator.peer_bytes();
            reduce_once::<f32>(&mut ranks, &inputs, method);
            let sent = (emulator.peer_bytes() - before - signature_bytes(world as u64)) as usize;
            // Over all ranks, each of which sends 2(W-1)/W times the encoded size.
            let data = 2 * (world - 1) * TILES * tile_bytes;
            // Flags may add a hundredth, and one tile too many would add more.
            let is_right = (data..=data + data / 100).contains(&sent);
            assert!(is_right, "{method:?}, {world} ranks: {sent} bytes for {data} of data");
        }
    }
}
