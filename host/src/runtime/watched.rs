//! The communicators whose failures a queue reports: those that run on it, or that its work
//! follows.
//!
//! The list lies in host memory, where an optimizer's kernel walks it. So a graph that was captured
//! earlier sees the communicators of the moment. A node has the address of a status word or 0, and
//! that of the next node or 0. Nodes are used again, and never freed before their queue.

use std::sync::Arc;

use super::Status;
use crate::backend::{HostWords, Stream};
use crate::{Device, Result};

#[derive(Default)]
pub(crate) struct Watched(Vec<Node>);

struct Node {
    words: Box<dyn HostWords>,
    status: Option<Arc<Status>>,
    /// The status's count of resets when a wait of this queue last reported its failure.
    reported_at: Option<u64>,
}

impl Watched {
    /// The address of the first node.
    pub fn head(&mut self, stream: &dyn Stream) -> Result<u64> {
        if self.0.is_empty() {
            self.grow(stream)?;
        }
        Ok(self.0[0].words.address())
    }

    pub fn add(&mut self, stream: &dyn Stream, status: &Arc<Status>) -> Result<()> {
        if self.contains(status) {
            return Ok(());
        }
        let node = match self.0.iter().position(|node| node.status.is_none()) {
            Some(free) => &mut self.0[free],
            None => self.grow(stream)?,
        };
        (node.status, node.reported_at) = (Some(Arc::clone(status)), None);
        node.words.set_pair(0, status.address());
        Ok(())
    }

    pub fn contains(&self, status: &Arc<Status>) -> bool {
        self.statuses().any(|watched| Arc::ptr_eq(watched, status))
    }

    pub fn is_empty(&self) -> bool {
        self.statuses().next().is_none()
    }

    /// Gives the first failure. One whose communicator is gone lasts until a wait has reported it.
    pub fn check(&mut self, is_wait: bool) -> Result<()> {
        self.remove_spent(|_| false);
        for node in &mut self.0 {
            let Some(status) = &node.status else { continue };
            status.check().inspect_err(|_| {
                if is_wait {
                    node.reported_at = Some(status.resets());
                }
            })?;
        }
        Ok(())
    }

    /// Lets go of those that have nothing more to tell. A failure for which `is_known` holds counts
    /// as reported.
    pub fn remove_spent(&mut self, is_known: fn(&Status) -> bool) {
        for node in &mut self.0 {
            if node.status.as_ref().is_some_and(|status| {
                status.is_spent(node.reported_at == Some(status.resets()) || is_known(status))
            }) {
                node.words.set_pair(0, 0);
                node.status = None;
            }
        }
    }

    /// See [`Status::late_writers`].
    pub fn late_writers(&self) -> Vec<Device> {
        self.statuses().flat_map(|status| status.late_writers()).cloned().collect()
    }

    fn statuses(&self) -> impl Iterator<Item = &Arc<Status>> {
        self.0.iter().filter_map(|node| node.status.as_ref())
    }

    fn grow(&mut self, stream: &dyn Stream) -> Result<&mut Node> {
        let words = stream.host_words()?;
        if let Some(last) = self.0.last_mut() {
            last.words.set_pair(1, words.address());
        }
        Ok(self.0.push_mut(Node { words, status: None, reported_at: None }))
    }
}
