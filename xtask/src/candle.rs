//! The model on candle, which lies outside the workspace so that no other build has to resolve candle.

use std::process::Command;

use anyhow::Result;

use crate::driver::Driver;
use crate::process::{cargo, on_path, root, run, scratch};

/// Lints it and runs it: on the GPU if there is one and `nvcc` is on the path, or else on the emulator.
pub fn check() -> Result<()> {
    let driver = Driver::find()?.filter(|_| on_path("nvcc").is_some());
    let cargo_there = |verb: &str| -> Result<Command> {
        let mut command = cargo();
        command
            .current_dir(root().join("tests/candle"))
            .env("CARGO_TARGET_DIR", scratch("candle")?)
            .arg(verb);
        if let Some(driver) = driver.as_ref().filter(|_| verb != "fmt") {
            driver.link(&mut command).args(["--features", "cuda"]);
        }
        Ok(command)
    };
    run(cargo_there("fmt")?.arg("--check"))?;
    run(cargo_there("clippy")?.args(["--", "-D", "warnings"]))?;
    run(&mut cargo_there("run")?)
}
