//! `build-ptx`: from the kernel crates to audited, committed PTX.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rankfold_build::listing::{Declaration, Listing};
use rankfold_build::{PtxBuilder, audit};
use rankfold_kernels::EntryInfo;

use crate::process::{output, root, scratch};
use crate::tools::{self, RUST_VERSION};

/// The GPU generations that get PTX of their own.
pub const TARGETS: [u32; 2] = [80, 90];

/// Those that run the PTX of a target, each after that target.
const LATER_GPUS: [(u32, u32); 4] = [(80, 86), (80, 89), (90, 100), (90, 120)];

/// A crate of kernels.
pub struct Source {
    folder: &'static str,
    features: &'static [&'static str],
    entries: fn() -> Vec<EntryInfo>,
    /// Holds `TARGET/MODULE.ptx`, and nothing else.
    out_dir: &'static str,
}

pub const CRATES: [Source; 3] = [
    Source {
        folder: "kernels",
        features: &["entries"],
        entries: || {
            let mut entries = Vec::new();
            rankfold_kernels::catalog::for_each_entry(|entry| entries.push(*entry));
            entries
        },
        out_dir: "host/ptx",
    },
    Source {
        folder: "tests/kernels",
        features: &[],
        entries: || rankfold_test_kernels::ENTRIES.to_vec(),
        out_dir: "tests/kernels/ptx",
    },
    // The example builds its own. This is for the suite, which needs no `rust-src`.
    Source {
        folder: "tests/own-kernel/kernel",
        features: &[],
        entries: || softmax_kernel::ENTRIES.to_vec(),
        out_dir: "tests/data/own_kernel",
    },
];

impl Source {
    /// The cargo command `verb` on it, set up for the GPU `target`.
    pub fn cargo(&self, verb: &str, target: u32) -> Result<Command> {
        self.builder()?.cargo(verb, target, &work_dir(target)?)
    }

    fn builder(&self) -> Result<PtxBuilder> {
        let builder = PtxBuilder::new(root().join(self.folder)).rust_src(tools::rust_src()?);
        Ok(self.features.iter().copied().fold(builder, PtxBuilder::feature))
    }
}

pub fn build(check: bool) -> Result<()> {
    let version = output(Command::new("rustc").arg("--version"))?;
    ensure!(
        version.split(' ').nth(1) == Some(RUST_VERSION),
        "the PTX is built with Rust {RUST_VERSION}, but this is {}",
        version.trim()
    );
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

fn build_one(source: &Source, target: u32, ptxas: Option<&Path>, check: bool) -> Result<()> {
    let (text, entries) =
        (source.builder()?.compile(target, &work_dir(target)?)?.ptx, (source.entries)());
    let listing = Listing::parse(&text);
    audit::listing(&listing, &Vec::from_iter(entries.iter().map(declaration)))
        .with_context(|| format!("{} for sm_{target}", source.folder))?;
    let (dir, mut files) =
        (root().join(source.out_dir).join(format!("sm_{target}")), BTreeMap::new());
    let mut modules = BTreeMap::<_, Vec<_>>::new();
    entries
        .iter()
        .for_each(|entry| modules.entry(entry.module).or_default().push(declaration(entry)));
    for (module, kernels) in modules {
        let ptx = listing.module(&kernels);
        if let Some(ptxas) = ptxas {
            let stem = work_dir(target)?.join(module);
            audit::assembly(ptxas, &ptx, target, &stem)
                .with_context(|| format!("module {module} for sm_{target}"))?;
            for &(_, gpu) in LATER_GPUS.iter().filter(|later| check && later.0 == target) {
                audit::assembly_for_later_gpu(ptxas, gpu, &stem)
                    .with_context(|| format!("module {module} for sm_{gpu}"))?;
            }
        }
        files.insert(dir.join(format!("{module}.ptx")), ptx);
    }
    if check { compare(&dir, &files) } else { replace(&dir, &files) }
}

fn declaration(entry: &EntryInfo) -> Declaration<'static> {
    let (name, max_registers) = (entry.name, entry.max_registers as usize);
    Declaration {
        name,
        args_bytes: Some(entry.args_bytes),
        max_registers,
        sync: entry.sync.to_array(),
    }
}

fn work_dir(target: u32) -> Result<PathBuf> {
    scratch(&format!("ptx/sm_{target}"))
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
