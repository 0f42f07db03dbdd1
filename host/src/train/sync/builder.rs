//! The settings of a gradient synchronisation, and its buckets.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use super::exchange::{Bucket, Exchange};
use super::packer::Packer;
use super::{Compression, GradientSync, ShardedOptimizer};
use crate::train::list::{TensorList, place_in_order};
use crate::train::scaler::Scale;
use crate::train::{BucketPlan, LossScaler, OptimizerSettings};
use crate::{Communicator, Error, Result};

/// Each bucket starts on a pack, whatever its type.
const BUCKET_ALIGNMENT: usize = 8;

/// The settings of a [`GradientSync`] or a [`ShardedOptimizer`]. Every rank needs the same, and tensors of the same types and
/// lengths. The first step gives [`Error::Mismatch`] otherwise.
#[derive(Clone, Debug)]
#[must_use]
pub struct GradientSyncBuilder {
    pub(super) compression: Compression,
    error_feedback: Option<bool>,
    pub(super) bucket_bytes: usize,
    pub(super) max_blocks: usize,
    pub(super) accumulation: bool,
    pub(super) scale: Option<Arc<Scale>>,
}

impl Default for GradientSyncBuilder {
    fn default() -> Self {
        let (bucket_bytes, max_blocks) = (25 << 20, GradientSync::DEFAULT_MAX_BLOCKS);
        Self {
            compression: Compression::None,
            error_feedback: None,
            bucket_bytes,
            max_blocks,
            accumulation: false,
            scale: None,
        }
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

    /// Whether a step can have several micro-batches: see [`GradientSync::accumulate`]. That takes an
    /// `f32` for each gradient.
    pub fn accumulation(self, accumulation: bool) -> Self {
        Self { accumulation, ..self }
    }

    /// The scaler of the gradients, which is on their queue. The residual of error feedback is then kept
    /// without the scale, and so stays right when that changes. A [`ShardedOptimizer`] unscales by it.
    pub fn loss_scaler(self, scaler: &LossScaler) -> Self {
        Self { scale: Some(Arc::clone(&scaler.scale)), ..self }
    }

    /// Makes this rank's synchronisation of the tensors of `gradients`, whose offsets it does not
    /// use. Their queue is the communicator's, or another on its device that no other rank uses.
    /// That takes a second of the GPU's hardware queues. Waits for both.
    pub fn build<T>(&self, comm: &Communicator, gradients: &BucketPlan<T>) -> Result<GradientSync> {
        let given = &gradients.list;
        let has_residual = self.check(comm, given)?;
        // One bit's words are each of one tensor.
        let alignment = if self.compression == Compression::OneBit { 32 } else { 1 };
        let bytes: Vec<_> =
            given.tensors.iter().map(|each| each.len * each.dtype.bytes()).collect();
        let (mut tensors, mut buckets, mut len) = (given.tensors.clone(), Vec::new(), 0usize);
        for members in partition(&bytes, self.bucket_bytes) {
            let start = len.next_multiple_of(BUCKET_ALIGNMENT);
            len = place_in_order(&mut tensors[members.clone()], start, alignment);
            if matches!(self.compression, Compression::TopK(_)) && len - start > u32::MAX as usize {
                let actual = format!("{} elements in one bucket", len - start);
                return Err(Error::invalid("gradients", actual, "under 2^32 for top-k"));
            }
            buckets.push(Bucket { tensors: members, place: start..len });
        }
        let list = Arc::new(TensorList::new(&given.queue, tensors, len)?);
        let context = self.context(
            given,
            (has_residual, Vec::from_iter(buckets.iter().map(|each| each.tensors.start))),
        );
        let exchange = Exchange::new(comm, &list, buckets, self.compression, has_residual)?;
        let packer = Packer::new(self, comm, list, &gradients.skips, context)?;
        connect(comm, &packer)?;
        Ok(GradientSync { packer, exchange, place: (comm.rank(), comm.world_size()) })
    }

    /// Makes this rank's shard of an `optimizer` for the `parameters`, whose `gradients` are equally long and on
    /// the same queue. The compression is none or narrow, without error feedback. The rest is as
    /// for [`build`](Self::build), except that a bucket can end within a tensor.
    pub fn build_sharded<P, G>(
        &self,
        comm: &Communicator,
        parameters: &BucketPlan<P>,
        gradients: &BucketPlan<G>,
        optimizer: impl Into<OptimizerSettings>,
    ) -> Result<ShardedOptimizer> {
        ShardedOptimizer::new(self, comm, &parameters.list, gradients, &optimizer.into())
    }

    /// Says whether there is a residual, and waits for the gradients' queue.
    pub(super) fn check(&self, comm: &Communicator, gradients: &TensorList) -> Result<bool> {
        let has_residual = self.compression.check(self.error_feedback)?;
        if self.max_blocks == 0 {
            return Err(Error::invalid("max_blocks", 0, "1 or more"));
        }
        self.scale.iter().try_for_each(|scale| {
            gradients.queue.expect_same("loss_scaler", scale.value.queue())
        })?;
        comm.check_companion("gradients", &gradients.queue)?;
        gradients.queue.synchronize_for_setup().map(|()| has_residual)
    }

    /// A digest of what the ranks must share: these settings, the tensors and the `rest`.
    pub(super) fn context(&self, gradients: &TensorList, rest: impl Debug) -> u32 {
        let tensors = Vec::from_iter(gradients.tensors.iter().map(|each| (each.len, each.dtype)));
        let all = (tensors, self.compression, self.max_blocks, self.scale.is_some(), rest);
        crc32fast::hash(format!("{all:?}").as_bytes())
    }
}

/// Ends a set-up, whose memory on the communicator's queue is ready only in the order of that.
pub(super) fn connect(comm: &Communicator, packer: &Packer) -> Result<()> {
    comm.queue().synchronize()?;
    comm.report_to(&packer.list.queue)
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
