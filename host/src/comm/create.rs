//! The ways to make a group. Each checks its arguments, makes a bootstrap, and connects.

use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::connect::{Memory, Setup, run_rank_setup, run_setup};
use super::probe;
use crate::bootstrap::{CallerBarrier, Hello, InProcess, Key, UnixBootstrap, check_world};
use crate::log::log;
use crate::{
    Communicator, CommunicatorBuilder, Device, Error, Id, Job, Link, Mapping, Queue, Result,
};

impl CommunicatorBuilder {
    /// Makes a group with one rank for each of `devices`, each on a new queue.
    ///
    /// A GPU may repeat, up to its number of hardware queues: 8,
    /// or up to 32 if `CUDA_DEVICE_MAX_CONNECTIONS` says so when CUDA starts.
    ///
    /// This loads the kernels, allocates the workspaces and proves the links with a trial exchange,
    /// and waits for all of that.
    pub fn for_devices(&self, devices: &[Device]) -> Result<Vec<Communicator>> {
        check_world(devices.len())?;
        self.for_queues(&devices.iter().map(Queue::new).collect::<Result<Vec<_>>>()?)
    }

    /// As [`for_devices`](Self::for_devices), with one rank on each of `queues`.
    pub fn for_queues(&self, queues: &[Queue]) -> Result<Vec<Communicator>> {
        run_setup(|| {
            self.check(self.workspace_bytes_for(queues.len()), queues.len())?;
            check_queues(queues)?;
            let (world, memory) = (queues.len(), Memory::Allocated);
            let bootstrap = Arc::new(InProcess::new(world));
            Setup { builder: self, queues, first_rank: 0, world, bootstrap, memory }.connect()
        })
    }

    /// Makes one rank over memory that the caller has mapped. The others make the same call, each
    /// on its own thread or in its own process. The mapping's size replaces
    /// [`workspace_bytes`](Self::workspace_bytes), and its link is [`Link::Peer`].
    ///
    /// `barrier` must return only once every rank has called it, and should fail rather than wait
    /// for ever. It is called twice here, and twice in each [`reset`](Communicator::reset). This
    /// also waits for a trial exchange.
    ///
    /// # Safety
    /// The addresses are what [`Mapping`] says, and `queue`'s GPU can read and write them. Each
    /// workspace is memory of its own rank's GPU, and not of the host. Nothing else uses it, and it
    /// stays mapped, until every rank has dropped its communicator and its graphs and has waited
    /// for its queue.
    pub unsafe fn for_mapping<E: Display>(
        &self,
        queue: &Queue,
        rank: usize,
        mapping: &Mapping,
        mut barrier: impl FnMut() -> Result<(), E> + Send + 'static,
    ) -> Result<Communicator> {
        run_rank_setup(|| {
            let world = mapping.workspaces.len();
            self.check(mapping.bytes, world)?;
            if let Some(link @ Link::Host) = self.link {
                return Err(Error::invalid("link", link, "peer or unset over a mapping"));
            }
            mapping.check(queue, rank)?;
            let barrier =
                move || barrier().map_err(|error| Error::Barrier { cause: error.to_string() });
            let comm = Setup {
                builder: &self.clone().link(Link::Peer).workspace_bytes(mapping.bytes),
                queues: std::slice::from_ref(queue),
                first_rank: rank,
                world,
                bootstrap: Arc::new(CallerBarrier(Mutex::new(barrier))),
                memory: Memory::Mapped(mapping),
            }
            .connect()?
            .remove(0);
            probe::compare_tunings(&comm, &self.tuning).map(|()| comm)
        })
    }

    /// Makes `rank` of a group of `world_size`. Each of the others makes the same
    /// call with the same `id`, in a process or thread of its own. It waits for all of them.
    ///
    /// Only a holder of the id can join, and nothing listens on the network. Once a group has
    /// formed, its id can form another. Ranks whose settings or versions differ all get an error.
    ///
    /// The ranks are on one machine, unless the id is [for several](Id::for_machines).
    ///
    /// ```
    /// use rankfold::{Communicator, Device, Id, Op, Queue};
    ///
    /// let id = Id::new()?; // send `id.to_bytes()` to the other processes
    /// let rank = move |rank: usize| {
    ///     let queue = Queue::new(&Device::auto()?)?;
    ///     let mut comm = Communicator::builder().join(&queue, rank, 2, &id)?;
    ///     let mut values = queue.upload(&[1.0 + rank as f32])?;
    ///     comm.all_reduce_in_place(&mut values, Op::Sum)?;
    ///     values.to_vec()
    /// };
    /// let other = std::thread::spawn(move || rank(1));
    /// assert_eq!(rank(0)?, [3.0]);
    /// assert_eq!(other.join().unwrap()?, [3.0]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn join(
        &self,
        queue: &Queue,
        rank: usize,
        world_size: usize,
        id: &Id,
    ) -> Result<Communicator> {
        run_rank_setup(|| match id.network_id(queue.device().is_emulated())? {
            Some(id) => self.join_by_network(queue, rank, world_size, id),
            None => self.join_machine(queue, Key::Id(id), rank, world_size, 0..world_size),
        })
    }

    /// [`join`](Self::join) for processes that `torchrun`, `mpirun` or `srun` started on one
    /// machine. Only processes of the same user can join.
    pub fn join_job(&self, queue: &Queue, job: &Job) -> Result<Communicator> {
        let (rank, world) = (job.rank(), job.world_size());
        run_rank_setup(|| self.join_machine(queue, Key::Job(job), rank, world, 0..world))
    }

    /// Makes `rank` of a group of `world_size`, whose ranks reach each other through a channel of
    /// your own, such as MPI. They may be on several machines.
    ///
    /// `all_gather` gets 1024 bytes, and returns those of all ranks, back to back in rank order. It
    /// is called once on one machine and three times on several, and should fail rather than wait
    /// for ever. It carries the secrets that let a process join.
    ///
    /// Several machines need the feature `nccl`. Each holds up to 64 ranks, and there are up to 32,768
    /// in all. Unless each has equally many consecutive ones, NCCL carries all of their data. Their sums are rounded on each machine and then
    /// added in NCCL's order. All ranks still get the same bits, but not those of one machine. Such
    /// a group cannot be [reset](Communicator::reset): drop it and join again. Its drop waits up to
    /// five seconds for pending work.
    ///
    /// NCCL's rules then hold too. Each rank needs a thread of its own, since a call can wait for
    /// the other machines. A graph's replay matches only replays of the same capture. The calls of
    /// two such groups on one GPU must not run side by side.
    pub fn join_through<E: Display>(
        &self,
        queue: &Queue,
        rank: usize,
        world_size: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>,
    ) -> Result<Communicator> {
        let all_gather = |bytes: &[u8]| {
            all_gather(bytes).map_err(|error| Error::AllGather { cause: error.to_string() })
        };
        run_rank_setup(|| self.join_anywhere(queue, rank, world_size, all_gather, None))
    }

    /// Joins the ranks `here`, which are those of this machine and are numbered as in the whole
    /// world.
    pub(super) fn join_machine(
        &self,
        queue: &Queue,
        key: Key<'_>,
        rank: usize,
        world: usize,
        here: Range<usize>,
    ) -> Result<Communicator> {
        self.check(self.workspace_bytes_for(here.len()), here.len())?;
        let hello = self.hello(queue, rank, world, here.clone())?;
        log!(info, rank, world, "waiting for the ranks {here:?} on a Unix socket");
        let setup = Setup {
            builder: self,
            queues: std::slice::from_ref(queue),
            first_rank: rank - here.start,
            world: here.len(),
            bootstrap: Arc::new(UnixBootstrap::join(key, hello, self.join_timeout)?),
            memory: Memory::Exported,
        };
        Ok(setup.connect()?.remove(0))
    }

    /// It holds the settings that must be the same on every rank.
    pub(super) fn hello(
        &self,
        queue: &Queue,
        rank: usize,
        world: usize,
        here: Range<usize>,
    ) -> Result<Hello> {
        if rank >= world {
            return Err(Error::invalid("rank", rank, format!("below {world}")));
        }
        let settings = [
            ("back end", if queue.device().is_emulated() { "emulator" } else { "CUDA" }.into()),
            ("workspace_bytes", self.workspace_bytes_for(here.len()).to_string()),
            ("link", self.link.map_or("unset".into(), |link| link.to_string())),
            ("max_blocks", self.max_blocks.to_string()),
            ("multicast", self.multicast.to_string()),
            ("tuning", format!("table {:08x}", self.tuning.checksum())),
        ];
        Ok(Hello::new(rank, world, here, settings.map(|(name, value)| (name.into(), value)).into()))
    }
}

fn check_queues(queues: &[Queue]) -> Result<()> {
    for (rank, queue) in queues.iter().enumerate() {
        if let Some(earlier) = queues[..rank].iter().position(|other| other == queue) {
            let actual = format!("the same queue for ranks {earlier} and {rank}");
            return Err(Error::invalid("queues", actual, "a queue of its own for each rank"));
        }
        if queue.device().info().machine != queues[0].device().info().machine {
            let actual = format!("of different machines for ranks 0 and {rank}");
            return Err(Error::invalid("devices", actual, "all CUDA, or all of one emulator"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::Emulator;

    /// The emulator has no alias fence, so no result would show the difference.
    #[test]
    fn multicast_turns_dependent_launch_off() {
        const BYTES: usize = 256 << 10;
        let emulator = Emulator::builder().build();
        let queue = Queue::new(&emulator.devices()[0]).unwrap();
        let is_dependent = |is_asked_for, has_multicast| {
            let workspaces = [queue.zeros(BYTES).unwrap()];
            let mut mapping = Mapping::new(&[workspaces[0].address()], BYTES);
            if has_multicast {
                mapping = mapping.multicast(emulator.map_multicast(&workspaces).unwrap());
            }
            let builder = Communicator::builder().dependent_launch(is_asked_for);
            // SAFETY: the workspace outlives the rank, which is idle once it is set up.
            let comm =
                unsafe { builder.for_mapping(&queue, 0, &mapping, || Ok::<_, Infallible>(())) };
            comm.unwrap().rank.dependent_launch
        };
        assert!(is_dependent(true, false));
        assert!(!is_dependent(true, true));
        assert!(!is_dependent(false, false));
    }
}
