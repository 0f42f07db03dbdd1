//! Pinned host memory that every GPU can reach.

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::bindings::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUDA_ERROR_OUT_OF_MEMORY,
};
use super::driver::call;
use super::gpu::CudaGpu;
use crate::backend::HostMemory;
use crate::{Error, Result, lock};

/// Freeing waits for every kernel on every GPU, so a dropped block stays here until that is safe.
static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());
static HAS_SPARE: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
struct Block {
    gpu: Arc<CudaGpu>,
    address: usize,
    bytes: usize,
}

pub(super) struct PinnedBlock(Block);

#[inline]
pub(in crate::backend) fn has_spare() -> bool {
    HAS_SPARE.load(Relaxed)
}

pub(in crate::backend) fn free_spare() {
    HAS_SPARE.store(false, Relaxed);
    let spare = std::mem::take(&mut *lock(&SPARE));
    for Block { gpu, address, .. } in spare {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: we allocated the block, and nothing uses it. A failure only leaks it.
        let _ = gpu.beside_any_capture(|| unsafe { call!(gpu.driver, cuMemFreeHost(start)) });
    }
}

impl PinnedBlock {
    /// Takes a spare block if one fits well, so that few pile up while ranks are always busy.
    pub fn new(gpu: &Arc<CudaGpu>, bytes: usize) -> Result<Self> {
        let fits = |block: &mut Block| (bytes..2 * bytes).contains(&block.bytes);
        if let Some(block) = lock(&SPARE).extract_if(.., fits).next() {
            return Ok(Self(block));
        }
        let address = allocate(gpu, bytes)?.expose_provenance();
        Ok(Self(Block { gpu: Arc::clone(gpu), address, bytes }))
    }
}

impl HostMemory for PinnedBlock {
    /// With unified addressing, every GPU sees the block at its host address.
    fn address(&self) -> u64 {
        self.0.address as u64
    }

    unsafe fn fill(&self, bytes: usize, value: u8) {
        let start = ptr::with_exposed_provenance_mut::<u8>(self.0.address);
        // SAFETY: the block is mapped while this lives, and the caller keeps everyone else off it.
        unsafe { start.write_bytes(value, bytes.min(self.0.bytes)) };
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        lock(&SPARE).push(self.0.clone());
        HAS_SPARE.store(true, Relaxed);
    }
}

/// Memory that is aligned to 256 bytes.
pub(super) fn allocate(gpu: &CudaGpu, bytes: usize) -> Result<*mut u8> {
    const PORTABLE_AND_MAPPED: u32 = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    let (mut start, _bound) = (ptr::null_mut(), gpu.bind());
    // SAFETY: the pointer is to a local.
    match unsafe { gpu.driver.cuMemHostAlloc(&raw mut start, bytes, PORTABLE_AND_MAPPED) } {
        CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory {
            device: "the host".into(),
            request: format!("{bytes} pinned bytes"),
        }),
        code => gpu.driver.check("cuMemHostAlloc", code).map(|()| start.cast()),
    }
}
