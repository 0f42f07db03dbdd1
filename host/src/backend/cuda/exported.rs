//! Memory that processes share by a descriptor. The driver or the system counts its users, so it
//! outlives a process that dies while a peer still writes to it.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use rustix::io::{FdFlags, fcntl_setfd};

use super::bindings::{
    CU_MEM_ALLOC_GRANULARITY_MINIMUM as MINIMUM, CU_MEM_ALLOCATION_TYPE_PINNED,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as POSIX_DESCRIPTOR, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUmemAllocationProp, CUmemGenericAllocationHandle,
};
use super::driver::{call, location_of, read_write_from};
use super::gpu::CudaGpu;
use crate::backend::memory_file::{self, MappedFile};
use crate::backend::{Creation, Imported};
use crate::{Link, Result};

/// A hold on physical memory, or on a multicast object. Its methods need the context to be current.
pub(super) struct Memory {
    pub gpu: Arc<CudaGpu>,
    pub handle: CUmemGenericAllocationHandle,
}

pub(super) struct DeviceRange {
    gpu: Arc<CudaGpu>,
    address: u64,
    bytes: usize,
    is_mapped: bool,
}

struct PinnedFile {
    gpu: Arc<CudaGpu>,
    address: u64,
    file: MappedFile,
}

pub(super) fn export(gpu: &Arc<CudaGpu>, link: Link, bytes: usize) -> Result<(OwnedFd, Creation)> {
    if link == Link::Host {
        return Ok((memory_file::create(bytes)?, Box::new(())));
    }
    let (driver, _bound, bytes) = (gpu.driver, gpu.bind(), whole_pages(gpu, bytes)?);
    let mut handle = 0;
    // SAFETY: the pointers are to locals.
    unsafe { call!(driver, cuMemCreate(&raw mut handle, bytes, &exportable_on(gpu), 0))? };
    Memory { gpu: Arc::clone(gpu), handle }.export()
}

pub(super) fn import(
    gpu: &Arc<CudaGpu>,
    link: Link,
    file: BorrowedFd<'_>,
    bytes: usize,
) -> Result<Box<dyn Imported>> {
    let _bound = gpu.bind();
    Ok(match link {
        Link::Peer => Box::new(Memory::import(gpu, file)?.map(whole_pages(gpu, bytes)?, 0)?),
        Link::Host => Box::new(PinnedFile::new(gpu, MappedFile::new(file, bytes)?, bytes)?),
    })
}

impl Memory {
    pub fn import(gpu: &Arc<CudaGpu>, file: BorrowedFd<'_>) -> Result<Self> {
        let (mut handle, descriptor) = (0, ptr::without_provenance_mut(file.as_raw_fd() as usize));
        // SAFETY: the pointer is to a local, and the driver checks the descriptor.
        unsafe {
            call!(
                gpu.driver,
                cuMemImportFromShareableHandle(&raw mut handle, descriptor, POSIX_DESCRIPTOR)
            )?
        };
        Ok(Self { gpu: Arc::clone(gpu), handle })
    }

    /// A descriptor that keeps it alive.
    pub fn export(self) -> Result<(OwnedFd, Creation)> {
        let mut descriptor = -1;
        // SAFETY: the pointer is to a local, and the descriptor is new.
        let file = unsafe {
            let to = (&raw mut descriptor).cast();
            call!(
                self.gpu.driver,
                cuMemExportToShareableHandle(to, self.handle, POSIX_DESCRIPTOR, 0)
            )?;
            OwnedFd::from_raw_fd(descriptor)
        };
        // It fails only for a descriptor that is not open.
        let _ = fcntl_setfd(&file, FdFlags::CLOEXEC);
        Ok((file, Box::new(self)))
    }

    /// A mapping that keeps it alive. An `alignment` of 0 is the usual one.
    pub fn map(&self, bytes: usize, alignment: usize) -> Result<DeviceRange> {
        let (gpu, driver, mut address) = (&self.gpu, self.gpu.driver, 0);
        // SAFETY: the pointers are to locals, and each call works on what the one before made. The
        // driver refuses to map more than the memory holds.
        unsafe {
            call!(driver, cuMemAddressReserve(&raw mut address, bytes, alignment, 0, 0))?;
            let mut range = DeviceRange { gpu: Arc::clone(gpu), address, bytes, is_mapped: false };
            call!(driver, cuMemMap(address, bytes, 0, self.handle, 0))?;
            range.is_mapped = true;
            call!(driver, cuMemSetAccess(address, bytes, &read_write_from(gpu.id()), 1))?;
            Ok(range)
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        self.gpu.beside_any_capture(|| unsafe { self.gpu.driver.cuMemRelease(self.handle) });
    }
}

impl Imported for DeviceRange {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceRange {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        // SAFETY: we made the range, and no kernel of ours uses it any more.
        self.gpu.beside_any_capture(|| unsafe {
            if self.is_mapped {
                driver.cuMemUnmap(self.address, self.bytes);
            }
            driver.cuMemAddressFree(self.address, self.bytes);
        });
    }
}

impl PinnedFile {
    fn new(gpu: &Arc<CudaGpu>, file: MappedFile, bytes: usize) -> Result<Self> {
        const PORTABLE_AND_MAPPED: u32 = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the file stays mapped until it is unregistered, and the pointer is to a local.
        unsafe {
            call!(gpu.driver, cuMemHostRegister_v2(file.start(), bytes, PORTABLE_AND_MAPPED))?;
            let mut pinned = Self { gpu: Arc::clone(gpu), address: 0, file };
            call!(
                gpu.driver,
                cuMemHostGetDevicePointer_v2(&raw mut pinned.address, pinned.file.start(), 0)
            )?;
            Ok(pinned)
        }
    }
}

impl Imported for PinnedFile {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PinnedFile {
    fn drop(&mut self) {
        // SAFETY: we registered the file, and no kernel of ours uses it any more.
        self.gpu.beside_any_capture(|| unsafe {
            self.gpu.driver.cuMemHostUnregister(self.file.start())
        });
    }
}

fn exportable_on(gpu: &CudaGpu) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: POSIX_DESCRIPTOR,
        location: location_of(gpu.id()),
        ..Default::default()
    }
}

/// The context is current.
fn whole_pages(gpu: &CudaGpu, bytes: usize) -> Result<usize> {
    let (mut page, properties) = (1, exportable_on(gpu));
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(gpu.driver, cuMemGetAllocationGranularity(&raw mut page, &properties, MINIMUM))?
    };
    Ok(bytes.next_multiple_of(page))
}
