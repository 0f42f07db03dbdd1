//! Making emulated GPUs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rankfold_emulator::{Config, Machine};

use crate::backend::emulated::EmulatedGpu;
use crate::backend::emulated_multicast::Switch;
use crate::backend::{Info, Resources};
use crate::{Buffer, Device, Error, Result, Schedule};
use rankfold_kernels::warp;

/// A machine whose GPUs run the kernels' own source on the CPU, behind the same API.
///
/// It is for tests: slow, but it checks every access, delivers stores between ranks late and word
/// by word, and repeats a run from its seed. A wrong kernel gives [`Error::Emulator`] at the next
/// wait.
///
/// It does not show every fault of ordering: a load never takes effect after a later store, a store
/// to the queue's own [`Buffer`] takes effect at once, and the end of a launch acts as a fence.
///
/// ```
/// use rankfold::{Communicator, Emulator, Schedule};
///
/// let emulator = Emulator::builder().gpus(4).seed(7).schedule(Schedule::Starve(2)).build();
/// let ranks = Communicator::for_devices(emulator.devices())?;
/// assert_eq!(ranks.len(), 4);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Emulator {
    machine: Arc<Machine>,
    devices: Vec<Device>,
}

impl Emulator {
    /// Starts from one GPU, seed 0 and a random schedule.
    pub fn builder() -> EmulatorBuilder {
        EmulatorBuilder {
            config: Config::default(),
            resident_threads: None,
            has_peer_access: true,
            has_clusters: true,
            is_pcie: false,
            blocks_to_cover: None,
            multicast_failure: None,
        }
    }

    /// Its GPUs.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Maps `buffers` on all GPUs as the workspaces of a [`Mapping`](crate::Mapping), and returns a
    /// multicast address for them. A store to it counts once in [`peer_bytes`](Self::peer_bytes).
    pub fn map_multicast(&self, buffers: &[Buffer<u8>]) -> Result<u64> {
        if buffers
            .iter()
            .any(|buffer| buffer.is_empty() || !self.devices.contains(buffer.queue().device()))
        {
            return Err(Error::invalid("buffers", "empty or foreign", "memory of this emulator"));
        }
        Ok(self.machine.map_multicast(buffers.iter().map(Buffer::address).collect()))
    }

    /// The bytes that have crossed between ranks so far: all that kernels have loaded from or
    /// stored to the memory of another queue.
    pub fn peer_bytes(&self) -> u64 {
        self.machine.peer_bytes()
    }

    /// Each kernel that was enqueued since the last such call, with its largest grid.
    #[doc(hidden)]
    pub fn take_grids(&self) -> Vec<(&'static str, u32)> {
        self.machine.take_grids()
    }
}

/// The settings of an [`Emulator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EmulatorBuilder {
    config: Config,
    resident_threads: Option<u32>,
    has_peer_access: bool,
    has_clusters: bool,
    is_pcie: bool,
    blocks_to_cover: Option<u32>,
    multicast_failure: Option<(usize, &'static str)>,
}

impl EmulatorBuilder {
    /// The seed of every choice that the scheduler makes.
    pub fn seed(mut self, seed: u64) -> Self {
        self.config.seed = seed;
        self
    }

    /// How those choices lean.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.config.schedule = schedule;
        self
    }

    /// The number of GPUs.
    pub fn gpus(mut self, gpus: usize) -> Self {
        self.config.gpus = gpus;
        self
    }

    /// The threads that each GPU holds at once; 4096 unless set, and fewer with over four GPUs. One
    /// process has room for about 32,000 in all.
    pub fn resident_threads(mut self, threads: u32) -> Self {
        self.resident_threads = Some(threads);
        self
    }

    /// The memory of each GPU; 16 GiB unless set, and 64 GiB at most.
    pub fn memory_bytes(mut self, bytes: u64) -> Self {
        self.config.memory_bytes = bytes;
        self
    }

    /// Whether the GPUs can map each other's memory; they can unless set.
    pub fn peer_access(mut self, allowed: bool) -> Self {
        self.has_peer_access = allowed;
        self
    }

    /// Whether the GPUs say that they reach each other over PCIe, and not NVLink.
    pub fn pcie(mut self, is_pcie: bool) -> Self {
        self.is_pcie = is_pcie;
        self
    }

    /// The blocks that a GPU says can touch all of its multiprocessors; one for each warp unless set.
    #[doc(hidden)]
    pub fn blocks_to_cover(mut self, blocks: u32) -> Self {
        self.blocks_to_cover = Some(blocks);
        self
    }

    /// Makes a driver call of the multicast set-up fail on one GPU.
    #[doc(hidden)]
    pub fn fail_multicast(mut self, gpu: usize, call: &'static str) -> Self {
        self.multicast_failure = Some((gpu, call));
        self
    }

    /// The peers that a GPU is granted before more are refused, as happens without NVSwitch. Joined
    /// groups do not count.
    #[doc(hidden)]
    pub fn max_peers(mut self, peers: usize) -> Self {
        self.config.max_peers = peers;
        self
    }

    /// Whether the GPUs have clusters and multicast, as sm_90 does and sm_80 does not; they do
    /// unless set.
    pub fn clusters(mut self, present: bool) -> Self {
        self.has_clusters = present;
        self
    }

    /// Whether stores from one GPU to another vanish, as on a misconfigured PCIe bus.
    pub fn lose_peer_stores(mut self, lose: bool) -> Self {
        self.config.loses_peer_stores = lose;
        self
    }

    /// Whether loads from another GPU give all ones, as on a PCIe bus that carries only stores.
    pub fn lose_peer_loads(mut self, lose: bool) -> Self {
        self.config.loses_peer_loads = lose;
        self
    }

    /// How long everything may stand still, with threads that poll with no deadline or blocks that
    /// find no room, before that is reported as a deadlock; 10 s unless set. Until then another
    /// host thread may still enqueue what is missing.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.config.patience = patience;
        self
    }

    /// Makes the machine.
    pub fn build(self) -> Emulator {
        let gpus = self.config.gpus;
        let by_default = (16_384 / gpus.next_power_of_two() as u32).clamp(256, 4096);
        let resident_threads = self.resident_threads.unwrap_or(by_default);
        let machine = Arc::new(Machine::new(Config { resident_threads, ..self.config }));
        let multiprocessors = resident_threads.div_ceil(2048).max(1);
        let device = |ordinal| {
            let info = Info {
                name: format!("emulated GPU {ordinal}"),
                machine: Arc::as_ptr(&machine).addr(),
                ordinal,
                uuid: bytemuck::cast([
                    Arc::as_ptr(&machine).addr() as u64,
                    u64::from(std::process::id()) << 32 | ordinal as u64,
                ]),
                partition: None,
                has_multicast: self.has_clusters && !self.is_pcie,
                // Only threads limit what is resident.
                resources: Resources {
                    multiprocessors,
                    blocks_to_cover: self.blocks_to_cover.unwrap_or(resident_threads / warp::SIZE),
                    blocks: 64,
                    shared_bytes: u32::MAX,
                    has_clusters: self.has_clusters,
                },
                hardware_queues: usize::MAX,
            };
            let failing_call =
                self.multicast_failure.filter(|(gpu, _)| *gpu == ordinal).map(|(_, call)| call);
            Device::over(Arc::new(EmulatedGpu {
                machine: Arc::clone(&machine),
                info,
                warps_each: resident_threads / multiprocessors / warp::SIZE,
                has_peer_access: self.has_peer_access,
                is_pcie: self.is_pcie,
                switch: Switch { machine: Arc::clone(&machine), failing_call },
            }))
        };
        Emulator { devices: (0..gpus).map(device).collect(), machine }
    }
}

impl fmt::Debug for Emulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emulator").field("devices", &self.devices).finish_non_exhaustive()
    }
}
