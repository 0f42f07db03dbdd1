//! The set-up of one machine's ranks, over any bootstrap.
//!
//! Every participant takes the same steps, and learns how each went for all. So a step fails on all
//! ranks or on none, and all of them fall back to another link together.

use std::os::fd::AsFd;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Open, probe};
use crate::bootstrap::{Bootstrap, Liveness, StepError, agree, agree_with_fd};
use crate::collective::{Kernels, Rank, norm};
use crate::log::log;
use crate::plan::{Placement, Topology, shared_gpu};
use crate::transport::{Addresses, Group, Layout, Member, Place, Workspace, enable_peer_access};
use crate::{Communicator, CommunicatorBuilder, Error, Link, Mapping, Queue, Result};

/// One participant's part in a set-up. Its settings have passed their checks.
pub(super) struct Setup<'a> {
    pub builder: &'a CommunicatorBuilder,
    /// Of the consecutive ranks that it makes: all of them, or one.
    pub queues: &'a [Queue],
    /// The first of those. Like `world`, it counts the ranks of this machine.
    pub first_rank: usize,
    pub world: usize,
    pub bootstrap: Arc<dyn Bootstrap + Send + Sync>,
    pub memory: Memory<'a>,
}

/// Where the workspaces come from.
#[derive(Clone, Copy)]
pub(super) enum Memory<'a> {
    /// One participant allocates them all.
    Allocated,
    /// Each rank exports its own by a descriptor, and imports the others.
    Exported,
    Mapped(&'a Mapping),
}

/// Runs a whole set-up, and logs its failure. Its own exchanges never trap, since it reports them.
pub(super) fn run_setup(
    setup: impl FnOnce() -> Result<Vec<Communicator>>,
) -> Result<Vec<Communicator>> {
    let ranks = setup().inspect_err(|error| log!(error, "a set-up failed: {error}"))?;
    ranks.iter().for_each(|comm| comm.trap_if_lent(comm.queue()));
    Ok(ranks)
}

/// [`run_setup`] for one rank.
pub(super) fn run_rank_setup(setup: impl FnOnce() -> Result<Communicator>) -> Result<Communicator> {
    Ok(run_setup(|| Ok(vec![setup()?]))?.remove(0))
}

impl Setup<'_> {
    /// Loads the kernels, makes the workspaces, and proves the link with a trial exchange.
    pub fn connect(&self) -> Result<Vec<Communicator>> {
        let (placements, rank) = (self.place()?, self.rank_in_world());
        let (ranks, reason) = match (
            self.builder.link,
            self.over(self.builder.link.unwrap_or(Link::Peer), &placements),
        ) {
            (None, Err(StepError { error, is_of_link: true })) => {
                log!(warn, rank, "falling back from peer memory to host memory, because {error}");
                (self.over(Link::Host, &placements)?, "peer memory failed")
            }
            (None, ranks) => (ranks?, "its trial exchange succeeded"),
            (Some(_), ranks) => (ranks?, "it was asked for"),
        };
        if let Memory::Exported = self.memory {
            let liveness = Liveness::exchange(&*self.bootstrap, self.builder.join_timeout)?;
            let workspace = ranks[0].rank.member.workspace();
            self.step(
                "began to watch the peers",
                workspace.watch_peers(self.first_rank, liveness),
            )?;
        }
        log!(
            info,
            rank,
            world = self.world,
            "the link is {} memory, because {reason}",
            ranks[0].link()
        );
        Ok(ranks)
    }

    /// Finds out which ranks share a GPU.
    fn place(&self) -> Result<Vec<Placement>, StepError> {
        let own = self.queues.iter().map(|queue| (queue.device().info().uuid, std::process::id()));
        let all = self.agree(Ok(Vec::from_iter(own)))?.concat();
        let place = |(rank, queue): (usize, &Queue)| {
            let placement = match self.memory {
                Memory::Mapped(mapping) => Placement::uniform(mapping.ranks_per_gpu),
                _ => Placement::of(rank, &all),
            };
            log!(
                info,
                rank = self.bootstrap.first_rank() + rank,
                placement.ranks_per_gpu,
                "on {}",
                queue.device()
            );
            shared_gpu::check_hardware_queues(
                queue.device().info(),
                placement.ranks_in_process,
                1,
            )?;
            // An earlier group's failure on the queue would otherwise pass for one of the link.
            queue.synchronize_for_setup().map(|()| placement)
        };
        // An earlier group's failure can last until all its queues are idle.
        let drained = self.queues.iter().try_for_each(Queue::drain);
        self.step("found the ranks' GPUs", drained.and_then(|()| self.ranks().map(place).collect()))
    }

    fn over(&self, link: Link, placements: &[Placement]) -> Result<Vec<Communicator>, StepError> {
        let Self { builder, world, .. } = *self;
        let dependent_launch = self.has_dependent_launch();
        let load = |(queue, &placement): (&Queue, &Placement)| {
            norm::load_alone(queue, placement.ranks_per_gpu, dependent_launch)?;
            Kernels::load(queue.device(), world, link, placement)
        };
        let kernels: Vec<_> = self
            .step("loaded the kernels", self.queues.iter().zip(placements).map(load).collect())?;
        let layout = Layout::new(builder.workspace_bytes, world);
        let group = Arc::new(self.step("made the workspaces", self.make_group(link, layout)?)?);
        let indices = Vec::from_iter(0..self.queues.len());
        self.step("cleared the workspaces", group.reset(&indices, builder.join_timeout))?;

        let communicator = |(index, (kernels, &placement)): (usize, (Kernels, &Placement))| {
            let (workspace, max_ranks_per_gpu) =
                (&group.workspaces[index], placement.max_ranks_per_gpu);
            if placement.shares_gpu() {
                workspace.share_gpu();
            }
            let rank = Rank {
                member: Arc::new(Member::new(Arc::clone(&group), index)),
                device_comm: workspace.device_comm(
                    &group.addresses,
                    self.first_rank + index,
                    builder.timeout,
                ),
                kernels,
                topology: Topology {
                    world: world as u32,
                    layout,
                    max_ranks_per_gpu: max_ranks_per_gpu as u32,
                    link,
                },
                placement,
                rules: builder.tuning.rules(link, max_ranks_per_gpu > 1, world).clone(),
                dependent_launch,
            };
            let open = Arc::new(Open(Arc::clone(&workspace.status)));
            Communicator { rank, open, trap_on_failure: builder.trap_on_failure }
        };
        let mut ranks: Vec<_> =
            kernels.into_iter().zip(placements).enumerate().map(communicator).collect();
        self.step("made a trial exchange", probe::try_link(&mut ranks, builder.timeout))?;
        Ok(ranks)
    }

    /// The outer error is one that all ranks know of, and the inner one is this participant's own.
    fn make_group(&self, link: Link, layout: Layout) -> Result<Result<Group>, StepError> {
        let (queue, timeout) = (&self.queues[0], self.builder.timeout);
        let files = match self.memory {
            Memory::Exported => {
                let file = queue.stream().export(link, layout.bytes());
                let outcome = file.as_ref().map(drop).map_err(|error| self.classify(error.clone()));
                let fd = file.as_ref().ok().map(AsFd::as_fd);
                agree_with_fd(&*self.bootstrap, outcome, fd, self.builder.join_timeout)?.1
            }
            _ => Vec::new(),
        };
        let workspace = |rank, queue, place| {
            Workspace::new(queue, rank, self.bootstrap.first_rank(), layout, place, timeout)
        };
        let make = || {
            let (workspaces, addresses) = match self.memory {
                Memory::Allocated => {
                    if link == Link::Peer {
                        enable_peer_access(self.queues)?;
                    }
                    let all =
                        self.ranks().map(|(rank, queue)| workspace(rank, queue, Place::New(link)));
                    let all = all.collect::<Result<Vec<_>>>()?;
                    let addresses = Addresses::of(all.iter().map(|each| each.address));
                    (all, addresses)
                }
                Memory::Exported => {
                    if files.len() != self.world {
                        return Err(Error::invalid(
                            "the workspaces' number",
                            files.len(),
                            self.world,
                        ));
                    }
                    let all = files
                        .iter()
                        .map(|file| queue.stream().import(link, file.as_fd(), layout.bytes()));
                    let all = all.collect::<Result<Vec<_>>>()?;
                    let addresses = Addresses::of(all.iter().map(|each| each.address()));
                    let own = workspace(self.first_rank, queue, Place::Imported(link, all))?;
                    (vec![own], addresses)
                }
                Memory::Mapped(mapping) => {
                    let own = Place::Mapped(mapping.workspaces[self.first_rank]);
                    (vec![workspace(self.first_rank, queue, own)?], mapping.addresses())
                }
            };
            let (workspaces, bootstrap) = (Arc::new(workspaces), Arc::clone(&self.bootstrap));
            Ok(Group { workspaces, addresses, timeout, bootstrap })
        };
        Ok(make())
    }

    /// A grid that starts early is not ordered after the clearing of a slot through a multicast
    /// address.
    fn has_dependent_launch(&self) -> bool {
        let has_multicast =
            matches!(self.memory, Memory::Mapped(mapping) if mapping.multicast.is_some());
        if self.builder.dependent_launch && has_multicast {
            log!(
                info,
                rank = self.rank_in_world(),
                "dependent launch is off, because of multicast"
            );
        }
        self.builder.dependent_launch && !has_multicast
    }

    /// Waits for all participants, and fails unless the step went well for each.
    fn step<T>(&self, done: &str, outcome: Result<T>) -> Result<T, StepError> {
        self.agree(outcome.as_ref().map(drop).map_err(Error::clone))?;
        log!(info, rank = self.rank_in_world(), "{done}");
        Ok(outcome?)
    }

    fn agree<T: Serialize + DeserializeOwned>(
        &self,
        outcome: Result<T>,
    ) -> Result<Vec<T>, StepError> {
        let outcome = outcome.map_err(|error| self.classify(error));
        agree(&*self.bootstrap, outcome, self.builder.join_timeout)
    }

    /// Says whether host memory may avoid an error.
    fn classify(&self, error: Error) -> StepError {
        let is_of_peers = matches!(error, Error::NoPeerAccess { .. } | Error::BrokenLink { .. });
        let is_of_link = match self.memory {
            Memory::Allocated => {
                is_of_peers
                    && self.queues.iter().any(|queue| queue.device() != self.queues[0].device())
            }
            // The driver may refuse to export or import its memory.
            Memory::Exported => is_of_peers || matches!(error, Error::Driver { .. }),
            Memory::Mapped(_) => false,
        };
        StepError { error, is_of_link }
    }

    fn ranks(&self) -> impl Iterator<Item = (usize, &Queue)> {
        (self.first_rank..).zip(self.queues)
    }

    /// Of its first rank.
    fn rank_in_world(&self) -> usize {
        self.bootstrap.first_rank() + self.first_rank
    }
}
