//! A rank that gives up misleads nobody, in any kernel.
//!
//! These run on the emulator alone, which counts the bytes between ranks and can hold one rank back
//! in the middle of a kernel.

use std::time::Duration;

use rankfold::{Algorithm, Codec, Communicator, CommunicatorBuilder, Emulator, Error, Op};
use rankfold::{Result, Schedule, Steps};
use rankfold_tests::backend::{builder, smallest_workspace};
use rankfold_tests::data::Type;
use rankfold_tests::fusion_call::Spec;
use rankfold_tests::kernels::Staller;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::rank_script::RankScript;
use rankfold_tests::script::{Collective, Registered, Step};
use rankfold_tests::table::Table;

use crate::collectives::fusions::TOKEN;
use crate::failures::timeouts::blame;

/// A call of each kernel, long enough for several blocks.
fn each_kernel() -> [Step; 12] {
    const LEN: usize = 4096;
    let sum = |algorithm| Step::new(Type::F32, LEN, algorithm);
    let norm = |form, algorithm| Norm::new(512, form).of(Step { len: LEN / 512, ..sum(algorithm) });
    [
        sum(Algorithm::OneShot),
        sum(Algorithm::TwoShot),
        norm(Form::Fused, Algorithm::OneShot),
        norm(Form::Fused, Algorithm::TwoShot),
        norm(Form::Split, Algorithm::TwoShot),
        Step::of(Collective::AllGather { element_bytes: 4 }, LEN),
        Step::of(Collective::Broadcast { element_bytes: 4, root: 1 }, LEN),
        Step::of(Collective::ReduceScatter, LEN),
        Step::new(Type::F32, LEN, Codec::Raw),
        Step::new(Type::F32, LEN, Codec::Q8),
        sum(Algorithm::Ring),
        Step { registered: Registered::Both, ..sum(Algorithm::Pull) },
    ]
}

fn settings(way: &'static str) -> CommunicatorBuilder {
    builder().workspace_bytes(smallest_workspace(3)).tuning(Table::registered(way).tuning())
}

fn impatient() -> CommunicatorBuilder {
    settings("one-shot").timeout(Duration::from_millis(5))
}

/// What rank 0 sends in calls that rank 1 does not finish. It must poison every output. Resets the
/// group.
fn bytes_until_timeout(emulator: &Emulator, ranks: &mut [Communicator], steps: &[Step]) -> u64 {
    let (mut script, before) = (RankScript::new(&ranks[0], steps), emulator.peer_bytes());
    assert_eq!(blame(&script.call(&mut ranks[0])), (0, 1), "{steps:?}");
    let bytes = emulator.peer_bytes() - before;
    Communicator::reset_all(ranks).unwrap();
    assert!(script.is_poisoned(), "{steps:?}");
    bytes
}

#[test]
fn the_calls_behind_a_timeout_send_nothing() {
    // A dependent launch starts before the timeout, and an ordinary one after it.
    for (dependent, len) in [(true, 1), (false, 1), (true, 0)] {
        let emulator = Emulator::builder().gpus(2).build();
        let settings = impatient().dependent_launch(dependent);
        let mut ranks = settings.for_devices(emulator.devices()).unwrap();
        let short = Step::new(Type::F32, len, Algorithm::OneShot);
        let long = each_kernel()[0];
        for (first, behind) in each_kernel().into_iter().flat_map(|s| [(short, s), (s, long)]) {
            let [alone, both] = [&[first][..], &[first, behind]]
                .map(|steps| bytes_until_timeout(&emulator, &mut ranks, steps));
            assert_eq!(both, alone, "{behind:?} behind {first:?}");
        }
    }
}

/// Rank 1 has sent its input and given up, so the first kernel of rank 0 has all that it needs.
#[test]
fn the_calls_behind_a_timeout_in_the_second_half_of_a_split_norm_send_nothing() {
    let emulator = Emulator::builder().gpus(2).build();
    let mut ranks = impatient().for_devices(emulator.devices()).unwrap();
    let split = Norm::new(512, Form::Split).of(Step::new(Type::F32, 8, Algorithm::Auto));
    let [alone, both] = [&[split][..], &[split, each_kernel()[0]]].map(|steps| {
        assert_eq!(blame(&RankScript::new(&ranks[1], &[split]).call(&mut ranks[1])), (1, 0));
        bytes_until_timeout(&emulator, &mut ranks, steps)
    });
    assert_eq!(both, alone);
}

#[test]
fn a_call_that_times_out_poisons_its_output_and_gives_a_late_rank_no_wrong_result() {
    let emulator = Emulator::builder().gpus(2).build();
    let mut ranks = impatient().for_devices(emulator.devices()).unwrap();
    for step in each_kernel() {
        let [mut early, mut late] = [0, 1].map(|rank| RankScript::new(&ranks[rank], &[step]));
        assert_eq!(blame(&early.call(&mut ranks[0])), (0, 1), "{step:?}");
        match late.call(&mut ranks[1]) {
            Ok(()) => drop(late.check()),
            outcome => assert_eq!(blame(&outcome), (1, 0), "{step:?}"),
        }
        Communicator::reset_all(&mut ranks).unwrap();
        assert!(early.is_poisoned(), "{step:?}");
    }
}

/// Rank 0 is aborted while its peer's row arrives. With one seed in 400, only lanes give up whose codes
/// travel in a neighbour's store, and that neighbour goes on with a wrong sum of squares.
#[test]
fn a_rank_that_gives_up_within_a_sharded_row_passes_on_no_wrong_codes() {
    let spec =
        Spec { fp8: Some(TOKEN), fp8_only: true, sharded: true, ..Spec::new(Type::Bf16, 2, 64) };
    let has_given_up = |&seed: &u64| {
        let emulator = Emulator::builder().gpus(2).resident_threads(256).seed(seed).build();
        let mut ranks = impatient().for_devices(emulator.devices()).unwrap();
        let mut calls =
            [0, 1].map(|rank| spec.prepare(&ranks[rank..=rank], &mut fastrand::Rng::with_seed(1)));
        ranks.iter_mut().zip(&mut calls).for_each(|(comm, call)| call.enqueue(comm).unwrap());
        ranks[0].abort_handle().abort();
        let outcome = ranks[1].queue().synchronize();
        match outcome {
            Ok(()) => calls[1].check(),
            Err(_) => assert_eq!(blame(&outcome), (1, 0), "seed {seed}"),
        }
        outcome.is_err()
    };
    assert!((1..1200).contains(&(0..1200).filter(has_given_up).count()));
}

/// All ranks sum ones. Rank 0 is aborted while it waits for the done flag of rank 1, which
/// is starved, and then it clears its input. Returns what the last rank reads back.
fn pull_from_a_rank_that_leaves(world: usize, way: &'static str, seed: u64) -> Result<Vec<f32>> {
    // In two shots, ranks 0 and 1 have a cache line each to sum, and rank 2 has nothing.
    const LEN: usize = 64;
    let machine = Emulator::builder().gpus(world).resident_threads(256);
    let emulator = machine.seed(seed).schedule(Schedule::Starve(1)).build();
    let mut ranks = settings(way).for_devices(emulator.devices()).unwrap();
    let prepare = |comm: &Communicator| {
        let [mut input, output] = [(); 2].map(|()| comm.registered_zeros(LEN).unwrap());
        input.write(&[1.0f32; LEN]).unwrap();
        (input, output)
    };
    let mut buffers: Vec<_> = ranks.iter().map(prepare).collect();
    let queue = ranks[0].queue().clone();
    let (staller, steps) = (Staller::new(&queue), Steps::new(&queue).unwrap());
    let zeros = queue.zeros::<f32>(LEN).unwrap();

    for (comm, (input, output)) in ranks.iter_mut().zip(&mut buffers).rev() {
        if comm.rank() == 0 {
            // With every header there, its first wait is the one for the done flags.
            staller.let_others_run();
        }
        comm.all_reduce(&*input, output, Op::Sum.using(Algorithm::Pull)).unwrap();
    }
    steps.place(&mut buffers[0].0, 0, &zeros).unwrap();
    ranks[0].abort_handle().abort();
    buffers[world - 1].1.to_vec()
}

/// With any seed the last rank has the whole sum or an error, and with some it has the error.
fn assert_no_wrong_sum(world: usize, way: &'static str, seeds: u64) {
    let has_given_up = |&seed: &u64| match pull_from_a_rank_that_leaves(world, way, seed) {
        Ok(sums) => {
            assert!(sums.iter().all(|&sum| sum == world as f32), "{way}, seed {seed}: {sums:?}");
            false
        }
        Err(Error::Timeout { .. }) => true,
        Err(error) => panic!("{way}, seed {seed}: {error}"),
    };
    assert!((0..seeds).filter(has_given_up).count() > 0, "{way}: no done flag was revoked");
}

#[test]
fn a_rank_that_reads_a_revoked_input_gives_up() {
    for way in ["one-shot", "two-shot"] {
        assert_no_wrong_sum(2, way, 8);
    }
}

/// Rank 2 may take rank 0's done flag before it is revoked, so only rank 1 can warn it.
#[test]
fn a_rank_that_has_passed_on_a_revoked_input_warns_the_others() {
    assert_no_wrong_sum(3, "two-shot", 200);
}
