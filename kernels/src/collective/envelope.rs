//! The *envelopes* of messages that another library carries between machines.
//!
//! That library neither compares a receive with its send, nor knows of our failures, and a send that is
//! broken off can leave wrong bytes with its receiver. So each message has an envelope, which travels
//! beside it: its length and type, and checksums of its bytes. The receiver compares the first as soon as
//! it arrives, since a message of another length may never end. It verifies the others afterwards.
//!
//! A launch takes a batch of messages, with up to [`BLOCKS`] blocks for each. A block has every `BLOCKS`-th run
//! of [`BLOCK`] packs, and one checksum.

use crate::op::Sum;
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::launch;
use crate::protocol::wait::{ELSEWHERE, FAILED, MISMATCH_ELSEWHERE, give_up};
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Shared, Thread, block};

pub const BATCH: usize = 8;
pub const BLOCKS: u32 = 30;
pub const BLOCK: u32 = 512;
pub const SHARED_BYTES: u32 = 4 * block::SCRATCH_LEN;

/// A description, and then the checksums.
pub const ENVELOPE_BYTES: usize = 8 + 4 * BLOCKS as usize;

/// In the place of a description: the sender has given up, so what it sends is not data.
const GAVE_UP: u64 = 0;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Message {
    /// Its address and size may be odd.
    pub span: Span,
    pub envelope: Global<u64>,
    /// What both sides must agree on, which is not 0.
    pub description: u64,
    /// In the whole world.
    pub peer: u64,
}

/// A launch is sound if `comm` describes a live communicator, and its messages and their envelopes are
/// live. It has `blocks_each` blocks for each. Those are of one warp, or else of [`BLOCK`]
/// threads with [`SHARED_BYTES`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub messages: [Message; BATCH],
    /// The most that [`Message::blocks_for`] gives for any.
    pub blocks_each: u32,
}

/// Before the sends.
pub struct Write;

/// Once the envelopes have arrived, with one warp in each block.
pub struct Compare;

/// Once the messages have arrived too.
pub struct Verify;

/// After every message of the call has been verified, with one warp in each block.
pub struct Poison;

impl Kernel for Write {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let (message, share) = args.share(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let checksum = message.checksum(t, share);
            if t.index() == 0 {
                t.store(message.checksum_word(share), checksum);
                if share == 0 {
                    let has_failed = t.load_relaxed(args.comm.status) != 0;
                    t.store(
                        message.envelope,
                        if has_failed { GAVE_UP } else { message.description },
                    );
                }
            }
        }
    }
}

impl Kernel for Compare {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let (message, _) = args.share(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            if t.index() == 0 {
                let sent = t.load(message.envelope);
                let cause = if sent == GAVE_UP { ELSEWHERE } else { MISMATCH_ELSEWHERE };
                message.expect(t, &args.comm, sent == message.description, cause);
            }
        }
    }
}

impl Kernel for Verify {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let (message, share) = args.share(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let checksum = message.checksum(t, share);
            if t.index() == 0 {
                let is_needed = share < Message::blocks_for(message.span.bytes);
                let is_right = !is_needed || checksum == t.load(message.checksum_word(share));
                message.expect(t, &args.comm, is_right, ELSEWHERE);
            }
        }
    }
}

impl Kernel for Poison {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let (Message { span: Span { start, bytes }, .. }, share) = args.share(t);
        let each = bytes.div_ceil(args.blocks_each.max(1).into());
        let offset = bytes.min(each * u64::from(share));
        let start = start.cast::<u8>().at(offset).cast();
        // SAFETY: the launch meets the conditions of `Args`, and the share lies in the message.
        unsafe {
            if t.load_relaxed(args.comm.state) & FAILED != 0 {
                launch::poison(t, Span { start, bytes: each.min(bytes - offset) });
            }
        }
    }
}

impl Args {
    /// This block's message, and its number among the blocks of that.
    #[inline(always)]
    fn share(&self, t: Thread<'_>) -> (Message, u32) {
        let (number, mut message) = (t.block() / self.blocks_each.max(1), self.messages[0]);
        unroll!(k < BATCH => {
            if number == k as u32 {
                message = self.messages[k];
            }
        });
        (message, t.block() - number * self.blocks_each)
    }
}

impl Message {
    /// The blocks that have any of so many bytes, and at least one.
    #[inline(always)]
    pub fn blocks_for(bytes: u64) -> u32 {
        bytes.div_ceil(u64::from(BLOCK) * Pack::BYTES).clamp(1, BLOCKS.into()) as u32
    }

    /// The first thread gets it. It depends on each pack's place, and not on the order of the sum.
    #[inline(always)]
    unsafe fn checksum(self, t: Thread<'_>, share: u32) -> u32 {
        const MULTIPLIER: u32 = 0x9E37_79B1;
        let (mut index, mut sum) = (u64::from(share * BLOCK + t.index()), 0u32);
        while index * Pack::BYTES < self.span.bytes {
            // SAFETY: the caller vouches for the message.
            let Pack(words) = unsafe { self.span.window(index).kept_if(true).load_any(t, 0) };
            let mut hash = (index as u32).wrapping_mul(MULTIPLIER);
            unroll!(k < 4 => {
                hash = (hash ^ words[k]).wrapping_mul(MULTIPLIER);
                hash ^= hash >> 15;
            });
            (index, sum) = (index + u64::from(BLOCKS * BLOCK), sum.wrapping_add(hash));
        }
        // SAFETY: the whole block comes here, and has that scratch.
        unsafe { block::reduce(t, sum, Sum, Shared::new(0)) }
    }

    #[inline(always)]
    fn checksum_word(self, share: u32) -> Global<u32> {
        self.envelope.at(1).cast().at(share.into())
    }

    /// Gives up unless all `is_right`. The host sets the status before it breaks a transfer off.
    #[inline(always)]
    unsafe fn expect(self, t: Thread<'_>, comm: &DeviceComm, is_right: bool, cause: u32) {
        // SAFETY: the caller vouches for the communicator.
        unsafe {
            let status = t.load_relaxed(comm.status);
            if (status != 0) | !is_right {
                give_up(t, comm, if status != 0 { status - 1 } else { cause + self.peer as u32 });
            }
        }
    }
}
