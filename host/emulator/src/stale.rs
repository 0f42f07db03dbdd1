//! What an ordinary load still finds, if it has not acquired another queue's ordinary store.
//!
//! Each thread has a *view*: the latest moment up to which it is sure to see what has arrived. Its
//! start, the wait for the previous launch, a fence and an acquiring load bring that up to date.
//! Threads that meet at a barrier or a shuffle all leave with the latest of their views.

use rustc_hash::FxHashMap;

use crate::queue::QueueId;
use crate::transit::Parcel;

/// A count of arrivals.
pub(crate) type Moment = u64;

#[derive(Default)]
pub(crate) struct Stale {
    now: Moment,
    /// By line, its latest arrival and the bytes that this replaced.
    replaced: FxHashMap<u64, (Moment, Parcel)>,
}

impl Stale {
    pub fn now(&self) -> Moment {
        self.now
    }

    /// Notes an arrival. `old` is the parcel, holding the bytes that it replaced.
    pub fn record(&mut self, old: Parcel) {
        self.now += 1;
        // Keeping the Lamport buffers' atomic stores too would make the emulator up to half again
        // as slow.
        if !old.origin.is_atomic {
            self.replaced.insert(old.line, (self.now, old));
        } else if !self.replaced.is_empty() {
            self.replaced.remove(&old.line);
        }
    }

    /// The old bytes that a thread of `queue` with this `view` may find in `line`. Only the first
    /// look at a line finds any, so that a loop of ordinary loads ends.
    pub fn take(&mut self, line: u64, queue: QueueId, view: Moment) -> Option<Parcel> {
        if self.replaced.is_empty() {
            return None;
        }
        let (arrival, old) = self.replaced.remove(&line)?;
        (arrival > view && old.origin.queue != queue).then_some(old)
    }

    /// Forgets all arrivals, for when no thread is left that could have missed one.
    pub fn clear(&mut self) {
        self.replaced = FxHashMap::default();
    }
}
