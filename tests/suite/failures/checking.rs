//! The mode in which ranks compare each call before they make it.

use rankfold::{Algorithm, Codec, Communicator, Error, Op};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::data::Type;
use rankfold_tests::method::Method;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::rank_script::RankScript;
use rankfold_tests::script::{self, Collective, Registered, Step};

use crate::bootstrap::processes::rig::assert_error;

const GATHER: Collective = Collective::AllGather { element_bytes: 4 };

fn group(backend: Backend, world: usize) -> Vec<Communicator> {
    builder()
        .checking(true)
        .workspace_bytes(512 << 10)
        .for_devices(&backend.devices(world))
        .unwrap()
}

fn sum(len: usize) -> Step {
    Step::new(Type::F32, len, Method::SUM)
}

fn by(method: impl Into<Method>) -> Step {
    Step::new(Type::F32, 256, method)
}

fn broadcast(root: usize) -> Step {
    Step::of(Collective::Broadcast { element_bytes: 4, root }, 256)
}

fn norm(rows: usize, hidden: usize, form: Form) -> Step {
    Norm::new(hidden, form).of(sum(rows))
}

fn registered_pull() -> Step {
    Step { registered: Registered::Both, ..by(Algorithm::Pull) }
}

/// What most ranks call, and what one calls instead.
fn differences() -> Vec<(Step, Step)> {
    let scatter = |len| Step::of(Collective::ReduceScatter, len);
    vec![
        (sum(256), sum(257)),
        (sum(256), sum(0)),
        (sum(0), sum(4)),
        (by(Codec::Raw), Step { len: 512, ..by(Codec::Raw) }),
        (registered_pull(), Step { len: 64, ..registered_pull() }),
        (Step::of(GATHER, 64), Step::of(GATHER, 0)),
        (scatter(64), scatter(60)),
        (norm(2, 128, Form::Fused), norm(0, 128, Form::Fused)),
        (sum(256), Step::new(Type::F16, 512, Method::SUM)),
        (Step { dtype: Type::F16, ..sum(256) }, Step { dtype: Type::Bf16, ..sum(256) }),
        (Step::of(GATHER, 64), Step { dtype: Type::F16, ..Step::of(GATHER, 128) }),
        (sum(256), Step::of(GATHER, 256)),
        (sum(256), scatter(256)),
        (sum(256), broadcast(0)),
        (sum(256), norm(2, 128, Form::Fused)),
        (sum(0), Step::of(Collective::Barrier, 0)),
        (sum(256), by(Op::Max)),
        (scatter(64), Step { method: Op::Average.into(), ..scatter(64) }),
        (by(Algorithm::OneShot), by(Algorithm::TwoShot)),
        (by(Algorithm::Ring), by(Algorithm::Tree)),
        (by(Codec::Q8), by(Codec::Q4)),
        (registered_pull(), by(Algorithm::Pull)),
        (broadcast(0), broadcast(1)),
        (norm(2, 128, Form::Fused), norm(4, 64, Form::Fused)),
        (norm(2, 128, Form::Split), norm(4, 64, Form::Split)),
    ]
}

fn assert_all_refuse(ranks: &mut [Communicator], steps: (Step, Step), odd: usize, in_graph: bool) {
    println!("rank {odd} of {}, in a graph: {in_graph}, {steps:?}", ranks.len());
    let script = |comm: &Communicator| {
        RankScript::new(comm, &[if comm.rank() == odd { steps.1 } else { steps.0 }])
    };
    let (mut scripts, mut graphs) = (ranks.iter().map(script).collect::<Vec<_>>(), Vec::new());
    for (comm, script) in ranks.iter_mut().zip(&mut scripts) {
        match in_graph {
            true => graphs.push(comm.queue().clone().capture(|| script.enqueue(comm)).unwrap()),
            // A GPU may find the difference before the call has returned.
            false => assert!(matches!(script.enqueue(comm), Ok(()) | Err(Error::Mismatch { .. }))),
        }
    }
    graphs.iter().for_each(|graph| graph.replay().unwrap());
    for (own, comm) in ranks.iter_mut().enumerate() {
        assert_error!(
            comm.queue().synchronize(),
            Error::Mismatch { rank, peer, .. } if *rank == own && (own == odd) != (*peer == odd)
        );
        assert_error!(comm.barrier(), Error::Mismatch { .. });
    }
    Communicator::reset_all(ranks).unwrap();
    let written: Vec<_> = (0..ranks.len()).filter(|&rank| !scripts[rank].is_untouched()).collect();
    assert!(written.is_empty(), "ranks {written:?} wrote to their outputs in {steps:?}");
}

on_both! {
    fn ranks_that_differ_all_get_an_error_and_write_nothing(backend) {
        for (world, in_graph) in [(2, true), (3, false)] {
            let mut ranks = group(backend, world);
            for (turn, steps) in differences().into_iter().enumerate() {
                assert_all_refuse(&mut ranks, steps, turn % world, in_graph);
            }
            script::run(&mut ranks, &[sum(256), by(Codec::Raw)], 0);
        }
    }

    fn a_difference_is_found_in_any_batch_of_ranks(backend) {
        let mut ranks = group(backend, 6);
        for odd in [0, 3, 5] {
            assert_all_refuse(&mut ranks, (sum(8), sum(4)), odd, false);
        }
    }

    fn ranks_that_agree_get_the_usual_bits(backend) {
        let steps = differences().into_iter().flat_map(|(usual, odd)| [usual, odd]);
        let steps: Vec<_> = steps.enumerate().map(|(turn, step)| step.varied(turn)).collect();
        script::run(&mut group(backend, 3), &steps, 0);
        script::replay(&mut group(backend, 2), &steps, 2);
    }
}
