//! No clear erases a peer's data, in any kernel of the Lamport buffers.
//!
//! These run on the emulator alone. With about a third of its seeds a clear arrives as late as it
//! may, so data that nothing orders after it is erased, and its receiver times out.

use std::time::Duration;

use rankfold::{Algorithm, CommunicatorBuilder, Emulator, Link, Schedule};
use rankfold_tests::backend::{builder, smallest_workspace};
use rankfold_tests::data::Type;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::script::{self, Collective, Step};
use rankfold_tests::table::Table;

/// Each rank's GPU, the threads that a GPU holds, and the blocks that cover its multiprocessors.
type Placement = (&'static [usize], u32, u32);

/// A few blocks of several warps.
const NARROW: Placement = (&[0, 1], 1024, 32);
/// A block for each warp's columns, and for each row.
const WIDE: Placement = (&[0, 1], 1 << 18, 1 << 13);
/// The ranks that share a GPU have three large blocks, and the other has smaller ones.
const UNEVEN: Placement = (&[0, 0, 1], 18 * 2048, 8);

/// A call of each kernel but the norm's, on this many columns in one shot and in two.
fn plain_calls(world: usize, one_shot: usize, two_shot: usize) -> [Step; 5] {
    // Each whole group of 8 columns has 8 packs for every rank.
    let two_shot_packs = two_shot / 8 * 8 * world + two_shot % 8;
    [
        Step::new(Type::F32, 4 * one_shot, Algorithm::OneShot),
        Step::new(Type::F32, 4 * two_shot_packs, Algorithm::TwoShot),
        Step::of(Collective::AllGather { element_bytes: 16 }, two_shot),
        // It has a single round.
        Step::of(Collective::Broadcast { element_bytes: 16, root: 0 }, one_shot.min(2000)),
        Step::of(Collective::ReduceScatter, 4 * one_shot),
    ]
}

fn norms(hidden: usize, rows: usize) -> [Step; 3] {
    use {Algorithm::*, Form::*};
    [(Fused, OneShot), (Fused, TwoShot), (Split, TwoShot)]
        .map(|(form, algorithm)| Norm::new(hidden, form).of(Step::new(Type::F32, rows, algorithm)))
}

/// Between two ranks, a chunk holds 2144 columns in one shot, 1056 in two, or 16 rows. Each of
/// these calls leaves 95 columns or 2 rows of its third chunk spare.
fn in_three_chunks() -> impl Iterator<Item = Step> {
    plain_calls(2, 45 * 96 + 1, 23 * 96 + 1).into_iter().chain(norms(512, 34))
}

fn in_one_chunk() -> impl Iterator<Item = Step> {
    plain_calls(2, 8, 8).into_iter().chain(norms(512, 1))
}

fn over(link: Link) -> CommunicatorBuilder {
    let settings = builder().link(link).workspace_bytes(smallest_workspace(3));
    settings.timeout(Duration::from_millis(100)).tuning(Table::default().tuning())
}

/// Makes the calls with each seed below `seeds`, and with ranks 0 and 1 starved in turn.
fn run(
    settings: &CommunicatorBuilder,
    (gpus, threads, blocks): Placement,
    seeds: u64,
    steps: &[Step],
) {
    for seed in 0..seeds {
        println!("seed {seed}");
        let machine = Emulator::builder().gpus(2).resident_threads(threads).blocks_to_cover(blocks);
        let emulator = machine.seed(seed).schedule(Schedule::Starve(seed as usize % 2)).build();
        let devices: Vec<_> = gpus.iter().map(|&gpu| emulator.devices()[gpu].clone()).collect();
        script::run(&mut settings.clone().for_devices(&devices).unwrap(), steps, seed);
    }
}

#[test]
fn a_call_does_not_overtake_the_clears_of_the_one_before() {
    in_one_chunk().for_each(|step| run(&over(Link::Peer), NARROW, 16, &[step; 3]));
}

#[test]
fn a_chunk_does_not_overtake_the_clears_of_any_warp() {
    in_three_chunks().for_each(|step| run(&over(Link::Peer), NARROW, 8, &[step]));
}

/// The blocks of a cluster pass no barrier in a row. Here each has several warps.
#[test]
fn a_chunk_does_not_overtake_the_clears_of_a_cluster() {
    norms(4096, 6).into_iter().for_each(|step| run(&over(Link::Peer), WIDE, 8, &[step]));
}

/// A small block may hear only from those warps of a peer's large block that do not fence.
#[test]
fn a_chunk_does_not_overtake_the_fence_of_a_larger_block() {
    // Among three ranks, a chunk holds 1600 columns in one shot and 800 in two.
    for step in plain_calls(3, 2 * 1600 + 1, 2 * 800 + 1) {
        run(&over(Link::Peer), UNEVEN, 8, &[step]);
    }
}

#[test]
fn a_call_does_not_overtake_a_block_that_has_only_spare_columns_left() {
    in_three_chunks().for_each(|step| run(&over(Link::Peer), WIDE, 8, &[step; 2]));
}

#[test]
fn over_host_memory_a_call_does_not_overtake_the_clears_of_ended_launches() {
    // The two sums use the same slots, so the fence of the call between them is the one that
    // counts.
    let sum = Step::new(Type::F32, 32, Algorithm::OneShot);
    in_one_chunk().for_each(|step| run(&over(Link::Host), NARROW, 16, &[sum, step, sum]));
    run(&over(Link::Host), NARROW, 16, &[sum, Step::of(Collective::Barrier, 0), sum, sum]);
}

/// The second chunk does not wait for the peer's signature, and so not for the fence before that.
#[test]
fn over_host_memory_a_chunk_does_not_overtake_the_clears_of_ended_launches() {
    let sum = Step::new(Type::F32, 32, Algorithm::OneShot);
    in_three_chunks().for_each(|step| run(&over(Link::Host), NARROW, 8, &[sum, step]));
}
