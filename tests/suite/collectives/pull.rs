//! The results of the pull, from ordinary and from registered buffers.

use std::time::Duration;

use rankfold::{Algorithm, Communicator, Emulator, Link, Op, Schedule, Steps, ViewMut};
use rankfold_tests::backend::{Backend, builder, smallest_workspace};
use rankfold_tests::data::Type;
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::Staller;
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::script::{self, Registered, Step};
use rankfold_tests::table::{Table, ZERO_COPY_WAYS};

/// A group with the smallest workspace, whose table has one way for registered buffers.
fn group(backend: Backend, world: usize, way: &'static str) -> Vec<Communicator> {
    let settings = builder().link(Link::Peer).workspace_bytes(smallest_workspace(world));
    settings.tuning(Table::registered(way).tuning()).for_devices(&backend.devices(world)).unwrap()
}

fn pull(dtype: Type, len: usize, op: Op, registered: Registered) -> Step {
    Step { registered, ..Step::new(dtype, len, Method { op, ..Algorithm::Pull.into() }) }
}

/// With the input registered, with both, and in place.
fn in_each_placement(step: Step) -> [Step; 3] {
    [(Registered::Input, false), (Registered::Both, false), (Registered::Both, true)]
        .map(|(registered, in_place)| Step { registered, in_place, ..step })
}

on_both! {
    fn ordinary_buffers_are_exact_in_any_world(backend) {
        for world in [1, 2, 3, 4, 5, 8, 17] {
            let mut ranks = group(backend.scheduled(world as u64, Schedule::Random), world, "workspace");
            // The last goes round the inboxes several times.
            let lens = [0, 1, 7, 8, 128, 1031, 1024, backend.sized(100_003, 200_003) / world];
            let step = |(i, len)| {
                pull(Type::ALL[i % 3], len, OPS[(i + world) % 5], Registered::Neither).varied(i + world)
            };
            let mut steps: Vec<_> = lens.into_iter().enumerate().map(step).collect();
            steps.extend(
                [Registered::Neither, Registered::Output]
                    .map(|registered| pull(Type::Bf16, 2048, Op::Sum, registered)),
            );
            script::run(&mut ranks, &steps, world as u64);
        }
    }

    fn every_way_sums_registered_buffers_in_any_world(backend) {
        for world in [1, 2, 3, 4, 5, 8] {
            for (turn, way) in ZERO_COPY_WAYS.into_iter().enumerate() {
                let seed = (4 * world + turn) as u64;
                let mut ranks = group(backend.scheduled(seed, Schedule::Random), world, way);
                let sum = |i: usize, len| pull(Type::ALL[(turn + i) % 3], len, Op::Sum, Registered::Both);
                let misaligned = |misalignment| Step { misalignment, ..sum(1, 264) };
                let steps = [sum(0, 8), sum(1, 2056), sum(2, 1031), misaligned(1 + seed as u8)];
                let mut steps = steps.map(in_each_placement).concat();
                let long =
                    sum(0, backend.sized(96_000 / (world * world).max(8), 120_000 / world) / 8 * 8 + 8);
                steps.extend([sum(0, 0), sum(1, 1), Step { method: Method::SUM, late: Some(0), ..long }]);
                script::run(&mut ranks, &steps, seed);
            }
        }
    }

    /// The small workspace has few channels, so each thread goes round its stages many times.
    fn a_message_far_larger_than_the_workspace_is_pulled(backend) {
        for way in ["one-shot-staged", "two-shot-staged"] {
            let step = pull(Type::F32, backend.sized(70_004, 300_004), Op::Sum, Registered::Both);
            script::run(&mut group(backend, 2, way), &[step], 1);
        }
    }

    fn many_ranks_pull_from_registered_buffers(backend) {
        let world = backend.sized(64, 19);
        let steps =
            in_each_placement(pull(Type::Bf16, backend.sized(77, 2051), Op::Average, Registered::Both));
        script::run(&mut group(backend.scheduled(3, Schedule::Random), world, "two-shot"), &steps, 1);
    }

    /// A staged way has no kernel for most of these, and must give way to a plain one.
    fn every_operator_and_type_is_exact_without_copies(backend) {
        for (world, way) in [(2, "one-shot-staged"), (3, "one-shot"), (4, "two-shot-staged")] {
            let cases = Type::ALL.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op)));
            let steps = cases.flat_map(|(dtype, op)| {
                [pull(dtype, 264, op, Registered::Both), pull(dtype, 203, op, Registered::Input).varied(3)]
            });
            script::run(&mut group(backend, world, way), &steps.collect::<Vec<_>>(), 2);
        }
    }

    fn in_place_no_rank_reads_a_result(backend) {
        for (turn, way) in ZERO_COPY_WAYS.into_iter().enumerate() {
            let mut ranks = group(backend.scheduled(turn as u64, Schedule::Starve(turn % 2)), 2, way);
            for (len, algorithm) in [(1, Algorithm::Pull), (4096, Algorithm::Pull), (4096, Algorithm::Auto)] {
                let mut buffers: Vec<_> =
                    ranks.iter().map(|comm| Guarded::registered(comm, len, 0)).collect();
                buffers
                    .iter_mut()
                    .zip([1.0f32, 2.0])
                    .for_each(|(buffer, value)| buffer.write(&vec![value; len]));
                for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
                    comm.all_reduce_in_place(buffer.view_mut(), Op::Sum.using(algorithm)).unwrap();
                }
                buffers.iter().for_each(|buffer| assert_eq!(buffer.read(), vec![3.0; len], "{way}"));
            }
        }
    }

    fn a_raw_view_of_the_input_counts_as_in_place(backend) {
        for seed in 0..3 {
            let mut ranks = group(backend.scheduled(seed, Schedule::Starve(1)), 2, "one-shot");
            let mut buffers: Vec<_> = ranks.iter().map(|comm| comm.registered_zeros(64).unwrap()).collect();
            buffers.iter_mut().zip([1.0f32, 2.0]).for_each(|(buffer, value)| buffer.write(&[value; 64]).unwrap());
            for (comm, buffer) in ranks.iter_mut().zip(&buffers) {
                // SAFETY: the buffer outlives the call, and no other stream uses it.
                let output = unsafe { ViewMut::from_raw_parts(buffer.queue(), buffer.address(), 64) };
                comm.all_reduce(buffer, output.unwrap(), Op::Sum.using(Algorithm::Pull)).unwrap();
            }
            buffers.iter().for_each(|buffer| assert_eq!(buffer.to_vec().unwrap(), [3.0; 64]));
        }
    }

    /// A slow kernel fills one rank's input just before the call, and every rank reuses both of its
    /// buffers just after.
    fn buffers_are_used_only_between_the_work_before_and_after(backend) {
        const LEN: usize = 2048;
        for (turn, way) in ZERO_COPY_WAYS.into_iter().enumerate() {
            let mut ranks = group(backend.scheduled(turn as u64, Schedule::Starve(turn)), 4, way);
            let prepare = |comm: &Communicator| {
                let source = comm.queue().upload(&[1.0 + comm.rank() as f32; LEN]).unwrap();
                let buffers = [(); 3].map(|()| comm.registered_zeros::<f32>(LEN).unwrap());
                (Staller::new(comm.queue()), Steps::new(comm.queue()).unwrap(), source, buffers)
            };
            let mut held: Vec<_> = ranks.iter().map(prepare).collect();
            for (comm, (staller, steps, source, [input, output, result])) in ranks.iter_mut().zip(&mut held) {
                let delay = Duration::from_micros(if comm.rank() == 1 { 2000 } else { 0 });
                // SAFETY: both buffers are this queue's, and have that many bytes.
                unsafe { staller.stall_then_copy(delay, source.address(), input.address(), 4 * LEN) };
                comm.all_reduce(&*input, &mut *output, Op::Sum).unwrap();
                steps.place(&mut *input, 0, &*result).unwrap();
                steps.place(result, 0, &*output).unwrap();
                steps.place(output, 0, &*input).unwrap();
            }
            for (.., [_, output, result]) in &held {
                assert_eq!(result.to_vec().unwrap(), [10.0; LEN], "{way}");
                assert_eq!(output.to_vec().unwrap(), [0.0; LEN], "{way}");
            }
        }
    }

    fn replays_pull_fresh_inputs(backend) {
        for (turn, way) in ZERO_COPY_WAYS.into_iter().enumerate() {
            let mut ranks = group(backend.scheduled(turn as u64, Schedule::Starve(turn % 2)), 2, way);
            // The lengths take different numbers of channels, whose peer barriers are counted
            // apart.
            let mut steps = in_each_placement(pull(Type::Bf16, 8, Op::Sum, Registered::Both)).to_vec();
            steps.insert(1, Step { late: Some(1), ..pull(Type::F32, 6000, Op::Sum, Registered::Both) });
            steps.insert(3, pull(Type::F16, 3001, Op::Max, Registered::Neither));
            script::replay(&mut ranks, &steps, 3);
        }
    }

    fn every_form_of_the_norm_follows_a_pull(backend) {
        for (world, way) in [(2, "one-shot-staged"), (3, "two-shot"), (4, "workspace")] {
            let mut steps = Vec::new();
            for (form, hidden) in
                [(Form::Fused, 576), (Form::Split, 576), (Form::Fused, 77), (Form::Unfused, 8)]
            {
                let norm = Norm { bias: hidden == 77, ..Norm::new(hidden, form) };
                let step = norm.of(pull(Type::Bf16, 5, Op::Sum, Registered::Neither));
                steps.extend(in_each_placement(step));
                steps.extend([
                    step,
                    Step { method: Method::SUM, registered: Registered::Both, misalignment: 2, ..step },
                ]);
            }
            script::run(&mut group(backend, world, way), &steps, 3);
        }
    }
}

/// The workspace's pull would move 6 messages among four ranks whatever the way, and the Lamport
/// buffers' one-shot, which this table has for ordinary buffers, 12.
#[test]
fn without_copies_only_the_data_and_the_headers_cross() {
    // Even half of it takes both blocks.
    const BYTES: usize = 128 << 10;
    for (way, messages) in
        ZERO_COPY_WAYS.into_iter().zip([[12, 12, 6], [12, 6, 6]].into_iter().cycle())
    {
        let emulator = Emulator::builder().gpus(4).resident_threads(512).build();
        let settings = builder().workspace_bytes(256 << 10).tuning(Table::registered(way).tuning());
        let mut ranks = settings.max_blocks(2).for_devices(emulator.devices()).unwrap();
        let mut crossed = |step: Step| {
            let before = emulator.peer_bytes();
            script::run(&mut ranks, &[step], 1);
            (emulator.peer_bytes() - before) as usize
        };
        for (placement, messages) in messages.into_iter().enumerate() {
            let step = |bytes| {
                in_each_placement(pull(Type::F32, bytes / 4, Op::Sum, Registered::Both))[placement]
            };
            let [half, whole] = [BYTES / 2, BYTES].map(|bytes| crossed(step(bytes)));
            // Anything staged would need more flags for more data. The headers stay the same.
            assert_eq!(whole - half, messages * BYTES / 2, "{way}, {:?}", step(BYTES));
            assert!(whole - messages * BYTES < BYTES / 16, "{way}: {whole} bytes");
        }
    }
}
