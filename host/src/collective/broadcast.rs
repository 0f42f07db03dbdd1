//! The broadcast.

use rankfold_kernels::collective::broadcast::Args;
use rankfold_kernels::protocol::segment::Shares;
use rankfold_kernels::{Pack, catalog};

use super::spread::Spread;
use super::{Call, Collective, Kind, Launcher, Rank, Signature};
use crate::Result;
use crate::backend::network::{Step, StepKind};
use crate::plan::{Pattern, Plan, Protocol, Topology, lamport};
use crate::runtime::Region;
use crate::transport::Scope;

pub(crate) struct Broadcast {
    pub root: usize,
}

impl Collective for Broadcast {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        call.check_pair(rank)?;
        rank.check_rank("root", self.root)?;
        Ok(plan(rank, call.topology(rank), call.input.bytes))
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature { root: Some(self.root), ..Signature::new(Kind::Broadcast, call, plan) }
    }

    /// Across machines, the root's rail carries the data to each, which then broadcasts it.
    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, _: Plan) -> Result<()> {
        let (Call { input, output, .. }, root) = (*call, self.root);
        // SAFETY: planning has checked the regions and the root.
        unsafe {
            let Some(nodes) = on.rank.inter_node() else {
                return within_node(on, input, output, root as u32);
            };
            let (root_node, local_root) =
                (root / nodes.position.ranks_per_node, root % nodes.position.ranks_per_node);
            if output.bytes > 0 && local_root == nodes.local_rank() {
                on.on_network(nodes, Scope::Rail, &[rail_step(input, output, root_node)])?;
            }
            within_node(on, output, output, local_root as u32)
        }
    }
}

/// # Safety
/// The regions are on the rank's queue, equally long, and the same or disjoint. `root` is a rank of
/// the machine.
pub(super) unsafe fn within_node(
    on: &Launcher<'_>,
    input: Region<'_>,
    output: Region<'_>,
    root: u32,
) -> Result<()> {
    let (protocol, world) = (plan(on.rank, on.topology, input.bytes).protocol, on.topology.world);
    let (copies_input, input, output) =
        (input.address != output.address, input.span(), output.span());
    if input.bytes == 0 {
        return Ok(());
    }
    if protocol == Protocol::Lamport {
        let is_whole = input.is_whole() && output.is_whole();
        let variant = on.rank.kernels.get::<catalog::Broadcast>().pick(is_whole);
        let shape = lamport::shape(on.budget(variant), input.bytes.div_ceil(Pack::BYTES) as u32);
        on.compare_next();
        // SAFETY: those and the plan are the conditions of `Args`.
        return unsafe { on.launch(variant, shape, 1, |comm| Args { comm, input, output, root }) };
    }
    let pulls = protocol == Protocol::Pull || world == 1;
    let (first_owner, owners, dealer) =
        if pulls { (root, 1, None) } else { ((root + 1) % world, world - 1, Some(root)) };
    let [input, output] =
        [input, output].map(|span| Shares { span, part_bytes: 0, dealt_to: owners });
    // SAFETY: those are its conditions.
    unsafe { Spread { input, output, first_owner, owners, dealer, pulls, copies_input }.launch(on) }
}

/// What does not fit one round of the Lamport buffers goes over the channels.
fn plan(rank: &Rank, topology: Topology, bytes: usize) -> Plan {
    let by_size = rank.rules.broadcast.as_ref().unwrap_or(&rank.rules.all_gather);
    let fits = bytes as u64 <= u64::from(topology.broadcast_capacity()) * Pack::BYTES;
    let listed = by_size.within(bytes as u64, topology.max_blocks);
    if fits || listed.protocol != Protocol::Lamport {
        listed
    } else {
        Pattern::OneShot.by(Protocol::Push)
    }
}

/// NCCL's broadcast from the machine `root`.
pub(super) fn rail_step(input: Region<'_>, output: Region<'_>, root: usize) -> Step {
    Step::of_bytes(StepKind::Broadcast(root), input.address, output.address, output.bytes)
}
