//! The outcome of a call, under the names that `cudarc::nccl::result` has.

use crate::Error;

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

/// Does nothing. No call waits for a peer, so one thread can drive several ranks without a group.
///
/// Unlike in NCCL, [`Comm::from_rank`](super::Comm::from_rank) waits for the other ranks even
/// inside a group. One thread makes several ranks with [`from_devices`](super::Comm::from_devices).
pub fn group_start() -> Result<NcclStatus, NcclError> {
    Ok(NcclStatus::Success)
}

/// Does nothing: the calls since [`group_start`] are enqueued already.
pub fn group_end() -> Result<NcclStatus, NcclError> {
    Ok(NcclStatus::Success)
}

impl PartialEq for NcclError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl Eq for NcclError {}
