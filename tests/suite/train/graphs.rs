//! Replaying captured calls, and outliving the buffers.

use rankfold::train::{
    AdamW, BucketPlan, Elementwise, Gradients, Int8, Quantizer, Reducer, Selector, Sgd, Statistic,
    Update,
};
use rankfold::{Buffer, Error, Queue, Result, bf16};
use rankfold_tests::on_both;
use rankfold_tests::reference::train::{self, OneBit, Selection};
use rankfold_tests::reference::{assert_same, assert_same_bytes};

use super::bench::{Bench, Fill, TILE, Tensors};

const LENS: [usize; 3] = [TILE + 3, 0, 17];

/// Clipping and AdamW, with every scalar on the device.
struct Trainer {
    parameters: Tensors<f32>,
    gradients: Tensors<bf16>,
    adamw: AdamW,
    ops: Elementwise,
    squares: Buffer<f64>,
    norm: Buffer<f32>,
    factor: Buffer<f32>,
    rate: Buffer<f32>,
}

impl Trainer {
    fn new(bench: &mut Bench) -> Self {
        let (parameters, queue) =
            (bench.dense(&LENS.map(|len| vec![1.0; len])), bench.queue.clone());
        Self {
            gradients: bench.dense(&LENS.map(|len| vec![bf16::ZERO; len])),
            adamw: AdamW::builder().build(&parameters.plan).unwrap(),
            ops: Elementwise::new(&queue).unwrap(),
            squares: queue.zeros(1).unwrap(),
            norm: queue.zeros(1).unwrap(),
            factor: queue.zeros(1).unwrap(),
            rate: queue.zeros(1).unwrap(),
            parameters,
        }
    }

    fn step(&mut self) -> Result<()> {
        self.gradients.plan.sum_squares(&mut self.squares, Update::Overwrite)?;
        self.ops.clip_factor(&self.squares, 1.0, &mut self.norm, &mut self.factor)?;
        self.adamw.step(Gradients::from(&self.gradients.plan).clipped(&self.factor), &self.rate)
    }

    fn state(&self) -> (Vec<f32>, Vec<u8>) {
        (self.parameters.read(), self.adamw.save().unwrap())
    }
}

/// Buffers that would take the place of any that were freed too soon. The emulator needs none.
fn squatters(queue: &Queue) -> Vec<Buffer<u32>> {
    (0..24).map(|i| queue.upload(&vec![u32::MAX; 1 << (i % 8)]).unwrap()).collect()
}

#[track_caller]
fn assert_intact(squatters: &[Buffer<u32>]) {
    assert!(squatters.iter().flat_map(|each| each.to_vec().unwrap()).all(|word| word == u32::MAX));
}

on_both! {
    fn replayed_steps_count_skip_and_equal_plain_ones(backend) {
        let mut bench = Bench::new(backend);
        let (mut plain, mut replayed) = (Trainer::new(&mut bench), Trainer::new(&mut bench));
        let graph = bench.queue.capture(|| replayed.step()).unwrap();
        assert_eq!(replayed.adamw.steps().unwrap(), 0);
        for (turn, (last, steps)) in [(1.0, 1), (50.0, 2), (f32::NAN, 2), (f32::INFINITY, 2), (0.0, 3)].into_iter().enumerate() {
            let mut gradients = LENS.map(|len| bench.values(Fill::Normal, len));
            gradients[2][16] = bf16::from_f32(last);
            for trainer in [&mut plain, &mut replayed] {
                trainer.gradients.write(&gradients);
                trainer.rate.write(&[0.1 / (turn + 1) as f32]).unwrap();
            }
            let before = replayed.state();
            plain.step().unwrap();
            graph.replay().unwrap();
            assert_eq!(replayed.adamw.steps().unwrap(), steps);
            assert!(replayed.state() == plain.state(), "turn {turn}");
            assert_eq!(replayed.state() == before, !last.is_finite(), "turn {turn}");
        }
    }

    fn a_graph_continues_from_a_state_restored_after_its_capture(backend) {
        let mut bench = Bench::new(backend);
        let mut trainer = Trainer::new(&mut bench);
        trainer.gradients.write(&LENS.map(|len| bench.values(Fill::Normal, len)));
        let graph = bench.queue.capture(|| trainer.step()).unwrap();
        let states = [(); 3].map(|()| {
            graph.replay().unwrap();
            trainer.adamw.save().unwrap()
        });
        trainer.adamw.restore(&states[0]).unwrap();
        (0..2).for_each(|_| graph.replay().unwrap());
        assert_same_bytes(&trainer.adamw.save().unwrap(), &states[2], "the state");
    }

    fn a_replay_of_sgd_reads_its_scalars_anew(backend) {
        let mut bench = Bench::new(backend);
        let mut expected = bench.values::<f32>(Fill::Normal, 100);
        let (parameters, mut bucket) = (bench.dense(&[expected.clone()]), bench.blank::<f32>(100));
        let (mut sgd, mut factor, mut rate) = (Sgd::new(&parameters.plan, 0.1).unwrap(), bench.blank(1), bench.blank(1));
        let graph = bench.queue.capture(|| sgd.step(Gradients::from(bucket.view()).clipped(factor.view()), rate.view())).unwrap();
        for (new_factor, new_rate) in [(1.0, 0.5), (f32::NAN, 0.5), (0.3, 0.01)] {
            let gradients = bench.values(Fill::Normal, 100);
            bucket.write(&gradients);
            factor.write(&[new_factor]);
            rate.write(&[new_rate]);
            graph.replay().unwrap();
            train::Sgd { decay: 0.1, ..Default::default() }.step(&mut expected, &mut [], &gradients, new_factor, new_rate);
            assert_same(&parameters.read(), &expected, "the parameters");
        }
    }

    /// The graph alone keeps their scratch.
    fn codecs_and_reductions_replay_on_new_inputs_after_they_are_dropped(backend) {
        let (mut bench, len, k) = (Bench::new(backend), 2 * TILE + 7, 40);
        let queue = bench.queue.clone();
        let (mut input, mut factor, mut largest) = (bench.blank::<f32>(len), bench.blank(1), bench.blank(1));
        let (mut codes, mut parameters) = (bench.blank(len), bench.blank(2));
        let (mut bits, mut levels, mut mean) = (bench.blank(len.div_ceil(32)), bench.blank(2), bench.blank(1));
        let (mut values, mut indices, mut counts) = (bench.blank(k), bench.blank(k), bench.blank(2));
        let [mut from_int8, mut from_bits, mut from_sparse] = [(); 3].map(|()| bench.blank::<f32>(len));
        let graph = {
            let (ops, mut reducer) = (Elementwise::new(&queue).unwrap(), Reducer::new(&queue, len).unwrap());
            let (mut quantizer, mut selector) = (Quantizer::new(&queue, len).unwrap(), Selector::new(&queue, len).unwrap());
            queue.capture(|| {
                ops.scale(input.view_mut(), factor.view())?;
                reducer.reduce(input.view(), largest.view_mut(), Statistic::MaxAbs)?;
                quantizer.encode_int8(Int8::Affine, input.view(), codes.view_mut(), parameters.view_mut())?;
                quantizer.decode_int8(Int8::Affine, codes.view(), parameters.view(), from_int8.view_mut())?;
                quantizer.encode_one_bit(input.view(), None, bits.view_mut(), levels.view_mut(), mean.view_mut())?;
                quantizer.decode_one_bit(bits.view(), levels.view(), from_bits.view_mut())?;
                selector.select(input.view(), 100.0, values.view_mut(), indices.view_mut(), counts.view_mut())?;
                selector.expand(values.view(), indices.view(), counts.view().slice(1..)?, from_sparse.view_mut())
            })
            .unwrap()
        };
        assert!(input.is_untouched() && from_sparse.is_untouched());
        let squatters = squatters(&queue);
        // Many reach the threshold, then none, all as NaN, and many again. Sums of halves are
        // exact.
        for new_factor in [4.0, 0.5, f32::NAN, -1.0] {
            let unscaled = bench.values(Fill::Halves, len);
            input.write(&unscaled);
            factor.write(&[new_factor]);
            graph.replay().unwrap();
            let scaled = input.read();
            assert_same(&scaled, &train::scale(&unscaled, new_factor), "scaled");
            assert_same(&largest.read(), &train::encode_int8(Int8::Symmetric, &scaled).1, "the largest");
            let (codes, parameters) = train::encode_int8(Int8::Affine, &scaled);
            assert_same(&from_int8.read(), &train::decode_int8(Int8::Affine, &codes, &parameters), "int8");
            assert_same(&from_bits.read(), &OneBit::encode(&scaled, None).decode(len), "one bit");
            assert_same(&from_sparse.read(), &Selection::of(&scaled, 100.0, k).expand(len), "sparse");
        }
        assert_intact(&squatters);
    }

    fn a_plan_keeps_its_tensors_and_an_optimizer_its_plan(backend) {
        let queue = Bench::new(backend).queue;
        let plan = || BucketPlan::new(&queue, &mut [queue.upload(&[1.0f32, 2.0]).unwrap(), queue.upload(&[3.0]).unwrap()]).unwrap();
        let (kept, mut sgd, mut adamw) = (plan(), Sgd::new(&plan(), 0.0).unwrap(), AdamW::builder().build(&plan()).unwrap());
        let (squatters, mut bucket) = (squatters(&queue), queue.zeros::<f32>(3).unwrap());
        sgd.step(&kept, 1.0).unwrap();
        adamw.step(&kept, 1.0).unwrap();
        kept.pack(&mut bucket).unwrap();
        drop((kept, sgd));
        assert_eq!((bucket.to_vec().unwrap(), adamw.steps().unwrap()), (vec![1.0, 2.0, 3.0], 1));
        assert_intact(&squatters);
    }

    fn a_graph_keeps_plans_optimizers_and_scalars(backend) {
        let queue = Bench::new(backend).queue;
        let mut result = queue.zeros::<f32>(2).unwrap();
        let graph = {
            let plan = |values: [f32; 2]| BucketPlan::new(&queue, &mut values.map(|value| queue.upload(&[value]).unwrap())).unwrap();
            let (parameters, mut gradients, mut copy) = (plan([10.0, 20.0]), plan([127.0, -254.0]), plan([0.0; 2]));
            let (mut squares, mut bucket) = (queue.zeros(2).unwrap(), queue.zeros::<f32>(2).unwrap());
            let (mut codes, mut magnitudes) = (queue.zeros(2).unwrap(), queue.zeros(2).unwrap());
            let (rate, mut sgd) = (queue.upload(&[0.5]).unwrap(), Sgd::new(&parameters, 0.0).unwrap());
            let mut adamw = AdamW::builder().betas(0.0, 0.0).weight_decay(0.0).build(&parameters).unwrap();
            queue.capture(|| {
                gradients.pack_int8(&mut codes, &mut magnitudes)?;
                gradients.unpack_int8(&codes, &magnitudes)?;
                gradients.sum_squares_each(&mut squares, Update::Overwrite)?;
                gradients.pack_clipped(&mut bucket, &squares, 127.0)?;
                // These move each parameter by the rate, and then by 63.5.
                adamw.step(Gradients::from(&bucket).unpacked_into(&mut copy), &rate)?;
                sgd.step(&copy, &rate)?;
                parameters.pack(&mut result)
            })
            .unwrap()
        };
        let squatters = squatters(&queue);
        (0..2).for_each(|_| graph.replay().unwrap());
        drop(graph);
        assert_eq!(result.to_vec().unwrap(), [10.0 - 128.0, 20.0 + 128.0]);
        assert_intact(&squatters);
    }

    fn each_replay_with_bad_indices_is_reported(backend) {
        let mut bench = Bench::new(backend);
        let (values, mut indices, kept) = (bench.holding(&[1.0f32, 2.0]), bench.blank(2), bench.holding(&[2]));
        let (selector, mut output) = (Selector::new(&bench.queue, 3).unwrap(), bench.blank(3));
        let graph = bench.queue.capture(|| selector.expand(values.view(), indices.view(), kept.view(), output.view_mut())).unwrap();
        for _ in 0..2 {
            indices.write(&[2, 0]);
            graph.replay().unwrap();
            assert!(matches!(bench.queue.synchronize(), Err(Error::BadIndices { .. })));
            indices.write(&[0, 2]);
            graph.replay().unwrap();
            assert_eq!(output.read(), [1.0, 0.0, 2.0]);
        }
    }

    fn what_allocates_or_waits_is_refused_during_a_capture(backend) {
        let mut bench = Bench::new(backend);
        let (mut trainer, queue, mut tensor) = (Trainer::new(&mut bench), bench.queue.clone(), bench.blank::<f32>(4));
        let saved = trainer.adamw.save().unwrap();
        let graph = queue.capture(|| {
            let errors = [
                BucketPlan::new(&queue, [tensor.view_mut()]).err(),
                Reducer::new(&queue, 4).err(),
                Quantizer::new(&queue, 4).err(),
                Selector::new(&queue, 4).err(),
                AdamW::builder().build(&trainer.parameters.plan).err(),
                trainer.adamw.steps().err(),
                trainer.adamw.save().err(),
                trainer.adamw.restore(&saved).err(),
            ];
            assert!(errors.iter().all(|error| matches!(error, Some(Error::Capturing { .. }))), "{errors:?}");
            trainer.step()
        });
        graph.unwrap().replay().unwrap();
        assert_eq!(trainer.adamw.steps().unwrap(), 1);
    }
}
