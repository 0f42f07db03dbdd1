//! The exchanges by which a set-up tests its link.

use std::time::Duration;

use rankfold_kernels::protocol::lamport::SLOT_STRIDE;

use crate::collective::{AllReduce, Call};
use crate::plan::channels::MIN_CHUNK_PACKS;
use crate::{Algorithm, Buffer, Communicator, Error, Op, Reduction, Result, Tuning, View};

/// A driver can grant peer access over a bus that drops stores or loads, and can put two ranks into
/// one hardware queue. That would show as a wrong sum, or as a timeout minutes later.
pub(super) fn try_link(ranks: &mut [Communicator], timeout: Duration) -> Result<()> {
    // Several calls, because only a launch that waits behind another blocks its hardware queue.
    // Only two-shot uses each peer's own address when there is a multicast one, and only the pull
    // loads from a peer.
    const ONE_SHOT: Reduction = Op::Sum.using(Algorithm::OneShot);
    const TWO_SHOT: Reduction = Op::Sum.using(Algorithm::TwoShot);
    const PULL: Reduction = Op::Sum.using(Algorithm::Pull);
    /// Each with the values that make every rank the owner of a share.
    const TRIALS: [(Reduction, usize); 2] =
        [(TWO_SHOT, 4 * SLOT_STRIDE as usize), (PULL, 4 * MIN_CHUNK_PACKS as usize)];
    let patience = timeout.clamp(Duration::from_secs(1), Duration::from_secs(10));
    let world = ranks[0].world_size();
    let shares = |(_, share)| (0..world * share).map(move |i| i / share);
    let owners: Vec<usize> = TRIALS.into_iter().flat_map(shares).collect();
    // The one-shots sum the zeros at the end.
    let values: Vec<_> = owners.iter().map(|owner| (owner + 1) as f32).chain([0.0; 4]).collect();
    let buffers = ranks.iter().map(|rank| rank.queue().upload(&values));
    let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
    for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
        let usual =
            std::mem::replace(&mut comm.rank.device_comm.timeout_ns, patience.as_nanos() as u64);
        let mut start = 0;
        for (sum, share) in TRIALS {
            sum_in_place(comm, buffer.slice(owners.len()..)?, ONE_SHOT)?;
            sum_in_place(comm, buffer.slice(start..start + world * share)?, sum)?;
            start += world * share;
        }
        comm.rank.device_comm.timeout_ns = usual;
    }
    let check = |(comm, buffer): (&Communicator, &Buffer<f32>)| match buffer.to_vec() {
        Ok(sums) => {
            let wrong = (0..owners.len()).filter(|&i| sums[i] != values[i] * world as f32);
            // A wrong share of this rank's own does not tell which peer is to blame.
            match wrong.map(|i| owners[i]).min_by_key(|&owner| owner == comm.rank()) {
                Some(peer) => Err(Error::BrokenLink { rank: comm.rank(), peer }),
                None => Ok(()),
            }
        }
        Err(Error::Timeout { rank, peer, .. }) => Err(Error::BrokenLink { rank, peer }),
        Err(other) => Err(other),
    };
    // Every queue is waited for, so that none still runs when the group is dropped.
    let outcomes: Vec<_> = ranks.iter().zip(&buffers).map(check).collect();
    outcomes.into_iter().collect()
}

/// For ranks whose bootstrap carries no data. With different tables or limits on blocks they could pick different
/// algorithms, and wait for each other.
pub(super) fn compare_tunings(comm: &Communicator, tuning: &Tuning) -> Result<()> {
    // Each rank fills its own place, with halves that an `f32` holds exactly. A one-shot does not
    // depend on the table.
    let (checksum, mut all) =
        (tuning.checksum() ^ comm.rank.topology.max_blocks, vec![[0.0; 2]; comm.world_size()]);
    let ours = [checksum as u16, (checksum >> 16) as u16].map(f32::from);
    all[comm.rank()] = ours;
    let all = comm.queue().upload(all.as_flattened())?;
    sum_in_place(comm, (&all).into(), Op::Sum.using(Algorithm::OneShot))?;
    match all.to_vec()?.chunks(2).position(|theirs| theirs != ours) {
        Some(peer) => Err(Error::TuningsDiffer { rank: comm.rank(), peer }),
        None => Ok(()),
    }
}

fn sum_in_place(comm: &Communicator, values: View<'_, f32>, sum: Reduction) -> Result<()> {
    comm.submit(&Call::typed(&AllReduce(sum), values, values))
}
