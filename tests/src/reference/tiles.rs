//! The tile codecs and the quantized sum, one value and one bit at a time.

use rankfold::Codec;

use crate::data::{Float, Type};

/// The values in a tile.
pub const TILE: usize = 2048;
/// The codecs that lose information.
pub const LOSSY: [Codec; 4] = [Codec::Q8, Codec::Q6, Codec::Q4, Codec::Q3];
/// Those, and `Raw`.
pub const CODECS: [Codec; 5] = [Codec::Raw, Codec::Q8, Codec::Q6, Codec::Q4, Codec::Q3];

/// The size of `len` encoded values.
pub fn encoded_bytes<T>(codec: Codec, len: usize) -> usize {
    len.div_ceil(TILE)
        * match codec {
            Codec::Q8 => 2176,
            Codec::Q6 => 1664,
            Codec::Q4 => 1152,
            Codec::Q3 => 896,
            _ => TILE * size_of::<T>(),
        }
}

/// The bytes of whole tiles.
pub fn encode<T: Float>(codec: Codec, values: &[T]) -> Vec<u8> {
    let mut bytes = vec![0; encoded_bytes::<T>(codec, values.len())];
    if codec == Codec::Raw {
        bytes[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        return bytes;
    }
    let mut padded: Vec<_> = values.iter().map(|value| value.widen()).collect();
    padded.resize(values.len().next_multiple_of(TILE), 0.0);
    let scales = scales::<T>(codec, &padded);
    for (i, &value) in padded.iter().enumerate() {
        let scale = scales[group_of(i)];
        bytes[scale_place::<T>(codec, i)..][..2].copy_from_slice(bytemuck::bytes_of(&scale));
        let code = code(codec, value, scale.widen());
        for bit in 0..code_bits(codec) {
            let place = bit_place::<T>(codec, i, bit);
            bytes[place / 8] |= (code >> bit & 1) << (place % 8);
        }
    }
    bytes
}

/// The first `len` values of any bytes.
pub fn decode<T: Float>(codec: Codec, bytes: &[u8], len: usize) -> Vec<T> {
    let value = |i: usize| {
        if codec == Codec::Raw {
            return bytemuck::pod_read_unaligned(&bytes[i * size_of::<T>()..][..size_of::<T>()]);
        }
        let mut code = 0;
        for bit in 0..code_bits(codec) {
            let place = bit_place::<T>(codec, i, bit);
            code |= (bytes[place / 8] >> (place % 8) & 1) << bit;
        }
        T::narrow(restore(codec, code, stored_scale::<T>(codec, bytes, i)))
    };
    (0..len).map(value).collect()
}

/// What the owners encode: the ranks' values, each through the codec, summed in rank order.
pub fn total<T: Float>(codec: Codec, inputs: &[Vec<T>]) -> Vec<f32> {
    scaled_total(codec, inputs, 1.0)
}

fn scaled_total<T: Float>(codec: Codec, inputs: &[Vec<T>], scale: f32) -> Vec<f32> {
    let mut total = vec![-0.0; inputs[0].len()];
    for input in inputs {
        let values = Vec::from_iter(input.iter().map(|value| value.widen()));
        for (total, value) in total.iter_mut().zip(through::<T>(codec, &values)) {
            *total += value * scale;
        }
    }
    total
}

/// The quantized all-reduce. `divisor` is 1 for a sum, and the number of ranks for an average.
pub fn all_reduce<T: Float>(codec: Codec, inputs: &[Vec<T>], divisor: f32) -> Vec<T> {
    // An average's sum must not overflow.
    let scale = if divisor > 1.0 { 1.0 / 256.0 } else { 1.0 };
    let total = scaled_total(codec, inputs, scale);
    let total = Vec::from_iter(total.iter().map(|total| total / (divisor * scale)));
    through::<T>(codec, &total).into_iter().map(T::narrow).collect()
}

/// The group of position `i`, counted across tiles.
pub fn group_of(i: usize) -> usize {
    2 * (i / 64) + i % 2
}

/// The element of largest magnitude in each group, the negative one in a tie, and NaN where the
/// group is not all finite.
pub fn peaks(values: &[f32]) -> Vec<f32> {
    let mut peaks = vec![0.0f32; 2 * values.len().div_ceil(64)];
    for (i, &value) in values.iter().enumerate() {
        let peak = &mut peaks[group_of(i)];
        if !value.is_finite() {
            *peak = f32::NAN;
        } else if value.abs() > peak.abs() || (value.abs() == peak.abs() && value < 0.0) {
            *peak = value;
        }
    }
    peaks
}

/// The scale of each group, in a tensor of `T`.
pub fn scales<T: Float>(codec: Codec, values: &[f32]) -> Vec<T::Scale> {
    let invalid = T::Scale::with_bits(0x7FFF);
    let scale = |peak: f32| {
        if peak.is_nan() {
            return invalid;
        }
        if peak == 0.0 {
            return T::Scale::narrow(0.0);
        }
        let least = (f64::from(peak.abs()) / f64::from(half_range(codec))).max(least_scale::<T>());
        let mut size = T::Scale::narrow(least as f32);
        while f64::from(size.widen()) < least {
            size = T::Scale::with_bits(size.bits() + 1);
        }
        match size.widen() {
            f32::INFINITY => invalid,
            size => T::Scale::narrow(if peak > 0.0 { -size } else { size }),
        }
    };
    peaks(values).into_iter().map(scale).collect()
}

/// The scale that `bytes` hold for position `i`.
pub fn stored_scale<T: Float>(codec: Codec, bytes: &[u8], i: usize) -> f32 {
    bytemuck::pod_read_unaligned::<T::Scale>(&bytes[scale_place::<T>(codec, i)..][..2]).widen()
}

/// The byte at which the scale of position `i` starts.
pub fn scale_place<T>(codec: Codec, i: usize) -> usize {
    let base = TILE * code_bits(codec) / 8;
    encoded_bytes::<T>(codec, i / TILE * TILE) + base + 2 * group_of(i % TILE)
}

/// The smallest magnitude of a scale, other than 0.
pub fn least_scale<T: Float>() -> f64 {
    if T::TYPE == Type::F16 { 0.5f64.powi(24) } else { 0.5f64.powi(126) }
}

/// The number of steps from zero to the negative end of the codes.
pub fn half_range(codec: Codec) -> f32 {
    (1 << (code_bits(codec) - 1)) as f32
}

fn code_bits(codec: Codec) -> usize {
    match codec {
        Codec::Q8 => 8,
        Codec::Q6 => 6,
        Codec::Q4 => 4,
        Codec::Q3 => 3,
        _ => panic!("{codec} has no codes"),
    }
}

/// Encodes, and decodes to `f32`.
fn through<T: Float>(codec: Codec, values: &[f32]) -> Vec<f32> {
    let scales = scales::<T>(codec, values);
    let value = |(i, &value): (usize, &f32)| {
        let scale = scales[group_of(i)].widen();
        restore(codec, code(codec, value, scale), scale)
    };
    values.iter().enumerate().map(value).collect()
}

fn code(codec: Codec, value: f32, scale: f32) -> u8 {
    let half = half_range(codec);
    if scale == 0.0 || scale.is_nan() {
        return half as u8;
    }
    let reciprocal = 1.0 / scale;
    ((value * reciprocal).round_ties_even().clamp(-half, half - 1.0) + half) as u8
}

fn restore(codec: Codec, code: u8, scale: f32) -> f32 {
    (f32::from(code) - half_range(codec)).mul_add(scale, 0.0)
}

/// Where one bit of the code of position `i` is, in bits from the start.
fn bit_place<T>(codec: Codec, i: usize, bit: usize) -> usize {
    let (t, j) = (i % TILE / 8, i % 8);
    let (byte, from_there) = match (codec, bit) {
        (Codec::Q8, _) => (8 * t + [0, 2, 1, 3, 4, 6, 5, 7][j], bit),
        (Codec::Q6 | Codec::Q4, 0..4) => (4 * t, 4 * (j / 2) + 16 * (j % 2) + bit),
        (Codec::Q6, _) => (1024 + 2 * t, 2 * j + bit - 4),
        (_, 0..2) => (2 * t, 2 * j + bit),
        _ => (512 + t, j),
    };
    8 * (encoded_bytes::<T>(codec, i / TILE * TILE) + byte) + from_there
}
