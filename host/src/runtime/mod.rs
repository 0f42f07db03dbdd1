//! One GPU, without any peer: devices, queues, memory, launches and graphs.

mod activity;
mod buffer;
mod data_type;
mod device;
mod emulator;
mod factor;
mod fp8;
mod function;
mod graph;
mod in_out;
mod index_status;
mod local_groups;
mod queue;
mod retired;
mod status;
mod trap;
mod view;
mod watched;

pub(crate) use activity::{Activity, free_spare_host_memory};
pub(crate) use buffer::Allocation;
pub use buffer::Buffer;
pub(crate) use data_type::ElementType;
#[cfg(feature = "cudarc")]
pub(crate) use data_type::sealed::Tagged;
pub use data_type::{DataType, Element, Number};
pub use device::Device;
pub use emulator::{Emulator, EmulatorBuilder};
pub use factor::Factor;
pub(crate) use factor::UntypedFactor;
#[cfg(feature = "cudarc")]
pub(crate) use factor::bits_of;
pub use fp8::{F8E4M3, F8E5M2};
pub use function::Function;
pub use graph::Graph;
pub use in_out::InOut;
pub(crate) use index_status::IndexStatus;
pub use queue::Queue;
pub(crate) use queue::{LockedQueue, WeakQueue};
pub(crate) use status::{Status, Timeouts};
pub(crate) use view::{Region, expect_len};
pub use view::{View, ViewMut};
