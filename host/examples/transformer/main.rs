//! Trains a small transformer on a text file: in `f32` on one rank, and in `bf16` on 2 and 4 ranks with the
//! optimizer sharded and not. Each run is also stopped halfway and resumed.
//!
//! The forward and backward passes run on the host, where your own kernels would be. The accumulation, the
//! exchange, the clipping and the optimizer run on the device.

pub(crate) mod model;
pub(crate) mod run;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rankfold::Device;
use run::{Run, Settings};

/// The ranks and the settings of each run. The first is the one that the others should follow.
pub const RUNS: [(usize, Settings); 5] = [
    (1, Settings { is_bf16: false, is_sharded: false }),
    (2, Settings { is_bf16: true, is_sharded: false }),
    (2, Settings { is_bf16: true, is_sharded: true }),
    (4, Settings { is_bf16: true, is_sharded: false }),
    (4, Settings { is_bf16: true, is_sharded: true }),
];

#[derive(Parser)]
struct Options {
    /// The text to learn. Its last tenth only measures the loss
    text: PathBuf,
    #[arg(long, default_value_t = 200)]
    steps: u64,
}

fn main() -> Result<()> {
    let Options { text, steps } = Options::parse();
    let text =
        fs::read_to_string(&text).with_context(|| format!("cannot read {}", text.display()))?;
    println!(
        "{:>6}{:>6}{:>9}{:>12}{:>9}{:>9}",
        "ranks", "type", "sharded", "first loss", "halfway", "last"
    );
    for (world, settings) in RUNS {
        let [first, halfway, last] = train_and_resume(&devices(world)?, settings, &text, steps)?;
        let dtype = if settings.is_bf16 { "bf16" } else { "f32" };
        println!(
            "{world:>6}{dtype:>6}{:>9}{first:>12.4}{halfway:>9.4}{last:>9.4}",
            settings.is_sharded
        );
    }
    println!("Each run ended with the same bits when it was stopped halfway and resumed.");
    Ok(())
}

/// The loss at the start, halfway and at the end. It fails unless a run that resumes from halfway ends alike.
pub fn train_and_resume(
    devices: &[Device],
    settings: Settings,
    text: &str,
    steps: u64,
) -> Result<[f32; 3]> {
    let tokens = model::tokens(text);
    let (seen, unseen) = tokens.split_at(tokens.len() - tokens.len() / 10);
    ensure!(
        unseen.len() > model::CONTEXT,
        "the text has {} characters, but needs {}",
        tokens.len(),
        10 * model::CONTEXT + 10
    );

    let mut run = Run::new(devices, settings)?;
    let first = run.loss(unseen)?;
    run.train(seen, steps / 2)?;
    let (halfway, checkpoint) = (run.loss(unseen)?, run.checkpoint()?);
    run.train(seen, steps - steps / 2)?;
    let (last, end) = (run.loss(unseen)?, run.checkpoint()?);
    drop(run);

    let mut resumed = Run::new(devices, settings)?;
    resumed.resume(&checkpoint)?;
    resumed.train(seen, steps - steps / 2)?;
    ensure!(resumed.checkpoint()? == end, "the resumed run has ended with other bits");
    Ok([first, halfway, last])
}

/// Spreads the ranks over the GPUs, or else puts them on the emulator.
fn devices(world: usize) -> rankfold::Result<Vec<Device>> {
    let first = Device::auto()?;
    if first.is_emulated() {
        return Ok(vec![first; world]);
    }
    let gpus = Device::cuda_count()?;
    (0..world).map(|rank| Device::cuda(rank % gpus)).collect()
}
