//! Ranks on several machines that die, abort or disagree.

use std::thread;
use std::time::{Duration, Instant};

use rankfold::{Error, ErrorKind};
use rankfold_tests::exchange::Pattern;
use rankfold_tests::on_both;
use rankfold_tests::rank_script::{Data, RankScript};
use rankfold_tests::reference::numbers::NumberType;

use super::rig::{LEN, placed, run, sum};
use crate::bootstrap::processes::rig::{
    assert_error, call_until_killed, join_through, patient, queue,
};

on_both! {
    fn a_killed_rank_gives_every_other_an_error(backend) {
        const TIMEOUT: Duration = Duration::from_secs(5);
        for (machines, neighbour) in [("aabb", 2), ("abab", 1)] {
            placed(machines).run(|me| {
                let queue = queue(backend, me);
                let mut comm = join_through(&patient().timeout(TIMEOUT), &queue, me).unwrap();
                let mut script = RankScript::across(2, &comm, &[sum(LEN)]);
                let (error, took) = call_until_killed(&mut comm, &mut script, me, 3);
                assert!(error.kind() == ErrorKind::Peer && took < 5 * TIMEOUT, "{error} after {took:?}");
                assert!(me.rank != neighbour || matches!(error, Error::RankLost { rank: 3, .. }), "{error}");
                assert_eq!(comm.barrier().unwrap_err().to_string(), error.to_string());
                drop(comm);
                queue.synchronize().unwrap();
            });
        }
    }

    fn an_abort_ends_a_wait_for_another_machine(backend) {
        const TIMEOUT: Duration = Duration::from_secs(30);
        placed("ab").run(|me| {
            let queue = queue(backend, me);
            let mut comm = join_through(&patient().timeout(TIMEOUT), &queue, me).unwrap();
            run(&mut comm, me, 2, Data::Integers, &[sum(LEN)]);
            if me.rank == 0 {
                let mut script = RankScript::across(2, &comm, &[sum(LEN)]);
                let (handle, start) = (comm.abort_handle(), Instant::now());
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(200));
                    handle.abort();
                });
                assert_error!(script.call(&mut comm), Error::Aborted { rank: 0, .. });
                assert!(start.elapsed() < TIMEOUT / 2, "it took {:?}", start.elapsed());
                assert_error!(comm.barrier(), Error::Aborted { rank: 0, .. });
            }
            me.barrier();
            drop(comm);
            queue.synchronize().unwrap();
        });
    }

    fn a_mismatch_between_machines_reaches_every_rank(backend) {
        let exchange = |in_place| Pattern::AllToAll.step(NumberType::U8, LEN).varied(if in_place { 2 } else { 0 });
        // Whole machines differ, and then one rank of a machine.
        let cases = [(2..4, [sum(1024), sum(2048)]), (3..4, [sum(1024), sum(2048)]), (1..2, [false, true].map(exchange))];
        placed("aabb").run(|me| {
            let queue = queue(backend, me);
            for (odd, steps) in cases {
                let mut comm = join_through(&patient(), &queue, me).unwrap();
                run(&mut comm, me, 2, Data::Integers, &[sum(LEN), sum(0)]);
                let is_odd = odd.contains(&me.rank);
                let mut script = RankScript::across(2, &comm, &[steps[usize::from(is_odd)]]);
                me.barrier();
                assert_error!(script.call(&mut comm), Error::Mismatch { peer, .. } if odd.contains(peer) != is_odd);
                assert_error!(queue.synchronize(), Error::Mismatch { .. });
                drop(comm);
                assert!(script.is_poisoned());
            }
        });
    }
}
