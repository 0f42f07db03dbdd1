//! How long eight processes take to join.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::report::Report;
use crate::say;
use rankfold::{CommunicatorBuilder, Device, Id, Link, Op, Queue};

const WORLD: usize = 8;

/// Starts each rank as this command, and reports the slowest.
pub(super) fn measure(link: Option<Link>, report: &mut Report) -> Result<()> {
    let (id, program) = (Id::new()?, std::env::current_exe()?);
    let start = |rank: usize| {
        let mut command = Command::new(&program);
        command.args(["bench", "--as-rank", &rank.to_string()]);
        command.args(link.into_iter().flat_map(|link| ["--link".into(), link.to_string()]));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdin.take().context("a rank has no input")?.write_all(&id.to_bytes())?;
        Ok(child)
    };
    let children = (0..WORLD).map(start).collect::<Result<Vec<_>>>()?;
    let mut slowest = 0.0f64;
    for (rank, child) in children.into_iter().enumerate() {
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "the process of rank {rank} failed");
        slowest = slowest.max(str::from_utf8(&output.stdout)?.trim().parse()?);
    }
    report.host_figure("join_8_processes", slowest, "s")
}

/// Reads the id, and prints the seconds of a second join. The first starts CUDA and loads the
/// kernels.
pub(super) fn run_rank(builder: &CommunicatorBuilder, rank: usize) -> Result<()> {
    let mut id = [0; 128];
    std::io::stdin().read_exact(&mut id)?;
    let queue = Queue::new(&Device::cuda(rank % Device::cuda_count()?)?)?;
    let join = || builder.join(&queue, rank, WORLD, &Id::from_bytes(id));
    let (_first, start) = (join()?, Instant::now());
    let (mut comm, seconds) = (join()?, start.elapsed().as_secs_f64());
    let mut count = queue.upload(&[1.0f32])?;
    comm.all_reduce_in_place(&mut count, Op::Sum)?;
    ensure!(count.to_vec()? == [WORLD as f32], "the ranks miscounted themselves");
    say(&seconds.to_string())
}
