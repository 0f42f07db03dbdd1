//! The example that trains a transformer.

use example::model::{CONTEXT, first_weights, loss_and_gradients, tokens};
use rankfold_tests::on_both;

#[path = "../../../host/examples/transformer/main.rs"]
#[expect(dead_code, reason = "the test takes the place of `main`")]
mod example;

const TEXT: &str = include_str!("../../../LICENSE-APACHE");

on_both! {
    fn bf16_follows_f32_on_one_rank_and_resumes_with_the_same_bits(backend) {
        let steps = backend.sized(6, 200);
        let [exact, others @ ..] = example::RUNS.map(|(world, settings)| example::train_and_resume(&backend.devices(world), settings, TEXT, steps).unwrap());
        let gain = exact[0] - exact[2];
        assert!(gain > backend.sized(0.4, 1.5), "{exact:?}");
        for losses in others {
            assert!(losses.iter().zip(exact).all(|(loss, exact)| (loss - exact).abs() < 0.02 * gain), "{losses:?} for {exact:?}");
        }
    }
}

/// Along its own gradient, each tensor changes the loss at the rate of that gradient's length.
#[test]
fn the_backward_pass_matches_differences_of_the_loss() {
    const STEP: f32 = 0.01;
    let (weights, sample) = (first_weights(), &tokens(TEXT)[200..][..=CONTEXT]);
    for (tensor, gradient) in loss_and_gradients(&weights, sample).1.into_iter().enumerate() {
        let length = gradient.iter().map(|value| value * value).sum::<f32>().sqrt();
        let [ahead, behind] = [STEP, -STEP].map(|step| {
            let mut moved = weights.clone();
            moved[tensor]
                .iter_mut()
                .zip(&gradient)
                .for_each(|(weight, value)| *weight += step * value / length);
            loss_and_gradients(&moved, sample).0
        });
        let slope = (ahead - behind) / (2.0 * STEP);
        assert!(
            (slope - length).abs() < 0.02 * length,
            "tensor {tensor} has the slope {slope} for {length}"
        );
    }
}
