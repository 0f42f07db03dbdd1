//! Tests of joining, with threads as ranks, and what they share.

mod frames;
mod groups;
mod keys;
mod strangers;

use std::thread;
use std::time::Duration;

use super::handshake::Credentials;
use super::socket::Listener;
use super::{Hello, Key, UnixBootstrap};
use crate::{Id, Result};

/// A timeout that no test reaches.
const LONG: Duration = Duration::from_secs(30);
/// A timeout that a test waits out.
const SHORT: Duration = Duration::from_millis(300);

fn hello(rank: usize, world: usize) -> Hello {
    Hello::new(rank, world, 0..world, vec![("link".into(), "peer".into())])
}

fn join(id: &Id, rank: usize, world: usize) -> Result<UnixBootstrap> {
    UnixBootstrap::join(Key::Id(id), hello(rank, world), LONG)
}

fn credentials(id: &Id) -> Credentials {
    Credentials::new(Key::Id(id)).unwrap()
}

/// A fresh id, and its socket already bound.
fn taken() -> (Id, Listener) {
    let id = Id::new().unwrap();
    (id, Listener::bind(&credentials(&id).name).unwrap().unwrap())
}

/// Runs `work` on a thread for each of `inputs`.
fn each<I: Send, T: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| work(input))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Polls until `attempt` gives something.
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let pause = |_: &_| thread::sleep(Duration::from_millis(1));
    (0..LONG.as_millis()).inspect(pause).find_map(|_| attempt()).expect("it never happened")
}

#[track_caller]
fn assert_all_say<T: std::fmt::Debug>(outcomes: Vec<Result<T>>, text: &str) {
    for outcome in outcomes {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(text), "{message:?} lacks {text:?}");
    }
}
