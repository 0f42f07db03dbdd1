//! Joining the machines' groups into one.

use crate::backend::network::{self, UniqueId};
use crate::bootstrap::{Bootstrap, agree};
use crate::log::log;
use crate::transport::InterNode;
use crate::{Communicator, CommunicatorBuilder, Error, Queue, Result};

/// `comm` is the outcome of the set-up on this rank's machine. `everyone` connects all ranks.
pub(super) fn connect(
    builder: &CommunicatorBuilder,
    queue: &Queue,
    everyone: &dyn Bootstrap,
    layout @ (rank, _, ranks_per_node): (usize, usize, usize),
    comm: Result<Communicator>,
) -> Result<Communicator> {
    let (nccl, timeout) =
        (network::load(builder.nccl_library.as_deref(), queue.stream()), builder.join_timeout);
    // The ranks of the first machine each make the id of their rail.
    let id = comm.as_ref().and(nccl.as_ref()).map_err(Error::clone).and_then(|nccl| {
        Ok(if rank < ranks_per_node { nccl.unique_id()?.0.to_vec() } else { Vec::new() })
    });
    let ids = agree(everyone, id.map_err(Into::into), timeout)?;
    let (comm, nccl, rail) = (comm?, nccl?, rank % ranks_per_node);
    let join_rail = || -> Result<()> {
        let damaged =
            |_| Error::AllGather { cause: format!("NCCL's id from rank {rail} is damaged") };
        let (id, member) =
            (UniqueId(ids[rail][..].try_into().map_err(damaged)?), &comm.rank.member);
        let nodes = InterNode::connect(&*nccl, id, member.workspace(), layout, timeout)?;
        let nodes = member.inter_node.get_or_init(|| nodes);
        // NCCL loads its kernels and makes its first connections in the first step.
        // SAFETY: there is no step but the report's.
        unsafe { nodes.enqueue(&queue.lock()?, comm.rank.device_comm, &[])? };
        comm.extend_latest_call()?;
        queue.synchronize()?;
        nodes.set_timeout(builder.timeout);
        log!(info, rank, rail, machines = nodes.nodes(), "connected to the other machines by NCCL");
        Ok(())
    };
    agree(everyone, join_rail().map_err(Into::into), timeout)?;
    Ok(comm)
}
