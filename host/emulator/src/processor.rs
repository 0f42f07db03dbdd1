//! What each instruction does, on the coroutine of the thread that issues it.

use std::cell::{RefCell, RefMut};

use corosensei::Yielder;
use rankfold_kernels::emulated::{ALL_LANES, Position, Processor, Site, Strength};
use rankfold_kernels::{Pack, warp};

use crate::fault::{FaultKind, Violation};
use crate::mbarrier::Mbarrier;
use crate::memory::{self, POISON, Sharing};
use crate::polls::{Bytes, Polls};
use crate::queue::QueueId;
use crate::state::State;
use crate::threads::{BlockId, Rendezvous, ThreadId, ThreadRecord, Wait};
use crate::transit::{Origin, Pace, Parcel, split};

/// How long a thread sleeps that spins on the clock without saying until when.
const NAP_NS: u64 = 100_000;

/// Marks the address under which a place in shared memory is watched.
const SHARED_TAG: u64 = 1 << 63;

/// One emulated thread. No borrow of `state` is held while it is suspended.
pub(crate) struct Core<'a> {
    pub state: &'a RefCell<State>,
    pub yielder: &'a Yielder<(), ()>,
    pub id: ThreadId,
    pub block: BlockId,
    pub queue: QueueId,
    pub gpu: usize,
    pub position: Position,
    pub polls: RefCell<Polls>,
    pub copies: RefCell<Copies>,
}

/// Asynchronous copies that have not been waited for: where to, what, and from which line.
#[derive(Default)]
pub(crate) struct Copies {
    groups: Vec<Vec<(u32, Pack, Site)>>,
    ungrouped: Vec<(u32, Pack, Site)>,
}

impl Processor for Core<'_> {
    fn position(&self) -> Position {
        self.position
    }

    fn load(&self, address: u64, len: usize, strength: Strength, site: Site) -> Pack {
        let home = self.access(address, len, site);
        if self.is_on_peer(home) && self.state().config.loses_peer_loads {
            return Pack([u32::MAX; 4]);
        }
        let is_poll = is_atomic(strength);
        let stale = self.take_stale(address).filter(|_| !is_poll);
        let seen = self.read(address, len, stale);
        if strength == Strength::Ordered {
            self.acquire();
        }
        self.note_read(address, len, seen, is_poll, site);
        to_pack(seen)
    }

    fn store(&self, address: u64, len: usize, strength: Strength, value: Pack, site: Site) {
        let home = self.access(address, len, site);
        self.write(home, address, &to_bytes(value)[..len], strength);
    }

    fn store_multicast(&self, address: u64, value: Pack, site: Site) {
        self.maybe_yield();
        let targets = self.state().memory.multicast_targets(address);
        self.state().peer_bytes += Pack::BYTES;
        for target in self.or_stop(targets, site) {
            let home = self.state().memory.check(self.gpu, target, size_of::<Bytes>());
            self.write(self.or_stop(home, site), target, &to_bytes(value), Strength::Relaxed);
        }
    }

    fn update(&self, address: u64, change: &dyn Fn(u32) -> u32, site: Site) -> u32 {
        self.access(address, 4, site);
        self.take_stale(address);
        let mut state = self.state();
        state.deliver_line(self.block, split(address).0);
        let update = |word: &mut [u8]| {
            let old = u32::from_le_bytes((&*word).try_into().expect("four bytes"));
            let new = change(old);
            word.copy_from_slice(&new.to_le_bytes());
            (old, new)
        };
        let (old, new) = state.memory.access(address, 4, update).expect("the access was checked");
        if new == old {
            drop(state);
            self.note_read(address, 4, to_bytes(Pack([old, 0, 0, 0])), true, site);
        } else {
            state.wake_watchers(split(address).0);
            self.polls.borrow_mut().wrote();
        }
        old
    }

    fn load_shared(&self, offset: u32, len: usize, site: Site) -> Pack {
        self.maybe_yield();
        let mut bytes = Bytes::default();
        self.in_shared(self.block, offset, len, site, |place| bytes[..len].copy_from_slice(place));
        self.note_read(shared_address(self.block, offset), len, bytes, false, site);
        to_pack(bytes)
    }

    fn store_shared(&self, block: u32, offset: u32, len: usize, value: Pack, site: Site) {
        self.maybe_yield();
        let block = self.or_stop(self.block_of_cluster(block), site);
        self.write_shared(block, offset, &to_bytes(value)[..len], site);
    }

    fn increment_shared(&self, offset: u32, site: Site) {
        self.maybe_yield();
        let mut word = [0; 4];
        self.in_shared(self.block, offset, 4, site, |place| word.copy_from_slice(place));
        let word = u32::from_le_bytes(word).wrapping_add(1);
        self.write_shared(self.block, offset, &word.to_le_bytes(), site);
    }

    fn mbarrier_init(&self, mbarrier: u32, site: Site) {
        self.maybe_yield();
        self.write_shared(self.block, mbarrier, &Mbarrier::default().to_bytes(), site);
    }

    fn count(&self, block: u32, mbarrier: u32, bytes: i32, site: Site) {
        self.maybe_fall_behind();
        let block = self.or_stop(self.block_of_cluster(block), site);
        let old = self.read_mbarrier(block, mbarrier, site);
        let new = self.or_stop(old.count(bytes), site);
        let store = |place: &mut [u8]| place.copy_from_slice(&new.to_bytes());
        self.in_shared(block, mbarrier, Mbarrier::BYTES, site, store);
        if new.is_odd != old.is_odd {
            self.state().wake_watchers(split(shared_address(block, mbarrier)).0);
        }
    }

    fn mbarrier_wait(&self, mbarrier: u32, is_odd: bool, site: Site) {
        self.maybe_yield();
        while self.read_mbarrier(self.block, mbarrier, site).is_odd == is_odd {
            let line = split(shared_address(self.block, mbarrier)).0;
            self.state().watchers.entry(line).or_default().push(self.id);
            self.wait(Wait::Poll { until_ns: u64::MAX }, site);
        }
        self.maybe_fall_behind();
    }

    /// The source is read now, and the target holds poison until the wait.
    fn copy_async(&self, offset: u32, address: u64, site: Site) {
        let value = self.load(address, size_of::<Bytes>(), Strength::Weak, site);
        self.write_shared(self.block, offset, &[POISON; size_of::<Bytes>()], site);
        self.copies.borrow_mut().ungrouped.push((offset, value, site));
    }

    fn end_copy_group(&self) {
        let Copies { groups, ungrouped } = &mut *self.copies.borrow_mut();
        groups.push(std::mem::take(ungrouped));
    }

    fn wait_for_groups(&self, newest: u32) {
        let groups = &mut self.copies.borrow_mut().groups;
        let older = groups.len().saturating_sub(newest as usize);
        for (offset, value, site) in groups.drain(..older).flatten() {
            self.write_shared(self.block, offset, &to_bytes(value), site);
        }
    }

    fn acquire(&self) {
        let state = &mut *self.state();
        state.threads[self.id].view = state.stale.now();
    }

    fn release(&self) {
        if self.state().lingers {
            let pace = self.state().lingering_pace(self.id);
            self.yield_at(pace);
        }
        self.maybe_yield();
        let mut state = self.state();
        let launch = state.blocks[self.block].launch;
        state.deliver_stragglers(self.queue, launch);
        for line in state.blocks[self.block].unfenced.take(self.warp()) {
            state.deliver_line(self.block, line);
        }
    }

    fn barrier(&self, site: Site) {
        self.state().threads[self.id].wait = Some((Wait::Barrier, site));
        let size = self.position.block_size;
        let all = self.join(&mut self.state().blocks[self.block].barrier, size, 0, site);
        self.stop_at_barrier(self.or_stop(all, site));
    }

    fn cluster_barrier(&self, site: Site) {
        let mut state = self.state();
        state.threads[self.id].wait = Some((Wait::ClusterBarrier, site));
        let cluster = state.blocks[self.block].cluster;
        let cluster = &mut state.clusters[cluster];
        let size = self.position.block_size * self.position.cluster_size;
        let all = self.join(&mut cluster.barrier, size, 0, site);
        cluster.has_met |= all.as_ref().is_ok_and(|all| !all.is_empty());
        drop(state);
        self.stop_at_barrier(self.or_stop(all, site));
    }

    fn shuffle(&self, lanes: u32, value: u32, source: u32, site: Site) -> u32 {
        let mut state = self.state();
        state.threads[self.id].wait = Some((Wait::Shuffle, site));
        state.threads[self.id].shuffle = source;
        let key = (self.position.index / warp::SIZE, lanes);
        let rendezvous = state.blocks[self.block].shuffles.entry(key).or_default();
        let all = if lanes >> (self.position.index % warp::SIZE) & 1 == 1 {
            self.join(rendezvous, lanes.count_ones(), value, site)
        } else {
            Err(Violation(FaultKind::Divergence, format!("its lane is not in mask {lanes:#x}")))
        };
        drop(state);
        self.hand_round(self.or_stop(all, site));
        self.yielder.suspend(());
        self.state().threads[self.id].shuffle
    }

    fn clock_ns(&self, site: Site) -> u64 {
        if self.polls.borrow_mut().read_clock() {
            self.stop_spinning(site);
        }
        self.state().clock_ns
    }

    fn idle(&self, until_ns: u64, site: Site) {
        let polls = self.polls.borrow_mut().take().filter(|polls| {
            polls.iter().all(|(&(address, len), seen)| self.read(address, len, None) == *seen)
        });
        match polls {
            Some(polls) if self.state().clock_ns < until_ns => {
                for (address, _) in polls.into_keys() {
                    self.state().watchers.entry(split(address).0).or_default().push(self.id);
                }
                self.wait(Wait::Poll { until_ns }, site);
            }
            _ => self.yield_now(),
        }
    }

    fn wait_for_previous_launch(&self, site: Site) {
        let mut state = self.state();
        let launch = state.blocks[self.block].launch;
        let queue = &mut state.queues[self.queue];
        let must_wait = queue.running[0].number != launch;
        if must_wait {
            queue.launch(launch).waiting.push(self.id);
        }
        drop(state);
        if must_wait {
            self.wait(Wait::PreviousLaunch, site);
        }
        self.acquire();
    }

    fn admit_next_launch(&self) {
        self.state().admit_next_launch(self.block);
    }
}

impl Core<'_> {
    fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    fn warp(&self) -> usize {
        (self.position.index / warp::SIZE) as usize
    }

    fn is_on_peer(&self, home: memory::Home) -> bool {
        home.gpu != self.gpu && home.sharing != Sharing::Host
    }

    /// Lets other threads in, then checks and counts a global access.
    fn access(&self, address: u64, len: usize, site: Site) -> memory::Home {
        self.maybe_yield();
        let home = self.state().memory.check(self.gpu, address, len);
        let home = self.or_stop(home, site);
        if home.queue != self.queue {
            self.state().peer_bytes += len as u64;
        } else if home.sharing == Sharing::Host {
            self.state().deliver_straggler(self.queue, split(address).0);
        }
        home
    }

    /// The old bytes that an ordinary load would find. Once a line is looked at, it has none.
    fn take_stale(&self, address: u64) -> Option<Parcel> {
        let state = &mut *self.state();
        state.stale.take(split(address).0, self.queue, state.threads[self.id].view)
    }

    /// What this thread sees at an address that has passed the checks.
    fn read(&self, address: u64, len: usize, stale: Option<Parcel>) -> Bytes {
        let mut state = self.state();
        let mut bytes = Bytes::default();
        if address & SHARED_TAG != 0 {
            let offset = address as u32 as usize;
            bytes[..len].copy_from_slice(&state.blocks[self.block].shared[offset..][..len]);
        } else {
            // What has been freed since reads as zero.
            let _ =
                state.memory.access(address, len, |memory| bytes[..len].copy_from_slice(memory));
        }
        if let Some(old) = stale {
            old.overlay(split(address).1, &mut bytes[..len]);
        }
        if state.blocks[self.block].lines_in_transit > 0 {
            state.transit.overlay(self.block, address, &mut bytes[..len]);
        }
        bytes
    }

    fn note_read(&self, address: u64, len: usize, seen: Bytes, is_poll: bool, site: Site) {
        if self.polls.borrow_mut().read(address, len, seen, is_poll) {
            self.stop_spinning(site);
        }
    }

    /// Puts a thread to sleep that never said it was idle.
    fn stop_spinning(&self, site: Site) {
        let has_deadline = self.polls.borrow().reads_clock;
        let until_ns = if has_deadline { self.state().clock_ns + NAP_NS } else { u64::MAX };
        self.idle(until_ns, site);
    }

    /// Stores to an address that has passed the checks.
    fn write(&self, home: memory::Home, address: u64, bytes: &[u8], strength: Strength) {
        self.polls.borrow_mut().wrote();
        let mut state = self.state();
        let pace =
            if home.queue == self.queue { state.lingering_pace(self.id) } else { Pace::Usual };
        if home.sharing == Sharing::Private && home.queue == self.queue {
            let store = |place: &mut [u8]| place.copy_from_slice(bytes);
            state.memory.access(address, bytes.len(), store).expect("the access was checked");
        } else if self.is_on_peer(home) && state.config.loses_peer_stores {
            return;
        } else {
            let origin = Origin { queue: self.queue, is_atomic: is_atomic(strength) };
            let is_new = state.transit.send(self.block, origin, address, bytes, pace);
            let block = &mut state.blocks[self.block];
            block.unfenced.add(self.warp(), split(address).0);
            block.lines_in_transit += u32::from(is_new);
        }
        state.wake_watchers(split(address).0);
    }

    /// The block at `index` in this thread's cluster, if its shared memory is sure to exist.
    fn block_of_cluster(&self, index: u32) -> Result<BlockId, Violation> {
        let state = self.state();
        let cluster = &state.clusters[state.blocks[self.block].cluster];
        let (kind, why) = match cluster.blocks.get(index as usize) {
            Some(&Some(block)) if block == self.block || cluster.has_met => return Ok(block),
            Some(Some(_)) => (FaultKind::UseAfterFree, "may not have started"),
            Some(None) => (FaultKind::UseAfterFree, "has ended"),
            None => (FaultKind::OutOfBounds, "does not exist"),
        };
        Err(Violation(kind, format!("block {index} of the cluster {why}")))
    }

    fn write_shared(&self, block: BlockId, offset: u32, bytes: &[u8], site: Site) {
        self.in_shared(block, offset, bytes.len(), site, |place| place.copy_from_slice(bytes));
        self.state().wake_watchers(split(shared_address(block, offset)).0);
        self.polls.borrow_mut().wrote();
    }

    fn read_mbarrier(&self, block: BlockId, offset: u32, site: Site) -> Mbarrier {
        let mut bytes = [0; Mbarrier::BYTES];
        self.in_shared(block, offset, bytes.len(), site, |place| bytes.copy_from_slice(place));
        self.or_stop(Mbarrier::from_bytes(bytes), site)
    }

    fn in_shared(
        &self,
        block: BlockId,
        offset: u32,
        len: usize,
        site: Site,
        action: impl FnOnce(&mut [u8]),
    ) {
        let done = memory::aligned(offset.into(), len).and_then(|()| {
            memory::within(&mut self.state().blocks[block].shared, offset.into(), len).map(action)
        });
        self.or_stop(done, site);
    }

    /// Returns everyone at the rendezvous if this thread completes it, and nobody otherwise.
    fn join(
        &self,
        rendezvous: &mut Rendezvous,
        expected: u32,
        value: u32,
        site: Site,
    ) -> Result<Vec<(ThreadId, u32)>, Violation> {
        let others = *rendezvous.site.get_or_insert(site);
        if others != site {
            return Err(Violation(FaultKind::Divergence, format!("others wait at {others}")));
        }
        rendezvous.arrived.push((self.id, value));
        let is_complete = rendezvous.arrived.len() == expected as usize;
        Ok(if is_complete { std::mem::take(rendezvous).arrived } else { Vec::new() })
    }

    /// Suspends at a barrier, after letting go all who are at it if it is complete.
    fn stop_at_barrier(&self, all: Vec<(ThreadId, u32)>) {
        let mut state = self.state();
        for &(id, _) in &all {
            let ThreadRecord { block, index, .. } = state.threads[id];
            if index == 0 {
                state.blocks[block].unfenced.pass_barrier();
            }
        }
        state.dismiss(&all);
        drop(state);
        self.yielder.suspend(());
    }

    /// Gives each lane of a complete shuffle its result.
    fn hand_round(&self, lanes: Vec<(ThreadId, u32)>) {
        let mut state = self.state();
        let mut values = [u32::from_le_bytes([POISON; 4]); ALL_LANES as usize + 1];
        values[ALL_LANES as usize] = lanes.iter().fold(0, |all, &(_, value)| all | value);
        for &(id, value) in &lanes {
            values[(state.threads[id].index % warp::SIZE) as usize] = value;
        }
        for &(id, _) in &lanes {
            state.threads[id].shuffle = values[state.threads[id].shuffle as usize];
        }
        state.dismiss(&lanes);
    }

    fn maybe_yield(&self) {
        if self.state().rng.u8(..4) == 0 {
            self.yield_now();
        }
    }

    /// Now and then, lets all other threads run as far as they can.
    fn maybe_fall_behind(&self) {
        if self.state().rng.u8(..64) == 0 {
            self.yield_at(Pace::Last);
        }
    }

    fn yield_at(&self, pace: Pace) {
        self.state().runnable[pace as usize].push(self.id);
        self.yielder.suspend(());
    }

    fn yield_now(&self) {
        self.state().make_runnable(self.id);
        self.yielder.suspend(());
    }

    fn wait(&self, wait: Wait, site: Site) {
        self.state().threads[self.id].wait = Some((wait, site));
        self.yielder.suspend(());
    }

    /// Reports a violation and never returns from it: the scheduler stops at a fault.
    fn or_stop<T>(&self, result: Result<T, Violation>, site: Site) -> T {
        result.unwrap_or_else(|violation| {
            self.state().fail_at(self.id, site, violation);
            loop {
                self.yielder.suspend(());
            }
        })
    }
}

fn is_atomic(strength: Strength) -> bool {
    matches!(strength, Strength::Relaxed | Strength::Ordered)
}

fn shared_address(block: BlockId, offset: u32) -> u64 {
    SHARED_TAG | (block as u64) << 32 | u64::from(offset)
}

fn to_bytes(Pack(words): Pack) -> Bytes {
    words.map(u32::to_le_bytes).as_flattened().try_into().expect("four words")
}

fn to_pack(bytes: Bytes) -> Pack {
    Pack(std::array::from_fn(|i| u32::from_le_bytes(bytes.as_chunks().0[i])))
}
