//! The memory that one rank contributes to its group.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rankfold_kernels::Global;
use rankfold_kernels::protocol::channel::MAX_CHANNELS;
use rankfold_kernels::protocol::device_comm::{CallInfo, DeviceComm, STATE_STRIDE_BYTES};
use rankfold_kernels::protocol::lamport::SENTINEL;
use rankfold_kernels::protocol::phase::INITIAL_STATE;

use super::layout::{CONTROL_BYTES, COUNTS_OFFSET, Layout, STATE_OFFSET};
use super::registry::Registry;
use crate::backend::{HostMemory, Imported, Multicast, Sharing};
use crate::bootstrap::Liveness;
use crate::runtime::{Activity, Allocation, Region, Status, Timeouts, WeakQueue};
use crate::{Link, Queue, Result, lock};

pub(crate) struct Workspace {
    memory: Memory,
    /// Of the part that peers store to.
    pub address: u64,
    pub layout: Layout,
    control: Allocation,
    pub status: Arc<Status>,
    pub activity: Arc<Activity>,
    /// Among ranks that have joined. They take this one for gone only once its kernels have ended.
    liveness: OnceLock<Liveness>,
    /// Other queues that watch the status.
    followers: Mutex<Vec<WeakQueue>>,
    /// Absent if the peers cannot map this rank's buffers.
    pub(super) registry: Option<Registry>,
}

/// Where a workspace is to lie.
pub(crate) enum Place {
    New(Link),
    /// At this address of the caller's.
    Mapped(u64),
    /// Among those of all ranks, which it keeps mapped.
    Imported(Link, Vec<Box<dyn Imported>>, Option<Box<dyn Multicast>>),
}

enum Memory {
    /// Without an allocation if the caller mapped it.
    Device {
        owned: Option<Allocation>,
    },
    Host(Box<dyn HostMemory>),
    Imported {
        link: Link,
        _multicast: Option<Box<dyn Multicast>>,
        _all: Vec<Box<dyn Imported>>,
    },
}

/// Where one rank finds the group's workspaces.
#[derive(Clone)]
pub(crate) struct Addresses {
    pub workspaces: Vec<u64>,
    /// 0 if there is none.
    pub multicast: u64,
}

impl Addresses {
    /// Without multicast.
    pub fn of(workspaces: impl Iterator<Item = u64>) -> Self {
        Self { workspaces: workspaces.collect(), multicast: 0 }
    }
}

impl Workspace {
    /// It is not usable until it is [reset](Self::reset). `rank` counts from the machine's first.
    pub fn new(
        queue: &Queue,
        rank: usize,
        first_rank: usize,
        layout: Layout,
        place: Place,
        timeouts: Timeouts,
    ) -> Result<Self> {
        let registry = match place {
            Place::New(Link::Peer) => Some(Registry::new(false)),
            Place::Imported(Link::Peer, _, None) => Some(Registry::new(true)),
            _ => None,
        };
        let (address, memory) = match place {
            Place::New(Link::Peer) => {
                let owned = Allocation::new(queue, layout.bytes() as u128, Sharing::Peers)?;
                (owned.address, Memory::Device { owned: Some(owned) })
            }
            Place::New(Link::Host) => {
                queue.device().retired().sweep();
                let pinned = queue.stream().host_memory(layout.bytes())?;
                (pinned.address(), Memory::Host(pinned))
            }
            Place::Mapped(address) => (address, Memory::Device { owned: None }),
            Place::Imported(link, all, multicast) => {
                (all[rank].address(), Memory::Imported { link, _multicast: multicast, _all: all })
            }
        };
        let control = Allocation::new(queue, CONTROL_BYTES as u128, Sharing::Private)?;
        let status = Arc::new(Status::new(queue.stream(), rank, first_rank, timeouts)?);
        queue.watch(&status)?;
        let activity = Activity::of_rank(queue)?;
        Ok(Self {
            memory,
            address,
            layout,
            control,
            status,
            activity,
            liveness: OnceLock::new(),
            followers: Mutex::default(),
            registry,
        })
    }

    /// Cuts this rank's waits short once a peer has left.
    pub fn watch_peers(&self, rank: usize, mut liveness: Liveness) -> Result<()> {
        let status = Arc::clone(&self.status);
        liveness.watch(rank, move |peer| status.lose(peer))?;
        self.status.set_peers_remain(liveness.peers_remain(rank));
        self.liveness.get_or_init(|| liveness);
        Ok(())
    }

    /// Makes another queue watch the status.
    pub fn report_to(&self, queue: &Queue) -> Result<()> {
        let mut followers = lock(&self.followers);
        followers.retain(|follower| follower.upgrade().is_some_and(|other| other != *queue));
        followers.push(queue.downgrade());
        queue.watch(&self.status)
    }

    /// Waits for this rank's calls, and for the optimizers' steps that will read its status.
    pub fn drain(&self) -> Result<()> {
        let followers: Vec<_> =
            lock(&self.followers).iter().filter_map(WeakQueue::upgrade).collect();
        self.activity.drain().and_then(|()| followers.iter().try_for_each(Queue::drain))
    }

    /// The one that the rank was made on.
    pub fn queue(&self) -> &Queue {
        &self.control.queue
    }

    /// Puts the workspace into its first state, and waits. Every rank's queue must be idle.
    pub fn reset(&self, addresses: &Addresses) -> Result<()> {
        self.activity.lock().progress = Default::default();
        let mut control = [0; CONTROL_BYTES];
        for (entry, address) in control.as_chunks_mut().0.iter_mut().zip(&addresses.workspaces) {
            *entry = address.to_le_bytes();
        }
        for line in control[STATE_OFFSET..COUNTS_OFFSET].chunks_mut(STATE_STRIDE_BYTES as usize) {
            line[..4].copy_from_slice(&INITIAL_STATE.to_le_bytes());
        }
        let (stream, _idle) = (self.queue().stream(), self.queue().hold_idle()?);
        // SAFETY: both ranges are live, and no kernel is using them.
        unsafe {
            // For a channel's flag, the sentinel is the number before the first step's.
            match &self.memory {
                Memory::Device { .. } | Memory::Imported { .. } => {
                    stream.fill(self.address, self.layout.bytes(), SENTINEL as u8)?
                }
                Memory::Host(pinned) => pinned.fill(self.layout.bytes(), SENTINEL as u8),
            }
            stream.write(self.control.address, &control)?;
        }
        self.status.clear();
        Ok(())
    }

    /// The numbers of the channels' next steps.
    pub fn step_counts(&self) -> Global<u32> {
        Global::new(self.control.address + COUNTS_OFFSET as u64)
    }

    /// The numbers of the channels' next peer barriers.
    pub fn barrier_counts(&self) -> Global<u32> {
        self.step_counts().at(MAX_CHANNELS.into())
    }

    /// The slots that each end of a FIFO has passed.
    pub fn fifo_counts(&self) -> Global<u32> {
        self.barrier_counts().at(MAX_CHANNELS.into())
    }

    /// The handle that this rank's kernels get.
    pub fn device_comm(&self, addresses: &Addresses, rank: usize, timeout: Duration) -> DeviceComm {
        let workspaces = &addresses.workspaces;
        DeviceComm {
            call: CallInfo {
                signature: Default::default(),
                outputs: [Region::empty(self.queue()).span(); 2],
                slots_packs: self.layout.signatures_packs,
                compares: 0,
                digest: 0,
            },
            data_blocks: 0,
            data_clusters: 0,
            flips_phase: 0,
            near: std::array::from_fn(|distance| {
                Global::new(workspaces[(rank + distance) % workspaces.len()])
            }),
            workspaces: Global::new(self.control.address),
            own: Global::new(self.address),
            multicast: Global::new(addresses.multicast),
            state: Global::new(self.control.address + STATE_OFFSET as u64),
            status: Global::new(self.status.address()),
            timeout_ns: timeout.as_nanos() as u64,
            buffer_packs: self.layout.buffer_packs,
            rank: rank as u32,
            world: workspaces.len() as u32,
            admit_early: 0,
            over_host: matches!(
                self.memory,
                Memory::Host(_) | Memory::Imported { link: Link::Host, .. }
            )
            .into(),
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.status.release();
        // Its first reset waited for the allocations, and a group lets go of it only when idle.
        self.control.is_unused = self.status.resets() > 0;
        if let Memory::Device { owned: Some(owned) } = &mut self.memory {
            owned.is_unused = self.control.is_unused;
        }
    }
}
