//! Driving rustc's NVPTX back end. All of its flags stand here.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::PtxBuilder;

/// Those that the PTX version of the [listing](crate::listing) knows.
const TARGETS: [u32; 4] = [80, 86, 89, 90];

const FLAGS: [&str; 5] = [
    // Two identical kernels would become one and an alias, which PTX cannot express.
    "-Zmerge-functions=disabled",
    // This pass copies barriers into divergent branches.
    "-Zmir-enable-passes=-JumpThreading",
    // So does LLVM, with a call that holds a barrier and is yet to be inlined.
    "-Cllvm-args=-simplifycfg-max-small-block-size=0",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
];

/// It names all that the caller's own release profile could change.
const PROFILE: [&str; 8] = [
    "inherits='release'",
    "lto='fat'",
    "codegen-units=1",
    "opt-level=3",
    "debug=false",
    "debug-assertions=false",
    "overflow-checks=false",
    "incremental=false",
];

/// Where cargo takes the standard library's source from, in place of the toolchain's.
const SOURCE_VARIABLE: &str = "__CARGO_TESTS_ONLY_SRC_ROOT";

/// The compiler's PTX for a whole crate.
pub struct Compiled {
    pub ptx: String,
    /// The files that it was made from, apart from those of a registry's crates.
    pub sources: Vec<PathBuf>,
}

impl PtxBuilder {
    /// The cargo command `verb` on the crate, set up for the GPU `target`.
    #[doc(hidden)]
    pub fn cargo(&self, verb: &str, target: u32, target_dir: &Path) -> Result<Command> {
        ensure!(
            TARGETS.contains(&target),
            "the target is {target}, but must be one of {TARGETS:?}"
        );
        let mut command = cargo();
        command
            .args([verb, "--quiet", "--features", &self.features.join(","), "--manifest-path"])
            .arg(self.manifest()?)
            .args(PROFILE.map(|setting| format!("--config=profile.ptx.{setting}")))
            .args([
                "--profile",
                "ptx",
                "--target",
                "nvptx64-nvidia-cuda",
                "-Zbuild-std=core",
                "--target-dir",
            ])
            .arg(target_dir)
            .env("CARGO_BUILD_BUILD_DIR", target_dir)
            .env("RUSTC_BOOTSTRAP", "1")
            // Under `cargo clippy`, a build script inherits it.
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .env(SOURCE_VARIABLE, self.library()?)
            .env(
                "CARGO_ENCODED_RUSTFLAGS",
                format!("-Ctarget-cpu=sm_{target}\x1f{}", FLAGS.join("\x1f")),
            );
        Ok(command)
    }

    #[doc(hidden)]
    pub fn compile(&self, target: u32, target_dir: &Path) -> Result<Compiled> {
        let mut command = self.cargo("rustc", target, target_dir)?;
        command.args([
            "--message-format=json-render-diagnostics",
            "--crate-type",
            "staticlib",
            "--",
            "--emit=asm",
        ]);
        let mut built = output(&mut command)?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<Vec<Value>, _>>()?;
        built.retain(|message| message["reason"] == "compiler-artifact");
        let library = built.last().and_then(|artifact| artifact["filenames"][0].as_str());
        let library = Path::new(library.context("cargo reported no library")?);

        let is_local = |artifact: &&Value| {
            artifact["package_id"].as_str().is_some_and(|id| id.starts_with("path+"))
        };
        let manifests =
            built.iter().filter(is_local).filter_map(|artifact| artifact["manifest_path"].as_str());
        let mut sources = prerequisites(&fs::read_to_string(library.with_extension("d"))?);
        sources.extend(manifests.map(PathBuf::from));
        Ok(Compiled { ptx: assembly_of(library)?, sources })
    }

    /// The source of the standard library, which the build compiles for the GPU.
    fn library(&self) -> Result<PathBuf> {
        let library =
            match self.rust_src.clone().or(env::var_os(SOURCE_VARIABLE).map(PathBuf::from)) {
                Some(given) => given,
                None => {
                    let sysroot = output(
                        Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
                            .args(["--print", "sysroot"]),
                    )?;
                    Path::new(sysroot.trim()).join("lib/rustlib/src/rust/library")
                }
            };
        ensure!(
            library.join("core").is_dir(),
            "a PTX build needs the standard library's source, which is not in {}: run `rustup component add rust-src`",
            library.display()
        );
        Ok(std::path::absolute(library)?)
    }
}

/// The manifest of the workspace that a package is in.
pub(crate) fn workspace_of(manifest: &Path) -> Result<PathBuf> {
    let locate = ["locate-project", "--workspace", "--message-format=plain", "--manifest-path"];
    Ok(fs::canonicalize(output(cargo().args(locate).arg(manifest))?.trim_end())?)
}

fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// Cargo does not report the assembly. It lies beside the hashed original of the library, among
/// those of earlier builds with other flags.
fn assembly_of(library: &Path) -> Result<String> {
    let archive = fs::read(library)?;
    for entry in fs::read_dir(library.with_file_name("deps"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "s") {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            let original = fs::read(path.with_file_name(format!("lib{stem}.a")));
            if original.is_ok_and(|original| original == archive) {
                return Ok(fs::read_to_string(path)?);
            }
        }
    }
    anyhow::bail!("rustc wrote no PTX for {}", library.display())
}

/// Those of a rule in a makefile, where a backslash stands before each space of a path.
fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let paths = rule.trim_end().replace("\\ ", "\0");
    paths.split(' ').skip(1).map(|path| path.replace('\0', " ").into()).collect()
}

fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let result =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {name}"))?;
    ensure!(result.status.success(), "{name} failed ({})", result.status);
    Ok(String::from_utf8(result.stdout)?)
}
