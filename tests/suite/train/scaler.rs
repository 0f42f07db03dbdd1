//! The loss scaler, alone and with both optimizers against PyTorch's recorded results.

use bytemuck::Pod;
use rankfold::train::{AdamW, BucketPlan, GradientSync, LossScaler, ParameterGroup, Sgd};
use rankfold::{Error, bf16, f16};
use rankfold_tests::backend::Backend;
use rankfold_tests::on_both;
use rankfold_tests::reference::convert;
use safetensors::SafeTensors;

use super::bench::{Bench, saved_array};
use crate::failures::bad_input::assert_refused;

const RECORDED: &[u8] = include_bytes!("../../data/optimizers.safetensors");
const PLACES: [std::ops::Range<usize>; 3] = [0..8, 8..13, 13..16];
const RATE: f32 = 0.01;

fn recorded<T: Pod>(name: &str) -> Vec<T> {
    let tensor = SafeTensors::deserialize(RECORDED).unwrap().tensor(name).unwrap();
    tensor.data().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

/// `tests/data/README.md` describes the run.
fn follow_pytorch(backend: Backend, name: &str) {
    let comm = &mut backend.group(1)[0];
    let (queue, start) = (comm.queue().clone(), recorded::<f32>("start"));
    let mut first = queue.upload::<f16>(&convert(&start[PLACES[0].clone()])).unwrap();
    let mut second = queue.upload::<bf16>(&convert(&start[PLACES[1].clone()])).unwrap();
    let mut third = queue.upload(&start[PLACES[2].clone()]).unwrap();
    let weights =
        BucketPlan::mixed(&queue, [(&mut first).into(), (&mut second).into(), (&mut third).into()])
            .unwrap();
    let mut tensors = PLACES.map(|place| queue.zeros::<f16>(place.len()).unwrap());
    let mut gradients = BucketPlan::new(&queue, &mut tensors).unwrap();
    let mut sync = GradientSync::builder().build(comm, &gradients).unwrap();
    let mut scaler = LossScaler::builder().growth_interval(20).build(&queue).unwrap();
    let (slower, undecayed) =
        (ParameterGroup::new([1]).rate_factor(0.5), ParameterGroup::new([2]).weight_decay(0.0));
    let adamw = AdamW::builder().weight_decay(0.1).group(slower.clone()).group(undecayed.clone());
    let sgd = Sgd::builder()
        .weight_decay(0.1)
        .momentum(0.9)
        .nesterov(name == "nesterov")
        .group(slower)
        .group(undecayed);
    let (mut adamw, mut sgd) = (adamw.build(&weights).unwrap(), sgd.build(&weights).unwrap());

    let (plain, used, scales) =
        (recorded::<f32>("gradients"), recorded::<u8>("used"), recorded::<f32>("scales"));
    assert!(
        scales.array_windows().filter(|[a, b]| b < a).count() >= 10,
        "the run has too few overflows"
    );
    for (step, expected) in recorded::<f32>(name).chunks(16).enumerate() {
        assert_eq!(scaler.scale().to_vec().unwrap(), [scales[step]], "the scale of step {step}");
        for (number, place) in PLACES.into_iter().enumerate() {
            let scaled = Vec::from_iter(
                plain[16 * step..][place].iter().map(|value| f16::from_f32(value * scales[step])),
            );
            tensors[number].write(&scaled).unwrap();
            if used[3 * step + number] == 0 {
                sync.unused(number).unwrap();
            }
        }
        sync.finish(comm).unwrap();
        let unscaled = scaler.unscale(&mut gradients, 1.0).unwrap();
        let saved = match name {
            "adamw" => adamw.step(unscaled, RATE).and_then(|()| adamw.save()),
            _ => sgd.step(unscaled, RATE).and_then(|()| sgd.save()),
        };
        scaler.update().unwrap();
        if step < 20 {
            // A tensor has no master before its first step.
            continue;
        }
        let master = saved_array(&saved.unwrap(), "master").unwrap();
        assert_eq!(first.to_vec().unwrap(), convert(&master[PLACES[0].clone()]));
        assert_eq!(second.to_vec().unwrap(), convert(&master[PLACES[1].clone()]));
        // In a step, each side rounds a weight below 2 twice. A stride is 10 rates at most, and PyTorch's
        // clipping adds 1e-6 to a norm that is at least 1.
        let bound = (step + 1) as f32 * (2.0 * f32::EPSILON + 10.0 * RATE * 2e-6);
        for (actual, expected) in master[..13].iter().chain(&third.to_vec().unwrap()).zip(expected)
        {
            assert!(
                (actual - expected).abs() <= bound,
                "{name} has {actual} for {expected} after step {step}"
            );
        }
    }
}

on_both! {
    fn the_optimizers_and_the_scaler_follow_pytorch_through_overflows(backend) {
        ["adamw", "momentum", "nesterov"].into_iter().for_each(|name| follow_pytorch(backend, name));
    }

    fn an_overflow_in_any_plan_of_a_step_lowers_the_scale_once(backend) {
        let mut bench = Bench::new(backend);
        let mut scaler = LossScaler::builder().initial_scale(8.0).growth_interval(1).build(&bench.queue).unwrap();
        let mut plans = [24.0, f32::INFINITY, f32::NAN, 24.0].map(|value| bench.dense(&[vec![value, 32.0]]).plan);
        plans.iter_mut().for_each(|plan| _ = scaler.unscale(plan, 1.0).unwrap());
        assert_eq!(scaler.norm().to_vec().unwrap(), [5.0]);
        // The second has nothing to go by.
        scaler.update().and(scaler.update()).unwrap();
        assert_eq!(scaler.scale().to_vec().unwrap(), [4.0]);
    }

    fn the_scale_stays_finite_and_above_zero(backend) {
        let mut bench = Bench::new(backend);
        for (scale, gradient) in [(f32::MAX, 1.0), (f32::MIN_POSITIVE, f32::NAN)] {
            let mut scaler = LossScaler::builder().initial_scale(scale).growth_interval(1).build(&bench.queue).unwrap();
            _ = scaler.unscale(&mut bench.dense(&[vec![gradient]]).plan, 1.0).unwrap();
            scaler.update().unwrap();
            assert_eq!(scaler.scale().to_vec().unwrap(), [scale]);
        }
    }

    fn bad_settings_and_files_are_refused(backend) {
        let (mut bench, usual) = (Bench::new(backend), LossScaler::builder);
        for (settings, cause) in [
            (usual().initial_scale(0.0), "`initial_scale` is 0"),
            (usual().growth_factor(0.5), "`growth_factor` is 0.5"),
            (usual().backoff_factor(f64::NAN), "`backoff_factor` is NaN"),
            (usual().growth_interval(0), "`growth_interval` is 0"),
        ] {
            assert_refused(settings.build(&bench.queue), cause);
        }
        let (mut scaler, mut plan) = (usual().build(&bench.queue).unwrap(), bench.dense(&[vec![0.0f32]]).plan);
        assert_refused(scaler.unscale(&mut plan, f32::NAN), "`max_norm` is NaN");
        let foreign = Sgd::new(&plan, 0.0).unwrap().save().unwrap();
        assert!(matches!(scaler.restore(&foreign), Err(Error::BadState { .. })));
    }
}
