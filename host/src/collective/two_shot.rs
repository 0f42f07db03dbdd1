//! Launching the exact two-shot over channels, for the all-reduce, its norm, the reduce and the
//! reduce-scatter.

use rankfold_kernels::collective::raw_two_shot::{Args, Delivery};
use rankfold_kernels::protocol::channel::{SHARED_BYTES, Schedule};
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::protocol::segment::Shares;
use rankfold_kernels::reduce_op::ReduceOp;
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
    pub block: u32,
    delivery: Delivery,
    /// Of a reduce-scatter: from one part of the input to the next.
    stride_bytes: Option<u64>,
}

impl<'a> TwoShot<'a> {
    pub fn traffic_of_all_reduce(on: &Launcher<'_>, bytes: usize) -> Traffic {
        let world = on.topology.world;
        Traffic::of_packs((bytes as u64).div_ceil(Pack::BYTES * u64::from(world)), 2 * world - 1, 2)
    }

    /// `traffic` has the units and the depth that [`traffic_of_all_reduce`] gives, and at least its slots.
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
            _ if on.topology.is_pcie && operands.root.is_none() => Delivery::PUSH_IN_TURN,
            _ => Delivery::PUSH,
        };
        Self { operands, schedule, block, delivery, stride_bytes: None }
    }

    pub fn traffic_of_reduce_scatter(on: &Launcher<'_>, part_bytes: usize) -> Traffic {
        Traffic::of_packs((part_bytes as u64).div_ceil(Pack::BYTES), on.topology.world - 1, 1)
    }

    /// `traffic` has the units and the depth of
    /// [`traffic_of_reduce_scatter`](Self::traffic_of_reduce_scatter), and at least its slots.
    pub fn reduce_scatter(
        on: &Launcher<'_>,
        operands: Operands<'a>,
        protocol: Protocol,
        traffic: Traffic,
        stride_bytes: u64,
    ) -> Self {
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
        let Self {
            operands: Operands { input, output, dtype, op, root },
            schedule,
            delivery,
            stride_bytes,
            ..
        } = *self;
        let (dealt_to, bytes) =
            if stride_bytes.is_none() { (comm.world, input.bytes) } else { (1, output.bytes) };
        let input = Shares {
            span: input.part(0, bytes).span(),
            part_bytes: stride_bytes.unwrap_or(0),
            dealt_to,
        };
        let output = Shares { span: output.span(), part_bytes: 0, dealt_to };
        let result_inboxes =
            match (delivery, root.map(|root| (root + comm.world - comm.rank) % comm.world)) {
                _ if stride_bytes.is_some() => [0, 0],
                (Delivery::PUSH, None) => [1, comm.world],
                (Delivery::PUSH, Some(distance)) => [distance.max(1), distance + 1],
                _ => [0, 1],
            };
        let gathers = stride_bytes.is_none().into();
        Args { comm, schedule, input, output, dtype, op, delivery, gathers, result_inboxes }
    }
}
