//! The example of a user's kernels, built outside the checkout from the packages.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{as_user, start_project};
use crate::driver::Driver;
use crate::process::{cargo, output, root, run, scratch};
use crate::tools;

const EXAMPLE: &str = "tests/own-kernel";

/// Copies the example to `dir`, with `patch` for the packages. It runs it on the emulator, and builds it for a GPU.
pub fn check(dir: &Path, patch: &str) -> Result<()> {
    eprintln!("building and running {EXAMPLE} in {}", dir.display());
    let files = output(Command::new("git").current_dir(root().join(EXAMPLE)).args([
        "ls-files",
        "-co",
        "--exclude-standard",
    ]))?;
    for file in files.lines() {
        fs::create_dir_all(dir.join(file).with_file_name(""))?;
        let text = fs::read_to_string(root().join(EXAMPLE).join(file))?;
        fs::write(
            dir.join(file),
            if file.ends_with("Cargo.toml") { without_checkout(&text) } else { text },
        )?;
    }
    start_project(dir, &(fs::read_to_string(dir.join("Cargo.toml"))? + patch))?;
    run(as_user(&mut cargo(), dir)?.args(["run", "--quiet"]))?;

    let ptxas = tools::ptxas()?.with_file_name("");
    let path = std::env::join_paths(
        [ptxas]
            .into_iter()
            .chain(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())),
    )?;
    let for_gpu = || -> Result<Command> {
        let mut command = cargo();
        Driver::any()?.link(as_user(&mut command, dir)?).args([
            "build",
            "--quiet",
            "--features",
            "cuda",
        ]);
        command.env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::rust_src()?).env("PATH", &path);
        Ok(command)
    };
    run(&mut for_gpu()?)?;
    let program = fs::read(scratch("user/target")?.join("debug/softmax"))?;
    for text in [".target sm_80", ".target sm_90", ".entry softmax(", ".maxnreg"] {
        ensure!(
            program.windows(text.len()).any(|bytes| bytes == text.as_bytes()),
            "the program's PTX lacks `{text}`"
        );
    }

    // Only a rebuild can find this, and only its audit.
    let source = dir.join("kernel/src/softmax.rs");
    fs::write(
        &source,
        fs::read_to_string(&source)?.replacen("unsafe {", "unsafe { t.barrier();", 1),
    )?;
    let refusal = String::from_utf8(for_gpu()?.output()?.stderr)?;
    ensure!(
        refusal.contains("`softmax`: it has [5, 0, 20, 0] block barriers"),
        "a barrier too many has given:\n{refusal}"
    );
    Ok(())
}

/// Drops each `path` that leads into the checkout, which leaves the dependency's version.
fn without_checkout(manifest: &str) -> String {
    let shorten = |line: &str| match line.split_once(", path = \"../") {
        Some((kept, _)) => format!("{kept} }}\n"),
        None => format!("{line}\n"),
    };
    manifest.lines().map(shorten).collect()
}
