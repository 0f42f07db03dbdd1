//! A group's settings, and their limits.

use std::time::Duration;

use crate::bootstrap::check_world;
use crate::runtime::Timeouts;
use crate::transport::layout::{self, Layout};
use crate::{Error, Link, Result, Tuning};

const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The settings of a group of [`Communicator`](crate::Communicator)s.
///
/// ```
/// use rankfold::{Communicator, Device, Link};
///
/// let device = Device::auto()?;
/// let ranks = Communicator::builder()
///     .timeout(std::time::Duration::from_secs(30))
///     .workspace_bytes(4 << 20)
///     .link(Link::Host)
///     .for_devices(&[device.clone(), device])?;
/// assert_eq!((ranks[1].rank(), ranks[1].link()), (1, Link::Host));
/// # Ok::<(), rankfold::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CommunicatorBuilder {
    pub(super) timeout: Duration,
    pub(super) join_timeout: Duration,
    point_to_point_timeout: Option<Duration>,
    workspace_bytes: Option<usize>,
    pub(super) dependent_launch: bool,
    pub(super) multicast: bool,
    pub(super) max_blocks: usize,
    /// A further limit, which holds only if each rank has a GPU of its own.
    pub(super) max_blocks_apart: usize,
    pub(super) trap_on_failure: bool,
    pub(super) trap_delay: Duration,
    pub(super) link: Option<Link>,
    pub(super) tuning: Tuning,
    pub(super) nccl_library: Option<std::path::PathBuf>,
    /// For the parts of a split, which share GPUs with each other: the most ranks of the whole on one.
    pub(super) least_ranks_per_gpu: usize,
}

impl Default for CommunicatorBuilder {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            point_to_point_timeout: None,
            workspace_bytes: None,
            least_ranks_per_gpu: 1,
            dependent_launch: true,
            join_timeout: Duration::from_secs(300),
            multicast: false,
            max_blocks: usize::MAX,
            max_blocks_apart: usize::MAX,
            trap_on_failure: true,
            trap_delay: Duration::ZERO,
            link: None,
            nccl_library: None,
            tuning: Tuning::default(),
        }
    }
}

impl CommunicatorBuilder {
    /// How long a rank waits for another before it gives up, from 1 ms to a year.
    ///
    /// The default of 5 minutes outlasts a peer that is compiling or writing a checkpoint.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The same for a receive that waits for its send, or a send for its receive. Unless set, it is the
    /// [`timeout`](Self::timeout). Raise it for a pipeline whose stages wait for each other longer than
    /// the ranks of a collective do.
    pub fn point_to_point_timeout(self, timeout: Duration) -> Self {
        Self { point_to_point_timeout: Some(timeout), ..self }
    }

    /// How long each step of [joining](Self::join) waits for the other ranks, in the same range. It
    /// is 5 minutes unless set.
    pub fn join_timeout(self, join_timeout: Duration) -> Self {
        Self { join_timeout, ..self }
    }

    /// Whether a call that fails on a stream of your own prints the cause and then traps. It does
    /// unless set. Your own waits and copies then fail, which they otherwise would not, but the
    /// CUDA context is lost. An [abort](crate::AbortHandle) never traps, and nor does a call on a
    /// queue that rankfold made, unless a `GradientSync` ties that queue to a stream of yours.
    ///
    /// Turn it off only if you ask rankfold, by [`Queue::synchronize`](crate::Queue::synchronize)
    /// or `Comm::check`, before you use any result.
    pub fn trap_on_failure(self, trap_on_failure: bool) -> Self {
        Self { trap_on_failure, ..self }
    }

    /// How long a call that has failed holds its stream before it traps, which is not at all unless set.
    /// A watchdog that [aborts](crate::AbortHandle) the rank within that time keeps the CUDA context.
    ///
    /// Processes that share a GPU trap in turn: each adds 3 seconds for every one before it.
    pub fn trap_delay(self, trap_delay: Duration) -> Self {
        Self { trap_delay, ..self }
    }

    /// The NCCL that joins several machines. Unless set, the system's loader finds `libnccl.so.2`.
    /// Loading a library runs its code.
    #[cfg(feature = "nccl")]
    pub fn nccl_library(self, path: impl Into<std::path::PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }

    /// The most memory that each rank takes: from 256 KiB, and 32 KiB for each rank, to 16 GiB. Unless
    /// set, it is 32 MiB for up to two ranks and 64 MiB for more. Messages of any size go through it in chunks.
    pub fn workspace_bytes(self, workspace_bytes: usize) -> Self {
        Self { workspace_bytes: Some(workspace_bytes), ..self }
    }

    /// Whether calls use programmatic dependent launch, which overlaps a call's start with the end
    /// of the kernel before it. It is on unless set, and needs sm_90 and CUDA 12.3.
    ///
    /// Where ranks share a GPU, turn it off if your own kernels use it too: one that starts early
    /// behind a waiting rank can keep a late rank from becoming resident.
    pub fn dependent_launch(self, dependent_launch: bool) -> Self {
        Self { dependent_launch, ..self }
    }

    /// The most blocks that move a call's data, so that kernels on other streams keep the remaining
    /// multiprocessors. One more block checks the call. It is the same on every rank, and there is no
    /// limit unless it is set.
    pub fn max_blocks(self, max_blocks: usize) -> Self {
        Self { max_blocks, ..self }
    }

    #[cfg(feature = "c-interface")]
    pub(crate) fn max_blocks_apart(self, max_blocks_apart: usize) -> Self {
        Self { max_blocks_apart, ..self }
    }

    /// Whether to put the workspaces behind a multicast address, with which one store of a small call
    /// replaces those to each peer. It is off unless set, because it has run on the emulator only.
    ///
    /// It needs an NVSwitch, sm_90 and a GPU for each rank. Otherwise the group does without, and
    /// [says why](crate::Communicator::fallback_cause). With it there is no [dependent
    /// launch](Self::dependent_launch), no buffer is registered, and a drop can wait.
    pub fn multicast(self, multicast: bool) -> Self {
        Self { multicast, ..self }
    }

    /// Forces the link. Unless set, a group takes [`Link::Peer`] if all its GPUs have peer access
    /// and a trial exchange over it works, and [`Link::Host`] otherwise.
    ///
    /// Pinned memory goes back to the system once the group is gone and no rank of the process has
    /// a call pending. The drop or the wait that frees it waits for the GPUs' other kernels.
    pub fn link(self, link: Link) -> Self {
        Self { link: Some(link), ..self }
    }

    /// The table that [`Algorithm::Auto`](crate::Algorithm::Auto) picks from. Every rank needs the
    /// same, and set-up checks that.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    pub(super) fn timeouts(&self) -> Timeouts {
        Timeouts {
            collective: self.timeout,
            point_to_point: self.point_to_point_timeout.unwrap_or(self.timeout),
        }
    }

    /// For `world` ranks on one machine.
    pub(super) fn workspace_bytes_for(&self, world: usize) -> usize {
        self.workspace_bytes.unwrap_or(Layout::default_bytes(world))
    }

    /// Checks them for `world` ranks on one machine.
    pub(super) fn check(&self, workspace_bytes: usize, world: usize) -> Result<()> {
        check_world(world)?;
        for (argument, timeout) in [
            ("timeout", self.timeout),
            ("join_timeout", self.join_timeout),
            ("point_to_point_timeout", self.timeouts().point_to_point),
        ] {
            if !(Duration::from_millis(1)..=MAX_TIMEOUT).contains(&timeout) {
                return Err(Error::invalid(
                    argument,
                    format!("{timeout:?}"),
                    "from 1 ms to a year",
                ));
            }
        }
        if self.max_blocks == 0 {
            return Err(Error::invalid("max_blocks", 0, "1 or more"));
        }
        let least = Layout::min_bytes(world);
        if !(least..=layout::MAX_BYTES).contains(&workspace_bytes) {
            let expected = format!("from {} KiB to 16 GiB", least >> 10);
            return Err(Error::invalid("workspace_bytes", workspace_bytes, expected));
        }
        Ok(())
    }
}
