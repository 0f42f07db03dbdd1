//! `rankfold bench`: checks and times the collectives, by the method of the peers' benchmark.

mod cases;
mod codecs;
mod collectives;
mod cublas;
mod decoder;
mod flat;
mod fusions;
mod gpt2;
mod host;
mod large;
mod links;
mod matvec;
mod mixed;
mod nccl;
mod overlap;
mod processes;
mod producer;
mod report;
mod rig;
mod single;
mod stopwatch;
mod tune;

use std::time::Duration;

use anyhow::{Result, ensure};

use super::options::{BenchOptions, BenchPart};
use super::progress::Progress;
use super::{choices, describe, say, spread_over_gpus};
use clap::ValueEnum;
pub(crate) use nccl::SHARED_GPU_SETTINGS;
use rankfold::internal::timing::nccl::Nccl;
use rankfold::{Device, Link, Queue};
use report::Report;
use rig::{Rig, Timing};
pub(crate) use tune::run as tune;

const MOST_RANKS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn run(options: &BenchOptions) -> Result<()> {
    let builder = choices::builder(options.link).timeout(TIMEOUT).tuning(options.tuning.load()?);
    let builder = builder.multicast(options.multicast);
    if let Some(rank) = options.as_rank {
        return processes::run_rank(&builder, rank);
    }
    let devices = spread_over_gpus(MOST_RANKS)?;
    let mut report = Report::new(options.csv.as_deref())?;
    say(&format!("# {}", describe(&devices)))?;
    let nccl = options.nccl.as_ref().map(|path| Nccl::load(path.as_deref())).transpose()?;
    if let Some(nccl) = nccl {
        let (version, whose) = (nccl.version(), if nccl.is_rankfold { ", rankfold's" } else { "" });
        let (major, minor, patch) = (version / 10_000, version / 100 % 100, version % 100);
        say(&format!("# NCCL {major}.{minor}.{patch}{whose}"))?;
    }
    if let Some(gpus) = (1..devices.len()).find(|&rank| devices[rank] == devices[0]) {
        say(&format!(
            "# With more ranks than GPUs ({gpus}), the figures compare kernels and not links."
        ))?;
    }
    let runs = |part| options.only.is_empty() || options.only.contains(&part);
    let worlds = || options.ranks.iter().copied().map(usize::from);
    let tokens = Vec::from_iter(options.tokens.iter().copied().map(usize::from));
    let rows = cases::Selection { tokens: &tokens, algos: &options.algos };
    // A step is one part, or one size of group of a part that has a table for each.
    let steps = |&part| match part {
        BenchPart::Allreduce | BenchPart::Collectives | BenchPart::Fusions | BenchPart::Decoder => {
            worlds().len() as u64
        }
        _ => 1,
    };
    let progress = Progress::new(
        BenchPart::value_variants().iter().filter(|&&part| runs(part)).map(steps).sum(),
    );
    let begins = |part: BenchPart| {
        if runs(part) {
            progress.begin_step(format!("{part:?}").to_lowercase());
        }
        runs(part)
    };
    // The peers are timed on the first streams of a fresh process. On streams that come after many
    // others, an H100 can take 0.2 µs more for a launch and 1 µs more for a fence.
    let queues = devices.iter().map(Queue::new).collect::<Result<Vec<_>, _>>()?;
    let group = |world: usize| match options.partitions {
        true => builder.for_devices(&on_own_multiprocessors(world)?),
        false => builder.for_queues(&queues[..world]),
    };
    if begins(BenchPart::Training) {
        report.begin_single_table()?;
        let mut bench = single::Bench::new(&queues[0], &mut report)?;
        flat::measure(&mut bench)?;
        gpt2::measure(&mut bench)?;
        mixed::measure_step(&mut bench)?;
    }
    // Before the tables, so that it is the one to load their kernels.
    if begins(BenchPart::Host) {
        host::measure(&builder, &devices, &mut report)?;
        if let Some(nccl) = nccl {
            host::through_c_interface(nccl, &queues[..2], &mut report)?;
        }
    }
    let has_tables = runs(BenchPart::Allreduce) || runs(BenchPart::Collectives);
    let needs_all_ranks = has_tables || runs(BenchPart::Fusions) || runs(BenchPart::Decoder);
    let inputs = cases::Inputs::random(if needs_all_ranks { devices.len() } else { 2 });
    for world in worlds().filter(|_| has_tables) {
        let mut rig = Rig::new(group(world)?, &inputs, nccl)?;
        let title = format!("{world} ranks, {} memory", rig.first_rank().link());
        let (has_all_reduces, has_others) =
            (begins(BenchPart::Allreduce), begins(BenchPart::Collectives));
        for timing in [Timing::BehindProducer, Timing::BackToBack] {
            match timing {
                Timing::BehindProducer => {
                    report.begin_table(&format!("{title}, behind a producer"))?
                }
                Timing::BackToBack => report.begin_back_to_back_table(&title)?,
            }
            if has_all_reduces {
                collectives::all_reduces(&mut rig, rows, timing, &mut report)?;
            }
            if has_others {
                collectives::others(&mut rig, rows, timing, &mut report)?;
            }
        }
    }
    for world in worlds().filter(|_| begins(BenchPart::Fusions)) {
        report.begin_table(&format!("{world} ranks, the norm's fusions behind a producer"))?;
        fusions::measure(group(world)?, &inputs, rows, &mut report)?;
    }
    match (runs(BenchPart::Decoder) || runs(BenchPart::Overlap)).then(cublas::load) {
        Some(Ok(library)) => {
            for world in worlds().filter(|_| begins(BenchPart::Decoder)) {
                report.begin_table(&format!("{world} ranks, a decoder layer with cuBLAS"))?;
                let ranks = builder.for_devices(&on_own_multiprocessors(world)?)?;
                decoder::measure(ranks, (library, nccl), &inputs, &mut report)?;
            }
            if begins(BenchPart::Overlap) {
                overlap::measure(
                    &builder,
                    &on_own_multiprocessors(2)?,
                    (library, nccl),
                    &inputs,
                    &mut report,
                )?;
            }
        }
        Some(Err(missing)) if options.only.is_empty() => {
            say(&format!("# No decoder or overlap: {missing}"))?
        }
        Some(Err(missing)) => return Err(missing),
        None => {}
    }
    if begins(BenchPart::Matvec) {
        report.begin_table("one token's product and its all-reduce, behind a producer")?;
        for ranks in worlds().filter(|world| [2, 4].contains(world)).map(group) {
            match ranks? {
                ranks if ranks[0].link() != Link::Peer => say("# Its kernels need peer memory.")?,
                ranks if ranks.len() == 2 => matvec::measure::<2>(ranks, &mut report)?,
                ranks => matvec::measure::<4>(ranks, &mut report)?,
            }
        }
    }
    if begins(BenchPart::Large) {
        report.begin_table("2 ranks, with large messages")?;
        large::measure(builder.for_devices(&devices[..2])?, &inputs, &mut report)?;
    }
    if begins(BenchPart::Links) {
        report.begin_table("2 ranks, with each codec")?;
        let ranks = builder.for_devices(&devices[..2])?;
        let also_host = options.link.is_none() && ranks[0].link() != Link::Host;
        links::measure(ranks, &inputs, &mut report)?;
        if also_host {
            links::measure(
                builder.clone().link(Link::Host).for_devices(&devices[..2])?,
                &inputs,
                &mut report,
            )?;
        }
    }
    if begins(BenchPart::Codecs) {
        report.begin_single_table()?;
        codecs::measure(&devices[0], &inputs, &mut report)?;
    }
    #[cfg(feature = "cudarc")]
    if runs(BenchPart::Host) {
        host::through_cudarc::measure(&builder, [&devices[0], &devices[1]], &mut report)?;
    }
    // Behind all that is timed, since it makes a group.
    if runs(BenchPart::Training) {
        mixed::measure_memory(&builder.for_queues(&queues)?[0], &mut report)?;
    }
    if begins(BenchPart::Processes) {
        processes::measure(options.link.map(Into::into), &mut report)?;
    }
    let wrong = report.finish()?;
    ensure!(wrong == 0, "{wrong} cases gave wrong results");
    Ok(())
}

/// Whether the largest group has more ranks than there are GPUs. It does not start CUDA, whose threads
/// would make it unsafe to set variables.
pub(crate) fn shares_gpus() -> bool {
    let present = std::fs::read_dir("/dev").into_iter().flatten().flatten().filter(|entry| {
        entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix("nvidia")?.parse::<u32>().ok())
            .is_some()
    });
    let visible =
        std::env::var("CUDA_VISIBLE_DEVICES").map_or(usize::MAX, |list| list.split(',').count());
    present.count().min(visible) < MOST_RANKS
}

/// A GPU for each rank if there are enough, or else a partition of one.
fn on_own_multiprocessors(world: usize) -> rankfold::Result<Vec<Device>> {
    let gpus = Device::cuda_count()?.min(world);
    let each = world.div_ceil(gpus);
    let device = |rank: usize| match Device::cuda(rank % gpus)? {
        whole if each == 1 => Ok(whole),
        whole => Ok(whole.partitions(each)?.swap_remove(rank / gpus)),
    };
    (0..world).map(device).collect()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
