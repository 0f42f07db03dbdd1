//! Exposes the conversions that the kernels use, for comparison with `half`.

use rankfold_kernels::float::FloatType;
use rankfold_kernels::{Global, Kernel, Pack, Thread};

/// Each buffer holds eight elements for every thread of the grid.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// 16-bit values, widened into `widened`.
    pub halves: Global<Pack>,
    /// `f32` results.
    pub widened: Global<f32>,
    /// `f32` values, narrowed into `narrowed`.
    pub floats: Global<f32>,
    /// 16-bit results.
    pub narrowed: Global<Pack>,
    /// One of the 16-bit types.
    pub dtype: FloatType,
}

/// Widens one buffer and narrows another.
pub struct Convert;

impl Kernel for Convert {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let pack = u64::from(t.block() * t.block_size() + t.index());
        // SAFETY: the buffers are as `Args` says.
        unsafe {
            let mut values = args.dtype.widen(t.load(args.halves.at(pack)));
            for (i, value) in (8 * pack..).zip(&mut values) {
                t.store(args.widened.at(i), *value);
                *value = t.load(args.floats.at(i));
            }
            t.store(args.narrowed.at(pack), args.dtype.narrow(values));
        }
    }
}
