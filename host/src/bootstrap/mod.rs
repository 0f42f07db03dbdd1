//! How the ranks of a group reach each other before there is a GPU link between them.
//!
//! A [`Bootstrap`] connects *participants*: the callers that each make one or more ranks.
//!
//! | Bootstrap | Participants | Lives |
//! |---|---|---|
//! | [`InProcess`] | one, with all ranks | with the group |
//! | [`UnixBootstrap`] | each rank of a machine | with the group |
//! | [`CallerBarrier`] | each rank over a mapping | with the group |
//! | [`CallerAllGather`] | each rank of all machines | for the set-up, in which NCCL may stand in for the caller |

mod agree;
mod caller;
mod fault;
mod fixed_width;
mod hello;
mod id;
mod in_process;
mod job;
mod liveness;
mod machine;
mod unix;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rankfold_kernels::protocol::device_comm::MAX_WORLD;

pub(crate) use agree::{StepError, agree, agree_with_fd};
pub(crate) use caller::{CallerAllGather, CallerBarrier, Machines};
pub(crate) use hello::Hello;
pub use id::Id;
pub(crate) use in_process::InProcess;
pub use job::Job;
pub(crate) use liveness::Liveness;
pub(crate) use machine::machine;
pub(crate) use unix::{Key, UnixBootstrap};

use crate::{Error, Result};

/// The most that a participant in another process gives to one all-gather. Releases must agree on
/// it, to tell each other apart.
const MAX_PART_BYTES: usize = 1024;

pub(crate) trait Bootstrap {
    /// The number that the first participant's rank has in the whole world.
    fn first_rank(&self) -> usize;

    /// Gives every participant the parts of all, in rank order. Their bytes may be padded with
    /// zeros, and only a Unix socket carries descriptors.
    fn all_gather(
        &self,
        bytes: &[u8],
        fd: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<Vec<Part>>;

    /// Returns once every rank has come. This call brings `ranks`.
    fn barrier(&self, _ranks: &[usize], timeout: Duration) -> Result<()> {
        match self.all_gather(&[], None, timeout)?.iter().position(|part| !part.bytes.is_empty()) {
            Some(at) => {
                let cause = "it was registering a buffer, while this rank was in a reset".into();
                Err(Error::PeerFailed { peer: self.first_rank() + at, cause })
            }
            None => Ok(()),
        }
    }
}

/// What one participant gave to an all-gather.
#[derive(Debug)]
pub(crate) struct Part {
    pub bytes: Vec<u8>,
    pub fd: Option<OwnedFd>,
}

impl Part {
    fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.to_vec(), fd: None }
    }
}

/// Checks the number of ranks on one machine.
pub(crate) fn check_world(world_size: usize) -> Result<()> {
    if (1..=MAX_WORLD).contains(&world_size) {
        Ok(())
    } else {
        Err(Error::WorldSize { world_size })
    }
}
