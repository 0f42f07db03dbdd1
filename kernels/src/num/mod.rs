//! Pure arithmetic: nothing here touches memory or another thread.

#[doc(hidden)]
pub mod float;
mod fp8;
#[doc(hidden)]
pub mod number;
pub mod op;
#[doc(hidden)]
pub mod reduce_op;
