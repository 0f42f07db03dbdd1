//! Which processes count as one machine.

use std::os::unix::ffi::OsStringExt;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// Equal for processes that can reach each other's sockets: those of one running kernel, one
/// network namespace and one value of `RANKFOLD_HOSTID`.
pub(crate) fn machine() -> Result<[u8; 16]> {
    // Some sandboxes have no boot id, and some show no namespaces.
    let kernel = match fs::read("/proc/sys/kernel/random/boot_id") {
        Ok(boot_id) if !boot_id.is_empty() => boot_id,
        _ => {
            let installation = fs::read("/etc/machine-id").unwrap_or_default();
            [rustix::system::uname().nodename().to_bytes(), &installation].concat()
        }
    };
    if kernel.is_empty() && host_id().is_empty() {
        let cause = "this machine has no boot id and no name: set RANKFOLD_HOSTID".into();
        return Err(Error::Join { cause });
    }
    let namespace = fs::read_link("/proc/thread-self/ns/net")
        .or_else(|_| fs::read_link("/proc/self/ns/net"))
        .unwrap_or_default();
    let hash = digest(&[&kernel, &namespace.into_os_string().into_vec(), &host_id()]);
    Ok(std::array::from_fn(|i| hash[i]))
}

/// Equal for ranks that NCCL takes to be on one GPU. It tells hosts apart by `NCCL_HOSTID` too.
pub(super) fn gpu_for_nccl(machine: &[u8; 16], uuid: &[u8; 16]) -> [u8; 32] {
    digest(&[machine, uuid, &env::var_os("NCCL_HOSTID").unwrap_or_default().into_vec()])
}

/// What splits one machine into several. Unset is the same as empty.
pub(super) fn host_id() -> Vec<u8> {
    env::var_os("RANKFOLD_HOSTID").unwrap_or_default().into_vec()
}

/// A hash of `fields` that also depends on where each ends.
pub(super) fn digest(fields: &[&[u8]]) -> [u8; 32] {
    let mut hash = Sha256::new();
    for field in fields {
        hash.update((field.len() as u64).to_le_bytes());
        hash.update(field);
    }
    hash.finalize().into()
}
