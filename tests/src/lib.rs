//! What the suite is built on: the two back ends, test data, and references.

mod all_reduce_call;
pub mod backend;
pub mod children;
pub mod copy_call;
pub mod data;
pub mod exchange;
pub mod fusion_call;
pub mod guarded;
pub mod kernels;
pub mod method;
pub mod norm_call;
pub mod property;
pub mod rank_script;
mod reduce_scatter_call;
pub mod reference;
pub mod script;
pub mod table;
