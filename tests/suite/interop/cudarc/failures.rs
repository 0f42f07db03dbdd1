//! A failure reaches a caller who only ever waits and copies with cudarc.
//!
//! A trap ends its CUDA context, so each runs in a process of its own.

use std::fs;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rankfold::cudarc::{Comm, ReduceOp};
use rankfold::{Device, Op, Queue};
use rankfold_tests::backend::{builder, claim_gpus};
use rankfold_tests::children::Children;

use super::{assert_refused, capture, pair, untracked_context, upload};

const SUM: &ReduceOp = &ReduceOp::Sum;
const TIMEOUT: Duration = Duration::from_millis(200);

/// What this process prints to standard error while `body` runs.
fn printed_during(body: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    // SAFETY: the descriptors are open, and the old standard error is put back.
    let swap = |from: i32| unsafe {
        let old = libc::dup(2);
        libc::dup2(from, 2);
        old
    };
    let old = swap(file.as_raw_fd());
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    swap(old);
    let printed = fs::read_to_string(file.path()).unwrap();
    assert!(outcome.is_ok(), "{printed}");
    printed
}

#[test]
fn gpu_an_absent_peer_fails_the_callers_own_wait_after_the_cause_is_printed() {
    let _alone = claim_gpus();
    for in_graph in [false, true] {
        Children::new(1).run(|_| {
            let context = untracked_context();
            let streams = vec![context.new_stream().unwrap(), context.new_stream().unwrap()];
            let ranks = Comm::for_streams(&builder().timeout(TIMEOUT), streams.clone()).unwrap();
            let mut values = upload(&streams[0], &[1.0f32; 4096]);
            let mut call = || _ = ranks[0].all_reduce_in_place(&mut values, SUM).unwrap();
            let graph = in_graph.then(|| capture(&streams[0], &mut call));
            let printed = printed_during(|| {
                graph.as_ref().map_or_else(call, |graph| graph.launch().unwrap());
                streams[0].synchronize().unwrap_err();
            });
            assert!(printed.contains("rank 0 waited 200ms for rank 1"), "{printed}");
            streams[0].clone_dtoh(&values).unwrap_err();
            assert_refused(ranks[0].synchronize(), "for rank 1 and gave up");
        });
    }
}

#[test]
fn gpu_a_mismatch_fails_the_wait_of_a_raw_stream() {
    let _alone = claim_gpus();
    Children::new(1).run(|_| {
        let (stream, device) =
            (untracked_context().new_stream().unwrap(), Device::cuda(0).unwrap());
        // SAFETY: the stream outlives the queue, and nothing is captured.
        let lent = unsafe { Queue::from_raw_stream(&device, stream.cu_stream().cast()) }.unwrap();
        let queues = [lent, Queue::new(&device).unwrap()];
        let mut ranks = builder().for_queues(&queues).unwrap();
        let mut buffers = queues.each_ref().map(|queue| queue.zeros::<f32>(8).unwrap());
        let printed = printed_during(|| {
            ranks[0].all_reduce_in_place(&mut buffers[0], Op::Sum).unwrap();
            ranks[1].all_reduce_in_place(&mut buffers[1], Op::Max).unwrap();
            stream.synchronize().unwrap_err();
        });
        assert!(
            printed.contains("ranks 0 and 1 made different calls, which differ in the operator"),
            "{printed}"
        );
        assert!(matches!(queues[0].synchronize(), Err(rankfold::Error::Mismatch { .. })));
    });
}

#[test]
fn gpu_an_abort_and_a_caller_who_polls_keep_their_context_and_get_poison() {
    let _alone = claim_gpus();
    let context = untracked_context();
    let streams = || vec![context.new_stream().unwrap(), context.new_stream().unwrap()];
    let polling = Comm::for_streams(&builder().timeout(TIMEOUT).trap_on_failure(false), streams());
    for (ranks, cause) in [(pair(&context), "was aborted"), (polling.unwrap(), "gave up")] {
        let stream = ranks[0].stream();
        let mut buffers = [(); 3].map(|()| upload(&stream, &[1.0f32; 1001]));
        buffers
            .iter_mut()
            .for_each(|values| _ = ranks[0].all_reduce_in_place(values, SUM).unwrap());
        if cause == "was aborted" {
            ranks[0].abort();
        }
        for values in &buffers {
            assert!(
                stream.clone_dtoh(values).unwrap().iter().all(|value| value.to_bits() == u32::MAX)
            );
        }
        assert_refused(ranks[0].check(), cause);
    }
}
