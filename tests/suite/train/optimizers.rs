//! SGD and AdamW, with gradients from a bucket or from tensors.

use proptest::prelude::*;
use proptest::sample::select;
use rankfold::bf16;
use rankfold::train::{AdamW, Gradients, Scalar, Sgd};
use rankfold_tests::data::{Float, Type, any_bits};
use rankfold_tests::reference::{assert_same, assert_same_bytes, convert, train};
use rankfold_tests::{on_both, with_type};

use super::bench::{Bench, Fill, Layout, check, factors, lists, saved_array, types};

/// How one step is given its operands.
#[derive(Clone, Copy, Debug)]
struct Step {
    gradient_type: Type,
    from_bucket: bool,
    /// The type of the tensors that also get the gradients.
    copy_type: Option<Type>,
    factor: Option<f32>,
    rate: f32,
    scalars_on_device: bool,
}

type Run<'r> = &'r mut dyn for<'a> FnMut(Gradients<'a>, Scalar<'a>);

impl Step {
    /// Runs it on new gradients, checks that they are intact and any copy of them, and returns
    /// them.
    fn take(self, bench: &mut Bench, layout: &Layout, fill: Fill, run: Run<'_>) -> Vec<f32> {
        with_type!(self.gradient_type, G => with_type!(self.copy_type.unwrap_or(Type::F32), C => {
            self.take_as::<G, C>(bench, layout, fill, run)
        }))
    }

    fn take_as<G: Float, C: Float>(
        self,
        bench: &mut Bench,
        layout: &Layout,
        fill: Fill,
        run: Run<'_>,
    ) -> Vec<f32> {
        let values = bench.values_for::<G>(fill, layout);
        let (flat, packed) = (values.concat(), layout.bucket(&values, G::narrow(f32::NAN)));
        // Lists have offsets of their own, which a step must ignore.
        let (bucket, elsewhere) = (bench.holding(&packed), bench.scattered(&layout.lens));
        let list = (!self.from_bucket).then(|| bench.tensors(&elsewhere, &values));
        let mut copy = self.copy_type.map(|_| {
            let stale = bench.values_for::<C>(Fill::Equal, layout);
            bench.dense(&stale)
        });
        let scalars = [self.factor.unwrap_or(1.0), self.rate];
        let stored = bench.holding(&scalars);
        let scalar = |i: usize| match self.scalars_on_device {
            true => Scalar::from(stored.view().slice(i..=i).unwrap()),
            false => scalars[i].into(),
        };

        let mut gradients =
            list.as_ref().map_or(bucket.view().into(), |list| Gradients::from(&list.plan));
        if self.factor.is_some() {
            gradients = gradients.clipped(scalar(0));
        }
        if let Some(copy) = &mut copy {
            gradients = gradients.unpacked_into(&mut copy.plan);
        }
        run(gradients, scalar(1));

        match list {
            Some(list) => assert_same_bytes(&list.read(), &flat, "the gradients"),
            None => assert_same_bytes(&bucket.read(), &packed, "the bucket"),
        }
        if let Some(copy) = copy {
            assert_same(&copy.read(), &convert(&flat), "the copy");
        }
        convert(&flat)
    }

    fn factor(self) -> f32 {
        self.factor.unwrap_or(1.0)
    }
}

fn steps(factors: impl Strategy<Value = f32>, most: usize) -> impl Strategy<Value = Vec<Step>> {
    use proptest::option::{of, weighted};
    let rates = prop_oneof![1 => Just(0.0), 8 => 1e-3f32..0.5];
    let step = (types(), weighted(0.3, types()), of(factors), rates, any::<[bool; 2]>()).prop_map(
        |(gradient_type, copy_type, factor, rate, [from_bucket, scalars_on_device])| Step {
            gradient_type,
            from_bucket,
            copy_type,
            factor,
            rate,
            scalars_on_device,
        },
    );
    proptest::collection::vec(step, 1..=most)
}

fn check_sgd<T: Float>(bench: &mut Bench, lens: &[usize], rule: train::Sgd, steps: &[Step]) {
    let layout = bench.scattered(lens);
    let values = bench.values_for::<T>(Fill::Awkward, &layout);
    let (parameters, mut expected) = (bench.tensors(&layout, &values), convert(&values.concat()));
    let mut buffer = vec![0.0; expected.len()];
    let builder = Sgd::builder().weight_decay(rule.decay.into()).momentum(rule.momentum.into());
    let mut sgd = builder.nesterov(rule.is_nesterov).build(&parameters.plan).unwrap();
    for step in steps {
        let before = parameters.read();
        let gradients =
            step.take(bench, &layout, Fill::Awkward, &mut |g, rate| sgd.step(g, rate).unwrap());
        rule.step(&mut expected, &mut buffer, &gradients, step.factor(), step.rate);
        assert_same(&parameters.read(), &convert(&expected), "the parameters");
        if step.factor().is_nan() {
            assert_same_bytes(&parameters.read(), &before, "after a skipped step");
        }
    }
}

/// Each step starts the reference from the parameters or their masters as they are, and its moments run on in `f64`.
///
/// After `t` steps a term of the first moment has been rounded `2t + 2` times, and one of the
/// second `2t + 4` times, which the root halves. The rest of the update rounds under eight times.
/// The first moment's terms can cancel, so its error is measured against the update for their
/// magnitudes. The decay rounds twice, and the result once to `f32` and once to `T`.
fn check_adamw<T: Float>(bench: &mut Bench, lens: &[usize], settings: Settings, steps: &[Step]) {
    let ([first, second], epsilon, decay) = settings;
    let (layout, len) = (bench.scattered(lens), lens.iter().sum());
    let values = bench.values_for::<T>(Fill::Normal, &layout);
    let parameters = bench.tensors(&layout, &values);
    let builder = AdamW::builder().betas(first, second).epsilon(epsilon).weight_decay(decay);
    let builder = if settings == DEFAULTS { AdamW::builder() } else { builder };
    let mut adamw = builder.build(&parameters.plan).unwrap();
    let mut exact =
        train::AdamW { betas: [first, second], epsilon, decay, ..train::AdamW::new(len) };
    let mut unsigned = exact.clone();
    let wide = |values: &[T]| Vec::from_iter(values.iter().map(|value| f64::from(value.widen())));
    for step in steps {
        let (before, state) = (parameters.read(), adamw.save().unwrap());
        let gradients =
            step.take(bench, &layout, Fill::Normal, &mut |g, rate| adamw.step(g, rate).unwrap());
        let master = saved_array(&state, "master").filter(|_| exact.steps > 0);
        let old = master
            .map_or_else(|| wide(&before), |master| master.into_iter().map(f64::from).collect());
        let (mut expected, mut sizes) = (old.clone(), vec![0.0; len]);
        exact.step(&mut expected, &gradients, step.factor(), step.rate);
        let magnitudes: Vec<_> = gradients.iter().map(|gradient| gradient.abs()).collect();
        unsigned.step(&mut sizes, &magnitudes, step.factor(), step.rate);

        assert_eq!(adamw.steps().unwrap(), exact.steps);
        let (roundings, least) = (3.0 * exact.steps as f64 + 12.0, T::with_bits(1).widen());
        for (i, actual) in wide(&parameters.read()).into_iter().enumerate() {
            let bound = f32::ROUNDOFF * (roundings * sizes[i].abs() + 3.0 * old[i].abs())
                + T::ROUNDOFF * expected[i].abs()
                + f64::from(least);
            assert!((actual - expected[i]).abs() <= bound, "{i} is {actual}, not {}", expected[i]);
        }
        if step.factor().is_nan() {
            assert_same_bytes(&parameters.read(), &before, "after a skipped step");
            assert_same_bytes(&adamw.save().unwrap(), &state, "the state after a skipped step");
        }
    }
}

/// The betas, epsilon and the decay.
type Settings = ([f64; 2], f64, f64);

const DEFAULTS: Settings = ([0.9, 0.999], 1e-8, 0.01);

const PLAIN: Step = Step {
    gradient_type: Type::F32,
    from_bucket: true,
    copy_type: None,
    factor: None,
    rate: 0.1,
    scalars_on_device: false,
};

on_both! {
    fn sgd_matches_the_reference(backend) {
        let decays = select(&[0.0, 0.01, 1.5][..]);
        let rules = (decays, select(&[(0.0, false), (0.9, false), (0.5, true)][..]))
            .prop_map(|(decay, (momentum, is_nesterov))| train::Sgd { decay, momentum, is_nesterov });
        check(backend, 60, (types(), lists(), rules, steps(factors(), 3)), |bench, (dtype, lens, rule, steps)| {
            with_type!(dtype, T => check_sgd::<T>(bench, &lens, rule, &steps));
        });
    }

    fn adamw_is_within_rounding_of_the_reference(backend) {
        let settings = select(&[DEFAULTS, ([0.8, 0.95], 0.1, 0.3), ([0.0, 0.0], 1e-6, 0.0), ([0.99, 0.999_999], 1e-12, 0.1)][..]);
        let factors = prop_oneof![3 => 0.01f32..2.0, 1 => Just(f32::NAN), 1 => Just(0.0)];
        check(backend, 40, (types(), lists(), settings, steps(factors, 4)), |bench, (dtype, lens, settings, steps)| {
            with_type!(dtype, T => check_adamw::<T>(bench, &lens, settings, &steps));
        });
    }

    fn the_bias_correction_follows_hundreds_of_steps(backend) {
        check_adamw::<f32>(&mut Bench::new(backend), &[5], DEFAULTS, &[PLAIN; 300]);
    }

    fn a_factor_of_nan_skips_the_step_but_not_the_copy(backend) {
        let mut bench = Bench::new(backend);
        for scalars_on_device in [false, true] {
            let skipped = Step { factor: Some(f32::NAN), copy_type: Some(Type::Bf16), scalars_on_device, ..PLAIN };
            check_sgd::<bf16>(&mut bench, &[3, 2100], train::Sgd { decay: 0.1, ..Default::default() }, &[skipped, PLAIN, skipped]);
            check_adamw::<f32>(&mut bench, &[3, 2100], DEFAULTS, &[skipped, PLAIN, skipped, PLAIN]);
        }
    }

    fn a_step_without_elements_still_counts(backend) {
        let mut bench = Bench::new(backend);
        for lens in [&[][..], &[0, 0]] {
            check_adamw::<f32>(&mut bench, lens, DEFAULTS, &[PLAIN, Step { from_bucket: false, ..PLAIN }]);
        }
    }

    fn gradients_of_zero_only_decay(backend) {
        let mut bench = Bench::new(backend);
        let (parameters, zeros) = (bench.dense(&[vec![8.0f32, -2.0]]), bench.holding(&[0.0f32, -0.0]));
        let mut adamw = AdamW::builder().epsilon(1e-45).weight_decay(0.5).build(&parameters.plan).unwrap();
        adamw.step(zeros.view(), 0.5).unwrap();
        assert_eq!(parameters.read(), [6.0, -1.5]);
    }

    fn a_copy_of_the_same_type_keeps_every_bit(backend) {
        fn check_copy<T: Float>(bench: &mut Bench) {
            let (values, zeros) = (any_bits::<T>(&mut bench.rng, 2100), [vec![T::narrow(0.0); 2100]]);
            let (bucket, parameters, mut copy) = (bench.holding(&values), bench.dense(&zeros), bench.dense(&zeros));
            let gradients = Gradients::from(bucket.view()).unpacked_into(&mut copy.plan);
            Sgd::new(&parameters.plan, 0.0).unwrap().step(gradients, 0.1).unwrap();
            assert_same_bytes(&copy.read(), &values, &format!("{:?}", T::TYPE));
        }
        let mut bench = Bench::new(backend);
        Type::ALL.into_iter().for_each(|dtype| with_type!(dtype, T => check_copy::<T>(&mut bench)));
    }
}
