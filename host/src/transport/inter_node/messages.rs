//! Sends and receives between the ranks of several machines.
//!
//! NCCL carries the messages as one group, and their [envelopes](rankfold_kernels::collective::envelope)
//! as a second group of the same shape, on another communicator and stream. Within one group, an
//! envelope would hold up the messages behind it: a rank that sends and receives at once would wait for
//! the envelope of a reply, before it sends what the reply is to. Side by side, both groups end
//! whenever the first could end alone, if no message is empty and the GPU runs both at once.

use rankfold_kernels::collective::envelope::{
    self, Args, BATCH, BLOCK, Compare, ENVELOPE_BYTES, Poison, SHARED_BYTES, Verify, Write,
};
use rankfold_kernels::collective::send_recv::{MAX_BYTES, MAX_MESSAGES};
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::{Global, warp};

use super::{InterNode, SCRATCH_BYTES, Scope};
use crate::backend::network::{Step, StepKind};
use crate::runtime::{LockedQueue, Region};
use crate::{Device, Function, Queue, Result, Shape};

/// One send or one receive.
#[derive(Clone, Copy)]
pub(crate) struct Transfer<'a> {
    pub region: Region<'a>,
    pub peer: usize,
    pub is_send: bool,
    /// What both sides must share beside the length. Its low 23 bits count.
    pub tag: u32,
}

pub(super) struct Messenger {
    /// For the envelopes. Its work always lies within a call's.
    side: Queue,
    write: Function<Args>,
    compare: Function<Args>,
    verify: Function<Args>,
    poison: Function<Args>,
}

impl Messenger {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            side: Queue::new(device)?,
            write: device.load_embedded::<Write>()?,
            compare: device.load_embedded::<Compare>()?,
            verify: device.load_embedded::<Verify>()?,
            poison: device.load_embedded::<Poison>()?,
        })
    }
}

impl InterNode {
    /// Enqueues sends and receives that progress together. If the rank fails, the receives are poisoned.
    ///
    /// # Safety
    /// `queue` and `comm` are this rank's, the group has a world, the regions are live whenever they are
    /// used, and there are at most [`MAX_MESSAGES`].
    pub unsafe fn transfer(
        &self,
        queue: &LockedQueue<'_>,
        comm: DeviceComm,
        transfers: &[Transfer<'_>],
        is_collective: bool,
    ) -> Result<()> {
        const { assert!(MAX_MESSAGES * ENVELOPE_BYTES <= SCRATCH_BYTES) };
        let (mut data, mut envelopes, mut messages) =
            (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
        let places = (self.memory.scratch.address()..).step_by(ENVELOPE_BYTES);
        for (&Transfer { region, peer, is_send, tag }, place) in transfers.iter().zip(places) {
            let kind = if is_send { StepKind::Send(peer) } else { StepKind::Recv(peer) };
            if region.bytes > 0 {
                data.push(Step::of_bytes(kind, region.address, region.address, region.bytes));
            }
            envelopes.push(Step::of_bytes(kind, place, place, ENVELOPE_BYTES));
            messages[usize::from(is_send)].push(envelope::Message {
                span: region.span(),
                envelope: Global::new(place),
                description: u64::from(tag | 1 << 23).wrapping_mul(MAX_BYTES) | region.bytes as u64,
                peer: peer as u64,
            });
        }
        let (Messenger { side, write, compare, verify, poison }, [receives, sends]) =
            (&self.messenger, &messages);
        // The count says which deadline holds. All ranks of a collective add to theirs alike.
        let (timeouts, side) = (self.watchdog.timeouts(), side.lock()?);
        let (counted, timeout) = match is_collective {
            true => (Scope::World, timeouts.collective),
            false => (Scope::Envelopes, timeouts.point_to_point),
        };
        // SAFETY: the scratch holds the envelopes, the side queue is joined again before the call ends,
        // and the caller vouches for the rest.
        unsafe {
            let count = || queue.launch(&self.enter, Shape::new(1, 1), &self.args(counted, comm));
            launch(queue, write, comm, sends, BLOCK)?;
            count()?;
            side.stream().follow(queue.stream())?;
            // The comparison comes last, since it could hold up a hardware queue that both streams share.
            let groups = [
                (Scope::Envelopes, side.stream(), &envelopes[..]),
                (Scope::World, queue.stream(), &data),
            ];
            let moved = (self.watchdog.enqueue(&groups, timeout))
                .and_then(|()| launch(&side, compare, comm, receives, warp::SIZE));
            queue.stream().follow(side.stream())?;
            count()?;
            launch(queue, verify, comm, receives, BLOCK)?;
            // All ranks of a collective fail together, and none leaves before the others have ended.
            let reported =
                if is_collective { self.enqueue(queue, comm, Scope::World, &[]) } else { Ok(()) };
            moved.and(reported).and(launch(queue, poison, comm, receives, warp::SIZE))
        }
    }
}

/// # Safety
/// The messages and their envelopes are live, and `block` is the one that the kernel takes.
unsafe fn launch(
    queue: &LockedQueue<'_>,
    kernel: &Function<Args>,
    comm: DeviceComm,
    messages: &[envelope::Message],
    block: u32,
) -> Result<()> {
    messages.chunks(BATCH).try_for_each(|batch| {
        let blocks = batch.iter().map(|message| envelope::Message::blocks_for(message.span.bytes));
        let blocks_each = blocks.fold(1, u32::max);
        let messages = std::array::from_fn(|at| batch[at % batch.len()]);
        let shape = Shape::new(batch.len() as u32 * blocks_each, block).shared_bytes(SHARED_BYTES);
        // SAFETY: the caller has the duties of `Args`.
        unsafe { queue.launch(kernel, shape, &Args { comm, messages, blocks_each }) }
    })
}
