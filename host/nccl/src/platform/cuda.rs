//! Real GPUs, and NVIDIA's library for the traffic between machines.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use rankfold::c_interface::{self, no_nccl};
use rankfold::{Communicator, CommunicatorBuilder, Device, Id};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::result::Result;

const FILE: &str = "libnccl.so.2";
const SYSTEM_FOLDERS: [&str; 5] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/local/cuda/lib64",
];

/// The name under which the private copy of NVIDIA's library is loaded.
static NCCL: OnceLock<rankfold::Result<PathBuf>> = OnceLock::new();

pub fn current_ordinal() -> Result<usize> {
    Ok(c_interface::current_ordinal()?)
}

pub fn device(ordinal: usize) -> Result<Device> {
    Ok(Device::cuda(ordinal)?)
}

/// A `cudaStream_t` is the driver's handle.
#[inline]
pub fn stream(_ordinal: usize, handle: usize) -> Result<usize> {
    Ok(handle)
}

pub fn id_for_machines() -> Result<Id> {
    Ok(Id::for_machines(&with_nccl(Communicator::builder())?)?)
}

/// Loads NVIDIA's library, and names it to `builder`.
pub fn with_nccl(builder: CommunicatorBuilder) -> Result<CommunicatorBuilder> {
    Ok(builder.nccl_library(NCCL.get_or_init(load).clone()?))
}

/// The same for a part of a group, which needs that library only if the whole has loaded it.
pub fn with_loaded_nccl(builder: CommunicatorBuilder) -> CommunicatorBuilder {
    NCCL.get().into_iter().flatten().fold(builder, CommunicatorBuilder::nccl_library)
}

fn load() -> rankfold::Result<PathBuf> {
    const VARIABLE: &str = "RANKFOLD_NCCL_LIBRARY";
    let named = env::var_os(VARIABLE).filter(|path| !path.is_empty());
    let candidates = named.map_or_else(installed, |path| vec![path.into()]);
    let mut faults = String::new();
    for path in candidates {
        match load_copy(&path) {
            Ok(name) => return Ok(name),
            Err(error) => faults += &format!(" ({}: {error})", path.display()),
        }
    }
    Err(no_nccl(format!("NVIDIA's {FILE} was not found{faults}. Set {VARIABLE} to its path")))
}

/// Where the loader would have looked, had it not found this library under that name: first among the
/// Python packages of any library that is loaded.
fn installed() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let loaded = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_packages =
        |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let mut folders = Vec::from_iter(
        loaded.filter_map(|path| Some(path.ancestors().find(is_packages)?.join("nvidia/nccl/lib"))),
    );
    folders.dedup();
    // An empty entry would stand for the working directory.
    folders.extend(
        env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default())
            .filter(|folder| folder.is_absolute()),
    );
    folders.extend(SYSTEM_FOLDERS.map(PathBuf::from));
    folders.into_iter().map(|folder| folder.join(FILE)).filter(|path| path.is_file()).collect()
}

/// NVIDIA's library calls its own exports, which this one would take over. Only a copy that the process has
/// not loaded yet can be made to bind them to itself.
fn load_copy(path: &Path) -> io::Result<PathBuf> {
    let mut copy = File::from(memfd_create("nvidia-libnccl.so.2", MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(path)?, &mut copy)?;
    // The descriptor stays open, so that no other file gets the name by which the loader knows this one.
    let name = format!("/proc/self/fd/{}", copy.into_raw_fd());
    // SAFETY: the name is a C string, NCCL's initialisers have no conditions, and the loader's last error is a
    // C string after a failure.
    unsafe {
        let library = libc::dlopen(
            CString::new(name.as_str())?.as_ptr(),
            libc::RTLD_NOW | libc::RTLD_DEEPBIND,
        );
        if library.is_null() {
            return Err(io::Error::other(CStr::from_ptr(libc::dlerror()).to_string_lossy()));
        }
        if !libc::dlsym(library, c"rankfoldVersion".as_ptr()).is_null() {
            return Err(io::Error::other("it is rankfold's"));
        }
    }
    Ok(name.into())
}
