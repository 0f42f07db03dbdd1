//! The thread that prints a failure before its launch traps.
//!
//! After a trap, the caller's own waits give only CUDA's code for it, and the program may end at
//! once. So a launch holds its trap back until the cause has been printed.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use super::Status;
use crate::lock;

const PERIOD: Duration = Duration::from_millis(20);

/// The thread runs while this has entries.
static WATCHED: Mutex<Vec<Weak<Status>>> = Mutex::new(Vec::new());

pub(super) fn watch(status: &Arc<Status>) {
    let mut watched = lock(&WATCHED);
    // Without the thread, a launch traps all the same, a second later.
    if !watched.is_empty()
        || thread::Builder::new().name("rankfold-traps".into()).spawn(run).is_ok()
    {
        watched.push(Arc::downgrade(status));
    }
}

fn run() {
    loop {
        thread::sleep(PERIOD);
        let statuses: Vec<_> = {
            let mut watched = lock(&WATCHED);
            watched.retain(|status| status.strong_count() > 0);
            if watched.is_empty() {
                return;
            }
            watched.iter().filter_map(Weak::upgrade).collect()
        };
        for status in statuses {
            status.announce_trap(|error, delay| {
                let when = match delay > PERIOD {
                    true => format!("traps in {delay:?} unless its communicator is aborted"),
                    false => "now traps".into(),
                };
                // One write keeps the lines of several ranks apart.
                let line = format!(
                    "rankfold: {error}. The call {when}, so that every wait in its CUDA context \
                     fails (see `CommunicatorBuilder::trap_on_failure`).\n"
                );
                // A closed standard error must not keep the trap from coming.
                let _ = io::stderr().write_all(line.as_bytes());
            });
        }
    }
}
