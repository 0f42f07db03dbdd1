//! Words of pinned host memory that kernels and the host both use.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::gpu::CudaGpu;
use super::pinned;
use crate::backend::HostWords;
use crate::{Result, lock};

const PAGE_BYTES: usize = 4096;

#[repr(C, align(16))]
struct Words([AtomicU32; 4]);

/// Pages are never freed, because that would wait for every kernel on every GPU.
static SPARE: Mutex<Vec<&'static Words>> = Mutex::new(Vec::new());

pub(super) struct PinnedWords(&'static Words);

impl PinnedWords {
    pub fn new(gpu: &CudaGpu) -> Result<Self> {
        let mut spare = lock(&SPARE);
        if spare.is_empty() {
            let (page, count) = (
                gpu.beside_any_capture(|| pinned::allocate(gpu, PAGE_BYTES))?,
                PAGE_BYTES / size_of::<Words>(),
            );
            // SAFETY: the driver returns an aligned page of this size, which is zeroed before any
            // reference to it is made, and is never freed.
            unsafe {
                page.write_bytes(0, PAGE_BYTES);
                spare.extend(std::slice::from_raw_parts(page.cast::<Words>(), count));
            }
        }
        let words = Self(spare.pop().expect("a page was just added"));
        (0..4).for_each(|index| words.set(index, 0));
        Ok(words)
    }
}

impl HostWords for PinnedWords {
    /// With unified addressing, every GPU sees the words at their host address.
    fn address(&self) -> u64 {
        self.0.0.as_ptr().expose_provenance() as u64
    }

    fn get(&self, index: usize) -> u32 {
        self.0.0[index].load(Ordering::Acquire)
    }

    fn set(&self, index: usize, value: u32) {
        self.0.0[index].store(value, Ordering::Release);
    }

    fn set_pair(&mut self, pair: usize, value: u64) {
        let words = self.0.0[2 * pair..][..2].as_ptr().cast_mut();
        // SAFETY: the two words are aligned to 8 bytes, and the borrow keeps other threads off
        // them.
        unsafe { AtomicU64::from_ptr(words.cast()) }.store(value, Ordering::Release);
    }
}

impl Drop for PinnedWords {
    fn drop(&mut self) {
        lock(&SPARE).push(self.0);
    }
}
