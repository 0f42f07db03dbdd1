//! 16-bit weights, which learn through their master copies, and groups of parameters.

use rankfold::train::{AdamW, ParameterGroup, Sgd};
use rankfold::{bf16, f16};
use rankfold_tests::data::Float;
use rankfold_tests::on_both;
use rankfold_tests::reference::convert;

use super::bench::Bench;
use crate::failures::bad_input::assert_refused;

on_both! {
    fn a_decay_that_16_bits_round_away_adds_up(backend) {
        fn check<T: Float>(bench: &mut Bench) {
            let ([first, second], zeros) = ([(); 2].map(|()| bench.dense(&[vec![T::narrow(1.0); 3]])), bench.holding(&[0.0f32; 3]));
            let mut adamw = AdamW::builder().weight_decay(0.5).build(&first.plan).unwrap();
            let mut sgd = Sgd::new(&second.plan, 0.5).unwrap();
            for _ in 0..200 {
                adamw.step(zeros.view(), 1e-3).and(sgd.step(zeros.view(), 1e-3)).unwrap();
            }
            assert_eq!([first.read(), second.read()], [[T::narrow(0.9995f32.powi(200)); 3]; 2]);
        }
        check::<bf16>(&mut Bench::new(backend));
        check::<f16>(&mut Bench::new(backend));
    }

    fn a_weight_that_the_caller_writes_wins_over_its_master(backend) {
        let mut bench = Bench::new(backend);
        let (mut weights, ones) = (bench.dense(&[vec![bf16::ONE; 3]]), bench.holding(&[1.0f32; 3]));
        let mut sgd = Sgd::new(&weights.plan, 0.0).unwrap();
        // Just under half of the distance to the next value below 1.
        sgd.step(ones.view(), 0.0019).unwrap();
        weights.write(&[convert(&[1.0f32, 4.0, 0.0])]);
        sgd.step(ones.view(), 0.001).unwrap();
        assert_eq!(weights.read(), convert(&[0.9971f32, 4.0, -0.001]));
        assert_ne!(weights.read()[0], bf16::ONE);
    }

    fn each_group_has_its_own_rate_and_decay(backend) {
        let mut bench = Bench::new(backend);
        let (mut weights, ones) = (bench.dense(&vec![vec![8.0f32]; 4]), bench.holding(&[1.0f32; 4]));
        let groups = [ParameterGroup::new([3, 0]).rate_factor(0.5), ParameterGroup::new([2]).weight_decay(0.0)];
        let settings = groups.into_iter().fold(Sgd::builder().weight_decay(0.125), |settings, group| settings.group(group));
        let mut sgd = settings.build(&weights.plan).unwrap();
        sgd.step(ones.view(), 1.0).unwrap();
        assert_eq!(weights.read(), [7.0, 6.0, 7.0, 7.0]);

        weights.write(&vec![vec![8.0]; 4]);
        let rates = bench.holding(&[0.25f32, 2.0, 3.0]);
        sgd.step(ones.view(), rates.view()).unwrap();
        assert_eq!(weights.read(), [6.0, 7.5, 5.0, 6.0]);
        assert_refused(sgd.step(ones.view(), rates.view().slice(..2).unwrap()), "`learning_rate` has 2 elements, but 3");
    }

    fn bad_groups_and_momenta_are_refused(backend) {
        let plan = Bench::new(backend).dense(&vec![vec![0.0f32]; 2]).plan;
        let group = |tensor| ParameterGroup::new([tensor]);
        for (settings, cause) in [
            (Sgd::builder().group(group(2)), "is 2, but must be below 2"),
            (Sgd::builder().group(group(1)).group(group(1)), "named only once"),
            (Sgd::builder().group(group(0).rate_factor(f32::NAN)), "`rate_factor` is NaN"),
            (Sgd::builder().group(group(0).weight_decay(-1.0)), "`weight_decay` is -1"),
            (Sgd::builder().momentum(1.0), "`momentum` is 1"),
            (Sgd::builder().nesterov(true), "Nesterov"),
        ] {
            assert_refused(settings.build(&plan), cause);
        }
    }
}
