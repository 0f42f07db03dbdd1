//! What the author of a kernel builds on: math, slices of every float, votes, atomics and the codecs.

use std::time::Duration;

use rankfold::{Codec, F8E4M3, F8E5M2, KernelElement, Ptx, Queue, Shape, bf16, f16};
use rankfold_kernels::{Entry, SliceMut, math, tiles};
use rankfold_test_kernels::building_blocks::{
    Args, Counters, Decode, Encode, Math, Through, VotesAndAtomics,
};
use rankfold_tests::backend::Backend;
use rankfold_tests::data::{any_bits, awkward, normal};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::{BUILDING_BLOCKS, Staller};
use rankfold_tests::on_both;
use rankfold_tests::reference::numbers::{self, Numeric};
use rankfold_tests::reference::{self, assert_same, assert_same_bytes};

use crate::failures::bad_input::assert_refused;

type Function = (fn(f32) -> f32, fn(f64) -> f64, f64);

/// Each with its reference and its stated error.
const FUNCTIONS: [Function; 6] = [
    (math::exp, f64::exp, 1.0),
    (math::log, f64::ln, 1.0),
    (math::sqrt, f64::sqrt, 0.5),
    (math::rsqrt, |x| 1.0 / x.sqrt(), 1.5),
    (math::tanh, f64::tanh, 2.0),
    (|x| math::fma(x, x, -1.0), |x| x * x - 1.0, 0.5),
];

#[track_caller]
fn assert_within(ulps: f64, x: f32, actual: f32, exact: f64) {
    let unit = 2f64.powi((exact.abs().log2().floor().max(-126.0) - 23.0) as i32);
    let is_right = match exact as f32 {
        rounded if rounded.is_nan() => actual.is_nan(),
        rounded if rounded.is_infinite() || exact == 0.0 => actual.to_bits() == rounded.to_bits(),
        // The reference has a rounding of its own.
        _ => (f64::from(actual) - exact).abs() <= ulps * unit * (1.0 + 1e-6),
    };
    assert!(is_right, "{x:e} gives {actual:e} for {exact:e}");
}

/// With `RANKFOLD_CASES=4294967296` it tries every input, which takes minutes.
#[test]
fn each_function_keeps_its_stated_error() {
    let cases =
        std::env::var("RANKFOLD_CASES").map_or(1 << 18, |cases| cases.parse::<u64>().unwrap());
    let spread = (0..cases).map(|case| f32::from_bits((case as u32).wrapping_mul(0x9E37_79B1)));
    for x in spread.chain([
        -0.0,
        1.0,
        88.72283,
        88.72284,
        -103.97,
        f32::MAX,
        f32::INFINITY,
        f32::NEG_INFINITY,
    ]) {
        FUNCTIONS.iter().for_each(|(function, exact, ulps)| {
            assert_within(*ulps, x, function(x), exact(x.into()))
        });
    }
}

/// Runs a kernel with a thread for each of that many items, on an output that is misaligned by `offset`.
fn run<
    K: Entry<Args = Args<I::InKernel, O::InKernel, X>>,
    I: KernelElement,
    O: KernelElement,
    X: Copy + Send + Sync + 'static,
>(
    queue: &Queue,
    (input, items): (&[I], usize),
    (len, offset): (usize, usize),
    extra: X,
) -> Vec<O>
where
    Args<I::InKernel, O::InKernel, X>: Send + Sync,
{
    let function = queue.device().load::<K>(BUILDING_BLOCKS).unwrap();
    let (mut source, mut output) =
        (Guarded::at(queue, input.len(), offset), Guarded::<O>::at(queue, len, offset));
    source.write(input);
    let mut launch = function.launch(queue, Shape::new(items.div_ceil(64) as u32, 64));
    let args = Args {
        input: launch.read(source.view()).unwrap(),
        output: launch.write(output.view_mut()).unwrap(),
        extra,
    };
    // SAFETY: the PTX is this kernel's, and the callers keep the memory in `extra`.
    unsafe { launch.enqueue(&args) }.unwrap();
    output.read()
}

/// A slice for `extra`, which outlives its launch's checks.
fn slice_of<T: KernelElement>(queue: &Queue, buffer: &mut Guarded<T>) -> SliceMut<T::InKernel> {
    let function = queue.device().load::<Math>(BUILDING_BLOCKS).unwrap();
    function.launch(queue, Shape::new(1, 1)).write(buffer.view_mut()).unwrap()
}

fn check_floats<T: KernelElement + Numeric>(
    backend: Backend,
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
) where
    Through<T::InKernel>: Entry<Args = Args<f32, T::InKernel, SliceMut<f32>>>,
    T::InKernel: Send + Sync,
{
    let (queue, rng) = (Queue::new(&backend.device()).unwrap(), &mut fastrand::Rng::with_seed(2));
    for (len, offset) in [(512, 0), (203, 0), (203, 1), (64, 4)] {
        let values = [awkward::<f32>(rng, len / 2), normal(rng, len - len / 2, 3.0)].concat();
        // The last five have no place to be read from.
        let mut widened = Guarded::<f32>::at(&queue, len + 5, offset);
        let narrowed = run::<Through<T::InKernel>, f32, T, _>(
            &queue,
            (&values, len),
            (len, offset),
            slice_of(&queue, &mut widened),
        );
        let expected = Vec::from_iter(values.iter().copied().map(narrow));
        numbers::assert_same(&narrowed, &expected, "narrowed");
        assert_same(
            &widened.read(),
            &Vec::from_iter(expected.into_iter().map(widen).chain([0.0; 5])),
            "widened",
        );
    }
}

on_both! {
    fn a_kernel_s_math_has_the_bits_of_the_host_s(backend) {
        let (queue, rng) = (Queue::new(&backend.device()).unwrap(), &mut fastrand::Rng::with_seed(1));
        let len = backend.sized(300, 300_000);
        let values = [any_bits::<f32>(rng, len), normal(rng, len, 1.0), normal(rng, len, 40.0), awkward(rng, len)].concat();
        let expected = Vec::from_iter(values.iter().flat_map(|&x| FUNCTIONS.map(|function| function.0(x))));
        assert_same(&run::<Math, f32, f32, _>(&queue, (&values, values.len()), (expected.len(), 0), 0), &expected, "the functions");
    }

    fn slices_of_every_float_convert_and_keep_their_bounds_at_any_alignment(backend) {
        check_floats(backend, |value| value, |value: f32| value);
        check_floats(backend, f16::from_f32, f16::to_f32);
        check_floats(backend, bf16::from_f32, bf16::to_f32);
        check_floats(backend, |value| F8E4M3(numbers::nearest_code(value, numbers::e4m3)), |code| numbers::e4m3(code.0));
        check_floats(backend, |value| F8E5M2(numbers::nearest_code(value, numbers::e5m2)), |code| numbers::e5m2(code.0));
    }

    fn votes_and_atomics_see_every_thread(backend) {
        let (queue, rng) = (Queue::new(&backend.device()).unwrap(), &mut fastrand::Rng::with_seed(3));
        // The first warp's are all odd, and the second's all even.
        let words = Vec::from_iter((0..192).map(|at| rng.u32(1..1 << 20) << 1 | [1, 0, rng.u32(..2)][(at / 32usize).min(2)]));
        let (mut counters, mut sum) = (Guarded::<u32>::at(&queue, 6, 0), Guarded::<f32>::at(&queue, 1, 0));
        counters.write(&[0, u32::MAX, 0, 0, 0, 0]);
        sum.write(&[0.5]);
        let extra = Counters { words: slice_of(&queue, &mut counters), sum: slice_of(&queue, &mut sum) };
        let votes = run::<VotesAndAtomics, u32, u32, _>(&queue, (&words, 192), (3 * 192, 0), extra);
        let of_warp = |warp: &[u32]| {
            let ballot = (0..).zip(warp).fold(0u32, |all, (lane, word)| all | (word % 2) << lane);
            [ballot, (ballot != 0).into(), (ballot == u32::MAX).into()].repeat(32)
        };
        assert_eq!(votes, Vec::from_iter(words.chunks(32).flat_map(of_warp)));
        let (all, counters) = (|| words.iter().copied(), counters.read());
        assert_eq!(counters[..4], [all().sum(), all().min().unwrap(), all().max().unwrap(), all().fold(0, |a, b| a | b)]);
        assert!(words.contains(&counters[4]) && counters[5] == 1);
        assert_eq!(sum.read(), [0.5 + all().filter(|word| word % 2 == 1).count() as f32]);
    }

    fn a_kernel_s_codecs_have_the_format_s_bytes(backend) {
        let (queue, values) = (Queue::new(&backend.device()).unwrap(), normal::<bf16>(&mut fastrand::Rng::with_seed(4), 2100, 1.0));
        let codecs = [(Codec::Q8, tiles::Codec::Q8), (Codec::Q6, tiles::Codec::Q6), (Codec::Q4, tiles::Codec::Q4), (Codec::Q3, tiles::Codec::Q3)];
        for ((codec, in_kernel), offset) in codecs.into_iter().flat_map(|pair| [(pair, 0), (pair, 3)]) {
            let bytes = reference::tiles::encode(codec, &values);
            // The threads of a third tile have no place.
            assert_same_bytes(&run::<Encode, bf16, u8, _>(&queue, (&values, 600), (bytes.len(), offset), in_kernel), &bytes, "the tiles");
            let mut expected = reference::tiles::decode::<bf16>(codec, &bytes, 2100);
            assert_same(&run::<Decode, u8, bf16, _>(&queue, (&bytes, 263), (2100, offset), in_kernel), &expected, "the values");
            expected[2048..].fill(bf16::ONE);
            let cut = run::<Decode, u8, bf16, _>(&queue, (&bytes[..bytes.len() - 1], 263), (2100, offset), in_kernel);
            assert_same(&cut, &expected, "with a tile that is cut short");
        }
    }

    /// Such PTX has no wait for the previous launch.
    fn ptx_for_sm_80_never_starts_early(backend) {
        static OLDER: Ptx = Ptx::new(&[(80, include_str!("../../kernels/ptx/sm_80/building_blocks.ptx"))]);
        let queue = Queue::new(&backend.device()).unwrap();
        let (staller, function) = (Staller::new(&queue), queue.device().load::<Math>(OLDER).unwrap());
        let [late, input] = [4.0f32, 9.0].map(|value| queue.upload(&[value]).unwrap());
        let mut output = queue.zeros::<f32>(6).unwrap();
        let mut launch = function.launch(&queue, Shape::new(1, 1).dependent(true));
        let args = Args { input: launch.read(&input).unwrap(), output: launch.write(&mut output).unwrap(), extra: 0 };
        // SAFETY: the buffers are the queue's, and the PTX is this kernel's.
        unsafe {
            staller.stall_then_copy(Duration::from_millis(5), late.address(), input.address(), 4);
            launch.enqueue(&args).unwrap();
        }
        assert_eq!(output.to_vec().unwrap()[2], 2.0);
    }

    fn a_graph_keeps_a_launch_s_buffers_and_another_queue_s_are_refused(backend) {
        let device = backend.device();
        let [queue, other] = [(); 2].map(|()| Queue::new(&device).unwrap());
        let function = queue.device().load::<Math>(BUILDING_BLOCKS).unwrap();
        let (input, mut output) = (queue.upload(&[4.0f32]).unwrap(), queue.zeros::<f32>(6).unwrap());
        assert_refused(function.launch(&other, Shape::new(1, 1)).read(&input), "belongs to another");
        let graph = queue.capture(|| {
            let mut launch = function.launch(&queue, Shape::new(1, 1));
            let args = Args { input: launch.read(&input)?, output: launch.write(&mut output)?, extra: 0 };
            // SAFETY: the PTX is this kernel's.
            unsafe { launch.enqueue(&args) }
        });
        drop(input);
        let _in_its_place = queue.upload(&[9.0f32]).unwrap();
        graph.unwrap().replay().unwrap();
        assert_eq!(output.to_vec().unwrap()[2], 2.0);
    }
}
