//! Pure arithmetic: nothing here touches memory or another thread.

pub(crate) mod element;
#[doc(hidden)]
pub mod float;
mod fp8;
pub mod math;
#[doc(hidden)]
pub mod number;
pub mod op;
pub(crate) mod quantize;
#[doc(hidden)]
pub mod reduce_op;
