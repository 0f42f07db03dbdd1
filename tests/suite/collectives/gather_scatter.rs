//! What all-gather, reduce-scatter, broadcast and barrier give.

use std::time::Duration;

use rankfold::{Communicator, Link, Schedule, Steps, ViewMut, bf16};
use rankfold_tests::backend::{Backend, builder, smallest_workspace};
use rankfold_tests::copy_call::ELEMENT_BYTES;
use rankfold_tests::data::{Type, any_bits, awkward};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::Staller;
use rankfold_tests::method::OPS;
use rankfold_tests::on_both;
use rankfold_tests::reference::{assert_same, assert_same_bytes};
use rankfold_tests::script::{self, Collective, Step, reduce_once};
use rankfold_tests::table::{GATHER_WAYS, Table};

/// A group with the smallest workspace, whose table has one way for these collectives.
fn group(backend: Backend, world: usize, link: Link, way: &'static str) -> Vec<Communicator> {
    let devices = backend.scheduled(world as u64, Schedule::Random).devices(world);
    let settings = builder().link(link).workspace_bytes(smallest_workspace(world));
    settings.tuning(Table::gathering(way).tuning()).for_devices(&devices).unwrap()
}

fn worlds_and_ways() -> impl Iterator<Item = (usize, &'static str)> {
    [1, 2, 3, 4, 9].into_iter().flat_map(|world| GATHER_WAYS.map(|way| (world, way)))
}

fn gather(element_bytes: usize, len: usize) -> Step {
    Step::of(Collective::AllGather { element_bytes }, len)
}

fn broadcast(element_bytes: usize, len: usize, root: usize) -> Step {
    Step::of(Collective::Broadcast { element_bytes, root }, len)
}

/// Each size of element, with a short and a longer message, and a number that counts the cases.
fn elements_and_lens(world: usize) -> impl Iterator<Item = (usize, (usize, usize))> {
    let lens =
        move |i: usize| [[1, 3, 0, 5, 2, 7][(i + world) % 6], [256, 131, 67][(i + world) % 3]];
    let cases = ELEMENT_BYTES
        .into_iter()
        .enumerate()
        .flat_map(move |(i, bytes)| lens(i).map(|len| (bytes, len)));
    (world..).zip(cases)
}

/// Gathers each rank's bytes, and then broadcasts the last rank's, with the views at these offsets.
fn assert_copies(
    ranks: &mut [Communicator],
    parts: &[Vec<u8>],
    offsets: impl Fn(usize) -> [usize; 2],
) {
    let (len, root) = (parts[0].len(), ranks.len() - 1);
    let buffers = |comm: &Communicator| {
        let [from, to] = offsets(comm.rank());
        let mut input = Guarded::at(comm.queue(), len, from);
        input.write(&parts[comm.rank()]);
        (input, [parts.len() * len, len].map(|len| Guarded::at(comm.queue(), len, to)))
    };
    let mut buffers: Vec<_> = ranks.iter().map(buffers).collect();
    for (comm, (input, [all, one])) in ranks.iter_mut().zip(&mut buffers) {
        comm.all_gather(input.view(), all.view_mut()).unwrap();
        comm.broadcast((input.view(), one.view_mut()), root).unwrap();
    }
    for (rank, (_, [all, one])) in buffers.iter().enumerate() {
        let what = format!("{len} bytes at {:?}", offsets(rank));
        assert_same_bytes(&all.read(), &parts.concat(), &format!("all-gather of {what}"));
        assert_same_bytes(&one.read(), &parts[root], &format!("broadcast of {what}"));
    }
}

/// Rank `late` writes a word just before its barrier, and every rank reads that word just after its
/// own. Their GPUs must reach each other.
pub fn assert_barrier_holds_back(ranks: &mut [Communicator], late: usize) {
    let queue = ranks[late].queue().clone();
    let (source, word) = (queue.upload(&[7u32]).unwrap(), queue.upload(&[1u32]).unwrap());
    let staller = Staller::new(&queue);
    let reader = |comm: &Communicator| {
        (Steps::new(comm.queue()).unwrap(), comm.queue().zeros::<u32>(1).unwrap())
    };
    let mut readers: Vec<_> = ranks.iter().map(reader).collect();
    for rank in (0..ranks.len()).filter(|&rank| rank != late).chain([late]) {
        let (own, (steps, seen)) = (ranks[rank].queue().clone(), &mut readers[rank]);
        if rank == late {
            // SAFETY: both words are this queue's.
            unsafe {
                staller.stall_then_copy(
                    Duration::from_millis(2),
                    source.address(),
                    word.address(),
                    4,
                )
            };
        }
        ranks[rank].barrier().unwrap();
        // SAFETY: the word outlives the waits below, and the barrier orders its write before this.
        let remote = unsafe { ViewMut::from_remote_parts(&own, word.address(), 1).unwrap() };
        steps.place(seen, 0, &remote).unwrap();
    }
    let seen: Vec<_> = readers.iter().flat_map(|(_, seen)| seen.to_vec().unwrap()).collect();
    assert_eq!(seen, vec![7; ranks.len()], "with rank {late} late");
}

on_both! {
    fn all_gather_copies_any_element_in_any_world_every_way(backend) {
        for (world, way) in worlds_and_ways() {
            let steps = elements_and_lens(world)
                .map(|(turn, (bytes, len))| gather(bytes, len).varied(turn + turn / 4));
            script::run(&mut group(backend, world, Link::Peer, way), &steps.collect::<Vec<_>>(), 1);
        }
    }

    fn broadcast_copies_any_element_from_every_root(backend) {
        for (world, way) in worlds_and_ways() {
            let steps = elements_and_lens(world)
                .map(|(turn, (bytes, len))| broadcast(bytes, 3 * len, turn % world).varied(turn + turn / 4));
            script::run(&mut group(backend, world, Link::Peer, way), &steps.collect::<Vec<_>>(), 2);
        }
    }

    fn reduce_scatter_is_exact_for_every_operator_and_type(backend) {
        for (world, way) in worlds_and_ways() {
            let step = |turn: usize| {
                let len = [0, 1, 7, 8, 64, 131, 259][(turn + world) % 7];
                Step {
                    collective: Collective::ReduceScatter,
                    ..Step::new(Type::ALL[turn % 3], len, OPS[turn % 5]).varied(turn)
                }
            };
            script::run(
                &mut group(backend, world, Link::Peer, way),
                &(0..15).map(step).collect::<Vec<_>>(),
                3,
            );
        }
    }

    fn reduce_scatter_gives_the_bits_of_all_reduce(backend) {
        let (mut ranks, mut rng) = (backend.group(3), fastrand::Rng::with_seed(4));
        for op in OPS {
            let inputs = [(); 3].map(|()| awkward::<bf16>(&mut rng, 3 * 101));
            let whole = reduce_once(&mut ranks, &inputs, op).remove(0);
            let buffers = |comm: &Communicator| {
                (comm.queue().upload(&inputs[comm.rank()]).unwrap(), comm.queue().zeros(101).unwrap())
            };
            let mut buffers: Vec<_> = ranks.iter().map(buffers).collect();
            for (comm, (input, output)) in ranks.iter_mut().zip(&mut buffers) {
                comm.reduce_scatter(&*input, output, op).unwrap();
            }
            let parts: Vec<_> = buffers.iter().flat_map(|(_, output)| output.to_vec().unwrap()).collect();
            assert_same(&parts, &whole, &op.to_string());
        }
    }

    fn bytes_are_copied_from_and_to_any_offset(backend) {
        let mut rng = fastrand::Rng::with_seed(5);
        for way in GATHER_WAYS {
            let mut ranks = group(backend, 3, Link::Peer, way);
            for offset in 0..16 {
                let parts = [(); 3].map(|()| any_bits(&mut rng, 24 + 11 * offset));
                assert_copies(&mut ranks, &parts, |rank| {
                    [(offset + 4 * rank) % 16, (7 * offset + rank) % 16]
                });
            }
        }
    }

    fn the_sentinel_and_its_stand_in_are_copied_as_they_are(backend) {
        for (link, way) in
            [Link::Peer, Link::Host].into_iter().flat_map(|link| GATHER_WAYS.map(|way| (link, way)))
        {
            let words = [u32::MAX, u32::MAX >> 1, u32::MAX - 1, u32::MAX - 2, 0];
            for (world, len) in [(3, 257), (4, 256)] {
                let mut ranks = group(backend, world, link, way);
                for word in words {
                    assert_copies(&mut ranks, &vec![word.to_le_bytes().repeat(len); world], |_| [0, 0]);
                }
                let mut rng = fastrand::Rng::with_seed(9);
                let mut mixed = |_| (0..len).flat_map(|_| words[rng.usize(..5)].to_le_bytes()).collect();
                for offset in [0, 3] {
                    assert_copies(&mut ranks, &Vec::from_iter((0..world).map(&mut mixed)), |_| [0, offset]);
                }
            }
        }
    }

    fn messages_larger_than_the_workspace_work_on_both_links(backend) {
        for (world, link, way) in [
            (2, Link::Peer, "mailbox"),
            (3, Link::Peer, "channels"),
            (3, Link::Host, "mailbox"),
            (2, Link::Host, "channels"),
            (4, Link::Peer, "pull"),
            (3, Link::Host, "pull"),
        ] {
            let len = 70_001 / world;
            let steps =
                [gather(4, len), broadcast(3, 90_001, world - 1), Step::of(Collective::ReduceScatter, len)];
            let steps = steps.map(|step| Step { late: Some(0), ..step.varied(world) });
            script::run(&mut group(backend, world, link, way), &steps, 6);
        }
    }

    fn many_ranks_take_part_in_each(backend) {
        let world = backend.sized(64, 19);
        let table = Table { all_gather: vec![(0, "mailbox"), (16, "channels")], ..Table::default() };
        let devices = backend.scheduled(3, Schedule::Random).devices(world);
        let steps = [
            gather(3, 3),
            gather(3, 7).varied(3),
            Step::of(Collective::Barrier, 0),
            broadcast(2, 7, world / 3),
            broadcast(2, 1001, world / 2),
            Step::of(Collective::ReduceScatter, 3),
            Step::of(Collective::ReduceScatter, 5),
        ];
        script::run(&mut builder().tuning(table.tuning()).for_devices(&devices).unwrap(), &steps, 7);
    }

    /// A root needs nothing from its peers, so only back-pressure keeps it from overrunning one.
    fn a_root_does_not_run_away_from_a_late_rank(backend) {
        let devices = backend.scheduled(2, Schedule::Starve(2)).devices(3);
        let table = Table { all_gather: vec![(0, "mailbox"), (100, "channels")], ..Table::default() };
        let mut ranks = builder().workspace_bytes(256 << 10).tuning(table.tuning()).for_devices(&devices).unwrap();
        let step = |turn: usize| Step {
            late: turn.is_multiple_of(4).then_some(2),
            ..broadcast(4, [5, 3000][turn % 3 / 2], 0)
        };
        script::run(&mut ranks, &(0..12).map(step).collect::<Vec<_>>(), 8);
    }

    fn replays_give_fresh_results_on_both_links(backend) {
        for (link, way) in
            [Link::Peer, Link::Host].into_iter().flat_map(|link| GATHER_WAYS.map(|way| (link, way)))
        {
            let steps = [
                gather(2, 1001),
                Step { late: Some(1), ..Step::of(Collective::Barrier, 0) },
                broadcast(8, 300, 2).varied(2),
                Step::of(Collective::ReduceScatter, 203).varied(3),
                gather(1, 3).varied(3),
            ];
            script::replay(&mut group(backend, 3, link, way), &steps, 3);
        }
    }

    fn a_barrier_holds_back_later_work_until_the_last_rank_comes(backend) {
        for (world, link) in [(1, Link::Peer), (2, Link::Peer), (3, Link::Host), (9, Link::Peer)] {
            let settings = builder().link(link).workspace_bytes(smallest_workspace(world));
            let mut ranks = settings.for_devices(&vec![backend.device(); world]).unwrap();
            for late in [0, world - 1, world / 2] {
                assert_barrier_holds_back(&mut ranks, late);
            }
        }
    }
}
