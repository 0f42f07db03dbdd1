//! Timing the training operations on one large buffer.

use anyhow::Result;

use super::single::{Bench, Case, count_wrong, normal};
use rankfold::train::{Elementwise, Int8, Quantizer, Reducer, Selector, Statistic};
use rankfold::{Buffer, Steps, f16};

/// Calls go round this much input, so that none finds its data in the cache.
const POOL_LEN: usize = 1 << 30;
/// The pool repeats this many values.
const PERIOD: usize = (1 << 20) + 7;

const CODEC_LEN: usize = 1 << 24;
/// The buffers that the calls of a codec or a cast go round.
const ROTATE: usize = 8;
const CALLS: usize = 2 * ROTATE;

pub(super) fn measure(bench: &mut Bench<'_>) -> Result<()> {
    let period: Vec<_> = normal(PERIOD).iter().map(|value| value + 1.0).collect();
    let (steps, source) = (Steps::new(&bench.queue)?, bench.queue.upload(&period)?);
    let mut pool = bench.queue.zeros(POOL_LEN)?;
    for start in (0..POOL_LEN).step_by(PERIOD) {
        steps.place(&mut pool, start, source.slice(..PERIOD.min(POOL_LEN - start))?)?;
    }
    [16, 20, 24, 28].into_iter().try_for_each(|bits| sum(bench, &pool, &period, 1 << bits))?;
    [24, 28].into_iter().try_for_each(|bits| cast(bench, &pool, &period, 1 << bits))?;

    let values = normal(CODEC_LEN + ROTATE);
    let inputs = (0..ROTATE).map(|shift| bench.queue.upload(&values[shift..][..CODEC_LEN]));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    int8(bench, &inputs, &values[..CODEC_LEN])?;
    top_k(bench, &inputs, &values[..CODEC_LEN])
}

fn sum(bench: &mut Bench<'_>, pool: &Buffer<f32>, period: &[f32], len: usize) -> Result<()> {
    let name = format!("sum_{len}");
    let mut reducer = bench.with_scratch(&name, len, |queue| Reducer::new(queue, len))?;
    let expected: f64 = period.iter().cycle().take(len).copied().map(f64::from).sum();
    bench.measure(
        Case { op: "sum_f32", len, bytes: 4 * len, calls: (POOL_LEN / len).clamp(8, 1024) },
        &mut bench.queue.zeros(1)?,
        |result, call| {
            let input = pool.slice(call * len % POOL_LEN..)?.slice(..len)?;
            reducer.reduce(input, result, Statistic::Sum)
        },
        |result| Ok((!(f64::from(result.to_vec()?[0]) / expected - 1.0).abs().le(&1e-6)).into()),
    )
}

fn cast(bench: &mut Bench<'_>, pool: &Buffer<f32>, period: &[f32], len: usize) -> Result<()> {
    let (ops, all) = (Elementwise::new(&bench.queue)?, POOL_LEN.min(ROTATE * len));
    let expected: Vec<_> = period.iter().copied().map(f16::from_f32).collect();
    bench.measure(
        Case { op: "cast_f32_to_f16", len, bytes: 6 * len, calls: CALLS },
        &mut bench.queue.zeros::<f16>(all)?,
        |outputs, call| {
            let range = call * len % all..call * len % all + len;
            ops.convert(pool.slice(range.clone())?, outputs.slice_mut(range)?)
        },
        |outputs| {
            Ok(count_wrong(outputs.slice(..len)?.to_vec()?, expected.iter().cycle(), |a, &b| {
                a == b
            }))
        },
    )
}

/// `first` is what the first of the inputs holds.
fn int8(bench: &mut Bench<'_>, inputs: &[Buffer<f32>], first: &[f32]) -> Result<()> {
    let len = CODEC_LEN;
    let mut quantizer = bench.with_scratch("quantize", len, |queue| Quantizer::new(queue, len))?;
    let encoded = inputs.iter().map(|_| Ok((bench.queue.zeros(len)?, bench.queue.zeros(2)?)));
    let mut encoded = encoded.collect::<Result<Vec<_>>>()?;
    let low = first.iter().copied().fold(f32::MAX, f32::min);
    let step = (first.iter().copied().fold(f32::MIN, f32::max) - low) / 255.0;
    let steps = |value: &f32| ((value - low) / step).round_ties_even();
    bench.measure(
        Case { op: "quantize_u8_minmax_tensor", len, bytes: 9 * len, calls: CALLS },
        &mut encoded,
        |encoded, call| {
            let (codes, parameters) = &mut encoded[call % ROTATE];
            quantizer.encode_int8(Int8::Affine, &inputs[call % ROTATE], codes, parameters)
        },
        |encoded| {
            Ok(count_wrong(encoded[0].0.to_vec()?, first, |q, x| f32::from(q) + 128.0 == steps(x)))
        },
    )?;
    bench.measure(
        Case { op: "dequantize_u8_minmax_tensor", len, bytes: 5 * len, calls: CALLS },
        &mut bench.queue.zeros::<f32>(len)?,
        |output, call| {
            let (codes, parameters) = &encoded[call % ROTATE];
            quantizer.decode_int8(Int8::Affine, codes, parameters, output)
        },
        |output| Ok(count_wrong(output.to_vec()?, first, |y, x| y == steps(x).mul_add(step, low))),
    )
}

fn top_k(bench: &mut Bench<'_>, inputs: &[Buffer<f32>], first: &[f32]) -> Result<()> {
    let (len, kept) = (CODEC_LEN, CODEC_LEN / 100);
    let mut selector = bench.with_scratch("topk", len, |queue| Selector::new(queue, len))?;
    let mut order: Vec<_> = first.iter().map(|value| !value.abs().to_bits()).zip(0u32..).collect();
    let mut expected: Vec<_> =
        order.select_nth_unstable(kept).0.iter().map(|pair| pair.1).collect();
    expected.sort_unstable();
    let mut counts = bench.queue.zeros(2)?;
    bench.measure(
        Case { op: "topk_abs_1pct", len, bytes: 4 * len, calls: CALLS },
        &mut (bench.queue.zeros(kept)?, bench.queue.zeros(kept)?),
        |(values, indices), call| {
            selector.select(&inputs[call % ROTATE], 0.0, values, indices, &mut counts)
        },
        |(values, indices)| {
            let actual = values.to_vec()?.into_iter().zip(indices.to_vec()?);
            Ok(count_wrong(actual, expected, |pair, index| pair == (first[index as usize], index)))
        },
    )
}
