//! Every collective, on even and on uneven machines.

use rankfold::{Algorithm, Codec, Communicator, Error, Op, Queue};
use rankfold_tests::backend::Backend;
use rankfold_tests::children::Child;
use rankfold_tests::data::Type;
use rankfold_tests::exchange::{Exchange, Pattern, Residence};
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::rank_script::{Data, RankScript};
use rankfold_tests::reference::numbers::NumberType;
use rankfold_tests::script::{Collective, Step};

use super::rig::{LEN, check, join, placed, run, sum};
use crate::bootstrap::processes::rig::{assert_error, join_through, patient, queue};

const GATHER: Collective = Collective::AllGather { element_bytes: 4 };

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

/// NCCL combines the results of that many `machines`.
fn every_collective(comm: &mut Communicator, backend: Backend, me: &Child, machines: usize) {
    assert_eq!((comm.rank(), comm.world_size()), (me.rank, me.world));
    let (scatter, last) = (|len| Step::of(Collective::ReduceScatter, len), me.world - 1);
    let norm = |form| Norm::new(256, form).of(Step::new(Type::Bf16, 3, Method::SUM));

    run(comm, me, machines, Data::Integers, &reductions(0));
    run(comm, me, machines, Data::Random, &reductions(2));
    let copies = [
        Step::of(GATHER, LEN).varied(1),
        in_place(Step { dtype: Type::F16, ..Step::of(GATHER, LEN) }),
        broadcast(0, LEN),
        broadcast(1, LEN).varied(3),
        broadcast(last, LEN).varied(1),
        in_place(broadcast(me.world / 2, LEN)),
        Step::of(Collective::Barrier, 0),
    ];
    run(comm, me, machines, Data::Random, &copies);
    let kinds = |len| [sum(len), scatter(len), Step::of(GATHER, len), broadcast(last, len)];
    run(comm, me, machines, Data::Integers, &[kinds(0), kinds(1)].concat());
    let options = [
        in_place(sum(1024)),
        Step::new(Type::F32, LEN, Algorithm::Ring),
        Step::new(Type::F32, 5000, Codec::Q8),
        in_place(Step::new(Type::Bf16, 5000, Codec::Q4)),
        norm(Form::Fused),
        in_place(norm(Form::Split)),
    ];
    run(comm, me, machines, Data::Random, &options);
    // The scratch of 4 MiB holds a chunk for each machine, so a part of over 2 MiB takes two.
    let large = [in_place(scatter((1 << 19) + LEN)), sum((1 << 18) + 1)];
    run(comm, me, machines, Data::Integers, &large[..backend.sized(usize::from(me.world == 2), 2)]);

    let steps = [&kinds(LEN)[..], &[norm(Form::Fused)]].concat();
    let mut script = RankScript::across(machines, comm, &steps);
    let graph = comm.queue().clone().capture(|| script.enqueue(comm)).unwrap();
    for seed in 0..2 {
        script.refresh(Data::Random, 2 + seed);
        graph.replay().unwrap();
        comm.queue().synchronize().unwrap();
        check(&script, &steps, me);
    }
    run(comm, me, machines, Data::Integers, &[sum(LEN)]);
    assert_error!(comm.reset(), Error::Invalid { .. });
}

/// The calls that NCCL makes whole. Its own order changes the bits of floats, so it gets integers.
fn every_exchange(comm: &mut Communicator, backend: Backend, me: &Child) {
    let numbers = &NumberType::ALL[..backend.sized(9, 6)];
    let patterns = |root| Pattern::even(root).into_iter().chain([Pattern::Uneven, Pattern::Ring]);
    let mut steps = Vec::new();
    for (turn, pattern) in (0..3).flat_map(|round| patterns((round + 1) % me.world)).enumerate() {
        let step = pattern
            .step(numbers[turn % numbers.len()], [LEN, 1, 0][turn / 8])
            .varied(turn + turn / 8);
        steps.push(Step { method: OPS[turn % OPS.len()].into(), ..step });
    }
    steps.extend([0, 2].map(|turn| Pattern::AllToAll.step(NumberType::U8, LEN).varied(turn)));
    for (pattern, factor) in patterns(1).zip([Residence::Host, Residence::Device, Residence::Host])
    {
        let exchange = Exchange { pattern, number: NumberType::I32, factor: Some(factor) };
        steps.push(Step::of(Collective::Exchange(exchange), LEN));
    }
    // The scratch holds 4 MiB of one in place, and a message's checksums 240 KiB at a time.
    if backend.is_gpu() || me.world == 2 {
        steps.push(in_place(Pattern::AllToAll.step(NumberType::U64, (1 << 19) / me.world + 3)));
        steps.push(Pattern::Ring.step(NumberType::U8, 300_001));
    }
    run(comm, me, 1, Data::Random, &steps);

    let steps = Vec::from_iter(patterns(0).map(|pattern| pattern.step(NumberType::U32, 70)));
    let mut script = RankScript::new(comm, &steps);
    let graph = comm.queue().clone().capture(|| script.enqueue(comm)).unwrap();
    for seed in 0..2 {
        script.refresh(Data::Random, seed);
        graph.replay().unwrap();
        check(&script, &steps, me);
    }
}

on_both! {
    fn two_ranks_on_each_machine(backend) {
        placed("aabb").run(|me| {
            let comm = &mut join_through(&patient(), &queue(backend, me), me).unwrap();
            every_collective(comm, backend, me, 2);
            every_exchange(comm, backend, me);
        });
    }

    fn one_rank_on_each_machine(backend) {
        placed("ab").run(|me| {
            let comm = &mut join(&patient(), backend, me).unwrap();
            every_collective(comm, backend, me, 2);
            every_exchange(comm, backend, me);
        });
    }

    fn uneven_and_scattered_ranks(backend) {
        placed("aba").run(|me| {
            let comm = &mut join(&patient(), backend, me).unwrap();
            every_collective(comm, backend, me, 3);
            every_exchange(comm, backend, me);
        });
    }

    /// Nothing but the communicator orders the second call behind the first.
    fn calls_keep_their_order_across_queues(backend) {
        placed("aabb").run(|me| {
            let comm = &mut join(&patient(), backend, me).unwrap();
            let queues = [comm.queue().clone(), Queue::new(comm.queue().device()).unwrap()];
            let steps = [sum(LEN), Pattern::Ring.step(NumberType::U8, LEN)];
            let mut scripts = queues.each_ref().map(|queue| {
                comm.set_queue(queue).unwrap();
                RankScript::across(2, comm, &steps)
            });
            scripts[1].refresh(Data::Random, 7);
            for (queue, script) in queues.iter().zip(&mut scripts) {
                comm.set_queue(queue).unwrap();
                script.enqueue(comm).unwrap();
            }
            scripts.iter().rev().for_each(|script| check(script, &steps, me));
        });
    }
}
