//! A cudarc buffer that rankfold's plans can hold on to.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaViewMut, DevicePtrMut};

use super::Comm;
use super::stream::Stream;
use crate::{Buffer, Result, View, ViewMut};

/// A `CudaSlice` for [training](crate::train::OnComm) and all else that takes a [`View`] or a [`ViewMut`] on a
/// [`Comm::queue`]. It converts into those by reference, and [lends](Self::lend) itself to cudarc.
///
/// A plan or an optimizer goes on using its tensors without borrowing them. So this owns the slice, which is
/// freed only once those are gone too and their work has ended.
pub struct Tensor<T> {
    buffer: Buffer<T>,
    stream: Stream,
    /// At the drop it moves to `heir`, which the buffer's memory holds.
    slice: Option<CudaSlice<T>>,
    heir: Arc<OnceLock<CudaSlice<T>>>,
}

/// A [`Tensor`] as cudarc's copies, kernels and cuBLAS take it: write `&*lent` or `&mut *lent`.
///
/// Work on other streams follows the tensor's earlier work, and its later work follows theirs once this is
/// dropped.
pub struct LentTensor<'a, T> {
    view: CudaViewMut<'a, T>,
    stream: &'a Stream,
}

impl<T: Pod + Send + Sync> Tensor<T> {
    /// Takes `slice` over, for work on the stream of `comm`.
    pub fn new(comm: &Comm, mut slice: CudaSlice<T>) -> Result<Self> {
        let (queue, stream, len, heir) =
            (comm.queue()?, comm.stream.clone(), slice.len(), Arc::new(OnceLock::new()));
        let (address, _) = stream.write("slice", &mut slice, len)?;
        // SAFETY: the slice lives as long as the heir. It is only used behind the queue's work, or lent.
        let buffer = unsafe { Buffer::lent(queue, address, len, heir.clone()) };
        Ok(Self { buffer, stream, slice: Some(slice), heir })
    }

    /// Lends it for cudarc's own calls, on any stream.
    pub fn lend(&mut self) -> Result<LentTensor<'_, T>> {
        let slice = self.slice.as_mut().expect("only the drop takes it");
        // cudarc then counts all work on the stream so far as a write to it.
        drop(self.stream.write("self", slice, 0)?);
        Ok(LentTensor { view: slice.as_view_mut(), stream: &self.stream })
    }
}

impl<T> Drop for Tensor<T> {
    fn drop(&mut self) {
        self.slice.take().into_iter().for_each(|slice| _ = self.heir.set(slice));
    }
}

impl<T> Drop for LentTensor<'_, T> {
    fn drop(&mut self) {
        // The stream waits for each use that cudarc has tracked. cudarc notes any error for its next call.
        drop(self.view.device_ptr_mut(&self.stream.theirs));
    }
}

impl<'a, T> Deref for LentTensor<'a, T> {
    type Target = CudaViewMut<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl<T> DerefMut for LentTensor<'_, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.view
    }
}

impl<'a, T: Pod> From<&'a Tensor<T>> for View<'a, T> {
    fn from(tensor: &'a Tensor<T>) -> Self {
        (&tensor.buffer).into()
    }
}

impl<'a, T: Pod> From<&'a mut Tensor<T>> for ViewMut<'a, T> {
    fn from(tensor: &'a mut Tensor<T>) -> Self {
        (&mut tensor.buffer).into()
    }
}

impl<T> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tensor").field(&self.buffer).finish()
    }
}

impl<T> fmt::Debug for LentTensor<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LentTensor({} elements)", self.view.len())
    }
}
