//! Pure arithmetic: nothing here touches memory or another thread.

#[doc(hidden)]
pub mod float;
pub mod op;
#[doc(hidden)]
pub mod reduce_op;
