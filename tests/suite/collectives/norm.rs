//! Residual and RMSNorm in all its forms, and the traps of each.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use proptest::prelude::*;
use rankfold::{
    Algorithm, Buffer, Codec, Communicator, Emulator, Error, Op, RmsNorm, Schedule, ViewMut, Wire,
    bf16, f16,
};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::data::{Float, Type, normal};
use rankfold_tests::kernels::Staller;
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{self, Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::property::{check, schedules, sums_and_norms, workspaces};
use rankfold_tests::reference::{NormInputs, assert_normed, assert_same};
use rankfold_tests::script::{self, Script, Step};

use crate::failures::bad_input::{assert_refused, assert_usable};

const FORMS: [(Form, Algorithm); 4] = [
    (Form::Fused, Algorithm::OneShot),
    (Form::Fused, Algorithm::TwoShot),
    (Form::Split, Algorithm::TwoShot),
    (Form::Unfused, Algorithm::Auto),
];

fn in_every_form(dtype: Type, rows: usize, hidden: usize) -> [Step; 4] {
    FORMS.map(|(form, algorithm)| Norm::new(hidden, form).of(Step::new(dtype, rows, algorithm)))
}

/// The values, the residual and the weight.
fn upload<T: Float>(comm: &Communicator, given: &NormInputs<T>) -> [Buffer<T>; 3] {
    [&given.inputs[comm.rank()], &given.residual, &given.weight]
        .map(|v| comm.queue().upload(v).unwrap())
}

/// Makes one call in place on each rank that has buffers.
fn enqueue<T: Float>(
    ranks: &mut [Communicator],
    buffers: &mut [[Buffer<T>; 3]],
    given: &NormInputs<T>,
    (form, algorithm): (Form, Algorithm),
) {
    let form = (form, Method { algorithm, ..given.method });
    for (comm, [values, residual, weight]) in ranks.iter_mut().zip(buffers) {
        let norm = RmsNorm::new(weight.len(), &*weight, given.epsilon);
        norm_call::enqueue(comm, form, (None, values.into()), residual.into(), &norm).unwrap();
    }
}

/// Checks all ranks against the reference, and returns their output.
fn collect<T: Float>(buffers: &[[Buffer<T>; 3]], given: &NormInputs<T>, what: &str) -> Vec<T> {
    let [mut outputs, residuals] =
        [0, 1].map(|i| buffers.iter().map(|b| b[i].to_vec().unwrap()).collect::<Vec<_>>());
    assert_normed(given, &residuals, &outputs, what);
    outputs.remove(0)
}

/// Runs every form, checks that they agree in every bit, and returns their output.
fn normalise<T: Float>(ranks: &mut [Communicator], given: &NormInputs<T>) -> Vec<T> {
    let is_encoded = given.method.codec.is_some() || given.method.wire.is_some();
    let [first, others @ ..] = FORMS.map(|form| {
        let form = if is_encoded && form.1 == Algorithm::OneShot {
            (form.0, Algorithm::Auto)
        } else {
            form
        };
        let mut buffers: Vec<_> = ranks.iter().map(|comm| upload(comm, given)).collect();
        enqueue(ranks, &mut buffers, given, form);
        collect(&buffers, given, &format!("{form:?}"))
    });
    others.iter().for_each(|other| assert_same(other, &first, "another form"));
    first
}

/// Two ranks' inputs that make the new residual `h`, with weights of 1.
fn giving<T: Float>(h: &[f32], hidden: usize) -> NormInputs<T> {
    let (h, zeros) = (h.iter().map(|&h| T::narrow(h)).collect(), vec![T::narrow(0.0); h.len()]);
    NormInputs::new(vec![zeros.clone(), h], zeros, vec![T::narrow(1.0); hidden])
}

fn check_row_against_its_batch(backend: Backend, hidden: usize, rows: usize) {
    let mut rng = fastrand::Rng::with_seed(hidden as u64);
    let h: Vec<_> = (0..rows * hidden).map(|_| rng.f32() - 0.5).collect();
    // In f32 the output shows the last bit of the scale. The seeds give GPUs of each kind and size.
    let batch = normalise(&mut backend.group(2), &giving::<f32>(&h, hidden));
    for (seed, row) in [(1, 0), (6, 1), (12, rows / 2), (21, rows - 1)] {
        let mut ranks = backend.scheduled(seed, Schedule::Random).group(2);
        let alone = normalise(&mut ranks, &giving::<f32>(&h[row * hidden..][..hidden], hidden));
        assert_same(&alone, &batch[row * hidden..][..hidden], &format!("row {row} alone"));
    }
}

on_both! {
    fn any_sequence_of_norms_and_sums_is_right(backend) {
        let worlds = prop_oneof![2 => Just(2), 2 => Just(4), 2 => Just(8), 4 => 1..=9usize, 1 => 10..=backend.max_world()];
        let groups = worlds.prop_flat_map(|world| (Just(world), workspaces(world)));
        let case = groups.prop_flat_map(move |(world, workspace)| {
            let max_len = backend.sized(120_000 / (world * world).max(4), 1_000_000 / world);
            (Just(world), schedules(world), Just(workspace), any::<bool>(), sums_and_norms(world, max_len, workspace))
        });
        check(backend.sized(120, 150), case, |(world, (seed, schedule), workspace, dependent, steps)| {
            let devices = backend.scheduled(seed, schedule).devices(world);
            let settings = builder().workspace_bytes(workspace).dependent_launch(dependent);
            script::run(&mut settings.for_devices(&devices).unwrap(), &steps, seed);
        });
    }

    /// In `f32` the output shows the last bit of the scale. Groups and tiles straddle these rows.
    fn every_form_has_the_same_bits_with_any_operator_codec_or_wire(backend) {
        let mut ranks = backend.group(3);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut values = |len| normal::<f32>(&mut rng, len, 1.0);
        let mut given = NormInputs::new(vec![values(3000), values(3000), values(3000)], values(3000), values(1000));
        let encoded = [
            Codec::Raw.into(),
            Codec::Q4.into(),
            Method { wire: Some(Wire::Bf16), ..Method::SUM },
            Method { op: Op::Average, wire: Some(Wire::F16), ..Codec::Q8.into() },
        ];
        for method in OPS.map(Method::from).into_iter().chain(encoded) {
            given.method = method;
            normalise(&mut ranks, &given);
        }
    }

    fn squares_neither_overflow_nor_underflow_in_f16(backend) {
        let mut ranks = backend.group(2);
        assert_eq!(normalise(&mut ranks, &giving::<f16>(&[256.0; 64], 64)), [f16::ONE; 64]);
        let tiny = NormInputs { epsilon: 1e-12, ..giving::<f16>(&[1e-4; 64], 64) };
        assert_eq!(normalise(&mut ranks, &tiny), [f16::ONE; 64]);
    }

    fn a_row_of_zeros_gives_zeros_and_a_wild_row_spoils_only_itself(backend) {
        let h = [[0.0, -0.0], [f32::INFINITY, 1.0], [2.0, -2.0], [3e19, 1.0], [1.0, f32::NAN]];
        let given = NormInputs { epsilon: 1e-12, ..giving::<bf16>(h.as_flattened(), 2) };
        let nan = [f32::NAN; 2];
        let expected: Vec<_> = [[0.0; 2], nan, [1.0, -1.0], nan, nan].as_flattened().iter().map(|&y| bf16::from_f32(y)).collect();
        assert_same(&normalise(&mut backend.group(2), &given), &expected, "the output");
    }

    /// The residuals give ties, cancellation, subnormals, both zeros and overflow.
    fn the_new_residual_is_the_rounded_sum_of_any_16_bit_values(backend) {
        fn check_type<T: Float + bytemuck::Pod>(backend: Backend, digits: u16) {
            let sums = (0..=u16::MAX).step_by(backend.sized(257, 1));
            let pairs = sums.flat_map(|a| {
                let (half_ulp, other) = (a.wrapping_sub(digits << (digits - 1)), a.wrapping_mul(40_503));
                [a, a ^ 0x8000, a ^ 0x8001, half_ulp, half_ulp & !((1 << (digits - 1)) - 1), 1, 0x8000, other].map(|b| (a, b))
            });
            let (sums, residual): (Vec<u16>, Vec<u16>) = pairs.unzip();
            let inputs = vec![vec![T::narrow(-0.0); sums.len()], bytemuck::cast_slice(&sums).to_vec()];
            normalise(&mut backend.group(2), &NormInputs::new(inputs, bytemuck::cast_slice(&residual).to_vec(), vec![T::narrow(0.0); 64]));
        }
        check_type::<bf16>(backend, 8);
        check_type::<f16>(backend, 11);
    }

    fn a_weight_of_minus_zero_keeps_its_sign(backend) {
        let given = NormInputs { weight: vec![-0.0f32, 0.0], ..giving(&[1.0, 1.0], 2) };
        assert_same(&normalise(&mut backend.group(2), &given), &[-0.0, 0.0], "the output");
    }

    fn spare_threads_stay_for_the_reduction(backend) {
        for (seed, world) in [(0, 2), (12, 3), (1, 4), (2, 8)] {
            let steps = [1, 7, 8, 2880, 8200].map(|hidden| in_every_form(Type::F16, 2, hidden));
            script::run(&mut backend.scheduled(seed, Schedule::Random).group(world), steps.as_flattened(), 1);
        }
    }

    /// Without clusters, the second load ends inside a warp.
    fn a_warp_may_have_columns_in_only_some_of_its_lanes(backend) {
        let mut ranks = backend.scheduled(12, Schedule::Random).group(2);
        for seed in 0..backend.sized(1, 20) {
            script::run(&mut ranks, &in_every_form(Type::F16, backend.sized(2, 35), 10_800), seed);
        }
    }

    fn the_longest_rows_work(backend) {
        for (seed, dtype, hidden) in [(0, Type::Bf16, 65_536), (12, Type::F32, 65_536), (1, Type::F16, 65_535), (1, Type::F32, 131_072)] {
            let mut ranks = backend.scheduled(seed, Schedule::Random).group(backend.sized(2, 8));
            script::run(&mut ranks, &in_every_form(dtype, backend.sized(1, 9), hidden), 2);
        }
    }

    fn a_row_has_the_same_bits_alone_and_in_a_batch(backend) {
        check_row_against_its_batch(backend, backend.sized(96, 4096), 512);
        check_row_against_its_batch(backend, 5000, backend.sized(12, 512));
    }

    fn a_row_has_the_same_bits_in_any_world(backend) {
        let h: Vec<_> = (0..3 * 2880).map(|i| (i as f32).sin()).collect();
        let [first, others @ ..] = [2, 3, 4, 8].map(|world| {
            let mut given = giving::<f32>(&h, 2880);
            given.inputs.resize(world, given.inputs[0].clone());
            normalise(&mut backend.group(world), &given)
        });
        others.iter().for_each(|other| assert_same(other, &first, "another world"));
    }

    fn rows_beyond_the_workspace_go_in_chunks_and_replay(backend) {
        for (world, dtype) in [(2, Type::F32), (3, Type::Bf16), (4, Type::F16)] {
            let devices = backend.scheduled(world as u64, Schedule::Starve(1)).devices(world);
            let mut ranks = builder().workspace_bytes(256 << 10).for_devices(&devices).unwrap();
            let mut script = Script::new(&ranks, &in_every_form(dtype, 37, 2048), 3);
            let graphs: Vec<_> = ranks.iter_mut().map(|comm| script.capture(comm)).collect();
            for _ in 0..2 {
                script.refresh();
                graphs.iter().for_each(|graph| graph.replay().unwrap());
                script.check();
            }
        }
    }

    fn the_residual_is_read_only_after_the_previous_kernel_has_ended(backend) {
        let mut ranks = backend.group(2);
        let staller = Staller::new(ranks[0].queue());
        let given = NormInputs { residual: vec![3.0; 512], ..giving::<f32>(&[1.0; 512], 256) };
        for form in FORMS {
            let mut buffers: Vec<_> = ranks.iter().map(|comm| upload(comm, &given)).collect();
            let fresh = std::mem::replace(&mut buffers[0][1], ranks[0].queue().zeros(512).unwrap());
            let (from, to) = (fresh.address(), buffers[0][1].address());
            // SAFETY: both buffers are rank 0's, and hold 2048 bytes.
            let produce = || unsafe { staller.stall_then_copy(Duration::from_millis(5), from, to, 2048) };
            // The producer comes right before the kernel that reads the residual.
            let [values, residual, weight] = &mut buffers[0];
            let (comm, norm) = (&mut ranks[0], RmsNorm::new(256, &*weight, given.epsilon));
            match form {
                (Form::Split, _) => comm.all_reduce_rms_norm_split(values, residual, &norm, Op::Sum, produce),
                (Form::Fused, algorithm) => {
                    produce();
                    comm.all_reduce_rms_norm(values, residual, &norm, Op::Sum.using(algorithm))
                }
                (Form::Unfused, _) => {
                    comm.all_reduce_in_place(&mut *values, Op::Sum).unwrap();
                    produce();
                    comm.queue().rms_norm(values, residual, &norm)
                }
            }
            .unwrap();
            enqueue(&mut ranks[1..], &mut buffers[1..], &given, form);
            collect(&buffers, &given, &format!("{form:?}"));
        }
    }

    fn a_split_exchange_is_finished_whatever_happens_in_between(backend) {
        let mut ranks = backend.group(2);
        let given = giving::<bf16>(&[2.0; 128], 64);
        let mut buffers: Vec<_> = ranks.iter().map(|comm| upload(comm, &given)).collect();
        let graph = ranks[0].queue().capture(|| Ok(())).unwrap();
        let [values, residual, weight] = &mut buffers[0];
        let queue = ranks[0].queue().clone();
        let between = || {
            assert!(matches!(queue.capture(|| Ok(())), Err(Error::ExchangeOpen { .. })));
            panic!("{}", graph.replay().unwrap_err())
        };
        let norm = RmsNorm::new(64, &*weight, given.epsilon);
        let split = || ranks[0].all_reduce_rms_norm_split::<_, ()>(values, residual, &norm, Op::Sum, between);
        let panic = catch_unwind(AssertUnwindSafe(split)).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("between the two halves"));

        enqueue(&mut ranks[1..], &mut buffers[1..], &given, FORMS[2]);
        collect(&buffers, &given, "after the panic");
        graph.replay().unwrap();
        assert_usable(&mut ranks);
    }

    fn an_absent_rank_is_named_in_every_form(backend) {
        let settings = builder().timeout(Duration::from_millis(100)).workspace_bytes(256 << 10);
        let mut ranks = settings.for_devices(&backend.devices(2)).unwrap();
        let given = giving::<f32>(&[1.0; 5 * 8192], 8192);
        for form in FORMS {
            let mut buffers = [upload(&ranks[0], &given)];
            enqueue(&mut ranks, &mut buffers, &given, form);
            let outcome = ranks[0].queue().synchronize();
            assert!(matches!(outcome, Err(Error::Timeout { rank: 0, peer: 1, .. })), "{form:?}: {outcome:?}");
            Communicator::reset_all(&mut ranks).unwrap();
        }
        normalise(&mut ranks, &given);
    }

    fn bad_parameters_are_refused_before_the_exchange(backend) {
        let mut ranks = builder().workspace_bytes(256 << 10).for_devices(&backend.devices(2)).unwrap();
        let queue = ranks[0].queue().clone();
        let zeros = |len| queue.zeros::<f32>(len).unwrap();
        let (weight, long) = (zeros(4), zeros(131_073));
        let foreign = ranks[1].queue().zeros::<f32>(4).unwrap();
        let good = RmsNorm::new(4, &weight, 1e-5);
        for (norm, lens, cause) in [
            (RmsNorm::new(131_073, &long, 1e-5), [131_073; 2], "`hidden` is 131073, but must be from 1 to 131072"),
            (RmsNorm::new(0, &weight, 1e-5), [8; 2], "`hidden` is 0"),
            (RmsNorm::new(8, &weight, 1e-5), [8; 2], "`weight` has 4 elements, but 8"),
            (RmsNorm::new(4, &foreign, 1e-5), [8; 2], "`weight` "),
            (good.bias(&long), [8; 2], "`bias` has 131073 elements"),
            (good.weight_offset(f32::NAN), [8; 2], "`weight_offset` is NaN"),
            (good, [7; 2], "whole rows of 4"),
            (good, [8, 4], "`residual` has 4 elements, but 8"),
        ]
        .into_iter()
        .chain([0.0, -1e-5, 1e-40, f32::NAN, f32::INFINITY].map(|bad| (RmsNorm::new(4, &weight, bad), [8; 2], "`epsilon`")))
        {
            let [mut x, mut residual] = lens.map(zeros);
            assert_refused(ranks[0].all_reduce_rms_norm(&mut x, &mut residual, &norm, Op::Sum), cause);
            assert_refused(ranks[0].all_reduce_rms_norm_split(&mut x, &mut residual, &norm, Op::Sum, || ()), cause);
            assert_refused(queue.rms_norm(&mut x, &mut residual, &norm), cause);
        }

        let [mut x, mut residual, wide] = [20_000; 3].map(zeros);
        let outcome = ranks[0].all_reduce_rms_norm(&mut x, &mut residual, &RmsNorm::new(20_000, &wide, 1e-5), Op::Sum);
        assert_refused(outcome, "a row of 80000 bytes needs a workspace of 659456 bytes");
        let one_shot = Op::Sum.using(Algorithm::OneShot);
        assert_refused(ranks[0].all_reduce_rms_norm_split(&mut x, &mut residual, &good, one_shot, || ()), "`algorithm`");
        // SAFETY: the call is refused.
        let alias = unsafe { ViewMut::from_raw_parts(&queue, x.address(), x.len()).unwrap() };
        assert_refused(ranks[0].all_reduce_rms_norm(&mut x, (&residual, alias), &good, Op::Sum), "overlap");
        assert_usable(&mut ranks);
    }

    fn a_row_too_long_for_one_shot_goes_by_two_shot(backend) {
        let mut ranks = builder().workspace_bytes(651_264).for_devices(&backend.devices(4)).unwrap();
        script::run(&mut ranks, &in_every_form(Type::F32, 2, 20_000), 4);
    }
}

/// The ranks that share a GPU exchange and finish in two kernels, and the last rank in one.
#[test]
fn ranks_that_pick_different_forms_do_not_wait_for_each_other() {
    let emulator = Emulator::builder().gpus(2).build();
    let devices = [0, 0, 0, 1].map(|gpu| emulator.devices()[gpu].clone());
    let steps = [256, 512, 768, 1024, 1280, 2048].map(|hidden| {
        Norm::new(hidden, Form::Fused).of(Step::new(Type::Bf16, 5, Algorithm::TwoShot))
    });
    for max_blocks in 1..=3 {
        let mut ranks = builder().max_blocks(max_blocks).for_devices(&devices).unwrap();
        script::run(&mut ranks, &steps, max_blocks as u64);
    }
}
