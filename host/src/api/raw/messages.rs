//! Sends, receives and the uneven all-to-all on bare addresses.

use std::ops::Range;

use super::DataType;
use crate::collective::{self, Call, SendRecv};
use crate::runtime::{Region, expect_len};
use crate::{Communicator, Result};

/// One send or one receive of a [`group`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Message {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) data_type: DataType,
    pub(super) peer: usize,
    pub(super) is_send: bool,
}

/// One side of an [`all_to_all_uneven`]. Both lists have an entry for each rank, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    /// Of the buffer.
    pub address: u64,
    /// The length of each part.
    pub counts: &'a [usize],
    /// Where each starts in the buffer.
    pub offsets: &'a [usize],
}

/// [`Communicator::send`] of `len` elements.
///
/// # Safety
/// See the [module](super#safety).
pub unsafe fn send(
    comm: &mut Communicator,
    input: u64,
    len: usize,
    data_type: DataType,
    peer: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe { group(comm, &[Message::send(input, len, data_type, peer)]) }
}

/// [`Communicator::recv`] of `len` elements.
///
/// # Safety
/// See the [module](super#safety).
pub unsafe fn recv(
    comm: &mut Communicator,
    output: u64,
    len: usize,
    data_type: DataType,
    peer: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe { group(comm, &[Message::recv(output, len, data_type, peer)]) }
}

/// A whole [`Group`](crate::Group) of sends and receives.
///
/// # Safety
/// See the [module](super#safety).
pub unsafe fn group(comm: &mut Communicator, messages: &[Message]) -> Result<()> {
    let checked = |&Message { address, len, data_type, peer, is_send }| {
        let argument = if is_send { "input" } else { "output" };
        // SAFETY: the caller vouches for the memory.
        let region = unsafe { Region::foreign(comm.queue(), argument, address, len, data_type)? };
        Ok(collective::Message { region, element: data_type.into(), peer, is_send })
    };
    let kind = SendRecv::new(messages.iter().map(checked).collect::<Result<_>>()?);
    comm.submit(&Call::bare(&kind, comm.queue()))
}

/// [`Communicator::all_to_all_uneven`].
///
/// # Safety
/// See the [module](super#safety), which holds for each part.
pub unsafe fn all_to_all_uneven(
    comm: &mut Communicator,
    input: Parts<'_>,
    output: Parts<'_>,
    data_type: DataType,
) -> Result<()> {
    let world = comm.world_size();
    let side = |argument, parts: Parts<'_>| -> Result<_> {
        let ranges = parts.ranges(world)?;
        let len = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        // SAFETY: only the parts are used, and the caller vouches for those.
        Ok((
            unsafe { Region::foreign(comm.queue(), argument, parts.address, len, data_type)? },
            ranges,
        ))
    };
    let ((input, sent), (output, received)) = (side("input", input)?, side("output", output)?);
    let kind =
        SendRecv::uneven_all_to_all(world, data_type.into(), (input, &sent), (output, &received))?;
    comm.submit(&Call::bare(&kind, comm.queue()))
}

impl Message {
    /// See [`send`].
    pub fn send(input: u64, len: usize, data_type: DataType, peer: usize) -> Self {
        Self { address: input, len, data_type, peer, is_send: true }
    }

    /// See [`recv`].
    pub fn recv(output: u64, len: usize, data_type: DataType, peer: usize) -> Self {
        Self { address: output, len, data_type, peer, is_send: false }
    }
}

impl Parts<'_> {
    /// An empty part's offset does not count.
    fn ranges(self, world: usize) -> Result<Vec<Range<usize>>> {
        expect_len("counts", self.counts.len(), world)?;
        expect_len("offsets", self.offsets.len(), world)?;
        let range = |(&count, &offset): (&usize, &usize)| {
            if count == 0 { 0..0 } else { offset..offset.saturating_add(count) }
        };
        Ok(self.counts.iter().zip(self.offsets).map(range).collect())
    }
}
