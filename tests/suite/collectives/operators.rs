//! The operators, by every way to the exact result.

use rankfold::{Communicator, Op, Schedule, bf16, f16};
use rankfold_tests::backend::builder;
use rankfold_tests::data::{Float, Type};
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::reference::assert_all_ranks;
use rankfold_tests::script::{self, Step, reduce_once};
use rankfold_tests::{on_both, with_type};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

/// Each case is the three ranks' values and their result.
fn assert_gives<T: Float>(ranks: &mut [Communicator], op: Op, cases: &[([f32; 3], f32)]) {
    // Whole packs and a ragged one.
    let cases = || cases.iter().cycle().take(75);
    let inputs = [0, 1, 2].map(|rank| cases().map(|case| T::narrow(case.0[rank])).collect());
    let expected: Vec<_> = cases().map(|case| T::narrow(case.1)).collect();
    for method in Method::EXACT.map(|method| Method { op, ..method }) {
        let what = format!("{:?}, {method:?}", T::TYPE);
        assert_all_ranks(&reduce_once(ranks, &inputs, method), &expected, &what);
    }
}

fn assert_gives_in_any_type(ranks: &mut [Communicator], op: Op, cases: &[([f32; 3], f32)]) {
    for dtype in Type::ALL {
        with_type!(dtype, T => assert_gives::<T>(ranks, op, cases));
    }
}

on_both! {
    fn every_operator_is_exact_in_any_world(backend) {
        for world in [1, 2, 3, 4, 8, 11] {
            let mut steps = Vec::new();
            for (dtype, op) in Type::ALL.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op))) {
                steps.extend(Method::EXACT.map(|method| Step::new(dtype, backend.sized(203, 2051), Method { op, ..method })));
            }
            script::run(&mut backend.scheduled(world as u64, Schedule::Random).group(world), &steps, 1);
        }
    }

    fn an_operator_holds_through_all_chunks_of_a_long_message(backend) {
        let mut ranks = builder().workspace_bytes(256 << 10).for_devices(&backend.devices(2)).unwrap();
        let steps = [Op::Average, Op::Min].map(|op| {
            Method::EXACT.map(|method| Step { in_place: true, misalignment: 1, ..Step::new(Type::F32, 40_001, Method { op, ..method }) })
        });
        script::run(&mut ranks, steps.as_flattened(), 2);
    }

    fn a_nan_on_any_rank_gives_nan(backend) {
        let mut ranks = backend.group(3);
        let cases = [[NAN, 1.0, 2.0], [1.0, NAN, 2.0], [1.0, 2.0, NAN], [INF, -NAN, -INF], [0.0, 0.0, -NAN]];
        for op in OPS {
            assert_gives_in_any_type(&mut ranks, op, &cases.map(|values| (values, NAN)));
        }
    }

    fn min_and_max_put_minus_zero_below_zero(backend) {
        let mut ranks = backend.group(3);
        let least = [
            ([-0.0, 0.0, 0.0], -0.0),
            ([0.0, -0.0, 0.0], -0.0),
            ([0.0, 0.0, -0.0], -0.0),
            ([0.0, 0.0, 0.0], 0.0),
            ([3.0, 2.0, 5.0], 2.0),
            ([INF, INF, INF], INF),
            ([-1.0, INF, -INF], -INF),
        ];
        assert_gives_in_any_type(&mut ranks, Op::Min, &least);
        assert_gives_in_any_type(&mut ranks, Op::Max, &least.map(|(values, least)| (values.map(|x| -x), -least)));
    }

    fn a_product_has_ieee_signs_and_is_kept_in_f32(backend) {
        let mut ranks = backend.group(3);
        assert_gives_in_any_type(&mut ranks, Op::Product, &[
            ([-0.0, 2.0, 3.0], -0.0),
            ([-0.0, -2.0, 0.0], 0.0),
            ([0.0, INF, 1.0], NAN),
            ([-2.0, INF, 1.0], -INF),
            ([2.0, -3.0, 4.0], -24.0),
        ]);
        let small = 0.5f32.powi(14);
        assert_gives::<f16>(&mut ranks, Op::Product, &[([1024.0, 1024.0, small], 64.0), ([small, small, 16384.0], small)]);
        let tiny = f32::MIN_POSITIVE;
        assert_gives::<f32>(&mut ranks, Op::Product, &[([1e30, 1e30, 1e-30], INF), ([tiny, 0.25, 2.0], tiny / 2.0)]);
    }

    fn an_average_of_finite_values_is_finite_under_every_algorithm(backend) {
        fn assert_keeps<T: Float>(ranks: &mut [Communicator], methods: &[Method], value: f32, error: f32) {
            for (method, value) in methods.iter().flat_map(|&method| [value, -value].map(|x| (method, T::narrow(x)))) {
                let inputs = vec![vec![value; 43]; ranks.len()];
                let means = reduce_once(ranks, &inputs, Method { op: Op::Average, ..method }).concat();
                let is_near = |mean: &T| (mean.widen() / value.widen() - 1.0).abs() <= error;
                assert!(means.iter().all(is_near), "{method:?} of {value:?} on {} ranks: {means:?}", ranks.len());
            }
        }
        use rankfold::Algorithm::{Pull, Ring, Tree};
        let methods = [&Method::EXACT[..], &[Pull, Ring, Tree].map(Method::from)].concat();
        let with_codec = [&methods[..], &[rankfold::Codec::Q8.into()]].concat();
        for world in [3, 8] {
            let ranks = &mut backend.group(world);
            assert_keeps::<f16>(ranks, &with_codec, 10_000.0, 0.0);
            assert_keeps::<f16>(ranks, &with_codec, f16::MAX.to_f32(), 0.0);
            assert_keeps::<bf16>(ranks, &with_codec, bf16::MAX.to_f32(), 0.0);
            // Each of the sum's roundings can move the mean by half a place.
            assert_keeps::<f32>(ranks, &methods, 1e38, world as f32 * f32::EPSILON);
            assert_keeps::<f32>(ranks, &methods, f32::MAX, world as f32 * f32::EPSILON);
        }
        let (ranks, half) = (&mut backend.group(3), 2f32.powi(127));
        assert_gives::<f32>(ranks, Op::Average, &[([half, half, -half / 2.0], half / 2.0), ([half, half, -INF], -INF)]);
    }

    fn an_average_divides_the_f32_sum_and_rounds_once(backend) {
        let mut ranks = backend.group(3);
        assert_gives_in_any_type(&mut ranks, Op::Average, &[([-0.0; 3], -0.0), ([-0.0, 0.0, -0.0], 0.0), ([1.0, 2.0, 6.0], 3.0)]);
        // Rounding the sum first would give infinity, 682.5 and 86.5.
        assert_gives::<f16>(&mut ranks, Op::Average, &[([60000.0; 3], 60000.0), ([2048.0, 1.0, 0.0], 683.0)]);
        assert_gives::<bf16>(&mut ranks, Op::Average, &[([256.0, 5.0, 0.0], 87.0)]);
        // Multiplying by a rounded third would be one place off, and dividing first would give 0.
        let least = f32::from_bits(1);
        assert_gives::<f32>(&mut ranks, Op::Average, &[([1.0, 2.0, 2.0], 5.0 / 3.0), ([least; 3], least), ([-least, 0.0, 0.0], -0.0)]);
    }
}
