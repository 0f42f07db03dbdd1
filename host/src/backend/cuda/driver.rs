//! The driver, for the calls that `cust` lacks or wraps unsoundly.
//!
//! The [bindings](super::bindings) return plain integers, because `cust`'s enum lacks the newer
//! codes. They are looked up at run time, so that an old driver gives an error and not a program
//! that cannot start.

use std::ffi::CStr;
use std::ops::Deref;
use std::ptr;
use std::sync::OnceLock;

use super::bindings::{
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NO_DEVICE,
    CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_STUB_LIBRARY, CUDA_SUCCESS, CUmemAccessDesc,
    CUmemLocation, CUresult, EntryPoints,
};
use crate::log::log;
use crate::{Error, Result};

/// CUDA 12.2, which reads the PTX version that `build-ptx` writes.
const OLDEST_VERSION: i32 = 12_020;

/// A context, stream, module, graph, event or pool, which threads can share.
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: a handle is an opaque name that the driver accepts from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub(super) struct Driver {
    pub version: i32,
    entry_points: EntryPoints,
}

/// Makes a driver call and names it in the error. It is unsafe: the arguments are unchecked.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), $driver.$name($($argument),*))
    };
}

pub(super) use call;

impl Driver {
    /// The driver, started.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::start).as_ref().map_err(Clone::clone)
    }

    #[inline]
    pub fn check(&self, call: &'static str, code: CUresult) -> Result<()> {
        if code == CUDA_SUCCESS { Ok(()) } else { Err(self.error(call, code)) }
    }

    fn start() -> Result<Self> {
        let missing = |error: libloading::Error| Error::Driver {
            call: "dlsym",
            cause: std::error::Error::source(&error).unwrap_or(&error).to_string(),
        };
        // SAFETY: `cust` has linked this library already, so no initialiser runs here.
        let library = unsafe { libloading::Library::new("libcuda.so.1") };
        let library = library.map_err(|error| Error::NoGpu { reason: error.to_string() })?;
        let mut version = 0;
        // SAFETY: the signature is the one in `cuda.h`, and the pointer is to a local.
        let code = unsafe {
            let get =
                library.get::<unsafe extern "C" fn(*mut i32) -> CUresult>("cuDriverGetVersion");
            get.map_err(missing)?(&raw mut version)
        };
        if code == CUDA_ERROR_STUB_LIBRARY {
            return Err(Error::NoGpu { reason: "libcuda.so.1 is the toolkit's stub".into() });
        }
        if version < OLDEST_VERSION {
            return Err(Error::DriverTooOld { version: version.unsigned_abs() });
        }
        // SAFETY: the bindings were generated from this library's header.
        let entry_points = unsafe { EntryPoints::from_library(library) }.map_err(missing)?;
        let driver = Self { version, entry_points };
        // SAFETY: takes no pointer.
        match unsafe { driver.cuInit(0) } {
            CUDA_ERROR_NO_DEVICE => Err(Error::NoGpu {
                reason: "the driver finds none; is CUDA_VISIBLE_DEVICES hiding them?".into(),
            }),
            code => driver.check("cuInit", code).map(|()| driver),
        }
    }

    #[cold]
    pub fn error(&self, call: &'static str, code: CUresult) -> Error {
        let [name, meaning] = [self.cuGetErrorName, self.cuGetErrorString].map(|lookup| {
            let mut text = ptr::null();
            // SAFETY: on success the driver points `text` at a static C string.
            unsafe { (lookup(code, &raw mut text) == CUDA_SUCCESS).then(|| CStr::from_ptr(text)) }
                .map_or("unknown".into(), CStr::to_string_lossy)
        });
        log!(error, call, code, %name, "a driver call failed");
        match code {
            CUDA_ERROR_OUT_OF_MEMORY => out_of_memory(call),
            _ => Error::Driver { call, cause: format!("{meaning} ({name}, {code})") },
        }
    }
}

impl Deref for Driver {
    type Target = EntryPoints;

    fn deref(&self) -> &EntryPoints {
        &self.entry_points
    }
}

pub(super) fn out_of_memory(call: &str) -> Error {
    Error::OutOfMemory { device: "the GPU or the driver".into(), request: call.into() }
}

pub(super) fn location_of(device: i32) -> CUmemLocation {
    CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

pub(super) fn read_write_from(device: i32) -> CUmemAccessDesc {
    CUmemAccessDesc { location: location_of(device), flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }
}
