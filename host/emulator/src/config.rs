//! What an emulated machine looks like, and how it makes its choices.

use std::time::Duration;

/// The order in which the emulator starts blocks and runs threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// Blocks start in order, and threads run at random.
    #[default]
    Random,
    /// As `Random`, but each launch starts its last block first.
    ReversedBlocks,
    /// The queue with this number runs only while no other can. The queues that you make and those
    /// of ranks are numbered from 0 in order of creation, which in a group is rank order.
    Starve(usize),
}

/// The settings of a [`Machine`](crate::Machine).
#[derive(Clone, Debug)]
pub struct Config {
    /// Decides every choice.
    pub seed: u64,
    /// How the choices lean.
    pub schedule: Schedule,
    /// The number of GPUs.
    pub gpus: usize,
    /// The threads that each GPU holds at once. Blocks count in whole warps.
    pub resident_threads: u32,
    /// The memory of each GPU.
    pub memory_bytes: u64,
    /// The other GPUs whose memory one can be given access to.
    pub max_peers: usize,
    /// Whether stores from one GPU to another vanish, as on a misconfigured PCIe bus.
    pub loses_peer_stores: bool,
    /// Whether loads from another GPU give all ones.
    pub loses_peer_loads: bool,
    /// How long threads may poll with no deadline of their own before that counts as a deadlock.
    pub patience: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            schedule: Schedule::Random,
            gpus: 1,
            // Two launches of one warp for each of 64 ranks.
            resident_threads: 4096,
            memory_bytes: 16 << 30,
            max_peers: usize::MAX,
            loses_peer_stores: false,
            loses_peer_loads: false,
            patience: Duration::from_secs(10),
        }
    }
}
