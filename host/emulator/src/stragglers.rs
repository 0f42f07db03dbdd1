//! Stores to host memory that are still on their way after their launch has ended.
//!
//! Only those of a rank to its own workspace stay behind, and only where they
//! [linger](State::lingers). They arrive when a later launch fences, when the queue touches their
//! line again or runs out of launches, or when nothing else can happen. So only another queue can tell.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::queue::QueueId;
use crate::state::State;
use crate::threads::BlockId;

impl State {
    /// Hands such stores from a block that has ended over to its queue.
    pub fn leave_stragglers(&mut self, block: BlockId) {
        if !self.lingers {
            return;
        }
        let queue = self.blocks[block].queue;
        self.blocks[block].unfenced.pass_barrier();
        for line in self.blocks[block].unfenced.take(0) {
            if self.memory.is_pinned_by(queue, line)
                && let Some(parcel) = self.transit.take(block, line)
            {
                self.blocks[block].lines_in_transit -= 1;
                self.deliver_straggler(queue, line);
                self.queues[queue].stragglers.insert(line, (self.blocks[block].launch, parcel));
            }
        }
    }

    pub fn deliver_straggler(&mut self, queue: QueueId, line: u64) {
        if let Some((_, parcel)) = self.queues[queue].stragglers.swap_remove(&line) {
            self.deliver(&parcel);
        }
    }

    /// Delivers those of the launches before `launch`, and returns whether there were any.
    pub fn deliver_stragglers(&mut self, queue: QueueId, launch: u64) -> bool {
        let all = std::mem::take(&mut self.queues[queue].stragglers);
        let (due, rest): (IndexMap<_, _, FxBuildHasher>, _) =
            all.into_iter().partition(|(_, (from, _))| *from < launch);
        self.queues[queue].stragglers = rest;
        due.values().for_each(|(_, parcel)| self.deliver(parcel));
        !due.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rankfold_kernels::{Global, Thread};

    use crate::{Command, Config, Launch, Machine, Sharing};

    fn launch(body: impl Fn(Thread<'_>) + Send + Sync + 'static) -> Command {
        Command::Launch(Launch {
            name: "wrong_kernel",
            grid: 1,
            block: 1,
            cluster: 1,
            shared_bytes: 0,
            dependent: false,
            body: Arc::new(body),
        })
    }

    /// One launch stores to its queue's own memory, and the next raises a peer's flag and waits for
    /// the answer. Counts the seeds with which the peer finds the flag without the data.
    fn seeds_that_expose(sharing: Sharing, fences: bool) -> usize {
        let exposes = |&seed: &u64| {
            let machine = Machine::new(Config { seed, ..Config::default() });
            let [sender, peer] = [(); 2].map(|()| machine.create_queue(0));
            let [data, flag] = [sender, peer]
                .map(|queue| Global::<u32>::new(machine.allocate(queue, 4, sharing).unwrap()));
            // SAFETY: the emulator checks every access.
            unsafe {
                let signal = launch(move |t| {
                    if fences {
                        t.fence();
                    }
                    t.store_relaxed(flag, 1);
                    while t.load_relaxed(flag) == 1 {
                        t.idle(u64::MAX);
                    }
                });
                let receive = launch(move |t| {
                    while t.load_acquire(flag) != 1 {
                        t.idle(u64::MAX);
                    }
                    t.store_relaxed(flag, t.load(data));
                });
                machine.enqueue(sender, [launch(move |t| t.store(data, 9)), signal]);
                machine.enqueue(peer, [receive]);
            }
            let is_nine = |queue, word: Global<u32>| {
                machine.synchronize(queue).unwrap();
                machine.access(word.address(), 4, |bytes| *bytes == 9u32.to_le_bytes()).unwrap()
            };
            assert!(is_nine(sender, data), "an idle queue has a store under way, seed {seed}");
            !is_nine(peer, flag)
        };
        (0..100).filter(exposes).count()
    }

    #[test]
    fn trust_in_the_end_of_a_launch_is_exposed_in_host_memory_only() {
        assert!(seeds_that_expose(Sharing::Host, false) > 0);
        assert_eq!(seeds_that_expose(Sharing::Host, true), 0);
        assert_eq!(seeds_that_expose(Sharing::Peers, false), 0);
    }
}
