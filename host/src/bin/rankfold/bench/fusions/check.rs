//! What the last call of a graph must give with each fusion.

use rankfold::{F8E4M3, Result, bf16};

use super::super::cases::{EPSILON, Inputs, SHIFT, count_different};
use super::tensors::{STATIC_SCALE, TOP_K, Tensors, expert};
use super::{Form, Way};

/// The relative error of a norm's output: its rounding to `bf16`, and the arithmetic in `f32`.
const NORM_ERROR: f32 = 1.0 / 256.0 + 1.0 / 65536.0;

pub(super) struct Reference<'a> {
    inputs: &'a Inputs,
    hidden: usize,
    sum: Vec<bf16>,
    sum_of_experts: Vec<bf16>,
}

impl<'a> Reference<'a> {
    pub fn new(inputs: &'a Inputs, world: usize, tokens: usize, hidden: usize) -> Self {
        let (mut sum, mut sum_of_experts) =
            (vec![0.0; tokens * hidden], vec![0.0; tokens * hidden]);
        for values in &inputs.ranks[..world] {
            sum.iter_mut().zip(&values[SHIFT..]).for_each(|(sum, value)| *sum += value.to_f32());
            for (token, sums) in sum_of_experts.chunks_mut(hidden).enumerate() {
                let mut own = vec![0.0; hidden];
                for (row, weight) in (0..TOP_K).map(|k| expert(tokens, token, k)) {
                    // The values repeat after whole rows.
                    let row = &values[(SHIFT + row * hidden) % values.len()..][..hidden];
                    own.iter_mut()
                        .zip(row)
                        .for_each(|(own, value)| *own += value.to_f32() * weight);
                }
                sums.iter_mut()
                    .zip(own)
                    .for_each(|(sum, own)| *sum += bf16::from_f32(own).to_f32());
            }
        }
        let [sum, sum_of_experts] =
            [sum, sum_of_experts].map(|sums| sums.into_iter().map(bf16::from_f32).collect());
        Self { inputs, hidden, sum, sum_of_experts }
    }

    /// The elements that are wrong on the first rank, and those in which another differs from it.
    pub fn count_wrong(&self, ranks: &[Tensors], (form, way): (Form, Way)) -> Result<usize> {
        let (first, mut residual, mut wrong) = (&ranks[0], ranks[0].new_residual.to_vec()?, 0);
        for rank in &ranks[1..] {
            let (own, shard) = (rank.new_residual.to_vec()?, rank.shard.clone());
            match way {
                Way::Sharded => residual[shard.clone()].copy_from_slice(&own[shard]),
                _ => wrong += count_different(&own, &residual),
            }
        }
        wrong += self.count_wrong_in_residual(&residual, form);

        if !form.gives_fp8() {
            let output = first.output.to_vec()?;
            for rank in &ranks[1..] {
                wrong += count_different(&rank.output.to_vec()?, &output);
            }
            return Ok(wrong + self.inputs.count_badly_normed(&output, &residual, self.hidden));
        }
        let scales_len = form.values_per_scale(self.hidden).map_or(0, |each| residual.len() / each);
        let read = |rank: &Tensors| -> Result<_> {
            Ok((rank.codes.to_vec()?, rank.scales.slice(..scales_len)?.to_vec()?))
        };
        let (codes, scales) = read(first)?;
        for rank in &ranks[1..] {
            let own = read(rank)?;
            wrong += count_unequal(&own.0, &codes) + count_unequal(&own.1, &scales);
        }
        Ok(wrong + self.count_wrong_in_fp8(&residual, form, &codes, &scales))
    }

    fn count_wrong_in_residual(&self, actual: &[bf16], form: Form) -> usize {
        let old = &self.inputs.residual[SHIFT..];
        if form != Form::NormThenAdd {
            let sum = if form == Form::Experts { &self.sum_of_experts } else { &self.sum };
            return count_different(
                actual,
                &Vec::from_iter(sum.iter().zip(old).map(|(a, b)| a + b)),
            );
        }
        let is_near = |((normed, old), actual): &((f32, &bf16), &bf16)| {
            let exact = normed + old.to_f32();
            // The first norm is rounded, and then the sum.
            (actual.to_f32() - exact).abs() <= NORM_ERROR * (normed.abs() + actual.to_f32().abs())
        };
        actual.len() - self.norm(&self.sum).into_iter().zip(old).zip(actual).filter(is_near).count()
    }

    fn count_wrong_in_fp8(
        &self,
        residual: &[bf16],
        form: Form,
        codes: &[F8E4M3],
        scales: &[f32],
    ) -> usize {
        let values: [f32; 256] = std::array::from_fn(|code| e4m3(code as u8));
        let (exact, unit) =
            (self.norm(residual), form.values_per_scale(self.hidden).unwrap_or(self.hidden));
        let mut right = 0;
        for (number, (exact, codes)) in exact.chunks(unit).zip(codes.chunks(unit)).enumerate() {
            let peak = exact.iter().fold(0.0, |peak, value| value.abs().max(peak));
            let scale = scales.get(number).copied().unwrap_or(STATIC_SCALE);
            if scales.is_empty() || (448.0 * scale - peak).abs() <= NORM_ERROR * peak {
                // A code has three bits of mantissa, and its subnormals are 2⁻⁹ apart.
                let is_near = |(exact, code): &(&f32, &F8E4M3)| {
                    let bound = (1.0 / 16.0 + 2.0 * NORM_ERROR) * exact.abs() + scale / 1024.0;
                    (values[usize::from(code.0)] * scale - *exact).abs() <= bound
                };
                right += exact.iter().zip(codes).filter(is_near).count();
            }
        }
        exact.len() - right
    }

    /// Not rounded to `bf16`.
    fn norm(&self, rows: &[bf16]) -> Vec<f32> {
        let mut normed = Vec::with_capacity(rows.len());
        for row in rows.chunks(self.hidden) {
            let squares: f64 = row.iter().map(|value| value.to_f64().powi(2)).sum();
            let scale = (squares / self.hidden as f64 + f64::from(EPSILON)).sqrt().recip() as f32;
            normed.extend(
                row.iter().zip(&self.inputs.weight).map(|(a, b)| a.to_f32() * scale * b.to_f32()),
            );
        }
        normed
    }
}

fn count_unequal<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).filter(|(a, b)| a != b).count()
}

fn e4m3(code: u8) -> f32 {
    let magnitude = match (code >> 3 & 15, f32::from(code & 7)) {
        _ if code & 0x7F == 0x7F => f32::NAN,
        (0, mantissa) => mantissa / 512.0,
        (exponent, mantissa) => (8.0 + mantissa) * f32::from(1u16 << exponent) / 1024.0,
    };
    if code < 0x80 { magnitude } else { -magnitude }
}
