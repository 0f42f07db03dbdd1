//! The id, the operators and the element types, as `cudarc::nccl` spells them.

use std::ffi::c_char;
use std::fmt;

use super::NcclError;
use super::sys::ncclDataType_t;
use crate::api::environment;
use crate::runtime::Tagged;
use crate::{Op, Reduction};

/// A [`crate::Id`]: the secret by which ranks find each other.
#[derive(Clone, Copy)]
pub struct Id([c_char; 128]);

/// How the ranks' values are combined. [`Op`] describes the rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    /// [`Op::Sum`].
    Sum,
    /// [`Op::Product`].
    Prod,
    /// [`Op::Max`].
    Max,
    /// [`Op::Min`].
    Min,
    /// [`Op::Average`].
    Avg,
}

/// The element types of `cudarc::nccl`, and the two FP8 types.
pub trait NcclType: Tagged + 'static {
    /// Its code in NCCL.
    fn as_nccl_type() -> ncclDataType_t {
        ncclDataType_t::ALL[Self::DATA_TYPE.nccl_code() as usize]
    }
}

impl<T: Tagged + 'static> NcclType for T {}

impl Id {
    /// Makes an id. Any process may, and need not be a rank or stay alive.
    ///
    /// With `RANKFOLD_MULTI_NODE=1` it is one [for several machines](crate::Id::for_machines).
    pub fn new() -> Result<Self, NcclError> {
        Ok(match environment::switch(environment::MULTI_NODE)? {
            Some(true) => crate::Id::for_machines(&crate::Communicator::builder())?,
            _ => crate::Id::new()?,
        }
        .into())
    }

    /// The id with these bytes. They are checked when a rank joins.
    pub fn uninit(internal: [c_char; 128]) -> Self {
        Self(internal)
    }

    /// The bytes to send to the ranks.
    pub fn internal(&self) -> &[c_char; 128] {
        &self.0
    }
}

impl From<crate::Id> for Id {
    fn from(id: crate::Id) -> Self {
        Self(bytemuck::cast(id.to_bytes()))
    }
}

impl From<Id> for crate::Id {
    fn from(id: Id) -> Self {
        Self::from_bytes(bytemuck::cast(id.0))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Id").finish_non_exhaustive()
    }
}

impl From<&ReduceOp> for Op {
    fn from(op: &ReduceOp) -> Self {
        match op {
            ReduceOp::Sum => Self::Sum,
            ReduceOp::Prod => Self::Product,
            ReduceOp::Max => Self::Max,
            ReduceOp::Min => Self::Min,
            ReduceOp::Avg => Self::Average,
        }
    }
}

impl From<&ReduceOp> for Reduction {
    fn from(op: &ReduceOp) -> Self {
        Op::from(op).into()
    }
}
