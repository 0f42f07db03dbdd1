//! The pre-multiplied sums on bare addresses.

use super::{DataType, call, on_root};
use crate::collective::{AllReduce, Call, Collective, Reduce, ReduceScatter};
use crate::runtime::{Region, UntypedFactor};
use crate::{Communicator, Op, Result};

/// A [`crate::Factor`] of the call's data type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// Its bits, from the lowest on.
    Bits(u64),
    /// Its device address.
    Device(u64),
}

/// [`Communicator::all_reduce_premultiplied`], with the arguments of [`all_reduce`](super::all_reduce).
///
/// # Safety
/// As there, for the factor too.
pub unsafe fn all_reduce_premultiplied(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    len: usize,
    data_type: DataType,
    factor: Factor,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        factor.submit(comm, &AllReduce(Op::Sum.into()), (input, len), (output, len), data_type)
    }
}

/// [`Communicator::reduce_premultiplied`], with the arguments of [`reduce`](super::reduce).
///
/// # Safety
/// As there, for the factor too.
pub unsafe fn reduce_premultiplied(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    len: usize,
    data_type: DataType,
    factor: Factor,
    root: usize,
) -> Result<()> {
    let output = (output, on_root(comm, root, len));
    // SAFETY: the caller vouches for the memory.
    unsafe { factor.submit(comm, &Reduce { op: Op::Sum, root }, (input, len), output, data_type) }
}

/// [`Communicator::reduce_scatter_premultiplied`], with the arguments of
/// [`reduce_scatter`](super::reduce_scatter).
///
/// # Safety
/// As there, for the factor too.
pub unsafe fn reduce_scatter_premultiplied(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    part_len: usize,
    data_type: DataType,
    factor: Factor,
) -> Result<()> {
    let len = part_len.saturating_mul(comm.world_size());
    // SAFETY: the caller vouches for the memory.
    unsafe {
        factor.submit(comm, &ReduceScatter(Op::Sum), (input, len), (output, part_len), data_type)
    }
}

impl Factor {
    unsafe fn submit(
        self,
        comm: &Communicator,
        kind: &dyn Collective,
        input: (u64, usize),
        output: (u64, usize),
        data_type: DataType,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let factor = match self {
                Self::Bits(bits) => UntypedFactor::Bits(bits),
                Self::Device(address) => UntypedFactor::Device(Region::foreign(
                    comm.queue(),
                    "factor",
                    address,
                    1,
                    data_type,
                )?),
            };
            comm.submit(&Call {
                factor: Some(factor),
                ..call(comm, kind, input, output, data_type)?
            })
        }
    }
}
