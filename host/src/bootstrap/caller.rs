//! The bootstraps over a channel of the caller's: an all-gather, or only a barrier.

use std::cell::RefCell;
use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::agree::{agree, damaged};
use super::machine::{gpu_for_nccl, machine};
use super::{Bootstrap, Hello, Id, MAX_PART_BYTES, Part};
use crate::{Error, Result, lock};

/// Each rank gives it exactly [`MAX_PART_BYTES`]. The caller's own deadline holds, not ours.
pub(crate) struct CallerAllGather<F> {
    all_gather: RefCell<F>,
    world: usize,
}

/// It carries no data, so an all-gather gives each rank its own part alone.
pub(crate) struct CallerBarrier<F>(pub Mutex<F>);

/// Where the ranks of a group are, as one of them sees it.
pub(crate) struct Machines {
    /// The ranks of its own machine, rising.
    pub here: Vec<usize>,
    /// By which those join.
    pub id: Id,
    /// Whether every machine has equally many consecutive ranks.
    pub are_even: bool,
    /// Whether NCCL would find two ranks on one GPU, which it refuses within a communicator.
    pub share_a_gpu: bool,
}

/// What a rank gives to the first all-gather.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Introduction {
    /// First, so that another release can read its version.
    hello: Hello,
    machine: [u8; 16],
    gpu: [u8; 32],
    /// The first rank of each machine has the one by which that machine's ranks join.
    id: Vec<u8>,
}

impl<F: FnMut(&[u8]) -> Result<Vec<u8>>> CallerAllGather<F> {
    pub fn new(all_gather: F, world: usize) -> Self {
        Self { all_gather: RefCell::new(all_gather), world }
    }

    /// Compares all ranks' hellos, and finds out where they are.
    pub fn find_machines(&self, hello: Result<Hello>, gpu_uuid: [u8; 16]) -> Result<Machines> {
        let rank = hello.as_ref().map_or(0, |hello| hello.rank);
        let own = hello.and_then(|hello| {
            let (machine, id) = (machine()?, Id::new()?.to_bytes().into());
            let own = Introduction { hello, machine, gpu: gpu_for_nccl(&machine, &gpu_uuid), id };
            Ok(postcard::to_stdvec(&own).expect("it is plain data"))
        });
        let all = agree(self, own.map_err(Into::into), Duration::MAX)?;
        let read = |(peer, bytes): (usize, &Vec<u8>)| {
            Introduction::read(bytes).ok_or_else(|| damaged(peer))
        };
        let all = all.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
        compare(&all)?;
        let here =
            Vec::from_iter((0..all.len()).filter(|&peer| all[peer].machine == all[rank].machine));
        let id = Id::from_bytes(all[here[0]].id[..].try_into().map_err(|_| damaged(here[0]))?);
        let (mut machines, mut gpus) = (HashSet::new(), HashSet::new());
        let are_even = (all.chunk_by(|a, b| a.machine == b.machine))
            .all(|ranks| ranks.len() == here.len() && machines.insert(ranks[0].machine));
        Ok(Machines {
            here,
            id,
            are_even,
            share_a_gpu: !all.iter().all(|each| gpus.insert(each.gpu)),
        })
    }
}

impl<F: FnMut(&[u8]) -> Result<Vec<u8>>> Bootstrap for CallerAllGather<F> {
    fn first_rank(&self) -> usize {
        0
    }

    fn all_gather(&self, own: &[u8], _: Option<BorrowedFd<'_>>, _: Duration) -> Result<Vec<Part>> {
        let mut message = own.to_vec();
        message.resize(MAX_PART_BYTES, 0);
        let (all, world) = (self.all_gather.borrow_mut()(&message)?, self.world);
        if all.len() != world * MAX_PART_BYTES {
            let bytes = all.len();
            let cause = format!(
                "it gave {bytes} bytes, and not {MAX_PART_BYTES} for each of {world} ranks"
            );
            return Err(Error::AllGather { cause });
        }
        Ok(all.chunks(MAX_PART_BYTES).map(Part::of).collect())
    }
}

impl<F: FnMut() -> Result<()>> Bootstrap for CallerBarrier<F> {
    fn first_rank(&self) -> usize {
        0
    }

    fn all_gather(&self, own: &[u8], _: Option<BorrowedFd<'_>>, _: Duration) -> Result<Vec<Part>> {
        Ok(vec![Part::of(own)])
    }

    fn barrier(&self, _: &[usize], _: Duration) -> Result<()> {
        lock(&self.0)()
    }
}

impl Introduction {
    fn read(bytes: &[u8]) -> Option<Self> {
        match Hello::of_another_version(bytes) {
            Some(hello) => Some(Self { hello, machine: [0; 16], gpu: [0; 32], id: Vec::new() }),
            None => postcard::from_bytes(bytes).ok(),
        }
    }
}

/// Every rank has the same introductions, and so finds the same fault.
fn compare(all: &[Introduction]) -> Result<()> {
    if let Some(fault) = all.iter().find_map(|other| all[0].hello.objection(&other.hello)) {
        return Err(fault.into());
    }
    let ranks = || all.iter().map(|each| each.hello.rank);
    match ranks().enumerate().find(|(place, rank)| place != rank) {
        Some((_, rank)) if ranks().filter(|&other| other == rank).count() > 1 => {
            Err(Error::DuplicateRank { rank })
        }
        Some((place, rank)) => {
            Err(Error::AllGather { cause: format!("it put rank {rank} in place {place}") })
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn introduction(rank: usize, settings: Vec<(String, String)>, byte: u8) -> Introduction {
        let hello = Hello::new(rank, 1 << 15, 0..1 << 15, settings);
        Introduction { hello, machine: [byte; 16], gpu: [byte; 32], id: vec![!byte; 128] }
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn an_introduction_survives_its_padding_and_no_cut(
            settings in vec(("[a-z ]{1,12}", "[ -~]{0,20}"), 1..8),
            rank in 0..1usize << 15,
            byte: u8,
            cut: prop::sample::Index,
        ) {
            let sent = introduction(rank, settings, byte);
            let bytes = postcard::to_stdvec(&sent).unwrap();
            prop_assert_eq!(Introduction::read(&[&bytes[..], &[0; 40]].concat()), Some(sent));
            prop_assert!(Introduction::read(&bytes[..cut.index(bytes.len())]).is_none());
        }

        #[test]
        fn a_peers_settings_are_shown_as_plain_text(name in "(?s).{0,9}", value in "(?s).{0,9}") {
            let all = [introduction(0, Vec::new(), 0), introduction(1, vec![(name, value)], 0)];
            prop_assert!(!compare(&all).unwrap_err().to_string().contains(char::is_control));
        }
    }
}
