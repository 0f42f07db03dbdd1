//! Launching the exact two-shot over channels, for the all-reduce, its norm and the reduce-scatter.

use rankfold_kernels::collective::raw_two_shot::{Args, Delivery};
use rankfold_kernels::protocol::channel::{SHARED_BYTES, Schedule};
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::protocol::segment::Shares;
use rankfold_kernels::reduce_op::ReduceOp;
use rankfold_kernels::span::Span;
use rankfold_kernels::{Pack, catalog};

use super::Launcher;
use super::operands::Operands;
use crate::Result;
use crate::plan::Protocol;
use crate::plan::channels::{self, Traffic};

/// A call that is not empty, cut up for the channels.
pub(super) struct TwoShot<'a> {
    operands: Operands<'a>,
    pub schedule: Schedule,
    block: u32,
    delivery: Delivery,
    /// Of a reduce-scatter: from one part of the input to the next.
    stride_bytes: Option<u64>,
}

impl<'a> TwoShot<'a> {
    pub fn traffic_of_all_reduce(on: &Launcher<'_>, bytes: usize) -> Traffic {
        let world = on.topology.world;
        Traffic::of_packs((bytes as u64).div_ceil(Pack::BYTES * u64::from(world)), 2 * world - 1, 2)
    }

    /// `traffic` has the units, slots and depth that [`traffic_of_all_reduce`] gives.
    ///
    /// [`traffic_of_all_reduce`]: Self::traffic_of_all_reduce
    pub fn all_reduce(
        on: &Launcher<'_>,
        operands: Operands<'a>,
        protocol: Protocol,
        traffic: Traffic,
    ) -> Self {
        let (schedule, block) = on.schedule(traffic);
        let delivery = match protocol {
            Protocol::Pull => Delivery::PULL,
            _ if on.topology.is_pcie => Delivery::PUSH_IN_TURN,
            _ => Delivery::PUSH,
        };
        Self { operands, schedule, block, delivery, stride_bytes: None }
    }

    pub fn reduce_scatter(
        on: &Launcher<'_>,
        operands: Operands<'a>,
        protocol: Protocol,
        stride_bytes: u64,
    ) -> Self {
        let units = (operands.output.bytes as u64).div_ceil(Pack::BYTES);
        let traffic = Traffic::of_packs(units, on.topology.world - 1, 1);
        Self {
            stride_bytes: Some(stride_bytes),
            ..Self::all_reduce(on, operands, protocol, traffic)
        }
    }

    /// # Safety
    /// The regions are on the rank's queue, and are what [`Args`] says.
    pub unsafe fn launch(&self, on: &Launcher<'_>) -> Result<()> {
        let adds = matches!(self.operands.op, ReduceOp::Sum | ReduceOp::Average);
        let variant = on.rank.kernels.get::<catalog::RawTwoShot>().pick(adds);
        let shape = channels::shape(on.budget(variant), self.schedule.channels, self.block, |_| {
            SHARED_BYTES
        });
        // SAFETY: the caller vouches for the regions, and the plan for the rest.
        unsafe { on.launch(variant, shape, self.schedule.exchanges.into(), |comm| self.args(comm)) }
    }

    pub fn args(&self, comm: DeviceComm) -> Args {
        let Self { operands: Operands { input, output, dtype, op }, schedule, delivery, .. } =
            *self;
        let dealt_to = if self.stride_bytes.is_none() { comm.world } else { 1 };
        let output = Shares { span: output.span(), part_bytes: 0, dealt_to };
        let span = Span { start: input.span().start, ..output.span };
        let input = Shares { span, part_bytes: self.stride_bytes.unwrap_or(0), dealt_to };
        let gathers = self.stride_bytes.is_none().into();
        Args { comm, schedule, input, output, dtype, op, delivery, gathers }
    }
}
