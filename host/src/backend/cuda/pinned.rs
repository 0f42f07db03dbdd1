//! Pinned host memory that every GPU can reach.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Mutex;

use super::bindings::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUDA_ERROR_OUT_OF_MEMORY,
};
use super::gpu::CudaGpu;
use crate::backend::HostMemory;
use crate::{Error, Result, lock};

/// Freeing would wait for every kernel on every GPU, so blocks are kept for reuse. By size.
static SPARE: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

pub(super) struct PinnedBlock {
    address: usize,
    /// A power of two, so that few sizes are kept.
    bytes: usize,
}

impl PinnedBlock {
    pub fn new(gpu: &CudaGpu, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_power_of_two();
        let spare = lock(&SPARE).get_mut(&bytes).and_then(Vec::pop);
        let address =
            spare.map_or_else(|| allocate(gpu, bytes).map(|p| p.expose_provenance()), Ok)?;
        Ok(Self { address, bytes })
    }
}

impl HostMemory for PinnedBlock {
    /// With unified addressing, every GPU sees the block at its host address.
    fn address(&self) -> u64 {
        self.address as u64
    }

    unsafe fn fill(&self, bytes: usize, value: u8) {
        let start = ptr::with_exposed_provenance_mut::<u8>(self.address);
        // SAFETY: the block is never unmapped, and the caller keeps everyone else off it.
        unsafe { start.write_bytes(value, bytes.min(self.bytes)) };
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        lock(&SPARE).entry(self.bytes).or_default().push(self.address);
    }
}

/// Memory that is aligned to 256 bytes and is never freed.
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
