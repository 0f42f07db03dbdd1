//! Generates tokens with two pipeline stages of two tensor-parallel ranks, each a process, and checks
//! them against the same model on one rank.

#[cfg_attr(feature = "cuda", path = "on_gpu.rs")]
#[cfg_attr(not(feature = "cuda"), path = "on_emulator.rs")]
mod comm;
mod model;

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use comm::Comm;
use model::{HIDDEN, LAYERS, Stage};
use rankfold::{Communicator, Id};

const SHARDS: usize = 2;
const STAGES: usize = 2;
const PROMPT: [u32; 3] = [5, 17, 42];
const NEW_TOKENS: usize = 8;

fn main() -> Result<()> {
    match env::args().nth(1) {
        Some(rank) => be_rank(rank.parse()?),
        None => start_ranks(),
    }
}

fn start_ranks() -> Result<()> {
    let (id, mut ranks) = (Id::new()?, Vec::new());
    for rank in 0..SHARDS * STAGES {
        let mut child = Command::new(env::current_exe()?)
            .arg(rank.to_string())
            .stdin(Stdio::piped())
            .spawn()?;
        child.stdin.take().context("no pipe")?.write_all(&id.to_bytes())?;
        ranks.push(child);
    }
    let statuses = ranks.iter_mut().map(|child| child.wait()).collect::<io::Result<Vec<_>>>()?;
    ensure!(statuses.iter().all(|status| status.success()), "the ranks ended with {statuses:?}");
    println!("{STAGES} stages of {SHARDS} ranks gave the tokens and the logits of one rank");
    Ok(())
}

fn be_rank(rank: usize) -> Result<()> {
    let mut id = [0; 128];
    io::stdin().read_exact(&mut id)?;
    let (stage, shard, device) = (rank / SHARDS, rank % SHARDS, comm::device(rank)?);
    let (expected_tokens, expected_logits) = on_one_rank(&device)?;

    let settings = Communicator::builder().timeout(Duration::from_secs(60));
    let mut whole = Comm::join(&settings, &device, rank, SHARDS * STAGES, Id::from_bytes(id))?;
    let (mut tensor, mut pipeline) = (whole.split(stage as u32)?, whole.split(shard as u32)?);
    let layers = stage * LAYERS / STAGES..(stage + 1) * LAYERS / STAGES;
    let (part, mut tokens) = (Stage::new(&device, layers, shard, SHARDS)?, PROMPT.to_vec());
    for expected in &expected_logits {
        let input = match stage {
            0 => part.embed(&tokens)?,
            _ => pipeline.recv::<f32>(&[tokens.len(), HIDDEN], stage - 1)?,
        };
        let output = part.forward(input, |partial| tensor.sum::<f32>(&partial))?;
        let mut token = Tensor::new(&[0u32], &device)?;
        if stage + 1 < STAGES {
            pipeline.send::<f32>(&output, stage + 1)?;
        } else {
            let logits = tensor.all_gather(&part.logits(&output)?)?;
            let error = (&logits - expected)?.abs()?.max(0)?.to_scalar::<f32>()?;
            // Only the order of the sums differs, and logits are of the order of 1.
            ensure!(error < 1e-4, "a logit is off by {error}");
            token = logits.argmax_keepdim(0)?;
        }
        tokens.extend(pipeline.sum::<u32>(&token)?.to_vec1::<u32>()?);
    }
    ensure!(tokens == expected_tokens, "rank {rank} has {tokens:?}, not {expected_tokens:?}");
    Ok(())
}

/// The tokens, and the logits that each new one was picked by.
fn on_one_rank(device: &Device) -> Result<(Vec<u32>, Vec<Tensor>)> {
    let (model, mut tokens, mut all) =
        (Stage::new(device, 0..LAYERS, 0, 1)?, PROMPT.to_vec(), Vec::new());
    for _ in 0..NEW_TOKENS {
        let logits = model.logits(&model.forward(model.embed(&tokens)?, Ok)?)?;
        tokens.push(logits.argmax(0)?.to_scalar()?);
        all.push(logits);
    }
    Ok((tokens, all))
}
