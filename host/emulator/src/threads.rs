//! The records of resident threads, blocks and clusters.

use rankfold_kernels::emulated::Site;
use rustc_hash::FxHashMap;

use crate::queue::QueueId;
use crate::stale::Moment;
use crate::transit::Unfenced;

pub(crate) type ThreadId = usize;
pub(crate) type BlockId = usize;
pub(crate) type ClusterId = usize;

/// Why a thread is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Barrier,
    ClusterBarrier,
    Shuffle,
    PreviousLaunch,
    /// For a change to memory that it polled, or for the clock.
    Poll {
        until_ns: u64,
    },
}

#[derive(Default)]
pub(crate) struct ThreadRecord {
    pub block: BlockId,
    pub index: u32,
    pub starved: bool,
    /// It sees all that had [arrived](crate::stale) by then.
    pub view: Moment,
    pub wait: Option<(Wait, Site)>,
    /// The lane that a pending shuffle reads, and then its result.
    pub shuffle: u32,
}

/// The threads that have come to a barrier or a shuffle.
#[derive(Default)]
pub(crate) struct Rendezvous {
    pub site: Option<Site>,
    /// Each with the value it brought.
    pub arrived: Vec<(ThreadId, u32)>,
}

#[derive(Default)]
pub(crate) struct Block {
    pub queue: QueueId,
    pub launch: u64,
    pub index: u32,
    pub cluster: ClusterId,
    pub live_threads: u32,
    pub admitted_next: bool,
    pub shared: Vec<u8>,
    pub barrier: Rendezvous,
    /// By warp and lane mask.
    pub shuffles: FxHashMap<(u32, u32), Rendezvous>,
    pub unfenced: Unfenced,
    pub lines_in_transit: u32,
}

/// Blocks that are resident together. In a launch without clusters, each block has its own.
#[derive(Default)]
pub(crate) struct Cluster {
    /// Each is absent once it has ended.
    pub blocks: Vec<Option<BlockId>>,
    pub barrier: Rendezvous,
    /// Whether a barrier has shown that all have started.
    pub has_met: bool,
}
