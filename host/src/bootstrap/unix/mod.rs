//! The bootstrap of the processes of one machine, over an abstract Unix socket.
//!
//! # Protocol
//! An [`Id`](crate::Id) or a [`Job`](crate::Job) gives a secret, and the secret gives the name of
//! an abstract Unix socket. Whichever rank binds it first is the *root*. The others, its *members*,
//! connect:
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | root | `Challenge` | A fresh nonce |
//! | member | `Answer` | Its own nonce, and a MAC of both |
//! | root | `Proof` | Another MAC of both |
//! | member | `Hello` | Version, rank, world and settings |
//! | root | `Admitted` | The root's rank. Until this comes, a closed connection means "try again" |
//! | root | `Welcome` or `Failed` | The outcome, sent once the root has stopped listening |
//!
//! In an all-gather each member sends a `Part`, and the root answers with everyone else's or with
//! `Failed`. Only the root knows who is missing, so a member whose time is up sends `Overdue` and
//! waits a moment for the outcome. If none comes, the root is the one that is missing.
//!
//! After a fault in a join the root holds the outcome back until every rank has come, or none has
//! for a few seconds. So late ranks learn of it too, and no second attempt meets the old root.
//!
//! # Who can join
//! Any process in the network namespace can see the socket's name, connect to it, or bind it first.
//! - The name and the proofs are HMAC-SHA-256 of the secret under different labels, so none reveals
//!   the secret or stands in for another. Fresh nonces from both sides rule out a replay.
//! - A member's socket is bound to a name made of its nonce, and the root checks that. A process in
//!   the middle cannot hold the same name, so it cannot pass a proof on as its own.
//! - The secret of a job can be guessed, so there both sides also require the same user.
//! - A connection that has proved nothing gets one challenge, and the root never waits for it. It
//!   holds at most one frame and one descriptor, and the oldest makes room for a new one.
//!
//! A process that binds the name first can keep a group from forming, but learns nothing.
//!
//! # Limits
//! A rank that dies after the root has every part may be noticed only by the next all-gather. If
//! the root dies while it answers, the members that it has reached notice only then, too.

mod handshake;
mod member;
mod pending;
mod root;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use handshake::Credentials;
pub(crate) use handshake::Key;
use member::Member;
use pending::PendingConnections;
use root::Root;
use socket::{Listener, failed};
use wire::{MAX_HELLO_BYTES, Message};

use super::{Bootstrap, Hello, MAX_PART_BYTES, Part, check_world};
use crate::{Error, Result, lock};

const MAX_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// One rank's connection to the others. Once it is dropped, their all-gathers fail.
pub(crate) struct UnixBootstrap {
    /// Or the failure that ended it.
    role: Mutex<Result<Role>>,
    here: Range<usize>,
}

enum Role {
    Root(Root),
    Member(Member),
}

impl UnixBootstrap {
    /// Waits until all of `hello.here` have joined with the same key, and checks that they agree.
    ///
    /// The first rank whose time is up ends the join for all. If the root has stalled, a call takes
    /// half a second longer than `timeout`.
    pub fn join(key: Key<'_>, hello: Hello, timeout: Duration) -> Result<Self> {
        let credentials = Credentials::new(key)?;
        check(&hello)?;
        Self::connect(&credentials, &hello, timeout).map_err(|error| match error {
            Error::RanksAbsent { ranks, timeout, .. } => {
                Error::RanksAbsent { ranks, timeout, advice: advice(key) }
            }
            error => error,
        })
    }

    fn connect(credentials: &Credentials, hello: &Hello, timeout: Duration) -> Result<Self> {
        let (wait, mut pause) = (Wait::from_now(timeout), FIRST_PAUSE);
        let joined = |role| Self { role: Mutex::new(Ok(role)), here: hello.here.clone() };
        loop {
            if let Some(listener) = Listener::bind(&credentials.name)? {
                let root = Root::join(PendingConnections::new(listener, credentials), hello, wait)?;
                return Ok(joined(Role::Root(root)));
            }
            if let Some(member) = Member::call(credentials, hello, wait)? {
                return Ok(joined(Role::Member(member.await_welcome(wait)?)));
            }
            if Instant::now() >= wait.deadline {
                let cause = format!(
                    "rank {} was not let in within {timeout:?}: the socket @{} belongs to a \
                     process that has stalled, or is not of this group",
                    hello.rank, credentials.name
                );
                return Err(Error::Join { cause });
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

impl Bootstrap for UnixBootstrap {
    fn first_rank(&self) -> usize {
        self.here.start
    }

    /// It waits for the others as [`join`](Self::join) does. After a failure, every later call
    /// gives the same error at once.
    ///
    /// Each rank gets a descriptor of its own for every one that was given, so `n` ranks in one
    /// process need a limit of `n * n`.
    fn all_gather(
        &self,
        bytes: &[u8],
        fd: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<Vec<Part>> {
        let mut state = lock(&self.role);
        let role = state.as_mut().map_err(|error| error.clone())?;
        let parts = Part::new(bytes, fd).and_then(|own| match role {
            Role::Root(root) => root.all_gather(own, Wait::from_now(timeout)),
            Role::Member(member) => member.all_gather(own, Wait::from_now(timeout)),
        });
        // This closes the connections, so that no rank goes on waiting for this one.
        parts.inspect_err(|error| *state = Err(error.clone()))
    }
}

impl fmt::Debug for UnixBootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnixBootstrap").field("here", &self.here).finish_non_exhaustive()
    }
}

impl Part {
    fn new(bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> Result<Self> {
        if bytes.len() > MAX_PART_BYTES {
            let expected = format!("at most {MAX_PART_BYTES} bytes");
            return Err(Error::invalid("bytes", format!("{} bytes", bytes.len()), expected));
        }
        let fd = fd.map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 0)).transpose();
        Ok(Self { bytes: bytes.to_vec(), fd: fd.map_err(failed("fcntl"))? })
    }

    fn message(&self) -> Message {
        Message::Part { bytes: self.bytes.clone(), has_fd: self.fd.is_some() }
    }
}

/// A timeout that has started.
#[derive(Clone, Copy)]
struct Wait {
    pub timeout: Duration,
    pub deadline: Instant,
}

impl Wait {
    pub fn from_now(timeout: Duration) -> Self {
        Self { timeout, deadline: Instant::now() + timeout.min(MAX_WAIT) }
    }
}

/// A rank out of range passes here, so that the others hear of it.
fn check(hello @ Hello { world, here, .. }: &Hello) -> Result<()> {
    check_world(here.len())?;
    if here.end > *world {
        return Err(Error::invalid("here", format!("{here:?}"), format!("within 0..{world}")));
    }
    match Message::Hello(hello.clone()).encode().len() {
        ..=MAX_HELLO_BYTES => Ok(()),
        bytes => {
            let expected = format!("at most {MAX_HELLO_BYTES} bytes");
            Err(Error::invalid("settings", format!("{bytes} bytes"), expected))
        }
    }
}

fn advice(key: Key<'_>) -> &'static str {
    macro_rules! remedy {
        () => {
            "on several machines need an id from `Id::for_machines` (with cudarc's or NCCL's calls, set \
             RANKFOLD_MULTI_NODE=1 where the id is made), or `CommunicatorBuilder::join_through`"
        };
    }
    match key {
        Key::Id(id) if id.is_from_elsewhere() => {
            concat!(
                ". The id was made on another machine, or in another network namespace: ranks ",
                remedy!()
            )
        }
        _ => concat!(". Ranks ", remedy!()),
    }
}
