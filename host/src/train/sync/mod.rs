//! Averaging the ranks' gradients, bucket by bucket.
//!
//! The tensors are touched only on their own queue, to pack and to unpack. The packed buffer
//! belongs to the communicator's queue, which follows the tensors' after each of those. So it is
//! freed only after both queues are done with it.

mod builder;
mod commit;
mod compression;
mod exchange;
mod gather;

use std::ops::Range;
use std::sync::Arc;

pub use builder::GradientSyncBuilder;
pub use compression::Compression;
use exchange::Exchange;

use super::call::{Access, Call, Place};
use super::elementwise::{Factor, Way};
use super::list::TensorList;
use super::state::Format;
use super::{Elementwise, debug_with_queue};
use crate::comm::Identity;
use crate::{Communicator, Error, Result};

const FORMAT: Format<1> = Format { kind: "residual", arrays: ["residual"] };

/// Replaces one rank's gradients by their average over all ranks, with the same bits on each.
///
/// The tensors are cut into buckets, which go from the last tensor to the first, as a backward pass
/// does. If the communicator has a queue of its own, a bucket's exchange overlaps the work that
/// comes after it on the gradients' queue. To capture a step, use
/// [`Queue::capture`](crate::Queue::capture) on the gradients' queue, from its first `ready` to its
/// `finish`.
///
/// If any rank has a gradient that is not finite, so has the average on every rank. An optimizer
/// with a [clip factor](super::Gradients::clipped) then skips the step, and every residual stays
/// finite.
///
/// If a call of the step fails, the gradients become NaN, the residual stays as it was, and the
/// optimizers of their queue skip their steps.
///
/// It keeps the gradients' memory alive, and holds a packed copy of them. See the
/// [module](super) for an example.
pub struct GradientSync {
    /// With their places in the packed buffer.
    list: Arc<TensorList>,
    elementwise: Elementwise,
    exchange: Exchange,
    progress: Progress,
    member: Identity,
}

/// How far a step has come.
struct Progress {
    is_ready: Vec<bool>,
    /// The tensors from this one on are all ready.
    ready_from: usize,
    sent_buckets: usize,
    has_begun: bool,
    began: Epoch,
}

/// What must not change during a step.
#[derive(Clone, Copy, Default)]
struct Epoch {
    resets: Option<u64>,
    capture: Option<u64>,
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
        self.check(comm)?;
        let Progress { is_ready, ready_from, .. } = &mut self.progress;
        match is_ready.get_mut(tensor) {
            None => {
                return Err(Error::invalid("tensor", tensor, format!("below {}", is_ready.len())));
            }
            Some(true) => {
                return Err(Error::invalid("tensor", tensor, "one that is not yet ready"));
            }
            Some(flag) => *flag = true,
        }
        *ready_from =
            is_ready[..*ready_from].iter().rposition(|flag| !flag).map_or(0, |last| last + 1);
        let from = *ready_from;
        self.progress.has_begun = true;
        self.send(comm, from).inspect_err(|_| self.end_step())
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
        self.check(comm)?;
        let finished = self.send(comm, 0).and_then(|()| {
            self.exchange.commit(comm)?;
            self.list.queue.follow(comm.queue())?;
            self.copy(comm, 0..self.list.tensors.len(), Way::From(self.exchange.flat()))
        });
        self.end_step();
        finished
    }

    /// Waits for the communicator's queue, then gives this rank's residual as a safetensors file.
    /// It needs error feedback, and no step under way.
    pub fn save(&self) -> Result<Vec<u8>> {
        self.check_between_steps()?;
        match &self.exchange.residual {
            Some(residual) => FORMAT.save(&self.list, 0, [&residual.current]),
            None => Err(no_residual()),
        }
    }

    /// Waits for the communicator's queue, then takes on what [`save`](Self::save) gave for tensors
    /// of the same lengths, whatever the buckets and the compression were. [`Error::BadState`]
    /// changes nothing.
    pub fn restore(&mut self, saved: &[u8]) -> Result<()> {
        self.check_between_steps()?;
        let residual = self.exchange.residual.as_mut().ok_or_else(no_residual)?;
        FORMAT.restore(saved, &self.list, [&mut residual.current]).map(drop)
    }

    /// Waits for the communicator's queue, then sets the residual, if there is one, to zeros: for
    /// when the weights have been rolled back. It needs no step under way.
    pub fn clear_residual(&mut self) -> Result<()> {
        self.check_between_steps()?;
        self.exchange.clear_residual()
    }

    /// Sends the buckets whose tensors are all from `ready_from` on.
    fn send(&mut self, comm: &mut Communicator, ready_from: usize) -> Result<()> {
        comm.status().check()?;
        while let Some(bucket) = self.exchange.buckets.get(self.progress.sent_buckets)
            && bucket.tensors.start >= ready_from
        {
            self.copy(comm, bucket.tensors.clone(), Way::Into(self.exchange.flat()))?;
            self.exchange.average(comm, self.progress.sent_buckets)?;
            self.progress.sent_buckets += 1;
        }
        Ok(())
    }

    /// Packs or unpacks on the gradients' queue, before any later work of the communicator.
    fn copy(&self, comm: &Communicator, tensors: Range<usize>, way: Way) -> Result<()> {
        let mut call = Call::on(&self.list.queue);
        self.list.queue.fork_capture(comm.queue())?;
        call.add("gradients", Place::List(&self.list), Access::Write)?;
        call.scratch::<_, u8>(&self.exchange.packed);
        // SAFETY: the packed buffer has a place for each tensor, and is freed on the communicator's
        // queue, which now follows this launch. The exchanges before it are of other buckets.
        unsafe { self.elementwise.map(&call, self.list.tiles_of(tensors), way, Factor::None)? };
        comm.queue().follow(&self.list.queue)
    }

    fn check(&mut self, comm: &Communicator) -> Result<()> {
        if !self.member.is(comm) {
            let expected = "the one that this was built for";
            return Err(Error::invalid("comm", "another communicator", expected));
        }
        if comm.queue() != self.exchange.packed.queue() {
            return Err(Error::invalid(
                "comm",
                "on another queue",
                "on the one that this was built on",
            ));
        }
        let now = self.epoch();
        if !self.is_in_step(now) {
            self.progress = Progress { began: now, ..Progress::new(self.list.tensors.len()) };
        } else if self.progress.began.capture != now.capture {
            return Err(Error::Capturing { action: "go on with a step that began before" });
        }
        self.list.queue.fork_capture(comm.queue())
    }

    fn check_between_steps(&self) -> Result<()> {
        if self.is_in_step(self.epoch()) {
            return Err(Error::invalid("the step", "under way", "finished first"));
        }
        Ok(())
    }

    /// A step ends with a reset, and with the capture that it began in: those launches never ran.
    fn is_in_step(&self, now: Epoch) -> bool {
        let Progress { has_begun, began, .. } = &self.progress;
        *has_begun
            && began.resets == now.resets
            && (began.capture.is_none() || began.capture == now.capture)
    }

    fn epoch(&self) -> Epoch {
        Epoch { resets: self.member.resets(), capture: self.list.queue.capture_number() }
    }

    fn end_step(&mut self) {
        self.progress.has_begun = false;
    }
}

debug_with_queue!(GradientSync, list.queue);

impl Progress {
    fn new(tensors: usize) -> Self {
        Self {
            is_ready: vec![false; tensors],
            ready_from: tensors,
            sent_buckets: 0,
            has_begun: false,
            began: Epoch::default(),
        }
    }
}

fn no_residual() -> Error {
    Error::invalid("error_feedback", "off", "on, for there to be a residual")
}
