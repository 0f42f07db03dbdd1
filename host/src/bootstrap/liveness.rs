//! Noticing that a rank of this machine has left, whichever others are still there.
//!
//! Each rank holds the writing end of a pipe, and all hold its reading end. That becomes readable
//! when the rank leaves, or its process ends. A forked child would keep the pipe open, so the ranks
//! of several processes also hold a pidfd of each, where the system has those.

use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::{Bootstrap, StepError, agree_with_fd};
use crate::{Error, Result};

/// A rank's presence. Dropping it tells the others.
pub(crate) struct Liveness {
    own: PipeWriter,
    /// The pipe of every rank, this one included, and then any pidfd of every rank.
    all: Arc<Vec<OwnedFd>>,
    world: usize,
    watcher: Option<JoinHandle<()>>,
}

impl Liveness {
    /// Every participant makes this call, and has one rank.
    pub fn exchange(bootstrap: &dyn Bootstrap, timeout: Duration) -> Result<Self, StepError> {
        let pipe = io::pipe().map_err(failed("pipe"));
        let outcome = pipe.as_ref().map(|_| process::id()).map_err(|error| error.clone().into());
        let reader = pipe.as_ref().ok().map(|(reader, _)| reader.as_fd());
        let (processes, mut all) = agree_with_fd(bootstrap, outcome, reader, timeout)?;
        if processes.iter().any(|&process| process != processes[0]) {
            let pidfd = pidfd_open(getpid(), PidfdFlags::empty());
            all.extend(
                agree_with_fd(
                    bootstrap,
                    Ok(()),
                    pidfd.as_ref().ok().map(AsFd::as_fd).or(reader),
                    timeout,
                )?
                .1,
            );
        }
        Ok(Self { own: pipe?.1, all: Arc::new(all), world: processes.len(), watcher: None })
    }

    /// A test of whether any rank other than `own_rank` has yet to leave, which outlives this.
    pub fn peers_remain(&self, own_rank: usize) -> Box<dyn Fn() -> bool + Send> {
        let (all, world) = (Arc::clone(&self.all), self.world);
        let has_left = move |rank| {
            let mut pipes = Vec::from_iter(
                all.iter().skip(rank).step_by(world).map(|pipe| PollFd::new(pipe, PollFlags::IN)),
            );
            poll(&mut pipes, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
        };
        Box::new(move || (0..world).any(|rank| rank != own_rank && !has_left(rank)))
    }

    /// Calls `on_leaving` with each rank other than `own_rank` that leaves while this lives.
    pub fn watch(
        &mut self,
        own_rank: usize,
        on_leaving: impl Fn(usize) + Send + 'static,
    ) -> Result<()> {
        let (all, world) = (Arc::clone(&self.all), self.world);
        let watch = move || {
            let (mut ranks, mut pipes): (Vec<_>, Vec<_>) = (0..world)
                .cycle()
                .zip(all.iter().map(|pipe| PollFd::new(pipe, PollFlags::IN)))
                .unzip();
            loop {
                while poll(&mut pipes, None) == Err(Errno::INTR) {}
                // A rank that has ended without a word comes before one that has left because of it.
                let with = |flags| pipes.iter().position(|pipe| pipe.revents() == flags);
                let left = with(PollFlags::HUP)
                    .or(pipes.iter().position(|pipe| !pipe.revents().is_empty()));
                let Some(left) = left.map(|at| ranks[at]).filter(|&rank| rank != own_rank) else {
                    return;
                };
                on_leaving(left);
                (ranks, pipes) =
                    ranks.into_iter().zip(pipes).filter(|&(rank, _)| rank != left).unzip();
            }
        };
        let watcher = thread::Builder::new().name("rankfold-peers".into()).spawn(watch);
        self.watcher = Some(watcher.map_err(failed("pthread_create"))?);
        Ok(())
    }
}

impl Drop for Liveness {
    fn drop(&mut self) {
        // A forked child may hold the pipe open, so closing it would not be enough.
        if self.own.write_all(&[0]).is_ok() {
            self.watcher.take().map(JoinHandle::join);
        }
    }
}

fn failed(call: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| Error::Join { cause: format!("{call} failed: {error}") }
}
