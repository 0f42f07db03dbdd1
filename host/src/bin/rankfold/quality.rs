//! What a codec does to a result: its noise and its bytes, beside the exact result's.

use rankfold::{Codec, Element, Op};

/// A table with a row for `exact` and one for `coded`, which combine the `inputs` of all ranks.
pub(super) fn table<T: Element + Into<f64>>(
    inputs: &[T],
    (op, world): (Op, usize),
    exact: &[T],
    codec: Codec,
    coded: &[T],
) -> String {
    let len = exact.len();
    let truth = |i: usize| {
        let values = (0..world).map(|rank| inputs[rank * len + i].into());
        match op {
            Op::Sum => values.sum(),
            Op::Average => values.sum::<f64>() / world as f64,
            Op::Product => values.product(),
            Op::Min => values.fold(f64::INFINITY, f64::min),
            Op::Max => values.fold(f64::NEG_INFINITY, f64::max),
            other => unreachable!("the command has no flag for {other}"),
        }
    };
    let truth: Vec<f64> = (0..len).map(truth).collect();
    let row = |name: &str, result: &[T], bytes: usize| {
        let (mut signal, mut noise, mut spoilt) = (0.0, 0.0, 0);
        for (truth, &value) in truth.iter().zip(result) {
            let error = value.into() - truth;
            if error.is_finite() {
                (signal, noise) = (signal + truth * truth, noise + error * error);
            } else {
                spoilt += 1;
            }
        }
        let ratio = if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() };
        let sent = bytes as u128 * 2 * (world as u128 - 1) / world as u128;
        format!("{name:<6} {ratio:>8.1} {sent:>20} {spoilt:>11}\n")
    };
    format!(
        "{:<6} {:>8} {:>20} {:>11}\n",
        "result", "SNR (dB)", "bytes sent per rank", "not finite"
    ) + &row("exact", exact, size_of_val(exact))
        + &row(&codec.to_string(), coded, codec.encoded_bytes::<T>(len))
}
