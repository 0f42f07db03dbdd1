//! Sends and receives that differ, or that nobody answers.

use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::any;
use rankfold::{Buffer, Communicator, Error};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::exchange::Pattern;
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::Staller;
use rankfold_tests::on_both;
use rankfold_tests::property::check;
use rankfold_tests::reference::numbers::NumberType;
use rankfold_tests::script;

use crate::collectives::send_recv::{Message, enqueue, random_traffic};

/// A mismatch must not need it.
const LONG: Duration = Duration::from_secs(60);

fn difference(comm: &Communicator) -> (usize, &'static str) {
    match comm.queue().synchronize() {
        Err(Error::Mismatch { peer, difference: Some(difference), .. }) => (peer, difference),
        other => panic!("rank {} got {other:?}", comm.rank()),
    }
}

/// One receive has another length than its send, and a barrier follows the messages.
fn run_with_a_difference(backend: Backend, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (mut ranks, mut messages) = random_traffic(backend, LONG, rng);
    let Some(odd) = (rng.usize(..12)..24).find(|&at| messages[at].sender != messages[at].receiver)
    else {
        return;
    };
    let (len, receiver) = (messages[odd].bytes.len(), messages[odd].receiver);
    let lens = [len + 1, 2 * len + 50_000, if len > 0 { len / 9 } else { 7 }];
    messages[odd].output = Guarded::at(ranks[receiver].queue(), lens[rng.usize(..3)], 0);
    // A graph has all its calls enqueued before any fails.
    let capture = |comm: &mut Communicator| {
        let each = [1, 5, 24][rng.usize(..3)];
        comm.queue()
            .clone()
            .capture(|| enqueue(comm, &mut messages, each).and_then(|()| comm.barrier()))
            .unwrap()
    };
    Vec::from_iter(ranks.iter_mut().map(capture)).iter().for_each(|graph| graph.replay().unwrap());
    ranks.iter().for_each(|comm| _ = difference(comm));
    Communicator::reset_all(&mut ranks).unwrap();
    for (at, message) in messages.iter().enumerate() {
        if !message.output.read().iter().all(|&byte| byte == u8::MAX) {
            assert!(at < odd || message.receiver != receiver, "message {at} has no poison");
            message.check();
        }
    }
    script::run(
        &mut ranks,
        &[Pattern::Ring.step(NumberType::U8, 5000), Pattern::Uneven.step(NumberType::I32, 40)],
        seed,
    );
}

on_both! {
    fn every_message_is_right_or_poisoned_and_every_rank_learns_of_a_difference(backend) {
        check(backend.sized(60, 20), any::<u64>(), |seed| run_with_a_difference(backend, seed));
    }

    fn the_receiver_names_what_differs_and_the_sender_learns_of_it_at_a_later_call(backend) {
        let mut ranks = builder().timeout(LONG).for_devices(&backend.devices(2)).unwrap();
        let (mut sent, mut output) = (ranks[0].queue().zeros::<u32>(8).unwrap(), ranks[1].queue().zeros::<i32>(8).unwrap());
        let input = ranks[1].queue().zeros::<u32>(1).unwrap();
        let mut words = ranks[1].queue().zeros::<u32>(8).unwrap();
        for named in ["the element type", "the length", "the kind of call"] {
            ranks[0].send(&sent, 1).unwrap();
            ranks[0].queue().synchronize().unwrap();
            match named {
                "the element type" => ranks[1].recv(&mut output, 0),
                "the length" => ranks[1].recv(words.slice_mut(..7).unwrap(), 0),
                _ => ranks[1].all_to_all_uneven(&input, &[0..0, 0..0], &mut words, &[0..8, 8..8]),
            }
            .unwrap();
            assert_eq!(difference(&ranks[1]), (0, named));
            ranks[0].recv(&mut sent, 1).unwrap();
            assert_eq!(difference(&ranks[0]).0, 1);
            Communicator::reset_all(&mut ranks).unwrap();
        }
        assert_eq!(output.to_vec().unwrap(), [-1; 8]);
    }

    /// Rank 3 waits for rank 2, which waits for the one whose receive differs.
    fn a_pipelines_last_stage_names_the_one_that_failed(backend) {
        let (mut ranks, rng) = (builder().timeout(LONG).for_devices(&backend.devices(4)).unwrap(), &mut Rng::with_seed(0));
        let mut messages = [(0, 1), (1, 2), (2, 3)].map(|pair| Message::new(&ranks, pair, 50, rng));
        messages[0].output = Guarded::at(ranks[1].queue(), 51, 0);
        let capture = |comm: &mut Communicator| comm.queue().clone().capture(|| enqueue(comm, &mut messages, 1)).unwrap();
        Vec::from_iter(ranks.iter_mut().map(capture)).iter().for_each(|graph| graph.replay().unwrap());
        assert_eq!(difference(&ranks[3]), (1, "a send and its receive"));
    }

    fn an_uneven_all_to_all_whose_counts_differ_gives_no_rank_a_wrong_part(backend) {
        let mut ranks = builder().timeout(LONG).for_devices(&backend.devices(3)).unwrap();
        let mut buffers = Vec::from_iter(ranks.iter().map(|comm| [comm.rank() as u8, 9].map(|value| comm.queue().upload(&[value; 4]).unwrap())));
        let capture = |(comm, [input, output]): (&mut Communicator, &mut [Buffer<u8>; 2])| {
            let received = [0..1, 1..2, 2..if comm.rank() == 0 { 4 } else { 3 }];
            let queue = comm.queue().clone();
            queue.capture(|| comm.all_to_all_uneven::<u8>(&*input, &[0..1, 1..2, 2..3], output, &received).and_then(|()| comm.barrier())).unwrap()
        };
        Vec::from_iter(ranks.iter_mut().zip(&mut buffers).map(capture)).iter().for_each(|graph| graph.replay().unwrap());
        assert_eq!(difference(&ranks[0]), (2, "the length"));
        ranks[1..].iter().for_each(|comm| _ = difference(comm));
        Communicator::reset_all(&mut ranks).unwrap();
        assert_eq!(buffers[0][1].to_vec().unwrap(), [255; 4]);
        assert!([vec![0, 1, 2, 9], vec![255, 255, 255, 9]].contains(&buffers[1][1].to_vec().unwrap()));
    }

    fn a_receive_has_a_deadline_of_its_own(backend) {
        let (short, long) = (Duration::from_millis(20), Duration::from_millis(400));
        let mut ranks = builder().timeout(short).point_to_point_timeout(long).for_devices(&backend.devices(2)).unwrap();
        let mut messages = [Message::new(&ranks, (0, 1), 50, &mut Rng::with_seed(0))];
        Staller::new(ranks[0].queue()).stall(4 * short);
        ranks.iter_mut().for_each(|comm| enqueue(comm, &mut messages, 1).unwrap());
        messages[0].check();

        enqueue(&mut ranks[1], &mut messages, 1).unwrap();
        let outcome = ranks[1].queue().synchronize();
        assert!(matches!(outcome, Err(Error::Timeout { rank: 1, peer: 0, timeout, .. }) if timeout == long), "{outcome:?}");
        Communicator::reset_all(&mut ranks).unwrap();
        assert!(messages[0].output.is_poisoned(0..50));
    }

    fn an_abort_ends_a_send_that_nobody_receives(backend) {
        let mut ranks = builder().timeout(LONG).for_devices(&backend.devices(2)).unwrap();
        let input = ranks[0].queue().zeros::<u8>(2 << 20).unwrap();
        ranks[0].send(&input, 1).unwrap();
        ranks[0].abort_handle().abort();
        assert!(matches!(ranks[0].queue().synchronize(), Err(Error::Aborted { .. })));
    }
}
