//! Clipping, the codecs of a whole tensor, and the optimizers.

use std::cmp::{Reverse, max_by, min_by};

use rankfold::train::Int8;

use crate::data::Float;

/// The least magnitude that a codec refuses, 2^126.
pub const WILD: f32 = 1.0 / f32::MIN_POSITIVE;

/// Whether a value is NaN, or [`WILD`] or more in magnitude.
pub fn is_wild(value: f32) -> bool {
    value.is_nan() || value.abs() >= WILD
}

/// From first to last, in `f64`. Any other order is within `len · 2^-52` of it, relatively.
pub fn sum_squares<T: Float>(values: &[T]) -> f64 {
    values.iter().fold(0.0, |sum, value| sum + f64::from(value.widen()).powi(2))
}

/// The norm, and the factor that brings it within `limit`.
pub fn clip_factor(squares: f64, limit: f32) -> (f32, f32) {
    let norm = (squares + 1e-12).sqrt() as f32;
    let factor = match norm {
        _ if !norm.is_finite() => f32::NAN,
        _ if norm > limit => limit / norm,
        _ => 1.0,
    };
    (norm, factor)
}

/// Multiplies in `f32`, and rounds once to another type.
pub fn scale<T: Float, U: Float>(values: &[T], factor: f32) -> Vec<U> {
    values.iter().map(|value| U::narrow(value.widen() * factor)).collect()
}

/// The codes, and the codec's parameters.
pub fn encode_int8(codec: Int8, values: &[f32]) -> (Vec<i8>, Vec<f32>) {
    if values.iter().copied().any(is_wild) {
        return (vec![0; values.len()], vec![f32::NAN; codec.parameter_len()]);
    }
    let low = values.iter().copied().reduce(|a, b| min_by(a, b, f32::total_cmp)).unwrap_or(0.0);
    let high = values.iter().copied().reduce(|a, b| max_by(a, b, f32::total_cmp)).unwrap_or(0.0);
    let parameters = match codec {
        Int8::Affine => vec![((high - low) / 255.0).max(f32::MIN_POSITIVE), low],
        _ => vec![low.abs().max(high.abs())],
    };
    let step = int8_step(codec, &parameters);
    let code = |&value: &f32| match codec {
        Int8::Affine => (((value - low) / step).round_ties_even().clamp(0.0, 255.0) - 128.0) as i8,
        _ => (value / step).round_ties_even().clamp(-127.0, 127.0) as i8,
    };
    (values.iter().map(code).collect(), parameters)
}

/// The inverse of [`encode_int8`].
pub fn decode_int8(codec: Int8, codes: &[i8], parameters: &[f32]) -> Vec<f32> {
    let step = int8_step(codec, parameters);
    let value = |&code: &i8| match codec {
        Int8::Affine => (f32::from(code) + 128.0).mul_add(step, parameters[1]),
        _ => f32::from(code) * step,
    };
    codes.iter().map(value).collect()
}

/// The distance between the values of two neighbouring codes.
pub fn int8_step(codec: Int8, parameters: &[f32]) -> f32 {
    match codec {
        Int8::Affine => parameters[0],
        Int8::Symmetric if parameters[0].is_nan() => f32::NAN,
        Int8::Symmetric => (parameters[0] / 127.0).max(f32::MIN_POSITIVE),
        _ => panic!("{codec:?} has no reference"),
    }
}

/// A tensor in the one-bit codec.
#[derive(Clone, Debug, PartialEq)]
pub struct OneBit {
    /// Element `i` is bit `i % 32` of word `i / 32`.
    pub bits: Vec<u32>,
    /// What a one and a zero decode to.
    pub levels: [f32; 2],
    /// The least value that gives a one.
    pub mean: f32,
}

impl OneBit {
    /// Encodes `values` plus the `residual`, and replaces that by what is lost.
    ///
    /// The means are summed from first to last, so a kernel's may differ in the last bit, unless
    /// the sums are exact in `f64`.
    pub fn encode(values: &[f32], residual: Option<&mut [f32]>) -> Self {
        let sums = with_residual(values, residual.as_deref());
        let encoded = Self::around(&sums, mean(sums.iter().copied()).unwrap_or(0.0));
        if let Some(residual) = residual {
            encoded.keep_error(&sums, residual);
        }
        encoded
    }

    /// Encodes `sums`, which include any residual, given their mean.
    pub fn around(sums: &[f32], middle: f32) -> Self {
        let mut bits = vec![0; sums.len().div_ceil(32)];
        if sums.iter().copied().any(is_wild) {
            return Self { bits, levels: [f32::NAN; 2], mean: middle };
        }
        for (i, &sum) in sums.iter().enumerate() {
            bits[i / 32] |= u32::from(sum >= middle) << (i % 32);
        }
        let level = |bit| mean(sums.iter().copied().filter(|&sum| (sum >= middle) == bit));
        Self { bits, levels: [true, false].map(|bit| level(bit).unwrap_or(middle)), mean: middle }
    }

    /// The first `len` elements.
    pub fn decode(&self, len: usize) -> Vec<f32> {
        (0..len).map(|i| self.levels[usize::from(self.bits[i / 32] >> (i % 32) & 1 == 0)]).collect()
    }

    /// Replaces `residual` by what this loses of `sums`, unless one of those is wild.
    pub fn keep_error(&self, sums: &[f32], residual: &mut [f32]) {
        if !sums.iter().copied().any(is_wild) {
            for (i, decoded) in self.decode(sums.len()).into_iter().enumerate() {
                residual[i] = sums[i] - decoded;
            }
        }
    }
}

/// What a codec with error feedback encodes.
pub fn with_residual(values: &[f32], residual: Option<&[f32]>) -> Vec<f32> {
    match residual {
        Some(residual) => values.iter().zip(residual).map(|(value, error)| value + error).collect(),
        None => values.to_vec(),
    }
}

/// Summed from first to last and divided in `f64`, if there are any values.
pub fn mean(values: impl Iterator<Item = f32>) -> Option<f32> {
    let (sum, count) =
        values.fold((0.0, 0u64), |(sum, count), value| (sum + f64::from(value), count + 1));
    (count > 0).then(|| (sum / count as f64) as f32)
}

/// The elements that a selection keeps.
#[derive(Clone, Debug)]
pub struct Selection {
    /// In the order of their indices.
    pub values: Vec<f32>,
    /// Ascending.
    pub indices: Vec<u32>,
    /// The number of elements that reach the threshold.
    pub found: u32,
}

impl Selection {
    /// The `k` largest in magnitude of those that reach `threshold`, and the first among equals.
    pub fn of(input: &[f32], threshold: f32, k: usize) -> Self {
        let key = |value: f32| value.to_bits() & 0x7FFF_FFFF;
        let mut ranked: Vec<_> =
            input.iter().zip(0u32..).map(|(&value, i)| (Reverse(key(value)), i)).collect();
        ranked.retain(|&(Reverse(each), _)| each >= key(threshold));
        let found = ranked.len() as u32;
        if k < ranked.len() {
            ranked.select_nth_unstable(k);
            ranked.truncate(k);
        }
        let mut indices: Vec<u32> = ranked.into_iter().map(|(_, i)| i).collect();
        indices.sort_unstable();
        Self { values: indices.iter().map(|&i| input[i as usize]).collect(), indices, found }
    }

    /// `len` elements, with +0 for those that were dropped.
    pub fn expand(&self, len: usize) -> Vec<f32> {
        let mut dense = vec![0.0; len];
        for (&index, &value) in self.indices.iter().zip(&self.values) {
            dense[index as usize] = value;
        }
        dense
    }
}

/// SGD in `f32`, on weights that may be the masters of 16-bit ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sgd {
    /// What a step at rate 1 takes away of a parameter, through its gradient.
    pub decay: f32,
    /// How much of its buffer a step keeps.
    pub momentum: f32,
    /// Whether a step looks one ahead.
    pub is_nesterov: bool,
}

impl Sgd {
    /// One step on `gradients` times `factor`. A factor of NaN skips it.
    pub fn step(
        self,
        parameters: &mut [f32],
        buffer: &mut [f32],
        gradients: &[f32],
        factor: f32,
        rate: f32,
    ) {
        assert_eq!(parameters.len(), gradients.len());
        if factor.is_nan() {
            return;
        }
        for (i, parameter) in parameters.iter_mut().enumerate() {
            let mut direction = self.decay.mul_add(*parameter, gradients[i] * factor);
            if self.momentum != 0.0 {
                buffer[i] = self.momentum.mul_add(buffer[i], direction);
                direction = if self.is_nesterov {
                    self.momentum.mul_add(buffer[i], direction)
                } else {
                    buffer[i]
                };
            }
            *parameter = (-rate).mul_add(direction, *parameter);
        }
    }
}

/// AdamW as PyTorch defines it, all in `f64`.
#[derive(Clone, Debug)]
pub struct AdamW {
    /// How much of each moment a step keeps.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// The share of a parameter that a step at rate 1 takes away.
    pub decay: f64,
    /// The running means of the gradients and of their squares.
    pub moments: [Vec<f64>; 2],
    /// The steps that were not skipped.
    pub steps: u64,
}

impl AdamW {
    /// With PyTorch's defaults, for `len` parameters.
    pub fn new(len: usize) -> Self {
        let moments = [vec![0.0; len], vec![0.0; len]];
        Self { betas: [0.9, 0.999], epsilon: 1e-8, decay: 0.01, moments, steps: 0 }
    }

    /// One step on `gradients` times `factor`. A factor of NaN skips it.
    pub fn step(&mut self, parameters: &mut [f64], gradients: &[f32], factor: f32, rate: f32) {
        assert_eq!(parameters.len(), gradients.len());
        if factor.is_nan() {
            return;
        }
        self.steps += 1;
        let (rate, [beta1, beta2], [first, second]) =
            (f64::from(rate), self.betas, &mut self.moments);
        let corrections = self.betas.map(|beta| 1.0 - beta.powf(self.steps as f64));
        for (i, parameter) in parameters.iter_mut().enumerate() {
            let gradient = f64::from(gradients[i]) * f64::from(factor);
            first[i] = beta1 * first[i] + (1.0 - beta1) * gradient;
            second[i] = beta2 * second[i] + (1.0 - beta2) * gradient * gradient;
            let denominator = (second[i] / corrections[1]).sqrt() + self.epsilon;
            *parameter *= 1.0 - rate * self.decay;
            *parameter -= rate * first[i] / corrections[0] / denominator;
        }
    }
}
