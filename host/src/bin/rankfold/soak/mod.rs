//! `rankfold soak`: random collectives with every result checked, planted faults, and then a search
//! for leaks.

mod calls;
mod check;
mod expected;
mod faults;
mod leaks;
mod rig;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;

use super::choices::{self, DeviceChoice, LinkChoice};
use super::progress::Progress;
use super::{describe, say};
use calls::Batch;
use rig::Rig;

/// A hang ends the run after this long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub(super) struct Options {
    /// How long to make calls for
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The same seed gives the same calls in the same order
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The most ranks in a group; they go round all visible GPUs
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u8).range(2..=16))]
    ranks: u8,
    /// How often to create and drop a group afterwards
    #[arg(long, default_value_t = 1000)]
    cycles: u32,
    /// `auto` takes the GPUs if there are any
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceChoice,
    /// Force the link; otherwise it is `peer` where that works
    #[arg(long, value_enum)]
    link: Option<LinkChoice>,
}

/// How much a group is given to do. The emulator is a thousand times slower.
#[derive(Clone, Copy)]
struct Scale {
    max_len: usize,
    calls: usize,
    runs: usize,
    batches: usize,
}

const ON_GPU: Scale = Scale { max_len: 1 << 19, calls: 64, runs: 64, batches: 8 };
const ON_EMULATOR: Scale = Scale { max_len: 1 << 12, calls: 8, runs: 4, batches: 1 };

pub(super) fn run(options: &Options) -> Result<()> {
    let devices = options.device.for_ranks(options.ranks.into())?;
    let builder = choices::builder(options.link).timeout(TIMEOUT);
    let scale = if devices[0].is_emulated() { ON_EMULATOR } else { ON_GPU };
    say(&format!("soaking {} for {} s", describe(&devices), options.seconds))?;

    let (start, seconds) = (Instant::now(), Duration::from_secs(options.seconds.into()));
    let (mut rng, mut calls, mut groups) = (fastrand::Rng::with_seed(options.seed), 0, 0);
    let mut faults = 0;
    let progress = Progress::new(options.seconds.into());
    while groups == 0 || start.elapsed() < seconds {
        let world = rng.usize(2..=devices.len());
        let workspace_bytes = [512 << 10, 4 << 20, 32 << 20][rng.usize(..3)];
        let place = format!("with seed {}, in group {groups} of {world} ranks", options.seed);
        let comms =
            builder.clone().workspace_bytes(workspace_bytes).for_devices(&devices[..world])?;
        let mut rig = Rig::new(comms, scale.max_len, &mut rng)?;
        for _ in (0..scale.batches).take_while(|&done| done == 0 || start.elapsed() < seconds) {
            let batch = Batch::random(world, scale, &mut rng);
            // The runs after it show that a reset leaves nothing behind.
            rig.run_with_fault(&batch, &mut rng).with_context(|| place.clone())?;
            faults += 1;
            rig.run(&batch, scale.runs, &mut rng).with_context(|| place.clone())?;
            calls += scale.calls * scale.runs;
            progress.reach(start.elapsed().as_secs());
            progress.describe(format!("{calls} calls"));
        }
        groups += 1;
    }
    drop(progress);
    say(&format!("{calls} calls on {groups} groups: none wrong, and no hang"))?;
    say(&format!("{faults} planted faults: every rank got an error and no result"))?;
    leaks::search(&builder, &devices[..2], options.cycles)
}
