//! Host memory that processes share by a descriptor. It has no name, and ends with its last user.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{Error, Result};

/// A whole file, mapped.
pub(super) struct MappedFile {
    address: usize,
    bytes: usize,
}

pub(super) fn create(bytes: usize) -> Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("rankfold", flags).map_err(failed("memfd_create"))?;
    // The pages then lie on the NUMA node of their owner, and not of whoever touches them first.
    fs::fallocate(&file, FallocateFlags::empty(), 0, bytes as u64).map_err(failed("fallocate"))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK).map_err(failed("fcntl"))?;
    Ok(file)
}

impl MappedFile {
    /// Checks that the file is from [`create`], with that many `bytes`.
    pub fn new(file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let is_sealed =
            fs::fcntl_get_seals(file).map_err(failed("fcntl"))?.contains(SealFlags::SHRINK);
        let size = fs::fstat(file).map_err(failed("fstat"))?.st_size;
        if !is_sealed || usize::try_from(size) != Ok(bytes) {
            return Err(failed("mmap")(Errno::INVAL));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system picks a free address.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) };
        Ok(Self { address: start.map_err(failed("mmap"))?.expose_provenance(), bytes })
    }

    pub fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

impl AsRef<[AtomicU64]> for MappedFile {
    fn as_ref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and lives as long as this, the file cannot shrink, and
        // atomics allow other writers.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.bytes / 8) }
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our mapping, and nothing borrows it. A failure only leaks
        // it.
        let _ = unsafe { mm::munmap(self.start(), self.bytes) };
    }
}

fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::Driver { call, cause: errno.to_string() }
}
