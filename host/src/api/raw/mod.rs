//! Collectives on bare device addresses, for a framework that has its own tensors.
//!
//! They are the methods of [`Communicator`] with the same names, and take their arguments in NCCL's
//! order. With the feature `cuda`, `Queue::from_raw_stream` puts a rank on the framework's stream.
//!
//! ```
//! use rankfold::raw::{self, DataType};
//! use rankfold::{Communicator, Device, Op};
//!
//! let device = Device::auto()?;
//! let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
//! let tensors = [ranks[0].queue().upload(&[1.0f32])?, ranks[1].queue().upload(&[2.0f32])?];
//! for (comm, tensor) in ranks.iter_mut().zip(&tensors) {
//!     let at = tensor.address();
//!     // SAFETY: the tensor outlives the wait below, and only this queue uses it.
//!     unsafe { raw::all_reduce(comm, at, at, 1, DataType::F32, Op::Sum)? };
//! }
//! assert_eq!(tensors[0].to_vec()?, [3.0]);
//! # Ok::<(), rankfold::Error>(())
//! ```
//!
//! # Safety
//! Each address has as many elements behind it as its function says, in memory that the rank's GPU
//! can reach. Until the call has run, and every replay of a graph that holds it, that memory stays
//! allocated, no other stream writes to it, and no other stream reads an output.
//!
//! Null, misaligned and wrongly overlapping addresses are refused. The driver is not asked about an
//! address, which would slow every call.

mod messages;
mod norm;
#[cfg(any(test, feature = "cudarc", feature = "c-interface"))]
mod overlaps;
mod premultiplied;

pub use messages::{Message, Parts, all_to_all_uneven, group, recv, send};
pub use norm::{RmsNorm, all_reduce_rms_norm};
#[cfg(any(test, feature = "cudarc", feature = "c-interface"))]
pub(crate) use overlaps::group_with_overlaps;
pub use premultiplied::{
    Factor, all_reduce_premultiplied, reduce_premultiplied, reduce_scatter_premultiplied,
};

use crate::collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Call, Collective, Reduce, ReduceScatter,
};
pub use crate::runtime::DataType;
use crate::runtime::Region;
use crate::{Communicator, Op, Reduction, Result};

/// [`Communicator::all_reduce`] of `len` elements. It is in place if `input` is `output`.
///
/// # Safety
/// See the [module](self#safety).
pub unsafe fn all_reduce(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    len: usize,
    data_type: DataType,
    reduction: impl Into<Reduction>,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe { submit(comm, &AllReduce(reduction.into()), (input, len), (output, len), data_type) }
}

/// [`Communicator::all_gather`] of `part_len` elements from each rank. It is in place if `input` is
/// this rank's part of `output`.
///
/// # Safety
/// See the [module](self#safety). `output` has `part_len` elements for each rank.
pub unsafe fn all_gather(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    part_len: usize,
    data_type: DataType,
) -> Result<()> {
    let len = part_len.saturating_mul(comm.world_size());
    // SAFETY: the caller vouches for the memory.
    unsafe { submit(comm, &AllGather, (input, part_len), (output, len), data_type) }
}

/// [`Communicator::reduce_scatter`] into `part_len` elements on each rank. It is in place if
/// `output` is this rank's part of `input`.
///
/// # Safety
/// See the [module](self#safety). `input` has `part_len` elements for each rank.
pub unsafe fn reduce_scatter(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    part_len: usize,
    data_type: DataType,
    op: Op,
) -> Result<()> {
    let len = part_len.saturating_mul(comm.world_size());
    // SAFETY: the caller vouches for the memory.
    unsafe { submit(comm, &ReduceScatter(op), (input, len), (output, part_len), data_type) }
}

/// [`Communicator::broadcast`] of `len` elements. It is in place if `input` is `output`. Ranks
/// other than `root` ignore their `input`, which may be null.
///
/// # Safety
/// See the [module](self#safety).
pub unsafe fn broadcast(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    len: usize,
    data_type: DataType,
    root: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let region = |name, address| Region::foreign(comm.queue(), name, address, len, data_type);
        let output = region("output", output)?;
        let input = if comm.rank() == root { region("input", input)? } else { output };
        comm.submit(&Call::new(&Broadcast { root }, input, output, data_type))
    }
}

/// [`Communicator::reduce`] of `len` elements. It is in place if `input` is `output`. Ranks other than
/// `root` ignore their `output`, which may be null.
///
/// # Safety
/// See the [module](self#safety).
pub unsafe fn reduce(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    len: usize,
    data_type: DataType,
    op: Op,
    root: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        submit(
            comm,
            &Reduce { op, root },
            (input, len),
            (output, on_root(comm, root, len)),
            data_type,
        )
    }
}

/// [`Communicator::all_to_all`] of `part_len` elements for each rank. It is in place if `input` is
/// `output`.
///
/// # Safety
/// See the [module](self#safety). Both have `part_len` elements for each rank.
pub unsafe fn all_to_all(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    part_len: usize,
    data_type: DataType,
) -> Result<()> {
    let len = part_len.saturating_mul(comm.world_size());
    // SAFETY: the caller vouches for the memory.
    unsafe { submit(comm, &AllToAll::Whole, (input, len), (output, len), data_type) }
}

/// [`Communicator::gather`] of `part_len` elements from each rank. It is in place if `input` is the
/// root's part of `output`. Ranks other than `root` ignore their `output`, which may be null.
///
/// # Safety
/// See the [module](self#safety). The root's `output` has `part_len` elements for each rank.
pub unsafe fn gather(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    part_len: usize,
    data_type: DataType,
    root: usize,
) -> Result<()> {
    let len = on_root(comm, root, part_len.saturating_mul(comm.world_size()));
    // SAFETY: the caller vouches for the memory.
    unsafe { submit(comm, &AllToAll::Gather { root }, (input, part_len), (output, len), data_type) }
}

/// [`Communicator::scatter`] of `part_len` elements to each rank. It is in place if `output` is the
/// root's part of `input`. Ranks other than `root` ignore their `input`, which may be null.
///
/// # Safety
/// See the [module](self#safety). The root's `input` has `part_len` elements for each rank.
pub unsafe fn scatter(
    comm: &mut Communicator,
    input: u64,
    output: u64,
    part_len: usize,
    data_type: DataType,
    root: usize,
) -> Result<()> {
    let len = on_root(comm, root, part_len.saturating_mul(comm.world_size()));
    // SAFETY: the caller vouches for the memory.
    unsafe {
        submit(comm, &AllToAll::Scatter { root }, (input, len), (output, part_len), data_type)
    }
}

/// Submits a call on an input and an output, each an address with its number of elements.
///
/// # Safety
/// See the [module](self#safety).
#[inline]
unsafe fn submit(
    comm: &Communicator,
    kind: &dyn Collective,
    input: (u64, usize),
    output: (u64, usize),
    data_type: DataType,
) -> Result<()> {
    // SAFETY: the caller has the same duties.
    comm.submit(&unsafe { call(comm, kind, input, output, data_type)? })
}

/// # Safety
/// As for [`submit`].
#[inline]
unsafe fn call<'a>(
    comm: &'a Communicator,
    kind: &'a dyn Collective,
    input: (u64, usize),
    output: (u64, usize),
    data_type: DataType,
) -> Result<Call<'a>> {
    // SAFETY: the caller vouches for the memory.
    let region = |name, (address, len)| unsafe {
        Region::foreign(comm.queue(), name, address, len, data_type)
    };
    Ok(Call::new(kind, region("input", input)?, region("output", output)?, data_type))
}

/// The length of a buffer that only `root` uses.
fn on_root(comm: &Communicator, root: usize, len: usize) -> usize {
    if comm.rank() == root { len } else { 0 }
}
