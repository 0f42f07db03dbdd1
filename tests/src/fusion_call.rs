//! One norm with any of its fusions: its data, its buffers on every rank, and its check.

use std::ops::Range;

use rankfold::{Communicator, F8E4M3, Fp8Scaling, InOut, RmsNorm};

use crate::data::{Float, Type};
use crate::guarded::Guarded;
use crate::method::Method;
use crate::reference::fusions::{self, Experts};
use crate::reference::{self, assert_same, assert_same_bytes, convert};
use crate::with_type;

/// The epsilons and the weight offsets differ, so that neither norm can take the other's.
pub const EPSILON: f32 = 1e-5;
/// Those of the first norm.
pub const FIRST_NORM: (f32, f32) = (0.25, 0.5);
/// It is no power of two, and some values saturate.
pub const STATIC_SCALE: f32 = 0.003;

/// What a guarded `f32` holds until it is written.
const UNWRITTEN: f32 = f32::from_bits(0x5A5A_5A5A);

/// The method that a norm is given to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// `all_reduce_rms_norm`.
    Fused,
    /// `all_reduce_rms_norm_split`.
    Split,
    /// `Queue::rms_norm`, on each rank's own input.
    Alone,
}

/// The type of some weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    /// That of the data.
    Same,
    /// `f32`.
    F32,
}

/// The scale of an FP8 output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// [`STATIC_SCALE`].
    Static,
    /// Worked out by the call.
    Dynamic(Fp8Scaling),
}

/// The shape of MoE finalize.
#[derive(Clone, Copy, Debug)]
pub struct Moe {
    /// The entries for each token.
    pub top_k: usize,
    /// The type of their weights.
    pub weights: Weights,
    /// Whether the even ranks have a shared expert and a scale.
    pub shared: bool,
}

/// A call's shape and options.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each stands for the argument or the setter of that name")]
pub struct Spec {
    pub dtype: Type,
    pub rows: usize,
    pub hidden: usize,
    pub entry: Entry,
    pub method: Method,
    pub weight: Weights,
    pub bias: bool,
    pub weight_offset: bool,
    pub norm_then_add: Option<Weights>,
    pub fp8: Option<Scale>,
    pub fp8_only: bool,
    pub experts: Option<Moe>,
    pub sharded: bool,
    /// For the residual, and for the values unless there are experts.
    pub in_place: bool,
    /// A seed for which buffers are misaligned, or 0 for none.
    pub misalignment: u8,
    /// The group's, each of which rounds its own sum. Only up to two have one order.
    pub machines: usize,
}

/// A call's inputs. Weights of the data's type hold values of that type.
#[derive(Clone)]
#[expect(missing_docs, reason = "each stands for the argument of that name")]
pub struct Data<T> {
    /// One for each rank, unless there are experts.
    pub inputs: Vec<Vec<T>>,
    /// One for each rank, or none.
    pub experts: Vec<Experts<T>>,
    pub residual: Vec<T>,
    pub weight: Vec<f32>,
    pub first_weight: Vec<f32>,
    pub bias: Vec<T>,
}

/// One rank's tensors. Those that the call has no use for are empty or untouched.
#[expect(missing_docs, reason = "each stands for the argument of that name")]
pub struct Buffers<T> {
    pub input: Guarded<T>,
    pub output: Guarded<T>,
    pub residual: Guarded<T>,
    pub new_residual: Guarded<T>,
    pub weight: Both<T>,
    pub first_weight: Both<T>,
    pub bias: Guarded<T>,
    pub codes: Guarded<F8E4M3>,
    pub scales: Guarded<f32>,
    pub map: Guarded<i32>,
    pub expert_weights: Both<T>,
    pub shared: Guarded<T>,
}

/// The same weights in the data's type and in `f32`.
pub type Both<T> = (Guarded<T>, Guarded<f32>);

/// A call that is ready on every rank.
pub struct FusionCall<T> {
    /// What it does.
    pub spec: Spec,
    /// What the buffers were filled with.
    pub data: Data<T>,
    /// One for each of the ranks that it was made for, which are consecutive.
    pub buffers: Vec<Buffers<T>>,
    first_rank: usize,
    world: usize,
}

/// A [`FusionCall`] of any type.
pub trait Prepared {
    /// Makes the call on one rank.
    fn enqueue(&mut self, comm: &mut Communicator) -> rankfold::Result<()>;
    /// Waits, and compares every result of every rank with the reference.
    fn check(&self);
    /// Waits, and says whether every result of that rank is poisoned.
    fn is_poisoned(&self, rank: usize) -> bool;
}

/// Prepares the calls with random data, makes them all, and then checks them.
pub fn run(ranks: &mut [Communicator], specs: &[Spec], seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut calls = Vec::from_iter(specs.iter().map(|spec| spec.prepare(ranks, &mut rng)));
    for comm in ranks {
        calls.iter_mut().for_each(|call| call.enqueue(comm).unwrap());
    }
    calls.iter().for_each(|call| call.check());
}

impl Spec {
    /// A fused sum with no options.
    pub fn new(dtype: Type, rows: usize, hidden: usize) -> Self {
        Self {
            dtype,
            rows,
            hidden,
            entry: Entry::Fused,
            method: Method::SUM,
            weight: Weights::Same,
            bias: false,
            weight_offset: false,
            norm_then_add: None,
            fp8: None,
            fp8_only: false,
            experts: None,
            sharded: false,
            in_place: false,
            misalignment: 0,
            machines: 1,
        }
    }

    /// The call, with random data.
    pub fn prepare(self, ranks: &[Communicator], rng: &mut fastrand::Rng) -> Box<dyn Prepared> {
        with_type!(self.dtype, T => Box::new(FusionCall::new(ranks, self, Data::<T>::random(self, ranks[0].world_size(), rng))))
    }

    /// The values whose residual `rank` holds.
    fn shard(self, rank: usize, world: usize) -> Range<usize> {
        match self.sharded && self.entry != Entry::Alone {
            true => {
                rank * self.rows / world * self.hidden..(rank + 1) * self.rows / world * self.hidden
            }
            false => 0..self.rows * self.hidden,
        }
    }

    fn has_values_in_place(self) -> bool {
        self.in_place && self.experts.is_none()
    }
}

impl<T: Float> Data<T> {
    /// Each row, and each 64 values of the weights, have a scale of their own, so that a sum or a peak
    /// from elsewhere would show. A quarter of the calls have a wild value.
    pub fn random(spec: Spec, world: usize, rng: &mut fastrand::Rng) -> Self {
        let Spec { rows, hidden, .. } = spec;
        let values = |rng: &mut fastrand::Rng, rows: usize| -> Vec<T> {
            let value = |i: usize| T::narrow((rng.f32() - 0.5) * [1.0, 40.0, 0.03][i / hidden % 3]);
            (0..rows * hidden).map(value).collect()
        };
        let weights = |rng: &mut fastrand::Rng, len: usize, kind| -> Vec<f32> {
            let scales = Vec::from_iter((0..len.div_ceil(64)).map(|_| 0.1 + 3.0 * rng.f32()));
            let exact = Vec::from_iter((0..len).map(|i| (rng.f32() - 0.5) * scales[i / 64]));
            if kind == Weights::F32 { exact } else { convert(&convert::<_, T>(&exact)) }
        };
        let mut data = Self {
            inputs: Vec::new(),
            experts: Vec::new(),
            residual: values(rng, rows),
            weight: weights(rng, hidden, spec.weight),
            first_weight: weights(rng, hidden, spec.norm_then_add.unwrap_or(Weights::Same)),
            bias: values(rng, 1),
        };
        for rank in 0..world {
            let Some(Moe { top_k, weights: kind, shared }) = spec.experts else {
                data.inputs.push(values(rng, rows));
                continue;
            };
            // Each rank has its own number of rows, which may be none.
            let (count, has_shared) = (rng.usize(..=rows + 3), shared && rank % 2 == 0);
            let map = Vec::from_iter((0..rows * top_k).map(|_| rng.i32(-2..count as i32).max(-1)));
            let mut weights = weights(rng, map.len(), kind);
            weights
                .iter_mut()
                .zip(&map)
                .filter(|(_, row)| **row == -1)
                .for_each(|(weight, _)| *weight = f32::NAN);
            let (scale, shared) =
                (if has_shared { 2.7 } else { 1.0 }, has_shared.then(|| values(rng, rows)));
            data.experts.push(Experts {
                rows: values(rng, count),
                top_k,
                map,
                weights,
                scale,
                shared,
            });
        }
        let first =
            data.experts.first_mut().map_or_else(|| &mut data.inputs[0], |first| &mut first.rows);
        if !first.is_empty() && rng.u8(..4) == 0 {
            let place = rng.usize(..first.len());
            first[place] = [T::with_bits(u32::MAX), T::narrow(f32::INFINITY)][rng.usize(..2)];
        }
        data
    }

    /// The new residual and the output, if just these ranks take part.
    pub fn expected(&self, spec: Spec, ranks: Range<usize>) -> (Vec<T>, Vec<T>) {
        let input = |rank: usize| match spec.experts {
            Some(_) => fusions::finalize(&self.experts[rank], spec.hidden),
            None => self.inputs[rank].clone(),
        };
        let reduce = |inputs: &[Vec<T>]| reference::all_reduce(spec.method, inputs);
        let mut sum = match spec.entry {
            Entry::Alone => input(ranks.start),
            _ if spec.machines == 1 => reduce(&Vec::from_iter(ranks.map(input))),
            _ => {
                let inputs = Vec::from_iter(ranks.map(input));
                reduce(&Vec::from_iter(inputs.chunks(inputs.len() / spec.machines).map(reduce)))
            }
        };
        if spec.bias {
            sum = fusions::add(&sum, &self.bias);
        }
        if spec.norm_then_add.is_some() {
            sum = fusions::norm(&sum, &self.first_weight, FIRST_NORM.0, Some(FIRST_NORM.1));
        }
        let residual = fusions::add(&sum, &self.residual);
        let output =
            fusions::norm(&residual, &self.weight, EPSILON, spec.weight_offset.then_some(1.0));
        (residual, output)
    }
}

impl<T: Float> FusionCall<T> {
    /// Also loads the kernels on each rank's queue.
    pub fn new(ranks: &[Communicator], spec: Spec, data: Data<T>) -> Self {
        ranks.iter().for_each(|comm| comm.queue().load_fusions().unwrap());
        let buffers = ranks.iter().map(|comm| Buffers::new(comm, spec, &data)).collect();
        Self { spec, data, buffers, first_rank: ranks[0].rank(), world: ranks[0].world_size() }
    }
}

impl<T: Float> Buffers<T> {
    fn new(comm: &Communicator, spec: Spec, data: &Data<T>) -> Self {
        // Usually one buffer at most is misaligned, so that each alone must be noticed.
        let blank = |number: u8| {
            let is_odd = [number, 13].contains(&(spec.misalignment % 14));
            (if is_odd { spec.misalignment } else { 0 }, u64::from(number))
        };
        fn filled<U: bytemuck::Pod>(
            comm: &Communicator,
            (seed, salt): (u8, u64),
            values: &[U],
        ) -> Guarded<U> {
            let mut buffer = Guarded::new(comm, values.len(), seed, salt);
            buffer.write(values);
            buffer
        }
        let both = |number, weights: &[f32]| {
            (
                filled(comm, blank(number), &convert::<_, T>(weights)),
                filled(comm, blank(number), weights),
            )
        };
        let (len, experts) = (spec.rows * spec.hidden, data.experts.get(comm.rank()));
        let input = experts.map_or_else(|| &data.inputs[comm.rank()], |experts| &experts.rows);
        let residual = &data.residual[spec.shard(comm.rank(), comm.world_size())];
        let result = |number, is_in_place, input: &[T], len| match is_in_place {
            true => filled(comm, blank(number), input),
            false => Guarded::new(comm, len, blank(number).0, number.into()),
        };
        let scales = match spec.fp8 {
            Some(Scale::Dynamic(scaling)) => {
                vec![UNWRITTEN; scaling.scales_len(spec.rows, spec.hidden)]
            }
            _ => vec![STATIC_SCALE],
        };
        Self {
            input: filled(comm, blank(0), input),
            output: result(1, spec.has_values_in_place(), input, len),
            residual: filled(comm, blank(2), residual),
            new_residual: result(3, spec.in_place, residual, residual.len()),
            weight: both(4, &data.weight),
            first_weight: both(5, &data.first_weight),
            bias: filled(comm, blank(6), &data.bias),
            codes: Guarded::new(comm, len, blank(7).0, 7),
            scales: filled(comm, blank(8), &scales),
            map: filled(comm, blank(9), experts.map_or(&[], |experts| &experts.map)),
            expert_weights: both(10, experts.map_or(&[], |experts| &experts.weights)),
            shared: filled(
                comm,
                blank(11),
                experts.and_then(|each| each.shared.as_deref()).unwrap_or(&[]),
            ),
        }
    }
}

impl<T: Float> Prepared for FusionCall<T> {
    fn enqueue(&mut self, comm: &mut Communicator) -> rankfold::Result<()> {
        let (spec, own, (epsilon, offset)) =
            (self.spec, &mut self.buffers[comm.rank() - self.first_rank], FIRST_NORM);
        let mut norm = match spec.weight {
            Weights::Same => RmsNorm::new(spec.hidden, own.weight.0.view(), EPSILON),
            Weights::F32 => RmsNorm::with_f32_weight(spec.hidden, own.weight.1.view(), EPSILON),
        };
        norm = if spec.bias { norm.bias(own.bias.view()) } else { norm };
        norm = if spec.weight_offset { norm.weight_offset(1.0) } else { norm };
        norm = if spec.fp8_only { norm.fp8_only() } else { norm };
        norm = if spec.sharded { norm.sharded_residual() } else { norm };
        norm = match spec.norm_then_add {
            Some(Weights::Same) => norm.norm_then_add(own.first_weight.0.view(), epsilon, offset),
            Some(Weights::F32) => {
                norm.norm_then_add_f32(own.first_weight.1.view(), epsilon, offset)
            }
            None => norm,
        };
        norm = match spec.fp8 {
            Some(Scale::Static) => norm.fp8_static(own.codes.view_mut(), own.scales.view()),
            Some(Scale::Dynamic(scaling)) => {
                norm.fp8(own.codes.view_mut(), own.scales.view_mut(), scaling)
            }
            None => norm,
        };
        if let Some(Moe { top_k, weights, .. }) = spec.experts {
            norm = match weights {
                Weights::Same => norm.experts(top_k, own.map.view(), own.expert_weights.0.view()),
                Weights::F32 => {
                    norm.experts_f32(top_k, own.map.view(), own.expert_weights.1.view())
                }
            };
            if let Experts { shared: Some(_), scale, .. } = self.data.experts[comm.rank()] {
                norm = norm.shared_expert(own.shared.view()).expert_scale(scale);
            }
        }
        let values: InOut<'_, T> = match spec.has_values_in_place() {
            true => own.output.view_mut().into(),
            false => (own.input.view(), own.output.view_mut()).into(),
        };
        let residual: InOut<'_, T> = match spec.in_place {
            true => own.new_residual.view_mut().into(),
            false => (own.residual.view(), own.new_residual.view_mut()).into(),
        };
        match spec.entry {
            Entry::Fused => comm.all_reduce_rms_norm(values, residual, &norm, spec.method),
            Entry::Split => {
                comm.all_reduce_rms_norm_split(values, residual, &norm, spec.method, || ())
            }
            Entry::Alone => comm.queue().rms_norm(values, residual, &norm),
        }
    }

    fn check(&self) {
        let (spec, data, world) = (self.spec, &self.data, self.world);
        let mut expected = None;
        for (rank, own) in (self.first_rank..).zip(&self.buffers) {
            if spec.entry == Entry::Alone || expected.is_none() {
                let first = if spec.entry == Entry::Alone { rank } else { 0 };
                let (residual, output) = data.expected(spec, first..world);
                let fp8 = spec.fp8.map(|scale| match scale {
                    Scale::Static => {
                        (fusions::quantize_static(&output, STATIC_SCALE), vec![STATIC_SCALE])
                    }
                    Scale::Dynamic(scaling) => {
                        let fusions::Quantized { codes, scales } =
                            fusions::quantize(&output, spec.hidden, scaling);
                        (codes, scales.iter().map(|scale| scale.unwrap_or(UNWRITTEN)).collect())
                    }
                });
                expected = Some((residual, output, fp8));
            }
            let (residual, output, fp8) = expected.as_ref().unwrap();
            let (what, shard) =
                (|name| format!("{spec:?}, rank {rank}, {name}"), spec.shard(rank, world));
            assert_same(&own.new_residual.read(), &residual[shard.clone()], &what("the residual"));
            let actual = own.output.read();
            if !spec.fp8_only {
                assert_same(&actual, output, &what("the output"));
            }
            if let Some((codes, scales)) = fp8 {
                assert_same(&own.scales.read(), scales, &what("the scales"));
                assert_same_bytes(
                    bytemuck::cast_slice(&own.codes.read()),
                    codes,
                    &what("the codes"),
                );
            }
            let input =
                data.experts.get(rank).map_or_else(|| &data.inputs[rank], |each| &each.rows);
            assert_same_bytes(&own.input.read(), input, &what("the input"));
            assert_same_bytes(
                &own.residual.read(),
                &data.residual[shard],
                &what("the old residual"),
            );
        }
    }

    fn is_poisoned(&self, rank: usize) -> bool {
        let Buffers { output, new_residual, codes, scales, .. } =
            &self.buffers[rank - self.first_rank];
        fn is_all<U: bytemuck::Pod>(buffer: &Guarded<U>) -> bool {
            buffer.is_poisoned(0..buffer.view().len())
        }
        let has_scales = match self.spec.fp8 {
            Some(Scale::Dynamic(_)) => is_all(scales),
            _ => scales.read() == [STATIC_SCALE],
        };
        is_all(output)
            && is_all(new_residual)
            && (self.spec.fp8.is_none() || is_all(codes))
            && has_scales
    }
}
