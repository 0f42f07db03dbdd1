//! The collectives. Each has a file that validates, plans and launches it, on one machine and
//! across several.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod any_reduction;
mod barrier;
mod broadcast;
mod by_network;
pub(crate) mod in_kernel;
mod kernels;
mod launcher;
pub(crate) mod norm;
mod operands;
mod rank;
mod reduce;
mod reduce_scatter;
mod routed;
mod send_recv;
mod signature;
mod spread;
mod two_shot;

use bytemuck::Pod;

pub(crate) use all_gather::AllGather;
pub(crate) use all_reduce::AllReduce;
pub(crate) use all_to_all::AllToAll;
pub(crate) use barrier::Barrier;
pub(crate) use broadcast::Broadcast;
pub(crate) use kernels::Kernels;
pub(crate) use launcher::Launcher;
pub(crate) use rank::Rank;
pub(crate) use reduce::Reduce;
pub(crate) use reduce_scatter::ReduceScatter;
pub(crate) use send_recv::{Message, SendRecv};
use signature::{Kind, Signature};

use crate::plan::{Plan, Topology};
use crate::runtime::{DataType, ElementType, Region, UntypedFactor};
use crate::{Queue, Result, View};

/// One call of a collective, without its types and not yet checked.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub kind: &'a dyn Collective,
    pub input: Region<'a>,
    pub output: Region<'a>,
    pub element: ElementType,
    /// This rank's own, in a pre-multiplied sum.
    pub factor: Option<UntypedFactor<'a>>,
    /// A digest of what the ranks must share beyond this call, such as the layout of gradients.
    pub context: u32,
    /// A limit beside the group's, which `context` covers.
    pub max_blocks: u32,
    /// Whether a failure leaves the output as it is, because that is only read.
    pub keeps_output: bool,
    /// The caller's work between the two halves of a split call.
    pub between: Option<&'a dyn Fn()>,
}

/// A kind of call, with the arguments that only that kind has.
pub(crate) trait Collective {
    /// Checks the call and chooses its plan. After that, only the driver can fail a launch.
    fn plan(&self, rank: &Rank, call: &Call<'_>) -> Result<Plan>;

    /// What must be the same on every rank.
    fn signature(&self, rank: &Rank, call: &Call<'_>, plan: Plan) -> Signature;

    /// Enqueues the call, or the first half of a split one. An empty call need launch nothing.
    ///
    /// # Safety
    /// `plan` is what [`plan`](Self::plan) gave for this rank and call. The first half of a split
    /// call is followed by the second, before any other collective of the rank.
    unsafe fn launch(&self, on: &Launcher<'_>, call: &Call<'_>, plan: Plan) -> Result<()>;

    /// Enqueues the second half of a split call.
    ///
    /// # Safety
    /// The first half is the rank's latest collective.
    unsafe fn finish(&self, _: &Launcher<'_>, _: &Call<'_>, _: Plan) -> Result<()> {
        Ok(())
    }

    /// Enqueues what poisons its results beyond the two outputs if the rank has failed. A call across
    /// machines ends with this, however many of its launches were enqueued.
    ///
    /// # Safety
    /// The call has passed its checks.
    unsafe fn poison_other_results(&self, _: &Launcher<'_>, _: &Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Whether all ranks take part, and so compare their signatures.
    fn is_collective(&self) -> bool {
        true
    }

    /// What it writes beside the call's output.
    fn second_output(&self) -> Option<Region<'_>> {
        None
    }

    /// The memory that it uses beside the call's input and output.
    fn other_regions(&self) -> Vec<Region<'_>> {
        Vec::new()
    }
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(
        kind: &'a dyn Collective,
        input: Region<'a>,
        output: Region<'a>,
        element: impl Into<ElementType>,
    ) -> Self {
        let element = element.into();
        Self {
            kind,
            input,
            output,
            element,
            factor: None,
            context: 0,
            max_blocks: u32::MAX,
            keeps_output: false,
            between: None,
        }
    }

    /// One whose kind holds all of its buffers, if it has any.
    pub fn bare(kind: &'a dyn Collective, queue: &'a Queue) -> Self {
        Self::new(kind, Region::empty(queue), Region::empty(queue), DataType::U8)
    }

    /// That of the rank's group, with this call's limit.
    #[inline]
    pub fn topology(&self, rank: &Rank) -> Topology {
        Topology { max_blocks: rank.topology.max_blocks.min(self.max_blocks), ..rank.topology }
    }

    #[inline]
    pub fn typed<T: Pod>(
        kind: &'a dyn Collective,
        input: View<'a, T>,
        output: View<'a, T>,
    ) -> Self {
        Self::new(kind, input.region, output.region, ElementType::of::<T>())
    }
}
