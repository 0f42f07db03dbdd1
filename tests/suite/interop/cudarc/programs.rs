//! Running other programs, under a deadline.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

const DEADLINE: Duration = Duration::from_secs(90);

/// An `LD_LIBRARY_PATH` that has `folder` too.
pub fn library_path_with(folder: &Path) -> OsString {
    let known = env::var_os("LD_LIBRARY_PATH");
    env::join_paths(known.iter().flat_map(env::split_paths).chain([folder.into()])).unwrap()
}

/// Runs all of `commands` at once. Each must succeed, and print every one of `expected`.
pub fn run_all(commands: impl IntoIterator<Item = Command>, expected: &[&str]) {
    let end = Instant::now() + DEADLINE;
    let children: Vec<_> = commands.into_iter().map(Child::start).collect();
    let failures = children.into_iter().filter_map(|child| child.finish(end, expected).err());
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

struct Child {
    name: String,
    process: process::Child,
    log: File,
}

impl Child {
    fn start(mut command: Command) -> Self {
        let (name, log) = (format!("{command:?}"), tempfile::tempfile().unwrap());
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log.try_clone().unwrap());
        let process = command.spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        Self { name, process, log }
    }

    fn finish(mut self, end: Instant, expected: &[&str]) -> Result<(), String> {
        while self.process.try_wait().unwrap().is_none() && Instant::now() < end {
            thread::sleep(Duration::from_millis(20));
        }
        let (status, mut bytes) = (self.process.try_wait().unwrap(), Vec::new());
        self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes)).unwrap();
        let output = String::from_utf8_lossy(&bytes);
        match status {
            Some(status)
                if status.success() && expected.iter().all(|text| output.contains(text)) =>
            {
                Ok(())
            }
            Some(status) => Err(format!(
                "{} ended with {status}, and should print {expected:?}:\n{output}",
                self.name
            )),
            None => Err(format!("{} did not end within {DEADLINE:?}:\n{output}", self.name)),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
