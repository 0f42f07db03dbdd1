//! The inputs, and what each call must make of them, in plain loops.

use anyhow::Result;
use fastrand::Rng;

use super::calls::{Call, Kind, MAX_SKEW, Method, Type};
use rankfold::{Algorithm, Op, Wire, bf16, f16};

pub(super) const EPSILON: f32 = 1e-5;

/// One set of inputs, by type. Each value is exact in its type.
pub(super) struct Inputs {
    /// For each rank.
    pub own: Vec<[Vec<f32>; 3]>,
    /// The residuals and weights, which all ranks share.
    pub shared: [Vec<f32>; 3],
}

/// The bytes of a norm's output in E4M3, with a scale for each row.
#[derive(Default)]
pub(super) struct Fp8 {
    pub scales: Vec<u8>,
    pub codes: Vec<u8>,
}

impl Fp8 {
    pub fn of(output: &[u8], dtype: Type, hidden: usize) -> Self {
        let mut fp8 = Self::default();
        for row in output.chunks(hidden * dtype.size()) {
            let values = row.chunks(dtype.size()).map(|bytes| dtype.read(bytes));
            let peak = values.clone().map(f32::abs).fold(0.0, f32::max);
            let scale = (peak / 448.0).max(1.0 / (448.0 * 512.0));
            fp8.scales.extend(scale.to_le_bytes());
            fp8.codes.extend(values.map(|value| Self::code(value / scale)));
        }
        fp8
    }

    fn code(value: f32) -> u8 {
        let size = value.abs().min(448.0);
        let exponent = ((size.to_bits() >> 23) as i32 - 127).max(-6);
        let eighths = (size * 2f32.powi(3 - exponent)).round_ties_even() as u8;
        (8 * (exponent + 6) as u8 + eighths) | u8::from(value.is_sign_negative()) << 7
    }
}

impl Type {
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    pub fn to_bytes(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter().copied();
        match self {
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Self::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        }
    }

    fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => bytemuck::pod_read_unaligned(bytes),
            Self::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
            Self::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
        }
    }
}

impl Inputs {
    /// Uniform in [-1, 1).
    pub fn random(world: usize, max_len: usize, rng: &mut Rng) -> Self {
        let len = (max_len + MAX_SKEW).next_multiple_of(8);
        let mut sections = || {
            Type::ALL.map(|dtype| (0..len).map(|_| dtype.round(2.0 * rng.f32() - 1.0)).collect())
        };
        Self { shared: sections(), own: (0..world).map(|_| sections()).collect() }
    }

    /// The bytes of each rank's result, of which it gets only what the call [writes](Call::written).
    /// For a norm they are the new residual.
    pub fn results(&self, call: &Call) -> Result<Vec<Vec<u8>>> {
        let world = self.own.len();
        let input = |rank: usize| call.dtype.to_bytes(self.input(call, rank));
        let part = |sender, receiver| {
            call.dtype.to_bytes(&self.input(call, sender)[call.part(receiver, world)])
        };
        Ok(match call.kind {
            Kind::AllToAll { .. } => (0..world)
                .map(|rank| (0..world).flat_map(|peer| part(peer, rank)).collect())
                .collect(),
            Kind::SendRecv { distance } => {
                (0..world).map(|rank| input((rank + world - distance) % world)).collect()
            }
            Kind::ByteSum(_) => {
                let add = |sum: Vec<u8>, bytes: Vec<u8>| {
                    sum.into_iter().zip(bytes).map(|(a, b)| a.wrapping_add(b)).collect()
                };
                vec![(1..world).map(input).fold(input(0), add); world]
            }
            _ => vec![call.dtype.to_bytes(&self.shared_result(call)?); world],
        })
    }

    /// The same for a call that gives all ranks the same floats.
    pub fn shared_result(&self, call: &Call) -> Result<Vec<f32>> {
        let (dtype, world) = (call.dtype, self.own.len());
        let inputs: Vec<_> = (0..world).map(|rank| self.input(call, rank)).collect();
        let exact = |op| fold(&inputs, op, world, dtype);
        Ok(match call.kind {
            Kind::AllReduce(op, Method::Exact(Algorithm::Ring)) => ring(&inputs, op, dtype),
            Kind::AllReduce(op, Method::Exact(Algorithm::Tree)) => {
                let groups = inputs.chunks((world as f64).sqrt().ceil() as usize);
                let partials: Vec<_> = groups
                    .map(|group| (fold(group, op, group.len(), dtype), group.len()))
                    .collect();
                fold_partials(&partials, op, dtype)
            }
            Kind::AllReduce(op, Method::Encoded(codec)) => {
                let coded = |values: &[f32]| codec.decode::<f32>(&codec.encode(values), call.len);
                let decoded =
                    inputs.iter().map(|input| coded(input)).collect::<Result<Vec<_>, _>>()?;
                coded(&fold(&decoded, op, world, Type::F32))?
                    .into_iter()
                    .map(|value| dtype.round(value))
                    .collect()
            }
            Kind::AllReduce(op, Method::Narrowed(wire)) => {
                let wire = if wire == Wire::F16 { Type::F16 } else { Type::Bf16 };
                let narrowed: Vec<_> =
                    inputs.iter().map(|input| fold(&[input], Op::Sum, 1, wire)).collect();
                fold(&narrowed, op, world, wire)
            }
            Kind::AllReduce(op, Method::Exact(_))
            | Kind::ReduceScatter(op)
            | Kind::Reduce(op, _) => exact(op),
            Kind::Premultiplied => {
                let scaled = |rank: usize| {
                    Vec::from_iter(inputs[rank].iter().map(|value| value * factor(rank)))
                };
                fold(&Vec::from_iter((0..world).map(scaled)), Op::Sum, world, dtype)
            }
            Kind::Norm { .. } => fold(&[&exact(Op::Sum), self.residual(call)], Op::Sum, 1, dtype),
            Kind::AllGather | Kind::Gather { .. } => {
                let part = call.len / world;
                (0..world).flat_map(|rank| &inputs[rank][rank * part..][..part]).copied().collect()
            }
            Kind::Broadcast { root } | Kind::Scatter { root } => inputs[root].to_vec(),
            Kind::Barrier => Vec::new(),
            Kind::AllToAll { .. } | Kind::SendRecv { .. } | Kind::ByteSum(_) => {
                unreachable!("`results` has those")
            }
        })
    }

    pub fn input(&self, call: &Call, rank: usize) -> &[f32] {
        &self.own[rank][call.dtype as usize][call.input(rank)]
    }

    /// Whether `output` is within the error bound of the exact norm of the new `residual`.
    pub fn is_norm_of(&self, output: &[u8], residual: &[f32], dtype: Type, hidden: usize) -> bool {
        let (roundoff, least) = [(-24, -149), (-11, -24), (-8, -133)][dtype as usize];
        let (relative, absolute) = (2f64.powi(roundoff) + 2f64.powi(-16), 2f64.powi(least + 1));
        output.chunks(hidden * dtype.size()).zip(residual.chunks(hidden)).all(|(output, row)| {
            let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
            let scale = (squares / hidden as f64 + f64::from(EPSILON)).sqrt().recip();
            let mut elements =
                output.chunks(dtype.size()).zip(row).zip(&self.shared[dtype as usize]);
            elements.all(|((actual, &value), &weight)| {
                let exact = f64::from(value) * scale * f64::from(weight);
                (f64::from(dtype.read(actual)) - exact).abs() <= relative * exact.abs() + absolute
            })
        })
    }

    fn residual(&self, call: &Call) -> &[f32] {
        &self.shared[call.dtype as usize][call.start..][..call.len]
    }
}

/// That of a rank in a pre-multiplied sum. It is exact in every type.
pub(super) fn factor(rank: usize) -> f32 {
    0.75 - rank as f32
}

/// In order and in `f32`. An average divides by `count` before the one rounding.
fn fold(inputs: &[impl AsRef<[f32]>], op: Op, count: usize, dtype: Type) -> Vec<f32> {
    let apply = |a: f32, b: f32| match op {
        Op::Product => a * b,
        Op::Min => std::cmp::min_by(a, b, f32::total_cmp),
        Op::Max => std::cmp::max_by(a, b, f32::total_cmp),
        Op::Sum | Op::Average => a + b,
        other => unreachable!("the soak makes no call with {other}"),
    };
    let mut folded = inputs[0].as_ref().to_vec();
    for input in &inputs[1..] {
        folded.iter_mut().zip(input.as_ref()).for_each(|(a, &b)| *a = apply(*a, b));
    }
    let divisor = if op == Op::Average { count as f32 } else { 1.0 };
    folded.into_iter().map(|value| dtype.round(value / divisor)).collect()
}

/// Each comes with the number of ranks that it covers. Those of an average are means.
fn fold_partials(partials: &[(Vec<f32>, usize)], op: Op, dtype: Type) -> Vec<f32> {
    if op != Op::Average {
        return fold(&Vec::from_iter(partials.iter().map(|(values, _)| values)), op, 1, dtype);
    }
    let ranks = partials.iter().map(|(_, ranks)| ranks).sum::<usize>() as f32;
    let sum = |i: usize| {
        partials.iter().fold(-0.0, |sum, (means, ranks)| means[i].mul_add(*ranks as f32, sum))
    };
    (0..partials[0].0.len()).map(|i| dtype.round(sum(i) / ranks)).collect()
}

fn ring(inputs: &[&[f32]], op: Op, dtype: Type) -> Vec<f32> {
    let (world, len) = (inputs.len(), inputs[0].len());
    let share = |first: usize| {
        let of = |hop: usize| {
            &inputs[(first + hop) % world][first * len / world..(first + 1) * len / world]
        };
        (1..world).fold(of(0).to_vec(), |folded, hop| {
            fold_partials(&[(of(hop).to_vec(), 1), (folded, hop)], op, dtype)
        })
    };
    (0..world).flat_map(share).collect()
}
