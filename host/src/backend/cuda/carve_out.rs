//! The split of a multiprocessor's memory into L1 cache and shared memory.
//!
//! A launch asks for enough shared memory to fill a multiprocessor with its blocks. It joins any
//! that has so much, and its preferred split applies only to an empty one. So blocks that wait for
//! a peer keep the split that they found. If that has little shared memory everywhere, a launch
//! that asks for more waits, with all launches behind it, for ranks that may be waiting for those.
//!
//! This is what Hopper GPUs were seen to do; no document says it. The cure is that every kernel
//! which can come first prefers the most shared memory.

use std::sync::Arc;

use super::bindings::{
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as PREFERRED_CARVEOUT,
    CU_FUNC_CACHE_PREFER_NONE as PREFER_NONE, CU_FUNC_CACHE_PREFER_SHARED as PREFER_SHARED,
    CUfunc_cache,
};
use super::driver::call;
use super::gpu::CudaGpu;
use crate::backend::Symbol;
use crate::{Result, lock};

/// Makes one kernel prefer the most shared memory. The collectives are no slower for it on an H100.
pub(super) fn prefer_shared(gpu: &CudaGpu, symbol: Symbol) -> Result<()> {
    const PERCENT: i32 = 100;
    let _bound = gpu.bind();
    // SAFETY: functions are never unloaded.
    unsafe { call!(gpu.driver, cuFuncSetAttribute(symbol.into(), PREFERRED_CARVEOUT, PERCENT)) }
}

/// The [`Hold`]s on one context.
#[derive(Default)]
pub(super) struct Holds {
    count: usize,
    has_changed_context: bool,
}

/// While one lives, all the context's kernels prefer shared memory, the application's too. A
/// preference that the application set before is left alone.
pub(super) struct Hold(Arc<CudaGpu>);

impl Hold {
    pub fn new(gpu: Arc<CudaGpu>) -> Self {
        let mut holds = lock(&gpu.holds);
        holds.count += 1;
        holds.has_changed_context |= replace(&gpu, PREFER_NONE, PREFER_SHARED);
        drop(holds);
        Self(gpu)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut holds = lock(&self.0.holds);
        holds.count -= 1;
        if holds.count == 0 && std::mem::take(&mut holds.has_changed_context) {
            replace(&self.0, PREFER_SHARED, PREFER_NONE);
        }
    }
}

/// Whether the context preferred `old`, and now prefers `new`. The calls fail only in a broken
/// context, which the next launch reports.
fn replace(gpu: &CudaGpu, old: CUfunc_cache, new: CUfunc_cache) -> bool {
    let (driver, mut current) = (gpu.driver, new);
    // SAFETY: the context is current, and the pointer is to a local.
    gpu.beside_any_capture(|| unsafe {
        driver.cuCtxGetCacheConfig(&raw mut current);
        current == old && driver.cuCtxSetCacheConfig(new) == 0
    })
}
