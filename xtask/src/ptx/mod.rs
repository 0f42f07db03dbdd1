//! `build-ptx`: from the kernel crates to audited, committed PTX.

pub mod audit;
pub mod compile;
mod listing;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rankfold_kernels::EntryInfo;

use crate::process::{root, scratch};
use crate::tools;
use listing::Listing;

/// The GPU generations that get PTX of their own.
pub const TARGETS: [&str; 2] = ["sm_80", "sm_90"];

/// Those that run the PTX of a target, each after that target.
const LATER_GPUS: [(&str, &str); 4] =
    [("sm_80", "sm_86"), ("sm_80", "sm_89"), ("sm_90", "sm_100"), ("sm_90", "sm_120")];

/// A crate of kernels.
pub struct Source {
    package: &'static str,
    features: &'static str,
    entries: fn() -> Vec<EntryInfo>,
    /// Holds `TARGET/MODULE.ptx`, and nothing else.
    out_dir: &'static str,
}

pub const CRATES: [Source; 2] = [
    Source {
        package: "rankfold-kernels",
        features: "entries",
        entries: || {
            let mut entries = Vec::new();
            rankfold_kernels::catalog::for_each_entry(|entry| entries.push(*entry));
            entries
        },
        out_dir: "host/ptx",
    },
    Source {
        package: "rankfold-test-kernels",
        features: "",
        entries: || rankfold_test_kernels::ENTRIES.to_vec(),
        out_dir: "tests/kernels/ptx",
    },
];

pub fn build(check: bool) -> Result<()> {
    let ptxas = match tools::ptxas() {
        Ok(path) => Some(path),
        Err(why) if std::env::var_os("CI").is_some() => return Err(why.context("CI needs ptxas")),
        Err(why) => {
            eprintln!("warning: no ptxas, so spills are not checked: {why:#}");
            None
        }
    };
    for source in &CRATES {
        std::thread::scope(|scope| {
            let ptxas = ptxas.as_deref();
            let builds =
                TARGETS.map(|target| scope.spawn(move || build_one(source, target, ptxas, check)));
            builds.into_iter().try_for_each(|build| build.join().expect("a build does not panic"))
        })?;
    }
    eprintln!("the PTX is {}", if check { "up to date" } else { "written" });
    Ok(())
}

fn build_one(source: &Source, target: &str, ptxas: Option<&Path>, check: bool) -> Result<()> {
    let (text, entries) = (compile::to_ptx(source, target)?, (source.entries)());
    let listing = Listing::parse(&text);
    audit::listing(&listing, &entries)
        .with_context(|| format!("{} for {target}", source.package))?;
    let dir = root().join(source.out_dir).join(target);
    let mut files = BTreeMap::new();
    for (module, ptx) in listing.modules(&entries) {
        if let Some(ptxas) = ptxas {
            let stem = scratch(&format!("ptx/{target}"))?.join(module);
            audit::assembly(ptxas, &ptx, target, &stem)
                .with_context(|| format!("module {module} for {target}"))?;
            for (_, gpu) in LATER_GPUS.iter().filter(|later| check && later.0 == target) {
                audit::assembly_for_later_gpu(ptxas, gpu, &stem)
                    .with_context(|| format!("module {module} for {gpu}"))?;
            }
        }
        files.insert(dir.join(format!("{module}.ptx")), ptx);
    }
    if check { compare(&dir, &files) } else { replace(&dir, &files) }
}

fn compare(dir: &Path, files: &BTreeMap<PathBuf, String>) -> Result<()> {
    ensure!(
        committed(dir)? == *files,
        "the PTX in {} is stale: run `cargo xtask build-ptx`",
        dir.display()
    );
    Ok(())
}

/// Leaves unchanged files alone, so that cargo rebuilds nothing for them.
fn replace(dir: &Path, files: &BTreeMap<PathBuf, String>) -> Result<()> {
    fs::create_dir_all(dir)?;
    let old = committed(dir)?;
    for path in old.keys().filter(|path| !files.contains_key(*path)) {
        fs::remove_file(path)?;
    }
    for (path, ptx) in files.iter().filter(|(path, ptx)| old.get(*path) != Some(ptx)) {
        fs::write(path, ptx).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn committed(dir: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(dir).into_iter().flatten() {
        let path = entry?.path();
        let text = fs::read_to_string(&path)?;
        files.insert(path, text);
    }
    Ok(files)
}
