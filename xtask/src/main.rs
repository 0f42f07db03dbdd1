//! `cargo xtask`: the project's build, test and packaging commands.

mod bundle;
mod candle;
mod driver;
mod layers;
mod lint;
mod nccl;
mod package;
mod process;
mod ptx;
mod tools;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use driver::{CUDARC_FEATURES, Driver};
use process::{cargo, root, run};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the kernels into the committed PTX, and audit it
    BuildPtx {
        /// Write nothing, fail if the committed PTX is stale, and assemble it for later GPUs too
        #[arg(long)]
        check: bool,
    },
    /// Generate the declarations of the CUDA driver from `cuda.h`
    Bindings,
    /// All-reduce real activations, on the GPU if there is one, and check the result
    Demo,
    /// Run the test suite on the emulator, and on the GPU if there is one
    Test {
        /// Passed on to `cargo test`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run a tensor- and pipeline-parallel model on candle, and compare it with one rank
    Candle,
    /// Run `rankfold bench`
    Bench {
        /// Passed on to `rankfold bench`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Build libnccl.so.2, with which programs written for NCCL run on rankfold unchanged
    Nccl {
        /// The folder for the library, its link and its header
        dir: PathBuf,
    },
    /// Collect the GPU tests, the command line, libnccl.so.2 and the examples for a machine without Rust
    Bundle {
        /// The folder to fill
        dir: PathBuf,
    },
    /// Run rustfmt, clippy and rustdoc on all code, with warnings denied, and check the imports
    Lint,
    /// Package the working tree, uncommitted changes included, and use it as a new user would
    Package,
}

fn main() -> ExitCode {
    match perform(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::BuildPtx { check } => ptx::build(check),
        Task::Bindings => run(cargo()
            .args(["run", "--package", "xtask", "--features", "bindgen", "--bin", "bindings", "--"])
            .args([tools::cuda_header()?, root().join("host/src/backend/cuda/bindings.rs")])
            .env("LIBCLANG_PATH", tools::libclang()?)),
        Task::Demo => run(cargo_run("cuda")?
            .args(["--example", "demo", "--"])
            .arg(root().join("tests/data/tensor_parallel.safetensors"))),
        Task::Test { args } => {
            let mut test = cargo();
            test.args(["test", "--workspace", "--features", "rankfold/cli"]);
            if let Some(driver) = Driver::find()? {
                driver.link(&mut test).args(["--features", "rankfold-tests/cuda"]);
            }
            run(test.args(args))
        }
        Task::Bench { args } => run(cargo_run(CUDARC_FEATURES)?
            .args(["--release", "--bin", "rankfold", "--", "bench"])
            .args(args)),
        Task::Bundle { dir } => bundle::fill(&dir),
        Task::Nccl { dir } => nccl::install(&dir),
        Task::Candle => candle::check(),
        Task::Lint => lint::all(),
        Task::Package => package::check(),
    }
}

/// `cargo run` in the host crate, with `gpu_features` if this machine has a driver.
fn cargo_run(gpu_features: &str) -> Result<std::process::Command> {
    let mut command = cargo();
    command.args(["run", "--package", "rankfold", "--features", "cli"]);
    if let Some(driver) = Driver::find()? {
        driver.link(&mut command).args(["--features", gpu_features]);
    }
    Ok(command)
}
