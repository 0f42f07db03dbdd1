//! From local gradients to updated weights, without the host ever waiting.
//!
//! ```
//! use rankfold::train::{AdamW, BucketPlan, Elementwise, GradientSync, Gradients, Update};
//! use rankfold::{Communicator, Device};
//!
//! let mut comm = Communicator::for_devices(&[Device::auto()?])?.remove(0);
//! let queue = comm.queue().clone();
//! let mut weights = [queue.upload(&[1.0f32, 1.0])?, queue.upload(&[1.0])?];
//! let mut grads = [queue.upload(&[3.0f32, 0.0])?, queue.upload(&[-4.0])?];
//!
//! // Once:
//! let mut gradients = BucketPlan::new(&queue, &mut grads)?;
//! let mut sync = GradientSync::builder().build(&comm, &gradients)?;
//! let mut adamw = AdamW::builder().weight_decay(0.0).build(&BucketPlan::new(&queue, &mut weights)?)?;
//! let ops = Elementwise::new(&queue)?;
//! let (mut squares, mut norm, mut factor) = (queue.zeros(1)?, queue.zeros(1)?, queue.zeros(1)?);
//!
//! // Every step, or captured in a graph:
//! sync.finish(&mut comm)?;
//! gradients.sum_squares(&mut squares, Update::Overwrite)?;
//! ops.clip_factor(&squares, 1.0, &mut norm, &mut factor)?;
//! adamw.step(Gradients::from(&gradients).clipped(&factor), 0.5)?;
//!
//! assert_eq!(norm.to_vec()?, [5.0]);
//! assert!((weights[1].to_vec()?[0] - 1.5).abs() < 1e-6);
//! # Ok::<(), rankfold::Error>(())
//! ```
//!
//! Each type here is made once, for one queue. That loads its kernels and allocates all its scratch
//! memory, which can wait for every kernel on the GPU: do it before any collective is pending. Its
//! operations then only enqueue, can be captured, and give the same bits on every run and device.
//! Any address works, and any length up to 2^40 unless a type says otherwise.
//!
//! A result of one value is a buffer of length 1, and stays on the device.
//!
//! # 16-bit weights
//! An optimizer keeps an `f32` *master* copy of each 16-bit parameter, steps on that, and writes its
//! rounding to the parameter in the same pass. So updates that are too small for 16 bits add up. Where you
//! have written another value to a parameter, the next step starts from that.

mod adamw;
mod bucket;
mod call;
#[cfg(feature = "cudarc")]
mod cudarc;
mod elementwise;
mod gradients;
mod groups;
mod list;
mod one_bit;
mod optimizer;
mod quantizer;
mod reducer;
mod scalar;
mod scaler;
mod selector;
mod sgd;
mod stages;
mod state;
mod sync;

pub use adamw::{AdamW, AdamWBuilder};
pub use bucket::{AnyTensor, BucketPlan, Mixed};
#[cfg(feature = "cudarc")]
pub use cudarc::OnComm;
pub use elementwise::Elementwise;
pub use gradients::Gradients;
pub use groups::ParameterGroup;
pub use optimizer::OptimizerSettings;
pub use quantizer::{Int8, Quantizer};
pub use reducer::{Reducer, Statistic, Update};
pub use scalar::Scalar;
pub use scaler::{LossScaler, LossScalerBuilder};
pub use selector::Selector;
pub use sgd::{Sgd, SgdBuilder};
pub use sync::{Compression, GradientSync, GradientSyncBuilder, ShardedOptimizer};

/// Implements `Debug` with the name of a type and its queue.
macro_rules! debug_with_queue {
    ($name:ident $(<$element:ident>)?, $($field:ident).*) => {
        impl$(<$element>)? std::fmt::Debug for $name$(<$element>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("queue", &self.$($field).*).finish_non_exhaustive()
            }
        }
    };
}

use debug_with_queue;
