//! A late rank on a shared GPU catches up, whatever its kernels need. Only a real GPU has such needs.

use std::time::Duration;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;
use rankfold::cudarc::{Comm, ReduceOp};
use rankfold::{Codec, Communicator, Device, Op, Shape, Steps, bf16};
use rankfold_kernels::Global;
use rankfold_test_kernels::delay::{self, LateCopy};
use rankfold_tests::backend::{builder, claim_gpus};
use rankfold_tests::kernels::SUPPORT;

use crate::failures::bad_input::assert_refused;

/// On Hopper, each of the GEMM's blocks needs a multiprocessor to itself.
#[test]
fn a_gemm_runs_while_the_peers_wait_in_their_all_reduce() {
    const SIDE: i32 = 2048;
    let _alone = claim_gpus();
    let context = CudaContext::new(0).unwrap();
    let (one, len) = (bf16::ONE, (SIDE * SIDE) as usize);
    let product = GemmConfig {
        transa: CUBLAS_OP_T,
        transb: CUBLAS_OP_N,
        m: SIDE,
        n: SIDE,
        k: SIDE,
        alpha: one,
        lda: SIDE,
        ldb: SIDE,
        beta: bf16::ZERO,
        ldc: SIDE,
    };
    for world in [2, 4, 8] {
        let streams: Vec<_> = (0..world).map(|_| context.new_stream().unwrap()).collect();
        let settings = builder().timeout(Duration::from_secs(2)).trap_on_failure(false);
        let comms = Comm::for_streams(&settings, streams.clone()).unwrap();
        let prepare = |comm: &Comm| {
            let stream = comm.stream();
            let (blas, ones) = (
                CudaBlas::new(stream.clone()).unwrap(),
                stream.clone_htod(&vec![one; len]).unwrap(),
            );
            let mut output = stream.alloc_zeros::<bf16>(len).unwrap();
            // SAFETY: all three matrices are squares of that side. This also loads the kernel.
            unsafe { blas.gemm(product, &ones, &ones, &mut output).unwrap() };
            stream.synchronize().unwrap();
            (blas, ones, output)
        };
        let mut held: Vec<_> = comms.iter().map(prepare).collect();
        for summed in [4096, 1 << 16, 1 << 19, len] {
            for (comm, (blas, ones, output)) in comms.iter().zip(&mut held) {
                // The ranks before this one are in their all-reduce by now.
                std::thread::sleep(Duration::from_millis(2));
                // SAFETY: as above.
                unsafe { blas.gemm(product, &*ones, &*ones, output).unwrap() };
                comm.all_reduce_in_place(&mut output.slice_mut(..summed), &ReduceOp::Sum).unwrap();
            }
            comms.iter().for_each(|comm| comm.synchronize().unwrap());
            for (stream, (_, _, output)) in streams.iter().zip(&held) {
                let sums = stream.clone_dtoh(&output.slice(..summed)).unwrap();
                assert!(
                    sums.iter().all(|sum| sum.to_f32() == (world * SIDE) as f32),
                    "{world} ranks"
                );
            }
        }
    }
}

/// The codec's kernel needs more shared memory than those before it, which a multiprocessor cannot
/// give while one of theirs waits on it.
#[test]
fn a_kernel_with_little_shared_memory_leaves_room_for_a_late_rank() {
    const WORLD: usize = 8;
    const LEN: usize = 165_744;
    let _alone = claim_gpus();
    let devices = vec![Device::cuda(0).unwrap(); WORLD];
    let mut ranks = builder().for_devices(&devices).unwrap();
    let prepare = |comm: &mut Communicator| {
        let queue = comm.queue().clone();
        let (steps, ones) =
            (Steps::new(&queue).unwrap(), queue.upload(&vec![bf16::ONE; LEN]).unwrap());
        let (mut values, mut coded) = (queue.zeros(LEN).unwrap(), queue.zeros::<f32>(214).unwrap());
        let graph = queue.capture(|| {
            comm.barrier()?;
            steps.place(&mut values, 0, &ones)?;
            comm.reduce_scatter_in_place(&mut values, Op::Sum)?;
            comm.all_reduce_in_place(&mut coded, Op::Sum.encoded(Codec::Q4))
        });
        (graph.unwrap(), values)
    };
    let held: Vec<_> = ranks.iter_mut().map(prepare).collect();
    for _ in 0..2000 {
        held.iter().for_each(|(graph, _)| graph.replay().unwrap());
        ranks.iter().for_each(|comm| comm.queue().synchronize().unwrap());
    }
    for (rank, (_, values)) in held.iter().enumerate() {
        let values = values.to_vec().unwrap();
        let own = values.chunks(LEN / WORLD).nth(rank).unwrap();
        assert!(own.iter().all(|value| value.to_f32() == 8.0), "on rank {rank}");
    }
}

/// Each of its blocks would fit beside a waiting one, but for the division of shared memory.
#[test]
fn a_kernel_with_clusters_runs_while_the_peers_wait() {
    let _alone = claim_gpus();
    let device = Device::cuda(0).unwrap();
    let mut ranks = builder().for_devices(&vec![device.clone(); 8]).unwrap();
    let kernel = device.load::<LateCopy>(SUPPORT).unwrap();
    let shape = Shape::new(8, 64).cluster(if device.has_clusters() { 2 } else { 1 });
    let args = delay::Args { from: Global::new(0), to: Global::new(0), len: 0, delay_ns: 0 };
    let ones = |comm: &Communicator| comm.queue().upload(&vec![1.0f32; 1 << 17]).unwrap();
    let mut held = Vec::from_iter(ranks.iter().map(ones));
    for (comm, values) in ranks.iter_mut().zip(&mut held) {
        // The ranks before this one are in their all-reduce by now.
        std::thread::sleep(Duration::from_millis(2));
        // SAFETY: nothing is copied.
        unsafe { comm.queue().launch(&kernel, shape.shared_bytes(5 << 10), &args).unwrap() };
        comm.all_reduce_in_place(values, Op::Sum).unwrap();
    }
    held.iter().for_each(|sums| assert!(sums.to_vec().unwrap() == vec![8.0; 1 << 17]));
}

/// A wide call on the one would lock a late rank out of the other.
#[test]
fn devices_that_overlap_are_refused() {
    let _alone = claim_gpus();
    let whole = Device::cuda(0).unwrap();
    let [halves, quarters] = [2, 4].map(|count| whole.partitions(count).unwrap());
    for other in [&whole, &quarters[3]] {
        assert_refused(builder().for_devices(&[halves[0].clone(), other.clone()]), "overlapping");
    }
    assert_refused(whole.partitions(0), "`count` is 0");
    assert_refused(halves[0].partitions(2), "a whole, real GPU");
}
