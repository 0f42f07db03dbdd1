//! Joining ranks that may be on several machines: those of each first, and then NCCL's communicators.

use std::time::Instant;

use crate::backend::network::{self, Network, UniqueId};
use crate::bootstrap::{
    Bootstrap, CallerAllGather, Hello, Key, Liveness, Machines, UnixBootstrap, agree,
};
use crate::log::log;
use crate::runtime::Timeouts;
use crate::transport::{Comms, InterNode, NetworkAllGather, Position, Scope};
use crate::{Communicator, CommunicatorBuilder, Error, Id, Queue, Result};

/// The most ranks on all machines together. A cause on the device has 16 bits for a rank.
const MAX_WORLD_SIZE: usize = 1 << 15;

impl Id {
    /// Makes an id by which ranks on several machines can [join](CommunicatorBuilder::join), under the
    /// rules of [`join_through`](CommunicatorBuilder::join_through). It needs the feature `nccl`, and
    /// loads the NCCL that `builder` names.
    ///
    /// This process then listens on the network, as NCCL's does, and must live until the ranks have
    /// joined. The id serves once, and each rank needs a GPU of its own. NCCL neither encrypts nor
    /// authenticates, so use it only on a network that you trust.
    pub fn for_machines(builder: &CommunicatorBuilder) -> Result<Self> {
        Self::of_network(network::load_nccl(builder.nccl_library.as_deref())?.unique_id()?, false)
    }
}

/// One rank's part in connecting the machines.
struct Joining<'a> {
    builder: &'a CommunicatorBuilder,
    queue: &'a Queue,
    everyone: &'a dyn Bootstrap,
    machines: Machines,
    position: Position,
}

impl CommunicatorBuilder {
    /// Joins with NCCL as the bootstrap.
    pub(super) fn join_by_network(
        &self,
        queue: &Queue,
        rank: usize,
        world: usize,
        id: UniqueId,
    ) -> Result<Communicator> {
        check_world(world)?;
        self.hello(queue, rank, world, 0..world)?;
        self.check(self.workspace_bytes_for(1), 1)?;
        let (device, place) = (queue.device(), (rank, world));
        let network = network::load(self.nccl_library.as_deref(), device.info())?;
        log!(info, rank, world, "waiting for the other ranks by NCCL");
        let bootstrap = NetworkAllGather::connect(&*network, device, id, place, self.join_timeout)?;
        self.join_anywhere(
            queue,
            rank,
            world,
            |bytes| bootstrap.all_gather(bytes),
            Some(&bootstrap),
        )
    }

    /// If `all_gather` is that of a `bootstrap`, the group keeps its communicator.
    pub(super) fn join_anywhere(
        &self,
        queue: &Queue,
        rank: usize,
        world: usize,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>>,
        bootstrap: Option<&NetworkAllGather>,
    ) -> Result<Communicator> {
        check_world(world)?;
        let everyone = CallerAllGather::new(all_gather, world);
        let hello = self.hello(queue, rank, world, 0..world).map(|mut hello| {
            hello.settings.push(("the feature nccl".into(), cfg!(feature = "nccl").to_string()));
            hello
        });
        let machines = everyone.find_machines(hello, queue.device().info().uuid)?;
        if machines.here.len() == world {
            return self.join_machine(queue, Key::Id(&machines.id), rank, world, 0..world);
        }
        if machines.share_a_gpu && !machines.are_even {
            let expected = "equally many consecutive ranks on each machine, or a GPU for each rank";
            return Err(Error::invalid(
                "the placement",
                "uneven, with ranks that share a GPU",
                expected,
            ));
        }
        let ranks_per_node = if machines.are_even { machines.here.len() } else { 1 };
        let position = Position { rank, world, ranks_per_node };
        Joining { builder: self, queue, everyone: &everyone, machines, position }.connect(bootstrap)
    }
}

impl Joining<'_> {
    fn connect(&self, bootstrap: Option<&NetworkAllGather>) -> Result<Communicator> {
        let (Position { rank, ranks_per_node, .. }, builder) = (self.position, self.builder);
        let has_world = !self.machines.share_a_gpu;
        // Each of NCCL's communicators, with the rank that makes its id.
        let wanted = [
            (Scope::World, 0, has_world && bootstrap.is_none()),
            (Scope::Envelopes, 0, has_world),
            (Scope::Rail, rank % ranks_per_node, ranks_per_node > 1),
        ];
        let wanted = Vec::from_iter(
            wanted.into_iter().filter(|each| each.2).map(|(scope, first, _)| (scope, first)),
        );
        let local = self.join_here().and_then(|here| {
            network::check_stream(self.queue.stream())?;
            Ok((here, network::load(builder.nccl_library.as_deref(), self.queue.device().info())?))
        });
        let ids = local.as_ref().map_err(Error::clone).and_then(|(_, network)| {
            let id = |&(_, first): &_| {
                Ok(if first == rank { network.unique_id()?.0.to_vec() } else { Vec::new() })
            };
            wanted.iter().map(id).collect::<Result<Vec<_>>>()
        });
        let ids = agree(self.everyone, ids.map_err(Into::into), builder.join_timeout)?;
        let ((comm, mut liveness), network) = local?;

        let mut comms = Comms::default();
        let connected = wanted.iter().enumerate().try_for_each(|(at, &(scope, first))| {
            let id = ids[first].get(at).and_then(|id| id[..].try_into().ok());
            let id = id.ok_or_else(|| Error::AllGather {
                cause: format!("NCCL's id from rank {first} is damaged"),
            })?;
            self.connect_scope(&*network, UniqueId(id), scope, &mut comms)
        });
        let mut start = |comms| self.start(&comm, comms, liveness.take());
        match bootstrap {
            // Its last all-gather comes before the group takes it, and the first steps of that tell all
            // ranks of a failure.
            Some(bootstrap) => {
                agree(self.everyone, connected.map_err(Into::into), builder.join_timeout)?;
                comms.world = bootstrap.take();
                start(comms)?;
            }
            None => {
                let started = connected.and_then(|()| start(comms));
                agree(self.everyone, started.map_err(Into::into), builder.join_timeout)?;
            }
        }
        Ok(comm)
    }

    /// Makes the group of this rank's machine. Where machines are uneven that has this rank alone, and
    /// the machine's ranks only watch each other.
    fn join_here(&self) -> Result<(Communicator, Option<Liveness>)> {
        let (Position { rank, world, .. }, Machines { here, id, .. }) =
            (self.position, &self.machines);
        if self.machines.are_even {
            let here = here[0]..here[0] + here.len();
            return Ok((
                self.builder.join_machine(self.queue, Key::Id(id), rank, world, here)?,
                None,
            ));
        }
        log!(
            info,
            rank,
            "NCCL carries all data, because the machines' ranks are uneven or scattered"
        );
        let (place, timeout) =
            (here.partition_point(|&peer| peer < rank), self.builder.join_timeout);
        let hello = Hello::new(place, here.len(), 0..here.len(), Vec::new());
        let mut liveness =
            Liveness::exchange(&UnixBootstrap::join(Key::Id(id), hello, timeout)?, timeout)?;
        let comm = self.builder.join_machine(
            self.queue,
            Key::Id(&Id::new()?),
            rank,
            world,
            rank..rank + 1,
        )?;
        let (status, here) = (comm.status().clone(), here.clone());
        liveness.watch(place, move |peer| status.note_loss(here[peer]))?;
        Ok((comm, Some(liveness)))
    }

    fn connect_scope(
        &self,
        network: &dyn Network,
        id: UniqueId,
        scope: Scope,
        comms: &mut Comms,
    ) -> Result<()> {
        let (Position { rank, world, ranks_per_node }, start) = (self.position, Instant::now());
        let (slot, place) = match scope {
            Scope::Rail => (&mut comms.rail, (rank / ranks_per_node, world / ranks_per_node)),
            Scope::World => (&mut comms.world, (rank, world)),
            Scope::Envelopes => (&mut comms.envelopes, (rank, world)),
        };
        let gives_up = || start.elapsed() > self.builder.join_timeout;
        *slot = Some(network.connect(self.queue.stream(), id, place, &gives_up)?);
        Ok(())
    }

    /// Hands `comms` to the rank. NCCL loads its kernels and makes its first connections in the first steps.
    fn start(&self, comm: &Communicator, comms: Comms, liveness: Option<Liveness>) -> Result<()> {
        let (member, timeout, has_world) =
            (&comm.rank.member, self.builder.join_timeout, comms.world.is_some());
        let timeouts = Timeouts { collective: timeout, point_to_point: timeout };
        let nodes = InterNode::new(comms, member.workspace(), self.position, liveness, timeouts)?;
        let nodes = member.inter_node.get_or_init(|| nodes);
        for scope in [Scope::Rail].into_iter().chain(has_world.then_some(Scope::World)) {
            // SAFETY: there is no step but the report's.
            let enqueued =
                unsafe { nodes.enqueue(&self.queue.lock()?, comm.rank.device_comm, scope, &[]) };
            enqueued.and(comm.extend_latest_call()).and_then(|()| self.queue.synchronize())?;
        }
        nodes.set_timeouts(self.builder.timeouts());
        log!(
            info,
            rank = self.position.rank,
            machines = nodes.nodes(),
            "connected to the other machines by NCCL"
        );
        Ok(())
    }
}

fn check_world(world: usize) -> Result<()> {
    if (1..=MAX_WORLD_SIZE).contains(&world) {
        return Ok(());
    }
    Err(Error::invalid("world_size", world, format!("from 1 to {MAX_WORLD_SIZE}")))
}
