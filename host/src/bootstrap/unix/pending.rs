//! The root's listening socket, and the connections that have not yet shown themselves to be ranks.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use super::handshake::Credentials;
use super::socket::{Broken, Connection, Listener};
use super::wire::Message;
use crate::Result;
use crate::bootstrap::hello::Hello;

/// Twice the most ranks. A rank that is pushed out all the same connects again.
pub(super) const MAX_PENDING: usize = 128;

pub(super) struct PendingConnections<'a> {
    listener: Listener,
    credentials: &'a Credentials,
    /// The oldest first.
    callers: VecDeque<Pending>,
}

struct Pending {
    connection: Connection,
    /// The challenge that it has yet to answer.
    challenge: Option<[u8; 32]>,
}

impl<'a> PendingConnections<'a> {
    pub fn new(listener: Listener, credentials: &'a Credentials) -> Self {
        Self { listener, credentials, callers: VecDeque::new() }
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.callers.iter().map(|caller| caller.connection.fd()).chain([self.listener.fd()])
    }

    /// Takes one step with each of [`sockets`](Self::sockets) that has news, and never waits. It
    /// gives the callers that have proved themselves and said hello.
    pub fn serve(&mut self, news: &[bool]) -> Result<Vec<(Hello, Connection)>> {
        let has_call = news[self.callers.len()];
        let mut arrivals = Vec::new();
        for (mut caller, &has_news) in std::mem::take(&mut self.callers).into_iter().zip(news) {
            match if has_news { caller.step(self.credentials) } else { Ok(None) } {
                Ok(Some(hello)) => arrivals.push((hello, caller.connection)),
                Ok(None) => self.callers.push_back(caller),
                Err(_) => {}
            }
        }
        if has_call {
            self.accept()?;
        }
        Ok(arrivals)
    }

    fn accept(&mut self) -> Result<()> {
        let connection = match self.listener.accept() {
            Ok(Some(connection)) => connection,
            Ok(None) => return Ok(()),
            // Strangers must not fail a join by using up the descriptors.
            Err(error) => return self.callers.pop_front().map(drop).ok_or(error),
        };
        match self.credentials.challenge(&connection) {
            Ok(nonce) => self.callers.push_back(Pending { connection, challenge: Some(nonce) }),
            Err(Broken::Local(error)) => return Err(error),
            Err(Broken::Peer | Broken::Late) => {}
        }
        if self.callers.len() > MAX_PENDING {
            self.callers.pop_front();
        }
        Ok(())
    }
}

impl Pending {
    fn step(&mut self, credentials: &Credentials) -> Result<Option<Hello>, Broken> {
        let Some((message, _)) = self.connection.try_receive()? else { return Ok(None) };
        match (self.challenge.take(), message) {
            (Some(nonce), answer) => {
                credentials.verify(&self.connection, &nonce, &answer).map(|()| None)
            }
            (None, Message::Hello(hello)) => Ok(Some(hello)),
            (None, _) => Err(Broken::Peer),
        }
    }
}
