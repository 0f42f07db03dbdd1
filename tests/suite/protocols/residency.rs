//! What a call leaves of its GPU to other kernels: those of a late rank, and those on other streams.

use std::time::Duration;

use rankfold::train::{BucketPlan, GradientSync, GradientSyncBuilder};
use rankfold::{Algorithm, Communicator, CommunicatorBuilder, Emulator, Op, Queue, Shape};
use rankfold_kernels::Global;
use rankfold_test_kernels::delay::{self, LateCopy};
use rankfold_tests::backend::builder;
use rankfold_tests::data::Type;
use rankfold_tests::kernels::{SUPPORT, Staller};
use rankfold_tests::on_both;
use rankfold_tests::script::Collective::{AllGather, Broadcast, ReduceScatter};
use rankfold_tests::script::{self, Registered, Step};

use crate::bootstrap::links::every_kind_of_call;
use crate::failures::bad_input::assert_refused;

/// Runs one block of that many `threads` on `queue`, behind a stall in which other queues' calls
/// start.
fn enqueue_late_block(queue: &Queue, threads: u32) -> impl Fn() {
    let (staller, kernel) =
        (Staller::new(queue), queue.device().load::<LateCopy>(SUPPORT).unwrap());
    let args = delay::Args { from: Global::new(0), to: Global::new(0), len: 0, delay_ns: 0 };
    move || {
        staller.stall(Duration::from_millis(1));
        // SAFETY: nothing is copied.
        unsafe { queue.launch(&kernel, Shape::new(1, threads), &args).unwrap() };
    }
}

/// The emulated GPU holds 1024 threads, so the late rank's kernel fits only beside one warp.
#[test]
fn a_wide_call_on_a_shared_gpu_waits_for_a_late_rank_with_one_warp() {
    for algorithm in [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Pull] {
        let emulator = Emulator::builder().resident_threads(1024).blocks_to_cover(2).build();
        let settings = builder().timeout(Duration::from_millis(100));
        let mut ranks = settings.for_devices(&vec![emulator.devices()[0].clone(); 2]).unwrap();
        let queues: Vec<_> = ranks.iter().map(|comm| comm.queue().clone()).collect();
        let late_block = enqueue_late_block(&queues[1], 1024 - 32);
        let mut values =
            queues.iter().map(|queue| queue.upload(&[1.0f32; 20_000]).unwrap()).collect::<Vec<_>>();
        late_block();
        for (comm, values) in ranks.iter_mut().zip(&mut values) {
            comm.all_reduce_in_place(values, Op::Sum.using(algorithm)).unwrap();
        }
        values.iter().for_each(|sums| assert_eq!(sums.to_vec().unwrap(), [2.0; 20_000]));
    }
}

/// Each GPU holds 1024 threads, and the first call waits for rank 1, which a second group could be
/// holding up.
#[test]
fn a_wide_call_does_not_start_early_behind_one_that_waits() {
    let emulator = Emulator::builder().gpus(2).resident_threads(1024).blocks_to_cover(8).build();
    let mut ranks = builder().for_devices(emulator.devices()).unwrap();
    let other = Queue::new(&emulator.devices()[0]).unwrap();
    let late_block = enqueue_late_block(&other, 768);
    let buffers = |comm: &Communicator| {
        [8, 20_000].map(|len| comm.queue().upload(&vec![1.0f32; len]).unwrap())
    };
    let mut held: Vec<_> = ranks.iter().map(buffers).collect();
    for (comm, both) in ranks.iter_mut().zip(&mut held) {
        both.iter_mut().for_each(|values| comm.all_reduce_in_place(values, Op::Sum).unwrap());
        if comm.rank() == 0 {
            late_block();
            other.synchronize().unwrap();
        }
    }
    assert_eq!(held[1][1].to_vec().unwrap(), [2.0; 20_000]);
}

#[test]
fn every_kind_of_call_works_behind_the_barrier_of_a_wide_launch() {
    for (world, blocks) in [(2, 2), (3, 8), (4, 12)] {
        let machine = Emulator::builder().resident_threads(4096).blocks_to_cover(blocks);
        let device = machine.seed(world as u64).build().devices()[0].clone();
        let mut ranks = builder().for_devices(&vec![device; world]).unwrap();
        script::replay(&mut ranks, &every_kind_of_call(9001), 2);
    }
}

/// The largest grid of a kernel that waits for peers, since the last such call.
fn largest_grid(emulator: &Emulator) -> u32 {
    let mut grids = emulator.take_grids();
    grids.retain(|(name, _)| {
        [
            "shot",
            "raw",
            "coded",
            "pull",
            "spread",
            "routed",
            "gather",
            "scatter",
            "broadcast",
            "norm_exchange",
            "norm_finish",
        ]
        .iter()
        .any(|part| name.contains(part))
    });
    grids.into_iter().map(|(_, grid)| grid).max().unwrap()
}

fn large_gpus() -> Emulator {
    Emulator::builder().gpus(2).resident_threads(5120).clusters(false).build()
}

#[test]
fn no_call_takes_more_blocks_than_the_limit_and_one() {
    let mut steps = every_kind_of_call(40_000);
    steps.extend([Algorithm::Ring, Algorithm::Tree].map(|way| Step::new(Type::F32, 40_000, way)));
    steps.push(Step {
        registered: Registered::Both,
        ..Step::new(Type::F32, 40_000, Algorithm::Pull)
    });
    let copies =
        [AllGather { element_bytes: 4 }, Broadcast { element_bytes: 4, root: 1 }, ReduceScatter];
    steps.extend(copies.into_iter().flat_map(|kind| [8000, 80_000].map(|len| Step::of(kind, len))));
    let grid = |settings: CommunicatorBuilder| {
        let emulator = large_gpus();
        script::run(&mut settings.for_devices(emulator.devices()).unwrap(), &steps, 1);
        largest_grid(&emulator)
    };
    assert_eq!(grid(builder().max_blocks(3)), 3 + 1);
    assert!(grid(builder()) > 16);
    assert_refused(
        builder().max_blocks(0).for_devices(large_gpus().devices()),
        "`max_blocks` is 0",
    );
}

#[test]
fn a_gradient_sync_takes_few_blocks_unless_told_otherwise() {
    // The bucket is too large for a launch that starts early, and the GPU has room for more blocks.
    let emulator = Emulator::builder().gpus(2).resident_threads(16_384).clusters(false).build();
    let mut ranks = builder().for_devices(emulator.devices()).unwrap();
    let mut grid = |settings: GradientSyncBuilder| {
        let prepare = |comm: &Communicator| {
            let mut tensor = comm.queue().upload(&vec![comm.rank() as f32; 16_384]).unwrap();
            let plan = BucketPlan::new(comm.queue(), [&mut tensor]).unwrap();
            (settings.build(comm, &plan).unwrap(), tensor)
        };
        let mut held: Vec<_> = ranks.iter().map(prepare).collect();
        emulator.take_grids();
        ranks.iter_mut().zip(&mut held).for_each(|(comm, (sync, _))| sync.finish(comm).unwrap());
        held.iter().for_each(|(_, tensor)| assert_eq!(tensor.to_vec().unwrap(), [0.5; 16_384]));
        largest_grid(&emulator) as usize
    };
    assert_eq!(grid(GradientSync::builder()), GradientSync::DEFAULT_MAX_BLOCKS + 1);
    assert_eq!(grid(GradientSync::builder().max_blocks(2)), 2 + 1);
    assert!(grid(GradientSync::builder().max_blocks(64)) > GradientSync::DEFAULT_MAX_BLOCKS + 1);
}

on_both! {
    fn any_limit_on_the_blocks_gives_the_same_bits(backend) {
        for (world, max_blocks) in [(2, 1), (3, 2), (4, 3), (8, 16)] {
            let mut ranks = builder().max_blocks(max_blocks).for_devices(&backend.devices(world)).unwrap();
            script::run(&mut ranks, &every_kind_of_call(backend.sized(20_000, 400_000) / world), 1);
        }
    }
}
