//! The outcome of a call, under the names that `cudarc::nccl::result` has.

use crate::Error;
use crate::api::grouped;

/// Why a call failed. Where cudarc's holds NCCL's code, this holds rankfold's [`Error`].
///
/// Two are equal if they say the same.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct NcclError(#[from] pub Error);

/// How a call succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NcclStatus {
    /// It is enqueued.
    Success,
    /// Never returned.
    InProgress,
    /// Never returned.
    NumResults,
}

/// Opens a group on this thread. Groups nest.
///
/// Within one, the sends and receives of a rank progress together, behind its other calls. One thread
/// can also make several ranks with [`from_rank`](super::Comm::from_rank), and any number of calls for
/// each rank in turn.
///
/// As in NCCL, a call may then be enqueued only at the end, where cudarc does not see it. So until
/// then keep its buffers, and do not use them. [`Comm::group`](super::Comm::group) sees to that, unless it is nested in such a
/// group or in another of its own rank.
pub fn group_start() -> Result<NcclStatus, NcclError> {
    grouped::start(None);
    Ok(NcclStatus::Success)
}

/// Ends it. The outermost end enqueues all that is left, and gives the first error of that.
pub fn group_end() -> Result<NcclStatus, NcclError> {
    Ok(grouped::end(None).map(|()| NcclStatus::Success)?)
}

impl PartialEq for NcclError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl Eq for NcclError {}
