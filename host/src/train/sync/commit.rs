//! The launches that end a step: they keep its new residual, or poison its buckets after a failure.

use rankfold_kernels::Global;
use rankfold_kernels::local::train::optimize::{Factor, FactorArgs, ReadFactor};
use rankfold_kernels::local::train::{Scalar, commit};

use crate::runtime::Region;
use crate::train::call::{Access, Call, Place};
use crate::{Buffer, Function, Queue, Result, Shape};

const BLOCK: u32 = 128;

/// The regions that its methods copy are equally long.
pub(super) struct Commit {
    /// NaN after a failure. One launch settles that for all blocks of the next.
    factor: Buffer<f32>,
    read_factor: Function<FactorArgs>,
    kernel: Function<commit::Args>,
}

impl Commit {
    pub fn new(queue: &Queue) -> Result<Self> {
        Ok(Self {
            factor: queue.zeros(1)?,
            read_factor: queue.device().load_embedded::<ReadFactor>()?,
            kernel: queue.device().load_embedded::<commit::Commit>()?,
        })
    }

    pub fn copy(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        self.launch((from, to), None)
    }

    /// Copies, or else sets every bit of `poisoned` if the queue has a failure to report.
    pub fn copy_or_poison(
        &self,
        copy: (Region<'_>, Region<'_>),
        poisoned: Region<'_>,
    ) -> Result<()> {
        self.launch(copy, Some(poisoned))
    }

    fn launch(
        &self,
        (from, to): (Region<'_>, Region<'_>),
        poisoned: Option<Region<'_>>,
    ) -> Result<()> {
        let queue = self.factor.queue();
        let (mut call, may_poison) = (Call::on(queue), poisoned.is_some());
        let poisoned = poisoned.unwrap_or(Region::empty(queue));
        call.add("residual", Place::Buffer(from), Access::Read)?;
        call.add("new residual", Place::Buffer(to), Access::Write)?;
        call.add("buckets", Place::Buffer(poisoned), Access::Write)?;
        let output = if may_poison { call.scratch(&self.factor) } else { Global::new(0) };
        let factor =
            Factor { given: Scalar::ONE, statuses: Global::new(queue.watched_statuses()?) };
        // The poison is rare, and may take its time.
        let bytes = to.bytes.max(poisoned.bytes.min(1 << 16));
        let grid = bytes.div_ceil(16 * commit::BATCH * BLOCK as usize).min(1 << 20) as u32;
        let args = commit::Args {
            factor: output,
            from: from.span(),
            to: to.span(),
            poisoned: poisoned.span(),
        };
        // SAFETY: the call holds all of it but the list of statuses, which the queue does.
        unsafe {
            if may_poison {
                call.launch(&self.read_factor, Shape::new(1, 1), &FactorArgs { factor, output })?;
            }
            call.launch(&self.kernel, Shape::new(grid, BLOCK), &args)
        }
    }
}
