//! The library with NCCL's C interface, under NCCL's names.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::driver::Driver;
use crate::process::{JSON_MESSAGES, artifacts, cargo, root};

/// Writes it, and says how to use it.
pub fn install(dir: &Path) -> Result<()> {
    write(dir)?;
    // In quotes, a shell takes the path as it is.
    let dir = std::path::absolute(dir)?.display().to_string();
    let quoted = format!("'{}'", dir.replace('\'', r"'\''"));
    println!(
        "To run a program on rankfold in place of NCCL:

  LD_PRELOAD={quoted}/libnccl.so.2 PROGRAM    # PyTorch, vLLM, CuPy, and whatever links NCCL
  LD_LIBRARY_PATH={quoted} PROGRAM            # cudarc, which opens libnccl.so

With NCCL_DEBUG=INFO, each rank prints that rankfold is in use. To build against it:

  cc program.c -I{quoted} -L{quoted} -lnccl"
    );
    if dir.contains([' ', ':']) {
        eprintln!(
            "warning: the loader splits LD_PRELOAD at blanks and colons, so move it to a path without any"
        );
    }
    Ok(())
}

/// Writes `libnccl.so.2`, the link `libnccl.so` and `nccl.h`.
pub fn write(dir: &Path) -> Result<()> {
    let cannot_write = || format!("cannot write to {}", dir.display());
    fs::create_dir_all(dir).with_context(cannot_write)?;
    let mut build = cargo();
    build.args([
        "build",
        "--profile",
        "bundle",
        JSON_MESSAGES,
        "--package",
        "rankfold-nccl",
        "--features",
        "cuda",
    ]);
    let built = artifacts(Driver::any()?.link(&mut build))?;
    let files = built.iter().filter_map(|artifact| artifact["filenames"].as_array()).flatten();
    let library = files.filter_map(|name| name.as_str()).find(|name| name.ends_with("/libnccl.so"));
    let library = Path::new(library.context("cargo built no libnccl.so")?);

    // Each is renamed into place, because a running job may have the old library mapped.
    let staging = tempfile::tempdir_in(dir).with_context(cannot_write)?;
    fs::copy(library, staging.path().join("libnccl.so.2"))?;
    fs::copy(root().join("host/nccl/include/nccl.h"), staging.path().join("nccl.h"))?;
    std::os::unix::fs::symlink("libnccl.so.2", staging.path().join("libnccl.so"))?;
    for name in ["libnccl.so.2", "libnccl.so", "nccl.h"] {
        fs::rename(staging.path().join(name), dir.join(name)).with_context(cannot_write)?;
    }
    Ok(())
}
