//! Groups over memory that the caller has mapped, with and without multicast.

use std::convert::Infallible;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use rankfold::{
    Algorithm, Buffer, Communicator, CommunicatorBuilder, Device, Emulator, Error, Graph, Link,
    Mapping, Op, Queue,
};
use rankfold_tests::backend::{builder, signature_bytes};
use rankfold_tests::data::Type;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::property::{any_steps, check, schedules};
use rankfold_tests::script::{self, ALGORITHMS, Collective, Step, reduce_once};
use rankfold_tests::table::{GATHER_WAYS, Table};

use crate::collectives::gather_scatter::assert_barrier_holds_back;
use crate::collectives::registered::assert_buffers_are_ordinary;
use crate::failures::bad_input::{assert_refused, assert_usable};

const BYTES: usize = 256 << 10;

/// Zeros, which would pass for data if set-up did not clear them in time.
fn workspaces(devices: &[Device]) -> (Vec<Buffer<u8>>, Mapping) {
    let buffers: Vec<_> =
        devices.iter().map(|d| Queue::new(d).unwrap().zeros(BYTES).unwrap()).collect();
    let mapping = Mapping::new(&buffers.iter().map(Buffer::address).collect::<Vec<_>>(), BYTES);
    (buffers, mapping)
}

/// Sets up each rank on a thread. Rank 0 dawdles after each barrier.
fn join(buffers: &[Buffer<u8>], mapping: &Mapping, timeout: Duration) -> Vec<Communicator> {
    try_join(buffers, |_| mapping.clone(), timeout).unwrap()
}

fn try_join(
    buffers: &[Buffer<u8>],
    mapping: impl Fn(usize) -> Mapping + Sync,
    timeout: Duration,
) -> rankfold::Result<Vec<Communicator>> {
    join_each(buffers, mapping, |_| builder().timeout(timeout)).into_iter().collect()
}

fn join_each(
    buffers: &[Buffer<u8>],
    mapping: impl Fn(usize) -> Mapping + Sync,
    settings: impl Fn(usize) -> CommunicatorBuilder + Sync,
) -> Vec<rankfold::Result<Communicator>> {
    let barrier = Arc::new(Barrier::new(buffers.len()));
    let rank = |rank: usize| {
        let barrier = Arc::clone(&barrier);
        let barrier = move || {
            barrier.wait();
            thread::sleep(Duration::from_millis(if rank == 0 { 3 } else { 0 }));
            Ok::<_, Infallible>(())
        };
        // SAFETY: each test keeps the buffers, untouched, until its ranks are idle and dropped.
        unsafe { settings(rank).for_mapping(buffers[rank].queue(), rank, &mapping(rank), barrier) }
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..buffers.len()).map(|number| scope.spawn(move || rank(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

on_both! {
    fn a_mapped_group_sums_times_out_and_resets(backend) {
        let (buffers, mapping) = workspaces(&vec![backend.device(); 4]);
        let mut ranks = join(&buffers, &mapping.ranks_per_gpu(4), Duration::from_millis(300));
        let steps = ALGORITHMS.map(|algorithm| {
            [Step::new(Type::F32, 40_000, algorithm), Norm::new(576, Form::Fused).of(Step::new(Type::Bf16, 9, algorithm))]
        });
        script::run(&mut ranks, steps.as_flattened(), 1);

        let mut lonely = ranks[2].queue().zeros::<f32>(8).unwrap();
        ranks[2].all_reduce_in_place(&mut lonely, Op::Sum).unwrap();
        assert!(matches!(lonely.to_vec(), Err(Error::Timeout { rank: 2, peer: 0 | 1 | 3, .. })));
        assert_refused(Communicator::reset_all(&mut ranks), "of one group");
        thread::scope(|scope| ranks.iter_mut().for_each(|comm| drop(scope.spawn(|| comm.reset().unwrap()))));
        script::run(&mut ranks, steps.as_flattened(), 2);
    }

    /// It would write into a workspace that had just been cleared.
    fn a_replay_during_a_reset_is_refused(backend) {
        let (buffers, mapping) = workspaces(&[backend.device()]);
        let (queue, graph) = (buffers[0].queue(), Arc::new(Mutex::new(None::<Graph>)));
        let held = Arc::downgrade(&graph);
        let replay = move || held.upgrade().unwrap().lock().unwrap().as_ref().map_or(Ok(()), Graph::replay);
        // SAFETY: the buffer outlives the rank, which is idle at the end.
        let mut comm = unsafe { builder().for_mapping(queue, 0, &mapping, replay) }.unwrap();
        *graph.lock().unwrap() = Some(queue.capture(|| comm.barrier()).unwrap());
        assert_refused(comm.reset(), "during a reset");
        graph.lock().unwrap().take().unwrap().replay().unwrap();
        queue.synchronize().unwrap();
    }

    fn a_registered_buffer_is_an_ordinary_one(backend) {
        let (buffers, mapping) = workspaces(&vec![backend.device(); 2]);
        assert_buffers_are_ordinary(&mut join(&buffers, &mapping.ranks_per_gpu(2), Duration::from_secs(20)));
    }

    fn tables_that_differ_fail_set_up_on_every_rank(backend) {
        let (buffers, mapping) = workspaces(&vec![backend.device(); 3]);
        let join = |tables: [&Table; 3]| {
            join_each(&buffers, |_| mapping.clone().ranks_per_gpu(3), |rank| builder().tuning(tables[rank].tuning()))
        };
        let usual = Table::gathering("channels");
        // One would gather the tables' checksums in another way, and one differs by a byte in a
        // size.
        let [near, far] = [4096, 4097].map(|from| Table { norm: vec![(0, "one-shot"), (from, "raw")], ..usual.clone() });
        for (tables, peers) in [([&usual, &Table::default(), &usual], [1, 0, 1]), ([&near, &near, &far], [2, 2, 0])] {
            for (own, outcome) in join(tables).into_iter().enumerate() {
                let Err(Error::TuningsDiffer { rank, peer, .. }) = outcome else { panic!("{outcome:?}") };
                assert_eq!((rank, peer), (own, peers[own]));
            }
        }
        let mut ranks: Vec<_> = join([&usual; 3]).into_iter().map(Result::unwrap).collect();
        script::run(&mut ranks, &[Step::of(Collective::AllGather { element_bytes: 4 }, 100)], 1);
    }

    fn a_bad_mapping_or_a_failed_barrier_is_named(backend) {
        let (buffers, good) = workspaces(&vec![backend.device(); 2]);
        let [a, b] = [0, 1].map(|rank| buffers[rank].address());
        for (rank, mapping, cause) in [
            (2, good.clone(), "`rank` is 2"),
            (0, Mapping::new(&[], BYTES), "1 to 64 ranks"),
            (0, Mapping::new(&[a, b], 1000), "`workspace_bytes` is 1000"),
            (0, Mapping::new(&[a, b + 8], BYTES), "aligned to 16 bytes"),
            (0, Mapping::new(&[a, a + 16], BYTES), "262144 bytes apart"),
            (0, Mapping::new(&[16, b], BYTES), "in device memory"),
            (0, good.clone().multicast(0), "not 0"),
            (0, good.clone().ranks_per_gpu(3), "`ranks_per_gpu` is 3"),
            (0, good.clone(), "barrier failed: the peer has gone"),
        ] {
            // SAFETY: set-up ends before it touches the memory.
            let outcome = unsafe { builder().for_mapping(buffers[0].queue(), rank, &mapping, || Err("the peer has gone")) };
            assert_refused(outcome, cause);
        }
        // SAFETY: as above.
        let outcome = unsafe { builder().link(Link::Host).for_mapping(buffers[0].queue(), 0, &good, || Err("unused")) };
        assert_refused(outcome, "`link` is host");
        assert_usable(&mut join(&buffers, &good.ranks_per_gpu(2), Duration::from_secs(20)));
    }
}

fn multicast_group(emulator: &Emulator) -> (Vec<Buffer<u8>>, Vec<Communicator>) {
    let (buffers, mapping) = workspaces(emulator.devices());
    let mapping = mapping.multicast(emulator.map_multicast(&buffers).unwrap());
    let ranks = join(&buffers, &mapping, Duration::from_secs(20));
    (buffers, ranks)
}

#[test]
fn any_sequence_of_calls_is_right_over_multicast() {
    let case = prop_oneof![Just(2), Just(4), Just(8), 1..=7usize].prop_flat_map(|world| {
        (Just(world), schedules(world), any_steps(world, 100_000 / world.max(2).pow(2), BYTES))
    });
    check(50, case, |(world, (seed, schedule), steps)| {
        let emulator = Emulator::builder()
            .gpus(world)
            .resident_threads(512)
            .seed(seed)
            .schedule(schedule)
            .build();
        let (_buffers, mut ranks) = multicast_group(&emulator);
        script::run(&mut ranks, &steps, seed);
    });
}

#[test]
fn one_multicast_store_replaces_those_to_each_peer() {
    let emulator = Emulator::builder().gpus(4).resident_threads(256).build();
    let (_buffers, mut ranks) = multicast_group(&emulator);
    // Without multicast, these would be 12 and 6 times the message.
    for (algorithm, messages) in [(Algorithm::OneShot, 4), (Algorithm::TwoShot, 3 + 1)] {
        let before = emulator.peer_bytes();
        assert_eq!(
            reduce_once(&mut ranks, &vec![vec![1.0f32; 1024]; 4], algorithm),
            [[4.0; 1024]; 4]
        );
        assert_eq!(emulator.peer_bytes() - before, messages * 4096 + signature_bytes(4));
    }
}

#[test]
fn all_gather_and_barrier_work_over_multicast() {
    for (world, way) in [1, 3, 4].into_iter().flat_map(|world| GATHER_WAYS.map(|way| (world, way)))
    {
        let emulator = Emulator::builder().gpus(world).resident_threads(256).build();
        let (buffers, mapping) = workspaces(emulator.devices());
        let mapping = mapping.multicast(emulator.map_multicast(&buffers).unwrap());
        let settings = |_| builder().tuning(Table::gathering(way).tuning());
        let ranks = join_each(&buffers, |_| mapping.clone(), settings);
        let mut ranks: Vec<_> = ranks.into_iter().map(Result::unwrap).collect();
        let gather = |element_bytes, len| Step::of(Collective::AllGather { element_bytes }, len);
        let barrier = Step { late: Some(0), ..Step::of(Collective::Barrier, 0) };
        let steps =
            [gather(1, 1), barrier, gather(3, 5001).varied(3), gather(16, 9).varied(2), barrier];
        script::replay(&mut ranks, &steps, 2);
        assert_barrier_holds_back(&mut ranks, world - 1);

        if (world, way) == (4, "mailbox") {
            let zeros = |comm: &Communicator| comm.queue().zeros::<u32>(4 * 1024).unwrap();
            let (mut parts, before) =
                (Vec::from_iter(ranks.iter().map(zeros)), emulator.peer_bytes());
            ranks
                .iter_mut()
                .zip(&mut parts)
                .for_each(|(comm, all)| comm.all_gather_in_place(all).unwrap());
            ranks.iter().for_each(|comm| comm.queue().synchronize().unwrap());
            // Each rank stores its part once.
            assert_eq!(emulator.peer_bytes() - before, 4 * 4096 + signature_bytes(4));
        }
    }
}

#[test]
fn multicast_is_refused_before_sm_90() {
    let emulator = Emulator::builder().clusters(false).build();
    let (buffers, mapping) = workspaces(emulator.devices());
    let mapping = mapping.multicast(emulator.map_multicast(&buffers).unwrap());
    // SAFETY: set-up ends before it touches the memory.
    let outcome =
        unsafe { builder().for_mapping(buffers[0].queue(), 0, &mapping, || Err("unused")) };
    assert_refused(outcome, "sm_90 or newer");
}

#[test]
fn a_mapping_with_two_peers_swapped_is_noticed_despite_multicast() {
    let emulator = Emulator::builder().gpus(3).resident_threads(256).build();
    let (buffers, _) = workspaces(emulator.devices());
    let multicast = emulator.map_multicast(&buffers).unwrap();
    let mapping = |rank| {
        let order = if rank == 0 { [0, 2, 1] } else { [0, 1, 2] };
        Mapping::new(&order.map(|peer| buffers[peer].address()), BYTES).multicast(multicast)
    };
    assert_refused(
        try_join(&buffers, mapping, Duration::from_secs(1)),
        "a trial exchange from rank 1",
    );
}
