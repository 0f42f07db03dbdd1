//! Each of the emulator's checks, against a kernel that is wrong on purpose.

use std::time::Duration;

use rankfold::{
    Buffer, Emulator, EmulatorBuilder, Error, FaultKind, Ptx, Queue, Result, Schedule, Shape,
};
use rankfold_kernels::{Global, Kernel, Pack, Shared, Thread};

pub type Body = unsafe fn(Thread<'_>, Global<u32>);

/// Runs any function. It exists only on the emulator, so it has no PTX.
struct Any;

impl Kernel for Any {
    type Args = (Body, Global<u32>);

    unsafe fn run(t: Thread<'_>, &(body, words): &Self::Args) {
        // SAFETY: the emulator checks all that the body does.
        unsafe { body(t, words) }
    }
}

rankfold_kernels::entries! { none { wrong_kernel: Any, } }

/// Writes a kernel's body as a closure.
macro_rules! kernel {
    (|$t:ident, $words:pat_param| $body:expr) => {{
        unsafe fn body($t: Thread<'_>, $words: Global<u32>) {
            // SAFETY: the emulator checks all that the body does.
            unsafe { $body };
        }
        body as Body
    }};
}

pub(crate) use kernel;

/// Two queues, and 16 zero words that belong to the first.
pub struct Bench {
    emulator: Emulator,
    queues: [Queue; 2],
    words: Buffer<u32>,
}

impl Bench {
    fn new(settings: EmulatorBuilder) -> Self {
        let emulator = settings.patience(Duration::from_millis(20)).build();
        let devices = emulator.devices();
        let queues = [&devices[0], &devices[devices.len() - 1]].map(|d| Queue::new(d).unwrap());
        Self { words: queues[0].zeros(16).unwrap(), queues, emulator }
    }

    pub fn launch(&self, queue: usize, shape: Shape, body: Body) -> &Self {
        let queue = &self.queues[queue];
        let function = queue.device().load::<Any>(Ptx::new(&[])).unwrap();
        // SAFETY: the emulator checks all that the body does.
        unsafe {
            queue.launch(&function, shape, &(body, Global::new(self.words.address()))).unwrap()
        };
        self
    }

    fn finish(&self) -> Result<Vec<u32>> {
        self.queues[1].synchronize()?;
        self.words.to_vec()
    }
}

const ONE: Shape = Shape::new(1, 1);

fn seeded() -> EmulatorBuilder {
    Emulator::builder().seed(77)
}

/// Also checks that the report has the seed, the kernel and a line of this file.
#[track_caller]
fn assert_caught(outcome: Result<Vec<u32>>, kind: FaultKind, says: &str) {
    let Err(Error::Emulator { fault, .. }) = outcome else { panic!("not caught: {outcome:?}") };
    assert_eq!(fault.kind, kind, "{fault}");
    for part in ["seed 77", ENTRIES[0].name, concat!(file!(), ":"), says] {
        assert!(fault.to_string().contains(part), "{fault} does not say {part}");
    }
}

/// How many of 100 seeds leave word 15 set, by which a kernel says that it saw something wrong.
pub fn seeds_that_expose(schedule: Schedule, launches: impl Fn(&Bench)) -> usize {
    let exposes = |&seed: &u64| {
        let bench = Bench::new(Emulator::builder().seed(seed).schedule(schedule));
        launches(&bench);
        bench.finish().unwrap()[15] != 0
    };
    (0..100).filter(exposes).count()
}

#[test]
fn bad_accesses_are_caught() {
    for (kind, says, body) in [
        (FaultKind::OutOfBounds, "offset 64", kernel!(|t, words| t.store(words.at(16), 1))),
        (FaultKind::OutOfBounds, "not mapped", kernel!(|t, _| t.load(Global::<u32>::new(0)))),
        (FaultKind::OutOfBounds, "outside 8", kernel!(|t, _| t.store_shared(Shared::new(8), 1u32))),
        (FaultKind::Misaligned, "16 bytes", kernel!(|t, words| t.load(words.at(1).cast::<Pack>()))),
        (FaultKind::Misaligned, "4 bytes", kernel!(|t, _| t.load_shared(Shared::<u32>::new(2)))),
    ] {
        assert_caught(
            Bench::new(seeded()).launch(0, ONE.shared_bytes(8), body).finish(),
            kind,
            says,
        );
    }
}

#[test]
fn use_after_free_is_caught() {
    let bench = Bench::new(seeded());
    bench.launch(1, ONE, kernel!(|t, words| t.load(words)));
    drop(bench.words);
    assert_caught(
        bench.queues[1].synchronize().map(|()| Vec::new()),
        FaultKind::UseAfterFree,
        "freed",
    );
}

#[test]
fn an_access_without_peer_access_is_caught() {
    let outcome =
        Bench::new(seeded().gpus(2)).launch(1, ONE, kernel!(|t, words| t.load(words))).finish();
    assert_caught(outcome, FaultKind::NoPeerAccess, "GPU 1 has no access");
}

#[test]
fn threads_that_part_ways_are_caught() {
    let run = |body| Bench::new(seeded()).launch(0, Shape::new(1, 40), body).finish();
    let skips = kernel!(|t, _| if t.index() > 0 {
        t.barrier()
    });
    assert_caught(run(skips), FaultKind::Deadlock, "39 threads wait at a barrier");
    let absent_lanes = kernel!(|t, _| t.shuffle_xor(u32::MAX, 0, 1));
    assert_caught(run(absent_lanes), FaultKind::Deadlock, "8 threads wait at a shuffle");
    let outsider = kernel!(|t, _| t.shuffle(1, 0, 0));
    assert_caught(run(outsider), FaultKind::Divergence, "not in mask 0x1");
    let splits = kernel!(|t, _| {
        if t.index() == 0 {
            t.barrier();
            return;
        }
        t.barrier();
    });
    assert_caught(run(splits), FaultKind::Divergence, "others wait at");
}

#[test]
fn a_wait_with_no_end_is_a_deadlock() {
    for spins in [
        kernel!(|t, words| while t.load_relaxed(words) == 0 {}),
        kernel!(|t, words| while t.load(words) == 0 {}),
        kernel!(|t, words| while t.fetch_add(words, 0) == 0 {}),
        kernel!(|t, _| while t.load_shared(Shared::<u32>::new(0)) != 0 {}),
    ] {
        let outcome = Bench::new(seeded()).launch(0, ONE.shared_bytes(4), spins).finish();
        assert_caught(outcome, FaultKind::Deadlock, "1 threads poll");
    }
}

#[test]
fn waits_and_loops_that_do_end_are_no_deadlock() {
    let watches_much = kernel!(|t, words| {
        while t.clock_ns() < 1_000_000 {
            (0..60).for_each(|i| _ = t.load_relaxed(words.cast::<u8>().at(i)));
            t.idle(1_000_000);
        }
        t.store(words.at(15), 2000);
    });
    let watches_the_clock = kernel!(|t, words| {
        while t.clock_ns() < 1_000_000 && t.load_relaxed(words) == 0 {}
        t.store(words.at(15), 2000);
    });
    let checks_a_flag_as_it_works = kernel!(|t, words| {
        (1..=2000)
            .take_while(|_| t.load_relaxed(words) == 0)
            .for_each(|i| t.store(words.at(15), i));
    });
    for body in [watches_much, watches_the_clock, checks_a_flag_as_it_works] {
        assert_eq!(Bench::new(seeded()).launch(0, ONE, body).finish().unwrap()[15], 2000);
    }
}

#[test]
fn a_grid_that_waits_for_blocks_with_no_room_is_a_deadlock() {
    let meets = kernel!(|t, words| {
        t.fetch_add(words, 1);
        while t.load_relaxed(words) < t.grid_size() {
            t.idle(u64::MAX);
        }
    });
    let run = |grid| {
        Bench::new(seeded().resident_threads(128)).launch(0, Shape::new(grid, 1), meets).finish()
    };
    assert_eq!(run(4).unwrap()[0], 4);
    assert_caught(run(5), FaultKind::Deadlock, "1 blocks of wrong_kernel on queue 0 find no room");
}

#[test]
fn wrong_uses_of_a_cluster_are_caught() {
    let run = |body| {
        Bench::new(seeded()).launch(0, Shape::new(2, 1).cluster(2).shared_bytes(4), body).finish()
    };
    let too_early = kernel!(|t, _| {
        t.store_cluster(1 - t.block(), Shared::new(0), 1u32);
        t.cluster_barrier();
    });
    assert_caught(run(too_early), FaultKind::UseAfterFree, "may not have started");
    let too_late = kernel!(|t, _| {
        t.cluster_barrier();
        t.idle(1000 * u64::from(t.block()));
        t.store_cluster(0, Shared::new(0), 1u32);
    });
    assert_caught(run(too_late), FaultKind::UseAfterFree, "block 0 of the cluster has ended");
    let too_far = kernel!(|t, _| t.store_cluster(2, Shared::new(0), 1u32));
    assert_caught(run(too_far), FaultKind::OutOfBounds, "does not exist");
    let alone = kernel!(|t, _| if t.block() == 0 {
        t.cluster_barrier()
    });
    assert_caught(run(alone), FaultKind::Deadlock, "wait at a cluster barrier");
}

#[test]
fn mixing_up_multicast_and_ordinary_addresses_is_caught() {
    let to_ordinary = kernel!(|t, words| t.store_multicast(words.cast(), Pack::ZERO));
    assert_caught(
        Bench::new(seeded()).launch(0, ONE, to_ordinary).finish(),
        FaultKind::OutOfBounds,
        "not a multicast",
    );

    let mut bench = Bench::new(seeded());
    let members = [bench.queues[0].zeros(16).unwrap()];
    let address = bench.emulator.map_multicast(&members).unwrap();
    bench.words.slice_mut(..2).unwrap().write(bytemuck::cast_slice(&[address])).unwrap();
    let from_multicast = kernel!(|t, words| t.load(Global::<u32>::new(t.load(words.cast()))));
    assert_caught(
        bench.launch(0, ONE, from_multicast).finish(),
        FaultKind::OutOfBounds,
        "not mapped",
    );
}

#[test]
fn a_copy_that_is_not_waited_for_is_exposed() {
    let copies = kernel!(|t, words| {
        t.copy_async(Shared::new(0), words.cast());
        t.store(words.at(14), t.load_shared(Shared::new(0)));
        t.wait_for_copies();
        t.store(words.at(15), t.load_shared(Shared::new(0)));
    });
    let words = Bench::new(seeded()).launch(0, ONE.shared_bytes(16), copies).finish().unwrap();
    assert!(words[14] != 0 && words[15] == 0);
}

#[test]
fn a_panic_is_a_fault() {
    let outcome = Bench::new(seeded())
        .launch(0, ONE, kernel!(|t, words| assert_eq!(t.load(words), 1)))
        .finish();
    assert!(
        matches!(outcome, Err(Error::Emulator { fault, .. }) if fault.kind == FaultKind::Panic)
    );
}

#[test]
fn polling_one_word_of_a_pack_is_exposed() {
    let send = kernel!(|t, words| t.store_relaxed(words.cast(), Pack([1; 4])));
    let receive = kernel!(|t, words| loop {
        let Pack(seen) = t.load_relaxed(words.cast());
        if seen[0] == 1 {
            break t.store(words.at(15), u32::from(seen != [1; 4]));
        }
        t.idle(u64::MAX);
    });
    assert!(
        seeds_that_expose(Schedule::Random, |b| _ = b.launch(0, ONE, receive).launch(1, ONE, send))
            > 0
    );
}

#[test]
fn a_flag_with_no_fence_before_it_is_exposed() {
    let receive = kernel!(|t, words| {
        while t.load_relaxed(words.at(4)) == 0 {
            t.idle(u64::MAX);
        }
        t.fence();
        t.store(words.at(15), u32::from(t.load(words) != 9));
    });
    let exposed = |send| {
        seeds_that_expose(Schedule::Random, |b| _ = b.launch(0, ONE, receive).launch(1, ONE, send))
    };
    let careless = kernel!(|t, words| {
        t.store(words, 9);
        t.store_relaxed(words.at(4), 1);
    });
    let careful = kernel!(|t, words| {
        t.store(words, 9);
        t.fence();
        t.store_relaxed(words.at(4), 1);
    });
    assert!(exposed(careless) > 0);
    assert_eq!(exposed(careful), 0);
}

#[test]
fn a_dependent_launch_that_does_not_wait_is_exposed() {
    let produce = kernel!(|t, words| {
        t.admit_next_launch();
        t.idle(t.clock_ns() + 1000);
        t.store(words, 9);
    });
    let exposed = |shape, consume| {
        seeds_that_expose(Schedule::Random, |b| {
            _ = b.launch(0, ONE, produce).launch(0, shape, consume)
        })
    };
    let careless = kernel!(|t, words| t.store(words.at(15), u32::from(t.load(words) != 9)));
    let careful = kernel!(|t, words| {
        t.wait_for_previous_launch();
        t.store(words.at(15), u32::from(t.load(words) != 9));
    });
    assert!(exposed(ONE.dependent(true), careless) > 0);
    assert_eq!(exposed(ONE.dependent(true), careful), 0);
    assert_eq!(exposed(ONE, careless), 0);
}

#[test]
fn a_missing_barrier_is_exposed() {
    let races = kernel!(|t, words| {
        t.store_shared(Shared::new(4 * t.index()), 9u32);
        if t.load_shared(Shared::<u32>::new(4 * (1 - t.index()))) != 9 {
            t.store(words.at(15), 1);
        }
    });
    assert!(
        seeds_that_expose(Schedule::Random, |b| _ =
            b.launch(0, Shape::new(1, 2).shared_bytes(8), races))
            > 0
    );
}

#[test]
fn trust_in_the_order_of_blocks_is_exposed() {
    let follows =
        kernel!(|t, words| t.store(words.at(15), u32::from(t.fetch_add(words, 1) != t.block())));
    for (schedule, exposed) in [(Schedule::Random, 0), (Schedule::ReversedBlocks, 1)] {
        let bench = Bench::new(seeded().schedule(schedule).resident_threads(32));
        assert_eq!(bench.launch(0, Shape::new(2, 1), follows).finish().unwrap()[15], exposed);
    }
}

#[test]
fn trust_in_a_peers_speed_is_exposed() {
    let send = kernel!(|t, words| t.fetch_add(words, 1));
    let looks_for_a_while =
        kernel!(|t, words| t
            .store(words.at(15), u32::from((0..900).all(|_| t.load_relaxed(words) == 0))));
    let exposed = |schedule| {
        seeds_that_expose(schedule, |b| {
            _ = b.launch(0, ONE, looks_for_a_while).launch(1, ONE, send)
        })
    };
    assert_eq!(exposed(Schedule::Starve(1)), 100);
    assert_eq!(exposed(Schedule::Starve(0)), 0);
}

#[test]
fn a_seed_repeats_its_run() {
    let counts_itself =
        kernel!(|t, words| t.store(words.at(1 + u64::from(t.index())), t.fetch_add(words, 1)));
    let run = |seed| {
        Bench::new(seeded().seed(seed))
            .launch(0, Shape::new(1, 15), counts_itself)
            .finish()
            .unwrap()
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn only_bytes_between_queues_are_counted() {
    let bench = Bench::new(seeded());
    let moves = kernel!(|t, words| t.store(words.at(4), t.load(words.cast::<Pack>()).0[0]));
    bench.launch(0, ONE, moves).launch(1, ONE, moves).finish().unwrap();
    assert_eq!(bench.emulator.peer_bytes(), 20);
}
