//! Ranks that do not come, and recovery from that.

use std::thread;
use std::time::Duration;

use rankfold::{Algorithm, Communicator, Error, Op, Result};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::data::Type;
use rankfold_tests::kernels::Staller;
use rankfold_tests::method::Method;
use rankfold_tests::on_both;
use rankfold_tests::script::{self, ALGORITHMS, Step};

const TIMEOUT: Duration = Duration::from_millis(200);

fn impatient_group(backend: Backend, world: usize) -> Vec<Communicator> {
    builder()
        .timeout(TIMEOUT)
        .workspace_bytes(256 << 10)
        .for_devices(&backend.devices(world))
        .unwrap()
}

/// Has the first ranks make one call each, of the given lengths, and returns what they read back.
pub fn call(
    ranks: &mut [Communicator],
    lens: &[usize],
    method: impl Into<Method>,
) -> Vec<Result<Vec<f32>>> {
    let method: Method = method.into();
    let upload =
        |(comm, &len): (&Communicator, _)| comm.queue().upload(&vec![1.0f32; len]).unwrap();
    let mut buffers: Vec<_> = ranks.iter().zip(lens).map(upload).collect();
    for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
        comm.all_reduce_in_place(buffer, method).unwrap();
    }
    buffers.iter().map(|buffer| buffer.to_vec()).collect()
}

/// The rank that gave up, and the one it waited for.
#[track_caller]
pub fn blame<T>(outcome: &Result<T>) -> (usize, usize) {
    match outcome {
        Err(Error::Timeout { rank, peer, .. }) => (*rank, *peer),
        other => panic!("expected a timeout, not {:?}", other.as_ref().map(drop)),
    }
}

/// Uses each protocol more than once, so that anything left in its buffers would show.
pub fn assert_healthy(ranks: &mut [Communicator]) {
    let steps = [0, 1, 2, 1, 0, 2].map(|method| Step::new(Type::F32, 5000, Method::EXACT[method]));
    script::run(ranks, &steps, 1);
}

on_both! {
    fn an_absent_rank_is_named_and_a_reset_recovers(backend) {
        for (world, len) in [(2, 4), (4, 40_000), (7, 1)] {
            let mut ranks = impatient_group(backend, world);
            for algorithm in ALGORITHMS {
                let outcomes = call(&mut ranks, &vec![len; world - 1], algorithm);
                for (rank, outcome) in outcomes.iter().enumerate() {
                    assert_eq!(blame(outcome), (rank, world - 1));
                }
                Communicator::reset_all(&mut ranks).unwrap();
                assert_healthy(&mut ranks);
            }
        }
    }

    fn later_calls_fail_at_once_and_send_nothing(backend) {
        let mut ranks = impatient_group(backend, 2);
        let queue = ranks[0].queue().clone();
        let mut buffer = queue.upload(&[1.0f32; 4]).unwrap();
        let graph = queue.capture(|| ranks[0].all_reduce_in_place(&mut buffer, Op::Sum)).unwrap();
        for _ in 0..3 {
            graph.replay().unwrap();
        }
        assert_eq!(blame(&queue.synchronize()), (0, 1));
        assert_eq!(blame(&ranks[0].all_reduce_in_place(&mut buffer, Op::Sum)), (0, 1));
        assert_eq!(blame(&graph.replay()), (0, 1));

        // The late rank finds the first call's data, and none from the calls that were behind it.
        assert_eq!(call(&mut ranks[1..], &[4], Algorithm::Auto)[0].as_ref().unwrap(), &[2.0; 4]);
        assert_eq!(blame(&call(&mut ranks[1..], &[4], Algorithm::Auto)[0]), (1, 0));
    }

    fn a_rank_that_gave_up_sends_no_partial_sum(backend) {
        let mut ranks = impatient_group(backend, 2);
        assert_eq!(blame(&call(&mut ranks, &[256], Algorithm::TwoShot)[0]), (0, 1));
        assert_eq!(blame(&call(&mut ranks[1..], &[256], Algorithm::TwoShot)[0]), (1, 0));
    }

    fn a_stall_within_the_timeout_is_no_error(backend) {
        let mut ranks = backend.group(2);
        let mut buffers: Vec<_> = ranks.iter().map(|c| c.queue().upload(&[1.0f32]).unwrap()).collect();
        Staller::new(ranks[1].queue()).stall(Duration::from_millis(300));
        for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
            comm.all_reduce_in_place(buffer, Op::Sum).unwrap();
        }
        assert_eq!(buffers[0].to_vec().unwrap(), [2.0]);
    }

    fn ranks_on_their_own_threads_reset_together(backend) {
        let mut ranks = impatient_group(backend, 3);
        for _ in 0..2 {
            assert_eq!(blame(&call(&mut ranks, &[64, 64], Algorithm::Auto)[1]), (1, 2));
            thread::scope(|scope| ranks.iter_mut().for_each(|comm| drop(scope.spawn(|| comm.reset().unwrap()))));
            assert_healthy(&mut ranks);
        }
    }

    fn a_reset_that_a_rank_misses_names_it(backend) {
        let mut ranks = impatient_group(backend, 2);
        assert!(matches!(ranks[1].reset(), Err(Error::ResetTimeout { rank: 1, peer: 0, .. })));
        assert!(matches!(Communicator::reset_all(&mut ranks[..1]), Err(Error::Invalid { .. })));
        assert_healthy(&mut ranks);
    }

    fn a_timeout_outlives_its_communicator_once_and_the_queues_stay_usable(backend) {
        let mut ranks = impatient_group(backend, 2);
        let queues: Vec<_> = ranks.iter().map(|comm| comm.queue().clone()).collect();
        let (input, mut output) = (queues[0].upload(&[7.0f32]).unwrap(), queues[0].zeros(1).unwrap());
        ranks[0].all_reduce(&input, &mut output, Op::Sum).unwrap();
        drop(ranks.remove(0));
        assert_eq!(blame(&output.to_vec()), (0, 1));
        assert_eq!(input.to_vec().unwrap(), [7.0]);
        assert_healthy(&mut builder().for_queues(&queues).unwrap());
    }
}
