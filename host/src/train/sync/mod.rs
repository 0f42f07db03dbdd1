//! Averaging the ranks' gradients, bucket by bucket.

mod builder;
mod compression;
mod exchange;
mod gather;
mod packer;
mod progress;
mod sharded;
mod shards;

use std::ops::Range;

pub use builder::GradientSyncBuilder;
pub use compression::Compression;
use exchange::Exchange;
use packer::{Packer, Residual};
use progress::Mark;
use rankfold_kernels::local::train::exchange::Stage;
pub use sharded::ShardedOptimizer;

use super::debug_with_queue;
use super::state::{self, Extent, Format};
use crate::collective::{AllReduce, Call};
use crate::runtime::{DataType, Region};
use crate::{Communicator, Error, Op, Result};

const FORMAT: Format = Format { kind: "residual", arrays: &["residual"], needed: 1 };

/// Replaces one rank's gradients by their average over all ranks, with the same bits on each.
///
/// The tensors are cut into buckets, which go from the last tensor to the first, as a backward pass
/// does. If the communicator has a queue of its own, a bucket's exchange overlaps the work that
/// comes after it on the gradients' queue. To capture a step, use
/// [`Queue::capture`](crate::Queue::capture) on the gradients' queue, from its first `ready` to its
/// `finish`.
///
/// If any rank has a gradient that is not finite, so has the average on every rank. An optimizer
/// with a [clip factor](super::Gradients::clipped) then skips the step. With a
/// [loss scaler](GradientSyncBuilder::loss_scaler) the residual stays as it was. Otherwise it is cleared on every
/// rank, since a caller who scales by hand is about to change that scale.
///
/// Tensors of several types travel as `f32`, unless the compression says otherwise.
///
/// If a call of the step fails, the gradients become NaN, the residual stays as it was, and the
/// optimizers of their queue skip their steps.
///
/// It keeps the gradients' memory alive, and holds a packed copy of them. See the
/// [module](super) for an example.
pub struct GradientSync {
    packer: Packer,
    exchange: Exchange,
    /// The rank, and the number of ranks.
    place: (usize, usize),
}

impl GradientSync {
    /// See [`GradientSyncBuilder::max_blocks`].
    pub const DEFAULT_MAX_BLOCKS: usize = 16;

    /// The default settings.
    pub fn builder() -> GradientSyncBuilder {
        GradientSyncBuilder::default()
    }

    /// The tensors of each bucket, in the order in which they are sent.
    pub fn buckets(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.exchange.buckets.iter().map(|bucket| bucket.tensors.clone())
    }

    /// The size of this rank's gradients as they travel in one step.
    pub fn message_bytes(&self) -> usize {
        (0..self.exchange.buckets.len()).map(|bucket| self.exchange.message_bytes(bucket)).sum()
    }

    /// Says that the work enqueued so far completes the gradient with this number, which must not
    /// change again before [`finish`](Self::finish).
    ///
    /// A bucket is sent once its tensors and those of all buckets before it are ready. So ranks may
    /// say so in different orders, but make no other collective call on `comm` in the middle of a
    /// step if they do.
    pub fn ready(&mut self, comm: &mut Communicator, tensor: usize) -> Result<()> {
        self.packer.progress.resume_on(comm)?;
        self.packer.progress.mark(tensor, Mark::Ready)?;
        self.send(comm).inspect_err(|_| self.packer.progress.end_step())
    }

    /// Says that this rank has no gradient for the tensor in this micro-batch, in place of
    /// [`ready`](Self::ready). It counts as zeros, whatever its memory holds, and is sent at a later call.
    ///
    /// If no rank has used a tensor in a step, its gradient becomes zeros and its residual stays. An optimizer
    /// that takes the gradients from the same plan leaves it alone, with its moments and its decay.
    pub fn unused(&mut self, tensor: usize) -> Result<()> {
        self.packer.mark_unused(tensor)
    }

    /// Ends a micro-batch that is not the step's last: adds the gradients to sums in `f32`, and sends
    /// nothing. It needs [`accumulation`](GradientSyncBuilder::accumulation).
    ///
    /// The last micro-batch calls `ready` and `finish` as usual, which exchange its gradients plus the sums,
    /// rounded once. For a mean, divide the loss by the number of micro-batches. Ranks may have different
    /// numbers of them.
    pub fn accumulate(&mut self) -> Result<()> {
        self.packer.accumulate()
    }

    /// Sends the buckets that are left, and unpacks the averages into the gradients. That ends the
    /// step, and it is all that a step needs.
    ///
    /// A bucket takes up to a dozen launches. One thread that drives several ranks should send only
    /// a few dozen buckets of each at a time, or it fills the driver's launch queue and blocks.
    ///
    /// An error of the communicator, here or in [`ready`](Self::ready), also ends the step, and so
    /// does a [reset](Communicator::reset).
    pub fn finish(&mut self, comm: &mut Communicator) -> Result<()> {
        self.packer.progress.resume_on(comm)?;
        self.packer.progress.mark_rest(Mark::Ready);
        let finished = self.send(comm).and_then(|()| self.unpack(comm));
        self.packer.progress.end_step();
        finished
    }

    /// Ends a step without a result, in place of [`finish`](Self::finish), and forgets its micro-batches. It sends
    /// zeros for the buckets that are left, so the other ranks may finish or abandon, wherever they are.
    ///
    /// On every rank the gradients become NaN and the residual stays. Optimizers and scalers that take
    /// them from the same plan change nothing.
    ///
    /// Once this rank has sent every bucket, the others may have their averages already. All must then
    /// abandon at that same point, or they get [`Error::Mismatch`] at their next call.
    pub fn abandon(&mut self, comm: &mut Communicator) -> Result<()> {
        self.packer.progress.resume_on(comm)?;
        self.packer.progress.mark_rest(Mark::Unused);
        let (number, nothing, kind) = (
            self.packer.progress.sent_buckets,
            Region::empty(comm.queue()),
            AllReduce(Op::Sum.into()),
        );
        let told = self.packer.begin(Stage::Abandon).and_then(|()| {
            match number > self.exchange.buckets.len() {
                true => comm.submit(
                    &self
                        .packer
                        .numbered(number, Call::new(&kind, nothing, nothing, DataType::F32)),
                ),
                false => self.send(comm),
            }
        });
        let abandoned = told.and_then(|()| self.unpack(comm));
        self.packer.progress.end_step();
        abandoned
    }

    /// Waits for the gradients' queue, then gives this rank's residual as a safetensors file.
    /// It needs error feedback, and no step under way.
    pub fn save(&self) -> Result<Vec<u8>> {
        FORMAT.save(&self.extent(), &[0], &[Some(&self.residual()?.kept)])
    }

    /// Waits for the gradients' queue, then takes on what [`save`](Self::save) gave on this rank of as many,
    /// for tensors of the same lengths, whatever the buckets and the compression were.
    /// [`Error::BadState`] changes nothing.
    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.restore_from(&[saved], false)
    }

    /// [`restore`](Self::restore) from the files of all ranks, in any order. If those were of another
    /// number of ranks, each rank here takes their mean, which the average gradient still lacks.
    pub fn restore_all(&mut self, saved: &[impl AsRef<[u8]>]) -> Result<()> {
        self.restore_from(&Vec::from_iter(saved.iter().map(AsRef::as_ref)), true)
    }

    /// Waits for the gradients' queue, then sets the residual, if there is one, to zeros: for
    /// when the weights have been rolled back. It needs no step under way.
    pub fn clear_residual(&mut self) -> Result<()> {
        self.packer.progress.expect_between_steps()?;
        let Some(Residual { kept, .. }) = &self.exchange.residual else { return Ok(()) };
        kept.queue().synchronize()?;
        kept.allocation.fill(0)
    }

    /// Sends the buckets that have no pending tensor, and behind the last what the ranks have used.
    fn send(&mut self, comm: &Communicator) -> Result<()> {
        comm.status().check()?;
        self.packer.begin(Stage::Exchange)?;
        loop {
            let number = self.packer.progress.sent_buckets;
            match self.exchange.buckets.get(number) {
                Some(bucket) if bucket.tensors.start >= self.packer.progress.ready_from => {
                    // SAFETY: it has a place for every tensor, and the pending exchanges are of other buckets.
                    unsafe {
                        self.packer.pack(comm, bucket.tensors.clone(), self.exchange.packed())?
                    };
                    self.exchange.average(comm, &self.packer, number)?;
                }
                None if number == self.exchange.buckets.len() => {
                    self.packer.exchange_uses(comm, number)?
                }
                _ => return Ok(()),
            }
            self.packer.progress.sent_buckets += 1;
        }
    }

    fn unpack(&self, comm: &Communicator) -> Result<()> {
        // SAFETY: it has a place for every tensor.
        let unpacked = self
            .packer
            .settle(comm, true)
            .and_then(|()| unsafe { self.packer.unpack_averages(self.exchange.packed()) });
        unpacked.and(comm.queue().follow(&self.packer.list.queue))
    }

    fn restore_from(&mut self, saved: &[&[u8]], are_of_all: bool) -> Result<()> {
        let (residual, extent) = (self.residual()?, self.extent());
        let files = FORMAT.parse_all(saved, &extent.lens, 1)?;
        residual.kept.write_shared(&state::residual_from(&files, &extent, are_of_all)?)
    }

    fn residual(&self) -> Result<&Residual> {
        self.packer.progress.expect_between_steps()?;
        let refusal = || Error::invalid("error_feedback", "off", "on, for there to be a residual");
        self.exchange.residual.as_ref().ok_or_else(refusal)
    }

    fn extent(&self) -> Extent {
        Extent { rank: self.place.0, world: self.place.1, ..Extent::whole(&self.packer.list) }
    }
}

debug_with_queue!(GradientSync, packer.list.queue);
