//! The style checks, over every configuration that the code is built in.

use anyhow::Result;

use crate::driver::{CUDARC_FEATURES, Driver};
use crate::process::{cargo, run};
use crate::ptx::{CRATES, TARGETS, compile};

const DENY: [&str; 3] = ["--", "-D", "warnings"];

pub fn all() -> Result<()> {
    run(cargo().args(["fmt", "--all", "--check"]))?;
    crate::layers::check()?;

    let driver = Driver::any()?;
    for features in [
        "",
        "rankfold/cli",
        "rankfold/cuda",
        "rankfold/cli,rankfold-tests/cuda,rankfold-nccl/cuda,xtask/bindgen",
    ] {
        let clippy = ["clippy", "--workspace", "--all-targets", "--features", features];
        run(driver.link(&mut cargo()).args(clippy).args(DENY))?;
    }
    // The tests turn on more of cudarc than the library and the command may count on.
    for targets in [&["--lib"][..], &["--bins", "--features", "cli"]] {
        let clippy = ["clippy", "--package", "rankfold", "--features", CUDARC_FEATURES];
        run(driver.link(&mut cargo()).args(clippy).args(targets).args(DENY))?;
    }
    for target in TARGETS {
        for source in &CRATES {
            run(compile::for_gpu("clippy", source, target)?.args(DENY))?;
        }
    }

    let doc = ["doc", "--workspace", "--lib", "--no-deps", "--features", "rankfold-tests/cuda"];
    run(driver.link(&mut cargo()).args(doc).env("RUSTDOCFLAGS", "-D warnings"))
}
