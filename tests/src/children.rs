//! Running a part of a test in several processes.
//!
//! Each child is the test binary again, on the current test alone. It skips the test's earlier
//! groups of children, runs its own, and exits. So what a test does outside [`Children::run`] must
//! be cheap, and its checks belong inside.
//!
//! A child's standard input is its channel to the parent. Each request and each answer is one line.

use std::cell::Cell;
use std::env;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitStatus};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Holds the group's number within the test, and the child's rank.
const ROLE: &str = "RANKFOLD_TEST_CHILD";

/// For a whole group. It outlasts the timeouts in the tests, whose errors say more.
const PATIENCE: Duration = Duration::from_secs(90);

/// How long the others may go on after one has failed, to show what they saw.
const GRACE: Duration = Duration::from_secs(2);

/// The settings of a group of processes.
#[must_use]
pub struct Children {
    /// For each child.
    variables: Vec<Vec<(String, OsString)>>,
}

/// What a child knows of its group.
pub struct Child {
    /// From 0.
    pub rank: usize,
    /// The number of children that were started.
    pub world: usize,
    parent: Mutex<BufReader<UnixStream>>,
}

impl Children {
    /// With the parent's environment.
    pub fn new(world: usize) -> Self {
        Self { variables: vec![Vec::new(); world] }
    }

    /// Gives each child a variable whose value depends on its rank.
    pub fn env<V: Into<OsString>>(mut self, name: &str, value: impl Fn(usize) -> V) -> Self {
        for (rank, variables) in self.variables.iter_mut().enumerate() {
            variables.push((name.into(), value(rank).into()));
        }
        self
    }

    /// Runs `body` in each child, and waits for all. If one fails or time is up, it kills the rest
    /// and panics with the output of each. Call it on the test's own thread, which has the test's
    /// name.
    #[track_caller]
    pub fn run(self, body: impl FnOnce(&Child)) {
        thread_local!(static GROUPS: Cell<usize> = const { Cell::new(0) });
        let (group, world) = (GROUPS.replace(GROUPS.get() + 1), self.variables.len());
        if let Ok(role) = env::var(ROLE) {
            let Some(rank) = role.strip_prefix(&format!("{group} ")) else { return };
            let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
            let parent = Mutex::new(BufReader::new(parent));
            let child = Child { rank: rank.parse().unwrap(), world, parent };
            body(&child);
            child.ask("done");
            process::exit(0);
        }
        let (sender, requests) = mpsc::channel();
        let start = |(rank, variables)| Process::start(group, rank, variables, sender.clone());
        let mut processes: Vec<_> = self.variables.into_iter().enumerate().map(start).collect();
        drop(sender);
        if let Some(failure) = serve(&mut processes, &requests) {
            let reports: String = processes.iter_mut().map(Process::report).collect();
            panic!("in group {group} of this test, {failure}\n{reports}");
        }
    }
}

impl Child {
    /// Waits for all children that are still there, and gives their `bytes` in rank order.
    pub fn all_gather(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let part = |digits: &str| {
            let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
            (0..digits.len()).step_by(2).map(byte).collect()
        };
        self.ask(&format!("gather {digits}")).split(',').map(part).collect()
    }

    /// Waits for all children that are still there.
    pub fn barrier(&self) {
        self.all_gather(&[]);
    }

    /// Has the parent end a child with SIGKILL, and waits for that. It may be this one.
    pub fn kill(&self, rank: usize) {
        self.ask(&format!("kill {rank}"));
    }

    fn ask(&self, request: &str) -> String {
        let (mut parent, mut answer) = (self.parent.lock().unwrap(), String::new());
        parent.get_mut().write_all(format!("{request}\n").as_bytes()).unwrap();
        parent.read_line(&mut answer).unwrap();
        assert_eq!(answer.pop(), Some('\n'), "the parent has gone");
        answer
    }
}

/// A child's rank, and its next line unless it has ended.
type Request = (usize, Option<String>);

/// A child, as the parent sees it.
struct Process {
    rank: usize,
    handle: process::Child,
    channel: UnixStream,
    output: Option<JoinHandle<Vec<u8>>>,
    /// What it has given to an all-gather that is not complete.
    part: Option<String>,
    /// Whether it has finished the body, or was killed on request.
    has_left: bool,
    was_killed: bool,
}

/// Answers requests until every child has ended, and gives the first failure.
fn serve(processes: &mut [Process], requests: &Receiver<Request>) -> Option<String> {
    let (mut deadline, mut failure) = (Instant::now() + PATIENCE, None);
    let mut running = processes.len();
    while running > 0 {
        let left = deadline.saturating_duration_since(Instant::now());
        let Ok((rank, line)) = requests.recv_timeout(left) else {
            return failure.or(Some(format!("the children did not end within {PATIENCE:?}")));
        };
        match line.as_deref().map(|line| line.split_once(' ').unwrap_or((line, ""))) {
            Some(("gather", part)) => processes[rank].part = Some(part.into()),
            Some(("kill", victim)) => {
                let victim = &mut processes[victim.parse::<usize>().unwrap()];
                (victim.has_left, victim.was_killed) = (true, true);
                victim.end();
                processes[rank].answer("");
            }
            Some(("done", _)) => {
                processes[rank].has_left = true;
                processes[rank].answer("");
            }
            Some(request) => return Some(format!("child {rank} asked for {request:?}")),
            None => {
                running -= 1;
                let process = &mut processes[rank];
                let status = process.handle.wait().unwrap();
                let is_fine = process.was_killed || (process.has_left && status.success());
                if !is_fine && failure.is_none() {
                    failure = Some(format!("child {rank} failed first"));
                    deadline = Instant::now() + GRACE;
                }
            }
        }
        let mut present: Vec<_> = processes.iter_mut().filter(|each| !each.has_left).collect();
        if present.iter().all(|each| each.part.is_some()) {
            let parts: Vec<_> = present.iter_mut().filter_map(|each| each.part.take()).collect();
            present.iter_mut().for_each(|each| each.answer(&parts.join(",")));
        }
    }
    failure
}

impl Process {
    fn start(
        group: usize,
        rank: usize,
        variables: Vec<(String, OsString)>,
        requests: Sender<Request>,
    ) -> Self {
        let test = thread::current().name().expect("this is a test's thread").to_owned();
        let ((channel, theirs), (mut output, writer)) =
            (UnixStream::pair().unwrap(), io::pipe().unwrap());
        let handle = Command::new(env::current_exe().unwrap())
            .args([&test, "--exact", "--nocapture", "--include-ignored", "--quiet"])
            .env(ROLE, format!("{group} {rank}"))
            // A child has few ranks, and a context with 32 queues takes seconds to start.
            .env_remove("CUDA_DEVICE_MAX_CONNECTIONS")
            .envs(variables)
            .stdin(OwnedFd::from(theirs))
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        let lines = BufReader::new(channel.try_clone().unwrap()).lines().map_while(Result::ok);
        thread::spawn(move || {
            lines.map(Some).chain([None]).try_for_each(|line| requests.send((rank, line)))
        });
        let output = Some(thread::spawn(move || {
            let mut bytes = Vec::new();
            output.read_to_end(&mut bytes).unwrap();
            bytes
        }));
        Self { rank, handle, channel, output, part: None, has_left: false, was_killed: false }
    }

    fn answer(&mut self, line: &str) {
        // A child that has ended is noticed by its reader.
        let _ = self.channel.write_all(format!("{line}\n").as_bytes());
    }

    fn end(&mut self) -> ExitStatus {
        self.handle.kill().and_then(|()| self.handle.wait()).unwrap()
    }

    fn report(&mut self) -> String {
        let state = match self.handle.try_wait().unwrap() {
            _ if self.was_killed => "killed on request".into(),
            Some(status) => status.to_string(),
            None if self.has_left => "stuck in its exit".into(),
            None if self.part.is_some() => "waiting for the other children".into(),
            None => "still running".into(),
        };
        self.end();
        let output = self.output.take().map_or(Vec::new(), |all| all.join().unwrap());
        format!("---- child {}, {state}\n{}\n", self.rank, String::from_utf8_lossy(&output).trim())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
