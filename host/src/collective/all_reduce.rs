//! The plain all-reduce.

use rankfold_kernels::codec::{Format, TILE_LEN, TILE_VEC8S};
use rankfold_kernels::collective::{all_reduce, coded_two_shot, pull};
use rankfold_kernels::protocol::lamport::SLOT_STRIDE;
use rankfold_kernels::protocol::signature::Field;
use rankfold_kernels::{Pack, catalog};

use super::any_reduction::AnyReduction;
use super::operands::Operands;
use super::routed::Routing;
use super::two_shot::TwoShot;
use super::{
    Call, Collective, Kind, Launcher, Rank, Signature, all_gather, broadcast, reduce_scatter,
};
use crate::backend::network::{Operator, StepKind};
use crate::plan::channels::{self, Traffic};
use crate::plan::{AllReduceRequest, Pattern, Plan, Protocol, Registered, Topology, lamport};
use crate::runtime::Region;
use crate::transport::{InterNode, Scope, typed_step};
use crate::{Reduction, Result};

pub(crate) struct AllReduce(pub Reduction);

impl Collective for AllReduce {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        call.check_pair(rank)?;
        if let Some(any) = AnyReduction::of(call, self.0.op)? {
            return any.plan(rank, call, self.0);
        }
        let operands = Operands::reducing(call, self.0.op)?;
        self.request(rank, call.topology(rank), operands).plan(&rank.rules, &rank.rules.all_reduce)
    }

    fn signature(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        let is_auto = call.factor.is_some()
            || call.element.as_float().is_none_or(|dtype| self.0.is_auto(dtype));
        let is_plan_shared = !is_auto || rank.inter_node().is_none();
        let mut signature = Signature::new(Kind::AllReduce, call, plan);
        if let Protocol::ZeroCopy { .. } = plan.protocol {
            let is_whole = call.input.span().is_whole() && call.output.span().is_whole();
            signature.details = signature.details.with(Field::ALIGNMENT, is_whole.into());
        }
        Signature { op: Some(self.0.op), is_plan_shared, ..signature }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe {
            match AnyReduction::of(call, self.0.op)? {
                Some(any) => any.all_reduce(on, call, plan, None),
                None => self.enqueue(on, Operands::reducing(call, self.0.op)?, plan),
            }
        }
    }
}

impl AllReduce {
    #[inline]
    pub(super) fn request(
        &self,
        rank: &Rank,
        topology: Topology,
        operands: Operands<'_>,
    ) -> AllReduceRequest {
        let (Operands { input, output, dtype, .. }, workspace) =
            (operands, rank.member.workspace());
        let registered = match (workspace.has_registered(input), workspace.has_registered(output)) {
            (false, _) => Registered::Neither,
            (true, _) if input.address == output.address => Registered::InPlace,
            (true, false) => Registered::Input,
            (true, true) => Registered::Both,
        };
        let (Topology { world, max_blocks, .. }, bytes) = (topology, input.bytes as u64);
        AllReduceRequest { reduction: self.0, dtype, world, bytes, registered, max_blocks }
    }

    /// # Safety
    /// The regions are on the rank's queue, equally long, and the same or disjoint. `plan` is from
    /// their [`request`](Self::request). The functions below rest on that too.
    pub(super) unsafe fn enqueue(
        &self,
        on: &Launcher<'_>,
        operands: Operands<'_>,
        plan: Plan,
    ) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe {
            match on.rank.inter_node() {
                Some(nodes) => self.across_nodes(on, nodes, operands),
                None => within_node(on, operands, plan),
            }
        }
    }

    /// Each rail reduces one part. What does not divide evenly takes the first rail alone, because
    /// two rails may add in different orders.
    unsafe fn across_nodes(
        &self,
        on: &Launcher<'_>,
        nodes: &InterNode,
        all: Operands<'_>,
    ) -> Result<()> {
        const PACK: usize = Pack::BYTES as usize;
        let (Operands { input, output, dtype, op, .. }, place) = (all, nodes.local_rank());
        let part = output.bytes / nodes.position.ranks_per_node / PACK * PACK;
        let even = part * nodes.position.ranks_per_node;
        let (own, rest) = (output.part(place * part, part), output.part(even, output.bytes - even));
        let kind = StepKind::AllReduce(Operator::Plain(op));
        let step =
            |Region { address, bytes, .. }| typed_step(kind, address, address, bytes, dtype.into());
        let carried = [own].into_iter().chain((place == 0).then_some(rest));
        let steps: Vec<_> = carried.filter(|region| region.bytes > 0).map(step).collect();
        // SAFETY: every launch and step is on matching parts of the input and the output.
        unsafe {
            let mut unscattered = all;
            if self.0.is_auto(dtype) {
                let parts = Operands { input: input.part(0, even), output: own, ..all };
                reduce_scatter::within_node(on, parts, part as u64)?;
                unscattered = Operands { input: input.part(even, rest.bytes), output: rest, ..all };
            }
            let rules = &on.rank.rules;
            let plan =
                self.request(on.rank, on.topology, unscattered).plan(rules, &rules.all_reduce)?;
            within_node(on, unscattered, plan)?;
            on.on_network(nodes, Scope::Rail, &steps)?;
            all_gather::within_node(on, own, output.part(0, even))?;
            broadcast::within_node(on, rest, rest, 0)
        }
    }
}

/// With a root, the plan is through the Lamport buffers or exact over channels.
pub(super) unsafe fn within_node(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    plan: Plan,
) -> Result<()> {
    let bytes = operands.input.bytes as u64;
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the regions meet the conditions of every all-reduce kernel.
    unsafe {
        match (plan.pattern, plan.protocol) {
            (Pattern::Ring, _) => Routing::ring(operands, on.topology.world).launch(on, operands),
            (Pattern::Tree { group_size }, _) => {
                Routing::tree(bytes, group_size).launch(on, operands)
            }
            (pattern, Protocol::Lamport) => through_lamport(on, operands, pattern),
            (_, protocol @ (Protocol::Push | Protocol::Pull)) => {
                let traffic = TwoShot::traffic_of_all_reduce(on, operands.input.bytes);
                TwoShot::all_reduce(on, operands, protocol, traffic).launch(on)
            }
            (_, Protocol::Coded(format)) => in_tiles(on, operands, format),
            (pattern, Protocol::ZeroCopy { staged }) => zero_copy(on, operands, pattern, staged),
        }
    }
}

unsafe fn through_lamport(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    pattern: Pattern,
) -> Result<()> {
    let (Operands { dtype, op, .. }, Rank { kernels, topology, .. }) = (operands, on.rank);
    let (input, output) = (operands.input.span(), operands.output.span());
    let chunks = topology.chunks(pattern, input.bytes);
    let (variants, small) = match pattern {
        Pattern::TwoShot => {
            (kernels.get::<catalog::TwoShot>(), kernels.get::<catalog::SmallTwoShot>())
        }
        _ => (kernels.get::<catalog::OneShot>(), kernels.get::<catalog::SmallOneShot>()),
    };
    let shaped = |variant| (variant, lamport::shape(on.budget(variant), chunks.each));
    let may_be_small = operands.is_whole_sum()
        && output.bytes == input.bytes
        && input.bytes == u64::from(chunks.each * topology.width(pattern)) * Pack::BYTES
        && (pattern == Pattern::OneShot || chunks.each.is_multiple_of(SLOT_STRIDE))
        && on.rank.device_comm.multicast.is_null();
    let small = small.exact.as_ref().filter(|_| may_be_small).map(shaped);
    let (variant, shape) = small
        .filter(|(_, shape)| shape.grid * shape.block >= chunks.each)
        .unwrap_or_else(|| shaped(variants.pick(operands.is_whole_sum())));
    let args = |comm| all_reduce::Args { comm, input, output, chunks, dtype, op };
    // SAFETY: the caller vouches for the regions.
    unsafe { on.launch(variant, shape, chunks.count(), args) }
}

unsafe fn in_tiles(on: &Launcher<'_>, operands: Operands<'_>, format: Format) -> Result<()> {
    use coded_two_shot::{Args, SHARED_BYTES};
    let (Operands { dtype, op, .. }, Rank { kernels, topology, .. }) = (operands, on.rank);
    let (input, output) = (operands.input.span(), operands.output.span());
    let tile_packs = u64::from(TILE_LEN) / dtype.per_pack() as u64;
    let units = input.bytes.div_ceil(Pack::BYTES * tile_packs * u64::from(topology.world));
    let (unit_packs, slots) = (format.width.tile_bytes() / 16, 2 * (topology.world - 1));
    let traffic =
        Traffic { units, unit_packs, slots, depth: 2, granule: 1, suits_large_blocks: false };
    let (schedule, _) = on.schedule(traffic);
    let variant = kernels.get::<catalog::CodedTwoShot>().general();
    let fits = on.budget(variant).max_grid(TILE_VEC8S, SHARED_BYTES) >= schedule.channels;
    let block = if fits { TILE_VEC8S } else { TILE_VEC8S / 2 };
    let shape = channels::shape(on.budget(variant), schedule.channels, block, |_| SHARED_BYTES);
    let args = |comm| Args { comm, schedule, input, output, format, dtype, op };
    // SAFETY: the caller vouches for the regions.
    unsafe { on.launch(variant, shape, schedule.exchanges.into(), args) }
}

unsafe fn zero_copy(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    pattern: Pattern,
    staged: bool,
) -> Result<()> {
    let (Operands { dtype, op, .. }, Rank { kernels, topology, member, .. }) = (operands, on.rank);
    let (input, output) = (operands.input.span(), operands.output.span());
    // Each share starts on a cache line.
    let units =
        input.bytes.div_ceil(Pack::BYTES * u64::from(topology.width(pattern))).next_multiple_of(8);
    let schedule = on.topology.peer_barriers(member.workspace().barrier_counts(), units, pattern);
    let (variant, staged_packs) = match &kernels.get::<catalog::PullStaged>().exact {
        Some(variant) if staged && operands.is_whole_sum() => (variant, topology.world.max(4)),
        _ => (kernels.get::<catalog::Pull>().pick(operands.is_whole_sum()), 0),
    };
    let block = channels::pull_block(*topology, schedule, staged_packs);
    let shared_bytes = |block| pull::shared_bytes(block, staged_packs);
    let shape = channels::shape(on.budget(variant), schedule.channels, block, shared_bytes);
    if pattern == Pattern::TwoShot {
        member.expose_buffers();
    }
    let offsets =
        [operands.input, operands.output].map(|region| member.workspace().peer_offsets(region));
    let two_shot = (pattern == Pattern::TwoShot).into();
    let args = |comm| pull::Args { comm, schedule, input, output, offsets, dtype, op, two_shot };
    // SAFETY: the caller vouches for the regions. The group keeps registered buffers for as long as
    // a peer may use them, and only in two shots does a peer use the output.
    unsafe { on.launch(variant, shape, 0, args) }
}
