//! Registered buffers among processes.

use std::fs;
use std::time::Duration;

use rankfold::{Algorithm, Error, Link, Op, Reduction};
use rankfold_tests::children::Children;
use rankfold_tests::data::Type;
use rankfold_tests::on_both;
use rankfold_tests::rank_script::RankScript;
use rankfold_tests::script::{Registered, Step};
use rankfold_tests::table::{Table, ZERO_COPY_WAYS};

use super::rig::{assert_error, assert_healthy, join, patient, queue};

const PULL: Reduction = Op::Sum.using(Algorithm::Pull);

on_both! {
    /// Only a call that is zero-copy differs from one on ordinary buffers.
    fn peers_read_and_write_them_where_they_lie(backend) {
        Children::new(3).run(|me| {
            for way in &ZERO_COPY_WAYS[..2] {
                let settings = patient().link(Link::Peer).tuning(Table::registered(way).tuning());
                let mut comm = join(&settings, &queue(backend, me), me).unwrap();
                // These give each rank other addresses.
                let _others = (comm.queue().zeros::<u8>(me.rank << 20).unwrap(), comm.registered_zeros::<u8>(me.rank).unwrap());
                let step = |turn: usize| {
                    let registered = [Registered::Both, Registered::Input][turn / 4];
                    Step { registered, ..Step::new(Type::ALL[turn % 3], 700 + turn, Algorithm::Pull).varied(turn) }
                };
                let mut script = RankScript::new(&comm, &Vec::from_iter((0..6).map(step)));
                script.call(&mut comm).unwrap();
                script.check();

                let mut buffers = [comm.registered_zeros::<f32>(64).unwrap(), comm.queue().zeros(64).unwrap()];
                comm.all_reduce_in_place(&mut buffers[me.rank % 2], PULL).unwrap();
                assert_error!(comm.queue().synchronize(), Error::Mismatch { .. });
                comm.reset().unwrap();
            }
        });
    }

    fn one_ranks_lack_of_memory_is_an_error_on_all_and_spoils_nothing(backend) {
        Children::new(2).run(|me| {
            let mut comm = join(&patient().link(Link::Peer), &queue(backend, me), me).unwrap();
            let outcome = comm.registered_zeros::<f32>([8, usize::MAX][me.rank]);
            assert!(outcome.unwrap_err().to_string().contains("out of memory"));
            let mut values = comm.registered_zeros::<f32>(8).unwrap();
            values.write(&[1.5; 8]).unwrap();
            comm.all_reduce_in_place(&mut values, PULL).unwrap();
            drop(comm);
            assert_eq!(values.to_vec().unwrap(), [3.0; 8]);
        });
    }

    fn a_reset_that_meets_a_registration_fails_and_can_be_repeated(backend) {
        Children::new(2).run(|me| {
            let mut comm = join(&patient().link(Link::Peer), &queue(backend, me), me).unwrap();
            let outcome = if me.rank == 0 { comm.registered_zeros::<u8>(1).map(drop) } else { comm.reset() };
            assert!(outcome.is_err());
            comm.reset().unwrap();
            assert_healthy(&mut comm, me);
        });
    }

    /// Rank 1 has yet to make the call that rank 0 has given up on.
    fn after_a_failure_a_buffer_is_withheld_until_every_peer_has_left(backend) {
        Children::new(2).run(|me| {
            let (queue, settings) = (queue(backend, me), patient().link(Link::Peer));
            let mut comm = join(&settings.clone().timeout(Duration::from_millis(1500)), &queue, me).unwrap();
            let mut values = comm.registered_zeros::<f32>(64).unwrap();
            if me.rank == 0 {
                comm.all_reduce_in_place(&mut values, PULL).unwrap();
                assert_error!(values.to_vec(), Error::Timeout { .. });
                drop(comm);
                assert_error!(values.write(&[1.0; 64]), Error::Timeout { .. });
                me.barrier();
            } else {
                me.barrier();
                drop(comm);
            }
            assert_healthy(&mut join(&settings, &queue, me).unwrap(), me);
            values.write(&[1.0; 64]).unwrap();
        });
    }
}

/// The emulator's exported memory shows in the process's map.
#[test]
fn every_rank_unmaps_a_buffer_that_its_owner_has_dropped() {
    Children::new(2).run(|me| {
        let mapped =
            || fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:rankfold").count();
        let queue = queue(rankfold_tests::backend::Backend::EMULATOR, me);
        let mut comm = join(&patient().link(Link::Peer), &queue, me).unwrap();
        for _ in 0..4 {
            let mut values = comm.registered_zeros::<f32>(64).unwrap();
            comm.all_reduce_in_place(&mut values, PULL).unwrap();
            assert_eq!(mapped(), 2 + 2, "the workspaces and the latest buffers");
        }
        drop(comm);
        queue.synchronize().unwrap();
        assert_eq!(mapped(), 0);
    });
}
