//! The step of a set-up that makes the workspaces, and lets each rank reach all of them.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::connect::{Attempt, Memory, Setup};
use crate::backend::{Creation, Multicast};
use crate::bootstrap::{StepError, agree_with_fd};
use crate::transport::{Addresses, Group, Layout, Place, Workspace, enable_peer_access};
use crate::{Error, Link, Queue, Result};

/// Each of a participant's ranks with where it finds the others.
type Made = Vec<(Workspace, Addresses)>;

impl Setup<'_> {
    pub(super) fn make_group(
        &self,
        attempt: Attempt,
        layout: Layout,
        are_gpus_apart: bool,
    ) -> Result<Group, StepError> {
        let made = match self.memory {
            Memory::Mapped(mapping) => {
                let own = Place::Mapped(mapping.workspaces[self.first_rank]);
                let own = self.workspace(self.first_rank, &self.queues[0], layout, own);
                own.map(|own| vec![(own, mapping.addresses())])
            }
            // Only exported memory can be bound to a multicast object.
            Memory::Allocated if attempt != Attempt::Multicast => {
                self.allocate(attempt.link(), layout)
            }
            _ => self.export_and_import(attempt, layout, are_gpus_apart)?,
        };
        let (workspaces, addresses) =
            self.step(attempt, "made the workspaces", made)?.into_iter().unzip();
        let (timeout, bootstrap) = (
            self.builder.timeout.max(self.builder.timeouts().point_to_point),
            Arc::clone(&self.bootstrap),
        );
        Ok(Group { workspaces: Arc::new(workspaces), addresses, timeout, bootstrap })
    }

    /// Gives every participant the descriptors of all, of which there are `count`. One in another
    /// process brings one at most. It also gives back the handles of its own.
    pub(super) fn share_files(
        &self,
        attempt: Attempt,
        own: Result<Vec<(OwnedFd, Creation)>>,
        count: usize,
    ) -> Result<(Vec<OwnedFd>, Vec<Creation>), StepError> {
        let own =
            own.map(|own| own.into_iter().unzip()).map_err(|error| self.classify(attempt, error));
        if let Memory::Allocated = self.memory {
            return own;
        }
        let (outcome, (own, handles)) =
            own.map_or_else(|error| (Err(error), Default::default()), |own| (Ok(()), own));
        let (fd, timeout) = (own.first().map(AsFd::as_fd), self.builder.join_timeout);
        let (_, files) = agree_with_fd(&*self.bootstrap, outcome, fd, timeout)?;
        let miscounted = Error::invalid("the descriptors' number", files.len(), count);
        self.agree(attempt, if files.len() == count { Ok(()) } else { Err(miscounted) })?;
        Ok((files, handles))
    }

    fn allocate(&self, link: Link, layout: Layout) -> Result<Made> {
        if link == Link::Peer {
            enable_peer_access(self.queues)?;
        }
        let all =
            self.ranks().map(|(rank, queue)| self.workspace(rank, queue, layout, Place::New(link)));
        let all = all.collect::<Result<Vec<_>>>()?;
        let addresses = Addresses::of(all.iter().map(|each| each.address));
        Ok(all.into_iter().map(|each| (each, addresses.clone())).collect())
    }

    /// The outer error is one that all ranks know of, and the inner one is this participant's own.
    fn export_and_import(
        &self,
        attempt: Attempt,
        layout: Layout,
        are_gpus_apart: bool,
    ) -> Result<Result<Made>, StepError> {
        let (link, has_multicast) = (attempt.link(), attempt == Attempt::Multicast);
        let bytes = match has_multicast {
            true => self.size_for_multicast(are_gpus_apart, layout.bytes())?,
            false => layout.bytes(),
        };
        let own = self.queues.iter().map(|queue| queue.stream().export(link, bytes)).collect();
        let (files, handles) = self.share_files(attempt, own, self.world)?;
        let members = if has_multicast { self.bind_multicast(handles, bytes)? } else { Vec::new() };
        let mut members = members.into_iter();
        let import = |(rank, queue): (usize, &Queue)| {
            let all = files.iter().map(|file| queue.stream().import(link, file.as_fd(), bytes));
            let all = all.collect::<Result<Vec<_>>>()?;
            let mut addresses = Addresses::of(all.iter().map(|each| each.address()));
            let mut multicast: Option<Box<dyn Multicast>> = members.next();
            if let Some(member) = &mut multicast {
                addresses.multicast = member.map(&addresses.workspaces)?;
            }
            Ok((
                self.workspace(rank, queue, layout, Place::Imported(link, all, multicast))?,
                addresses,
            ))
        };
        Ok(self.ranks().map(import).collect())
    }

    fn workspace(
        &self,
        rank: usize,
        queue: &Queue,
        layout: Layout,
        place: Place,
    ) -> Result<Workspace> {
        Workspace::new(
            queue,
            rank,
            self.bootstrap.first_rank(),
            layout,
            place,
            self.builder.timeouts(),
        )
    }
}
