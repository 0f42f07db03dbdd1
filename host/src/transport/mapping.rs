//! A workspace that the caller has mapped, as NVSwitch and multi-node NVLink systems provide one.

use rankfold_kernels::Pack;

use super::workspace::Addresses;
use crate::{Error, Queue, Result, View};

/// Every rank's workspace as one rank's GPU sees it, for
/// [`CommunicatorBuilder::for_mapping`](crate::CommunicatorBuilder::for_mapping).
#[derive(Clone, Debug)]
#[must_use]
pub struct Mapping {
    pub(crate) workspaces: Vec<u64>,
    pub(crate) bytes: usize,
    pub(crate) multicast: Option<u64>,
    pub(crate) ranks_per_gpu: usize,
}

impl Mapping {
    /// The device address of each rank's workspace, in rank order and aligned to 16 bytes. Each has
    /// `bytes`, within the limits of
    /// [`workspace_bytes`](crate::CommunicatorBuilder::workspace_bytes), and every rank gives the
    /// same number.
    pub fn new(workspaces: &[u64], bytes: usize) -> Self {
        Self { workspaces: workspaces.to_vec(), bytes, multicast: None, ranks_per_gpu: 1 }
    }

    /// An address whose stores land at the same offset in every rank's workspace. One store then
    /// replaces the stores to each peer. It needs sm_90, and every rank gives one or none does.
    /// It turns [dependent launch](crate::CommunicatorBuilder::dependent_launch) off.
    ///
    /// This path has run on the emulator only, and not yet on hardware.
    pub fn multicast(self, address: u64) -> Self {
        Self { multicast: Some(address), ..self }
    }

    /// The most ranks that share one GPU; 1 unless set. Every rank gives the same number.
    pub fn ranks_per_gpu(self, ranks_per_gpu: usize) -> Self {
        Self { ranks_per_gpu, ..self }
    }

    /// Checks all that can be checked without touching the memory.
    pub(crate) fn check(&self, queue: &Queue, rank: usize) -> Result<()> {
        let world = self.workspaces.len();
        let &own = self
            .workspaces
            .get(rank)
            .ok_or_else(|| Error::invalid("rank", rank, format!("below {world}")))?;
        if !(1..=world).contains(&self.ranks_per_gpu) {
            return Err(Error::invalid(
                "ranks_per_gpu",
                self.ranks_per_gpu,
                format!("from 1 to {world}"),
            ));
        }
        let mut starts: Vec<_> = self.workspaces.iter().copied().chain(self.multicast).collect();
        starts.sort_unstable();
        if let Some(bad) =
            starts.iter().find(|&&start| start == 0 || !start.is_multiple_of(Pack::BYTES))
        {
            return Err(Error::invalid(
                "mapping",
                format!("at {bad:#x}"),
                "aligned to 16 bytes, and not 0",
            ));
        }
        if let Some(pair) = starts.windows(2).find(|pair| pair[1] - pair[0] < self.bytes as u64) {
            let actual = format!("at {:#x} and {:#x}", pair[0], pair[1]);
            return Err(Error::invalid("mapping", actual, format!("{} bytes apart", self.bytes)));
        }
        if self.multicast.is_some() && !queue.device().has_clusters() {
            return Err(Error::invalid(
                "multicast",
                format!("given for {}", queue.device()),
                "used with sm_90 or newer",
            ));
        }
        // SAFETY: the view is made only for its check of the device, and is not used.
        unsafe { View::<u8>::from_raw_parts(queue, own, self.bytes) }.map(drop)
    }

    pub(crate) fn addresses(&self) -> Addresses {
        Addresses { workspaces: self.workspaces.clone(), multicast: self.multicast.unwrap_or(0) }
    }
}
