//! Compiles a crate of GPU kernels, written on `rankfold-kernels`, to PTX from a build script.
//!
//! ```no_run
//! // build.rs
//! fn main() -> Result<(), rankfold_build::Error> {
//!     rankfold_build::PtxBuilder::new("kernel").build("kernels")
//! }
//! ```
//!
//! The program then has the PTX as `rankfold::include_ptx!("kernels")`. It needs Rust 1.95 with
//! `rust-src`, and nothing of CUDA.

#[doc(hidden)]
pub mod audit;
mod compile;
#[doc(hidden)]
pub mod listing;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, ensure};
use listing::Listing;

/// How a kernel crate is compiled.
///
/// Each kernel gets its `MAX_REGISTERS`, and must pass an audit for what the compiler can bring in and the
/// emulator cannot see: a barrier, shuffle or vote beyond those that its row in `entries!` counts, a call, a
/// panic, a stack frame or a spill.
#[derive(Clone, Debug)]
#[must_use]
pub struct PtxBuilder {
    folder: PathBuf,
    targets: Vec<u32>,
    features: Vec<String>,
    rust_src: Option<PathBuf>,
    ptxas: Option<PathBuf>,
}

/// Why a build has failed. `Debug` prints the same text as `Display`, so `main` can return it.
pub struct Error(anyhow::Error);

impl PtxBuilder {
    /// For the crate in this folder, which is in the same workspace. A relative path starts at the build script's package.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            targets: vec![80, 90],
            features: Vec::new(),
            rust_src: None,
            ptxas: None,
        }
    }

    /// The GPU generations, of 80, 86, 89 and 90. By default 80 and 90. A GPU runs the newest that it can, and
    /// clusters and dependent launch need 90.
    ///
    /// With none, nothing is compiled. That is enough for the emulator, which runs the source.
    pub fn targets(self, targets: &[u32]) -> Self {
        Self { targets: targets.into(), ..self }
    }

    /// Turns on a feature of the kernel crate.
    pub fn feature(mut self, feature: &str) -> Self {
        self.features.push(feature.into());
        self
    }

    /// The folder `library` of the standard library's source, where the toolchain lacks `rust-src`.
    pub fn rust_src(self, library: impl Into<PathBuf>) -> Self {
        Self { rust_src: Some(library.into()), ..self }
    }

    /// NVIDIA's assembler, by which the audit finds spills. By default it is looked for on `PATH` and in
    /// `/usr/local/cuda/bin`. Without it, the build warns and leaves that check out.
    pub fn ptxas(self, program: impl Into<PathBuf>) -> Self {
        Self { ptxas: Some(program.into()), ..self }
    }

    /// Compiles and audits the crate, and keeps the PTX under this `name`. Cargo runs the build script again
    /// whenever a source of the crate changes.
    pub fn build(&self, name: &str) -> Result<(), Error> {
        let out_dir = env::var_os("OUT_DIR")
            .context("`PtxBuilder::build` is for a build script, which has OUT_DIR");
        out_dir.and_then(|out_dir| self.build_in(Path::new(&out_dir), name)).map_err(Error)
    }

    fn build_in(&self, out_dir: &Path, name: &str) -> anyhow::Result<()> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        ensure!(
            !name.is_empty() && name.chars().all(is_plain),
            "the name {name:?} must be of letters, digits, - and _"
        );
        println!("cargo::rerun-if-changed={}", self.manifest()?.display());
        if !self.targets.is_empty() {
            let workspace = self.shared_workspace(Path::new("Cargo.toml"))?;
            for file in [workspace.with_extension("lock"), workspace] {
                println!("cargo::rerun-if-changed={}", file.display());
            }
        }
        let (ptxas, mut rows) = (self.ptxas.clone().or_else(installed_ptxas), String::new());
        if ptxas.is_none() && !self.targets.is_empty() {
            println!(
                "cargo::warning=there is no ptxas of CUDA 12.2 or newer, so the kernels are not checked for spills"
            );
        }
        for &target in &self.targets {
            let folder = out_dir.join(format!("{name}-sm_{target}"));
            let compiled = self.compile(target, &folder)?;
            compiled
                .sources
                .iter()
                .for_each(|source| println!("cargo::rerun-if-changed={}", source.display()));
            let listing = Listing::parse(&compiled.ptx);
            ensure!(
                !listing.declared.is_empty(),
                "{} has no kernel in `entries!`",
                self.folder.display()
            );
            audit::listing(&listing, &listing.declared)
                .with_context(|| format!("the PTX for sm_{target} has failed its audit"))?;
            let (ptx, file) = (listing.module(&listing.declared), folder.with_extension("ptx"));
            if let Some(ptxas) = &ptxas {
                audit::assembly(ptxas, &ptx, target, &folder.join("audited"))
                    .with_context(|| format!("the PTX for sm_{target} has failed its audit: raise `MAX_REGISTERS` if it spills"))?;
            }
            fs::write(&file, ptx)?;
            rows += &format!("({target}, include_str!({file:?})), ");
        }
        Ok(fs::write(out_dir.join(format!("{name}.rs")), format!("&[{rows}]"))?)
    }

    /// One lock file must choose the `rankfold-kernels` of the PTX and of the host, which share their arguments' layout.
    fn shared_workspace(&self, caller: &Path) -> anyhow::Result<PathBuf> {
        let workspace = compile::workspace_of(caller)?;
        ensure!(
            compile::workspace_of(&self.manifest()?)? == workspace,
            "{} must be in this package's workspace, to get the same dependencies: list it in `members` under `[workspace]` in {}",
            self.folder.display(),
            workspace.display()
        );
        Ok(workspace)
    }

    fn manifest(&self) -> anyhow::Result<PathBuf> {
        let manifest = self.folder.join("Cargo.toml");
        ensure!(
            manifest.is_file(),
            "{} is not a crate's folder: it has no Cargo.toml",
            self.folder.display()
        );
        Ok(std::path::absolute(manifest)?)
    }
}

fn installed_ptxas() -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/local/cuda/bin".into()])
        .map(|folder| folder.join("ptxas"))
        .find(|file| {
            let version = Command::new(file).arg("--version").output();
            version.is_ok_and(|version| {
                release(&String::from_utf8_lossy(&version.stdout)) >= Some((12, 2))
            })
        })
}

/// Reads `Cuda compilation tools, release 12.2, V12.2.140`.
fn release(version: &str) -> Option<(u32, u32)> {
    let (major, minor) = version.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crate_of_another_workspace_is_refused() {
        let other = tempfile::tempdir().unwrap();
        fs::write(other.path().join("Cargo.toml"), "[workspace]").unwrap();
        let error = PtxBuilder::new(other.path()).build_in(other.path(), "k").unwrap_err();
        assert!(error.to_string().contains("must be in this package's workspace"), "{error}");
    }

    #[test]
    fn an_assembler_s_release_is_read() {
        assert_eq!(
            release("ptxas\nCuda compilation tools, release 11.8, V11.8.89\n"),
            Some((11, 8))
        );
        assert_eq!(release(""), None);
    }

    #[test]
    fn what_is_wrong_is_named_before_anything_is_compiled() {
        let (out_dir, here) =
            (tempfile::tempdir().unwrap(), PtxBuilder::new(env!("CARGO_MANIFEST_DIR")));
        for (builder, name, cause) in [
            (PtxBuilder::new("nowhere"), "k", "nowhere is not a crate's folder"),
            (here.clone(), "../k", "must be of letters"),
            (here.clone().targets(&[75]), "k", "the target is 75, but must be"),
            (here.clone().rust_src(out_dir.path()), "k", "rustup component add rust-src"),
        ] {
            let error = Error(builder.build_in(out_dir.path(), name).unwrap_err());
            assert!(format!("{error:?}").contains(cause), "{error}");
        }
        here.targets(&[]).build_in(out_dir.path(), "k").unwrap();
        assert_eq!(fs::read_to_string(out_dir.path().join("k.rs")).unwrap(), "&[]");
    }
}
