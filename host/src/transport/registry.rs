//! Buffers that a rank's peers use directly, and how long they must live for that.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Pod;
use rankfold_kernels::Global;

use super::Workspace;
use crate::backend::Imported;
use crate::bootstrap::{Bootstrap, agree, agree_with_fd};
use crate::runtime::{Allocation, Region};
use crate::{Buffer, Error, Link, Queue, Result, lock};

/// The most buffers that a rank gives up at once. Its peers are told of them in one message.
const MAX_RELEASED: usize = 64;

/// One rank's registered buffers.
///
/// A call that succeeds has seen every peer's done flag. One that gives up leaves its buffers'
/// addresses with peers that may come late, so until a reset nothing here may be freed.
pub(super) struct Registry {
    /// Marks the buffers.
    number: u64,
    /// Whether the ranks have joined, so that each must map the others' buffers itself.
    is_exported: bool,
    held: Mutex<Held>,
}

/// A *round* is a call of `registered_zeros`, counted from 0.
#[derive(Default)]
struct Held {
    rounds: u64,
    /// By round.
    own: BTreeMap<u64, Arc<Allocation>>,
    /// By round and rank.
    imported: BTreeMap<(u64, usize), Box<dyn Imported>>,
}

impl Registry {
    pub fn new(is_exported: bool) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { number: NEXT.fetch_add(1, Relaxed), is_exported, held: Mutex::default() }
    }
}

impl Workspace {
    /// A registered buffer of `rank`, or an ordinary one if the peers cannot map its memory. Ranks that
    /// have joined make this call together, and wait for the `peers` up to that timeout.
    pub fn registered_zeros<T: Pod>(
        &self,
        queue: &Queue,
        len: usize,
        rank: usize,
        peers: (&dyn Bootstrap, Duration),
    ) -> Result<Buffer<T>> {
        let Some(Registry { number, is_exported, held }) = &self.registry else {
            return queue.zeros(len);
        };
        let mut held = lock(held);
        let round = held.rounds;
        held.rounds += 1;
        let buffer = if *is_exported {
            let bytes = Allocation::exported_bytes::<T>(queue, len);
            let (own, addresses) =
                self.map_on_all_ranks(&mut held, queue, bytes, (round, rank), peers)?;
            let buffer = Buffer::exported(queue, len, *number, own, &addresses);
            let outcome = buffer.as_ref().map(drop).map_err(|error| error.clone().into());
            agree(peers.0, outcome, peers.1)
                .inspect_err(|_| held.imported.retain(|key, _| key.0 != round))?;
            buffer?
        } else {
            self.unused(&held, usize::MAX).iter().for_each(|round| _ = held.own.remove(round));
            Buffer::zeros(queue, len, Some(*number))?
        };
        held.own.insert(round, Arc::clone(&buffer.allocation));
        Ok(buffer)
    }

    #[inline]
    pub fn has_registered(&self, region: Region<'_>) -> bool {
        self.registry.as_ref().is_some_and(|registry| region.registry() == Some(registry.number))
    }

    /// See [`Allocation::peer_offsets`]. It is 0 for what is not registered here.
    pub fn peer_offsets(&self, region: Region<'_>) -> Global<u64> {
        if self.has_registered(region) { region.peer_offsets() } else { Global::new(0) }
    }

    /// Exports `bytes`, imports what each peer does, and lets go of what any rank has given up. It gives
    /// this rank's own memory, with the address that it has on each rank. All fail if one does.
    fn map_on_all_ranks(
        &self,
        held: &mut Held,
        queue: &Queue,
        bytes: Result<usize>,
        (round, rank): (u64, usize),
        (bootstrap, timeout): (&dyn Bootstrap, Duration),
    ) -> Result<(Box<dyn Imported>, Vec<u64>)> {
        let own = queue.synchronize().and_then(|()| {
            let bytes = bytes?;
            Ok((bytes, queue.stream().export(Link::Peer, bytes)?.0))
        });
        let outcome = own.as_ref().map(|&(bytes, _)| (bytes, self.unused(held, MAX_RELEASED)));
        let outcome = outcome.map_err(|error| error.clone().into());
        let (all, files) = agree_with_fd(
            bootstrap,
            outcome,
            own.as_ref().ok().map(|(_, file)| file.as_fd()),
            timeout,
        )?;
        for (owner, (_, released)) in all.iter().enumerate() {
            released.iter().for_each(|&round| _ = held.imported.remove(&(round, owner)));
        }
        held.own.retain(|round, _| !all[rank].1.contains(round));

        let import = |(owner, &(bytes, _)): (usize, &(usize, _))| {
            let file = files
                .get(owner)
                .ok_or_else(|| Error::invalid("the descriptors' number", files.len(), all.len()))?;
            queue.stream().import(Link::Peer, file.as_fd(), bytes)
        };
        let mappings = all.iter().enumerate().map(import).collect::<Result<Vec<_>>>();
        let addresses =
            mappings.as_ref().map(|all| Vec::from_iter(all.iter().map(|each| each.address())));
        let addresses = agree(bootstrap, addresses.map_err(|error| error.clone().into()), timeout)?;
        held.imported.extend((0..).map(|owner| (round, owner)).zip(mappings?));
        let own = held.imported.remove(&(round, rank)).expect("every rank's was imported");
        let addresses = Vec::from_iter(addresses.iter().map(|of_peer| of_peer[rank]));
        Ok((own, addresses))
    }

    /// The rounds of up to `most` of this rank's buffers that neither it nor a peer will use again.
    fn unused(&self, held: &Held, most: usize) -> Vec<u64> {
        // A buffer that nobody holds gets no new calls, so this order of checks leaves no gap.
        let unheld = held.own.iter().filter(|(_, allocation)| Arc::strong_count(allocation) == 1);
        let rounds = Vec::from_iter(unheld.map(|(&round, _)| round).take(most));
        let may_be_in_use =
            !rounds.is_empty() && (!self.activity.is_idle() || self.status.has_failed());
        if may_be_in_use { Vec::new() } else { rounds }
    }
}
