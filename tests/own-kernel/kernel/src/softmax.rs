//! A softmax over rows of `f32`.

use rankfold_kernels::math::exp;
use rankfold_kernels::op::{Max, Sum};
use rankfold_kernels::{Kernel, Shared, SliceMut, SyncCounts, Thread, block};

/// The shared memory that a launch needs.
pub const SHARED_BYTES: u32 = block::SCRATCH_LEN * size_of::<f32>() as u32;

/// The PTX build fails if the compiler has made more of them.
pub const SYNC_COUNTS: SyncCounts = SyncCounts::of_block_reduction::<f32>().times(2);

/// Replaces each row by its softmax. A launch has one block of any size for each row, and
/// [`SHARED_BYTES`].
///
/// A value of -∞ gives 0. A row becomes NaN if it holds NaN or +∞, or nothing but -∞.
pub struct Softmax;

/// The arguments of [`Softmax`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// The rows, one after the other.
    pub values: SliceMut<f32>,
    /// The number of values in a row.
    pub row_len: u64,
}

impl Kernel for Softmax {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let row = args.values.part(u64::from(t.block()) * args.row_len, args.row_len);
        let scratch = Shared::new(0);
        // SAFETY: the reductions lie outside every branch, so the whole block reaches them, even threads
        // that have no value.
        unsafe {
            let mut max = f32::NEG_INFINITY;
            for_own_values(t, row, |_, value| max = max.max(value));
            let max = block::all_reduce(t, max, Max, scratch);

            let mut sum = 0.0;
            for_own_values(t, row, |_, value| sum += exp(value - max));
            let sum = block::all_reduce(t, sum, Sum, scratch);

            for_own_values(t, row, |column, value| row.set(t, column, exp(value - max) / sum));
        }
    }
}

/// A plain loop, because `step_by` can panic.
#[inline(always)]
fn for_own_values(t: Thread<'_>, row: SliceMut<f32>, mut visit: impl FnMut(u64, f32)) {
    let mut column = u64::from(t.index());
    while let Some(value) = row.get(t, column) {
        visit(column, value);
        column += u64::from(t.block_size());
    }
}
