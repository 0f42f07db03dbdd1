//! The caller's own graphs: their order with plain calls, and the memory that they own.

use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use rankfold::cudarc::{Comm, ReduceOp};
use rankfold_tests::backend::{builder, claim_gpus};

use super::{capture, download, pair, untracked_context, upload};

const SUM: &ReduceOp = &ReduceOp::Sum;

/// Each graph is captured on a compute stream that forks to the `Comm`'s, and is launched there.
/// Rank 1 is late, so rank 0 has both calls pending at once.
#[test]
fn gpu_a_graph_on_another_stream_keeps_its_order_with_plain_calls() {
    let _alone = claim_gpus();
    for len in [1 << 16, 1 << 20] {
        let context = untracked_context();
        let (ranks, computes) = (pair(&context), [(); 2].map(|()| context.new_stream().unwrap()));
        let filled = |rank: usize, value: f32| upload(&computes[rank], &vec![value; len]);
        let inputs =
            [0, 1].map(|rank| [1.0, 10.0].map(|unit| filled(rank, unit * (1 + rank) as f32)));
        let mut outputs = [0, 1].map(|rank| [(); 2].map(|()| filled(rank, 0.0)));

        // A plain call from before the capture is still pending at the first launch.
        ranks[0].all_reduce(&inputs[0][1], &mut outputs[0][1], SUM).unwrap();
        let graphs = [0, 1].map(|rank| {
            let (comm, compute) = (&ranks[rank], &computes[rank]);
            capture(compute, || {
                for _ in 0..2 {
                    comm.stream().join(compute).unwrap();
                    comm.all_reduce(&inputs[rank][0], &mut outputs[rank][0], SUM).unwrap();
                    compute.join(&comm.stream()).unwrap();
                }
            })
        });
        for round in 0..20 {
            for (rank, comm) in ranks.iter().enumerate() {
                thread::sleep(Duration::from_micros(300 * rank as u64));
                if (round, rank) == (0, 1) {
                    comm.all_reduce(&inputs[1][1], &mut outputs[1][1], SUM).unwrap();
                }
                let mut plain =
                    || _ = comm.all_reduce(&inputs[rank][1], &mut outputs[rank][1], SUM).unwrap();
                graphs[rank].launch().unwrap();
                plain();
                graphs[rank].launch().unwrap();
            }
            for (comm, outputs) in ranks.iter().zip(&mut outputs) {
                for (output, sum) in outputs.iter().zip([3.0, 30.0]) {
                    assert!(
                        download(comm, output).iter().all(|&value| value == sum),
                        "round {round}"
                    );
                }
            }
            for (comm, outputs) in ranks.iter().zip(&mut outputs) {
                outputs.iter_mut().for_each(|output| comm.stream().memset_zeros(output).unwrap());
                comm.stream().synchronize().unwrap();
            }
        }
    }
}

#[test]
fn gpu_a_graph_gives_its_group_s_memory_back_when_it_is_destroyed() {
    const WORKSPACE_BYTES: usize = 256 << 20;
    let _alone = claim_gpus();
    let context = untracked_context();
    let streams = vec![context.new_stream().unwrap(), context.new_stream().unwrap()];
    let mut buffers = [0, 1].map(|rank| upload(&streams[rank], &[0.0f32; 4]));
    let free_bytes = |context: &CudaContext| {
        context.synchronize().unwrap();
        cudarc::driver::result::mem_get_info().unwrap().0
    };
    let before = free_bytes(&context);
    for _ in 0..4 {
        let ranks = Comm::for_streams(&builder().workspace_bytes(WORKSPACE_BYTES), streams.clone())
            .unwrap();
        let graphs = [0, 1].map(|rank| {
            capture(&streams[rank], || {
                _ = ranks[rank].all_reduce_in_place(&mut buffers[rank], SUM).unwrap()
            })
        });
        drop(ranks);
        graphs.iter().for_each(|graph| graph.launch().unwrap());
        assert!(before - free_bytes(&context) > WORKSPACE_BYTES, "the graphs do not own the group");
    }
    // The driver lets go on a thread of its own.
    let start = Instant::now();
    while before.saturating_sub(free_bytes(&context)) > WORKSPACE_BYTES / 2 {
        assert!(start.elapsed() < Duration::from_secs(10), "the workspaces were not freed");
        thread::sleep(Duration::from_millis(10));
    }
}
