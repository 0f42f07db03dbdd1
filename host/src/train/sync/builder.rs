//! The settings of a gradient synchronisation, and its buckets.

use std::ops::Range;
use std::sync::Arc;

use super::exchange::{Bucket, Exchange};
use super::{Compression, GradientSync, Progress};
use crate::train::list::{TensorList, place_densely};
use crate::train::{BucketPlan, Elementwise};
use crate::{Communicator, Error, Result};

/// Each bucket starts on a pack, whatever its type.
const BUCKET_ALIGNMENT: usize = 8;

/// The settings of a [`GradientSync`]. Every rank needs the same, and tensors of the same type and
/// lengths. The first step gives [`Error::Mismatch`] otherwise.
#[derive(Clone, Debug)]
#[must_use]
pub struct GradientSyncBuilder {
    compression: Compression,
    error_feedback: Option<bool>,
    bucket_bytes: usize,
    max_blocks: usize,
}

impl Default for GradientSyncBuilder {
    fn default() -> Self {
        let (bucket_bytes, max_blocks) = (25 << 20, GradientSync::DEFAULT_MAX_BLOCKS);
        Self { compression: Compression::None, error_feedback: None, bucket_bytes, max_blocks }
    }
}

impl GradientSyncBuilder {
    /// By default, none.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Whether to keep what compression drops from this rank's gradients, in an `f32` for each, and
    /// add it to those of the next step. One-bit and top-k always do. The other lossy forms do if
    /// asked, and their buckets are then `f32`.
    pub fn error_feedback(self, error_feedback: bool) -> Self {
        Self { error_feedback: Some(error_feedback), ..self }
    }

    /// The most bytes of gradients in a bucket, unless one tensor has more. By default 25 MiB. A
    /// tile codec pads each bucket to whole tiles.
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// The most blocks that exchange a bucket, within the communicator's [own
    /// limit](crate::CommunicatorBuilder::max_blocks). The [default](GradientSync::DEFAULT_MAX_BLOCKS)
    /// leaves most multiprocessors to the backward pass.
    pub fn max_blocks(self, max_blocks: usize) -> Self {
        Self { max_blocks, ..self }
    }

    /// Makes this rank's synchronisation of the tensors of `gradients`, whose offsets it does not
    /// use. Their queue is the communicator's, or another on its device that no other rank uses.
    /// That takes a second of the GPU's hardware queues. Waits for both.
    pub fn build<T>(&self, comm: &Communicator, gradients: &BucketPlan<T>) -> Result<GradientSync> {
        let (given, has_residual) = (&gradients.list, self.compression.check(self.error_feedback)?);
        if self.max_blocks == 0 {
            return Err(Error::invalid("max_blocks", 0, "1 or more"));
        }
        let max_blocks = self.max_blocks.try_into().unwrap_or(u32::MAX);
        comm.check_companion("gradients", &given.queue)?;
        given.queue.synchronize_for_setup()?;
        let bytes: Vec<_> = given.lens().map(|len| len * given.dtype.bytes()).collect();
        let (mut tensors, mut buckets, mut len) = (given.tensors.clone(), Vec::new(), 0usize);
        for members in partition(&bytes, self.bucket_bytes) {
            let start = len.next_multiple_of(BUCKET_ALIGNMENT);
            len = place_densely(&mut tensors[members.clone()], start);
            if matches!(self.compression, Compression::TopK(_)) && len - start > u32::MAX as usize {
                let actual = format!("{} elements in one bucket", len - start);
                return Err(Error::invalid("gradients", actual, "under 2^32 for top-k"));
            }
            buckets.push(Bucket { tensors: members, place: start..len });
        }
        let list = Arc::new(TensorList::new(&given.queue, given.dtype, tensors, len)?);
        let exchange =
            Exchange::new(comm, &list, buckets, self.compression, has_residual, max_blocks)?;
        let elementwise = Elementwise::new(&list.queue)?;
        // The exchange's memory is ready only in the order of its own queue.
        comm.queue().synchronize()?;
        comm.report_to(&list.queue)?;
        let progress = Progress::new(list.tensors.len());
        Ok(GradientSync { list, elementwise, exchange, progress, member: comm.identity() })
    }
}

/// Cuts tensors of these sizes into runs of up to `limit`, from the last to the first.
fn partition(bytes: &[usize], limit: usize) -> Vec<Range<usize>> {
    let (mut runs, mut filled) = (Vec::<Range<usize>>::new(), 0);
    for (tensor, &size) in bytes.iter().enumerate().rev() {
        match runs.last_mut() {
            Some(run) if filled == 0 || size == 0 || filled + size <= limit => run.start = tensor,
            _ => {
                runs.push(tensor..tensor + 1);
                filled = 0;
            }
        }
        filled += size;
    }
    runs
}
