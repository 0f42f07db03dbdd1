//! Builds the C program in `c/` against the header and the library, and runs its cases on the emulator.
#![cfg(not(feature = "cuda"))]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Cargo puts it beside this test.
fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libnccl.so")
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Its standard output, if it ends well.
fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if output.status.success() {
        Ok(out.into())
    } else {
        Err(format!("{command:?}: {}\n{out}{errors}", output.status))
    }
}

/// Builds a program in `folder`, where it finds the library only under NCCL's name.
fn build(folder: &Path, sources: impl Iterator<Item = PathBuf>) -> impl Fn() -> Command {
    std::os::unix::fs::symlink(library(), folder.join("libnccl.so.2")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-I"]).arg(source("include"));
    output(cc.args(sources).arg(library()).arg("-o").arg(folder.join("program")))
        .unwrap_or_else(|error| panic!("{error}"));
    move || {
        let mut program = Command::new(folder.join("program"));
        program.env_clear().env("LD_LIBRARY_PATH", folder);
        program
    }
}

#[test]
fn every_case_passes() {
    let folder = tempfile::tempdir().unwrap();
    let files = fs::read_dir(source("tests/c")).unwrap().map(|entry| entry.unwrap().path());
    let program =
        build(folder.path(), files.filter(|path| path.extension().is_some_and(|kind| kind == "c")));
    let (cases, mut printed, mut failures) =
        (output(&mut program()).unwrap(), String::new(), String::new());
    for case in cases.lines() {
        match output(program().arg(case)) {
            Ok(text) => printed += &text,
            Err(text) => failures += &text,
        }
    }
    assert!(failures.is_empty(), "{failures}");
    // Only one case sets `NCCL_DEBUG`, and the others print nothing.
    let [in_use, refusal] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert!(
        in_use.contains("NCCL INFO rankfold") && in_use.contains("rank 0 of 1 in \"the trainer\""),
        "{in_use}"
    );
    assert!(
        in_use.ends_with("over host memory") && refusal.contains("RANKFOLD_MULTI_NODE"),
        "{printed}"
    );
}

#[test]
fn every_function_of_nccl_is_exported_without_a_version() {
    let symbols = output(
        Command::new("nm")
            .args(["--dynamic", "--defined-only", "--format=just-symbols"])
            .arg(library()),
    )
    .unwrap();
    let wanted = fs::read_to_string(source("tests/nccl_2.32_exports.txt")).unwrap();
    let names = wanted.lines().flat_map(|name| [name.to_owned(), format!("p{name}")]);
    let missing =
        Vec::from_iter(names.filter(|name| !symbols.lines().any(|symbol| symbol == name)));
    assert!(missing.is_empty(), "{missing:?}");
}
