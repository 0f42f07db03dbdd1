//! Encoding and decoding cudarc's buffers.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::NcclError;
use super::stream::Stream;
use crate::{Codec, Element, ViewMut};

/// A [`crate::Coder`] on a cudarc stream. It takes buffers as a [`Comm`](super::Comm) does.
pub struct Coder {
    stream: Stream,
    coder: crate::Coder,
}

impl Coder {
    /// Loads the kernels. That can wait for every kernel on the GPU, so do it before any collective
    /// is pending.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self, NcclError> {
        let stream = Stream::new(stream)?;
        Ok(Self { coder: crate::Coder::new(&stream.queue)?, stream })
    }

    /// Encodes `values` into the first [`Codec::encoded_bytes`] of `encoded`.
    pub fn encode<T: Element>(
        &self,
        codec: Codec,
        values: &impl DevicePtr<T>,
        encoded: &mut impl DevicePtrMut<u8>,
    ) -> Result<(), NcclError> {
        let len = values.len();
        let bytes = codec.encoded_bytes::<T>(len);
        let (from, _read) = self.stream.read("values", values, len)?;
        let (to, _written) = self.stream.write("encoded", encoded, bytes)?;
        // SAFETY: both are lent for these lengths.
        let (values, encoded) = unsafe { (self.view::<T>(from, len)?, self.view(to, bytes)?) };
        Ok(self.coder.encode(codec, &values, encoded)?)
    }

    /// Decodes the start of `encoded` into `values`, which has the length that was encoded.
    pub fn decode<T: Element>(
        &self,
        codec: Codec,
        encoded: &impl DevicePtr<u8>,
        values: &mut impl DevicePtrMut<T>,
    ) -> Result<(), NcclError> {
        let len = values.len();
        let bytes = codec.encoded_bytes::<T>(len);
        let (from, _read) = self.stream.read("encoded", encoded, bytes)?;
        let (to, _written) = self.stream.write("values", values, len)?;
        // SAFETY: both are lent for these lengths.
        let (encoded, values) = unsafe { (self.view(from, bytes)?, self.view::<T>(to, len)?) };
        Ok(self.coder.decode(codec, &encoded, values)?)
    }

    /// # Safety
    /// The memory is lent for `len` elements, and for writing if the view is written.
    unsafe fn view<T: bytemuck::Pod>(
        &self,
        address: u64,
        len: usize,
    ) -> crate::Result<ViewMut<'_, T>> {
        // SAFETY: cudarc orders other uses of lent memory, and its free, behind the call.
        unsafe { ViewMut::from_remote_parts(&self.stream.queue, address, len) }
    }
}

impl fmt::Debug for Coder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coder").field("stream", &self.stream.theirs).finish_non_exhaustive()
    }
}
