//! The kernels that work on one GPU and never wait for another.

pub mod codec;
pub mod copy;
pub mod fold;
pub mod matvec;
pub mod timing;
pub mod train;
