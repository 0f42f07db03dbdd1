//! The part of a group that one set-up made: its workspaces, and its bootstrap for a reset.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{Addresses, InterNode, Workspace};
use crate::bootstrap::Bootstrap;
use crate::runtime::free_spare_host_memory;
use crate::{Queue, Result};

pub(crate) struct Group {
    /// Of the ranks that this set-up made: all of them, or one.
    pub workspaces: Arc<Vec<Workspace>>,
    /// Where each of those finds all workspaces.
    pub addresses: Vec<Addresses>,
    /// The longer of the two.
    pub timeout: Duration,
    pub bootstrap: Arc<dyn Bootstrap + Send + Sync>,
}

/// One rank's hold on its group, which its communicator and its graphs share.
pub(crate) struct Member {
    pub group: Arc<Group>,
    /// Of its workspace in the group.
    pub index: usize,
    /// Set if the group has other machines.
    pub inter_node: OnceLock<InterNode>,
}

impl Group {
    /// Puts the workspaces with these indices into their first state. The group's other ranks do
    /// the same at the same time, and are waited for twice, each time for up to `patience`.
    pub fn reset(&self, indices: &[usize], patience: Duration) -> Result<()> {
        let workspaces = || indices.iter().map(|&index| &self.workspaces[index]);
        let _no_replays: Vec<_> = workspaces()
            .map(|each| (each.queue().block_graphs(), each.activity.block_graphs()))
            .collect();
        workspaces().try_for_each(Workspace::drain)?;
        // A late rank still writes to its peers, so all are idle before any is cleared.
        self.bootstrap.barrier(indices, patience)?;
        let cleared =
            indices.iter().try_for_each(|&at| self.workspaces[at].reset(&self.addresses[at]));
        // No rank writes before every workspace is ready.
        self.bootstrap.barrier(indices, patience).and(cleared)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Any rank's pending kernel may write to any workspace, so each busy queue holds them all.
        for workspace in self.workspaces.iter() {
            workspace.queue().device().retired().keep(&workspace.activity, self.workspaces.clone());
        }
        self.workspaces = Arc::default();
        free_spare_host_memory();
    }
}

impl Member {
    pub fn new(group: Arc<Group>, index: usize) -> Self {
        Self { group, index, inter_node: OnceLock::new() }
    }

    #[inline]
    pub fn workspace(&self) -> &Workspace {
        &self.group.workspaces[self.index]
    }

    /// Records that a call lets the peers write to this rank's buffers.
    pub fn expose_buffers(&self) {
        let devices = self.group.workspaces.iter().map(|each| each.queue().device().clone());
        self.workspace().status.expose_to(|| devices.collect());
    }

    /// Another rank of the same set-up whose calls can hold up `queue`.
    pub fn peer_that_uses(&self, queue: &Queue) -> Option<usize> {
        let (state, workspaces) = (queue.state(), &self.group.workspaces);
        (0..workspaces.len())
            .find(|&peer| peer != self.index && state.watched.contains(&workspaces[peer].status))
    }
}
