//! The benchmark's tables of collectives.

use anyhow::Result;

use super::cases::{HIDDENS, Selection};
use super::nccl::Collective;
use super::report::{Report, Row};
use super::rig::{Call, Case, Rig, Timing};
use rankfold::{Algorithm, Codec, Link, Op, Reduction};

pub(super) const AUTO: Reduction = Op::Sum.using(Algorithm::Auto);

/// An op, an algo, and the call that they name.
type Way = (&'static str, &'static str, Call);

const PLAIN: &str = "allreduce";
const NORM: &str = "allreduce_residual_rmsnorm";

const ALL_REDUCES: [Way; 12] = [
    (PLAIN, "oneshot", Call::AllReduce(AUTO.using(Algorithm::OneShot))),
    (PLAIN, "twoshot", Call::AllReduce(AUTO.using(Algorithm::TwoShot))),
    (PLAIN, "raw", Call::AllReduce(AUTO.encoded(Codec::Raw))),
    (PLAIN, "pull", Call::AllReduce(AUTO.using(Algorithm::Pull))),
    (PLAIN, "auto", Call::AllReduce(AUTO)),
    (PLAIN, "nccl", Call::Nccl(Collective::AllReduce)),
    (PLAIN, "zero_copy", Call::ZeroCopy),
    (NORM, "oneshot", Call::Fused(AUTO.using(Algorithm::OneShot))),
    (NORM, "twoshot", Call::Fused(AUTO.using(Algorithm::TwoShot))),
    (NORM, "pull", Call::Fused(AUTO.using(Algorithm::Pull))),
    (NORM, "auto", Call::Fused(AUTO)),
    (NORM, "split", Call::Split),
];

const OTHERS: [Way; 16] = [
    (PLAIN, "ring", Call::Ring),
    (PLAIN, "tree", Call::Tree),
    ("allgather", "auto", Call::AllGather),
    ("allgather", "nccl", Call::Nccl(Collective::AllGather)),
    ("reducescatter", "auto", Call::ReduceScatter),
    ("reducescatter", "nccl", Call::Nccl(Collective::ReduceScatter)),
    ("broadcast", "auto", Call::Broadcast),
    ("broadcast", "nccl", Call::Nccl(Collective::Broadcast)),
    ("reduce", "auto", Call::Reduce),
    ("reduce", "nccl", Call::Nccl(Collective::Reduce)),
    ("all_to_all", "auto", Call::AllToAll),
    ("all_to_all", "nccl", Call::Nccl(Collective::AllToAll)),
    ("send_recv", "auto", Call::SendRecv),
    ("send_recv", "nccl", Call::Nccl(Collective::SendRecv)),
    ("allreduce_i32", "auto", Call::IntegerAllReduce),
    ("allreduce_i32", "nccl", Call::Nccl(Collective::IntegerAllReduce)),
];

/// The cases of the peers' benchmark.
pub(super) fn all_reduces(
    rig: &mut Rig<'_>,
    rows: Selection<'_>,
    timing: Timing,
    report: &mut Report,
) -> Result<()> {
    HIDDENS
        .into_iter()
        .try_for_each(|hidden| table(rig, &ALL_REDUCES, rows, (hidden, timing), report))
}

pub(super) fn others(
    rig: &mut Rig<'_>,
    rows: Selection<'_>,
    timing: Timing,
    report: &mut Report,
) -> Result<()> {
    table(
        rig,
        &[("barrier", "auto", Call::Barrier)],
        Selection { tokens: &[0], ..rows },
        (0, timing),
        report,
    )?;
    table(rig, &OTHERS, rows, (HIDDENS[0], timing), report)
}

fn table(
    rig: &mut Rig<'_>,
    ways: &[Way],
    rows: Selection<'_>,
    (hidden, timing): (usize, Timing),
    report: &mut Report,
) -> Result<()> {
    let (world, is_over_host) =
        (rig.first_rank().world_size(), rig.first_rank().link() == Link::Host);
    for &tokens in rows.tokens {
        for &(op, algo, call) in ways.iter().filter(|way| rows.has(way.1)) {
            let is_compared = matches!(algo, "auto" | "nccl" | "zero_copy");
            if (algo == "nccl" && !rig.has_nccl()) || (timing == Timing::BackToBack && !is_compared)
            {
                continue;
            }
            // Large messages would take minutes in Lamport buffers in host memory, and no buffer
            // is registered there.
            if is_over_host && (call == Call::ZeroCopy || (tokens > 32 && !is_compared)) {
                continue;
            }
            let op = format!("{op}{}", if is_over_host { "_host_link" } else { "" });
            let (samples, wrong) = rig.measure(Case { call, tokens, hidden, timing })?;
            report.row(Row { op, algo: algo.into(), world, tokens, hidden, samples, wrong })?;
        }
    }
    Ok(())
}
