//! One thread that drives several ranks, a rank on several streams, and the calls that cudarc lacks.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cudarc::driver::CudaContext;
use rankfold::CommunicatorBuilder;
use rankfold::cudarc::{Comm, Id, ReduceOp, group_end, group_start};
use rankfold_tests::backend::{builder, claim_gpus};

use super::{assert_refused, capture, download, untracked_context, upload};

/// A trap would end the context, and so fail every later test too. `download` checks each rank.
fn settings() -> CommunicatorBuilder {
    builder().trap_on_failure(false)
}

fn pair(context: &Arc<CudaContext>) -> Vec<Comm> {
    Comm::for_streams(&settings(), [(); 2].map(|()| context.new_stream().unwrap()).into()).unwrap()
}

#[test]
fn gpu_thread_groups_the_joins_and_then_many_calls_of_each_rank_in_turn() {
    let _alone = claim_gpus();
    let (context, id) = (untracked_context(), Id::new().unwrap());
    let streams = [(); 2].map(|()| context.new_stream().unwrap());
    let mut buffers = [0, 1]
        .map(|rank| upload(&streams[rank], &Vec::from_iter((0..1100).map(|i| i + rank as i32))));
    group_start().unwrap();
    let ranks =
        [0, 1].map(|rank| Comm::join(&settings(), streams[rank].clone(), rank, 2, id).unwrap());
    group_end().unwrap();
    group_start().unwrap();
    for (comm, buffer) in ranks.iter().zip(&mut buffers) {
        (0..1100).for_each(|i| {
            _ = comm.all_reduce_in_place(&mut buffer.slice_mut(i..=i), &ReduceOp::Sum).unwrap()
        });
    }
    group_end().unwrap();
    assert_eq!(download(&ranks[0], &buffers[0]), Vec::from_iter((0..1100).map(|i| 2 * i + 1)));
    assert_refused(group_end(), "outside any group");
}

/// Rank 1 is late, so both of rank 0's calls are pending at once.
#[test]
fn gpu_calls_keep_their_order_across_streams_and_in_one_graph() {
    let _alone = claim_gpus();
    let context = untracked_context();
    let (ranks, side) = (pair(&context), context.new_stream().unwrap());
    let (main, moved) = (ranks[0].stream(), ranks[0].on(side.clone()).unwrap());
    let mut ours = [upload(&main, &[1u32; 5000]), upload(&side, &[2; 5000])];
    let mut theirs = [10u32, 100].map(|value| upload(&ranks[1].stream(), &[value; 5000]));
    let mut calls = || {
        for (comm, buffer) in [&ranks[0], &moved].into_iter().zip(&mut ours) {
            comm.all_reduce_in_place(buffer, &ReduceOp::Sum).unwrap();
        }
    };
    let graph = capture(&main, || {
        side.join(&main).unwrap();
        calls();
        main.join(&side).unwrap();
    });
    calls();
    graph.launch().unwrap();
    thread::sleep(Duration::from_millis(20));
    for at in [0, 1, 0, 1] {
        ranks[1].all_reduce_in_place(&mut theirs[at], &ReduceOp::Sum).unwrap();
    }
    assert_eq!(ours.each_ref().map(|buffer| download(&moved, buffer)), [[22; 5000], [204; 5000]]);
}

#[test]
fn gpu_thread_splits_its_ranks_and_is_kept_from_streams_that_take_turns() {
    let _alone = claim_gpus();
    let (context, id) = (untracked_context(), Id::new().unwrap());
    let ranks = pair(&context);
    let parts = Comm::split_all(&ranks, &[(Some(0), 1), (Some(0), 0)]).unwrap();
    assert_eq!(Vec::from_iter(parts.iter().flatten().map(Comm::rank)), [1, 0]);
    assert_refused(ranks[0].on(ranks[1].stream()), "for ranks 1 and 0");
    group_start().unwrap();
    assert_refused(ranks[0].split(None, 0), "`split_all`");
    let settings = builder().join_timeout(Duration::from_millis(50));
    let _first = Comm::join(&settings, context.per_thread_stream(), 0, 2, id).unwrap();
    assert_refused(
        Comm::join(&settings, context.per_thread_stream(), 1, 2, id),
        "for ranks 0 and 1",
    );
    assert!(group_end().is_err());
}

/// That is how candle makes its device.
#[test]
fn gpu_comm_costs_a_per_thread_stream_no_tracking_and_takes_its_tensors_on_the_default_one() {
    let _alone = claim_gpus();
    let theirs = CudaContext::new(0).unwrap().per_thread_stream();
    let _idle = Comm::from_devices(vec![theirs.clone()]).unwrap();
    assert!(!theirs.context().is_managing_stream_synchronization());
    let comm =
        Comm::from_devices(vec![CudaContext::new(0).unwrap().default_stream()]).unwrap().remove(0);
    let (input, mut output) = (upload(&theirs, &[3.0f32]), upload(&theirs, &[0.0]));
    comm.all_reduce(&input, &mut output, &ReduceOp::Sum).unwrap();
    assert_eq!(theirs.clone_dtoh(&output).unwrap(), [3.0]);
}

#[test]
fn gpu_calls_that_cudarc_lacks_move_each_part() {
    let _alone = claim_gpus();
    let ranks = pair(&untracked_context());
    let inputs = [0, 1]
        .map(|rank| upload(&ranks[rank].stream(), &[1 + 10 * rank as i64, 2 + 10 * rank as i64]));
    let mut outputs = [0, 1].map(|rank| upload(&ranks[rank].stream(), &[0; 10]));
    for ((comm, input), output) in ranks.iter().zip(&inputs).zip(&mut outputs) {
        let factor = 2 + comm.rank() as i64;
        comm.all_to_all(input, output).unwrap();
        comm.gather(&input.slice(1..), Some(&mut output.slice_mut(2..)), 0).unwrap();
        comm.scatter(Some(input), &mut output.slice_mut(4..5), 1).unwrap();
        comm.all_to_all_uneven((input, &[1, 1], &[1, 1]), (&mut *output, &[1, 1], &[6, 5]))
            .unwrap();
        comm.all_reduce_premultiplied(input, &mut output.slice_mut(7..), factor).unwrap();
        comm.reduce_scatter_premultiplied(input, &mut output.slice_mut(9..), factor).unwrap();
    }
    assert_eq!(download(&ranks[0], &outputs[0]), [1, 11, 2, 12, 11, 12, 2, 35, 40, 35]);
    assert_eq!(download(&ranks[1], &outputs[1]), [2, 12, 0, 0, 12, 12, 2, 35, 40, 40]);
}
