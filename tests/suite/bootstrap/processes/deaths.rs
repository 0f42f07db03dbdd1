//! Ranks that are killed or stay away, and how the others go on.

use std::time::Duration;

use rankfold::{Algorithm, Codec, Error, Link};
use rankfold_tests::children::Children;
use rankfold_tests::data::Type;
use rankfold_tests::on_both;
use rankfold_tests::rank_script::RankScript;
use rankfold_tests::script::Step;

use super::rig::{
    assert_error, assert_healthy, call_until_killed, join, patient, queue, root_first, shared_id,
};

const TIMEOUT: Duration = Duration::from_millis(1500);

on_both! {
    /// Of four ranks the last is killed, and then of the other three the root.
    fn the_others_survive_a_kill_in_mid_call_and_form_a_new_group(backend) {
        Children::new(4).run(|me| {
            let (queue, len) = (queue(backend, me), backend.sized(600, 100_000));
            for (world, victim, link) in [(4, 3, Link::Peer), (3, 0, Link::Host)] {
                println!("killing rank {victim} of {world}, {link}");
                let (builder, id) = (patient().timeout(Duration::from_secs(3600)).link(link), shared_id(me));
                let mut comm = root_first(me, 0, || builder.join(&queue, me.rank, world, &id)).unwrap();
                let steps = [Step::new(Type::F32, len, Algorithm::TwoShot), Step::new(Type::F32, len, Codec::Raw)];
                let mut script = RankScript::new(&comm, &steps);
                let (error, _) = call_until_killed(&mut comm, &mut script, me, victim);
                assert!(matches!(error, Error::RankLost { rank, .. } if rank == victim), "{error}");
                assert_error!(comm.barrier(), Error::RankLost { .. });
                drop(comm);
                queue.synchronize().unwrap();
                assert_ne!(me.rank, victim);
            }
            assert_healthy(&mut patient().join(&queue, me.rank - 1, 2, &shared_id(me)).unwrap(), me);
        });
    }

    /// Rank 0 is the root. Its leaving is no failure of the call that it has finished, and it does
    /// not take the others' means of noticing with it.
    fn a_rank_that_ends_after_its_calls_fails_only_the_calls_that_it_missed(backend) {
        Children::new(3).run(|me| {
            let (queue, id) = (queue(backend, me), shared_id(me));
            let builder = patient().timeout(Duration::from_secs(3600));
            let mut comm = root_first(me, 0, || builder.join(&queue, me.rank, 3, &id)).unwrap();
            let mut script = RankScript::new(&comm, &[Step::new(Type::F32, 64, Algorithm::TwoShot)]);
            script.call(&mut comm).unwrap();
            if me.rank == 0 {
                return;
            }
            me.barrier();
            std::thread::sleep(Duration::from_millis(1200));
            script.check();
            assert_error!(script.call(&mut comm), Error::RankLost { rank: 0, .. });
            me.barrier();
        });
    }

    /// Each wait here is longer than a collective's would be after rank 0 has left.
    fn a_pair_goes_on_without_the_others_and_notices_when_one_of_it_dies(backend) {
        Children::new(3).run(|me| {
            let mut comm = join(&patient().timeout(Duration::from_secs(3600)), &queue(backend, me), me).unwrap();
            let mut values = comm.queue().upload(&[me.rank as u64; 9]).unwrap();
            if me.rank == 0 {
                return;
            }
            me.barrier();
            if me.rank == 1 {
                std::thread::sleep(Duration::from_millis(1500));
                comm.send(&values, 2).and_then(|()| comm.queue().synchronize()).unwrap();
                me.kill(1);
            }
            comm.recv(&mut values, 1).unwrap();
            assert_eq!(values.to_vec().unwrap(), [1; 9]);
            assert_error!(comm.recv(&mut values, 1).and_then(|()| comm.queue().synchronize()), Error::RankLost { rank: 1, .. });
        });
    }

    fn a_reset_recovers_from_a_timeout_and_names_a_dead_rank(backend) {
        Children::new(3).run(|me| {
            let mut comm = join(&patient().timeout(TIMEOUT), &queue(backend, me), me).unwrap();
            let mut script = RankScript::new(&comm, &[Step::new(Type::F32, 64, Algorithm::OneShot)]);
            if me.rank != 1 {
                assert_error!(script.call(&mut comm), Error::Timeout { rank, peer: 1, .. } if *rank == me.rank);
            }
            me.barrier();
            comm.reset().unwrap();
            assert_healthy(&mut comm, me);

            me.barrier();
            if me.rank == 1 {
                me.kill(1);
            }
            me.barrier();
            assert_error!(comm.reset(), Error::RankLost { rank: 1, .. });
        });
    }
}
