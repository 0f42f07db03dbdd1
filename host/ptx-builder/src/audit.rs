//! Checks for the faults that the compiler can bring in and the emulator cannot see.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::listing::{Declaration, Listing};

/// Checks the PTX text against the kernels' declarations.
pub fn listing(listing: &Listing<'_>, entries: &[Declaration<'_>]) -> Result<()> {
    if let Some(line) = listing.header.iter().find(|line| line.contains(".func")) {
        bail!("a function was not inlined, so mark it `#[inline(always)]`: {line}");
    }
    ensure!(
        listing.entries.len() == entries.len(),
        "the PTX has {} entries, but {} are declared",
        listing.entries.len(),
        entries.len()
    );
    for entry in entries {
        let lines = listing.entries.get(entry.name).context("a declared entry is missing");
        lines
            .and_then(|lines| check_entry(lines, entry))
            .with_context(|| format!("the kernel `{}`", entry.name))?;
    }
    Ok(())
}

/// Assembles a module into `stem.cubin`, keeps the report in `stem.txt`, and checks it.
pub fn assembly(ptxas: &Path, ptx: &str, target: u32, stem: &Path) -> Result<()> {
    let (source, kept_report) = (stem.with_extension("ptx"), stem.with_extension("txt"));
    if let (Ok(assembled), Ok(report)) =
        (fs::read_to_string(&source), fs::read_to_string(&kept_report))
        && assembled == ptx
    {
        return check_report(&report);
    }
    // There may be none. One from other PTX must not outlast a failure below.
    let _ = fs::remove_file(&kept_report);
    fs::write(&source, ptx)?;
    let report = assemble(ptxas, &source, target, &stem.with_extension("cubin"))?;
    fs::write(kept_report, &report)?;
    check_report(&report)
}

/// Checks that the module which [`assembly`] left at `stem` assembles for a later `gpu` too. Spills
/// there cost only speed.
pub fn assembly_for_later_gpu(ptxas: &Path, gpu: u32, stem: &Path) -> Result<()> {
    assemble(ptxas, &stem.with_extension("ptx"), gpu, Path::new("/dev/null")).map(drop)
}

/// Returns the assembler's report.
fn assemble(ptxas: &Path, source: &Path, gpu: u32, cubin: &Path) -> Result<String> {
    let result = Command::new(ptxas)
        .args(["--verbose", "--gpu-name", &format!("sm_{gpu}"), "--output-file"])
        .args([cubin, source])
        .output()
        .context("cannot run ptxas")?;
    let report = String::from_utf8_lossy(&result.stderr).into_owned();
    ensure!(result.status.success(), "ptxas refused it:\n{report}");
    Ok(report)
}

fn check_entry(lines: &[&str], entry: &Declaration<'_>) -> Result<()> {
    let count = |opcode: &str| {
        // A kernel's name can begin like one.
        let is_opcode = |word: &str| {
            word.strip_prefix(opcode)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', ';']))
        };
        let has_opcode = |line: &&&str| line.split_whitespace().any(is_opcode);
        lines.iter().filter(has_opcode).count()
    };
    ensure!(count("call") == 0, "it makes a call");
    ensure!(count(".local") == 0, "it has a stack frame: look for a run-time index into an array");
    let deliberate = lines.iter().filter(|line| line.trim() == "{ trap; }").count();
    let panics = count("trap") + count("exit") - deliberate;
    ensure!(panics == 0, "it can panic: look for an index or a division");

    let parameters: Vec<_> = lines.iter().filter_map(|line| parameter_bytes(line)).collect();
    if let Some(bytes) = entry.args_bytes {
        ensure!(
            parameters == [bytes],
            "its parameters take {parameters:?} bytes, but the host passes {bytes}"
        );
    }
    let found = [
        count("bar.sync") + count("barrier.sync"),
        count("barrier.cluster.wait"),
        count("shfl"),
        count("vote"),
    ];
    ensure!(
        found.iter().zip(entry.sync).all(|(&found, most)| found <= most),
        "it has {found:?} block barriers, cluster barriers, shuffles and votes, but its row in `entries!` has {:?}. \
         Give the row the `SyncCounts` of the source, with each loop unrolled. Any more are copies, which can hang",
        entry.sync
    );
    Ok(())
}

/// Reads `.param .u64 name` and `.param .align 8 .b8 name[24]`.
fn parameter_bytes(line: &str) -> Option<usize> {
    let declaration = line.trim().strip_prefix(".param ")?;
    let bits = declaration.split(' ').find_map(|word| word.get(2..)?.parse::<usize>().ok())?;
    let count = match declaration.split(['[', ']']).nth(1) {
        Some(count) => count.parse().ok()?,
        None => 1,
    };
    Some(bits / 8 * count)
}

fn check_report(report: &str) -> Result<()> {
    const CLEAN: &str = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
    let sections: Vec<_> = report.split("Function properties for ").skip(1).collect();
    ensure!(!sections.is_empty(), "ptxas reported on no function:\n{report}");
    let mut faults = Vec::new();
    for section in sections {
        let mut lines = section.lines().map(str::trim);
        let (name, usage) = (lines.next().unwrap_or(""), lines.next().unwrap_or(""));
        faults.extend((usage != CLEAN).then(|| format!("{name}: {usage}")));
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = ".version 8.2\n.visible .entry in_a_loop(\n\t.param .u64 p\n)\n{\n\
                        \t// rankfold declares 40 1 1 1 1\n\tbar.sync 0;\n\tshfl.sync.bfly.b32 %r1, %r2, 1, 31, -1;\n\tret;\n}\n";

    fn verdict(ptx: &str) -> String {
        let declared = Listing::parse(GOOD).declared.remove(0);
        let result =
            listing(&Listing::parse(ptx), &[Declaration { args_bytes: Some(8), ..declared }]);
        result.map_or_else(|error| format!("{error:#}"), |()| "clean".into())
    }

    #[test]
    fn each_fault_in_the_text_is_named() {
        assert_eq!(verdict(GOOD), "clean");
        for (from, to, complaint) in [
            ("\tret;", "\t@%p1 call.uni f;", "makes a call"),
            ("\tret;", "\t.local .align 8 .b8 depot[8];", "stack frame"),
            ("\tret;", "\ttrap;", "can panic"),
            ("\tret;", "\t{ trap; }", "clean"),
            (".u64 p", ".u64 trapezoid_param_0", "clean"),
            (".u64 p", ".u64 call_price_param_0", "clean"),
            ("\tret;", &"\tvote.sync.any.pred %p1, %p2, -1;\n".repeat(2), "[1, 0, 1, 2]"),
            ("\tret;", "\tbar.sync 0;", "[2, 0, 1, 0]"),
            ("\tret;", "\tbarrier.cluster.wait;\n\tbarrier.cluster.wait;", "[1, 2, 1, 0]"),
            ("\tret;", "\tshfl.sync.idx.b32 %r1, %r2, 1, 31, -1;", "[1, 0, 2, 0]"),
            (".u64 p", ".align 8 .b8 p[24]", "[24] bytes, but the host passes 8"),
            (".version 8.2", ".extern .func panic();", "not inlined"),
            ("in_a_loop", "other", "missing"),
        ] {
            let verdict = verdict(&GOOD.replace(from, to));
            assert!(verdict.contains(complaint), "{to}: {verdict}");
        }
    }

    #[test]
    fn a_module_has_the_declared_register_limit() {
        let listing = Listing::parse(GOOD);
        assert!(listing.module(&listing.declared).contains(")\n.maxnreg 40\n{"));
    }

    #[test]
    fn spills_and_unreadable_reports_are_refused() {
        let report = |spilled: u32| {
            format!(
                "ptxas info : Function properties for k\n    \
                 0 bytes stack frame, {spilled} bytes spill stores, 0 bytes spill loads\n"
            )
        };
        assert!(check_report(&report(0)).is_ok());
        assert!(check_report(&report(10)).is_err());
        assert!(check_report("").is_err());
    }
}
