//! Running one test on the emulator and on the GPU.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rankfold::{Communicator, CommunicatorBuilder, Device, Emulator, Schedule};

/// Declares a function of a [`Backend`] as the tests `NAME::emulator` and, with `cuda`,
/// `NAME::gpu`.
#[macro_export]
macro_rules! on_both {
    ($($(#[$doc:meta])* fn $name:ident($backend:ident) $body:block)*) => {$(
        $(#[$doc])*
        fn $name($backend: $crate::backend::Backend) $body

        mod $name {
            #[test]
            fn emulator() {
                super::$name($crate::backend::Backend::EMULATOR);
            }

            #[cfg(feature = "cuda")]
            #[test]
            fn gpu() {
                let _alone = $crate::backend::claim_gpus();
                super::$name($crate::backend::Backend::Gpu);
            }
        }
    )*};
}

/// Where a test's ranks run.
#[derive(Clone, Copy, Debug)]
pub enum Backend {
    /// On a new emulator for each group. With an even seed each rank has a GPU of its own, as users
    /// run it, and with an odd one they share three GPUs or one. The seed also picks the GPUs'
    /// size, whether they have clusters, and whether they are on PCIe.
    Emulator(u64, Schedule),
    /// Spread over all visible GPUs.
    Gpu,
    /// Up to 8 ranks, each on a partition of GPU 0, where it runs the plans of a GPU of its own.
    #[cfg(feature = "cuda")]
    Partitions,
}

/// Keeps other tests off the GPUs, where they would take the hardware queues and the blocks that
/// this test's ranks need.
pub fn claim_gpus() -> MutexGuard<'static, ()> {
    static GPUS: Mutex<()> = Mutex::new(());
    GPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Settings under which a hang ends the test soon.
pub fn builder() -> CommunicatorBuilder {
    Communicator::builder().timeout(Duration::from_secs(20)).workspace_bytes(4 << 20)
}

/// The fewest bytes of workspace that a group accepts.
pub fn smallest_workspace(world: usize) -> usize {
    (world * (32 << 10)).max(256 << 10)
}

impl Backend {
    /// The emulator's default seed and schedule.
    pub const EMULATOR: Self = Self::Emulator(0, Schedule::Random);

    /// Whether this is the real thing.
    pub fn is_gpu(self) -> bool {
        !matches!(self, Self::Emulator(..))
    }

    /// Sets the emulator's seed and schedule. A GPU has its own ideas.
    #[must_use]
    pub fn scheduled(self, seed: u64, schedule: Schedule) -> Self {
        if self.is_gpu() { self } else { Self::Emulator(seed, schedule) }
    }

    /// One of two sizes, because the emulator is a thousand times slower.
    pub fn sized<T>(self, emulator: T, gpu: T) -> T {
        if self.is_gpu() { gpu } else { emulator }
    }

    /// The most ranks that it can run.
    pub fn max_world(self) -> usize {
        self.sized(64, Device::cuda_count().map_or(0, |gpus| (32 * gpus).min(64)))
    }

    /// A device for each rank.
    pub fn devices(self, world: usize) -> Vec<Device> {
        let gpus = match self {
            Self::Gpu => {
                let count = Device::cuda_count().expect("GPU tests need a GPU");
                (0..count.min(world)).map(|ordinal| Device::cuda(ordinal).unwrap()).collect()
            }
            #[cfg(feature = "cuda")]
            Self::Partitions => {
                assert!(world <= 8, "{world} ranks on partitions");
                Device::cuda(0).unwrap().partitions(world.next_power_of_two().max(2)).unwrap()
            }
            Self::Emulator(seed, schedule) => {
                let count = world.min([world, 3, world, 1][seed as usize % 4]);
                let least = (64 * world.div_ceil(count) as u32).next_multiple_of(256);
                // One process holds about 32,000 resident threads.
                let most = 8192 / count.next_power_of_two() as u32;
                let threads = [2048, 1024, 256][seed as usize / 4 % 3].min(most).max(least);
                let emulator = Emulator::builder().seed(seed).schedule(schedule);
                emulator
                    .clusters(seed / 12 % 2 == 0)
                    .pcie(seed / 24 % 3 == 2)
                    .gpus(count)
                    .resident_threads(threads)
                    .build()
                    .devices()
                    .to_vec()
            }
        };
        gpus.iter().cycle().take(world).cloned().collect::<Vec<Device>>()
    }

    /// One device that holds a block of any size.
    pub fn device(self) -> Device {
        match self {
            Self::Emulator(seed, schedule) => {
                Emulator::builder().seed(seed).schedule(schedule).build().devices()[0].clone()
            }
            _ => self.devices(1).remove(0),
        }
    }

    /// A group with the settings of [`builder`].
    pub fn group(self, world: usize) -> Vec<Communicator> {
        builder().for_devices(&self.devices(world)).unwrap()
    }
}

/// What one call's signatures add to the traffic: 32 bytes from each rank to each peer.
pub fn signature_bytes(world: u64) -> u64 {
    32 * world * (world - 1)
}
