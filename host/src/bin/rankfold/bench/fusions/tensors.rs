//! One rank's tensors at one size, and each call on them.

use std::ops::Range;

use bytemuck::cast_slice;
use rankfold::{Buffer, Communicator, F8E4M3, Fp8Scaling, Result, RmsNorm, bf16};

use super::super::cases::{EPSILON, Inputs, SHIFT};
use super::{AUTO, Form, Way};

/// The experts of a token.
pub(super) const TOP_K: usize = 8;
/// No value saturates with it.
pub(super) const STATIC_SCALE: f32 = 0.02;

const GROUPS: Fp8Scaling = Fp8Scaling::PerGroup { column_major: false, power_of_two: false };

pub(super) struct Tensors {
    hidden: usize,
    /// The values whose sharded residual this rank holds.
    pub shard: Range<usize>,
    /// Long enough for the experts' rows. The other forms read its start.
    input: Buffer<bf16>,
    residual: Buffer<bf16>,
    weight: Buffer<bf16>,
    f32_weight: Buffer<f32>,
    static_scale: Buffer<f32>,
    map: Buffer<i32>,
    expert_weights: Buffer<bf16>,
    pub output: Buffer<bf16>,
    pub new_residual: Buffer<bf16>,
    pub codes: Buffer<F8E4M3>,
    pub scales: Buffer<f32>,
}

/// The row and the weight of expert `k` of a token. The rows are sorted by expert, as a grouped GEMM
/// leaves them.
pub(super) fn expert(tokens: usize, token: usize, k: usize) -> (usize, f32) {
    (k * tokens + token, (1 + (token + k) % TOP_K) as f32 / 32.0)
}

impl Tensors {
    pub fn new(comm: &Communicator, inputs: &Inputs, tokens: usize, hidden: usize) -> Result<Self> {
        let (queue, len, weight) = (comm.queue(), tokens * hidden, &inputs.weight[..hidden]);
        let entries = (0..tokens * TOP_K).map(|entry| expert(tokens, entry / TOP_K, entry % TOP_K));
        let (map, expert_weights): (Vec<_>, Vec<_>) =
            entries.map(|(row, weight)| (row as i32, bf16::from_f32(weight))).unzip();
        let rows = comm.residual_rows(tokens);
        Ok(Self {
            hidden,
            shard: rows.start * hidden..rows.end * hidden,
            input: queue.upload(&inputs.repeated(comm.rank(), TOP_K * len + SHIFT))?,
            residual: queue.upload(&inputs.residual[..len + SHIFT])?,
            weight: queue.upload(weight)?,
            f32_weight: queue.upload(&Vec::from_iter(weight.iter().map(|each| each.to_f32())))?,
            static_scale: queue.upload(&[STATIC_SCALE])?,
            map: queue.upload(&map)?,
            expert_weights: queue.upload(&expert_weights)?,
            output: queue.zeros(len)?,
            new_residual: queue.zeros(len)?,
            codes: queue.zeros(len)?,
            scales: queue.zeros(GROUPS.scales_len(tokens, hidden))?,
        })
    }

    /// The address and the length of what a call reads.
    pub fn input(&self, form: Form, shift: usize) -> (u64, usize) {
        (self.input.address() + 2 * shift as u64, self.input_range(form, shift).len())
    }

    /// Fills the results from `ones`, which has a word for each of their values. That is NaN in every type.
    pub fn poison(&mut self, ones: &[u32]) -> Result<()> {
        let len = self.output.len();
        self.output.write(&cast_slice(ones)[..len])?;
        self.new_residual.write(&cast_slice(ones)[..len])?;
        self.codes.write(&cast_slice(ones)[..len])?;
        self.scales.write(&cast_slice(ones)[..self.scales.len()])
    }

    pub fn enqueue(
        &mut self,
        comm: &mut Communicator,
        (form, way): (Form, Way),
        shift: usize,
    ) -> Result<()> {
        let (input, len) = (self.input.slice(self.input_range(form, shift))?, self.output.len());
        let plain = RmsNorm::new(self.hidden, &self.weight, EPSILON);
        let norm = match form {
            Form::Plain => plain,
            Form::Fp8Static => plain.fp8_static(&mut self.codes, &self.static_scale).fp8_only(),
            Form::Fp8Token => {
                let scales = self.scales.slice_mut(..len / self.hidden)?;
                plain.fp8(&mut self.codes, scales, Fp8Scaling::PerToken).fp8_only()
            }
            Form::Fp8Groups => plain.fp8(&mut self.codes, &mut self.scales, GROUPS).fp8_only(),
            Form::Experts => plain.experts(TOP_K, &self.map, &self.expert_weights),
            Form::NormThenAdd => plain.norm_then_add(&self.weight, EPSILON, 0.0),
            Form::F32Weight => RmsNorm::with_f32_weight(self.hidden, &self.f32_weight, EPSILON),
        };
        let held = if way == Way::Sharded { self.shard.clone() } else { 0..len };
        let residual = (
            self.residual.slice(shift + held.start..shift + held.end)?,
            self.new_residual.slice_mut(held)?,
        );
        let output = &mut self.output;
        match way {
            Way::Fused(sum) => comm.all_reduce_rms_norm((input, output), residual, &norm, sum),
            Way::Sharded => {
                comm.all_reduce_rms_norm((input, output), residual, &norm.sharded_residual(), AUTO)
            }
            Way::Unfused => {
                comm.all_reduce(input, &mut *output, AUTO)?;
                comm.queue().rms_norm(output, residual, &norm)
            }
        }
    }

    fn input_range(&self, form: Form, shift: usize) -> Range<usize> {
        shift..shift + self.output.len() * if form == Form::Experts { TOP_K } else { 1 }
    }
}
