//! A group that borrows its calls' buffers until they are enqueued.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::{Comm, NcclError, NcclStatus, NcclType, ReduceOp};
use crate::api::grouped;

/// The calls of [`Comm`] between a [`group_start`](super::group_start) and its end, which comes when
/// this is dropped. As in cudarc, the drop panics on an error that only the end can find.
/// [`end`](Self::end) returns that.
pub struct Group<'g> {
    comm: &'g Comm,
    is_open: bool,
    /// Dropping them tells cudarc of the buffers' use.
    guards: Vec<SyncOnDrop<'g>>,
    /// A group belongs to its thread.
    thread: PhantomData<*const ()>,
}

/// A view whose guard the group holds.
struct Held {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
}

type Outcome = Result<NcclStatus, NcclError>;

impl Comm {
    /// Starts a group.
    pub fn group(&self) -> Group<'_> {
        grouped::start(Some(&self.shared));
        Group { comm: self, is_open: true, guards: Vec::new(), thread: PhantomData }
    }
}

impl<'g> Group<'g> {
    /// The rank that it is of.
    pub fn comm(&self) -> &'g Comm {
        self.comm
    }

    /// Ends it.
    pub fn end(mut self) -> Outcome {
        self.is_open = false;
        Ok(grouped::end(Some(&self.comm.shared)).map(|()| NcclStatus::Success)?)
    }

    /// See [`Comm::send`].
    pub fn send<'s: 'g, T: NcclType>(
        &mut self,
        data: CudaView<'s, T>,
        peer: i32,
    ) -> Result<(), NcclError> {
        self.comm.send::<_, T>(&self.read(data), peer)
    }

    /// See [`Comm::recv`].
    pub fn recv<'r: 'g, T: NcclType>(&mut self, buff: CudaViewMut<'r, T>, peer: i32) -> Outcome {
        self.comm.recv::<_, T>(&mut self.write(buff), peer)
    }

    /// See [`Comm::broadcast`].
    pub fn broadcast<'s: 'g, 'r: 'g, T: NcclType>(
        &mut self,
        sendbuff: Option<CudaView<'s, T>>,
        recvbuff: CudaViewMut<'r, T>,
        root: i32,
    ) -> Outcome {
        let sendbuff = sendbuff.map(|view| self.read(view));
        self.comm.broadcast::<_, _, T>(sendbuff.as_ref(), &mut self.write(recvbuff), root)
    }

    /// See [`Comm::broadcast_in_place`].
    pub fn broadcast_in_place<'r: 'g, T: NcclType>(
        &mut self,
        recvbuff: CudaViewMut<'r, T>,
        root: i32,
    ) -> Outcome {
        self.comm.broadcast_in_place::<_, T>(&mut self.write(recvbuff), root)
    }

    /// See [`Comm::all_gather`].
    pub fn all_gather<'s: 'g, 'r: 'g, T: NcclType>(
        &mut self,
        sendbuff: CudaView<'s, T>,
        recvbuff: CudaViewMut<'r, T>,
    ) -> Outcome {
        self.comm.all_gather::<_, _, T>(&self.read(sendbuff), &mut self.write(recvbuff))
    }

    /// See [`Comm::all_reduce`].
    pub fn all_reduce<'s: 'g, 'r: 'g, T: NcclType>(
        &mut self,
        sendbuff: CudaView<'s, T>,
        recvbuff: CudaViewMut<'r, T>,
        reduce_op: &ReduceOp,
    ) -> Outcome {
        self.comm.all_reduce::<_, _, T>(&self.read(sendbuff), &mut self.write(recvbuff), reduce_op)
    }

    /// See [`Comm::all_reduce_in_place`].
    pub fn all_reduce_in_place<'r: 'g, T: NcclType>(
        &mut self,
        buff: CudaViewMut<'r, T>,
        reduce_op: &ReduceOp,
    ) -> Outcome {
        self.comm.all_reduce_in_place::<_, T>(&mut self.write(buff), reduce_op)
    }

    /// See [`Comm::reduce`].
    pub fn reduce<'s: 'g, 'r: 'g, T: NcclType>(
        &mut self,
        sendbuff: CudaView<'s, T>,
        recvbuff: Option<CudaViewMut<'r, T>>,
        reduce_op: &ReduceOp,
        root: i32,
    ) -> Outcome {
        let mut recvbuff = recvbuff.map(|view| self.write(view));
        self.comm.reduce::<_, _, T>(&self.read(sendbuff), recvbuff.as_mut(), reduce_op, root)
    }

    /// See [`Comm::reduce_in_place`].
    pub fn reduce_in_place<'s: 'g, T: NcclType>(
        &mut self,
        recvbuff: CudaViewMut<'s, T>,
        reduce_op: &ReduceOp,
        root: i32,
    ) -> Outcome {
        self.comm.reduce_in_place::<_, T>(&mut self.write(recvbuff), reduce_op, root)
    }

    /// See [`Comm::reduce_scatter`].
    pub fn reduce_scatter<'s: 'g, 'r: 'g, T: NcclType>(
        &mut self,
        sendbuff: CudaView<'s, T>,
        recvbuff: CudaViewMut<'r, T>,
        reduce_op: &ReduceOp,
    ) -> Outcome {
        self.comm.reduce_scatter::<_, _, T>(
            &self.read(sendbuff),
            &mut self.write(recvbuff),
            reduce_op,
        )
    }

    fn read<T>(&mut self, view: CudaView<'g, T>) -> Held {
        let (len, stream) = (view.len(), Arc::clone(view.stream()));
        let (address, guard) = view.view_ptr(&self.comm.stream.theirs);
        self.guards.push(guard);
        Held { address, len, stream }
    }

    fn write<T>(&mut self, view: CudaViewMut<'g, T>) -> Held {
        let (len, stream) = (view.len(), Arc::clone(view.stream()));
        let (address, guard) = view.view_ptr_mut(&self.comm.stream.theirs);
        self.guards.push(guard);
        Held { address, len, stream }
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        if self.is_open
            && let Err(error) = grouped::end(Some(&self.comm.shared))
            && !std::thread::panicking()
        {
            panic!("a group of rankfold's calls failed: {error}");
        }
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("comm", self.comm).finish_non_exhaustive()
    }
}

impl<T> DeviceSlice<T> for Held {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for Held {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for Held {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}
