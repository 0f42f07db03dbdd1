//! Groups whose buffers overlap, which programs written for NCCL make.
//!
//! NCCL's benchmarks receive into what they send, and PyTorch's pipelines receive twice into one tensor.

use rankfold_kernels::collective::send_recv::MAX_MESSAGES;

use super::{Message, group};
use crate::backend::Sharing;
use crate::{Communicator, Error, Result};

/// [`group`], where every send has what its buffer held before, and the later of two receives wins. The
/// messages that overlap go through memory of the call's own, which a capture cannot have.
///
/// # Safety
/// As there.
pub(crate) unsafe fn group_with_overlaps(
    comm: &mut Communicator,
    messages: &[Message],
) -> Result<()> {
    let queue = comm.queue().clone();
    // SAFETY: the caller has the same duties.
    let refusal = match unsafe { group(comm, messages) } {
        Err(error @ Error::Overlap { .. }) if !queue.stream().is_capturing() => error,
        outcome => return outcome,
    };
    let needs_staging = |&at: &usize| {
        let others = if messages[at].is_send { messages } else { &messages[..at] };
        others.iter().any(|other| !other.is_send && overlap(&messages[at], other))
    };
    let chosen = Vec::from_iter((0..messages.len()).filter(needs_staging));
    let room = |at: usize| bytes(&messages[at]).next_multiple_of(16);
    let Some(total @ 1..) = chosen.iter().map(|&at| room(at)).reduce(u64::saturating_add) else {
        return Err(refusal);
    };
    let start = queue.stream().allocate(total as usize, Sharing::Private)?.ok_or_else(|| {
        Error::OutOfMemory {
            device: queue.device().to_string(),
            request: format!("{total} bytes, for messages whose buffers overlap"),
        }
    })?;
    let (mut staged, mut place, peer) = (messages.to_vec(), start, comm.rank());
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for at in chosen {
        let own = Message { peer, ..messages[at] };
        let copy = [own, Message { address: place, is_send: !own.is_send, ..own }];
        if own.is_send {
            before.extend(copy)
        } else {
            after.push(copy)
        }
        (staged[at].address, place) = (place, place + room(at));
    }
    // SAFETY: the copies lie in the new memory, which is freed behind all groups.
    unsafe {
        let mut groups = before
            .chunks(MAX_MESSAGES)
            .chain([&staged[..]])
            .chain(after.iter().map(|copy| &copy[..]));
        let outcome = groups.try_for_each(|messages| group(comm, messages));
        queue.stream().free(start);
        outcome
    }
}

fn bytes(message: &Message) -> u64 {
    (message.len * message.data_type.bytes()) as u64
}

fn overlap(a: &Message, b: &Message) -> bool {
    a.address.max(b.address) < (a.address + bytes(a)).min(b.address + bytes(b))
}
