//! One order for a rank's calls on the emulated streams that it is redirected to, none of which captures.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rankfold_emulator::{Command, Machine, QueueId};

use super::emulated::EmulatedStream;
use super::{CallOrder, KeepAlive, Stream};
use crate::{Result, lock};

pub(super) struct EmulatedOrder {
    machine: Arc<Machine>,
    /// For the host's waits.
    queue: QueueId,
    /// The event behind the latest call.
    latest: Mutex<Arc<AtomicBool>>,
}

impl EmulatedOrder {
    pub fn new(machine: &Arc<Machine>, gpu: usize) -> Self {
        let latest = Mutex::new(Arc::new(true.into()));
        Self { machine: Arc::clone(machine), queue: machine.create_queue(gpu), latest }
    }

    fn latest(&self) -> Arc<AtomicBool> {
        Arc::clone(&lock(&self.latest))
    }
}

impl CallOrder for EmulatedOrder {
    fn begin(&self, stream: &dyn Stream, _: bool, _: &dyn Fn() -> KeepAlive) -> Result<()> {
        self.machine.enqueue(queue_of(stream), [Command::Await(self.latest())]);
        Ok(())
    }

    fn end(&self, stream: &dyn Stream, _: &dyn Fn() -> KeepAlive) -> Result<()> {
        *lock(&self.latest) = Arc::default();
        self.machine.enqueue(queue_of(stream), [Command::Record(self.latest())]);
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        self.machine.enqueue(self.queue, [Command::Await(self.latest())]);
        Ok(self.machine.synchronize(self.queue)?)
    }

    fn is_idle(&self) -> bool {
        self.machine.catch_up();
        self.latest().load(Relaxed)
    }

    #[cfg(feature = "c-interface")]
    fn query(&self) -> Result<bool> {
        Ok(self.is_idle())
    }

    fn has_graphs(&self) -> bool {
        false
    }
}

fn queue_of(stream: &dyn Stream) -> QueueId {
    (stream as &dyn Any).downcast_ref::<EmulatedStream>().expect("it is on the same GPU").current()
}
