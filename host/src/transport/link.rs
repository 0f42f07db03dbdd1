//! Peer access between the GPUs of one process.

use crate::{Device, Error, Queue, Result};

/// Lets each of the queues' GPUs use the memory of the others.
pub(crate) fn enable_peer_access(queues: &[Queue]) -> Result<()> {
    let mut devices: Vec<_> = queues.iter().map(Queue::device).collect();
    devices.sort_by_key(|device| device.info().ordinal);
    devices.dedup();
    let pairs = || {
        let all = devices.iter().flat_map(|&from| devices.iter().map(move |&to| (from, to)));
        all.filter(|(from, to)| from != to)
    };
    let refusal = |(from, to): (&Device, &Device)| Error::NoPeerAccess {
        from: from.to_string(),
        to: to.to_string(),
    };
    // Access is never taken back, so none is granted until all of it seems possible.
    for (from, to) in pairs() {
        if !from.gpu().can_reach(&**to.gpu())? {
            return Err(refusal((from, to)));
        }
    }
    pairs().find(|(from, to)| !from.gpu().reach(&**to.gpu())).map(refusal).map_or(Ok(()), Err)
}
