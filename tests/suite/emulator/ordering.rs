//! What fences, acquiring loads and barriers order on the emulator, against kernels that leave one
//! out on purpose.
//!
//! A sender on queue 1 puts 9 into word 0 and then raises word 4. A receiver on queue 0 sets word
//! 15 if it finds the flag without the data.

use rankfold::{Schedule, Shape};
use rankfold_kernels::{Global, Thread};

use super::checks::{Body, kernel, seeds_that_expose};

/// Its last thread is a warp of its own.
const TWO_WARPS: Shape = Shape::new(1, 33);

/// Sends from one thread, with a releasing store.
const SEND: Body = kernel!(|t, words| if t.index() == 0 {
    t.store(words, 9);
    t.store_release(words.at(4), 1);
});

/// Receives in one thread, with an acquiring load.
const RECEIVE: Body = kernel!(|t, words| if t.index() == 0 {
    wait(t, || t.load_acquire(words.at(4)));
    t.store(words.at(15), u32::from(t.load(words) != 9));
});

fn wait(t: Thread<'_>, flag: impl Fn() -> u32) {
    while flag() == 0 {
        t.idle(u64::MAX);
    }
}

fn exposed(send: Body, receive: Body) -> usize {
    seeds_that_expose(Schedule::Random, |bench| {
        bench.launch(0, TWO_WARPS, receive).launch(1, TWO_WARPS, send);
    })
}

#[test]
fn a_flag_that_is_not_acquired_is_exposed() {
    let careless = kernel!(|t, words| if t.index() == 0 {
        wait(t, || t.load_relaxed(words.at(4)));
        t.store(words.at(15), u32::from(t.load(words) != 9));
    });
    assert!(exposed(SEND, careless) > 0);
    assert_eq!(exposed(SEND, RECEIVE), 0);
}

#[test]
fn an_acquire_serves_another_warp_only_through_a_barrier() {
    let careless = kernel!(|t, words| match t.index() {
        0 => wait(t, || t.load_acquire(words.at(4))),
        32 => {
            wait(t, || t.load_relaxed(words.at(4)));
            t.store(words.at(15), u32::from(t.load(words) != 9));
        }
        _ => {}
    });
    let careful = kernel!(|t, words| {
        if t.index() == 0 {
            wait(t, || t.load_acquire(words.at(4)));
        }
        t.barrier();
        if t.index() == 32 {
            t.store(words.at(15), u32::from(t.load(words) != 9));
        }
    });
    assert!(exposed(SEND, careless) > 0);
    assert_eq!(exposed(SEND, careful), 0);
}

#[test]
fn a_release_serves_another_warp_only_through_a_barrier() {
    // The store has long been issued when the flag goes up, but nothing orders the two.
    let careless = kernel!(|t, words| match t.index() {
        0 => {
            wait(t, || t.load_relaxed(words.at(8)));
            t.store_release(words.at(4), 1);
        }
        32 => {
            t.store(words, 9);
            t.store_relaxed(words.at(8), 1);
        }
        _ => {}
    });
    let careful = kernel!(|t, words| {
        if t.index() == 32 {
            t.store(words, 9);
        }
        t.barrier();
        if t.index() == 0 {
            t.store_release(words.at(4), 1);
        }
    });
    assert!(exposed(careless, RECEIVE) > 0);
    assert_eq!(exposed(careful, RECEIVE), 0);
}

#[test]
fn a_stale_value_does_not_last() {
    let spins = kernel!(|t, words| if t.index() == 0 {
        while t.load(words) == 0 {}
        t.store(words.at(15), 1);
    });
    assert_eq!(exposed(SEND, spins), 100);
}
