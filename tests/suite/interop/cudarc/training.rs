//! Training on cudarc's buffers and streams, in safe code.

use cudarc::driver::CudaContext;
use rankfold::cudarc::{Comm, Tensor};
use rankfold::train::{BucketPlan, GradientSync, Mixed, Sgd};
use rankfold::{RmsNorm, bf16};
use rankfold_tests::backend::claim_gpus;

use super::{capture, pair, untracked_context, upload};
use crate::failures::bad_input::assert_refused;

/// A matrix and its gains, or their gradients.
struct Tensors {
    matrix: Tensor<bf16>,
    gains: Tensor<f32>,
    plan: BucketPlan<Mixed>,
}

impl Tensors {
    fn new(comm: &Comm, value: f32) -> Self {
        let mut matrix =
            Tensor::new(comm, upload(&comm.stream(), &[bf16::from_f32(value); 3000])).unwrap();
        let mut gains = Tensor::new(comm, upload(&comm.stream(), &[value; 7])).unwrap();
        let plan =
            BucketPlan::mixed(comm.queue().unwrap(), [(&mut matrix).into(), (&mut gains).into()])
                .unwrap();
        Self { matrix, gains, plan }
    }
}

/// cudarc's tracking alone orders the copies, which are on a third stream.
#[test]
fn gpu_both_optimizers_step_on_cudarc_s_slices() {
    let (_gpus, context) = (claim_gpus(), CudaContext::new(0).unwrap());
    let (comms, reader) = (pair(&context), context.new_stream().unwrap());
    let mut ranks = Vec::from_iter(comms.iter().map(|comm| {
        let backward = comm.on(context.new_stream().unwrap()).unwrap();
        let (weights, gradients) =
            (Tensors::new(&backward, 8.0), Tensors::new(&backward, 1.0 + 2.0 * comm.rank() as f32));
        let sync = comm.gradient_sync(&GradientSync::builder(), &gradients.plan).unwrap();
        let sharded = comm
            .sharded_optimizer(
                &GradientSync::builder(),
                &weights.plan,
                &gradients.plan,
                Sgd::builder(),
            )
            .unwrap();
        let sgd = Sgd::new(&weights.plan, 0.0).unwrap();
        // The plans keep the memory of tensors that are dropped.
        (weights, gradients.plan, sync, sgd, sharded)
    }));
    for (_, gradients, sync, sgd, sharded) in &mut ranks {
        sync.ready(1).and(sync.finish()).unwrap();
        sgd.step(&*gradients, 1.0).unwrap();
        sharded.step(0.5, f32::INFINITY).unwrap();
    }
    for (weights, ..) in &mut ranks {
        assert_eq!(
            reader.clone_dtoh(&*weights.matrix.lend().unwrap()).unwrap(),
            [bf16::from_f32(5.0); 3000]
        );
        assert_eq!(reader.clone_dtoh(&*weights.gains.lend().unwrap()).unwrap(), [5.0; 7]);
    }
    assert_refused(comms[0].queue().unwrap().capture(|| Ok(())), "captured with cudarc");
}

#[test]
fn gpu_a_graph_of_cudarc_s_keeps_its_optimizer_and_an_earlier_one_has_ended_its_step() {
    let (_gpus, stream) = (claim_gpus(), untracked_context().new_stream().unwrap());
    let comm = Comm::from_devices(vec![stream.clone()]).unwrap().remove(0);
    let (mut weights, gradients) = (Tensors::new(&comm, 8.0), Tensors::new(&comm, 2.0));
    let mut sync =
        comm.gradient_sync(&GradientSync::builder().bucket_bytes(1), &gradients.plan).unwrap();
    let mut sgd = Sgd::new(&weights.plan, 0.0).unwrap();
    drop(capture(&stream, || sync.ready(1).unwrap()));
    let graph = capture(&stream, || sync.finish().and(sgd.step(&gradients.plan, 1.0)).unwrap());
    drop((sync, sgd, gradients, weights.plan));
    let _in_their_place = Tensors::new(&comm, -1.0);
    graph.launch().unwrap();
    assert_eq!(stream.clone_dtoh(&*weights.gains.lend().unwrap()).unwrap(), [6.0; 7]);
}

#[test]
fn gpu_a_graph_of_cudarc_s_keeps_the_buffers_of_a_typed_call() {
    let (_gpus, stream) = (claim_gpus(), untracked_context().new_stream().unwrap());
    let comm = Comm::from_devices(vec![stream.clone()]).unwrap().remove(0);
    let queue = comm.queue().unwrap();
    let [mut values, mut residual, weight] =
        [1.0f32, 3.0, 2.0].map(|value| queue.upload(&[value; 8]).unwrap());
    queue.rms_norm(&mut values, &mut residual, &RmsNorm::new(8, &weight, 1e-12)).unwrap();
    let graph = capture(&stream, || {
        queue.rms_norm(&mut values, &mut residual, &RmsNorm::new(8, &weight, 1e-12)).unwrap()
    });
    drop(weight);
    let _in_its_place = queue.upload(&[-1.0f32; 8]).unwrap();
    graph.launch().unwrap();
    assert!(values.to_vec().unwrap().iter().all(|value| (value - 2.0).abs() < 1e-5));
}
