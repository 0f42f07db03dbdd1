//! The installed NCCL as a peer: one of its communicators on each of a group's queues.

use std::ptr;

use rankfold::internal::multiprocessors;
use rankfold::internal::timing::nccl::{Comm, Config, Nccl};
use rankfold::internal::timing::with_stream;
use rankfold::{Queue, Result};

/// `ncclBfloat16`.
const BF16: i32 = 9;
/// `ncclInt32`.
const I32: i32 = 2;
const SUM: i32 = 0;
const AVERAGE: i32 = 4;

/// What NCCL needs to run several ranks on one GPU, which it can from 2.32 on. The rest keep it off
/// the network, which one process has no use for.
pub(crate) const SHARED_GPU_SETTINGS: [(&str, &str); 8] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_GRAPH_MIXING_SUPPORT", "0"),
    ("NCCL_GRAPH_REGISTER", "0"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_RAS_ENABLE", "0"),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Collective {
    AllReduce,
    Average,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    SendRecv,
    /// Of each two values as one `i32`.
    IntegerAllReduce,
}

/// Every graph that holds its calls must be dropped first.
pub(super) struct Group {
    nccl: Nccl,
    ranks: Vec<(Queue, Comm)>,
}

impl Group {
    /// NCCL picks its number of blocks, unless it is held to `blocks` or ranks share a GPU. There all
    /// of its blocks must be resident, so each rank gets its part of the multiprocessors. Our own library
    /// sees to that itself.
    pub fn new(nccl: Nccl, queues: &[Queue], blocks: Option<u32>) -> Result<Self> {
        let (id, world, first) = (nccl.new_id()?, queues.len(), queues[0].device());
        let sharing = queues.iter().filter(|queue| queue.device() == first).count() as u32;
        let part = (multiprocessors(first) / sharing / 4 * 4).min(64);
        let is_limited = !nccl.is_rankfold && rankfold::Device::cuda_count()? < world;
        let mut config = Config::default();
        if let Some(blocks) = blocks.or(is_limited.then_some(part)) {
            config.block_counts = [0, blocks as i32, blocks as i32];
        }
        let mut comms = vec![ptr::null_mut(); world];
        grouped(nccl, || {
            (0..).zip(queues).zip(&mut comms).try_for_each(|((rank, queue), comm)| {
                // SAFETY: the configuration and the handle outlive the group of calls.
                let code = with_stream(queue, |_| unsafe {
                    (nccl.ncclCommInitRankConfig)(comm, world as i32, id, rank, &raw mut config)
                })?;
                nccl.check("ncclCommInitRankConfig", code)
            })
        })?;
        Ok(Self { nccl, ranks: queues.iter().cloned().zip(comms).collect() })
    }

    /// Makes the calls of all ranks together, and waits. The first call of an algorithm connects the
    /// ranks, so it must be made like this.
    pub fn warm_up(&self, mut call: impl FnMut(usize) -> Result<()>) -> Result<()> {
        grouped(self.nccl, || (0..self.ranks.len()).try_for_each(&mut call))?;
        self.ranks.iter().try_for_each(|(queue, _)| queue.synchronize())
    }

    /// `len` counts the larger buffer, and a root is rank 0.
    ///
    /// # Safety
    /// The buffers are on the rank's queue, hold `bf16`, and are live whenever the call runs.
    pub unsafe fn enqueue(
        &self,
        rank: usize,
        collective: Collective,
        (from, to): (u64, u64),
        len: usize,
    ) -> Result<()> {
        let (nccl, &(ref queue, comm), part) =
            (self.nccl, &self.ranks[rank], len / self.ranks.len());
        // SAFETY: the communicator is live, and the caller vouches for the buffers.
        let code = with_stream(queue, |stream| unsafe {
            let (stream, world) = (stream.cast(), self.ranks.len());
            // Each is an offset in both buffers, a rank to send to, and one to receive from.
            let exchange = |len: usize, pairs: &mut dyn Iterator<Item = (usize, usize, usize)>| {
                let mut codes = vec![(nccl.ncclGroupStart)()];
                for (offset, receiver, sender) in pairs {
                    codes.push((nccl.ncclSend)(
                        from + 2 * offset as u64,
                        len,
                        BF16,
                        receiver as i32,
                        comm,
                        stream,
                    ));
                    codes.push((nccl.ncclRecv)(
                        to + 2 * offset as u64,
                        len,
                        BF16,
                        sender as i32,
                        comm,
                        stream,
                    ));
                }
                codes.push((nccl.ncclGroupEnd)());
                codes.into_iter().max().unwrap_or(0)
            };
            match collective {
                Collective::AllReduce => {
                    (nccl.ncclAllReduce)(from, to, len, BF16, SUM, comm, stream)
                }
                Collective::Average => {
                    (nccl.ncclAllReduce)(from, to, len, BF16, AVERAGE, comm, stream)
                }
                Collective::AllGather => (nccl.ncclAllGather)(from, to, part, BF16, comm, stream),
                Collective::ReduceScatter => {
                    (nccl.ncclReduceScatter)(from, to, part, BF16, SUM, comm, stream)
                }
                Collective::Broadcast => (nccl.ncclBroadcast)(from, to, len, BF16, 0, comm, stream),
                Collective::Reduce => (nccl.ncclReduce)(from, to, len, BF16, SUM, 0, comm, stream),
                Collective::AllToAll => {
                    exchange(part, &mut (0..world).map(|peer| (peer * part, peer, peer)))
                }
                Collective::SendRecv => exchange(
                    len,
                    &mut [(0, (rank + 1) % world, (rank + world - 1) % world)].into_iter(),
                ),
                Collective::IntegerAllReduce => {
                    (nccl.ncclAllReduce)(from, to, len / 2, I32, SUM, comm, stream)
                }
            }
        })?;
        nccl.check("an NCCL collective", code)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for (queue, comm) in &self.ranks {
            // SAFETY: the communicator is live, and is not used again. A failure only leaks it.
            let _ = with_stream(queue, |_| unsafe { (self.nccl.ncclCommAbort)(*comm) });
        }
    }
}

fn grouped(nccl: Nccl, calls: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: neither takes an argument.
    unsafe {
        nccl.check("ncclGroupStart", (nccl.ncclGroupStart)())?;
        calls().and(nccl.check("ncclGroupEnd", (nccl.ncclGroupEnd)()))
    }
}
