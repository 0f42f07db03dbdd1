//! `rankfold bench`: checks and times the collectives, by the method of the peers' benchmark.

mod cases;
mod codecs;
mod collectives;
mod flat;
mod gpt2;
mod host;
mod large;
mod links;
mod processes;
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
use rankfold::{Link, Queue};
use report::Report;
use rig::Rig;
pub(crate) use tune::run as tune;

const WORLDS: [usize; 3] = [2, 4, 8];
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn run(options: &BenchOptions) -> Result<()> {
    let builder = choices::builder(options.link).timeout(TIMEOUT).tuning(options.tuning.load()?);
    if let Some(rank) = options.as_rank {
        return processes::run_rank(&builder, rank);
    }
    let devices = spread_over_gpus(WORLDS[2])?;
    let mut report = Report::new(options.csv.as_deref())?;
    say(&format!("# {}", describe(&devices)))?;
    if let Some(gpus) = (1..devices.len()).find(|&rank| devices[rank] == devices[0]) {
        say(&format!(
            "# With more ranks than GPUs ({gpus}), the figures compare kernels and not links."
        ))?;
    }
    let runs = |part| options.only.is_empty() || options.only.contains(&part);
    // A step is one part, or one size of group of a part that has a table for each.
    let steps = |&part| match part {
        BenchPart::Allreduce | BenchPart::Collectives => WORLDS.len() as u64,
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
    if begins(BenchPart::Training) {
        report.begin_single_table()?;
        let mut bench = single::Bench::new(&queues[0], &mut report)?;
        flat::measure(&mut bench)?;
        gpt2::measure(&mut bench)?;
    }
    // Before the tables, so that it is the one to load their kernels.
    if begins(BenchPart::Host) {
        host::measure(&builder, &devices, &mut report)?;
    }
    let has_tables = runs(BenchPart::Allreduce) || runs(BenchPart::Collectives);
    let inputs = cases::Inputs::random(if has_tables { devices.len() } else { 2 });
    for (done, world) in WORLDS.into_iter().enumerate().filter(|_| has_tables) {
        let ranks = builder.for_queues(&queues[..world])?;
        let (link, tables) = (ranks[0].link(), WORLDS.len());
        report.begin_table(&format!(
            "{world} ranks, {link} memory (table {} of {tables})",
            done + 1
        ))?;
        let mut rig = Rig::new(ranks, &inputs)?;
        if begins(BenchPart::Allreduce) {
            collectives::all_reduces(&mut rig, &mut report)?;
        }
        if begins(BenchPart::Collectives) {
            collectives::others(&mut rig, &mut report)?;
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
    if begins(BenchPart::Processes) {
        processes::measure(options.link.map(Into::into), &mut report)?;
    }
    let wrong = report.finish()?;
    ensure!(wrong == 0, "{wrong} cases gave wrong results");
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
