//! The calls that `cudarc::nccl` has too.
//!
//! Each lends its buffers for the lengths that it passes on, and holds the guards until it has
//! enqueued. That is what [`raw`] asks for: cudarc orders other uses, and the free, behind the
//! call. In a [group](super::group_start), the caller answers for the time until its end.

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::stream::{Lent, NOTHING};
use super::{Comm, NcclError, NcclStatus, NcclType, ReduceOp};
use crate::api::grouped::On;
use crate::raw::{self, Message};
use crate::{Error, Reduction};

impl Comm {
    /// Combines the `sendbuff` of all ranks into each rank's `recvbuff`. All get the same bits.
    pub fn all_reduce<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: &S,
        recvbuff: &mut R,
        reduce_op: &ReduceOp,
    ) -> Result<NcclStatus, NcclError> {
        self.all_reduce_with(sendbuff, recvbuff, reduce_op)
    }

    /// [`all_reduce`](Self::all_reduce) with the result written over the input.
    pub fn all_reduce_in_place<R: DevicePtrMut<T>, T: NcclType>(
        &self,
        buff: &mut R,
        reduce_op: &ReduceOp,
    ) -> Result<NcclStatus, NcclError> {
        self.all_reduce_in_place_with(buff, reduce_op)
    }

    /// [`all_reduce`](Self::all_reduce) with a codec, a wire type or an algorithm, as in
    /// `Op::Sum.encoded(Codec::Q8)`.
    pub fn all_reduce_with<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: &S,
        recvbuff: &mut R,
        reduction: impl Into<Reduction>,
    ) -> Result<NcclStatus, NcclError> {
        let (len, reduction) = (sendbuff.len(), reduction.into());
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: both are lent for `len` elements.
        self.enqueue(move |comm| unsafe {
            raw::all_reduce(comm, input, output, len, T::DATA_TYPE, reduction)
        })
    }

    /// [`all_reduce_with`](Self::all_reduce_with) with the result written over the input.
    pub fn all_reduce_in_place_with<R: DevicePtrMut<T>, T: NcclType>(
        &self,
        buff: &mut R,
        reduction: impl Into<Reduction>,
    ) -> Result<NcclStatus, NcclError> {
        let (len, reduction) = (buff.len(), reduction.into());
        let (at, _written) = self.stream.write("buff", buff, len)?;
        // SAFETY: it is lent for `len` elements.
        self.enqueue(move |comm| unsafe {
            raw::all_reduce(comm, at, at, len, T::DATA_TYPE, reduction)
        })
    }

    /// Copies the `sendbuff` of all ranks, in rank order, into each rank's `recvbuff`.
    pub fn all_gather<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: &S,
        recvbuff: &mut R,
    ) -> Result<NcclStatus, NcclError> {
        let (len, world) = (sendbuff.len(), self.world_size());
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) =
            self.stream.write("recvbuff", recvbuff, len.saturating_mul(world))?;
        // SAFETY: the input is lent for `len` elements, and the output for as many of each rank.
        self.enqueue(move |comm| unsafe { raw::all_gather(comm, input, output, len, T::DATA_TYPE) })
    }

    /// Gives each rank its part, as long as `recvbuff`, of what [`all_reduce`](Self::all_reduce)
    /// would.
    pub fn reduce_scatter<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: &S,
        recvbuff: &mut R,
        reduce_op: &ReduceOp,
    ) -> Result<NcclStatus, NcclError> {
        let (len, world, op) = (recvbuff.len(), self.world_size(), reduce_op.into());
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len.saturating_mul(world))?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: the output is lent for `len` elements, and the input for as many of each rank.
        self.enqueue(move |comm| unsafe {
            raw::reduce_scatter(comm, input, output, len, T::DATA_TYPE, op)
        })
    }

    /// Fills every rank's `recvbuff` from the `sendbuff` of rank `root`. The other ranks' is
    /// ignored.
    pub fn broadcast<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: Option<&S>,
        recvbuff: &mut R,
        root: i32,
    ) -> Result<NcclStatus, NcclError> {
        if usize::try_from(root) != Ok(self.rank()) {
            return self.broadcast_in_place(recvbuff, root);
        }
        let sendbuff =
            sendbuff.ok_or_else(|| Error::invalid("sendbuff", "None", "a buffer on the root"))?;
        let (len, root) = (recvbuff.len(), self.rank());
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: both are lent for `len` elements.
        self.enqueue(move |comm| unsafe {
            raw::broadcast(comm, input, output, len, T::DATA_TYPE, root)
        })
    }

    /// Copies the `recvbuff` of rank `root` into that of every other.
    pub fn broadcast_in_place<R: DevicePtrMut<T>, T: NcclType>(
        &self,
        recvbuff: &mut R,
        root: i32,
    ) -> Result<NcclStatus, NcclError> {
        let (len, root) = (recvbuff.len(), self.rank_named("root", root)?);
        let (at, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: it is lent for `len` elements.
        self.enqueue(move |comm| unsafe { raw::broadcast(comm, at, at, len, T::DATA_TYPE, root) })
    }

    /// Gives the `recvbuff` of rank `root` what [`all_reduce`](Self::all_reduce) would. The other
    /// ranks' is ignored.
    pub fn reduce<S: DevicePtr<T>, R: DevicePtrMut<T>, T: NcclType>(
        &self,
        sendbuff: &S,
        recvbuff: Option<&mut R>,
        reduce_op: &ReduceOp,
        root: i32,
    ) -> Result<NcclStatus, NcclError> {
        let (len, op, root) = (sendbuff.len(), reduce_op.into(), self.rank_named("root", root)?);
        let (input, _read) = self.stream.read("sendbuff", sendbuff, len)?;
        let (output, _written) = self.write_on_root(recvbuff, len, root)?;
        // SAFETY: both are lent for `len` elements where they are used.
        self.enqueue(move |comm| unsafe {
            raw::reduce(comm, input, output, len, T::DATA_TYPE, op, root)
        })
    }

    /// [`reduce`](Self::reduce) with the root's result written over its input.
    pub fn reduce_in_place<R: DevicePtrMut<T>, T: NcclType>(
        &self,
        recvbuff: &mut R,
        reduce_op: &ReduceOp,
        root: i32,
    ) -> Result<NcclStatus, NcclError> {
        let (len, op, root) = (recvbuff.len(), reduce_op.into(), self.rank_named("root", root)?);
        let (at, _written) = self.stream.write("recvbuff", recvbuff, len)?;
        // SAFETY: it is lent for `len` elements.
        self.enqueue(move |comm| unsafe { raw::reduce(comm, at, at, len, T::DATA_TYPE, op, root) })
    }

    /// See [`Communicator::send`](crate::Communicator::send).
    pub fn send<S: DevicePtr<T>, T: NcclType>(&self, data: &S, peer: i32) -> Result<(), NcclError> {
        let (len, peer) = (data.len(), self.rank_named("peer", peer)?);
        let (input, _read) = self.stream.read("data", data, len)?;
        // SAFETY: it is lent for `len` elements.
        unsafe {
            self.shared.message(
                On::Queue(&self.stream.queue),
                Message::send(input, len, T::DATA_TYPE, peer),
            )?
        };
        Ok(())
    }

    /// See [`Communicator::recv`](crate::Communicator::recv).
    pub fn recv<R: DevicePtrMut<T>, T: NcclType>(
        &self,
        buff: &mut R,
        peer: i32,
    ) -> Result<NcclStatus, NcclError> {
        let (len, peer) = (buff.len(), self.rank_named("peer", peer)?);
        let (output, _written) = self.stream.write("buff", buff, len)?;
        // SAFETY: it is lent for `len` elements.
        unsafe {
            self.shared.message(
                On::Queue(&self.stream.queue),
                Message::recv(output, len, T::DATA_TYPE, peer),
            )?
        };
        Ok(NcclStatus::Success)
    }

    pub(super) fn rank_named(&self, argument: &'static str, rank: i32) -> Result<usize, Error> {
        let (world, known) = (self.world_size(), usize::try_from(rank).ok());
        known
            .filter(|&known| known < world)
            .ok_or_else(|| Error::invalid(argument, rank, format!("0 or more and below {world}")))
    }

    /// Lends `len` elements of the root's `recvbuff`. The other ranks get a null address.
    pub(super) fn write_on_root<'a, T>(
        &'a self,
        recvbuff: Option<&'a mut impl DevicePtrMut<T>>,
        len: usize,
        root: usize,
    ) -> Result<Lent<'a>, Error> {
        match recvbuff {
            _ if self.rank() != root => Ok(NOTHING),
            Some(recvbuff) => self.stream.write("recvbuff", recvbuff, len),
            None => Err(Error::invalid("recvbuff", "None", "a buffer on the root")),
        }
    }
}
