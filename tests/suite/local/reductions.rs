//! The warp and block reductions, and the conversions beneath everything.

use std::fmt::Debug;

use approx::assert_abs_diff_eq;
use bytemuck::Pod;
use proptest::prelude::*;
use rankfold::{Queue, Shape, bf16, f16};
use rankfold_kernels::float::FloatType;
use rankfold_kernels::op::{Max, Min, Product, Sum};
use rankfold_kernels::{Entry, Global, block, cluster};
use rankfold_test_kernels::convert::{self, Convert};
use rankfold_test_kernels::reduce::{Args, InCluster, ROWS, Reduce};
use rankfold_tests::data::Float;
use rankfold_tests::property::{check, schedules};
use rankfold_tests::{kernels, on_both, reference};

fn launch<T, K>(queue: &Queue, shape: Shape, scratch_len: u32, a: &[T], b: &[T]) -> Vec<T>
where
    T: Pod + Send + Sync,
    K: Entry<Args = Args<T>>,
{
    let function = queue.device().load::<K>(kernels::REDUCE).unwrap();
    let input = queue.upload(&[a, b].concat()).unwrap();
    let output = queue.zeros::<T>(ROWS * a.len()).unwrap();
    let args = Args { input: Global::new(input.address()), output: Global::new(output.address()) };
    let shape = shape.shared_bytes(scratch_len * size_of::<T>() as u32);
    // SAFETY: the buffers and the scratch are as `Args` says.
    unsafe { queue.launch(&function, shape, &args).unwrap() };
    output.to_vec().unwrap()
}

/// Checks two clusters of `size` blocks against `expected`, which is exact in any order.
fn check_clusters<T, O>(queue: &Queue, size: usize, a: &[T], b: &[T], expected: impl Fn(&[T]) -> T)
where
    T: Pod + Debug + PartialEq + Send + Sync,
    InCluster<T, O>: Entry<Args = Args<T>>,
{
    let each = a.len() / 2;
    let shape = Shape::new(2 * size as u32, (each / size) as u32).cluster(size as u32);
    let output = launch::<T, InCluster<T, O>>(queue, shape, cluster::SCRATCH_LEN, a, b);
    for (row, (input, receivers)) in
        output.chunks(a.len()).zip([(a, 1), (b, each), (a, each), (b, 1)])
    {
        for (results, values) in row.chunks(each).zip(input.chunks(each)) {
            assert_eq!(results[..receivers], vec![expected(values); receivers]);
        }
    }
}

/// Runs all the reductions on two inputs, and hands `verify` each result with the values that it
/// must have come from.
fn reduce<T, O>(queue: &Queue, a: &[T], b: &[T], verify: impl Fn(T, &[T]))
where
    T: Pod + Debug + Send + Sync,
    Reduce<T, O>: Entry<Args = Args<T>>,
{
    let threads = a.len();
    let output =
        launch::<T, Reduce<T, O>>(queue, Shape::new(1, threads as u32), block::SCRATCH_LEN, a, b);
    let rows: Vec<_> = output.chunks(threads).collect();
    let in_all = |results: &[T], values| {
        assert!(results.iter().all(|r| bytemuck::bytes_of(r) == bytemuck::bytes_of(&results[0])));
        verify(results[0], values);
    };
    rows[0].chunks(32).zip(a.chunks(32)).for_each(|(warp, values)| verify(warp[0], values));
    rows[1].chunks(32).zip(b.chunks(32)).for_each(|(warp, values)| in_all(warp, values));
    [(2, a), (3, b), (6, a)].into_iter().for_each(|(row, values)| verify(rows[row][0], values));
    [(4, a), (5, b)].into_iter().for_each(|(row, values)| in_all(rows[row], values));
}

/// NaN wins, and `total_cmp` puts -0 below +0.
fn extreme(values: &[f32], largest: bool) -> f32 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f32::total_cmp);
    let end = if largest { sorted[sorted.len() - 1] } else { sorted[0] };
    if values.iter().any(|value| value.is_nan()) { f32::NAN } else { end }
}

fn check_extremes(queue: &Queue, a: &[f32], b: &[f32]) {
    let same = |got, expected| reference::assert_same(&[got], &[expected], "the extreme");
    reduce::<f32, Min>(queue, a, b, |got, values| same(got, extreme(values, false)));
    reduce::<f32, Max>(queue, a, b, |got, values| same(got, extreme(values, true)));
}

/// Widens every 16-bit value, and narrows it, the midpoint above it and that one's neighbours.
fn check_conversions<T: Float>(queue: &Queue, dtype: FloatType) {
    let halves: Vec<T> = (0..4 << 16).map(|i| T::with_bits(i / 4)).collect();
    let float = |i: u32| {
        let [low, high] = [i / 4, i / 4 + 1].map(|bits| f64::from(T::with_bits(bits).widen()));
        // Above the largest finite value, the step is that of the values below it.
        let below = f64::from(T::with_bits((i / 4).saturating_sub(1)).widen());
        let middle = (low + if high.is_infinite() { low - below } else { high - low } / 2.0) as f32;
        [low as f32, middle.next_down(), middle, middle.next_up()][i as usize % 4]
    };
    let floats: Vec<f32> = (0..4 << 16).map(float).collect();

    let function = queue.device().load::<Convert>(kernels::SUPPORT).unwrap();
    let inputs = (queue.upload(&halves).unwrap(), queue.upload(&floats).unwrap());
    let widened = queue.zeros::<f32>(halves.len()).unwrap();
    let narrowed = queue.zeros::<T>(floats.len()).unwrap();
    let args = convert::Args {
        halves: Global::new(inputs.0.address()),
        widened: Global::new(widened.address()),
        floats: Global::new(inputs.1.address()),
        narrowed: Global::new(narrowed.address()),
        dtype,
    };
    // SAFETY: each buffer has eight elements for each of 128 x 256 threads.
    unsafe { queue.launch(&function, Shape::new(128, 256), &args).unwrap() };
    let expected: Vec<_> = halves.iter().map(|half| half.widen()).collect();
    reference::assert_same(&widened.to_vec().unwrap(), &expected, "widened");
    let expected: Vec<_> = floats.iter().map(|&float| T::narrow(float)).collect();
    reference::assert_same(&narrowed.to_vec().unwrap(), &expected, "narrowed");
}

on_both! {
    fn every_block_size_counts_every_thread(backend) {
        let queue = Queue::new(&backend.device()).unwrap();
        for threads in 1..=1024 {
            reduce::<f32, Sum>(&queue, &vec![1.0; threads], &vec![2.0; threads], |got, values| {
                assert_eq!(got, values[0] * values.len() as f32, "{threads} threads");
            });
        }
    }

    fn reductions_match_plain_loops(backend) {
        let threads = prop_oneof![1..70usize, 1..=1024usize];
        check(backend.sized(40, 200), (threads, schedules(1)), |(threads, (seed, schedule))| {
            let queue = Queue::new(&backend.scheduled(seed, schedule).device()).unwrap();
            let mut rng = fastrand::Rng::with_seed(seed);
            let [a, b] = [(); 2].map(|()| (0..threads).map(|_| 0.5 + rng.f32()).collect::<Vec<_>>());
            let wide = |values: &[f32]| values.iter().map(|&v| f64::from(v)).collect::<Vec<_>>();

            // A value passes through at most 10 additions, and all are positive.
            reduce::<f32, Sum>(&queue, &a, &b, |got, values| {
                let exact: f64 = wide(values).iter().sum();
                assert_abs_diff_eq!(f64::from(got), exact, epsilon = 10.0 * exact / f64::from(1 << 24));
            });
            // Sums of 1024 values of 24 bits are exact in f64, in any order.
            reduce::<f64, Sum>(&queue, &wide(&a), &wide(&b), |got, values| {
                assert_eq!(got, values.iter().sum::<f64>());
            });
            // Each of the multiplications rounds once. The factors keep the product in range.
            let [c, d] = [&a, &b].map(|v| v.iter().map(|x| (x + 15.0) / -16.0).collect::<Vec<_>>());
            reduce::<f32, Product>(&queue, &c, &d, |got, values| {
                let exact: f64 = wide(values).iter().product();
                let bound = values.len() as f64 * exact.abs() / f64::from(1 << 24);
                assert_abs_diff_eq!(f64::from(got), exact, epsilon = bound);
            });
            check_extremes(&queue, &a, &c);
            let [e, f] = [(); 2].map(|()| (0..threads).map(|_| rng.i32(..)).collect::<Vec<_>>());
            reduce::<i32, Min>(&queue, &e, &f, |got, values| assert_eq!(Some(&got), values.iter().min()));
        });
    }

    fn cluster_reductions_count_every_thread_of_every_block(backend) {
        let threads = prop_oneof![1..70usize, 1..=backend.sized(512, 1024usize)];
        check(40, (1..=8usize, threads, schedules(1)), |(size, threads, (seed, schedule))| {
            let queue = Queue::new(&backend.scheduled(seed, schedule).device()).unwrap();
            let size = if queue.device().has_clusters() { size } else { 1 };
            let mut rng = fastrand::Rng::with_seed(seed);
            let [a, b] = [(); 2].map(|()| (0..2 * size * threads).map(|_| 0.5 + rng.f32()).collect::<Vec<_>>());
            check_clusters::<f32, Max>(&queue, size, &a, &b, |values| extreme(values, true));
            let [a, b] = [a, b].map(|values| values.into_iter().map(f64::from).collect::<Vec<_>>());
            check_clusters::<f64, Sum>(&queue, size, &a, &b, |values| values.iter().sum());
        });
    }

    fn min_and_max_keep_nan_and_order_zeros(backend) {
        let queue = Queue::new(&backend.device()).unwrap();
        for (threads, place) in [(2, 0), (2, 1), (33, 32), (70, 5), (70, 69)] {
            for (rest, odd_one) in [(1.0, f32::NAN), (0.0, -0.0), (-0.0, 0.0)] {
                let mut values = vec![rest; threads];
                values[place] = odd_one;
                check_extremes(&queue, &values, &vec![rest; threads]);
            }
        }
    }

    fn conversions_agree_with_half_on_every_value_and_tie(backend) {
        let queue = Queue::new(&backend.device()).unwrap();
        check_conversions::<f16>(&queue, FloatType::F16);
        check_conversions::<bf16>(&queue, FloatType::Bf16);
    }
}
