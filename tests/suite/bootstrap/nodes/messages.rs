//! Sends and receives between machines.

use std::thread;
use std::time::Duration;

use rankfold::{Buffer, Communicator, Error, ErrorKind};
use rankfold_tests::backend::Backend;
use rankfold_tests::on_both;

use super::rig::{join, placed};
use crate::bootstrap::processes::rig::{assert_error, patient};

/// More than a socket or NCCL buffers.
const LARGE: usize = 1 << 17;

fn numbered(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

fn assert_poisoned(comm: Communicator, received: &Buffer<u32>) {
    drop(comm);
    assert!(received.to_vec().unwrap().iter().all(|&value| value == u32::MAX));
}

on_both! {
    fn a_group_meets_a_peer_that_receives_and_then_replies(backend) {
        placed("ab").run(|me| {
            let comm = &mut join(&patient(), backend, me).unwrap();
            let (queue, len) = (comm.queue().clone(), backend.sized(LARGE, 64 * LARGE));
            let (own, mut other) = (queue.upload(&numbered(me.rank as u32, len)).unwrap(), queue.zeros::<u32>(len).unwrap());
            // NCCL connects a pair in its first calls, which must be alike for that.
            comm.group().send(&own, 1 - me.rank).recv(&mut other, 1 - me.rank).end().unwrap();
            other.write(&vec![0; len]).unwrap();
            if me.rank == 0 {
                comm.group().send(&own, 1).recv(&mut other, 1).end().unwrap();
            } else {
                comm.recv(&mut other, 0).unwrap();
                comm.send(&own, 0).unwrap();
            }
            assert!(other.to_vec().unwrap() == numbered(1 - me.rank as u32, len));
        });
    }

    fn a_group_may_wait_for_its_own_message_to_go_round_a_ring(backend) {
        placed("abc").run(|me| {
            let comm = &mut join(&patient(), backend, me).unwrap();
            let mut values = comm.queue().zeros::<u32>(9).unwrap();
            let own = comm.queue().upload(&numbered(1 + me.rank as u32, 9)).unwrap();
            // NCCL connects each pair in its first calls, which must not wait for each other.
            comm.group().send(&own, (me.rank + 1) % 3).recv(&mut values, (me.rank + 2) % 3).end().unwrap();
            if me.rank == 0 {
                comm.group().send(&own, 1).recv(&mut values, 2).end().unwrap();
            } else {
                comm.recv(&mut values, me.rank - 1).unwrap();
                comm.send(&values, (me.rank + 1) % 3).unwrap();
            }
            assert_eq!(values.to_vec().unwrap(), numbered(1, 9));
            me.barrier();
        });
    }

    fn a_first_receive_from_a_peer_that_stays_away_ends_at_its_deadline(backend) {
        placed("ab").run(|me| {
            let comm = &mut join(&patient().point_to_point_timeout(Duration::from_secs(1)), backend, me).unwrap();
            if me.rank == 1 {
                let mut values = comm.queue().zeros::<u32>(9).unwrap();
                let outcome = comm.recv(&mut values, 0).and_then(|()| comm.queue().synchronize());
                assert!(assert_error!(outcome, Error::OtherMachine { rank: 1, .. }).contains("within 1s"));
            }
            me.barrier();
        });
    }

    fn two_ranks_exchange_many_messages_while_the_others_wait_in_a_collective(backend) {
        placed("aabb").run(|me| {
            let comm = &mut join(&patient(), backend, me).unwrap();
            let queue = comm.queue().clone();
            let messages = Vec::from_iter((0..19).map(|number| numbered(100 * number, number as usize)));
            if me.rank == 1 {
                let sent = Vec::from_iter(messages.iter().map(|values| queue.upload(values).unwrap()));
                sent.iter().fold(comm.group(), |group, message| group.send(message, 2)).end().unwrap();
            } else if me.rank == 2 {
                for values in &messages {
                    let mut received = queue.zeros::<u32>(values.len()).unwrap();
                    comm.recv(&mut received, 1).unwrap();
                    assert_eq!(&received.to_vec().unwrap(), values);
                }
            }
            let mut ranks = queue.upload(&[me.rank as i64]).unwrap();
            comm.all_reduce_in_place(&mut ranks, rankfold::Op::Sum).unwrap();
            assert_eq!(ranks.to_vec().unwrap(), [6]);
        });
    }

    fn a_receive_that_differs_from_its_send_is_a_mismatch(backend) {
        placed("ab").run(|me| {
            // Longer, shorter, empty, and of another type.
            for (len, is_float) in [(99, false), (101, false), (0, false), (100, true)] {
                let mut comm = join(&patient(), backend, me).unwrap();
                let queue = comm.queue().clone();
                // NCCL waits in the first calls of a pair until both have come.
                let mut values = queue.zeros::<u32>(100).unwrap();
                if me.rank == 0 { comm.send(&values, 1) } else { comm.recv(&mut values, 0) }.unwrap();
                if me.rank == 0 {
                    match is_float {
                        true => comm.send(&queue.zeros::<f32>(len).unwrap(), 1).unwrap(),
                        false => comm.send(&queue.zeros::<u32>(len).unwrap(), 1).unwrap(),
                    }
                    assert!(queue.synchronize().err().is_none_or(|error| error.kind() == ErrorKind::Peer));
                } else {
                    // NCCL may find a longer message first, even before the receive is enqueued.
                    let outcome = comm.recv(&mut values, 0).and_then(|()| queue.synchronize());
                    let is_allowed = |error: &Error| {
                        matches!(error, Error::Mismatch { rank: 1, peer: 0, .. })
                            || (backend.is_gpu() && len > 100 && error.kind() == ErrorKind::Peer)
                    };
                    assert_error!(outcome, error if is_allowed(error));
                    assert_error!(queue.synchronize(), error if is_allowed(error));
                    assert_poisoned(comm, &values);
                }
                me.barrier();
            }
        });
    }

    fn a_receive_has_a_deadline_of_its_own(backend) {
        const SHORT: Duration = Duration::from_secs(1);
        placed("ab").run(|me| {
            let builder = patient().timeout(SHORT).point_to_point_timeout(4 * SHORT);
            let mut comm = join(&builder, backend, me).unwrap();
            let (queue, sent) = (comm.queue().clone(), numbered(1, 9));
            if me.rank == 0 {
                thread::sleep(2 * SHORT);
                comm.send(&queue.upload(&sent).unwrap(), 1).unwrap();
                queue.synchronize().unwrap();
            } else {
                let mut received = queue.zeros::<u32>(9).unwrap();
                comm.recv(&mut received, 0).unwrap();
                assert_eq!(received.to_vec().unwrap(), sent);
                comm.recv(&mut received, 0).unwrap();
                let text = assert_error!(queue.synchronize(), Error::OtherMachine { rank: 1, .. });
                assert!(text.contains("within 4s"), "{text}");
                assert_poisoned(comm, &received);
            }
            me.barrier();
        });
    }
}

/// Its envelope and its first bytes have left by then, and the emulated network sends zeros for the rest.
#[test]
fn a_send_that_is_broken_off_is_no_data_for_a_late_receiver() {
    placed("ab").run(|me| {
        let builder = patient().point_to_point_timeout(Duration::from_secs(if me.rank == 0 {
            2
        } else {
            60
        }));
        let mut comm = join(&builder, Backend::EMULATOR, me).unwrap();
        let (mut values, mut first) = (
            comm.queue().upload(&numbered(1, LARGE)).unwrap(),
            comm.queue().zeros::<u8>(1).unwrap(),
        );
        if me.rank == 0 { comm.send(&first, 1) } else { comm.recv(&mut first, 0) }.unwrap();
        comm.queue().synchronize().unwrap();
        if me.rank == 0 {
            comm.send(&values, 1).unwrap();
            assert_error!(comm.queue().synchronize(), Error::OtherMachine { .. });
            me.barrier();
        } else {
            me.barrier();
            comm.recv(&mut values, 0).unwrap();
            let text = assert_error!(comm.queue().synchronize(), Error::OtherMachine { .. });
            assert!(text.contains("rank 0 has given up"), "{text}");
            assert_poisoned(comm, &values);
        }
        me.barrier();
    });
}
