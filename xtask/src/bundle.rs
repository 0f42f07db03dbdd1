//! A folder that runs the GPU tests on a machine without Rust.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::driver::Driver;
use crate::nccl;
use crate::process::{JSON_MESSAGES, artifacts, cargo, root};

const LIMIT_MIB: u64 = 64;

/// The suite has the others compiled in.
const EXAMPLES: [&str; 4] = ["two_ranks", "demo", "tensor_parallel", "gradient_step"];

pub fn fill(dir: &Path) -> Result<()> {
    let mut build = cargo();
    build.args(["build", "--profile", "bundle", JSON_MESSAGES, "--workspace"]);
    build.args(["--features", "rankfold/cli,rankfold-tests/cuda"]);
    build.args(["--bin", "rankfold", "--test", "suite", "--test", "cli"]);
    build.args(EXAMPLES.iter().flat_map(|example| ["--example", example]));
    let built = artifacts(Driver::any()?.link(&mut build))?;

    let mut bytes = nccl::write(&dir.join("nccl"))?;
    let mut add = |from: &Path, name: &str| -> Result<()> {
        let to = dir.join(name);
        fs::create_dir_all(to.parent().unwrap_or(dir))
            .and_then(|()| fs::copy(from, &to))
            .map(|copied| bytes += copied)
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
    add(&root().join("xtask/run.sh"), "run.sh")?;
    fs::set_permissions(dir.join("run.sh"), fs::Permissions::from_mode(0o755))?;

    let mib = bytes as f64 / f64::from(1 << 20);
    ensure!(
        bytes < LIMIT_MIB << 20,
        "the bundle takes {mib:.1} MiB, over its limit of {LIMIT_MIB}"
    );
    eprintln!("{} holds {mib:.1} MiB; run its run.sh on the GPU machine", dir.display());
    Ok(())
}
