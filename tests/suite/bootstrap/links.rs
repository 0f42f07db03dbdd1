//! The choice between peer and host memory, and everything over host memory.

use std::thread;
use std::time::Duration;

use rankfold::{Codec, Communicator, CommunicatorBuilder, Emulator, EmulatorBuilder, Error};
use rankfold::{Link, Op, Schedule, Wire};
use rankfold_tests::backend::{builder, smallest_workspace};
use rankfold_tests::data::Type;
use rankfold_tests::method::Method;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::reference::tiles::LOSSY;
use rankfold_tests::script::{self, ALGORITHMS, Script, Step};

use crate::failures::timeouts::{assert_healthy, blame, call};

fn over_host(world: usize) -> CommunicatorBuilder {
    builder().link(Link::Host).workspace_bytes(smallest_workspace(world))
}

#[track_caller]
fn assert_link(ranks: &[Communicator], link: Link) {
    ranks.iter().for_each(|comm| assert_eq!(comm.link(), link, "rank {}", comm.rank()));
}

/// Every algorithm, codec and form of the norm, on about `len` elements.
pub fn every_kind_of_call(len: usize) -> Vec<Step> {
    let mut steps = Method::EXACT.map(|method| Step::new(Type::F32, len, method)).to_vec();
    steps.extend(LOSSY.map(|codec| Step::new(Type::Bf16, len, codec)));
    steps.push(Step::new(Type::F32, len, Method { wire: Some(Wire::F16), ..Op::Average.into() }));
    steps.push(Step::new(Type::F16, len, Op::Max));
    let norm = |form, method: Method| {
        Norm::new(576, form).of(Step::new(Type::Bf16, len.div_ceil(576), method))
    };
    steps.extend(Method::EXACT.map(|method| norm(Form::Fused, method)));
    steps.extend([Method::SUM, Codec::Q8.into()].map(|method| norm(Form::Split, method)));
    steps
}

/// Three GPUs that cannot map each other's memory, that lose their stores there, or their loads.
fn unreachable_peers() -> [EmulatorBuilder; 3] {
    let machine = || Emulator::builder().gpus(3).resident_threads(512);
    [
        machine().peer_access(false),
        machine().lose_peer_stores(true),
        machine().lose_peer_loads(true),
    ]
}

on_both! {
    fn ranks_on_one_device_choose_peer_memory_unless_told_otherwise(backend) {
        let devices = vec![backend.device(); 2];
        assert_link(&builder().for_devices(&devices).unwrap(), Link::Peer);
        for link in [Link::Peer, Link::Host] {
            assert_link(&builder().link(link).for_devices(&devices).unwrap(), link);
        }
    }

    fn every_kind_of_call_works_over_host_memory(backend) {
        for world in [1, 2, 3, 4, 8] {
            let devices = backend.scheduled(world as u64, Schedule::Random).devices(world);
            let mut ranks = over_host(world).for_devices(&devices).unwrap();
            script::run(&mut ranks, &every_kind_of_call(backend.sized(2051, 9001)), 1);
        }
    }

    fn long_messages_and_graphs_work_over_host_memory(backend) {
        let devices = backend.scheduled(1, Schedule::Starve(1)).devices(2);
        let mut ranks = over_host(2).for_devices(&devices).unwrap();
        let mut steps = Method::EXACT.map(|method| Step { late: Some(0), ..Step::new(Type::F32, 70_001, method) }).to_vec();
        steps.extend(ALGORITHMS.map(|algorithm| Norm::new(2048, Form::Fused).of(Step::new(Type::F32, 11, algorithm))));
        let mut script = Script::new(&ranks, &steps, 2);
        let graphs: Vec<_> = ranks.iter_mut().map(|comm| Some(script.capture(comm))).collect();
        for _ in 0..backend.sized(2, 5) {
            script.repeat(&mut ranks, &graphs);
        }
    }

    fn an_absent_rank_is_named_and_either_reset_recovers(backend) {
        let mut ranks = over_host(3).timeout(Duration::from_millis(100)).for_devices(&backend.devices(3)).unwrap();
        for (turn, method) in Method::EXACT.into_iter().enumerate() {
            for (rank, outcome) in call(&mut ranks, &[5000; 2], method).iter().enumerate() {
                assert_eq!(blame(outcome), (rank, 2), "{method:?}");
            }
            if turn == 1 {
                thread::scope(|scope| ranks.iter_mut().for_each(|comm| drop(scope.spawn(|| comm.reset().unwrap()))));
            } else {
                Communicator::reset_all(&mut ranks).unwrap();
            }
            assert_link(&ranks, Link::Host);
            assert_healthy(&mut ranks);
        }
    }

    fn ranks_may_be_dropped_with_work_pending(backend) {
        let mut outputs = Vec::new();
        for mut comm in over_host(3).for_devices(&backend.devices(3)).unwrap() {
            let mut buffer = comm.queue().upload(&[2.0f32; 5000]).unwrap();
            comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
            comm.all_reduce_in_place(&mut buffer, Op::Sum.encoded(Codec::Q8)).unwrap();
            outputs.push(buffer);
        }
        outputs.iter().for_each(|output| assert_eq!(output.to_vec().unwrap(), [18.0; 5000]));
    }

    /// The driver frees pinned memory only once the whole GPU is idle, which it will not be here.
    fn a_group_may_be_dropped_while_another_waits(backend) {
        let devices = backend.devices(2);
        let settings = || over_host(2).timeout(Duration::from_secs(2));
        let [mut waiting, other] = [(); 2].map(|()| settings().for_devices(&devices).unwrap());
        let mut buffers: Vec<_> = waiting.iter().map(|c| c.queue().upload(&[1.0f32]).unwrap()).collect();
        waiting[0].all_reduce_in_place(&mut buffers[0], Op::Sum).unwrap();
        let queue = other[0].queue().clone();
        drop(other);
        queue.synchronize().unwrap();
        waiting[1].all_reduce_in_place(&mut buffers[1], Op::Sum).unwrap();
        assert_eq!(buffers[0].to_vec().unwrap(), [2.0]);
    }
}

#[test]
fn links_have_their_names() {
    assert_eq!([Link::Peer, Link::Host].map(|link| link.to_string()), ["peer", "host"]);
}

#[test]
fn devices_that_reach_each_other_choose_peer_memory() {
    let emulator = Emulator::builder().gpus(3).build();
    let ranks = builder().for_devices(emulator.devices()).unwrap();
    assert_link(&ranks, Link::Peer);
    assert!(ranks.iter().all(|comm| comm.fallback_cause().is_none()));
}

#[test]
fn every_kind_of_call_works_over_pcie() {
    for world in [2, 3, 4, 8] {
        let machine = Emulator::builder().gpus(world).pcie(true).resident_threads(1024);
        let emulator = machine.seed(world as u64).build();
        let settings = builder().workspace_bytes(smallest_workspace(world));
        let mut ranks = settings.for_devices(emulator.devices()).unwrap();
        assert_link(&ranks, Link::Peer);
        script::run(&mut ranks, &every_kind_of_call(60_000 / world), 5);
    }
}

#[test]
fn a_fallback_to_host_memory_keeps_its_cause() {
    let [no_access, lossy @ ..] = unreachable_peers().map(|machine| {
        let settings = builder().timeout(Duration::from_secs(1));
        let ranks = settings.for_devices(machine.build().devices()).unwrap();
        ranks[2].fallback_cause().cloned()
    });
    assert!(matches!(no_access, Some(Error::NoPeerAccess { .. })), "{no_access:?}");
    assert!(lossy.iter().all(|cause| matches!(cause, Some(Error::BrokenLink { .. }))), "{lossy:?}");
}

#[test]
fn devices_that_do_not_reach_each_other_work_over_host_memory() {
    for machine in unreachable_peers() {
        let emulator = machine.build();
        // The first and the last rank share a device, and could use its memory.
        let devices = [0, 1, 2, 0].map(|ordinal| emulator.devices()[ordinal].clone());
        for settings in [builder(), builder().link(Link::Host)] {
            let mut ranks = settings.timeout(Duration::from_secs(1)).for_devices(&devices).unwrap();
            assert_link(&ranks, Link::Host);
            script::run(&mut ranks, &every_kind_of_call(700), 3);
        }
    }
}

#[test]
fn peer_memory_that_is_forced_and_does_not_work_is_an_error() {
    let [no_access, lossy @ ..] = unreachable_peers().map(|machine| {
        let emulator = machine.build();
        let settings = || builder().timeout(Duration::from_secs(1));
        let outcome = settings().link(Link::Peer).for_devices(emulator.devices());
        assert_healthy(&mut settings().for_devices(emulator.devices()).unwrap());
        outcome
    });
    assert!(matches!(no_access, Err(Error::NoPeerAccess { .. })), "{no_access:?}");
    assert!(
        lossy.iter().all(|outcome| matches!(outcome, Err(Error::BrokenLink { .. }))),
        "{lossy:?}"
    );
}

/// Each pair of GPUs is said to have access, and the limit shows only once some of it is granted.
#[test]
fn a_group_with_more_peers_than_a_gpu_may_have_works_over_host_memory() {
    let emulator = Emulator::builder().gpus(3).resident_threads(512).max_peers(1).build();
    let (all, pair) = (emulator.devices(), &emulator.devices()[..2]);
    let mut earlier = builder().for_devices(pair).unwrap();
    assert_link(&earlier, Link::Peer);

    let outcome = builder().link(Link::Peer).for_devices(all);
    let Err(Error::NoPeerAccess { from, to, .. }) = outcome else { panic!("{outcome:?}") };
    assert_eq!([from, to], ["emulated GPU 0", "emulated GPU 2"]);

    let mut ranks = builder().for_devices(all).unwrap();
    assert_link(&ranks, Link::Host);
    script::run(&mut ranks, &every_kind_of_call(700), 4);
    // The refusal takes nothing from a group that has its access, or from a later one.
    assert_healthy(&mut earlier);
    assert_link(&builder().for_devices(pair).unwrap(), Link::Peer);
}

#[test]
fn a_group_that_fell_back_keeps_no_workspace_on_its_devices() {
    for machine in unreachable_peers() {
        let emulator = machine.memory_bytes(3 << 20).build();
        let settings = builder().timeout(Duration::from_secs(1)).workspace_bytes(2 << 20);
        for comm in settings.for_devices(emulator.devices()).unwrap() {
            comm.queue().synchronize().unwrap();
            assert!(comm.queue().zeros::<u8>(2 << 20).is_ok(), "rank {}", comm.rank());
        }
    }
}
