//! The all-reduce that a user's kernel makes itself. On the wire it is a one-shot of one chunk.

use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::{Pack, warp};

use super::kernels::Variant;
use super::{Call, Collective, Kind, Launcher, Rank, Signature};
use crate::plan::{Pattern, Plan, Protocol};
use crate::runtime::Region;
use crate::{Error, Function, Link, Op, Result, Shape};

/// The call's output is the first that the kernel writes, and its input is empty.
pub(crate) struct InKernel<'a, A> {
    pub function: &'a Function<A>,
    pub shape: Shape,
    pub len: usize,
    pub element_bytes: usize,
    /// The only number of ranks that the kernel serves, if it is an exact one.
    pub exact_world: Option<usize>,
    pub reads: &'a [Region<'a>],
    pub second_output: Option<Region<'a>>,
    /// It gets the number of columns too.
    pub args: &'a dyn Fn(DeviceComm, u32) -> A,
}

impl<A: Copy + Send + Sync + 'static> Collective for InKernel<'_, A> {
    fn plan(&self, rank: &Rank, _: &Call<'_>) -> Result<Plan> {
        let (Shape { grid, block, cluster, shared_bytes, .. }, topology) =
            (self.shape, rank.topology);
        rank.expect_one_machine("for an all-reduce within a kernel")?;
        rank.queue().check_launch(self.function, self.shape)?;
        if let Some(world) = self
            .exact_world
            .filter(|&world| (world, Link::Peer) != (rank.world_size(), topology.link))
        {
            let actual = format!("of {} ranks over {} memory", rank.world_size(), topology.link);
            return Err(Error::invalid(
                "the group",
                actual,
                format!("of {world} over peer memory, for this exact all-reduce"),
            ));
        }
        let columns = topology.chunk_columns(Pattern::OneShot) / warp::SIZE * warp::SIZE;
        let most = columns as usize * Pack::BYTES as usize / self.element_bytes;
        if self.len > most {
            return Err(Error::invalid(
                "len",
                self.len,
                format!("{most} at most, which this group's workspace takes at once"),
            ));
        }
        if cluster != 1 {
            return Err(Error::invalid("cluster", cluster, "1, with an all-reduce"));
        }
        if !(self.function.is_for_sm_90 || rank.device_comm.multicast.is_null()) {
            return Err(Error::invalid(
                "the PTX",
                "for an older GPU",
                "for sm_90, in a group with multicast",
            ));
        }
        match max_grid(rank, self.function, block, shared_bytes)? {
            most if grid > most => Err(Error::invalid(
                "grid",
                grid,
                format!("{most} at most, for all blocks to be resident"),
            )),
            _ => Ok(Pattern::OneShot.by(Protocol::Lamport)),
        }
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        Signature {
            len: self.len,
            op: Some(Op::Sum),
            is_plan_shared: true,
            ..Signature::new(Kind::AllReduce, call, plan)
        }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, _: &Call<'_>, _: Plan) -> Result<()> {
        let columns = (self.len * self.element_bytes).div_ceil(Pack::BYTES as usize) as u32;
        let variant = variant(on.rank, self.function)?;
        // SAFETY: planning has checked the grid and the columns, and whoever made this vouches for the kernel.
        unsafe {
            on.launch(&variant, self.shape, (columns > 0).into(), |comm| (self.args)(comm, columns))
        }
    }

    fn second_output(&self) -> Option<Region<'_>> {
        self.second_output
    }

    fn other_regions(&self) -> Vec<Region<'_>> {
        self.reads.iter().copied().chain(self.second_output).collect()
    }
}

/// The most blocks of that size with which the rank can launch the function. It may be 0.
pub(crate) fn max_grid<A>(
    rank: &Rank,
    function: &Function<A>,
    block: u32,
    shared_bytes: u32,
) -> Result<u32> {
    rank.queue().check_launch(function, Shape::new(1, block).shared_bytes(shared_bytes))?;
    if !block.is_multiple_of(warp::SIZE) {
        return Err(Error::invalid("block", block, "whole warps, with an all-reduce"));
    }
    let mut budget = variant(rank, function)?.budget;
    budget.max_blocks = rank.topology.max_blocks;
    Ok(budget.max_grid(block, shared_bytes))
}

fn variant<A>(rank: &Rank, function: &Function<A>) -> Result<Variant<A>> {
    Variant::new(rank.queue().device(), function.clone(), rank.placement.ranks_per_gpu, 0)
}
