//! The steps that a norm with fusions stands for, one after the other.

use rankfold::Fp8Scaling;

use super::numbers::{e4m3, nearest_code};
use crate::data::Float;

/// One rank's experts.
#[derive(Clone)]
pub struct Experts<T> {
    /// Their rows, end to end.
    pub rows: Vec<T>,
    /// The entries for each token.
    pub top_k: usize,
    /// A row's number, or -1.
    pub map: Vec<i32>,
    /// One for each entry.
    pub weights: Vec<f32>,
    /// For their sum.
    pub scale: f32,
    /// A row for each token.
    pub shared: Option<Vec<T>>,
}

/// An FP8 tensor.
pub struct Quantized {
    /// One for each value.
    pub codes: Vec<u8>,
    /// In the layout that was asked for. Padding has none.
    pub scales: Vec<Option<f32>>,
}

/// MoE finalize.
pub fn finalize<T: Float>(experts: &Experts<T>, hidden: usize) -> Vec<T> {
    let Experts { rows, top_k, map, weights, scale, shared } = experts;
    let value = |i: usize| {
        let mut sum = 0.0f32;
        for entry in i / hidden * top_k..(i / hidden + 1) * top_k {
            if map[entry] != -1 {
                sum += rows[map[entry] as usize * hidden + i % hidden].widen() * weights[entry];
            }
        }
        T::narrow(shared.as_ref().map_or(sum * scale, |shared| sum * scale + shared[i].widen()))
    };
    (0..map.len() / top_k * hidden).map(value).collect()
}

/// `a + b`, with `b` repeated as often as it takes.
pub fn add<T: Float>(a: &[T], b: &[T]) -> Vec<T> {
    a.iter().zip(b.iter().cycle()).map(|(a, b)| T::narrow(a.widen() + b.widen())).collect()
}

/// RMSNorm, to the last bit.
pub fn norm<T: Float>(rows: &[T], weight: &[f32], epsilon: f32, offset: Option<f32>) -> Vec<T> {
    let mut output = Vec::new();
    for row in rows.chunks(weight.len()) {
        let squares = sum_of_squares(row);
        let scale = 1.0 / (squares / row.len() as f32 + epsilon).sqrt();
        let scale = if squares.is_finite() { scale } else { f32::NAN };
        for (value, &weight) in row.iter().zip(weight) {
            let weight = offset.map_or(weight, |offset| weight + offset);
            output.push(T::narrow(value.widen() * scale * weight));
        }
    }
    output
}

/// In the norm's order: 16 bytes in turn, 128 bytes as a tree, four of every 128 such lines in turn for
/// each of 32 lanes, and those as a tree.
fn sum_of_squares<T: Float>(row: &[T]) -> f32 {
    let in_turn = |pack: &[T]| pack.iter().fold(0.0, |sum, x| x.widen().mul_add(x.widen(), sum));
    let packs = Vec::from_iter(row.chunks(16 / size_of::<T>()).map(in_turn));
    let mut lanes = [0.0; 32];
    for (line, packs) in packs.chunks(8).enumerate() {
        lanes[line / 4 % 32] += tree(packs);
    }
    tree(&lanes)
}

fn tree(terms: &[f32]) -> f32 {
    match terms {
        [term] => *term,
        _ => {
            let (low, high) = terms.split_at(terms.len().next_power_of_two() / 2);
            tree(low) + tree(high)
        }
    }
}

/// The codes for a static scale.
pub fn quantize_static<T: Float>(values: &[T], scale: f32) -> Vec<u8> {
    values.iter().map(|value| nearest_code(value.widen() * (1.0 / scale), e4m3)).collect()
}

/// The codes and the scales of rows of `hidden` values.
pub fn quantize<T: Float>(values: &[T], hidden: usize, scaling: Fp8Scaling) -> Quantized {
    let (unit, column_major, power_of_two) = match scaling {
        Fp8Scaling::PerToken => (hidden, false, false),
        Fp8Scaling::PerGroup { column_major, power_of_two } => (128, column_major, power_of_two),
        _ => panic!("{scaling:?} has no reference"),
    };
    let (rows, units) = (values.len() / hidden, hidden / unit);
    let padded_rows = if column_major { rows.next_multiple_of(4) } else { rows };
    let mut result = Quantized { codes: Vec::new(), scales: vec![None; padded_rows * units] };
    for (number, values) in values.chunks(unit).enumerate() {
        let peak = values.iter().map(|value| value.widen().abs()).fold(0.0, f32::max);
        let mut scale = match scaling {
            _ if values.iter().any(|value| value.widen().is_nan()) => f32::NAN,
            Fp8Scaling::PerToken => (peak / 448.0).max(1.0 / (448.0 * 512.0)),
            _ => peak.max(1e-10) * (1.0 / 448.0),
        };
        if power_of_two && scale.is_finite() {
            scale = (-126..128).map(|n| 2f64.powi(n) as f32).find(|&power| power >= scale).unwrap();
        }
        let place =
            if column_major { number % units * padded_rows + number / units } else { number };
        result.scales[place] = Some(scale);
        result.codes.extend(values.iter().map(|value| nearest_code(value.widen() / scale, e4m3)));
    }
    result
}
