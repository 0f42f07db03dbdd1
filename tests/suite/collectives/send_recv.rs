//! What sends and receives give, alone and in groups.

use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::any;
use rankfold::{Communicator, Link, Result, Schedule};
use rankfold_tests::backend::{Backend, builder, smallest_workspace};
use rankfold_tests::data::{Type, any_bits};
use rankfold_tests::exchange::Pattern;
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::Staller;
use rankfold_tests::method::Method;
use rankfold_tests::on_both;
use rankfold_tests::property::check;
use rankfold_tests::reference::assert_same_bytes;
use rankfold_tests::reference::numbers::NumberType;
use rankfold_tests::script::{self, Script, Step};

/// One message, with its buffers on both ranks.
pub struct Message {
    pub sender: usize,
    pub receiver: usize,
    pub bytes: Vec<u8>,
    pub input: Guarded<u8>,
    pub output: Guarded<u8>,
}

impl Message {
    pub fn new(
        ranks: &[Communicator],
        (sender, receiver): (usize, usize),
        len: usize,
        rng: &mut Rng,
    ) -> Self {
        let mut buffer = |rank: usize| {
            Guarded::at(ranks[rank].queue(), len, if rng.bool() { 0 } else { rng.usize(..16) })
        };
        let mut message = Self {
            sender,
            receiver,
            bytes: vec![0; len],
            input: buffer(sender),
            output: buffer(receiver),
        };
        message.refresh(rng);
        message
    }

    fn refresh(&mut self, rng: &mut Rng) {
        self.bytes = any_bits(rng, self.bytes.len());
        self.input.write(&self.bytes);
    }

    pub fn check(&self) {
        assert_same_bytes(
            &self.output.read(),
            &self.bytes,
            &format!("from {} to {}", self.sender, self.receiver),
        );
    }
}

/// Makes one rank's side of the messages, as one group for each `each` of them.
pub fn enqueue(comm: &mut Communicator, messages: &mut [Message], each: usize) -> Result<()> {
    let rank = comm.rank();
    messages.chunks_mut(each).try_for_each(|messages| {
        let mut group = comm.group();
        for Message { sender, receiver, input, output, .. } in messages {
            if *sender == rank {
                group = group.send(input.view(), *receiver);
            }
            if *receiver == rank {
                group = group.recv(output.view_mut(), *sender);
            }
        }
        group.end()
    })
}

/// A group with random settings, and random messages among its ranks.
pub fn random_traffic(
    backend: Backend,
    timeout: Duration,
    rng: &mut Rng,
) -> (Vec<Communicator>, Vec<Message>) {
    let world = rng.usize(2..=5);
    let schedule =
        [Schedule::Random, Schedule::ReversedBlocks, Schedule::Starve(rng.usize(..world))]
            [rng.usize(..3)];
    let workspace = [smallest_workspace(world), 2 << 20, 16 << 20][rng.usize(..3)];
    let settings = builder()
        .timeout(timeout)
        .workspace_bytes(workspace)
        .link([Link::Peer, Link::Peer, Link::Host][rng.usize(..3)]);
    let settings = settings.max_blocks([usize::MAX, 1, 3][rng.usize(..3)]);
    let ranks = settings
        .for_devices(&backend.scheduled(rng.u64(..1 << 32), schedule).devices(world))
        .unwrap();
    let message = |_| {
        let bound = [0, 40, 40, 3000, 20_000, backend.sized(120_000, 3_000_000)][rng.usize(..6)];
        let (pair, len) = ((rng.usize(..world.min(3)), rng.usize(..world)), rng.usize(..=bound));
        Message::new(&ranks, pair, len, rng)
    };
    let messages = (0..24).map(message).collect();
    (ranks, messages)
}

on_both! {
    /// Each rank groups them in its own way, which is safe because all keep one order.
    fn any_messages_arrive_in_order_however_they_are_grouped(backend) {
        check(backend.sized(60, 30), any::<u64>(), |seed| {
            let rng = &mut Rng::with_seed(seed);
            let (mut ranks, mut messages) = random_traffic(backend, Duration::from_secs(20), rng);
            for _ in 0..2 {
                messages.iter_mut().for_each(|message| message.refresh(rng));
                ranks.iter_mut().for_each(|comm| enqueue(comm, &mut messages, [1, 5, 24][rng.usize(..3)]).unwrap());
                messages.iter().for_each(Message::check);
            }
        });
    }

    fn a_ring_of_sends_beyond_the_workspace_does_not_wait_for_itself(backend) {
        for world in [1, 2, 3] {
            let mut ranks = builder().workspace_bytes(256 << 10).max_blocks(1).for_devices(&backend.devices(world)).unwrap();
            script::run(&mut ranks, &[Pattern::Ring.step(NumberType::U64, 3 * (256 << 10) / 8)], 0);
        }
    }

    /// Rank 0's receive is sent only once its second send has arrived.
    fn a_later_message_of_a_group_does_not_wait_for_an_earlier_one_of_another_peer(backend) {
        let (mut ranks, rng) = (builder().workspace_bytes(256 << 10).max_blocks(1).for_devices(&backend.devices(3)).unwrap(), &mut Rng::with_seed(0));
        let mut messages = [(0, 1), (0, 1), (1, 2), (2, 0)].map(|pair| Message::new(&ranks, pair, 100_000, rng));
        ranks[1..].iter_mut().for_each(|comm| enqueue(comm, &mut messages, 1).unwrap());
        messages.rotate_right(1);
        enqueue(&mut ranks[0], &mut messages, 4).unwrap();
        messages.iter().for_each(Message::check);
    }

    fn a_pairs_messages_leave_the_collectives_of_all_in_step(backend) {
        let (mut ranks, rng) = (backend.group(4), &mut Rng::with_seed(0));
        let mut messages = Vec::from_iter((0..7).map(|turn| Message::new(&ranks, (turn % 2, 1 - turn % 2), 900 * turn, rng)));
        let mut sums = Script::new(&ranks, &Method::EXACT.map(|method| Step::new(Type::F32, 500, method)), 0);
        let mut calls = |comm: &mut Communicator, messages: &mut [Message]| enqueue(comm, messages, 1).map(|()| sums.enqueue(comm));
        ranks.iter_mut().for_each(|comm| calls(comm, &mut messages).unwrap());
        let graphs = Vec::from_iter(ranks.iter_mut().map(|comm| comm.queue().clone().capture(|| calls(comm, &mut messages)).unwrap()));
        for _ in 0..3 {
            sums.check();
            messages.iter().for_each(Message::check);
            sums.refresh();
            messages.iter_mut().for_each(|message| message.refresh(rng));
            graphs.iter().for_each(|graph| graph.replay().unwrap());
        }
        sums.check();
    }

    fn a_fast_sender_does_not_overrun_a_slow_receiver(backend) {
        let mut ranks = backend.scheduled(0, Schedule::Starve(1)).group(2);
        let values = Vec::from_iter(0..1000u32);
        let (input, mut output) = (ranks[0].queue().upload(&values).unwrap(), ranks[1].queue().zeros::<u32>(1000).unwrap());
        Staller::new(ranks[1].queue()).stall(Duration::from_millis(5));
        for first in (0..1000).step_by(100) {
            (first..first + 100).for_each(|i| ranks[0].send(input.slice(i..=i).unwrap(), 1).unwrap());
            (first..first + 100).for_each(|i| ranks[1].recv(output.slice_mut(i..=i).unwrap(), 0).unwrap());
        }
        assert_eq!(output.to_vec().unwrap(), values);
    }

    fn a_group_holds_1920_messages_and_refuses_one_more(backend) {
        let mut ranks = backend.group(2);
        let values = Vec::from_iter(0..1920u32);
        let (input, mut output) = (ranks[0].queue().upload(&values).unwrap(), ranks[1].queue().zeros::<u32>(1920).unwrap());
        let mut sends = |count: usize| (0..count).fold(ranks[0].group(), |group, i| group.send(input.slice(i % 1920..=i % 1920).unwrap(), 1)).end();
        assert!(sends(1921).unwrap_err().to_string().contains("at most 1920"));
        sends(1920).unwrap();
        let (mut group, mut rest) = (ranks[1].group(), output.slice_mut(..).unwrap());
        while !rest.is_empty() {
            let (first, others) = rest.split_at(1).unwrap();
            (group, rest) = (group.recv(first, 0), others);
        }
        group.end().unwrap();
        assert_eq!(output.to_vec().unwrap(), values);
    }

    fn the_most_ranks_exchange_uneven_parts(backend) {
        let world = backend.max_world();
        let mut ranks = builder().workspace_bytes(smallest_workspace(world)).for_devices(&backend.devices(world)).unwrap();
        script::run(&mut ranks, &[Pattern::Uneven.step(NumberType::U8, 3)], 0);
    }

    fn a_wrong_peer_or_a_lone_send_to_oneself_is_named_before_any_launch(backend) {
        let mut ranks = backend.group(2);
        let (input, mut output) = (ranks[0].queue().zeros::<u32>(4).unwrap(), ranks[0].queue().upload(&[9.0f32; 4]).unwrap());
        let refusals = [
            (ranks[0].send(&input, 2), "`peer` is 2"),
            (ranks[0].send(&input, 0), "1 sends and 0 receives"),
            (ranks[0].group().send(&input, 0).recv(&mut output, 0).end(), "must be 4 × u32"),
            (ranks[1].recv(&mut output, 0), "`output`"),
        ];
        for (outcome, named) in refusals {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
        assert_eq!(output.to_vec().unwrap(), [9.0; 4]);
    }
}
