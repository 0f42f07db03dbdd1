//! Reducing a buffer to one value.

use std::cmp::{max_by, min_by};

use rankfold::f16;
use rankfold::train::Statistic::{self, Max, MaxAbs, Min, Product, Sum};
use rankfold::train::{Reducer, Update};
use rankfold_tests::data::Float;
use rankfold_tests::guarded::Guarded;
use rankfold_tests::reference::train::sum_squares;
use rankfold_tests::reference::{assert_same, assert_same_bytes};
use rankfold_tests::{on_both, with_type};

use super::bench::{Bench, Fill, TILE, check, fills, lens, types};

pub const STATISTICS: [Statistic; 5] = [Sum, Product, Min, Max, MaxAbs];

pub fn reduced<T: Float>(bench: &mut Bench, input: &Guarded<T>, statistic: Statistic) -> f32 {
    let (mut reducer, mut result) =
        (Reducer::new(&bench.queue, input.view().len()).unwrap(), bench.blank(1));
    reducer.reduce(input.view(), result.view_mut(), statistic).unwrap();
    result.read()[0]
}

pub fn squared<T: Float>(bench: &mut Bench, input: &Guarded<T>) -> f64 {
    let (mut reducer, mut result) =
        (Reducer::new(&bench.queue, input.view().len()).unwrap(), bench.blank(1));
    reducer.sum_squares(input.view(), result.view_mut(), Update::Overwrite).unwrap();
    result.read()[0]
}

/// Squares are exact in `f64`, and each of the two sums rounds fewer than `len` times.
#[track_caller]
pub fn assert_squares<T: Float>(actual: f64, values: &[T]) {
    let expected = sum_squares(values);
    let is_right = match expected {
        _ if expected.is_nan() => actual.is_nan(),
        f64::INFINITY => actual == expected,
        _ => (actual - expected).abs() <= values.len() as f64 * f64::EPSILON * expected,
    };
    assert!(is_right, "the sum of squares is {actual}, not {expected}");
}

/// For values that give the same in any order.
pub fn assert_exact<T: Float>(bench: &mut Bench, values: &[T], statistics: &[Statistic]) {
    let input = bench.holding(values);
    for &statistic in statistics {
        let all = values.iter().map(|value| value.widen());
        let expected = match statistic {
            _ if all.clone().any(f32::is_nan) => f32::NAN,
            Sum => all.reduce(|a, b| a + b).unwrap_or(0.0),
            Product => all.product(),
            Min => all.fold(f32::INFINITY, |a, b| min_by(a, b, f32::total_cmp)),
            Max => all.fold(f32::NEG_INFINITY, |a, b| max_by(a, b, f32::total_cmp)),
            _ => all.map(f32::abs).fold(0.0, f32::max),
        };
        assert_same(&[reduced(bench, &input, statistic)], &[expected], &format!("{statistic:?}"));
    }
    assert_same_bytes(&input.read(), values, "the input");
}

/// Each is ±1, but for a few powers of two. No sum or product of up to 2^23 of them rounds, and
/// each of them counts in the sum.
pub fn exact_values<T: Float>(bench: &mut Bench, len: usize) -> Vec<T> {
    let mut values: Vec<_> =
        (0..len).map(|_| T::narrow(if bench.rng.bool() { 1.0 } else { -1.0 })).collect();
    for power in [2.0, -4.0, 8.0, -16.0, 32.0].into_iter().take(len) {
        values[bench.rng.usize(..len)] = T::narrow(power);
    }
    values
}

/// `len` roundings of `f32` change a value by this share at most.
fn rounding_bound(len: usize) -> f64 {
    let first_order = len as f64 * f32::ROUNDOFF;
    first_order / (1.0 - first_order)
}

fn check_ordered<T: Float>(bench: &mut Bench, len: usize) {
    let near_one = |x: f32| T::narrow((1.0 + x / 64.0).copysign(x.sin() + 0.5));
    let values: Vec<T> = bench.values(Fill::Normal, len).into_iter().map(near_one).collect();
    let results = [0, bench.rng.usize(1..8)].map(|offset| {
        let input = bench.holding_at(&values, offset);
        let [sum, product] = [Sum, Product].map(|each| f64::from(reduced(bench, &input, each)));
        [sum, product, squared(bench, &input)]
    });
    assert_same_bytes(&results[1], &results[0], "misaligned");
    let ([sum, product, squares], wide) = (results[0], values.iter().map(|x| f64::from(x.widen())));
    let (exact, size) = (wide.clone().sum::<f64>(), wide.clone().map(f64::abs).sum::<f64>());
    assert!((sum - exact).abs() <= rounding_bound(len) * size, "the sum is {sum}, not {exact}");
    let exact: f64 = wide.product();
    assert!((product / exact - 1.0).abs() <= rounding_bound(len), "{product} is not {exact}");
    assert_squares(squares, &values);
}

on_both! {
    fn every_element_counts_once(backend) {
        check(backend, 50, (types(), lens()), |bench, (dtype, len)| with_type!(dtype, T => {
            let values = exact_values::<T>(bench, len);
            assert_exact(bench, &values, &STATISTICS);
        }));
    }

    fn extremes_and_squares_match_the_reference(backend) {
        check(backend, 100, (types(), fills(), lens()), |bench, (dtype, fill, len)| with_type!(dtype, T => {
            let values = bench.values::<T>(fill, len);
            assert_exact(bench, &values, &[Min, Max, MaxAbs]);
            let input = bench.holding(&values);
            assert_squares(squared(bench, &input), &values);
        }));
    }

    fn sums_and_products_are_close_and_ignore_alignment(backend) {
        check(backend, 50, (types(), lens()), |bench, (dtype, len)| {
            with_type!(dtype, T => check_ordered::<T>(bench, len));
        });
    }

    fn no_values_give_the_identity(backend) {
        let mut bench = Bench::new(backend);
        let empty = bench.blank::<f32>(0);
        let results = STATISTICS.map(|statistic| reduced(&mut bench, &empty, statistic));
        assert_same(&results, &[0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, 0.0], "the identities");
        assert_eq!(squared(&mut bench, &empty).to_bits(), 0);
    }

    fn a_sum_accumulates_in_f32(backend) {
        let mut bench = Bench::new(backend);
        let input = bench.holding(&[2048.0, 1.0, 1.0].map(f16::from_f32));
        assert_eq!(reduced(&mut bench, &input, Sum), 2050.0);
        let input = bench.holding(&[f16::MAX; 4]);
        assert_eq!(reduced(&mut bench, &input, Sum), 4.0 * 65504.0);
    }

    fn one_nan_anywhere_makes_every_statistic_nan(backend) {
        let mut bench = Bench::new(backend);
        for (len, at) in [(2, 0), (2, 1), (TILE, 777), (2 * TILE + 1, 2 * TILE)] {
            for nan in [f32::NAN, f32::from_bits(0xFF80_0001)] {
                let mut values = vec![1.0; len];
                values[at] = nan;
                assert_exact(&mut bench, &values, &STATISTICS);
            }
        }
    }

    fn zeros_keep_their_sign_and_subnormals_their_value(backend) {
        let mut bench = Bench::new(backend);
        let least = f32::from_bits(1);
        for values in [&[0.0, -0.0][..], &[-0.0, 0.0], &[-0.0; 5], &[least, least, -0.0], &[-least]] {
            assert_exact(&mut bench, values, &STATISTICS);
        }
    }

    fn squares_of_ones_count_them_twice_in_a_row(backend) {
        let mut bench = Bench::new(backend);
        let (ones, mut sum) = (bench.holding(&vec![1.0f32; 65537]), bench.blank(1));
        let mut reducer = Reducer::new(&bench.queue, 65537).unwrap();
        for len in [1, 255, 65537, 257] {
            for _ in 0..2 {
                reducer.sum_squares(ones.view().slice(..len).unwrap(), sum.view_mut(), Update::Overwrite).unwrap();
                assert_eq!(sum.read(), [len as f64]);
            }
        }
    }

    fn squares_accumulate_across_tensors_in_f64(backend) {
        let mut bench = Bench::new(backend);
        let (mut reducer, mut sum) = (Reducer::new(&bench.queue, 3000).unwrap(), bench.holding(&[f64::NAN]));
        let (first, empty) = (bench.holding(&[1e6f32]), bench.blank::<f32>(0));
        let last = bench.holding(&[f16::from_f32(-0.5); 3000]);
        reducer.sum_squares(first.view(), sum.view_mut(), Update::Overwrite).unwrap();
        reducer.sum_squares(empty.view(), sum.view_mut(), Update::Accumulate).unwrap();
        reducer.sum_squares(last.view(), sum.view_mut(), Update::Accumulate).unwrap();
        assert_eq!(sum.read(), [1e12 + 750.0]);
    }
}
