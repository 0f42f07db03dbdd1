//! Folding buffers of one GPU into one.

use crate::float::FloatType;
use crate::reduce_op::ReduceOp;
use crate::span::Span;
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Thread};

/// The most sources that are listed one by one.
pub const MAX_LISTED: usize = 64;

const BATCH: usize = 4;

/// A launch is sound if the output is live, and each source is as long, live, and either the same
/// or disjoint.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub listed: [Global<Pack>; MAX_LISTED],
    /// 0 if every source is listed. Otherwise the sources lie this far apart, from the first on.
    pub stride_bytes: u64,
    pub output: Span,
    /// From 1 to 2^24.
    pub sources: u32,
    pub dtype: FloatType,
    pub op: ReduceOp,
}

pub struct FoldBuffers;

impl Kernel for FoldBuffers {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let Args { output, sources, dtype, op, .. } = *args;
        let mut at = u64::from(t.block()) * u64::from(t.block_size()) + u64::from(t.index());
        while output.window(at).reaches(0) {
            let mut folded = op.start();
            for first in strided(0, sources, BATCH as u32) {
                let (starts, mut packs) = (args.batch(first), [Pack::ZERO; BATCH]);
                unroll!(k < BATCH => {
                    let source = Span { start: starts[k], ..output }.window(at);
                    // SAFETY: only the sources that exist are read, and they are live.
                    packs[k] = unsafe { source.only_if(first + (k as u32) < sources).load::<false>(t, 0) };
                });
                op.take(&mut folded, dtype, packs, sources - first);
            }
            let result = dtype.narrow(op.finish(folded, dtype, sources));
            // SAFETY: the output is live.
            unsafe { output.window(at).store::<false>(t, 0, result) };
            at += u64::from(t.grid_size()) * u64::from(t.block_size());
        }
    }
}

impl Args {
    /// The sources from `first` on, which is a multiple of the batch.
    #[inline(always)]
    fn batch(&self, first: u32) -> [Global<Pack>; BATCH] {
        let mut starts = [self.listed[0]; BATCH];
        if self.stride_bytes != 0 {
            unroll!(k < BATCH => {
                let offset = u64::from(first + k as u32) * self.stride_bytes;
                starts[k] = self.listed[0].cast::<u8>().at(offset).cast();
            });
            return starts;
        }
        // A run-time index would move the arguments to local memory.
        unroll!(high < 2 => { unroll!(low < 8 => {
            let batch = BATCH * (8 * high + low);
            if first as usize == batch {
                unroll!(k < BATCH => { starts[k] = self.listed[batch + k] });
            }
        }) });
        starts
    }
}
