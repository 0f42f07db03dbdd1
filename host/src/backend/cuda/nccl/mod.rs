//! NCCL, loaded at run time, for groups on several machines and as the benchmark's peer.

#[cfg(feature = "nccl")]
mod network;

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr;

use super::bindings::CUstream;
use crate::backend::network::UniqueId;
use crate::{Error, Result};

/// `ncclComm_t`.
pub type Comm = *mut c_void;

/// Older releases tie a call that does not block to its thread, or block in it all the same.
const OLDEST_VERSION: i32 = 22_700;
/// The release whose configuration is the one below.
const CONFIG_VERSION: i32 = 22_600;

/// `ncclConfig_t`. Later versions go by its size.
#[derive(Debug)]
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: i32,
    /// 0 if its calls are to return at once.
    pub blocking: i32,
    /// The cluster's size, and the fewest and the most blocks.
    pub block_counts: [i32; 3],
    network: *const c_char,
    split_share: i32,
    traffic_class: i32,
}

macro_rules! entry_points {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        /// A library that is never unloaded, because it starts threads.
        #[derive(Clone, Copy, Debug)]
        #[expect(non_snake_case, reason = "NCCL's own names")]
        #[cfg_attr(feature = "cli", expect(missing_docs, reason = "NCCL's own names"))]
        #[cfg_attr(not(any(feature = "cli", feature = "nccl")), expect(dead_code, reason = "only those call it"))]
        pub struct Nccl {
            /// Whether it is our own library with NCCL's interface.
            pub is_rankfold: bool,
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Nccl {
            fn resolve(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is the one in `nccl.h`.
                unsafe {
                    let is_rankfold = library.get::<*const c_void>("rankfoldVersion").is_ok();
                    Ok(Self { is_rankfold, $($name: *library.get(stringify!($name))?,)* })
                }
            }
        }
    };
}

entry_points! {
    ncclGetVersion(*mut i32) -> i32;
    ncclGetErrorString(i32) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> i32;
    ncclCommInitRankConfig(*mut Comm, i32, UniqueId, i32, *mut Config) -> i32;
    ncclCommGetAsyncError(Comm, *mut i32) -> i32;
    ncclCommFinalize(Comm) -> i32;
    ncclCommDestroy(Comm) -> i32;
    ncclCommAbort(Comm) -> i32;
    ncclGroupStart() -> i32;
    ncclGroupEnd() -> i32;
    ncclAllReduce(u64, u64, usize, i32, i32, Comm, CUstream) -> i32;
    ncclReduceScatter(u64, u64, usize, i32, i32, Comm, CUstream) -> i32;
    ncclAllGather(u64, u64, usize, i32, Comm, CUstream) -> i32;
    ncclReduce(u64, u64, usize, i32, i32, i32, Comm, CUstream) -> i32;
    ncclSend(u64, usize, i32, i32, Comm, CUstream) -> i32;
    ncclRecv(u64, usize, i32, i32, Comm, CUstream) -> i32;
    ncclRedOpCreatePreMulSum(*mut i32, *mut c_void, i32, i32, Comm) -> i32;
    ncclRedOpDestroy(i32, Comm) -> i32;
    ncclBroadcast(u64, u64, usize, i32, i32, Comm, CUstream) -> i32;
}

impl Default for Config {
    /// It leaves every choice to NCCL.
    fn default() -> Self {
        const UNSET: i32 = i32::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xCAFE_BEEF,
            version: CONFIG_VERSION,
            blocking: UNSET,
            block_counts: [UNSET; 3],
            network: ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
        }
    }
}

impl Nccl {
    /// Unless there is a `path`, the system's loader finds it.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let path = path.unwrap_or(Path::new("libnccl.so.2"));
        let missing = |error: libloading::Error| {
            let detail =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::NoNccl { reason: format!("{} cannot be used: {detail}", path.display()) }
        };
        // SAFETY: the caller names NCCL, whose initialisers have no conditions.
        let library = unsafe { libloading::Library::new(path) }.map_err(missing)?;
        let nccl = Self::resolve(Box::leak(Box::new(library))).map_err(missing)?;
        match nccl.version() {
            OLDEST_VERSION.. => Ok(nccl),
            old => Err(Error::NoNccl { reason: format!("{} is version {old}", path.display()) }),
        }
    }

    /// Such as 22807 for 2.28.7.
    pub fn version(self) -> i32 {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (self.ncclGetVersion)(&raw mut version) };
        version
    }

    /// Turns the result of a `call` into ours.
    pub fn check(self, call: &'static str, code: i32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    /// The id of a new communicator.
    pub fn new_id(self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a local.
        self.check("ncclGetUniqueId", unsafe { (self.ncclGetUniqueId)(&raw mut id) }).map(|()| id)
    }

    fn error(self, call: &'static str, code: i32) -> Error {
        // SAFETY: it gives a static C string for any code.
        failure(call, &unsafe { CStr::from_ptr((self.ncclGetErrorString)(code)) }.to_string_lossy())
    }
}

fn failure(call: &'static str, cause: &str) -> Error {
    Error::Driver { call, cause: format!("{cause} (NCCL_DEBUG=WARN says more)") }
}
