//! A rank that reaches the others through the root.

use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Instant;

use super::Wait;
use super::handshake::Credentials;
use super::socket::{Broken, Connection, Delivery, GRACE};
use super::wire::Message;
use crate::bootstrap::Part;
use crate::bootstrap::fault::Fault;
use crate::bootstrap::hello::Hello;
use crate::{Error, Result};

pub(super) struct Member {
    rank: usize,
    here: Range<usize>,
    root_rank: usize,
    root: Connection,
}

impl Member {
    /// Calls the root once. There is no member if the root has just closed, or is not one of ours.
    pub fn call(credentials: &Credentials, hello: &Hello, wait: Wait) -> Result<Option<Self>> {
        let deadline = wait.deadline + GRACE;
        let admitted = credentials.call(deadline).and_then(|mut root| {
            root.send_now(&Message::Hello(hello.clone()))?;
            let (Message::Admitted { root: root_rank }, _) = root.receive(deadline)? else {
                return Err(Broken::Peer);
            };
            Ok(Self { rank: hello.rank, here: hello.here.clone(), root_rank, root })
        });
        match admitted {
            Ok(member) => Ok(Some(member)),
            Err(Broken::Peer | Broken::Late) => Ok(None),
            Err(Broken::Local(error)) => Err(error),
        }
    }

    pub fn await_welcome(mut self, wait: Wait) -> Result<Self> {
        match self.outcome(wait)? {
            (Message::Welcome, _) if self.here.contains(&self.rank) => Ok(self),
            _ => Err(self.blame(Broken::Peer, wait)),
        }
    }

    pub fn all_gather(&mut self, own: Part, wait: Wait) -> Result<Vec<Part>> {
        match self.root.send(&own.message(), own.fd.as_ref().map(AsFd::as_fd), wait.deadline) {
            // A root that has closed may have left its reason.
            Ok(()) | Err(Broken::Peer) => {}
            Err(broken) => return Err(self.blame(broken, wait)),
        }
        let mut next = self.outcome(wait)?;
        let deadline = wait.deadline.max(Instant::now()) + GRACE;
        let mut parts = Vec::new();
        while let (Message::Part { bytes, .. }, fd) = next {
            parts.push(Part { bytes, fd });
            if parts.len() + 1 >= self.here.len() {
                parts.insert(self.rank - self.here.start, own);
                return Ok(parts);
            }
            next = self.root.receive(deadline).map_err(|broken| self.blame(broken, wait))?;
        }
        Err(self.blame(Broken::Peer, wait))
    }

    /// The first message of the root's answer, unless that is a fault.
    fn outcome(&mut self, wait: Wait) -> Result<Delivery> {
        let mut answer = self.root.receive(wait.deadline);
        if let Err(Broken::Late) = answer {
            // If this fails, so does the read, and with the better reason.
            let _ = self.root.send_now(&Message::Overdue { timeout: wait.timeout });
            answer = self.root.receive(Instant::now() + GRACE);
        }
        match answer.map_err(|broken| self.blame(broken, wait))? {
            (Message::Failed(fault), _) => Err(fault.into()),
            delivery => Ok(delivery),
        }
    }

    fn blame(&self, broken: Broken, wait: Wait) -> Error {
        match broken {
            Broken::Local(error) => error,
            Broken::Peer => Fault::Lost { rank: self.root_rank }.into(),
            Broken::Late => {
                let fault = Fault::Absent { ranks: vec![self.root_rank], timeout: wait.timeout };
                // A root that comes after all then blames itself, and not this rank for leaving.
                let _ = self.root.send_now(&Message::Failed(fault.clone()));
                fault.into()
            }
        }
    }
}
