//! A folder that runs the GPU tests on a machine without Rust.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::driver::Driver;
use crate::nccl;
use crate::process::{JSON_MESSAGES, artifacts, cargo, root, run};

const LIMIT_MIB: u64 = 40;

/// The suite has the others compiled in.
const EXAMPLES: [&str; 4] = ["two_ranks", "demo", "tensor_parallel", "gradient_step"];

pub fn fill(dir: &Path) -> Result<()> {
    let cannot_write = || format!("cannot write to {}", dir.display());
    fs::create_dir_all(dir).with_context(cannot_write)?;
    let files = tempfile::tempdir()?;
    collect(files.path())?;

    // Every program holds the same PTX, which the 32 MiB dictionary of level 8 stores once.
    let archive = std::path::absolute(dir.join("files.tar.xz"))?;
    let mut tar = Command::new("tar");
    run(tar.current_dir(&files).env("XZ_OPT", "-8").arg("-cJf").arg(&archive).arg("."))?;
    let script = dir.join("run.sh");
    fs::write(&script, include_str!("../run.sh")).with_context(cannot_write)?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;

    let bytes = fs::metadata(&archive)?.len();
    let mib = bytes as f64 / f64::from(1 << 20);
    ensure!(
        bytes < LIMIT_MIB << 20,
        "the bundle takes {mib:.1} MiB, over its limit of {LIMIT_MIB}"
    );
    eprintln!("{} holds {mib:.1} MiB; run its run.sh on the GPU machine", dir.display());
    Ok(())
}

/// Builds the programs, and copies them and the files that they read to `dir`.
fn collect(dir: &Path) -> Result<()> {
    let mut build = cargo();
    build.args(["build", "--profile", "bundle", JSON_MESSAGES, "--workspace"]);
    build.args(["--features", "rankfold/cli,rankfold-tests/cuda"]);
    build.args(["--bin", "rankfold", "--test", "suite", "--test", "cli"]);
    build.args(EXAMPLES.iter().flat_map(|example| ["--example", example]));
    let built = artifacts(Driver::any()?.link(&mut build))?;

    nccl::write(&dir.join("nccl"))?;
    let add = |from: &Path, name: &str| {
        let to = dir.join(name);
        fs::create_dir_all(to.parent().unwrap_or(dir))
            .and_then(|()| fs::copy(from, &to))
            .with_context(|| format!("cannot write {}", to.display()))
    };
    for artifact in &built {
        let target = &artifact["target"];
        let (Some(path), Some(name)) = (artifact["executable"].as_str(), target["name"].as_str())
        else {
            continue;
        };
        let folder = match target["kind"][0].as_str() {
            Some("test") => "tests",
            Some("example") => "examples",
            _ => ".",
        };
        add(Path::new(path), &format!("{folder}/{name}"))?;
    }
    for name in ["data/tensor_parallel.safetensors", "data/gradients.safetensors", "data/README.md"]
    {
        add(&root().join("tests").join(name), name)?;
    }
    for (from, to) in [("host/nccl/tests/c", "nccl/c"), ("tests/frameworks", "frameworks")] {
        for entry in fs::read_dir(root().join(from))? {
            let path = entry?.path();
            if let Some(name) = path.file_name().filter(|_| path.is_file()) {
                add(&path, &format!("{to}/{}", name.display()))?;
            }
        }
    }
    Ok(())
}
