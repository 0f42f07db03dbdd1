//! A set-up's all-gather by NCCL, for ranks that have only an id in common.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::network::{NcclFailure, Network, NetworkComm, Step, StepKind, UniqueId};
use crate::{Device, Error, Queue, Result, lock};

const PERIOD: Duration = Duration::from_millis(5);

pub(crate) struct NetworkAllGather {
    /// Absent once it has been aborted or taken.
    comm: Mutex<Option<Box<dyn NetworkComm>>>,
    queue: Queue,
    rank: usize,
    world: usize,
    timeout: Duration,
}

impl NetworkAllGather {
    /// Waits for the id's other ranks. This and each all-gather take up to `timeout`.
    pub fn connect(
        network: &dyn Network,
        device: &Device,
        id: UniqueId,
        (rank, world): (usize, usize),
        timeout: Duration,
    ) -> Result<Self> {
        let (queue, start) = (Queue::new(device)?, Instant::now());
        let comm =
            network.connect(queue.stream(), id, (rank, world), &|| start.elapsed() > timeout)?;
        Ok(Self { comm: Mutex::new(Some(comm)), queue, rank, world, timeout })
    }

    /// Gives the bytes of all ranks, which are equally many.
    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        let (mut all, start) = (self.queue.zeros::<u8>(self.world * own.len())?, Instant::now());
        let (offset, gives_up) = (self.rank * own.len(), || start.elapsed() > self.timeout);
        all.slice_mut(offset..offset + own.len())?.write(own)?;
        let step = Step::of_bytes(
            StepKind::AllGather,
            all.address() + offset as u64,
            all.address(),
            own.len(),
        );
        // SAFETY: the buffer is freed in the queue's order, and a communicator that has failed is gone.
        let enqueue = |comm: &mut Box<dyn NetworkComm>| unsafe {
            comm.begin_enqueue(self.queue.stream(), &[step])?;
            comm.finish_enqueue(self.queue.stream(), &gives_up)
        };
        let enqueued = lock(&self.comm).as_mut().map_or(Err(NcclFailure::GaveUp), enqueue);
        let (waiting, has_ended) = mpsc::channel::<()>();
        let watch = move || {
            let mut failure = enqueued.err();
            while failure.is_none()
                && has_ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout)
            {
                let broken = lock(&self.comm).as_ref().and_then(|comm| comm.async_error());
                failure = broken.or(gives_up().then_some(NcclFailure::GaveUp));
            }
            failure.inspect(|_| self.take().into_iter().for_each(NetworkComm::abort))
        };
        let failure = thread::scope(|scope| {
            let watcher = scope.spawn(watch);
            let drained = self.queue.drain();
            drop(waiting);
            drained.map(|()| watcher.join().expect("it does not panic"))
        })?;
        let cause = match failure {
            None => return all.to_vec(),
            Some(NcclFailure::GaveUp) => {
                format!("the other machines did not answer within {:?}", self.timeout)
            }
            Some(NcclFailure::Code(code)) => {
                format!("NCCL failed with its code {code} (NCCL_DEBUG=WARN says more)")
            }
        };
        Err(Error::Join { cause })
    }

    /// Hands over its communicator, which serves no all-gather afterwards.
    pub fn take(&self) -> Option<Box<dyn NetworkComm>> {
        lock(&self.comm).take()
    }
}

impl Drop for NetworkAllGather {
    fn drop(&mut self) {
        // Its last all-gather may have told the other ranks of a failure, and that should reach them.
        let start = Instant::now();
        if let Some(comm) = self.take() {
            comm.close(&|| start.elapsed() > self.timeout.min(Duration::from_secs(5)));
        }
    }
}
