//! The steps that put a group's workspaces behind one multicast address.

use std::os::fd::AsFd;

use super::connect::{Attempt, Setup};
use crate::backend::{Creation, Multicast};
use crate::bootstrap::StepError;
use crate::{Error, Result};

impl Setup<'_> {
    /// Agrees that multicast is possible, and gives the size that it needs for `bytes`.
    pub(super) fn size_for_multicast(
        &self,
        are_gpus_apart: bool,
        bytes: usize,
    ) -> Result<usize, StepError> {
        let granularity = |queue: &crate::Queue| {
            let reason = match queue.device().info().has_multicast {
                _ if self.world == 1 => "there is no peer".into(),
                _ if !are_gpus_apart => "some ranks share a GPU".into(),
                false => format!("{} has none", queue.device()),
                true => return queue.stream().multicast_granularity(self.world, bytes),
            };
            Err(Error::NoMulticast { reason })
        };
        let own = self.queues.iter().map(granularity).collect::<Result<Vec<_>>>();
        let all = self.agree(Attempt::Multicast, own)?.concat();
        Ok(bytes.next_multiple_of(all.into_iter().max().unwrap_or(1)))
    }

    /// Binds each rank's workspace to a new object. It is ready to be mapped.
    pub(super) fn bind_multicast(
        &self,
        workspaces: Vec<Creation>,
        bytes: usize,
    ) -> Result<Vec<Box<dyn Multicast>>, StepError> {
        let (attempt, first) = (Attempt::Multicast, self.queues[0].stream());
        let created = (self.first_rank == 0).then(|| first.create_multicast(self.world, bytes));
        let (mut files, _held) = self.share_files(attempt, created.into_iter().collect(), 1)?;
        let object = files.remove(0);
        let join =
            |queue: &crate::Queue| queue.stream().join_multicast(object.as_fd(), self.world, bytes);
        // Binding blocks, with no deadline, until every GPU has been added.
        let mut members: Vec<_> = self.step(
            attempt,
            "added its GPU to the multicast object",
            self.queues.iter().map(join).collect(),
        )?;
        let mut own = members.iter_mut().zip(workspaces);
        self.step(
            attempt,
            "bound its workspace",
            own.try_for_each(|(member, workspace)| member.bind(workspace)),
        )?;
        Ok(members)
    }
}
