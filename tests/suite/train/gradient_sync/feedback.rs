//! Error feedback beside a loss scale, and beside tensors that have no gradient.

use rankfold::train::{BucketPlan, Compression, GradientSync, LossScaler};
use rankfold::{Communicator, f16};
use rankfold_tests::on_both;

use super::model::{Case, ONE_BIT, WAYS};
use super::rig::{Group, Queues, Rig};
use crate::train::bench::saved_array;

/// 32 gradients of 1, of which a step sends one. Gives the steps that were skipped, the largest gradient
/// of the others without its scale, and the sum of those gradients and the last residual.
fn send_one_of_32(comm: &mut Communicator, tells_scale: bool) -> (usize, f32, f32) {
    let queue = comm.queue().clone();
    let mut tensor = queue.zeros::<f16>(32).unwrap();
    let mut plan = BucketPlan::new(&queue, [&mut tensor]).unwrap();
    let mut scaler = LossScaler::builder().initial_scale(4096.0).build(&queue).unwrap();
    let settings = GradientSync::builder().compression(Compression::TopK(1.0 / 32.0));
    let mut sync = if tells_scale { settings.loss_scaler(&scaler) } else { settings }
        .build(comm, &plan)
        .unwrap();
    let (mut skipped, mut largest, mut total) = (0, 0.0f32, 0.0);
    for _ in 0..80 {
        let scale = scaler.scale().to_vec().unwrap()[0];
        tensor.write(&[f16::from_f32(scale); 32]).unwrap();
        sync.finish(comm).unwrap();
        _ = scaler.unscale(&mut plan, f32::INFINITY).unwrap();
        scaler.update().unwrap();
        match scaler.norm().to_vec().unwrap()[0] {
            norm if norm.is_finite() => (largest, total) = (largest.max(norm), total + norm),
            _ => skipped += 1,
        }
    }
    let residual = saved_array(&sync.save().unwrap(), "residual").unwrap();
    (skipped, largest, total + residual.iter().sum::<f32>())
}

on_both! {
    fn an_overflow_clears_the_residual_of_a_caller_who_scales_by_hand(backend) {
        let (skipped, largest, _) = send_one_of_32(&mut backend.group(1)[0], false);
        assert_eq!((skipped, largest), (2, 32.0));
    }

    fn a_scaler_s_residual_loses_nothing_when_the_scale_changes(backend) {
        assert_eq!(send_one_of_32(&mut backend.group(1)[0], true), (2, 32.0, 78.0 * 32.0));
    }

    fn one_bit_keeps_a_gradient_of_zero_beside_others(backend) {
        let (mut group, case) = (Group::new(backend, 2, Queues::Same), Case { bucket_len: 200, ..Case::small(ONE_BIT) });
        let mut rig = Rig::<f32>::new(&group, &case, 0);
        for _ in 0..3 {
            let mut gradients = rig.draw();
            gradients.iter_mut().for_each(|all| all[case.place(1..2)].fill(0.0));
            rig.load(&gradients);
            rig.finish(&mut group);
            assert_eq!(rig.ranks[0].read()[case.place(1..2)], [0.0; 33]);
        }
    }

    fn a_tensor_that_no_rank_used_keeps_its_residual_and_so_does_an_abandoned_step(backend) {
        let mut group = Group::new(backend, 2, Queues::Separate);
        for form in WAYS.into_iter().filter(|form| form.1) {
            let case = Case::small(form);
            let (mut rig, place) = (Rig::<f32>::new(&group, &case, 0), case.place(1..2));
            rig.step(&mut group);
            let before = rig.model.residuals.clone();
            rig.refresh();
            rig.ranks[0].sync.abandon(&mut group.comms[0]).unwrap();
            rig.ranks[1].sync.finish(&mut group.comms[1]).unwrap();
            for (rank, before) in rig.ranks.iter().zip(&before) {
                assert!(rank.read().iter().all(|value| value.is_nan()) && rank.residual() == *before, "{form:?}");
            }

            rig.refresh();
            rig.ranks.iter_mut().for_each(|rank| rank.sync.unused(1).unwrap());
            rig.finish(&mut group);
            for (rank, before) in rig.ranks.iter().zip(&before) {
                assert_eq!(rank.read()[place.clone()], [0.0; 33], "{form:?}");
                assert!(rank.residual()[place.clone()] == before[place.clone()] && rank.residual() != *before, "{form:?}");
            }
        }
    }
}
