//! Two machines' worth of processes on one GPU, with real NCCL between them over loopback.

use std::thread;
use std::time::{Duration, Instant};

use rankfold::{Algorithm, Codec, Communicator, Error, Op};
use rankfold_tests::backend::{Backend, claim_gpus};
use rankfold_tests::children::{Child, Children};
use rankfold_tests::data::Type;
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::rank_script::{Data, RankScript};
use rankfold_tests::script::{Collective, Step};

use crate::bootstrap::processes::rig::{
    assert_error, call_until_killed, join_through, patient, queue,
};

const MACHINES: usize = 2;
const GATHER: Collective = Collective::AllGather { element_bytes: 4 };

/// Whole packs for each rank of a machine, and a rest.
const LEN: usize = 1003;

/// Runs `body` on `each` ranks of each machine.
fn on_two_machines(each: usize, body: impl FnOnce(&Child)) {
    let _alone = claim_gpus();
    over_loopback(MACHINES * each)
        .env("RANKFOLD_HOSTID", |rank| format!("machine{}", rank / each))
        .run(body);
}

/// Processes for NCCL, which takes two ranks on one GPU only if it believes them to be on different
/// hosts.
pub fn over_loopback(world: usize) -> Children {
    Children::new(world)
        .env("NCCL_HOSTID", |rank| format!("rank{rank}"))
        .env("NCCL_SOCKET_IFNAME", |_| "lo")
        .env("NCCL_IB_DISABLE", |_| "1")
        .env("NCCL_RAS_ENABLE", |_| "0")
        .env("NCCL_NET_PLUGIN", |_| "none")
        .env("NCCL_DEBUG", |_| "WARN")
}

fn sum(len: usize) -> Step {
    Step::new(Type::F32, len, Method::SUM)
}

fn broadcast(root: usize, len: usize) -> Step {
    Step::of(Collective::Broadcast { element_bytes: 4, root }, len)
}

fn in_place(step: Step) -> Step {
    Step { in_place: true, ..step }
}

/// Every operator, in turn in each type, aligned or not, and in place or not.
fn reductions(first_turn: usize) -> Vec<Step> {
    let both = |op: Op| [Collective::AllReduce, Collective::ReduceScatter].map(|kind| (kind, op));
    let step = |(number, (collective, op)): (usize, _)| {
        let turn = first_turn + number + number / 2;
        Step { collective, ..Step::new(Type::ALL[(first_turn + number) % 3], LEN, op) }.varied(turn)
    };
    OPS.into_iter().flat_map(both).enumerate().map(step).collect()
}

/// Checks this rank's results, and that all ranks have the same bits wherever they should.
fn check(script: &RankScript, steps: &[Step], me: &Child) {
    let all = me.all_gather(bytemuck::cast_slice(&script.check()));
    for ((step, own), first) in steps.iter().zip(all[me.rank].chunks(4)).zip(all[0].chunks(4)) {
        let is_scattered = matches!(step.collective, Collective::ReduceScatter);
        assert!(is_scattered || own == first, "ranks 0 and {} differ in {step:?}", me.rank);
    }
}

fn run(comm: &mut Communicator, me: &Child, what: &str, data: Data, steps: &[Step]) {
    let (mut script, start) = (RankScript::across(MACHINES, comm, steps), Instant::now());
    println!("{what}");
    script.refresh(data, 1);
    me.barrier();
    script.call(comm).unwrap();
    check(&script, steps, me);
    println!("  took {:?}", start.elapsed());
}

fn every_collective(me: &Child) {
    let comm = &mut join_through(&patient(), &queue(Backend::Gpu, me), me).unwrap();
    assert_eq!((comm.rank(), comm.world_size()), (me.rank, me.world));
    let (scatter, last) = (|len| Step::of(Collective::ReduceScatter, len), me.world - 1);
    let norm = |form| Norm::new(256, form).of(Step::new(Type::Bf16, 3, Method::SUM));

    run(comm, me, "operators on integers", Data::Integers, &reductions(0));
    run(comm, me, "operators on random data", Data::Random, &reductions(2));
    let copies = [
        Step::of(GATHER, LEN).varied(1),
        in_place(Step { dtype: Type::F16, ..Step::of(GATHER, LEN) }),
        broadcast(0, LEN),
        broadcast(1, LEN).varied(3),
        broadcast(last, LEN).varied(1),
        in_place(broadcast(me.world / 2, LEN)),
        Step::of(Collective::Barrier, 0),
    ];
    run(comm, me, "copies", Data::Random, &copies);
    let kinds = |len| [sum(len), scatter(len), Step::of(GATHER, len), broadcast(last, len)];
    run(comm, me, "lengths 0 and 1", Data::Integers, &[kinds(0), kinds(1)].concat());
    let options = [
        in_place(sum(1024)),
        Step::new(Type::F32, LEN, Algorithm::Ring),
        Step::new(Type::F32, 5000, Codec::Q8),
        in_place(Step::new(Type::Bf16, 5000, Codec::Q4)),
        norm(Form::Fused),
        in_place(norm(Form::Split)),
    ];
    run(comm, me, "algorithms, codecs and norms", Data::Random, &options);
    // The scratch of 4 MiB holds a chunk for each machine, so a part of over 2 MiB takes two.
    let large = [in_place(scatter((1 << 19) + LEN)), sum((1 << 18) + 1)];
    run(comm, me, "beyond the scratch", Data::Integers, &large);

    println!("a graph");
    let steps = [&kinds(LEN)[..], &[norm(Form::Fused)]].concat();
    let mut script = RankScript::across(MACHINES, comm, &steps);
    let graph = comm.queue().clone().capture(|| script.enqueue(comm)).unwrap();
    for seed in 0..2 {
        script.refresh(Data::Random, 2 + seed);
        graph.replay().unwrap();
        comm.queue().synchronize().unwrap();
        check(&script, &steps, me);
    }
    run(comm, me, "a call after the replays", Data::Integers, &[sum(LEN)]);
    assert_error!(comm.reset(), Error::Invalid { .. });
    println!("dropping");
}

#[test]
fn two_ranks_on_each_machine_make_every_collective_gpu() {
    on_two_machines(2, every_collective);
}

#[test]
fn one_rank_on_each_machine_makes_every_collective_gpu() {
    on_two_machines(1, every_collective);
}

#[test]
fn a_killed_rank_gives_every_other_an_error_gpu() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    on_two_machines(2, |me| {
        let queue = queue(Backend::Gpu, me);
        let mut comm = join_through(&patient().timeout(TIMEOUT), &queue, me).unwrap();
        let mut script = RankScript::across(MACHINES, &comm, &[sum(LEN)]);
        let (error, took) = call_until_killed(&mut comm, &mut script, me, 3);
        println!("after {took:?}: {error}");
        assert!(error.kind() == rankfold::ErrorKind::Peer && took < 5 * TIMEOUT);
        assert!(me.rank != 2 || matches!(error, Error::RankLost { rank: 3, .. }), "{error}");
        assert_eq!(comm.barrier().unwrap_err().to_string(), error.to_string());
        drop(comm);
        println!("dropped");
        queue.synchronize().unwrap();
    });
}

#[test]
fn an_abort_ends_a_wait_for_another_machine_gpu() {
    const TIMEOUT: Duration = Duration::from_secs(30);
    on_two_machines(1, |me| {
        let queue = queue(Backend::Gpu, me);
        let mut comm = join_through(&patient().timeout(TIMEOUT), &queue, me).unwrap();
        run(&mut comm, me, "a call of both", Data::Integers, &[sum(LEN)]);
        if me.rank == 0 {
            let mut script = RankScript::across(MACHINES, &comm, &[sum(LEN)]);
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
        println!("dropping");
        drop(comm);
        queue.synchronize().unwrap();
    });
}

#[test]
fn a_blocking_nccl_is_refused_on_every_rank_gpu() {
    let _alone = claim_gpus();
    Children::new(MACHINES)
        .env("RANKFOLD_HOSTID", |rank| format!("machine{rank}"))
        .env("NCCL_COMM_BLOCKING", |rank| rank.to_string())
        .run(|me| {
            let outcome = join_through(&patient(), &queue(Backend::Gpu, me), me);
            let text =
                assert_error!(outcome, Error::Invalid { .. } | Error::PeerFailed { peer: 1, .. });
            assert!(text.contains("`NCCL_COMM_BLOCKING` is 1"), "{text}");
        });
}

#[test]
fn a_missing_library_and_a_mismatch_between_machines_reach_every_rank_gpu() {
    on_two_machines(2, |me| {
        let (queue, builder) = (queue(Backend::Gpu, me), patient());
        let missing = builder.clone().nccl_library("/nonexistent");
        let text = assert_error!(join_through(&missing, &queue, me), Error::NoNccl { .. });
        assert!(text.contains("libnccl2") && text.contains("/nonexistent"), "{text}");
        let outcome = join_through(if me.rank == 3 { &missing } else { &builder }, &queue, me);
        let text = assert_error!(outcome, Error::NoNccl { .. } | Error::PeerFailed { peer: 3, .. });
        assert!(text.contains("libnccl2"), "{text}");

        // Whole machines differ, and then one rank of a machine.
        for odd in [2..4, 3..4] {
            let mut comm = join_through(&builder, &queue, me).unwrap();
            run(&mut comm, me, "calls that agree", Data::Integers, &[sum(LEN), broadcast(3, 0)]);
            let (is_odd, len) = (odd.contains(&me.rank), 1024 << u32::from(odd.contains(&me.rank)));
            let mut script = RankScript::across(MACHINES, &comm, &[sum(len)]);
            me.barrier();
            assert_error!(script.call(&mut comm), Error::Mismatch { peer, .. } if odd.contains(peer) != is_odd);
            assert_error!(queue.synchronize(), Error::Mismatch { .. });
            drop(comm);
            assert!(script.is_poisoned());
        }
    });
}
