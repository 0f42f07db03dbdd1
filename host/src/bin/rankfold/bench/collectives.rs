//! The benchmark's tables of collectives.

use anyhow::Result;

use super::cases::{HIDDENS, TOKENS};
use super::report::{Report, Row};
use super::rig::{Call, Case, Rig};
use rankfold::{Algorithm, Codec, Link, Op, Reduction};

pub(super) const AUTO: Reduction = Op::Sum.using(Algorithm::Auto);

/// An op, an algo, and the call that they name.
type Way = (&'static str, &'static str, Call);

const PLAIN: &str = "allreduce";
const NORM: &str = "allreduce_residual_rmsnorm";

const ALL_REDUCES: [Way; 11] = [
    (PLAIN, "oneshot", Call::AllReduce(AUTO.using(Algorithm::OneShot))),
    (PLAIN, "twoshot", Call::AllReduce(AUTO.using(Algorithm::TwoShot))),
    (PLAIN, "raw", Call::AllReduce(AUTO.encoded(Codec::Raw))),
    (PLAIN, "pull", Call::AllReduce(AUTO.using(Algorithm::Pull))),
    (PLAIN, "auto", Call::AllReduce(AUTO)),
    (PLAIN, "zero_copy", Call::ZeroCopy),
    (NORM, "oneshot", Call::Fused(AUTO.using(Algorithm::OneShot))),
    (NORM, "twoshot", Call::Fused(AUTO.using(Algorithm::TwoShot))),
    (NORM, "pull", Call::Fused(AUTO.using(Algorithm::Pull))),
    (NORM, "auto", Call::Fused(AUTO)),
    (NORM, "split", Call::Split),
];

const OTHERS: [Way; 5] = [
    (PLAIN, "ring", Call::Ring),
    (PLAIN, "tree", Call::Tree),
    ("allgather", "auto", Call::AllGather),
    ("reducescatter", "auto", Call::ReduceScatter),
    ("broadcast", "auto", Call::Broadcast),
];

/// The cases of the peers' benchmark.
pub(super) fn all_reduces(rig: &mut Rig<'_>, report: &mut Report) -> Result<()> {
    HIDDENS.into_iter().try_for_each(|hidden| table(rig, &ALL_REDUCES, &TOKENS, hidden, report))
}

pub(super) fn others(rig: &mut Rig<'_>, report: &mut Report) -> Result<()> {
    table(rig, &[("barrier", "auto", Call::Barrier)], &[0], 0, report)?;
    table(rig, &OTHERS, &TOKENS, HIDDENS[0], report)
}

fn table(
    rig: &mut Rig<'_>,
    ways: &[Way],
    tokens: &[usize],
    hidden: usize,
    report: &mut Report,
) -> Result<()> {
    let (world, is_over_host) =
        (rig.first_rank().world_size(), rig.first_rank().link() == Link::Host);
    for &tokens in tokens {
        for &(op, algo, call) in ways {
            // Large messages would take minutes in a Lamport buffers in host memory, and no buffer
            // is registered there.
            if is_over_host && (call == Call::ZeroCopy || (tokens > 32 && algo != "auto")) {
                continue;
            }
            let op = format!("{op}{}", if is_over_host { "_host_link" } else { "" });
            let (samples, wrong) = rig.measure(Case { call, tokens, hidden })?;
            report.row(Row { op, algo: algo.into(), world, tokens, hidden, samples, wrong })?;
        }
    }
    Ok(())
}
