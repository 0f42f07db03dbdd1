use std::rc::Rc;

use super::*;
use crate::raw::DataType::U32;
use crate::{Emulator, Id, Op};

fn queues() -> Vec<Queue> {
    Emulator::builder()
        .gpus(2)
        .build()
        .devices()
        .iter()
        .map(|device| Queue::new(device).unwrap())
        .collect()
}

#[test]
fn one_thread_joins_two_ranks_and_makes_their_calls_in_one_group() {
    let (queues, id) = (queues(), Id::new().unwrap());
    let buffers =
        [0, 1].map(|rank| queues[rank].upload(&[1 + rank as u32, 10 + rank as u32, 0]).unwrap());
    start(None);
    let ranks = [0, 1].map(|number| {
        let (queue, at) = (queues[number].clone(), buffers[number].address());
        let rank =
            SharedRank::join(move || Communicator::builder().join(&queue, number, 2, &id)).unwrap();
        start(None);
        // SAFETY: the buffer outlives the waits below.
        unsafe {
            rank.message(On::Queue(&queues[number]), Message::recv(at + 8, 1, U32, 1 - number))
                .unwrap();
            rank.message(On::Queue(&queues[number]), Message::send(at + 4, 1, U32, 1 - number))
                .unwrap();
            rank.call(On::Queue(&queues[number]), move |comm| {
                raw::all_reduce(comm, at, at, 1, U32, Op::Sum)
            })
            .unwrap();
        }
        end(None).unwrap();
        rank
    });
    assert!(ranks[0].joined().is_err(), "only the outermost end joins");
    end(None).unwrap();
    assert_eq!(buffers.map(|buffer| buffer.to_vec().unwrap()), [[3, 10, 11], [3, 11, 10]]);
    assert!(end(None).unwrap_err().to_string().contains("outside any group"));
}

#[test]
fn no_rank_gets_far_ahead_and_a_failure_ends_only_its_own_calls() {
    let (queues, made) = (queues(), Rc::new(RefCell::new([0usize; 2])));
    let ranks = Communicator::builder().for_queues(&queues).unwrap();
    start(None);
    for (comm, queue) in ranks.into_iter().zip(&queues) {
        let rank = SharedRank::new(comm, Origin::WithSiblings);
        for call in 0..1100 {
            let made = Rc::clone(&made);
            let count = move |comm: &mut Communicator| {
                let made = &mut *made.borrow_mut();
                assert_eq!(made[comm.rank()], call);
                assert!(made[0] <= made[1] + CALLS_AHEAD);
                made[comm.rank()] += 1;
                if (comm.rank(), call) == (0, 1000) {
                    comm.rank.check_rank("root", 2)
                } else {
                    Ok(())
                }
            };
            rank.call(On::Queue(queue), count).unwrap();
        }
    }
    assert!(end(None).unwrap_err().to_string().contains("`root` is 2"));
    assert_eq!(*made.borrow(), [1001, 1100]);
}

#[test]
fn a_join_that_fails_is_the_error_of_the_end_and_of_every_call() {
    let (queue, id) = (queues().remove(0), Id::from_bytes([0; 128]));
    start(None);
    let theirs = queue.clone();
    let rank = SharedRank::join(move || Communicator::builder().join(&theirs, 0, 2, &id)).unwrap();
    assert!(matches!(end(None), Err(Error::BadId { .. })));
    assert!(matches!(
        rank.call(On::Queue(&queue), Communicator::barrier),
        Err(Error::BadId { .. })
    ));
}

/// Their buffers are borrowed no longer than that.
#[test]
fn a_ranks_own_group_sends_at_its_end_while_another_ranks_is_open() {
    let queues = queues();
    let ranks = Communicator::builder().for_queues(&queues).unwrap();
    let ranks =
        Vec::from_iter(ranks.into_iter().map(|comm| SharedRank::new(comm, Origin::WithSiblings)));
    let mut buffers = [0, 1].map(|rank| queues[rank].upload(&[7 * rank as u32]).unwrap());
    ranks.iter().for_each(|rank| start(Some(rank)));
    // SAFETY: the buffers outlive the waits below.
    unsafe {
        ranks[0]
            .message(On::Queue(&queues[0]), Message::recv(buffers[0].address(), 1, U32, 1))
            .unwrap();
        ranks[1]
            .message(On::Queue(&queues[1]), Message::send(buffers[1].address(), 1, U32, 0))
            .unwrap();
    }
    end(Some(&ranks[1])).unwrap();
    buffers[1].write(&[9]).unwrap();
    assert_eq!(buffers[0].to_vec().unwrap(), [0]);
    end(Some(&ranks[0])).unwrap();
    assert_eq!(buffers[0].to_vec().unwrap(), [7]);
}
