//! Ending a rank's wait from another thread.

use std::thread;
use std::time::{Duration, Instant};

use rankfold::{Algorithm, Codec, Communicator, Error};
use rankfold_tests::backend::builder;
use rankfold_tests::data::Type;
use rankfold_tests::method::Method;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::rank_script::RankScript;
use rankfold_tests::script::{self, Collective, Registered, Step};

use crate::bootstrap::processes::rig::assert_error;

const TIMEOUT: Duration = Duration::from_secs(40);

on_both! {
    fn an_abort_ends_a_wait_of_each_protocol_and_a_reset_recovers(backend) {
        let mut ranks = builder().timeout(TIMEOUT).for_devices(&backend.devices(2)).unwrap();
        let reduce = |method: Method| Step::new(Type::F32, 1024, method);
        for (turn, step) in [
            reduce(Algorithm::OneShot.into()),
            reduce(Algorithm::TwoShot.into()),
            reduce(Codec::Raw.into()),
            reduce(Codec::Q8.into()),
            reduce(Algorithm::Ring.into()),
            reduce(Algorithm::Pull.into()),
            Step { registered: Registered::Both, ..reduce(Algorithm::Pull.into()) },
            Norm::new(128, Form::Split).of(Step::new(Type::F32, 2, Method::SUM)),
            Step::of(Collective::Barrier, 0),
        ].into_iter().enumerate() {
            println!("{step:?}");
            let (own, comm) = (turn % 2, &mut ranks[turn % 2]);
            // The second call is still pending when the first is ended.
            let (mut script, handle) = (RankScript::new(comm, &[step; 2]), comm.abort_handle());
            script.enqueue(comm).unwrap();
            let start = Instant::now();
            let aborter = thread::spawn(move || {
                thread::sleep(Duration::from_millis(30));
                handle.abort();
            });
            assert_error!(comm.queue().synchronize(), Error::Aborted { rank, .. } if *rank == own);
            assert!(start.elapsed() < TIMEOUT / 2, "it took {:?}", start.elapsed());
            aborter.join().unwrap();
            assert_error!(script.enqueue(comm), Error::Aborted { .. });
            assert_error!(comm.queue().synchronize(), Error::Aborted { .. });

            Communicator::reset_all(&mut ranks).unwrap();
            script::run(&mut ranks, &[step; 2], 0);
        }
    }

    fn an_idle_rank_s_abort_refuses_its_calls_and_replays(backend) {
        let mut ranks = backend.group(2);
        let queue = ranks[0].queue().clone();
        let graph = queue.capture(|| ranks[0].barrier()).unwrap();
        ranks[0].abort_handle().abort();
        assert_error!(ranks[0].barrier(), Error::Aborted { rank: 0, .. });
        assert_error!(graph.replay(), Error::Aborted { rank: 0, .. });
        ranks[1].queue().synchronize().unwrap();

        Communicator::reset_all(&mut ranks).unwrap();
        graph.replay().unwrap();
        ranks[1].barrier().unwrap();
        queue.synchronize().unwrap();
    }

    fn a_handle_that_outlives_its_group_does_nothing(backend) {
        let ranks = backend.group(2);
        let (queue, handle) = (ranks[0].queue().clone(), ranks[0].abort_handle());
        drop(ranks);
        queue.synchronize().unwrap();
        handle.abort();
        queue.synchronize().unwrap();
    }
}
