//! Pure arithmetic: nothing here touches memory or another thread.

#[doc(hidden)]
pub mod float;
mod fp8;
#[doc(hidden)]
pub mod number;
pub mod op;
pub(crate) mod quantize;
#[doc(hidden)]
pub mod reduce_op;
