//! Each mistake gives an error that names it, and changes nothing.

use bytemuck::Pod;
use rankfold::train::Int8::{Affine, Symmetric};
use rankfold::train::Statistic::Sum;
use rankfold::train::Update::Overwrite;
use rankfold::train::{
    AdamW, BucketPlan, Elementwise, Gradients, Quantizer, Reducer, Scalar, Selector, Sgd,
};
use rankfold::{Buffer, Device, Queue, Result, View, ViewMut, f16};
use rankfold_tests::backend::Backend;
use rankfold_tests::on_both;

use crate::failures::bad_input::{alias, assert_refused};

/// The words of an [`Arena`], and of each of its slots.
const WORDS: usize = 256;
const SLOT_WORDS: usize = 16;

/// Memory that any operand can be cut from, and that any launch would change.
struct Arena {
    queue: Queue,
    words: Buffer<f32>,
}

impl Arena {
    fn new(backend: Backend) -> Self {
        Self::on(&backend.device())
    }

    /// On a queue of its own.
    fn on(device: &Device) -> Self {
        let queue = Queue::new(device).unwrap();
        Self { words: queue.upload(&Self::contents()).unwrap(), queue }
    }

    fn contents() -> Vec<f32> {
        (0..WORDS).map(|i| 3.3 + i as f32).collect()
    }

    /// `len` elements at the start of a slot. Slots are apart.
    fn output<T: Pod>(&self, slot: usize, len: usize) -> ViewMut<'_, T> {
        assert!(slot < WORDS / SLOT_WORDS && len * size_of::<T>() <= 4 * SLOT_WORDS);
        let address = self.words.address() + (4 * SLOT_WORDS * slot) as u64;
        // SAFETY: the range is within the buffer, which only its own queue uses. A test waits for
        // that queue before it drops the arena.
        unsafe { ViewMut::from_raw_parts(&self.queue, address, len).unwrap() }
    }

    fn floats(&self, slot: usize, len: usize) -> ViewMut<'_, f32> {
        self.output(slot, len)
    }

    fn input(&self, slot: usize, len: usize) -> View<'_, f32> {
        self.words.slice(SLOT_WORDS * slot..SLOT_WORDS * slot + len).unwrap()
    }

    /// A tensor in each slot from `first` on.
    fn plan(&self, first: usize, lens: &[usize]) -> BucketPlan<f32> {
        let tensors = (first..).zip(lens).map(|(slot, &len)| self.floats(slot, len));
        BucketPlan::new(&self.queue, tensors).unwrap()
    }

    #[track_caller]
    fn assert_unchanged(&self) {
        assert_eq!(self.words.to_vec().unwrap(), Self::contents());
    }
}

/// What both optimizers refuse, for parameters of 3 and 2 elements in the first two slots.
fn check_steps(a: &Arena, mut step: impl for<'a> FnMut(Gradients<'a>, Scalar<'a>) -> Result<()>) {
    let other = Arena::on(a.queue.device());
    let (bucket, rate) = (Gradients::from(a.input(4, 5)), Scalar::from(0.1));
    for bad in [-0.1, f32::NAN, f32::INFINITY] {
        assert_refused(step(bucket, bad.into()), &format!("`learning_rate` is {bad}"));
    }
    assert_refused(step(bucket, a.input(5, 2).into()), "`learning_rate` has 2 elements, but 1");
    assert_refused(step(bucket, a.input(1, 1).into()), "`parameters` and `learning_rate` overlap");
    assert_refused(step(bucket, other.input(5, 1).into()), "`learning_rate` belongs to another");
    assert_refused(step(bucket.clipped(a.input(5, 0)), rate), "`factor` has 0 elements, but 1");
    assert_refused(step(bucket.clipped(a.input(0, 1)), rate), "`parameters` and `factor` overlap");

    let mut refuse = |gradients: Gradients<'_>, cause| assert_refused(step(gradients, rate), cause);
    refuse(a.input(4, 6).into(), "`gradients` has 6 elements, but 5");
    refuse(a.input(1, 5).into(), "`parameters` and `gradients` overlap");
    refuse(other.input(4, 5).into(), "`gradients` belongs to another queue");
    refuse(
        (&a.plan(4, &[5])).into(),
        "`gradients` is a list with 1 tensors, but must be one with 2",
    );
    refuse((&a.plan(4, &[2, 3])).into(), "`gradients` is a list with 2 elements in tensor 0");
    refuse((&a.plan(1, &[3, 2])).into(), "`parameters` and `gradients` overlap");
    refuse((&other.plan(4, &[3, 2])).into(), "`gradients` belongs to another queue");
    refuse(
        bucket.unpacked_into(&mut a.plan(6, &[3, 1])),
        "`unpacked_into` is a list with 1 elements in tensor 1",
    );
    refuse(
        bucket.unpacked_into(&mut a.plan(0, &[3, 2])),
        "`parameters` and `unpacked_into` overlap",
    );
    refuse(
        bucket.unpacked_into(&mut a.plan(3, &[3, 2])),
        "`gradients` and `unpacked_into` overlap",
    );
    refuse(bucket.unpacked_into(&mut other.plan(6, &[3, 2])), "`unpacked_into` belongs to another");
    other.assert_unchanged();
}

on_both! {
    fn elementwise_calls_are_checked(backend) {
        let a = Arena::new(backend);
        let (ops, other, far) = (Elementwise::new(&a.queue).unwrap(), Arena::on(a.queue.device()), Arena::on(&Device::emulator()));
        assert_refused(ops.scale((a.input(0, 4), a.floats(1, 5)), 2.0), "`input` has 4 elements, but 5");
        assert_refused(ops.scale((a.input(0, 4), alias(&a.words, 1, 4)), 2.0), "`output` and `input` overlap");
        assert_refused(ops.scale((a.input(0, 4), a.floats(0, 5)), 2.0), "`output` and `input` overlap");
        assert_refused(ops.scale(a.floats(0, 4), a.input(0, 1)), "`output` and `factor` overlap");
        assert_refused(ops.scale(a.floats(0, 4), a.input(1, 2)), "`factor` has 2 elements, but 1");
        assert_refused(ops.scale(a.floats(0, 4), other.input(1, 1)), "`factor` belongs to another queue");
        assert_refused(ops.scale(other.floats(0, 4), 2.0), "`output` belongs to another queue");
        assert_refused(ops.scale((other.input(0, 4), a.floats(0, 4)), 2.0), "`input` belongs to another queue");
        assert_refused(ops.convert(far.input(0, 4), a.floats(0, 4)), "`input` is on emulated GPU 0");
        assert_refused(ops.convert(a.input(0, 4), a.floats(1, 3)), "`output` has 3 elements, but 4");
        assert_refused(ops.convert(a.input(0, 4), a.output::<f16>(0, 4)), "`input` and `output` overlap");

        let squares = a.output::<f64>(0, 1);
        for limit in [-1.0, f32::NAN, f32::NEG_INFINITY] {
            assert_refused(ops.clip_factor(&squares, limit, a.output(1, 1), a.output(2, 1)), &format!("`limit` is {limit}"));
        }
        assert_refused(ops.clip_factor(&squares, 1.0, a.output(1, 2), a.output(2, 1)), "`norm` has 2 elements");
        assert_refused(ops.clip_factor(&squares, 1.0, a.output(1, 1), a.output(2, 0)), "`factor` has 0 elements");
        assert_refused(ops.clip_factor(&squares, 1.0, a.output(1, 1), a.output(1, 1)), "`norm` and `factor` overlap");
        [&a, &other, &far].into_iter().for_each(Arena::assert_unchanged);
    }

    fn reductions_are_checked(backend) {
        let a = Arena::new(backend);
        let (mut reducer, other) = (Reducer::new(&a.queue, 4).unwrap(), Arena::on(a.queue.device()));
        assert_refused(reducer.reduce(a.input(0, 5), a.output(1, 1), Sum), "`values` is 5 long, but must be 4 long at most");
        assert_refused(reducer.reduce(a.input(0, 4), a.output(1, 2), Sum), "`result` has 2 elements, but 1");
        assert_refused(reducer.reduce(a.input(0, 4), alias(&a.words, 3, 1), Sum), "`values` and `result` overlap");
        assert_refused(reducer.reduce(other.input(0, 4), a.output(1, 1), Sum), "`values` belongs to another queue");
        assert_refused(reducer.sum_squares(a.input(0, 5), a.output(1, 1), Overwrite), "`values` is 5 long");
        assert_refused(reducer.sum_squares(a.input(0, 4), a.output(1, 0), Overwrite), "`result` has 0 elements");
        assert_refused(reducer.sum_squares(a.input(0, 4), other.output(1, 1), Overwrite), "`result` belongs to another queue");
        [&a, &other].into_iter().for_each(Arena::assert_unchanged);
    }

    fn a_max_len_beyond_the_limit_is_refused(backend) {
        let queue = Queue::new(&backend.device()).unwrap();
        for max_len in [(1 << 40) + 1, usize::MAX] {
            assert_refused(Reducer::new(&queue, max_len), &format!("`max_len` is {max_len}"));
            assert_refused(Quantizer::new(&queue, max_len), &format!("`max_len` is {max_len}"));
        }
        assert_refused(Selector::new(&queue, 1 << 32), "`max_len` is 4294967296, but must be 4294967295 at most");
        assert!(Reducer::new(&queue, 1 << 40).is_ok() && Quantizer::new(&queue, 1 << 40).is_ok());
    }

    fn a_plan_needs_disjoint_tensors_and_places(backend) {
        let a = Arena::new(backend);
        let place = |offsets: &[usize], bucket_len| {
            BucketPlan::with_offsets(&a.queue, [a.floats(0, 3), a.floats(1, 0), a.floats(2, 2)], offsets, bucket_len)
        };
        assert_refused(place(&[0, 3], 5), "`offsets` has 2 elements, but 3");
        assert_refused(place(&[0, 0, 2], 5), "`offsets` is such that tensors 0 and 2 overlap");
        assert_refused(place(&[1, 0, 0], 5), "`offsets` is such that tensors 0 and 2 overlap");
        assert_refused(place(&[0, 0, 4], 5), "`offsets` is 4 for tensor 2");
        assert_refused(place(&[0, 6, 3], 5), "`offsets` is 6 for tensor 1");
        assert_refused(place(&[usize::MAX - 1, 0, 3], 5), "for tensor 0");
        assert_refused(place(&[0, 0, 3], (1 << 40) + 1), "`bucket_len` is");
        assert!(place(&[2, 5, 0], 5).is_ok());

        let other = Arena::on(a.queue.device());
        assert_refused(BucketPlan::new(&a.queue, [a.floats(0, 3), alias(&a.words, 2, 3)]), "`tensors` is such that tensors 0 and 1 overlap");
        assert_refused(BucketPlan::new(&a.queue, [a.floats(0, 3), other.floats(1, 3)]), "`tensors` belongs to another queue");
        a.assert_unchanged();
    }

    fn bucket_calls_are_checked(backend) {
        let a = Arena::new(backend);
        let (mut plan, other, squares) = (a.plan(0, &[3, 2]), Arena::on(a.queue.device()), a.output::<f64>(5, 2));
        assert_refused(plan.pack(a.floats(4, 6)), "`bucket` has 6 elements, but 5");
        assert_refused(plan.pack(alias(&a.words, SLOT_WORDS - 4, 5)), "`tensors` and `bucket` overlap");
        assert_refused(plan.pack(other.floats(4, 5)), "`bucket` belongs to another queue");
        assert_refused(plan.unpack(a.input(4, 4)), "`bucket` has 4 elements, but 5");
        assert_refused(plan.unpack(a.input(1, 5)), "`tensors` and `bucket` overlap");
        assert_refused(plan.pack_scaled(a.floats(4, 5), a.input(4, 1)), "`bucket` and `factor` overlap");
        assert_refused(plan.scale(a.input(1, 1)), "`tensors` and `factor` overlap");
        for limit in [-1.0, f32::NAN] {
            assert_refused(plan.pack_clipped(a.floats(4, 5), &squares, limit), &format!("`limit` is {limit}"));
        }
        assert_refused(plan.pack_clipped(a.floats(4, 5), &a.output(5, 1), 1.0), "`squares` has 1 elements, but 2");
        assert_refused(plan.pack_clipped(a.floats(5, 5), &squares, 1.0), "`bucket` and `squares` overlap");
        assert_refused(plan.sum_squares(a.output(4, 2), Overwrite), "`result` has 2 elements, but 1");
        assert_refused(plan.sum_squares(a.output(1, 1), Overwrite), "`tensors` and `result` overlap");
        assert_refused(plan.sum_squares_each(a.output(4, 1), Overwrite), "`results` has 1 elements, but 2");
        assert_refused(plan.pack_int8(a.output(4, 4), a.output(5, 2)), "`bucket` has 4 elements, but 5");
        assert_refused(plan.pack_int8(a.output(4, 5), a.output(5, 1)), "`magnitudes` has 1 elements, but 2");
        assert_refused(plan.pack_int8(a.output(4, 5), a.output(4, 2)), "`bucket` and `magnitudes` overlap");
        assert_refused(plan.unpack_int8(&a.output(4, 5), a.input(5, 3)), "`magnitudes` has 3 elements, but 2");
        assert_refused(plan.unpack_int8(&a.output(4, 5), a.input(0, 2)), "`tensors` and `magnitudes` overlap");
        [&a, &other].into_iter().for_each(Arena::assert_unchanged);

        // A bucket may lie between two tensors, and touch both.
        let tensors = [alias(&a.words, 0, 1), alias(&a.words, 3, 1)];
        BucketPlan::new(&a.queue, tensors).unwrap().pack(alias(&a.words, 1, 2)).unwrap();
        assert_eq!(a.input(0, 4).to_vec().unwrap(), [3.3, 3.3, 6.3, 6.3]);
    }

    fn quantizer_calls_are_checked(backend) {
        let a = Arena::new(backend);
        let (mut q, other) = (Quantizer::new(&a.queue, 4).unwrap(), Arena::on(a.queue.device()));
        let (values, codes, bits) = (a.input(0, 4), a.output::<i8>(1, 4), a.output::<u32>(1, 1));
        assert_refused(q.encode_int8(Affine, a.input(0, 5), a.output(1, 5), a.output(2, 2)), "`values` is 5 long");
        assert_refused(q.encode_int8(Affine, values, a.output(1, 3), a.output(2, 2)), "`codes` has 3 elements, but 4");
        assert_refused(q.encode_int8(Affine, values, a.output(1, 4), a.output(2, 1)), "`parameters` has 1 elements, but 2");
        assert_refused(q.encode_int8(Symmetric, values, a.output(1, 4), a.output(2, 2)), "`parameters` has 2 elements, but 1");
        assert_refused(q.encode_int8(Affine, values, a.output(0, 4), a.output(2, 2)), "`values` and `codes` overlap");
        assert_refused(q.encode_int8(Affine, values, other.output(1, 4), a.output(2, 2)), "`codes` belongs to another queue");
        assert_refused(q.decode_int8(Affine, &codes, a.input(2, 2), a.floats(0, 3)), "`codes` has 4 elements, but 3");
        assert_refused(q.decode_int8(Affine, &codes, a.input(0, 2), a.floats(0, 4)), "`values` and `parameters` overlap");

        // The slots and lengths of the residual, the bits, the levels and the mean.
        for ([residual, bits, levels, mean], cause) in [
            ([(1, 3), (2, 1), (3, 2), (4, 1)], "`residual` has 3 elements, but 4"),
            ([(1, 4), (2, 4), (3, 2), (4, 1)], "`bits` has 4 elements, but 1"),
            ([(1, 4), (2, 1), (3, 1), (4, 1)], "`levels` has 1 elements, but 2"),
            ([(1, 4), (2, 1), (3, 2), (4, 0)], "`mean` has 0 elements, but 1"),
            ([(0, 4), (2, 1), (3, 2), (4, 1)], "`values` and `residual` overlap"),
            ([(1, 4), (2, 1), (3, 2), (3, 1)], "`mean` and `levels` overlap"),
        ] {
            let [residual, levels, mean] = [residual, levels, mean].map(|(slot, len)| a.floats(slot, len));
            assert_refused(q.encode_one_bit(values, Some(residual), a.output(bits.0, bits.1), levels, mean), cause);
        }
        assert_refused(q.encode_one_bit(a.input(0, 5), None, a.output(1, 1), a.output(2, 2), a.output(3, 1)), "`values` is 5 long");
        assert_refused(q.decode_one_bit(&bits, a.input(2, 2), a.output(0, 0)), "`bits` has 1 elements, but 0");
        assert_refused(q.decode_one_bit(&bits, a.input(2, 2), a.output(1, 4)), "`values` and `bits` overlap");
        assert_refused(q.decode_one_bit(&bits, other.input(2, 2), a.output(0, 4)), "`levels` belongs to another queue");
        [&a, &other].into_iter().for_each(Arena::assert_unchanged);
    }

    fn selector_calls_are_checked(backend) {
        let a = Arena::new(backend);
        let (mut s, other, input) = (Selector::new(&a.queue, 4).unwrap(), Arena::on(a.queue.device()), a.input(0, 4));
        for threshold in [-1e-45, f32::NAN] {
            assert_refused(s.select(input, threshold, a.output(1, 2), a.output(2, 2), a.output(3, 2)), &format!("`threshold` is {threshold}"));
        }
        assert_refused(s.select(a.input(0, 5), 0.0, a.output(1, 2), a.output(2, 2), a.output(3, 2)), "`input` is 5 long");
        assert_refused(s.select(input, 0.0, a.output(1, 2), a.output(2, 3), a.output(3, 2)), "`indices` has 3 elements, but 2");
        assert_refused(s.select(input, 0.0, a.output(1, 2), a.output(2, 2), a.output(3, 1)), "`counts` has 1 elements, but 2");
        assert_refused(s.select(input, 0.0, a.output(0, 2), a.output(2, 2), a.output(3, 2)), "`input` and `values` overlap");
        assert_refused(s.select(input, 0.0, a.output(1, 2), a.output(2, 2), a.output(2, 2)), "`indices` and `counts` overlap");
        assert_refused(s.select(input, 0.0, a.output(1, 2), a.output(2, 2), other.output(3, 2)), "`counts` belongs to another queue");

        let (values, indices, kept) = (a.input(1, 2), a.output::<u32>(2, 2), a.output::<u32>(3, 1));
        assert_refused(s.expand(values, &indices, &kept, a.output(0, 5)), "`output` is 5 long");
        assert_refused(s.expand(a.input(1, 3), &indices, &kept, a.output(0, 4)), "`indices` has 2 elements, but 3");
        assert_refused(s.expand(values, &indices, &a.output(3, 2), a.output(0, 4)), "`kept` has 2 elements, but 1");
        assert_refused(s.expand(values, &indices, &kept, a.output(1, 4)), "`output` and `values` overlap");
        assert_refused(s.expand(values, &indices, &kept, other.output(0, 4)), "`output` belongs to another queue");
        [&a, &other].into_iter().for_each(Arena::assert_unchanged);
    }

    fn optimizer_settings_are_checked(backend) {
        let a = Arena::new(backend);
        let plan = a.plan(0, &[3, 2]);
        for beta in [1.0, -0.1, f64::NAN] {
            assert_refused(AdamW::builder().betas(beta, 0.5).build(&plan), &format!("`betas` is {beta}"));
            assert_refused(AdamW::builder().betas(0.5, beta).build(&plan), &format!("`betas` is {beta}"));
        }
        // The last two are 0 and infinity as an `f32`.
        for epsilon in [0.0, -1e-8, f64::NAN, 1e-50, 1e39] {
            assert_refused(AdamW::builder().epsilon(epsilon).build(&plan), "`epsilon` is");
        }
        for decay in [-0.5, f32::NAN, f32::INFINITY] {
            assert_refused(AdamW::builder().weight_decay(decay.into()).build(&plan), &format!("`weight_decay` is {decay}"));
            assert_refused(Sgd::new(&plan, decay), &format!("`weight_decay` is {decay}"));
        }
        a.assert_unchanged();
    }

    fn a_refused_step_changes_no_parameter_or_state(backend) {
        let a = Arena::new(backend);
        let plan = a.plan(0, &[3, 2]);
        let (mut sgd, mut adamw) = (Sgd::new(&plan, 0.1).unwrap(), AdamW::builder().build(&plan).unwrap());
        let before = adamw.save().unwrap();
        check_steps(&a, |gradients, rate| sgd.step(gradients, rate));
        check_steps(&a, |gradients, rate| adamw.step(gradients, rate));
        a.assert_unchanged();
        assert_eq!(adamw.save().unwrap(), before);
        adamw.step(a.input(4, 5), 0.1).unwrap();
        assert_eq!(adamw.steps().unwrap(), 1);
    }
}
