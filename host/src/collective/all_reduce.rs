//! The plain all-reduce.

use rankfold_kernels::codec::{Format, TILE_LEN, TILE_VEC8S};
use rankfold_kernels::collective::routed::Route;
use rankfold_kernels::collective::{all_reduce, coded_two_shot, pull, raw_two_shot};
use rankfold_kernels::protocol::channel;
use rankfold_kernels::protocol::signature::Field;
use rankfold_kernels::{Pack, catalog};

use super::operands::Operands;
use super::routed::Routing;
use super::{
    Call, Collective, Kind, Launcher, Rank, Signature, all_gather, broadcast, reduce_scatter,
};
use crate::backend::network::{Step, StepKind};
use crate::plan::channels::{self, BLOCK};
use crate::plan::shared_gpu::{self, GPU_CHANNELS, GPU_RAW_CHANNELS};
use crate::plan::{AllReduceRequest, Pattern, Plan, Protocol, Registered, lamport};
use crate::runtime::{DataType, Region};
use crate::transport::InterNode;
use crate::{Reduction, Result};

/// The most output on one GPU that is worth keeping in an H100's cache for the next kernel.
const CACHED_BYTES: u32 = 32 << 20;

pub(crate) struct AllReduce(pub Reduction);

impl Collective for AllReduce {
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan> {
        let operands = Operands::reducing(call, self.0.op)?;
        call.check_pair(rank)?;
        self.request(rank, operands).plan(&rank.rules, &rank.rules.all_reduce)
    }

    fn signature(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        let is_auto = call.element.float().is_ok_and(|dtype| self.0.is_auto(dtype));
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
        unsafe { self.enqueue(on, Operands::reducing(call, self.0.op)?, plan, false) }
    }
}

impl AllReduce {
    #[inline]
    pub(super) fn request(&self, rank: &Rank, operands: Operands<'_>) -> AllReduceRequest {
        let (Operands { input, output, dtype, .. }, workspace) =
            (operands, rank.member.workspace());
        let registered = match (workspace.has_registered(input), workspace.has_registered(output)) {
            (false, _) => Registered::Neither,
            (true, _) if input.address == output.address => Registered::InPlace,
            (true, false) => Registered::Input,
            (true, true) => Registered::Both,
        };
        let (world, bytes) = (rank.topology.world, input.bytes as u64);
        AllReduceRequest { reduction: self.0, dtype, world, bytes, registered }
    }

    /// # Safety
    /// The regions are on the rank's queue, equally long, and the same or disjoint. `plan` is from
    /// their [`request`](Self::request). The functions below rest on that too.
    pub(super) unsafe fn enqueue(
        &self,
        on: &Launcher<'_>,
        operands: Operands<'_>,
        plan: Plan,
        is_read_next: bool,
    ) -> Result<()> {
        // SAFETY: the caller has the same duties.
        unsafe {
            match on.rank.inter_node() {
                Some(nodes) => self.across_nodes(on, nodes, operands),
                None => within_node(on, operands, plan, is_read_next),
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
        let (Operands { input, output, dtype, op }, place) = (all, nodes.local_rank());
        let part = output.bytes / nodes.ranks_per_node / PACK * PACK;
        let even = part * nodes.ranks_per_node;
        let (own, rest) = (output.part(place * part, part), output.part(even, output.bytes - even));
        let step = |Region { address, bytes, .. }| Step {
            kind: StepKind::AllReduce(op),
            input: address,
            output: address,
            len: bytes / dtype.bytes(),
            data_type: DataType::from(dtype).nccl_code(),
        };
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
            let plan = self.request(on.rank, unscattered).plan(rules, &rules.all_reduce)?;
            within_node(on, unscattered, plan, false)?;
            if !steps.is_empty() {
                on.on_rail(nodes, &steps)?;
            }
            all_gather::within_node(on, own, output.part(0, even))?;
            broadcast::within_node(on, rest, rest, 0)
        }
    }
}

unsafe fn within_node(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    plan: Plan,
    is_read_next: bool,
) -> Result<()> {
    let bytes = operands.input.bytes as u64;
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the regions meet the conditions of every all-reduce kernel.
    unsafe {
        match (plan.pattern, plan.protocol) {
            (Pattern::Ring, _) => ring(on.rank, operands).launch(on, operands),
            (Pattern::Tree { group_size }, _) => {
                Routing { parameter: group_size, ..Routing::whole(Route::TREE, bytes) }
                    .launch(on, operands)
            }
            (pattern, Protocol::Lamport) => through_lamport(on, operands, pattern),
            (_, Protocol::Push) => over_channels(on, operands, false, is_read_next),
            (_, Protocol::Pull) => over_channels(on, operands, true, is_read_next),
            (_, Protocol::Coded(format)) => in_tiles(on, operands, format),
            (pattern, Protocol::ZeroCopy { staged }) => zero_copy(on, operands, pattern, staged),
        }
    }
}

fn ring(rank: &Rank, Operands { input, dtype, .. }: Operands<'_>) -> Routing {
    let (bytes, element_bytes) = (input.bytes as u64, dtype.bytes() as u64);
    let (len, world) = (bytes / element_bytes, u64::from(rank.topology.world));
    let share_bytes = len / world * element_bytes;
    let (units, parameter) = (share_bytes / Pack::BYTES + 2, (len % world) as u32);
    Routing { route: Route::RING, bytes, share_bytes, units, parameter }
}

unsafe fn through_lamport(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    pattern: Pattern,
) -> Result<()> {
    let (Operands { dtype, op, .. }, Rank { kernels, topology, .. }) = (operands, on.rank);
    let (input, output) = (operands.input.span(), operands.output.span());
    let chunks = topology.chunks(pattern, input.bytes);
    let variants = match pattern {
        Pattern::TwoShot => kernels.get::<catalog::TwoShot>(),
        _ => kernels.get::<catalog::OneShot>(),
    };
    let variant = variants.pick(operands.is_whole_sum());
    let args = |comm| all_reduce::Args { comm, input, output, chunks, dtype, op };
    // SAFETY: the caller vouches for the regions.
    unsafe { on.launch(variant, lamport::all_reduce_shape(variant.budget, chunks), args) }
}

unsafe fn over_channels(
    on: &Launcher<'_>,
    operands: Operands<'_>,
    pulls: bool,
    is_read_next: bool,
) -> Result<()> {
    let (Operands { dtype, op, .. }, Rank { kernels, topology, member, .. }) = (operands, on.rank);
    let (input, output) = (operands.input.span(), operands.output.span());
    let units = input.bytes.div_ceil(Pack::BYTES * u64::from(topology.world));
    let schedule = topology.schedule(member.workspace().step_counts(), units, 1, GPU_RAW_CHANNELS);
    let variant = kernels.get::<catalog::RawTwoShot>().pick(operands.is_whole_sum());
    let shape =
        channels::shape(variant.budget, schedule.channels, BLOCK, |_| channel::SHARED_BYTES);
    let fits_cache = input.bytes <= shared_gpu::per_rank(*topology, CACHED_BYTES).into();
    let (pulls, keeps_output) = (pulls.into(), (is_read_next && fits_cache).into());
    let args =
        |comm| raw_two_shot::Args { comm, schedule, input, output, dtype, op, pulls, keeps_output };
    // SAFETY: the caller vouches for the regions.
    unsafe { on.launch(variant, shape, args) }
}

unsafe fn in_tiles(on: &Launcher<'_>, operands: Operands<'_>, format: Format) -> Result<()> {
    use coded_two_shot::{Args, SHARED_BYTES};
    let (Operands { dtype, op, .. }, Rank { kernels, topology, member, .. }) = (operands, on.rank);
    let (input, output) = (operands.input.span(), operands.output.span());
    let tile_packs = u64::from(TILE_LEN) / dtype.per_pack() as u64;
    let units = input.bytes.div_ceil(Pack::BYTES * tile_packs * u64::from(topology.world));
    let (counts, unit_packs) = (member.workspace().step_counts(), format.width.tile_bytes() / 16);
    let schedule = topology.schedule(counts, units, unit_packs, GPU_CHANNELS);
    let variant = kernels.get::<catalog::CodedTwoShot>().general();
    let fits = variant.budget.max_grid(TILE_VEC8S, SHARED_BYTES) >= schedule.channels;
    let block = if fits { TILE_VEC8S } else { BLOCK };
    let shape = channels::shape(variant.budget, schedule.channels, block, |_| SHARED_BYTES);
    let args = |comm| Args { comm, schedule, input, output, format, dtype, op };
    // SAFETY: the caller vouches for the regions.
    unsafe { on.launch(variant, shape, args) }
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
    let schedule = topology.peer_barriers(member.workspace().barrier_counts(), units, pattern);
    let (variant, staged_packs) = match &kernels.get::<catalog::PullStaged>().exact {
        Some(variant) if staged && operands.is_whole_sum() => (variant, topology.world.max(4)),
        _ => (kernels.get::<catalog::Pull>().pick(operands.is_whole_sum()), 0),
    };
    let block = channels::pull_block(schedule, topology.world, staged_packs);
    let shared_bytes = |block| pull::shared_bytes(block, staged_packs);
    let shape = channels::shape(variant.budget, schedule.channels, block, shared_bytes);
    if pattern == Pattern::TwoShot {
        member.expose_buffers();
    }
    let two_shot = (pattern == Pattern::TwoShot).into();
    let args = |comm| pull::Args { comm, schedule, input, output, dtype, op, two_shot };
    // SAFETY: the caller vouches for the regions. The group keeps registered buffers for as long as
    // a peer may use them, and only in two shots does a peer use the output.
    unsafe { on.launch(variant, shape, args) }
}
