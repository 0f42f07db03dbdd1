//! The rank that hears from all the others, and tells them the outcome.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rankfold_kernels::protocol::device_comm::MAX_WORLD;

use super::Wait;
use super::pending::PendingConnections;
use super::socket::{self, Broken, Connection, GRACE};
use super::wire::Message;
use crate::Result;
use crate::bootstrap::Part;
use crate::bootstrap::fault::Fault;
use crate::bootstrap::hello::Hello;

/// How long a join that has failed stays open for the next rank. Ranks start seconds apart.
pub(super) const LINGER: Duration = Duration::from_secs(3);

/// A join that has failed ends at this many members, whoever is still to come.
const MAX_MEMBERS: usize = 2 * MAX_WORLD;

pub(super) struct Root {
    rank: usize,
    /// In rank order, once the group has formed.
    members: Vec<(usize, Connection)>,
}

impl Root {
    pub fn join(mut pending: PendingConnections<'_>, hello: &Hello, wait: Wait) -> Result<Self> {
        let mut root = Self { rank: hello.rank, members: Vec::new() };
        let outcome = root.admit(&mut pending, hello, wait);
        // A rank that is let go may join again at once, and must not find this root.
        drop(pending);
        if let Some(fault) = outcome? {
            return root.fail(fault);
        }
        root.members.sort_by_key(|&(rank, _)| rank);
        root.announce(&Message::Welcome);
        Ok(root)
    }

    pub fn all_gather(&mut self, own: Part, wait: Wait) -> Result<Vec<Part>> {
        let mut parts: Vec<_> = self.members.iter().map(|_| None).collect();
        if let Some(fault) = self.gather(&mut parts, wait)? {
            return self.fail(fault);
        }
        let mut parts: Vec<_> = parts.into_iter().flatten().collect();
        let own_index = self.members.partition_point(|&(rank, _)| rank < self.rank);
        parts.insert(own_index, own);

        let deadline = wait.deadline.max(Instant::now()) + GRACE;
        for (index, (_, member)) in self.members.iter().enumerate() {
            let theirs = index + usize::from(index >= own_index);
            let mut others = parts[..theirs].iter().chain(&parts[theirs + 1..]);
            let sent = others.try_for_each(|part| {
                member.send(&part.message(), part.fd.as_ref().map(AsFd::as_fd), deadline)
            });
            // Some members have their parts already, so the next exchange reports a lost one.
            if let Err(Broken::Local(error)) = sent {
                return Err(error);
            }
        }
        Ok(parts)
    }

    /// Takes members until all have come or time is up, and gives the first fault.
    fn admit(
        &mut self,
        pending: &mut PendingConnections<'_>,
        hello: &Hello,
        wait: Wait,
    ) -> Result<Option<Fault>> {
        let mut fault = hello.out_of_range();
        let mut seen = BTreeSet::from([hello.rank]);
        // Where ranks disagree on who is to come, all that any of them expects should hear of it.
        let mut expected: BTreeSet<_> = hello.here.clone().collect();
        let (mut last_change, mut overdue) = (Instant::now(), None);
        while !expected.is_subset(&seen) && self.members.len() < MAX_MEMBERS {
            let deadline = match fault {
                Some(_) => wait.deadline.min(last_change + LINGER),
                None => wait.deadline,
            };
            if overdue.is_some() || Instant::now() >= deadline {
                let ranks = expected.difference(&seen).copied().collect();
                let timeout = overdue.unwrap_or(wait.timeout);
                return Ok(fault.or(Some(Fault::Absent { ranks, timeout })));
            }
            let members = self.members.iter().map(|(_, member)| member.fd());
            let news = socket::readable(members.chain(pending.sockets()), deadline)?;
            let (member_news, pending_news) = news.split_at(self.members.len());

            for index in (0..member_news.len()).rev().filter(|&index| member_news[index]) {
                match self.members[index].1.try_receive() {
                    Ok(None) => {}
                    Ok(Some((Message::Overdue { timeout }, _))) => overdue = Some(timeout),
                    Err(Broken::Local(error)) => return Err(error),
                    _ => {
                        let (rank, _) = self.members.remove(index);
                        fault.get_or_insert(Fault::Lost { rank });
                    }
                }
            }
            for (other, member) in pending.serve(pending_news)? {
                let (rank, is_new) = (other.rank, seen.insert(other.rank));
                fault = (fault.or_else(|| hello.objection(&other)))
                    .or((!is_new).then_some(Fault::Duplicate { rank }));
                if member.send_now(&Message::Admitted { root: self.rank }).is_err() {
                    fault.get_or_insert(Fault::Lost { rank });
                }
                expected.extend(other.here);
                self.members.push((rank, member));
                last_change = Instant::now();
            }
        }
        Ok(fault)
    }

    /// Fills `parts`, one for each member, or gives the reason why not.
    fn gather(&mut self, parts: &mut [Option<Part>], wait: Wait) -> Result<Option<Fault>> {
        let mut overdue = None;
        while parts.iter().any(Option::is_none) {
            let is_last_look = overdue.is_some() || Instant::now() >= wait.deadline;
            let until = if is_last_look { Instant::now() } else { wait.deadline };
            let news = socket::readable(self.members.iter().map(|(_, m)| m.fd()), until)?;
            let mut lost = None;
            for index in (0..news.len()).filter(|&index| news[index]) {
                let (rank, member) = &mut self.members[index];
                match hear(member, &mut parts[index], &mut overdue) {
                    Ok(None) => {}
                    Ok(Some(fault)) => return Ok(Some(fault)),
                    Err(Broken::Local(error)) => return Err(error),
                    Err(_) => lost = lost.or(Some(Fault::Lost { rank: *rank })),
                }
            }
            if lost.is_some() {
                return Ok(lost);
            }
            if is_last_look && parts.iter().any(Option::is_none) {
                let absent = self.members.iter().zip(&*parts).filter(|(_, part)| part.is_none());
                let ranks = absent.map(|(&(rank, _), _)| rank).collect();
                return Ok(Some(Fault::Absent { ranks, timeout: overdue.unwrap_or(wait.timeout) }));
            }
        }
        Ok(None)
    }

    fn fail<T>(&self, fault: Fault) -> Result<T> {
        self.announce(&Message::Failed(fault.clone()));
        Err(fault.into())
    }

    fn announce(&self, message: &Message) {
        for (_, member) in &self.members {
            // A member that has gone is no reason to keep this from the others.
            let _ = member.send_now(message);
        }
    }
}

/// Reads all that a member has sent, so that a part from one that has since given up does not
/// count. It gives the fault with which the member gave up.
fn hear(
    member: &mut Connection,
    part: &mut Option<Part>,
    overdue: &mut Option<Duration>,
) -> Result<Option<Fault>, Broken> {
    // The most that a rank sends: a stale `Overdue`, then `Part`, `Overdue` and `Failed`.
    for _ in 0..4 {
        match (member.try_receive()?, &part) {
            (None, _) => break,
            (Some((Message::Part { bytes, .. }, fd)), None) => *part = Some(Part { bytes, fd }),
            (Some((Message::Overdue { timeout }, _)), Some(_)) => *overdue = Some(timeout),
            // It crossed the answer to the round before.
            (Some((Message::Overdue { .. }, _)), None) => {}
            (Some((Message::Failed(fault), _)), _) => return Ok(Some(fault)),
            _ => return Err(Broken::Peer),
        }
    }
    Ok(None)
}
