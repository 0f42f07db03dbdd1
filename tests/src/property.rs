//! Seeded property tests.

use std::env;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rankfold::{Algorithm, Codec, Op, Schedule};

use crate::backend::smallest_workspace;
use crate::copy_call::ELEMENT_BYTES;
use crate::data::Type;
use crate::exchange::{Exchange, Pattern, Residence};
use crate::method::{Method, OPS, wires};
use crate::norm_call::{Form, Norm};
use crate::reference::numbers::NumberType;
use crate::reference::tiles::CODECS;
use crate::script::{Collective, Registered, Step};
use crate::table::{GATHER_WAYS, Table, Thresholds, WAYS, ZERO_COPY_WAYS};

/// Runs `test` on `cases` values, and shrinks one that makes it panic.
///
/// `RANKFOLD_SEED` picks other values, and `RANKFOLD_CASES` another number of them.
pub fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seed = setting("RANKFOLD_SEED").unwrap_or(0);
    let mut runner = TestRunner::new(Config {
        cases: setting("RANKFOLD_CASES").map_or(cases, |cases| cases as u32),
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_time: 30_000,
        ..Config::default()
    });
    let outcome = runner.run(&strategy, |value| {
        test(value);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("with RANKFOLD_SEED={seed}: {failure}");
    }
}

/// A seed and a schedule for an emulator with `world` ranks.
pub fn schedules(world: usize) -> impl Strategy<Value = (u64, Schedule)> {
    let schedule = prop_oneof![
        Just(Schedule::Random),
        Just(Schedule::ReversedBlocks),
        (0..world).prop_map(Schedule::Starve),
    ];
    (0..1u64 << 32, schedule)
}

/// The size of a workspace: the smallest, or any up to 8 MiB.
pub fn workspaces(world: usize) -> impl Strategy<Value = usize> {
    prop_oneof![Just(smallest_workspace(world)), smallest_workspace(world)..8 << 20]
}

/// Any plain sum of under `max_len` elements, or of under 3000.
pub fn sum_step(world: usize, max_len: usize) -> impl Strategy<Value = Step> {
    let len =
        prop_oneof![0..40usize, 0..3000usize, 0..max_len, (0..=max_len / 8).prop_map(|n| 8 * n)];
    let misalignment = prop_oneof![Just(0u8), any::<u8>()];
    let late = proptest::option::weighted(0.2, 0..world);
    (select(&Type::ALL[..]), len, algorithms(), any::<bool>(), misalignment, late).prop_map(
        |(dtype, len, algorithm, in_place, misalignment, late)| Step {
            in_place,
            misalignment,
            late,
            ..Step::new(dtype, len, algorithm)
        },
    )
}

/// Norms of every form and option among plain all-reduces, all of them exact sums.
pub fn sums_and_norms(
    world: usize,
    max_len: usize,
    workspace_bytes: usize,
) -> impl Strategy<Value = Vec<Step>> {
    proptest::collection::vec(sum_or_norm(world, max_len, workspace_bytes), 1..6)
}

/// Calls of every kind, with every operator, algorithm, codec and wire, on buffers of both kinds.
pub fn any_steps(
    world: usize,
    max_len: usize,
    workspace_bytes: usize,
) -> impl Strategy<Value = Vec<Step>> {
    let reduction =
        prop_oneof![sum_step(world, max_len), sum_or_norm(world, max_len, workspace_bytes)]
            .prop_flat_map(move |step| {
                methods(world, step.dtype).prop_map(move |method| Step { method, ..step })
            });
    let registered = {
        use Registered::{Both, Input, Neither, Output};
        select(&[Neither, Neither, Neither, Input, Input, Output, Both, Both][..])
    };
    let step = prop_oneof![2 => reduction, 1 => other_collective(world, max_len), 2 => exchange(world, max_len)];
    let step = (step, registered).prop_map(|(step, registered)| Step { registered, ..step });
    proptest::collection::vec(step, 3..10)
}

/// Tables whose ways change among the sizes of messages of under `max_len` elements.
pub fn tables(max_len: usize) -> impl Strategy<Value = Table> {
    let ladder = move |ways: Vec<&'static str>| {
        let sizes = prop_oneof![1..200usize, 1..4 * max_len];
        let rungs = proptest::collection::btree_map(sizes, select(ways.clone()), 0..4);
        (select(ways), rungs).prop_map(|(first, rungs)| {
            [(0, first)].into_iter().chain(rungs).collect::<Thresholds>()
        })
    };
    let registered = [&ZERO_COPY_WAYS[..], &["workspace"]].concat();
    [WAYS.to_vec(), WAYS.to_vec(), registered, GATHER_WAYS.to_vec()].map(ladder).prop_map(
        |[all_reduce, norm, registered, all_gather]| Table {
            all_reduce,
            norm,
            registered,
            all_gather,
        },
    )
}

/// Any collective but an all-reduce, with about as much data as one of under `max_len` elements.
fn other_collective(world: usize, max_len: usize) -> impl Strategy<Value = Step> {
    let element_bytes = || select(&ELEMENT_BYTES[..]);
    let collective = prop_oneof![
        2 => Just(Collective::ReduceScatter),
        3 => element_bytes().prop_map(|element_bytes| Collective::AllGather { element_bytes }),
        2 => (element_bytes(), 0..world).prop_map(|(element_bytes, root)| Collective::Broadcast { element_bytes, root }),
        1 => Just(Collective::Barrier),
    ];
    (collective, sum_step(world, max_len), select(&OPS[..])).prop_map(
        move |(collective, step, op)| {
            let len = match collective {
                Collective::AllGather { element_bytes } => {
                    (4 * step.len).div_ceil(element_bytes * world)
                }
                Collective::Broadcast { element_bytes, .. } => {
                    (4 * step.len).div_ceil(element_bytes)
                }
                _ => step.len.div_ceil(world),
            };
            Step { collective, len, method: op.into(), ..step }
        },
    )
}

/// Any call that takes every element type, with about as much data as above.
pub fn exchange(world: usize, max_len: usize) -> impl Strategy<Value = Step> {
    let pattern = (0..world).prop_flat_map(|root| {
        select([&Pattern::even(root)[..], &[Pattern::Uneven, Pattern::Ring]].concat())
    });
    let factor =
        proptest::option::weighted(0.25, select(&[Residence::Host, Residence::Device][..]));
    (pattern, select(&NumberType::ALL[..]), factor, select(&OPS[..]), sum_step(world, max_len))
        .prop_map(move |(pattern, number, factor, op, step)| {
            let is_whole =
                matches!(pattern, Pattern::AllReduce | Pattern::Reduce(_) | Pattern::Ring);
            Step {
                collective: Collective::Exchange(Exchange { pattern, number, factor }),
                len: if is_whole { step.len } else { step.len.div_ceil(world) },
                method: Method { op, ..step.method },
                ..step
            }
        })
}

fn algorithms() -> impl Strategy<Value = Algorithm> {
    select(&[Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Auto][..])
}

/// Any method that is allowed for `dtype`.
fn methods(world: usize, dtype: Type) -> impl Strategy<Value = Method> {
    let ops = || select(&OPS[..]);
    let lossy = (
        select(&[Op::Sum, Op::Average][..]),
        select(&[Algorithm::TwoShot, Algorithm::Auto][..]),
        proptest::option::weighted(0.85, select(&CODECS[..])),
        select(wires(dtype)),
    );
    let others = select(&[Algorithm::Pull, Algorithm::Ring, Algorithm::Tree][..]);
    prop_oneof![
        3 => algorithms().prop_map(Method::from),
        3 => select(&[Algorithm::Pull, Algorithm::Auto][..]).prop_map(Method::from),
        4 => (ops(), others).prop_map(|(op, algorithm)| Method { op, ..algorithm.into() }),
        1 => (ops(), 1..=world + 1).prop_map(|(op, size)| Method { op, ..Method::grouped(size) }),
        2 => (ops(), algorithms()).prop_map(|(op, algorithm)| Method { op, ..algorithm.into() }),
        1 => ops().prop_map(|op| Method { op, ..Codec::Raw.into() }),
        5 => lossy.prop_map(|(op, algorithm, codec, wire)| Method { op, algorithm, codec, wire, group_size: None }),
    ]
}

fn sum_or_norm(
    world: usize,
    max_len: usize,
    workspace_bytes: usize,
) -> impl Strategy<Value = Step> {
    // A row of `f32` takes a little over 32 bytes of workspace for each value.
    let longest = max_len.clamp(8, 12_000).min(workspace_bytes / 36);
    let hidden = prop_oneof![
        1..40usize,
        1..=longest,
        (1..=longest / 8).prop_map(|n| 8 * n),
        Just(longest / 8 * 8)
    ];
    let form = select(&[Form::Fused, Form::Fused, Form::Split, Form::Unfused][..]);
    let norm = (hidden, form, any::<[bool; 3]>()).prop_map(
        |(hidden, form, [residual_in_place, bias, offset])| Norm {
            hidden,
            form,
            residual_in_place,
            bias,
            offset,
        },
    );
    (sum_step(world, max_len), proptest::option::weighted(0.75, norm)).prop_map(
        move |(step, norm)| {
            let Some(norm) = norm else { return step };
            // A short row is padded to a group of packs for each rank, so it counts as that long.
            let rows =
                (step.len + 1).div_ceil(norm.hidden.max(32 * world)) - usize::from(step.len == 0);
            norm.of(Step { len: rows, ..step })
        },
    )
}
