//! Setting multicast up, and doing without it.

use rankfold::{Algorithm, Communicator, Emulator, EmulatorBuilder, Link};
use rankfold_tests::backend::{builder, signature_bytes, smallest_workspace};
use rankfold_tests::children::Children;
use rankfold_tests::on_both;
use rankfold_tests::script::{self, reduce_once};

use super::links::every_kind_of_call;
use super::processes::rig::{self, join, patient};
use crate::failures::timeouts::assert_healthy;

fn machine(gpus: usize) -> EmulatorBuilder {
    Emulator::builder().gpus(gpus).resident_threads(512)
}

#[track_caller]
fn assert_fell_back(ranks: &mut [Communicator], expected: &str) {
    for comm in &*ranks {
        assert_eq!((comm.has_multicast(), comm.link()), (false, Link::Peer));
        let cause = comm.fallback_cause().unwrap().to_string();
        assert!(cause.contains(expected), "{cause:?} does not say {expected:?}");
    }
    assert_healthy(ranks);
}

#[test]
fn it_is_off_unless_asked_for_and_then_replaces_the_stores_to_each_peer() {
    let emulator = machine(4).build();
    // The emulator counts no other access to memory that was exported.
    let ways = [(builder(), 12 * 4096 + signature_bytes(4)), (builder().multicast(true), 4 * 4096)];
    for (asked, (settings, bytes)) in [false, true].into_iter().zip(ways) {
        let mut ranks = settings.for_devices(emulator.devices()).unwrap();
        assert!(ranks.iter().all(|comm| comm.has_multicast() == asked));
        assert!(ranks.iter().all(|comm| comm.fallback_cause().is_none()));
        let before = emulator.peer_bytes();
        let sums = reduce_once(&mut ranks, &vec![vec![1.0f32; 1024]; 4], Algorithm::OneShot);
        assert_eq!(sums, [[4.0; 1024]; 4]);
        assert_eq!(emulator.peer_bytes() - before, bytes);
    }
}

#[test]
fn every_kind_of_call_works_and_a_reset_keeps_it() {
    for world in [2, 3, 8] {
        let settings = builder().multicast(true).workspace_bytes(smallest_workspace(world));
        let mut ranks = settings.for_devices(machine(world).build().devices()).unwrap();
        Communicator::reset_all(&mut ranks).unwrap();
        assert!(ranks.iter().all(Communicator::has_multicast));
        script::run(&mut ranks, &every_kind_of_call(2051), 1);
    }
}

#[test]
fn a_driver_call_that_fails_on_one_gpu_leaves_all_ranks_with_peer_stores() {
    let calls = [
        (0, "cuMulticastCreate"),
        (1, "cuMulticastAddDevice"),
        (2, "cuMulticastBindMem"),
        (1, "cuMemMap"),
    ];
    for (gpu, call) in calls {
        let emulator = machine(3).fail_multicast(gpu, call).build();
        assert_fell_back(
            &mut builder().multicast(true).for_devices(emulator.devices()).unwrap(),
            call,
        );
    }
}

#[test]
fn gpus_without_it_say_so() {
    for machine in [machine(2).clusters(false), machine(2).pcie(true)] {
        let mut ranks = builder().multicast(true).for_devices(machine.build().devices()).unwrap();
        assert_fell_back(&mut ranks, "has none");
    }
}

#[test]
fn without_peer_access_it_falls_back_to_host_memory() {
    let emulator = machine(2).peer_access(false).build();
    let mut ranks = builder().multicast(true).for_devices(emulator.devices()).unwrap();
    assert!(ranks.iter().all(|comm| !comm.has_multicast() && comm.link() == Link::Host));
    assert_healthy(&mut ranks);
}

#[test]
fn processes_set_it_up_together_or_fall_back_together() {
    Children::new(3).run(|me| {
        for failing in [None, Some("cuMulticastAddDevice"), Some("cuMulticastBindMem")] {
            let own = failing.filter(|_| me.rank == 1);
            let machine = own.map_or(machine(1), |call| machine(1).fail_multicast(0, call));
            let queue = rankfold::Queue::new(&machine.build().devices()[0]).unwrap();
            let mut comm = join(&patient().multicast(true), &queue, me).unwrap();
            assert_eq!((comm.has_multicast(), comm.link()), (failing.is_none(), Link::Peer));
            let cause = comm.fallback_cause().map(ToString::to_string).unwrap_or_default();
            assert!(cause.contains(failing.unwrap_or("")), "{cause:?}");
            rig::assert_healthy(&mut comm, me);
        }
    });
}

on_both! {
    fn ranks_that_share_a_gpu_do_without(backend) {
        let mut ranks = builder().multicast(true).for_devices(&vec![backend.device(); 2]).unwrap();
        assert_fell_back(&mut ranks, "share a GPU");
    }
}
