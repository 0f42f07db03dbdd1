//! Plain loops that say what the operations must give, and comparisons with them.

pub mod accuracy;
pub mod fusions;
pub mod numbers;
mod routes;
pub mod tiles;
pub mod train;

use bytemuck::Pod;
use rankfold::{Algorithm, Op, Wire, bf16, f16};

use crate::data::Float;
use crate::method::Method;

/// What every rank gets from an all-reduce.
pub fn all_reduce<T: Float>(method: Method, inputs: &[Vec<T>]) -> Vec<T> {
    let divisor = if method.op == Op::Average { inputs.len() as f32 } else { 1.0 };
    match (method.wire, method.lossy_codec()) {
        (Some(Wire::F16), _) => all_reduce_as::<T, f16>(method, inputs),
        (Some(Wire::Bf16), _) => all_reduce_as::<T, bf16>(method, inputs),
        (Some(wire), _) => panic!("{wire:?} has no reference"),
        (None, Some(codec)) => tiles::all_reduce(codec, inputs, divisor),
        (None, None) => match method.algorithm {
            Algorithm::Ring => routes::ring(method.op, inputs),
            Algorithm::Tree => routes::tree(method.op, inputs, method.group_size),
            _ => fold(method.op, &Vec::from_iter(inputs.iter().map(|input| (&input[..], 1)))),
        },
    }
}

fn all_reduce_as<T: Float, W: Float>(method: Method, inputs: &[Vec<T>]) -> Vec<T> {
    let narrowed: Vec<Vec<W>> = inputs.iter().map(|input| convert(input)).collect();
    convert(&all_reduce(Method { wire: None, ..method }, &narrowed))
}

/// Rounds each value to another type.
pub fn convert<T: Float, U: Float>(values: &[T]) -> Vec<U> {
    values.iter().map(|value| U::narrow(value.widen())).collect()
}

/// In order, in `f32`, rounded once. Each input comes with the number of ranks that it stands for.
fn fold<T: Float>(op: Op, inputs: &[(&[T], usize)]) -> Vec<T> {
    let ranks = inputs.iter().map(|(_, ranks)| ranks).sum::<usize>() as f32;
    let element = |i: usize| {
        let values = inputs.iter().map(|(input, ranks)| (input[i].widen(), *ranks as f32));
        let sum = |scale: f32| values.clone().fold(-0.0, |sum, (x, n)| x.mul_add(n * scale, sum));
        match op {
            Op::Average if sum(1.0).is_finite() => sum(1.0) / ranks,
            Op::Average => sum(1.0 / 256.0) / ranks * 256.0,
            _ => values.clone().map(|(x, _)| x).reduce(|a, b| combine(op, a, b)).unwrap(),
        }
    };
    (0..inputs[0].0.len()).map(element).map(T::narrow).collect()
}

fn combine(op: Op, a: f32, b: f32) -> f32 {
    match op {
        Op::Sum => a + b,
        Op::Product => a * b,
        _ if a.is_nan() || b.is_nan() => f32::NAN,
        Op::Min => std::cmp::min_by(a, b, f32::total_cmp),
        Op::Max => std::cmp::max_by(a, b, f32::total_cmp),
        _ => panic!("{op:?} has no reference"),
    }
}

/// Asserts equal bits, except that any NaN stands for any other.
#[track_caller]
pub fn assert_same<T: Float>(actual: &[T], expected: &[T], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}: length");
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        let same = bytemuck::bytes_of(a) == bytemuck::bytes_of(e)
            || (a.widen().is_nan() && e.widen().is_nan());
        assert!(same, "{what}: element {i} is {a:?}, not {e:?}");
    }
}

/// Asserts equal bytes, as after a copy.
#[track_caller]
pub fn assert_same_bytes<T: Pod>(actual: &[T], expected: &[T], what: &str) {
    let [actual, expected] = [actual, expected].map(bytemuck::cast_slice::<T, u8>);
    assert_eq!(actual.len(), expected.len(), "{what}: length");
    if actual != expected {
        let i = actual.iter().zip(expected).take_while(|(a, e)| a == e).count();
        panic!("{what}: byte {i} is {:#04x}, not {:#04x}", actual[i], expected[i]);
    }
}

/// Asserts that every rank has the same bits, NaNs included, and that they are the expected ones.
#[track_caller]
pub fn assert_all_ranks<T: Float>(outputs: &[Vec<T>], expected: &[T], what: &str) {
    let bits = |output| bytemuck::cast_slice::<T, u8>(output);
    for (rank, output) in outputs.iter().enumerate() {
        assert_same(output, expected, &format!("{what}, rank {rank}"));
        assert!(bits(output) == bits(&outputs[0]), "{what}: ranks 0 and {rank} differ in a NaN");
    }
}

/// All that an all-reduce with residual and RMSNorm is given.
pub struct NormInputs<T> {
    /// One for each rank.
    pub inputs: Vec<Vec<T>>,
    /// The same on every rank.
    pub residual: Vec<T>,
    /// As long as a row.
    pub weight: Vec<T>,
    /// As long as a row.
    pub bias: Option<Vec<T>>,
    /// Added to each weight.
    pub weight_offset: Option<f32>,
    /// Added to the mean square.
    pub epsilon: f32,
    /// How the inputs are reduced.
    pub method: Method,
}

impl<T> NormInputs<T> {
    /// A sum with no options, and an epsilon of 1e-5.
    pub fn new(inputs: Vec<Vec<T>>, residual: Vec<T>, weight: Vec<T>) -> Self {
        Self {
            inputs,
            residual,
            weight,
            bias: None,
            weight_offset: None,
            epsilon: 1e-5,
            method: Method::SUM,
        }
    }
}

/// Asserts that all ranks have the same bits, that the new residual is exact, and that the output
/// is within `(u + 2^-16)·|y| + η·(1 + |weight|)` of the exact norm of that residual.
#[track_caller]
pub fn assert_normed<T: Float>(
    given: &NormInputs<T>,
    residuals: &[Vec<T>],
    outputs: &[Vec<T>],
    what: &str,
) {
    let hidden = given.weight.len();
    let mut residual = all_reduce(given.method, &given.inputs);
    for (i, value) in residual.iter_mut().enumerate() {
        if let Some(bias) = &given.bias {
            *value = T::narrow(value.widen() + bias[i % hidden].widen());
        }
        *value = T::narrow(value.widen() + given.residual[i].widen());
    }
    assert_all_ranks(residuals, &residual, &format!("{what}, the residual"));
    assert_all_ranks(outputs, &outputs[0], &format!("{what}, the output"));
    assert_eq!(outputs[0].len(), residual.len());

    let wide = |value: T| f64::from(value.widen());
    let smallest = wide(T::with_bits(1));
    for (row, (h, y)) in residual.chunks(hidden).zip(outputs[0].chunks(hidden)).enumerate() {
        let squares: f64 = h.iter().map(|&h| wide(h) * wide(h)).sum();
        let scale = 1.0 / (squares / hidden as f64 + f64::from(given.epsilon)).sqrt();
        for i in 0..hidden {
            let weight = f64::from(given.weight[i].widen() + given.weight_offset.unwrap_or(0.0));
            let (exact, got) = (wide(h[i]) * scale * weight, wide(y[i]));
            let bound =
                (T::ROUNDOFF + 0.5f64.powi(16)) * exact.abs() + smallest * (1.0 + weight.abs());
            let is_right = if (squares as f32).is_finite() {
                (got - exact).abs() <= bound
            } else {
                got.is_nan()
            };
            assert!(is_right, "{what}: row {row}, element {i} is {got}, not {exact}");
        }
    }
}
