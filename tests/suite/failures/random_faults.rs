//! Random calls with one random fault: every rank gets the right values or an error.

use std::time::Duration;

use fastrand::Rng;
use proptest::prelude::any;
use rankfold::{Algorithm, Codec, Communicator, Error, Link, Op, Queue, Schedule, Wire};
use rankfold_tests::backend::{Backend, builder, smallest_workspace};
use rankfold_tests::data::Type;
use rankfold_tests::exchange::{Exchange, Pattern, Residence};
use rankfold_tests::kernels::Staller;
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::property::check;
use rankfold_tests::rank_script::RankScript;
use rankfold_tests::reference::numbers::NumberType;
use rankfold_tests::script::{Collective, Registered, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Differs,
    Skips,
    Adds,
    IsLate,
    Aborts,
    /// It makes no more calls, and drops its communicator.
    Dies,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn any_method(rng: &mut Rng) -> Method {
    use Algorithm::*;
    match rng.u8(..8) {
        0 => pick(rng, &[Codec::Raw, Codec::Q8, Codec::Q4]).into(),
        _ => Method {
            op: pick(rng, &OPS),
            ..pick(rng, &[Auto, OneShot, TwoShot, Pull, Ring, Tree]).into()
        },
    }
}

fn any_step(rng: &mut Rng, world: usize, max_len: usize) -> Step {
    let bound = pick(rng, &[0, 40, max_len / 8, max_len]);
    let step =
        Step::new(pick(rng, &Type::ALL), rng.usize(..=bound), Method::SUM).varied(rng.usize(..64));
    let other = |collective| Step { collective, len: step.len / world, ..step };
    match rng.u8(..18) {
        0 => other(Collective::AllGather { element_bytes: 4 }),
        1 => other(Collective::Broadcast { element_bytes: 4, root: rng.usize(..world) }),
        2 => Step { method: pick(rng, &OPS).into(), ..other(Collective::ReduceScatter) },
        3 => Step::of(Collective::Barrier, 0),
        4..7 => {
            let norm = Norm::new(pick(rng, &[7, 64, 520]), pick(rng, &[Form::Fused, Form::Split]));
            let method = pick(rng, &[Algorithm::Auto, Algorithm::TwoShot, Algorithm::Pull]).into();
            norm.of(Step { len: step.len.div_ceil(520), method, ..step })
        }
        7 | 8 => Step { registered: Registered::Both, method: Algorithm::Pull.into(), ..step },
        12.. => {
            let root = rng.usize(..world);
            let (pattern, number) =
                (pick(rng, &Pattern::even(root)), pick(rng, &NumberType::ALL[..9]));
            let factor = Some(Residence::Device).filter(|_| pattern.reduces() && rng.bool());
            other(Collective::Exchange(Exchange { pattern, number, factor }))
        }
        _ => Step { method: any_method(rng), ..step },
    }
}

/// What two calls are sure to be told apart by.
fn key(step: &Step) -> impl PartialEq + use<> {
    let dtype = if let Collective::Exchange(_) = step.collective { 0 } else { step.dtype as u8 };
    (std::mem::discriminant(&step.collective), dtype, step.len)
}

/// The step with one argument changed.
fn altered(step: Step, rng: &mut Rng, world: usize) -> Step {
    let (method, is_reduce) = (step.method, matches!(step.collective, Collective::AllReduce));
    loop {
        return match (rng.u8(..8), step.collective) {
            (_, Collective::Barrier) => Step::new(Type::F32, rng.usize(..3), Method::SUM),
            (0, _) => {
                Step { len: if step.len > 0 && rng.bool() { 0 } else { step.len + 1 }, ..step }
            }
            (1 | 3.., Collective::Exchange(mut exchange)) => {
                match (rng.u8(..3), &mut exchange.pattern) {
                    (0, Pattern::Reduce(root) | Pattern::Gather(root) | Pattern::Scatter(root)) => {
                        *root = (*root + 1) % world
                    }
                    (1, pattern) if pattern.reduces() => {
                        exchange.factor = exchange.factor.xor(Some(Residence::Host))
                    }
                    _ => {
                        exchange.number =
                            NumberType::ALL[(exchange.number as usize + rng.usize(1..12)) % 12]
                    }
                }
                Step { collective: Collective::Exchange(exchange), ..step }
            }
            (1, _) => {
                Step { dtype: Type::ALL[(step.dtype as usize + rng.usize(1..3)) % 3], ..step }
            }
            (2, _) => Step::of(Collective::Barrier, 0),
            (3, Collective::AllReduce | Collective::ReduceScatter) => {
                let op = if method.op == Op::Sum { Op::Average } else { Op::Sum };
                Step { method: Method { op, ..method }, ..step }
            }
            (4, _) if is_reduce && method.codec.is_none() => {
                let algorithm = if method.algorithm == Algorithm::Ring {
                    Algorithm::Tree
                } else {
                    Algorithm::Ring
                };
                Step { method: Method { algorithm, ..method }, ..step }
            }
            (5, _) if is_reduce && step.dtype == Type::F32 && rng.bool() => {
                Step { method: Method { wire: Some(Wire::Bf16), ..Method::SUM }, ..step }
            }
            (5, _) if is_reduce => Step { method: Codec::Q6.into(), ..step },
            (6, Collective::Broadcast { element_bytes, root }) => Step {
                collective: Collective::Broadcast { element_bytes, root: (root + 1) % world },
                ..step
            },
            (7, Collective::Norm(norm)) => Norm { hidden: norm.hidden + 1, ..norm }.of(step),
            _ => continue,
        };
    }
}

fn run(backend: Backend, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (world, count) = (rng.usize(2..=backend.sized(4, 8)), rng.usize(1..=5));
    let mut steps: Vec<Step> = Vec::new();
    while steps.len() <= count {
        let step = any_step(&mut rng, world, backend.sized(2500, 60_000));
        if steps.iter().all(|earlier| key(earlier) != key(&step)) {
            steps.push(step);
        }
    }
    let (extra, odd, at) = (steps.pop().unwrap(), rng.usize(..world), rng.usize(..count));
    use Fault::*;
    let fault = pick(&mut rng, &[Differs, Differs, Differs, Skips, Adds, IsLate, Aborts, Dies]);
    let mut odd_steps = steps.clone();
    match fault {
        Differs => odd_steps[at] = altered(steps[at], &mut rng, world),
        Skips => drop(odd_steps.remove(at)),
        Adds => odd_steps.insert(at, extra),
        Aborts | Dies => odd_steps.truncate(at),
        IsLate => {}
    }
    println!(
        "{fault:?} on rank {odd} of {world} at call {at}: {steps:#?} and {:?}",
        odd_steps.get(at)
    );

    // A mismatch must not need the timeout.
    let is_mismatch = fault != IsLate && odd_steps.len() > at;
    let timeout = Duration::from_millis(if is_mismatch || fault == IsLate {
        60_000
    } else {
        backend.sized(2, 200)
    });
    let starved = Schedule::Starve(rng.usize(..world));
    let schedule = pick(&mut rng, &[Schedule::Random, Schedule::ReversedBlocks, starved]);
    let settings = builder().workspace_bytes(smallest_workspace(world)).timeout(timeout);
    let settings = settings.link(pick(&mut rng, &[Link::Peer, Link::Peer, Link::Host]));
    let mut ranks =
        settings.for_devices(&backend.scheduled(seed >> 32, schedule).devices(world)).unwrap();
    let queues: Vec<Queue> = ranks.iter().map(|comm| comm.queue().clone()).collect();
    let steps_of = |rank| if rank == odd { &odd_steps } else { &steps };
    let script = |comm: &Communicator| RankScript::new(comm, steps_of(comm.rank()));
    let (mut scripts, staller) =
        (Vec::from_iter(ranks.iter().map(script)), Staller::new(&queues[odd]));

    // The calls that each rank's communicator took. One that has failed may refuse the rest.
    let mut taken = Vec::new();
    for (comm, script) in ranks.iter_mut().zip(&mut scripts) {
        let mut is_taken = |&call: &usize| {
            if (fault, comm.rank(), call) == (IsLate, odd, at) {
                staller.stall(Duration::from_millis(2));
            }
            script.enqueue_call(comm, call).is_ok()
        };
        taken.push((0..steps_of(taken.len()).len()).take_while(&mut is_taken).count());
    }
    match fault {
        Aborts => ranks[odd].abort_handle().abort(),
        Dies => drop(ranks.remove(odd)),
        _ => {}
    }
    let outcomes: Vec<_> = queues.iter().map(Queue::synchronize).collect();
    drop(ranks);

    let agreed = if fault == IsLate { count } else { at };
    for (rank, (script, outcome)) in scripts.iter().zip(outcomes).enumerate() {
        match &outcome {
            Ok(()) => assert!(
                steps_of(rank).len() <= agreed && (fault, rank) != (Aborts, odd),
                "rank {rank}"
            ),
            Err(Error::Mismatch { .. }) => assert!(is_mismatch, "rank {rank}: {outcome:?}"),
            Err(Error::Aborted { .. }) => assert_eq!((fault, rank), (Aborts, odd)),
            Err(Error::Timeout { .. }) => {
                assert!(!is_mismatch && fault != IsLate, "rank {rank}: {outcome:?}")
            }
            Err(error) => panic!("rank {rank}: {error}"),
        }
        // Only an abort can end a call that all ranks have made.
        let is_cut_off = |&call: &usize| {
            fault == Aborts && script.call_has_output(call) && script.call_is_poisoned(call)
        };
        let right = (0..agreed).find(is_cut_off).unwrap_or(agreed);
        assert!(taken[rank] >= agreed, "rank {rank} refused a call before the fault");
        (0..right).for_each(|call| _ = script.check_call(call));
        (right..taken[rank])
            .for_each(|call| assert!(script.call_is_poisoned(call), "rank {rank}, call {call}"));
    }
}

on_both! {
    fn every_rank_gets_the_right_values_or_an_error(backend) {
        check(backend.sized(200, 80), any::<u64>(), |seed| run(backend, seed));
    }
}
