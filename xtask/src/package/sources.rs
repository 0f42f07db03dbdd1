//! The working tree in the two forms that users get: packages, and a git repository.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{cargo, output, root, run, scratch};

const PUBLISHED: [&str; 4] =
    ["rankfold-build", "rankfold-kernels", "rankfold-emulator", "rankfold"];
const LIMIT_BYTES: u64 = 10_000_000;

/// Makes, checks and unpacks the packages. Returns the section of a manifest that puts them in the
/// registry's place.
pub fn packages() -> Result<String> {
    let dir = emptied("user/packages")?;
    // The projects that use the packages verify them, and share their builds.
    run(cargo()
        .current_dir(root())
        .args(["package", "--quiet", "--locked", "--allow-dirty", "--no-verify"])
        .args(PUBLISHED.iter().flat_map(|name| ["--package", name]))
        .arg("--target-dir")
        .arg(&dir))?;

    let mut patch = String::from("[patch.crates-io]\n");
    for name in PUBLISHED {
        let stem = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        let archive = dir.join(format!("package/{stem}.crate"));
        let bytes = fs::metadata(&archive)?.len();
        eprintln!("{stem}.crate takes {:.2} MB", bytes as f64 / 1e6);
        ensure!(bytes < LIMIT_BYTES, "{name} is over the limit of {LIMIT_BYTES} bytes");

        // Every archive has the same times, which would hide a change from cargo.
        run(Command::new("tar").current_dir(&dir).arg("-xmzf").arg(&archive))?;
        let unpacked = dir.join(stem);
        for file in ["LICENSE-APACHE", "LICENSE-MIT", "README.md"] {
            let is_whole = fs::read(unpacked.join(file)).ok() == Some(fs::read(root().join(file))?);
            ensure!(is_whole, "{name} lacks the text of {file}");
        }
        patch += &format!("{name} = {{ path = {unpacked:?} }}\n");
    }
    Ok(patch)
}

/// Commits the working tree to a new repository, and returns its URL. The same files give the same
/// commit, which cargo does not build twice.
pub fn repository() -> Result<String> {
    let dir = emptied("user/rankfold.git")?;
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(root()).env("GIT_DIR", &dir).env("GIT_WORK_TREE", root());
        // A hook is given the checkout's own index.
        git.env_remove("GIT_INDEX_FILE");
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "xtask")
                .env(format!("GIT_{role}_EMAIL"), "")
                .env(format!("GIT_{role}_DATE"), "2000-01-01T00:00:00Z");
        }
        output(git.args(args))
    };
    git(&["init", "--quiet"])?;
    git(&["add", "--all"])?;
    let tree = git(&["write-tree"])?;
    let commit = git(&["commit-tree", "-m", "The working tree", tree.trim()])?;
    git(&["update-ref", "HEAD", commit.trim()])?;
    Ok(format!("file://{}", dir.display()))
}

fn emptied(name: &str) -> Result<PathBuf> {
    fs::remove_dir_all(scratch(name)?)?;
    scratch(name)
}
