//! Ranks whose calls differ all get an error at once, and poison in place of a result.

use std::time::Duration;

use rankfold::{Algorithm, Codec, Communicator, Error, Op, Result, RmsNorm, Wire, bf16, f16};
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
        .timeout(Duration::from_secs(3600))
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

fn pulled_norm(form: Form) -> Step {
    Step { method: Algorithm::Pull.into(), ..norm(9, 576, form) }
}

fn norm(rows: usize, hidden: usize, form: Form) -> Step {
    Norm::new(hidden, form).of(sum(rows))
}

fn registered_pull() -> Step {
    Step { registered: Registered::Both, ..by(Algorithm::Pull) }
}

/// What most ranks call, what one calls instead, and what the message names.
fn differences() -> Vec<(Step, Step, &'static str)> {
    let unfused =
        |rows, hidden| Step { method: Algorithm::Pull.into(), ..norm(rows, hidden, Form::Fused) };
    let scatter = |len| Step::of(Collective::ReduceScatter, len);
    vec![
        (sum(256), sum(257), "length"),
        (sum(256), sum(0), "length"),
        (sum(0), sum(4), "length"),
        (by(Codec::Raw), Step { len: 512, ..by(Codec::Raw) }, "length"),
        (registered_pull(), Step { len: 64, ..registered_pull() }, "length"),
        (Step::of(GATHER, 64), Step::of(GATHER, 0), "length"),
        (scatter(64), scatter(60), "length"),
        (norm(2, 128, Form::Fused), norm(0, 128, Form::Fused), "length"),
        (sum(256), Step::new(Type::F16, 512, Method::SUM), "element type"),
        (
            Step { dtype: Type::F16, ..sum(256) },
            Step { dtype: Type::Bf16, ..sum(256) },
            "element type",
        ),
        (Step::of(GATHER, 64), Step { dtype: Type::F16, ..Step::of(GATHER, 128) }, "element type"),
        (sum(256), Step::of(GATHER, 256), "kind of call"),
        (sum(256), scatter(256), "kind of call"),
        (sum(256), broadcast(0), "kind of call"),
        (sum(256), norm(2, 128, Form::Fused), "kind of call"),
        (sum(0), Step::of(Collective::Barrier, 0), "kind of call"),
        (sum(256), by(Op::Max), "operator"),
        (scatter(64), Step { method: Op::Average.into(), ..scatter(64) }, "operator"),
        (by(Algorithm::OneShot), by(Algorithm::TwoShot), "algorithm"),
        (by(Algorithm::Ring), by(Algorithm::Tree), "algorithm"),
        (by(Codec::Q8), by(Codec::Q4), "codec"),
        (registered_pull(), by(Algorithm::Pull), "registered"),
        (broadcast(0), broadcast(1), "root"),
        (norm(2, 128, Form::Fused), norm(4, 64, Form::Fused), "hidden size"),
        (norm(2, 128, Form::Split), norm(4, 64, Form::Split), "hidden size"),
        (sum(256), by(Method { wire: Some(Wire::F16), ..Method::SUM }), "wire type"),
        (by(Method::grouped(1)), by(Method::grouped(2)), "algorithm"),
        (norm(2, 128, Form::Fused), norm(2, 128, Form::Split), "kind of call"),
        (pulled_norm(Form::Fused), pulled_norm(Form::Split), "kind of call"),
        (sum(4), Step { len: 20_000, ..by(Codec::Raw) }, "length"),
        (by(Algorithm::OneShot), by(Codec::Raw), "algorithm"),
        (unfused(4, 64), unfused(2, 128), "hidden size"),
    ]
}

fn assert_all_refuse(
    ranks: &mut [Communicator],
    steps: (Step, Step, &str),
    odd: usize,
    in_graph: bool,
) {
    println!("rank {odd} of {}, in a graph: {in_graph}, {steps:?}", ranks.len());
    let script = |comm: &Communicator| {
        let first = if comm.rank() == odd { steps.1 } else { steps.0 };
        // A GPU may refuse a plain call behind it, which then writes nothing.
        RankScript::new(comm, &[first, sum(33).varied(1)][..1 + usize::from(in_graph)])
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
        let text = assert_error!(
            comm.queue().synchronize(),
            Error::Mismatch { rank, peer, .. } if *rank == own && (own == odd) != (*peer == odd)
        );
        assert!(text.contains(steps.2), "{text}");
        assert_error!(comm.barrier(), Error::Mismatch { .. });
    }
    Communicator::reset_all(ranks).unwrap();
    assert!(scripts.iter().all(RankScript::is_poisoned), "{steps:?}");
}

/// Makes `call` on both ranks of a pair, with the rank's number, and checks what each is told.
#[track_caller]
fn assert_differ_in(
    ranks: &mut [Communicator],
    what: &str,
    mut call: impl FnMut(&mut Communicator, usize) -> Result<()>,
) {
    ranks.iter_mut().enumerate().for_each(|(rank, comm)| call(comm, rank).unwrap());
    for comm in &*ranks {
        let text = assert_error!(comm.queue().synchronize(), Error::Mismatch { .. });
        assert!(text.contains(what), "{text}");
    }
    Communicator::reset_all(ranks).unwrap();
}

on_both! {
    fn a_norm_s_parameters_are_compared(backend) {
        let mut ranks = group(backend, 2);
        let mut all = [0, 1].map(|rank| [(); 3].map(|()| ranks[rank].queue().zeros::<f32>(64).unwrap()));
        for (what, epsilon, offset, has_bias) in [
            ("epsilon", 1e-5f32.next_up(), 1.0, false),
            ("weight offset", 1e-5, 1.0f32.next_up(), false),
            ("weight offset", 1e-5, -1.0, false),
            ("bias", 1e-5, 1.0, true),
        ] {
            assert_differ_in(&mut ranks, what, |comm, rank| {
                let [values, residual, weight] = &mut all[rank];
                let (usual, odd) = (RmsNorm::new(64, &*weight, 1e-5).weight_offset(1.0), RmsNorm::new(64, &*weight, epsilon).weight_offset(offset));
                let norm = if rank == 0 { usual } else if has_bias { odd.bias(&*weight) } else { odd };
                comm.all_reduce_rms_norm(values, residual, &norm, Op::Sum)
            });
        }
    }

    fn a_copy_compares_its_type_and_not_only_the_size(backend) {
        fn broadcast<A: bytemuck::Pod, B: bytemuck::Pod>(ranks: &mut [Communicator]) {
            let (mut a, mut b) = (ranks[0].queue().zeros::<A>(3).unwrap(), ranks[1].queue().zeros::<B>(3).unwrap());
            assert_differ_in(ranks, "element type", |comm, rank| {
                if rank == 0 { comm.broadcast(&mut a, 0) } else { comm.broadcast(&mut b, 0) }
            });
            assert!(bytemuck::cast_slice::<B, u8>(&b.to_vec().unwrap()).iter().all(|&byte| byte == u8::MAX));
        }
        let mut ranks = group(backend, 2);
        broadcast::<bf16, f16>(&mut ranks);
        broadcast::<u16, i16>(&mut ranks);
        broadcast::<i8, u8>(&mut ranks);
        broadcast::<[bf16; 2], [f16; 2]>(&mut ranks);
        broadcast::<u32, [u8; 4]>(&mut ranks);
        broadcast::<[u8; 3], [u8; 5]>(&mut ranks);
    }

    fn a_difference_is_found_past_the_first_warp_of_ranks(backend) {
        let mut ranks = builder().workspace_bytes(2 << 20).for_devices(&backend.devices(backend.max_world().min(35))).unwrap();
        let odd = ranks.len() - 1;
        assert_all_refuse(&mut ranks, (sum(0), sum(4), "length"), odd, false);
    }

    fn ranks_that_differ_all_get_an_error_and_poison(backend) {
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
            assert_all_refuse(&mut ranks, (sum(8), sum(4), "length"), odd, false);
        }
    }

    fn ranks_that_agree_get_the_usual_bits(backend) {
        let steps = differences().into_iter().flat_map(|(usual, odd, _)| [usual, odd]);
        let steps: Vec<_> = steps.enumerate().map(|(turn, step)| step.varied(turn)).collect();
        script::run(&mut group(backend, 3), &steps, 0);
        script::replay(&mut group(backend, 2), &steps, 2);
    }
}
