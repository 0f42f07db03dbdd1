//! Finding what a plain Rust installation lacks, or fetching it from conda-forge.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};

use crate::process::{on_path, output, run};

/// The version in `rust-toolchain.toml`. Another compiler gives other PTX.
pub const RUST_VERSION: &str = "1.95.0";

/// The source of the standard library, which the PTX build compiles.
pub fn rust_src() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    let installed = PathBuf::from(sysroot.trim()).join(LIBRARY);
    if installed.is_dir() {
        return Ok(installed);
    }
    fetch("rust-src", RUST_VERSION, LIBRARY)
        .context("the PTX build needs rust-src: run `rustup component add rust-src`")
}

/// NVIDIA's PTX assembler. It needs no GPU.
pub fn ptxas() -> Result<PathBuf> {
    on_path("ptxas").map_or_else(|| fetch("cuda-nvcc-tools", "13.0", "bin/ptxas"), Ok)
}

/// A `libcuda.so` that is only good for linking.
pub fn driver_stub() -> Result<PathBuf> {
    let in_toolkit = PathBuf::from("/usr/local/cuda/lib64/stubs/libcuda.so");
    if in_toolkit.is_file() {
        return Ok(in_toolkit);
    }
    fetch("cuda-driver-dev_linux-64", "13.0", "targets/x86_64-linux/lib/stubs/libcuda.so")
        .context("linking for a GPU needs the NVIDIA driver or the CUDA toolkit's stub of it")
}

/// The header that the driver's declarations are generated from.
pub fn cuda_header() -> Result<PathBuf> {
    fetch("cuda-cudart-dev_linux-64", "13.0", "targets/x86_64-linux/include/cuda.h")
}

/// The library by which bindgen reads that.
pub fn libclang() -> Result<PathBuf> {
    install("libclang", "18", "lib/libclang.so", &[])
}

fn fetch(package: &str, version: &str, file: &str) -> Result<PathBuf> {
    install(package, version, file, &["--no-deps"])
}

/// Returns the path of `file` in a conda-forge package, which is kept in the user's cache.
fn install(package: &str, version: &str, file: &str, options: &[&str]) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no home folder to keep tools in")?;
    let prefix = cache.join("rankfold").join(format!("{package}-{version}"));
    let path = prefix.join(file);
    // The targets are built on threads of their own, and ask for the same tools.
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _alone = INSTALLING.lock();
    if !path.exists() {
        let Some(micromamba) = on_path("micromamba") else {
            bail!("micromamba is not installed, so {package} cannot be fetched from conda-forge");
        };
        eprintln!("fetching {package} {version} from conda-forge into {}", prefix.display());
        run(Command::new(micromamba)
            .args(["create", "--quiet", "--yes", "-c", "conda-forge", "--prefix"])
            .arg(&prefix)
            .args(options)
            .arg(format!("{package}={version}")))?;
    }
    Ok(path)
}
