//! `rankfold info`: the GPUs, which can reach which, and the table in use.

use anyhow::Result;

use super::options::TuningOption;
use super::say;
use rankfold::{Device, Error, internal};

pub(super) fn run(option: &TuningOption) -> Result<()> {
    let tuning = option.load()?;
    say(&format!("rankfold {}", env!("CARGO_PKG_VERSION")))?;
    match Device::cuda_count() {
        Ok(count) => describe_gpus(count)?,
        Err(reason @ (Error::BuiltWithoutCuda { .. } | Error::NoGpu { .. })) => {
            say(&format!("Only the emulator is there, because {reason}."))?;
        }
        Err(error) => return Err(error.into()),
    }
    match &option.tuning {
        Some(path) => {
            say(&format!("\nTuning table {path:?}; other groups take the built-in one:"))?
        }
        None => say("\nTuning table, built in:")?,
    }
    say(tuning.to_string().trim_end())
}

fn describe_gpus(count: usize) -> Result<()> {
    let devices: Vec<_> = (0..count).map(Device::cuda).collect();
    for (ordinal, device) in devices.iter().enumerate() {
        let device = match device {
            Ok(device) => device,
            Err(error) => {
                say(&format!("GPU {ordinal} cannot be used: {error}"))?;
                continue;
            }
        };
        let mut reached = Vec::new();
        for peer in devices.iter().flatten().filter(|peer| *peer != device) {
            if internal::has_peer_access(device, peer)? {
                reached.push(format!("GPU {}", internal::ordinal(peer)));
            }
        }
        let reached = if reached.is_empty() { "no other GPU".into() } else { reached.join(", ") };
        let multiprocessors = internal::multiprocessors(device);
        say(&format!("{device}: {multiprocessors} multiprocessors, peer access to {reached}"))?;
    }
    Ok(())
}
