//! How far a step has come, as the host knows it.

use crate::comm::Identity;
use crate::{Communicator, Error, Queue, Result};

pub(super) struct Progress {
    member: Identity,
    /// The gradients', and the communicator's.
    queues: [Queue; 2],
    marks: Vec<Mark>,
    /// No tensor from this one on is pending.
    pub ready_from: usize,
    pub sent_buckets: usize,
    /// Whether the micro-batch's first launch has been enqueued.
    pub has_launched: bool,
    has_begun: bool,
    began: Epoch,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Pending,
    Ready,
    Unused,
}

/// What must not change during a step.
#[derive(Clone, Copy, Default)]
struct Epoch {
    resets: Option<u64>,
    capture: Option<u64>,
}

impl Progress {
    pub fn new(comm: &Communicator, queue: &Queue, tensors: usize) -> Self {
        Self {
            member: comm.identity(),
            queues: [queue.clone(), comm.queue().clone()],
            marks: vec![Mark::Pending; tensors],
            ready_from: tensors,
            sent_buckets: 0,
            has_launched: false,
            has_begun: false,
            began: Epoch::default(),
        }
    }

    /// [`resume`](Self::resume), for a call that uses `comm`.
    pub fn resume_on(&mut self, comm: &Communicator) -> Result<()> {
        if !self.member.is(comm) {
            let expected = "the one that this was built for";
            return Err(Error::invalid("comm", "another communicator", expected));
        }
        if *comm.queue() != self.queues[1] {
            return Err(Error::invalid(
                "comm",
                "on another queue",
                "on the one that this was built on",
            ));
        }
        self.resume()?;
        self.queues[0].fork_capture(comm.queue())
    }

    /// Goes on with the step that is under way, or else prepares for a new one.
    pub fn resume(&mut self) -> Result<()> {
        let now = self.epoch();
        if !self.is_in_step(now) {
            self.marks.fill(Mark::Pending);
            (self.ready_from, self.sent_buckets) = (self.marks.len(), 0);
            (self.has_launched, self.has_begun, self.began) = (false, false, now);
        } else if self.began.capture != now.capture {
            return Err(Error::Capturing { action: "go on with a step that began before" });
        }
        Ok(())
    }

    pub fn mark(&mut self, tensor: usize, mark: Mark) -> Result<()> {
        match self.marks.get_mut(tensor) {
            None => {
                return Err(Error::invalid(
                    "tensor",
                    tensor,
                    format!("below {}", self.marks.len()),
                ));
            }
            Some(pending @ Mark::Pending) => *pending = mark,
            Some(_) => {
                return Err(Error::invalid(
                    "tensor",
                    tensor,
                    "one that is not yet ready or unused",
                ));
            }
        }
        let last_pending =
            self.marks[..self.ready_from].iter().rposition(|&mark| mark == Mark::Pending);
        (self.ready_from, self.has_begun) = (last_pending.map_or(0, |last| last + 1), true);
        Ok(())
    }

    /// Gives all tensors that are pending this mark.
    pub fn mark_rest(&mut self, mark: Mark) {
        self.marks.iter_mut().filter(|each| **each == Mark::Pending).for_each(|each| *each = mark);
        self.ready_from = 0;
    }

    pub fn is_unused(&self, tensor: usize) -> bool {
        self.marks[tensor] == Mark::Unused
    }

    pub fn has_ready(&self) -> bool {
        self.marks.contains(&Mark::Ready)
    }

    pub fn expect_between_steps(&self) -> Result<()> {
        if self.is_in_step(self.epoch()) {
            return Err(Error::invalid("the step", "under way", "finished first"));
        }
        Ok(())
    }

    pub fn end_step(&mut self) {
        self.has_begun = false;
    }

    /// A step ends with a reset, and with the capture that it began in: those launches never ran.
    fn is_in_step(&self, now: Epoch) -> bool {
        self.has_begun
            && self.began.resets == now.resets
            && (self.began.capture.is_none() || self.began.capture == now.capture)
    }

    fn epoch(&self) -> Epoch {
        Epoch { resets: self.member.resets(), capture: self.queues[0].capture_number() }
    }
}
