//! The set-up of one machine's ranks, over any bootstrap.
//!
//! Every participant takes the same steps, and learns how each went for all. So a step fails on all
//! ranks or on none, and all of them fall back to the next attempt together.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Open, probe};
use crate::backend::Info;
use crate::bootstrap::{Bootstrap, Liveness, StepError, agree};
use crate::collective::{Kernels, Rank, norm};
use crate::log::{self, log};
use crate::plan::{Placement, Topology, shared_gpu};
use crate::transport::{Layout, Member};
use crate::{Communicator, CommunicatorBuilder, Error, Link, Mapping, Queue, Result};

const HOST_REMEDY: &str = "That is much slower than NVLink. Let every rank see all of the group's \
    GPUs, which `srun --gpus-per-task` and a cgroup can prevent, or ask for the host link";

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

/// One way to link the ranks, from the fastest to the surest.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    Multicast,
    Peer,
    Host,
}

/// Where the ranks are. All but the placements is the same on every rank.
struct Sites {
    placements: Vec<Placement>,
    /// Whether every rank has a whole GPU.
    are_apart: bool,
    /// Whether some have joined as threads of one process.
    has_joined_threads: bool,
    is_pcie: bool,
    /// A random number that names the group.
    token: u64,
}

impl Attempt {
    pub fn link(self) -> Link {
        if self == Self::Host { Link::Host } else { Link::Peer }
    }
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
        let (sites, rank, builder) = (self.locate()?, self.rank_in_world(), self.builder);
        let mut attempt = match builder.link {
            Some(Link::Host) => Attempt::Host,
            _ if builder.multicast && !matches!(self.memory, Memory::Mapped(_)) => {
                Attempt::Multicast
            }
            _ => Attempt::Peer,
        };
        let mut fallback = None;
        let mut ranks = loop {
            let StepError { error, is_of_link } = match self.attempt(attempt, &sites) {
                Ok(ranks) => break ranks,
                Err(failure) => failure,
            };
            attempt = match attempt {
                Attempt::Multicast if is_of_link => {
                    log::warn_user(
                        rank,
                        &format!(
                            "falling back from multicast to a store for each peer, because {error}"
                        ),
                    );
                    Attempt::Peer
                }
                Attempt::Peer if is_of_link && builder.link.is_none() => {
                    log::warn_user(
                        rank,
                        &format!(
                            "falling back from peer memory to host memory, because {error}. {HOST_REMEDY}"
                        ),
                    );
                    Attempt::Host
                }
                _ => return Err(error),
            };
            fallback = Some(error);
        };
        ranks.iter_mut().for_each(|comm| comm.fallback.clone_from(&fallback));
        let reason = match (builder.link, attempt) {
            (Some(_), _) => "it was asked for",
            (None, Attempt::Host) => "peer memory failed",
            (None, _) => "its trial exchange succeeded",
        };
        if let Memory::Exported = self.memory {
            let liveness = Liveness::exchange(&*self.bootstrap, self.builder.join_timeout)?;
            let workspace = ranks[0].rank.member.workspace();
            self.step(
                attempt,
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

    /// Finds out which ranks share a GPU, and what lies between the others.
    fn locate(&self) -> Result<Sites, StepError> {
        let site = |queue: &Queue| {
            let Info { uuid, partition, .. } = *queue.device().info();
            ((uuid, partition), (uuid, std::process::id()))
        };
        // An earlier group's failure can last until the queues of all its ranks have been seen idle.
        let drained = self.queues.iter().try_for_each(Queue::drain);
        let all = self
            .agree(Attempt::Host, drained.map(|()| Vec::from_iter(self.queues.iter().map(site))))?
            .concat();
        let uuids: BTreeSet<_> = all.iter().map(|((uuid, _), _)| *uuid).collect();
        let splits = all.iter().map(|&((uuid, part), _)| (uuid, part.map(|(_, count)| count)));
        if splits.collect::<BTreeSet<_>>().len() > uuids.len() {
            let expected = "whole GPUs, or the partitions of one split of each";
            return Err(Error::invalid("devices", "overlapping", expected).into());
        }
        let is_pcie =
            |queue: &Queue| uuids.iter().any(|&uuid| queue.device().gpu().reaches_over_pcie(uuid));
        let own = (self.queues.iter().any(is_pcie), RandomState::new().hash_one(()));
        let answers = self.agree(Attempt::Host, Ok(own))?;
        let (is_pcie, token) = (answers.iter().any(|answer| answer.0), answers[0].1);
        if is_pcie {
            log!(
                info,
                rank = self.rank_in_world(),
                "some GPUs show no sign of NVLink, so the plans are those for PCIe"
            );
        }
        let place = |(rank, queue): (usize, &Queue)| {
            let placement = match self.memory {
                Memory::Mapped(mapping) => Placement::uniform(mapping.ranks_per_gpu),
                _ => Placement::of(rank, &all),
            }
            .at_least(self.builder.least_ranks_per_gpu);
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
        let placements = self.ranks().map(place).collect();
        let placements = self.step(Attempt::Host, "found the ranks' GPUs", placements)?;
        let processes: BTreeSet<_> = all.iter().map(|(_, (_, process))| process).collect();
        let has_joined_threads =
            matches!(self.memory, Memory::Exported) && processes.len() < self.world;
        Ok(Sites {
            placements,
            has_joined_threads,
            are_apart: uuids.len() == self.world,
            is_pcie,
            token,
        })
    }

    fn attempt(&self, attempt: Attempt, sites: &Sites) -> Result<Vec<Communicator>, StepError> {
        let (builder, world, placements) = (self.builder, self.world, &sites.placements);
        let limit = if sites.are_apart { builder.max_blocks_apart } else { usize::MAX };
        let topology = Topology {
            world: world as u32,
            layout: Layout::new(builder.workspace_bytes_for(world), world),
            max_ranks_per_gpu: placements[0].max_ranks_per_gpu as u32,
            link: attempt.link(),
            is_pcie: sites.is_pcie && attempt != Attempt::Host,
            max_blocks: builder.max_blocks.min(limit).try_into().unwrap_or(u32::MAX),
        };
        let dependent_launch = self.has_dependent_launch(attempt);
        let load = |(queue, &placement): (&Queue, &Placement)| {
            // The norm alone touches no workspace.
            norm::load_alone(queue, placement.ranks_per_gpu, builder.dependent_launch)?;
            Kernels::load(queue.device(), topology, placement)
        };
        let kernels = self.queues.iter().zip(placements).map(load).collect();
        let kernels: Vec<_> = self.step(attempt, "loaded the kernels", kernels)?;
        let group = Arc::new(self.make_group(attempt, topology.layout, sites.are_apart)?);
        group.workspaces.iter().for_each(|each| each.activity.add_to_local_group(sites.token));
        let has_fusions = self.queues.iter().try_for_each(norm::fusions::load_if_linked);
        let indices = Vec::from_iter(0..self.queues.len());
        let cleared = group.reset(&indices, builder.join_timeout).and(has_fusions);
        self.step(attempt, "cleared the workspaces", cleared)?;

        let communicator = |(index, (kernels, &placement)): (usize, (Kernels, &Placement))| {
            let (workspace, addresses) = (&group.workspaces[index], &group.addresses[index]);
            let rank = Rank {
                member: Arc::new(Member::new(Arc::clone(&group), index)),
                queue: workspace.queue().clone(),
                device_comm: workspace.device_comm(
                    addresses,
                    self.first_rank + index,
                    builder.timeout,
                ),
                kernels,
                topology,
                placement,
                rules: builder.tuning.rules(topology).clone(),
                dependent_launch,
                early_blocks: Default::default(),
            };
            let open = Arc::new(Open(Arc::clone(&workspace.status)));
            Communicator {
                rank,
                open,
                settings: builder.clone(),
                has_joined_threads: sites.has_joined_threads,
                fallback: None,
            }
        };
        let mut ranks: Vec<_> =
            kernels.into_iter().zip(placements).enumerate().map(communicator).collect();
        self.step(attempt, "made a trial exchange", probe::try_link(&mut ranks, builder.timeout))?;
        Ok(ranks)
    }

    /// A grid that starts early is not ordered after the clearing of a slot through a multicast
    /// address.
    fn has_dependent_launch(&self, attempt: Attempt) -> bool {
        let has_multicast = attempt == Attempt::Multicast
            || matches!(self.memory, Memory::Mapped(mapping) if mapping.multicast.is_some());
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
    pub(super) fn step<T>(
        &self,
        attempt: Attempt,
        done: &str,
        outcome: Result<T>,
    ) -> Result<T, StepError> {
        self.agree(attempt, outcome.as_ref().map(drop).map_err(Error::clone))?;
        log!(info, rank = self.rank_in_world(), "{done}");
        Ok(outcome?)
    }

    pub(super) fn agree<T: Serialize + DeserializeOwned>(
        &self,
        attempt: Attempt,
        outcome: Result<T>,
    ) -> Result<Vec<T>, StepError> {
        let outcome = outcome.map_err(|error| self.classify(attempt, error));
        agree(&*self.bootstrap, outcome, self.builder.join_timeout)
    }

    /// Says whether the next attempt may avoid an error.
    pub(super) fn classify(&self, attempt: Attempt, error: Error) -> StepError {
        let is_of_peers = matches!(error, Error::NoPeerAccess { .. } | Error::BrokenLink { .. });
        let is_of_link = match self.memory {
            _ if attempt == Attempt::Multicast => {
                is_of_peers || matches!(error, Error::NoMulticast { .. } | Error::Driver { .. })
            }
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

    pub(super) fn ranks(&self) -> impl Iterator<Item = (usize, &Queue)> {
        (self.first_rank..).zip(self.queues)
    }

    /// Of its first rank.
    fn rank_in_world(&self) -> usize {
        self.bootstrap.first_rank() + self.first_rank
    }
}
