//! The `rankfold` command.

mod allocator;
mod allreduce;
#[cfg(feature = "cuda")]
mod bench;
mod choices;
mod info;
mod options;
mod output;
mod progress;
mod quality;
mod soak;
mod tensors;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use options::{BenchOptions, TuneOptions, TuningOption};
use rankfold::Device;

/// GPU collectives written entirely in Rust
#[derive(Parser)]
#[command(name = "rankfold", version)]
enum Command {
    /// Reduce the tensor `input` [ranks, ...] of a safetensors file over its ranks
    Allreduce(allreduce::Options),
    /// Check and time the collectives on this machine's GPUs
    Bench(BenchOptions),
    /// Measure this machine's GPUs, and write a table of the fastest algorithms
    Tune(TuneOptions),
    /// Make random collective calls and check every result, to accept a new machine
    Soak(soak::Options),
    /// Show the GPUs, which can reach which, their PTX target, and the table in use
    Info(TuningOption),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let default = |name, value| {
        if env::var_os(name).is_none() {
            // SAFETY: no other thread exists yet.
            unsafe { env::set_var(name, value) };
        }
    };
    // Ranks that share a GPU need a hardware queue each.
    default("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    let outcome = match command {
        Command::Allreduce(options) => allreduce::run(&options),
        Command::Bench(options) => {
            // The benchmark reports how long loading takes when the driver has nothing cached.
            default("CUDA_CACHE_DISABLE", "1");
            #[cfg(feature = "cuda")]
            if options.nccl.is_some() && bench::shares_gpus() {
                bench::SHARED_GPU_SETTINGS
                    .into_iter()
                    .for_each(|(name, value)| default(name, value));
            }
            bench::run(&options)
        }
        Command::Tune(options) => bench::tune(&options),
        Command::Soak(options) => soak::run(&options),
        Command::Info(option) => info::run(&option),
    };
    if let Err(error) = &outcome {
        // A file's name or contents may hold line breaks or terminal controls.
        eprintln!("rankfold: {}", format!("{error:#}").replace(char::is_control, "\u{FFFD}"));
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(not(feature = "cuda"))]
mod bench {
    use anyhow::{Context, Result};
    pub(super) use run as tune;

    pub(super) fn run<T>(_: &T) -> Result<()> {
        // In this build it fails, and names the feature.
        rankfold::Device::cuda_count().map(drop).context("timing needs a GPU")
    }
}

/// Prints a line, and fails where `println!` would panic.
fn say(line: &str) -> Result<()> {
    progress::hidden(|| writeln!(io::stdout(), "{line}")).context("cannot print")
}

/// One device for each of `world` ranks, going round all visible GPUs.
fn spread_over_gpus(world: usize) -> rankfold::Result<Vec<Device>> {
    let count = Device::cuda_count()?;
    (0..world).map(|rank| Device::cuda(rank % count.max(1))).collect()
}

/// Says where ranks run.
fn describe(devices: &[Device]) -> String {
    let mut names: Vec<_> = devices.iter().map(Device::to_string).collect();
    names.sort();
    names.dedup();
    if devices[0].is_emulated() { "the emulator".into() } else { names.join(", ") }
}
