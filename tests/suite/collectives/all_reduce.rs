//! The all-reduce's results, over shapes, schedules and the traps of its protocol.

use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use rankfold::{Algorithm, Communicator, Emulator, Op, Queue, Schedule, f16};
use rankfold_tests::backend::{Backend, builder, signature_bytes};
use rankfold_tests::data::{Float, Type};
use rankfold_tests::kernels::Staller;
use rankfold_tests::property::{check, schedules, sum_step, workspaces};
use rankfold_tests::reference::assert_all_ranks;
use rankfold_tests::script::{self, ALGORITHMS, Script, Step, reduce_once};
use rankfold_tests::{on_both, with_type};

const SMALLEST_WORKSPACE: usize = 256 << 10;

/// Checks both algorithms on inputs that repeat one value for each rank.
fn assert_sum<T: Float>(backend: Backend, values: &[T], expected: T) {
    let mut ranks = backend.group(values.len());
    for (algorithm, len) in ALGORITHMS.into_iter().flat_map(|a| [(a, 1), (a, 1024), (a, 1027)]) {
        let inputs: Vec<_> = values.iter().map(|&value| vec![value; len]).collect();
        let outputs = reduce_once(&mut ranks, &inputs, algorithm);
        assert_all_ranks(&outputs, &vec![expected; len], &format!("{algorithm:?}"));
    }
}

on_both! {
    fn any_sequence_of_calls_is_exact(backend) {
        let worlds = prop_oneof![3 => Just(2), 2 => Just(4), 2 => Just(8), 5 => 1..=9usize, 1 => 10..=backend.max_world()];
        let case = worlds.prop_flat_map(move |world| {
            let max_len = backend.sized(250_000 / (world * world).max(2), 2_000_000 / world);
            (Just(world), schedules(world), workspaces(world), any::<bool>(), proptest::collection::vec(sum_step(world, max_len), 1..8))
        });
        check(backend.sized(200, 150), case, |(world, (seed, schedule), workspace, dependent, steps)| {
            let devices = backend.scheduled(seed, schedule).devices(world);
            let settings = builder().workspace_bytes(workspace).dependent_launch(dependent);
            script::run(&mut settings.for_devices(&devices).unwrap(), &steps, seed);
        });
    }

    fn every_world_size_works(backend) {
        for world in 1..=backend.max_world() {
            let steps = ALGORITHMS.map(|algorithm| Step::new(Type::Bf16, backend.sized(300, 70_000), algorithm));
            script::run(&mut backend.scheduled(world as u64, Schedule::Random).group(world), &steps, 1);
        }
    }

    fn lengths_need_not_divide_evenly(backend) {
        for world in [2, 3, 8] {
            let lens = [0, 1, 7, 8, 9, 255, 256, 257, 2047, 2048, 2049];
            let steps = lens.map(|len| ALGORITHMS.map(|algorithm| Step::new(Type::F16, len, algorithm)));
            script::run(&mut backend.group(world), steps.as_flattened(), 2);
        }
    }

    fn in_place_reads_inputs_and_never_results(backend) {
        assert_sum(backend, &[1.0f32, 2.0], 3.0);
    }

    fn a_payload_that_equals_the_sentinel_arrives_as_nan(backend) {
        for dtype in Type::ALL {
            with_type!(dtype, T => assert_sum(backend, &[T::with_bits(u32::MAX); 2], T::narrow(f32::NAN)));
        }
    }

    fn zeros_keep_their_sign(backend) {
        for dtype in Type::ALL {
            with_type!(dtype, T => {
                assert_sum(backend, &[T::narrow(-0.0); 4], T::narrow(-0.0));
                assert_sum(backend, &[-0.0, 0.0, -0.0].map(T::narrow), T::narrow(0.0));
                assert_sum(backend, &[T::narrow(0.0)], T::narrow(0.0));
            });
        }
    }

    fn subnormals_are_not_flushed(backend) {
        assert_sum(backend, &[-1.5 * f32::MIN_POSITIVE, f32::MIN_POSITIVE], f32::from_bits(0x8040_0000));
    }

    fn partial_sums_are_kept_in_f32_and_in_rank_order(backend) {
        assert_sum(backend, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
        assert_sum(backend, &[60000.0, 60000.0, -60000.0].map(f16::from_f32), f16::from_f32(60000.0));
        assert_sum(backend, &[1e8f32, 1.0, -1e8, 1.0], 1.0);
    }

    fn a_small_call_leaves_nothing_behind_for_a_large_one(backend) {
        for (late, order) in [(0, [0, 1, 0, 1]), (1, [1, 0, 0, 1]), (2, [0, 0, 1, 0]), (3, [1, 1, 1, 1])] {
            let step = |i: usize| Step {
                late: Some(late),
                ..Step::new(Type::Bf16, [64, 1, 1, 64][i % 4] * 256, ALGORITHMS[order[i % 4]])
            };
            let mut ranks = backend.scheduled(late as u64, Schedule::Starve(late)).group(4);
            script::run(&mut ranks, &(0..8).map(step).collect::<Vec<_>>(), 3);
        }
    }

    /// The state word wraps around on every second call, so this crosses that too.
    fn a_clear_never_erases_a_fast_peers_data(backend) {
        const WORLD: usize = 4;
        let mut ranks = backend.scheduled(5, Schedule::Starve(1)).group(WORLD);
        let staller = Staller::new(ranks[1].queue());
        let buffer = |comm: &Communicator| {
            let values: Vec<_> = (0..8000).map(|i| (i / 8 + comm.rank()) as f32).collect();
            comm.queue().upload(&values).unwrap()
        };
        let mut buffers: Vec<_> = ranks.iter().map(buffer).collect();
        for call in 0..1000 {
            if call % 7 == 0 {
                staller.stall(Duration::from_micros(20));
            }
            for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
                let view = buffer.slice_mut(8 * call..8 * call + 8).unwrap();
                comm.all_reduce_in_place(view, Op::Sum.using(ALGORITHMS[call / 3 % 2])).unwrap();
            }
        }
        let outputs: Vec<_> = buffers.iter().map(|buffer| buffer.to_vec().unwrap()).collect();
        let expected: Vec<_> = (0..8000).map(|i| (WORLD * (i / 8) + WORLD * (WORLD - 1) / 2) as f32).collect();
        assert_all_ranks(&outputs, &expected, "1000 calls");
    }

    fn calls_of_changing_shape_do_not_overlap(backend) {
        let step = |i: usize| {
            let (dtype, bytes) = (Type::ALL[i % 3], [4 << 20, 16, 2 << 20, 4 << 10][i % 4]);
            Step::new(dtype, bytes / dtype.bytes(), ALGORITHMS[(i + i / 4 + 1) % 2])
        };
        script::run(&mut backend.group(4), &(0..backend.sized(5, 24)).map(step).collect::<Vec<_>>(), 4);
    }

    /// On an H100, these are about the fullest and the largest calls that admit the next one early.
    fn a_late_rank_becomes_resident_after_a_call_that_admits_the_next(backend) {
        for (world, kib) in [(2, 440), (2, 528), (2, 880), (2, 1056), (4, 1024)] {
            let step = |kib: usize, algorithm| Step::new(Type::Bf16, kib * backend.sized(8, 512) - 8, algorithm);
            let steps = ALGORITHMS.map(|algorithm| [Step { late: Some(1), ..step(kib, algorithm) }, step(2560, algorithm)]);
            script::run(&mut backend.group(world), steps.as_flattened(), 5);
        }
    }

    /// On a shared GPU, the wide call covers every multiprocessor before the others are launched.
    fn small_kernels_get_in_beside_a_wide_call_that_waits(backend) {
        let mut ranks = backend.group(2);
        let steps = [backend.sized(1 << 14, 1 << 20), 2133, 35].map(|len| Step::new(Type::F16, len, Algorithm::OneShot));
        let mut script = Script::new(&ranks, &[Step { late: Some(1), ..steps[0] }, steps[1], steps[2]], 6);
        for comm in &mut ranks {
            script.enqueue(comm);
            thread::sleep(Duration::from_millis(5));
        }
        script.check();
    }

    fn a_message_around_or_beyond_the_workspace_goes_in_chunks(backend) {
        for (world, workspace) in [(2, SMALLEST_WORKSPACE + 4609), (3, SMALLEST_WORKSPACE + 1)] {
            let devices = backend.scheduled(world as u64, Schedule::Starve(0)).devices(world);
            let mut ranks = builder().workspace_bytes(workspace).for_devices(&devices).unwrap();
            // With two ranks, either algorithm takes exactly 35 KiB at a time.
            let capacity = (35 << 10) / 4;
            let steps = [capacity - 1, capacity, capacity + 1, 3 * capacity, 12 * capacity + 1].map(|len| {
                ALGORITHMS.map(|algorithm| Step { misalignment: len as u8, ..Step::new(Type::F32, len, algorithm) })
            });
            script::run(&mut ranks, steps.as_flattened(), 5);
        }
    }

    /// Many short chunks and few threads, so that a slot is reused soon after its clear.
    fn chunks_reuse_slots_safely_under_every_schedule(backend) {
        check(24, (schedules(8), 0..2usize), |((seed, schedule), algorithm)| {
            let devices = backend.scheduled(seed, schedule).devices(8);
            let mut ranks = builder().workspace_bytes(SMALLEST_WORKSPACE).for_devices(&devices).unwrap();
            let len = [3 * 544 * 4 + 4, 3 * 2048 * 4 + 4][algorithm];
            let steps = [len, len / 3, len].map(|len| Step::new(Type::F32, len, ALGORITHMS[algorithm]));
            script::run(&mut ranks, &steps, seed);
        });
    }

    fn input_is_read_only_after_the_previous_kernel_has_ended(backend) {
        let mut ranks = backend.group(2);
        let staller = Staller::new(ranks[0].queue());
        for algorithm in ALGORITHMS {
            let fresh = ranks[0].queue().upload(&[5.0f32; 512]).unwrap();
            let mut buffers: Vec<_> = ranks.iter().map(|c| c.queue().upload(&[1.0f32; 512]).unwrap()).collect();
            let delay = Duration::from_millis(5);
            // SAFETY: both buffers are rank 0's, and hold 2048 bytes.
            unsafe { staller.stall_then_copy(delay, fresh.address(), buffers[0].address(), 2048) };
            for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
                comm.all_reduce_in_place(buffer, Op::Sum.using(algorithm)).unwrap();
            }
            buffers.iter().for_each(|buffer| assert_eq!(buffer.to_vec().unwrap(), [6.0; 512]));
        }
    }

    /// Each thread allocates, frees and first uses kernels while its peers already wait.
    fn ranks_on_their_own_threads_may_start_at_different_times(backend) {
        let rank = |mut comm: Communicator| {
            for call in 0..40 {
                if call % 4 == comm.rank() {
                    thread::sleep(Duration::from_millis(2));
                }
                let len = [8, 5, backend.sized(4096, 1 << 22), 1001][call / 2 % 4];
                let mut buffer = comm.queue().upload(&vec![(call + comm.rank()) as f32; len]).unwrap();
                comm.all_reduce_in_place(&mut buffer, Op::Sum.using(ALGORITHMS[call % 2])).unwrap();
                assert!(buffer.to_vec().unwrap() == vec![(4 * call + 6) as f32; len], "call {call}");
            }
        };
        let ranks = backend.group(4);
        thread::scope(|scope| ranks.into_iter().for_each(|comm| drop(scope.spawn(move || rank(comm)))));
    }

    /// Each group fills its budget with one rank's calls before the other rank makes any.
    fn two_groups_side_by_side_are_independent(backend) {
        let devices = backend.scheduled(5, Schedule::Random).devices(2);
        let mut ranks: Vec<_> = [(); 2].iter().flat_map(|()| builder().for_devices(&devices).unwrap()).collect();
        let len = backend.sized(1 << 13, 1 << 21);
        let upload = |i: usize| ranks[i].queue().upload(&vec![(1 << i) as f32; len]).unwrap();
        let mut buffers: Vec<_> = (0..4).map(upload).collect();
        let bystander = Staller::new(&Queue::new(&devices[0]).unwrap());
        for i in [0, 3, 2, 1] {
            for _ in 0..2 {
                ranks[i].all_reduce_in_place(&mut buffers[i], Op::Sum).unwrap();
            }
            if i == 3 {
                bystander.let_others_run();
            }
        }
        for (buffer, sum) in buffers.iter().zip([6.0, 6.0, 24.0, 24.0]) {
            assert!(buffer.to_vec().unwrap() == vec![sum; len]);
        }
    }
}

#[test]
fn the_bytes_between_ranks_are_those_of_the_algorithm() {
    for world in [1, 2, 3, 8] {
        let emulator = Emulator::builder().gpus(world).resident_threads(256).build();
        let mut ranks = builder().for_devices(emulator.devices()).unwrap();
        let inputs = vec![vec![1.0f32; 3 * 1024]; world];
        let (bytes, world) = (3 * 4096, world as u64);
        let expected = [world * (world - 1) * bytes, 2 * (world - 1) * bytes];
        for (algorithm, expected) in ALGORITHMS.into_iter().zip(expected) {
            let before = emulator.peer_bytes();
            reduce_once(&mut ranks, &inputs, algorithm);
            let data = emulator.peer_bytes() - before - signature_bytes(world);
            assert_eq!(data, expected, "{algorithm:?}, {world} ranks");
        }
    }
}

/// With a thread for each column, a rank can reach the next call while its peer is still between
/// two chunks.
#[test]
fn the_next_call_does_not_overtake_the_clears_of_the_last_chunks() {
    for seed in 0..12 {
        let emulator = Emulator::builder().seed(seed).gpus(2).resident_threads(8192).build();
        // A chunk then has up to 4000 columns, so the message takes six.
        let settings = builder().timeout(Duration::from_secs(1)).workspace_bytes(483 << 10);
        let step = Step::new(Type::F32, (6 * 3840 + 1) * 4, Algorithm::OneShot);
        script::run(&mut settings.for_devices(emulator.devices()).unwrap(), &[step; 2], seed);
    }
}
