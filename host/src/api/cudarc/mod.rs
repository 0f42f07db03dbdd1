//! The calls of `cudarc::nccl`, on rankfold's kernels. Switching is one line:
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use rankfold::cudarc::{Comm, Id, ReduceOp}; // was `cudarc::nccl::{Comm, Id, ReduceOp}`
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (rank, world_size, id) = (0, 1, Id::new()?);
//! let stream = CudaContext::new(rank)?.default_stream();
//! let comm = Comm::from_rank(stream.clone(), rank, world_size, id)?;
//! let mut values = stream.clone_htod(&[1.0f32, 2.0])?;
//! comm.all_reduce_in_place(&mut values, &ReduceOp::Sum)?;
//! stream.synchronize()?; // fails if the call has
//! # Ok(())
//! # }
//! ```
//!
//! [`Comm`] also has all-to-all, gather, scatter, the fused norm and encoded all-reduces, and [`Coder`] has the codecs.
//! A [`Tensor`] takes a slice into [training](crate::train::OnComm).
//!
//! The application picks cudarc's CUDA version and its way of linking, through cudarc's features.

mod additions;
mod coder;
mod collectives;
mod comm;
mod fused_norm;
mod group;
pub mod result;
mod siblings;
mod stream;
pub mod sys;
mod tensor;
mod types;

pub use coder::Coder;
pub use fused_norm::RmsNorm;
pub use result::{NcclError, NcclStatus};
pub use safe::*;
pub use tensor::{LentTensor, Tensor};

/// The names that `cudarc::nccl::safe` has.
pub mod safe {
    pub use super::comm::Comm;
    pub use super::group::Group;
    pub use super::result::{group_end, group_start};
    pub use super::types::{Id, NcclType, ReduceOp};
}
